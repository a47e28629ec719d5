"""The Newton step: its start, its carried inverse, its sketch, and long runs in float32."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from roster import FULL_MATRIX, ROSTER, sample_pairs
from support import slow
from zoo import random_metric, random_rotation

import curvoco as cv
from curvoco.base.metrics import Inverted, LowRank
from curvoco.learners import ONS, MetaGrad
from curvoco.learners.products import Sketch

KEY = jax.random.key(0)


def play(learner, gradients, domain):
    env = cv.envs.Sequence(gradients)
    return cv.rollout(learner, env, domain, KEY, rounds=len(gradients)).decisions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "settings"),
    [
        slow(6, {"exp_concavity": 0.01}),
        (12, {}),
        slow(12, {"initial_matrix": 0.01, "gamma": 2.0}),
        slow(3, {"initial_matrix": [[2, 1, 0], [1, 3, 0], [0, 0, 0.1]]}),
    ],
)
def test_ons_is_the_textbook_loop(x64, dim, settings):
    rng = np.random.default_rng(1)
    gradients = rng.normal(0.5, 1, (150, dim))
    axes, turn = np.linspace(0.2, 0.5, dim), random_rotation(rng, dim)
    domain, bound = cv.sets.Ellipsoid(axes, None, turn), np.linalg.norm(gradients, axis=1).max()
    gamma = settings.get("gamma", min(1 / (4 * bound), settings.get("exp_concavity", 1)) / 2)
    x, matrix, played = (
        np.zeros(dim),
        np.dot(settings.get("initial_matrix", gamma**-2), np.eye(dim)),
        [],
    )
    for g in gradients:
        played.append(x)
        matrix = matrix + np.outer(g, g)
        x = np.asarray(domain.project(x - np.linalg.solve(matrix, g) / gamma, matrix))
    assert_allclose(play(ONS(**settings), gradients, domain), played, atol=1e-10)


@pytest.mark.slow
def test_a_tiny_start_is_right_or_refused():
    gradients, domain = np.array([[0.6, 0.8]] * 2), cv.sets.Ball(2, 10.0)
    tiny, env = ONS(initial_matrix=1e-8, gamma=1.0), cv.envs.Sequence(gradients)
    with pytest.raises(ValueError, match="initial_matrix is too small.*float64"):
        play(tiny, gradients, domain)
    with pytest.raises(ValueError, match="initial_matrix is too small"):
        cv.simulate(cv.learners.ABProd(tiny), env, domain, rounds=2, seeds=1, dtype="float32")
    result = cv.simulate(tiny, env, domain, rounds=2, seeds=1, keep="decisions")
    assert_allclose(result["decisions"][0, 0, 1], [-0.6, -0.8], rtol=1e-6)
    traced = jax.jit(lambda start: play(ONS(initial_matrix=start, gamma=1.0), gradients, domain))
    assert np.isnan(traced(1e-8)[1]).all()
    assert_allclose(traced(1.3e-4)[1], [-0.6, -0.8], rtol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["inverted", "low rank", "diagonal"])
def test_a_structured_metric_projects_as_its_entries_do(x64, kind):
    rng, dim = np.random.default_rng(2), 10
    domain = cv.sets.Ellipsoid(np.linspace(0.3, 1, dim), rng.normal(size=dim))
    rows = rng.normal(size=(60, 4, dim)) * 10 ** rng.uniform(-1, 2, (60, 1, 1))
    ways = np.asarray(jax.vmap(domain.minimize_linear)(rng.normal(size=(60, dim)))) - domain.center
    points = domain.center + ways * np.append(0.5, 1 + np.geomspace(1e-9, 1e4, 59))[:, None]

    def metric(rows):
        if kind == "inverted":
            return Inverted(rows.T @ rows, jnp.linalg.inv(jnp.eye(dim) + rows.T @ rows))
        return LowRank(jnp.ones(dim), rows) if kind == "low rank" else LowRank(rows[0] ** 2)

    def projections(form, rows):
        return jax.vmap(lambda y, rows: domain.project(y, form(metric(rows))))(points, rows)

    forms = lambda metric: metric, lambda metric: metric.dense()
    ours, dense = (
        jax.jit(jax.jacfwd(lambda s, f=f: (projections(f, s * rows),) * 2, has_aux=True))(1.0)
        for f in forms
    )
    assert_allclose(ours[1], dense[1], atol=1e-9)
    assert_allclose(ours[0], dense[0], atol=1e-7)
    assert_allclose(jax.jit(lambda: projections(forms[0], rows))(), dense[1], atol=1e-9)


def test_a_small_step_keeps_its_digits_in_an_ill_conditioned_metric():
    rng, ball = np.random.default_rng(3), cv.sets.Ball(3)
    metrics = np.stack([random_metric(rng, 3, 5) for _ in range(100)]).astype(np.float32)
    points = rng.normal(size=(100, 3))
    points = (1.0001 * points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    single = jax.vmap(ball.project)(points, metrics)
    with jax.enable_x64(True):
        double = jax.vmap(ball.project)(points.astype(float), metrics.astype(float))
    assert_allclose(single, double, atol=5e-6)


@pytest.mark.parametrize(("dim", "m"), [(3, 3), slow(12, 3)])
def test_the_sketch_is_frequent_directions(x64, dim, m):
    vectors = np.random.default_rng(4).normal(size=(25, dim)) * np.arange(1, dim + 1)

    def gram(vectors):
        sketch = jax.lax.scan(lambda s, v: (s.add(v, 0), None), Sketch.none(vectors[0], m), vectors)
        return sketch[0].rows.T @ sketch[0].rows

    def by_numpy(vectors):
        rows = np.zeros((m - 1, dim))
        for v in vectors:
            rows = np.vstack([rows, v])
            if len(rows) == 2 * m:
                _, sizes, right = np.linalg.svd(rows, full_matrices=False)
                rows = np.sqrt(sizes[: m - 1] ** 2 - sizes[m - 1] ** 2)[:, None] * right[: m - 1]
        return rows.T @ rows

    way = np.random.default_rng(5).normal(size=vectors.shape)
    value, slope = jax.jit(lambda: jax.jvp(gram, (vectors,), (way,)))()
    assert_allclose(value, by_numpy(vectors), atol=1e-9)
    differenced = (by_numpy(vectors + 1e-6 * way) - by_numpy(vectors - 1e-6 * way)) / 2e-6
    assert_allclose(slope, differenced, atol=1e-4)


@pytest.mark.slow
def test_a_sketch_that_discards_nothing_is_the_full_matrix(x64):
    rng = np.random.default_rng(6)
    gradients = rng.normal(0.3, 1, (200, 2)) @ rng.normal(size=(2, 12))
    domain = cv.sets.Ellipsoid(np.linspace(0.5, 1, 12))
    sketched, full = (play(MetaGrad(sketch=m), gradients, domain) for m in (3, None))
    assert_allclose(sketched, full, atol=1e-7)


DRIFT_PAIRS = [
    (name, direction)
    for name in ROSTER
    if name not in ("hints", "bayes", "optax", "ofw_line_search")
    for direction in ("along", "across")
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "direction"), sample_pairs(DRIFT_PAIRS, [("ons", "along"), ("ons", "across")])
)
def test_nothing_drifts_over_a_long_run_in_float32(name, direction):
    """Noise on one line, along or across the mean, makes the matrices most ill-conditioned."""
    rounds = 10**6 if FULL_MATRIX or name in ("ons", "maler") else 10**5
    signs = np.random.default_rng(7).choice([-0.7, 0.7], (rounds, 1))
    table = signs * {"along": [0.6, 0.8], "across": [0.8, -0.6]}[direction] + [0.18, 0.24]
    game = ROSTER[name](), cv.envs.Sequence(table, 1.0), cv.sets.Ellipsoid([1, 0.5])
    options = {"rounds": rounds, "seeds": 1, "engine": "scalar"}
    single, double = (
        cv.simulate(*game, dtype=d, **options)["final"] for d in ("float32", "float64")
    )
    assert_allclose(single, double, rtol=0.15, atol=0.5)


@pytest.mark.slow
def test_factorisations_on_every_core_do_not_wait_for_each_other():
    script = """
import jax.numpy as jnp, numpy as np, jax, curvoco as cv
from support import Rule
def move(x, g, problem):
    return problem.domain.project(x - jnp.linalg.inv(jnp.eye(16) + jnp.outer(g, g)) @ g)
game = Rule(move), cv.envs.Coin(0.1, dim=16), cv.sets.Ball(16)
final = cv.simulate(*game, rounds=40, seeds=1000, engine="vmap")["final"][0, 999]
alone = cv.rollout(*game, jax.random.fold_in(jax.random.key(0), 999), rounds=40)
np.testing.assert_allclose(final, alone.regret[-1], rtol=1e-4)
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, timeout=120, cwd=Path(__file__).parent
    )
