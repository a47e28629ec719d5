"""The comparator does not depend on the units of a column, or on a boundary far away."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize
from support import Fixed, slow

import curvoco as cv
from curvoco import envs, sets

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
ROWS = RNG.normal(size=(120, 3))
TARGETS = ROWS @ [0, 1, -0.7] + 0.5 * RNG.normal(size=120) + 0.5
TABLES = [ROWS * [10, 1, 1] + [2000, 0, 0], ROWS * [1e6, 1e3, 1] + [1.6e9, 0, 0]]


def test_timestamps_beside_a_sign():
    """The point (0, 1) has no loss, so the regret is the learner's own loss."""
    rows, targets = np.array([[1.6e9, 1], [1.6e9, -1]] * 2), np.array([1.0, -1] * 2)
    game = cv.learners.OGD(), envs.Data(rows, targets, "squared"), sets.Ball(2, 2)
    result = cv.simulate(*game, rounds=4, seeds=1, keep="decisions")
    paid = np.square(np.sum(result["decisions"][0, 0].to_numpy() * rows, axis=1) - targets).sum()
    assert paid == pytest.approx(26.773, abs=1e-3)
    assert result["final"].item() == pytest.approx(paid) and result["gap"].max() < 1e-6


def compute_least_loss(loss, rows, targets):
    """Over all points, on columns of size 1."""
    rows, count = rows / np.abs(rows).max(axis=0), len(rows)
    if loss == "squared":
        return np.linalg.lstsq(rows, targets)[1][0]
    if loss == "logistic":
        return minimize(lambda w: np.logaddexp(0, -targets * (rows @ w)).sum(), np.zeros(3)).fun
    slopes, offsets = (-targets[:, None] * rows, -np.ones(count))
    if loss == "absolute":
        slopes, offsets = np.vstack([rows, -rows]), np.append(targets, -targets)
    slack = np.tile(-np.eye(count), (len(slopes) // count, 1))
    bounds = [(None, None)] * 3 + [(0, None)] * count
    return linprog([0] * 3 + [1] * count, np.hstack([slopes, slack]), offsets, bounds=bounds).fun


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "domain"),
    [
        ("squared", sets.Ball(3, 50)),
        slow("squared", sets.Box(-50, [50] * 3)),
        slow("squared", sets.Box(-30, [50] * 3)),  # the centre's loss is 1e20 times the regret
        slow("logistic", sets.LpBall(3, 3, 50)),
        slow("hinge", sets.Ball(3, 50)),
        slow("absolute", sets.Ball(3, 50)),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_columns_of_any_size_in_simulate_and_in_a_float32_rollout(loss, domain):
    learner, options = Fixed((0.0,) * 3), {"rounds": 120, "record": [120]}
    targets = np.sign(TARGETS) if loss in ("logistic", "hinge") else TARGETS
    link = (lambda prediction, y: jnp.abs(prediction - y)) if loss == "absolute" else loss
    trace = jax.jit(lambda env: cv.rollout(learner, env, domain, KEY, **options))
    for rows in TABLES:
        env = envs.Data(rows, targets, link)
        at_center = float(jnp.sum(env.link(jnp.zeros(120), targets)))
        expected = at_center - compute_least_loss(loss, rows, targets)
        result = cv.simulate(learner, env, domain, seeds=1, **options)
        assert result["final"].item() == pytest.approx(expected, rel=1e-6)
        assert result["gap"].item() < 1e-3 * expected
        assert float(trace(env).regret[0]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_the_mean_loss_of_a_model_with_one_large_feature():
    weights = np.array([1e-4, 1.0, -0.7])
    game = Fixed((0.0,) * 3), envs.LeastSquares(weights, features=TABLES[0]), sets.Ball(3, 2)
    expected = 1000 * np.mean((TABLES[0] @ weights) ** 2)
    assert_allclose(cv.simulate(*game, rounds=1000, seeds=2)["final"], expected, rtol=1e-5)
    run = cv.rollout(*game, KEY, rounds=1000, record=[1000])
    assert run.regret[0] == pytest.approx(expected, rel=1e-4) and run.gap[0] < 5e-3 * expected


@pytest.mark.slow
def test_the_mean_loss_on_a_simplex_whose_centre_has_a_far_larger_loss():
    rows, weights = ROWS * [1e6, 1, 1] + [1.6e9, 0, 0], np.array([0, 0.3, 0.7])
    game = Fixed((0.0, 1.0, 0.0)), envs.LeastSquares(weights, features=rows), sets.Simplex(3)
    expected = 100 * np.mean((rows @ (weights - [0, 1, 0])) ** 2)
    assert_allclose(cv.simulate(*game, rounds=100, seeds=2)["final"], expected, rtol=1e-5)


@pytest.mark.slow
def test_a_large_column_among_more_than_512():
    rows, targets = RNG.normal(size=(600, 520)), RNG.normal(size=600)
    rows[:, 0] += 2e5
    game = Fixed((0.0,) * 520), envs.Data(rows, targets, "squared"), sets.Ball(520, 10)
    result = cv.simulate(*game, rounds=600, seeds=1, record=[600])
    expected = targets @ targets - np.linalg.lstsq(rows, targets)[1][0]
    assert result["final"].item() == pytest.approx(expected, rel=1e-6)
    assert result["gap"].item() < 1e-4 * expected
