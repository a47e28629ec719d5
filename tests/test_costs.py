"""What projections cost: the table, its errors, its picture and its command."""

import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from typer.testing import CliRunner

import curvoco as cv
from curvoco.cli import app
from curvoco.costs import FAMILIES, OPERATIONS, timing

AXES = np.array([1.0, 0.3])


class Oval:
    """A user's ellipse. Its projection scales towards the centre, which is wrong."""

    center = np.zeros(2)

    def project(self, y, metric=None):
        return y / jnp.maximum(jnp.linalg.norm(y / AXES), 1)

    def minimize_linear(self, g):
        return -g * AXES**2 / jnp.linalg.norm(g * AXES)


class Square:
    """A user's square, far from the origin. Its projection takes no metric."""

    center = np.array([50.0, 0.0])

    def project(self, y):
        return jnp.clip(y, self.center - 1, self.center + 1)

    def minimize_linear(self, g):
        return self.center - jnp.sign(g)


def altered(domain, **members):
    return type("Altered", (type(domain),), members)()


def curvoco(*arguments):
    return CliRunner().invoke(app, ["projections", *arguments], catch_exceptions=False)


@pytest.mark.slow
def test_right_answers_have_errors_at_the_rounding_of_their_dtype():
    table = cv.projection_costs("Ellipsoid", dims=2, batches=20, dtypes=["float32", np.float64])
    assert not jax.enable_x64.value and list(table["operation"]) == 2 * list(OPERATIONS)
    np.testing.assert_allclose(table["point_seconds"] * 20, table["call_seconds"])
    single, double = table["error"].to_numpy().reshape(2, 4)
    assert (single > 1e-9).all() and (single < 1e-5).all()
    assert (double < [1e-13, 1e-13, 1e-13, 1e-8]).all()


