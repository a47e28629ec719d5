"""Arrays in unusual forms, and objects that a sweep rebuilds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support import Fixed

import curvoco as cv
from curvoco import envs, sets
from curvoco.base import checks
from curvoco.simulation.sweep import changed


def choose(memory):
    return memory["a"][0], memory


TABLE = np.array([[1.0, 0.5], [0.25, 2.0]])
CONSTRUCTORS = {
    "Sequence": envs.Sequence,
    "Sequence of rows": lambda table: envs.Sequence(list(table)),
    "Data": lambda table: envs.Data(table, table[1], "squared"),
    "Portfolio": envs.Portfolio,
    "Gaussian": lambda table: envs.Gaussian(table[1], table[1, 1]),
    "Hinted": lambda table: envs.Hinted(envs.Coin(0.5), hints=table),
    "Adversary": lambda table: envs.Adversary(choose, lipschitz=1, memory={"a": table}),
    "Ellipsoid": lambda table: sets.Ellipsoid(table[1]),
    "Box": lambda table: sets.Box(0, table[1]),
}


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_array_equal(leaf, expected_leaf, strict=True)


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_masked_entries_are_refused(name):
    assert_same_tree(CONSTRUCTORS[name](np.ma.array(TABLE)), CONSTRUCTORS[name](TABLE))
    with pytest.raises(ValueError, match="masked entries"):
        CONSTRUCTORS[name](np.ma.masked_equal(TABLE, 2))


@pytest.mark.parametrize("dtype", [">f8", np.longdouble, np.float16, jnp.bfloat16])
def test_unusual_floats_become_float64(dtype):
    for construct in CONSTRUCTORS.values():
        assert_same_tree(construct(TABLE.astype(dtype)), construct(TABLE))
    assert checks.whole("rounds", np.array(4).astype(dtype)[()], 1, 9) == 4
    assert_allclose(
        np.asarray(sets.Box([0, 0], 1).project(TABLE[1].astype(dtype)), float), [0.25, 1]
    )


def test_masked_point_and_masked_integer_are_refused():
    with pytest.raises(ValueError, match="y has masked entries"):
        sets.Ball(2).project(np.ma.masked_equal([1.0, 2.0], 2))
    with pytest.raises(ValueError, match="seed has masked entries"):
        checks.seed(np.ma.masked)


@pytest.mark.parametrize(
    ("construct", "name", "first", "second"),
    [
        (lambda loss: envs.Data(TABLE, [0, 1], loss), "loss", "logistic", "squared"),
        (lambda loss: envs.Data(TABLE, [False, True], loss), "loss", "squared", "hinge"),
        (lambda lower: sets.Box(lower, 1), "lower", [0, 0], [0, 0, 0]),
        (lambda upper: sets.Box(-1, upper), "upper", 1, [1, 2]),
        (lambda dim: sets.Ball(dim), "dim", 2, 3),
        (lambda dim: sets.PredictionSlab(dim, 1), "dim", 2, 3),
        (lambda p: sets.LpBall(2, p), "p", 2, 3),
        (lambda mean: envs.Gaussian(mean), "mean", [0, 1], [0, 1, 9]),
        (lambda weights: envs.Hinge(weights), "weights", [0, 1], [0, 1, 9]),
    ],
)
def test_sweep_point_equals_fresh_construction(construct, name, first, second):
    assert_same_tree(changed(construct(first), {(name,): second}), construct(second))


def test_swept_subclass_uses_its_own_loss_method():
    @dataclasses.dataclass(frozen=True)
    class Scaled(envs.Stochastic):
        factor: float = 1.0

        def loss(self, x, z):
            return self.factor * x @ z

    env = changed(Scaled(abs, lipschitz=1), {("factor",): 3.0})
    assert env.loss(np.ones(2), np.ones(2)) == 6


@pytest.mark.slow
def test_labels_keep_their_values_when_the_loss_is_swept():
    env, sweep = envs.Data([[1.0], [1.0]], [0, 1], "logistic"), {"env.loss": ["squared"]}
    result = cv.simulate(Fixed((0.0,)), env, sets.Ball(1), rounds=2, seeds=1, sweep=sweep)
    assert result["final"].item() == pytest.approx(0.5)  # 1 at x = 0, and 0.5 at x = 1/2


def test_loose_diameter_does_not_weaken_the_projection_test():
    def scale_radially(semi_axes):
        return lambda y: y / jnp.maximum(1, jnp.linalg.norm(y / np.array(semi_axes)))

    assert sets.FromProjection(scale_radially([1, 1, 1]), np.zeros(3), 1e5).diameter == 1e5
    with pytest.raises(ValueError, match="not the nearest point"):
        sets.FromProjection(scale_radially([1, 0.3, 1]), np.zeros(3), 1e5)


@pytest.mark.parametrize("header", ["y,x", "y,x,z", "x,z,y"])
def test_column_y_is_the_target_unless_it_is_a_middle_coordinate(tmp_path, header):
    names = header.split(",")
    (path := tmp_path / "table.csv").write_text(f"{header}\n{','.join('123'[: len(names)])}")
    assert_array_equal(envs.Data.read(path, "squared").targets, [names.index("y") + 1])


def test_xarray_rows_are_paired_only_if_their_coordinates_are_equal():
    features = xr.DataArray(TABLE, {"row": [0, 1], "column": ["a", "b"]})
    targets = xr.DataArray([3.0, 4.0], {"row": [1, 0]})
    for misaligned in targets, targets.to_series():
        with pytest.raises(ValueError, match="different indexes"):
            envs.Data(features, misaligned, "squared")
    assert_array_equal(envs.Data(features, targets.sortby("row"), "squared").targets, [4, 3])
    assert_array_equal(envs.Data(features, targets.drop_vars("row"), "squared").targets, [3, 4])