SQUARE, OVAL = Square(), Oval()
WRONG = {
    "radial": (OVAL, "project"),
    "radial, and so is its minimiser": (
        altered(OVAL, minimize_linear=lambda self, g: self.project(-1e9 * g)),
        "project",
    ),
    "unmoved": (altered(SQUARE, project=lambda self, y: y), "project"),
    "no metric": (altered(SQUARE, project=lambda _, y, metric=None: SQUARE.project(y)), "metric"),
    "maximiser": (altered(SQUARE, minimize_linear=lambda s, g: s.center + jnp.sign(g)), "linear"),
    "no derivative": (
        altered(SQUARE, project=lambda _, y: jax.lax.stop_gradient(SQUARE.project(y))),
        "gradient",
    ),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_answer_has_a_large_error_even_in_float64(fault):
    domain, operation = WRONG[fault]
    table = cv.projection_costs(domain, batches=16, dtypes="float64", operations=operation)
    assert table["error"].item() > 0.01


def test_radial_scaling_has_a_large_error_in_many_dimensions():
    axes = np.linspace(0.2, 1, 32)

    def project(y):
        return y / jnp.maximum(jnp.linalg.norm(y / axes), 1)

    domain = SimpleNamespace(
        shape=(32,), project=project, minimize_linear=lambda g: project(-1e9 * g)
    )
    table = cv.projection_costs(domain, batches=16, dtypes="float64", operations="project")
    assert table["error"].item() > 0.1


def test_a_failure_anywhere_in_the_batch_is_nan_and_names_stay_text():
    def failing(_, y):
        return jnp.where(y[0] > 53.8, jnp.nan, SQUARE.project(y))

    sets = {"$a_$": lambda dim: SQUARE, "_b": altered(SQUARE, project=failing)}
    table = cv.projection_costs(sets, dims=2, batches=1000, operations="project")
    assert table["error"][0] < 1e-5 and np.isnan(table["error"][1])
    figure = cv.plot.projection_costs(table)
    figure.canvas.draw()  # fails if a name is read as mathematics
    times, _, errors = figure.axes
    assert [label.get_text() for label in times.get_yticklabels()] == list(sets)
    np.testing.assert_array_equal(times.lines[0].get_xdata(), table["point_seconds"])
    assert [text.get_text() for text in errors.texts] == ["NaN"]
    plt.close(figure)


def test_a_users_compiled_projection_runs_in_both_dtypes_and_still_works_afterwards():
    widths = np.array([0.1, 0.3])
    project = jax.jit(lambda y: jnp.clip(y, -widths, widths))
    domain = SimpleNamespace(
        shape=(2,), project=project, minimize_linear=lambda g: -jnp.sign(g) * widths
    )
    table = cv.projection_costs(domain, dtypes=["float32", "float64"], operations="project")
    assert (table["error"] < [1e-6, 1e-15]).all()
    np.testing.assert_allclose(project(jnp.ones(2)), widths)


def test_a_slow_call_is_made_once(monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "_SLOW_SECONDS", 0)
    timing.timed(lambda x: jax.debug.callback(calls.append, x) or x, [np.ones(1, np.float32)])
    jax.effects_barrier()
    assert len(calls) == 1


def test_every_family_has_the_dimension_asked_for():
    for dim in (1, 7, 12):
        assert {np.prod(family(dim).shape) for family in FAMILIES.values()} == {dim}
    assert FAMILIES["nuclear"](12).shape == (3, 4)
    polytope = FAMILIES["polytope"](3)
    for g in (*np.eye(3), *-np.eye(3)):
        assert linprog(g, polytope.A, polytope.b, bounds=(None, None)).success


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sets": ["ball", 3]}, "sets must hold names"),
        ({"sets": []}, "sets must not be empty"),
        ({"sets": {"mine": lambda dim: None}}, "'mine'.* has no project"),
        ({"sets": ["ball", SQUARE]}, "'Square'.* takes no metric"),
        ({"sets": "box", "dims": 1024, "batches": 65}, r"batch \* dim \* dim must be at most"),
        ({"sets": "polytope", "dims": 10**5, "operations": "linear"}, "dim must be at most"),
        ({"seed": -1}, "seed must be at least 0"),
    ],
)
def test_a_mistake_is_refused_before_anything_compiles(compilations, arguments, message):
    with compilations() as seen, pytest.raises((ValueError, TypeError), match=message):
        cv.projection_costs(**arguments)
    assert not seen


def test_the_command_prints_and_writes_the_table(tmp_path):
    options = "--set BOX,Box --dim 3 --batch 1, --batch 1e1 --operation Project --dtype FLOAT64"
    done = curvoco(*options.split(), "--out", str(tmp_path / "a"))
    assert (done.exit_code, done.stderr) == (0, "")
    assert sorted(os.listdir(tmp_path / "a")) == ["projections.csv", "projections.png"]
    table = pd.read_csv(tmp_path / "a/projections.csv")
    assert table.iloc[:, :5].to_numpy().tolist() == [
        ["box", 3, batch, "float64", "project"] for batch in (1, 10)
    ]
    assert done.stdout.splitlines()[0].split() == list(table) and (table["error"] < 1e-14).all()


def test_a_mistake_in_the_command_gets_one_message(compilations, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for options, message in {
        "--set simplx": "Did you mean 'simplex'?",
        "--dim 2,two": "dims must be a whole number, got 'two'",
        "--batch 0": "batches must be at least 1",
        "--dtype float16": "unknown dtype 'float16'",
        "--operation ,": "operations must not be empty",
        "--out file/out": "cannot write to the folder",
    }.items():
        with compilations() as seen:
            done = curvoco(*options.split())
        assert (done.exit_code, done.stdout, seen) == (2, "", [])
        assert message in done.stderr and done.stderr.count("\n") == 1
    assert os.listdir() == ["file"]
    assert all(name in curvoco("--help").stdout for name in (*FAMILIES, *OPERATIONS))
