"""Curved losses: their means, their bounds, and their best points against a general solver."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from roster import FULL_MATRIX
from support import COIN, ELLIPSE, Fixed, slow

import curvoco as cv
from curvoco import envs

KEY, BALL = jax.random.key(0), cv.sets.Ball(2)
RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(60, 6)) * [1, 1, 3, 0.1, 1, 1]
VALUES = ROWS @ RNG.normal(size=6) + RNG.normal(size=60)

READY = {
    "gaussian": envs.Gaussian([0.1, -0.3], 0.5),
    "sphere": envs.Sphere([0.1, -0.3], 0.5),
    "coins": envs.IndependentCoins([0.2, -0.5]),
    "strongly convex": envs.StronglyConvex(COIN, 0.5, [0, 1]),
    "exp-concave": envs.ExpConcave([0, 33 / 32]),
    "least squares": envs.LeastSquares([0.5, 1.0]),
    "logistic": envs.Logistic([2.0, 1.0]),
    "hinge": envs.Hinge([2.0, 1.0]),
    "portfolio": envs.Portfolio([[1, 2], [1, 0.5], [1.1, 1]]),
    "resampled": envs.Data(ROWS[:, :2], VALUES, "squared", "resampled"),
}


@pytest.mark.parametrize("name", READY)
def test_the_mean_and_the_bound_are_those_of_the_draws(x64, name):
    env, domain = READY[name], cv.sets.Box([0.5, 0.1], [2.0, 1.5])
    x, elsewhere = jnp.array([0.9, 0.3]), jnp.array([1.5, 1.2])

    @jax.jit
    def measured():
        def draw(state, t):
            return env.step(state, jax.random.fold_in(KEY, t), t, x)

        zs = jax.lax.scan(draw, first := env.init(KEY, domain), jnp.arange(1, 40_001))[1]
        corners = jnp.array([[0.5, 0.1], [0.5, 1.5], [2, 0.1], [2, 1.5]])
        slopes = jax.vmap(jax.vmap(jax.grad(env.loss), (None, 0)), (0, None))(corners, zs)
        means = [env.expected_loss(first)(point) for point in (x, elsewhere)]
        return jax.vmap(env.loss, (None, 0))(x, zs), means, slopes, env.gradient_bound(domain)

    losses, (mean, other), slopes, bound = measured()
    assert abs(losses.mean() - mean) < 4 * losses.std() / 200 < abs(losses.mean() - other)
    assert bound / 2 < np.linalg.norm(slopes, axis=-1).max() <= bound * (1 + 1e-12)


def by_cvxpy(loss, rows, targets, constraints):
    cp = pytest.importorskip("cvxpy")
    x = cp.Variable(rows.shape[1])
    losses = {
        "squared": lambda p: cp.square(p - targets),
        "logistic": lambda p: cp.logistic(-cp.multiply(targets, p)),
        "hinge": lambda p: cp.pos(1 - cp.multiply(targets, p)),
        "absolute": lambda p: cp.abs(p - targets),
    }
    total = cp.sum(losses[loss](rows @ x))
    least = cp.Problem(cp.Minimize(total), constraints(cp, x)).solve("CLARABEL")
    x.value = np.zeros(rows.shape[1])
    return total.value - least


SETS = {
    "ball": (lambda d: cv.sets.Ball(d, 1.5), lambda cp, x: [cp.norm(x) <= 1.5]),
    "wide": (lambda d: cv.sets.Ball(d, 300), lambda cp, x: [cp.norm(x) <= 300]),
    "box": (lambda d: cv.sets.Box(-0.5, np.ones(d)), lambda cp, x: [x >= -0.5, x <= 1]),
    "l3": (lambda d: cv.sets.LpBall(d, 3), lambda cp, x: [cp.norm(x, 3) <= 1]),
}
ALWAYS = [
    ("squared", "box", 2),
    ("logistic", "ball", 2),
    ("hinge", "wide", 6),
]


CASES = itertools.product(("squared", "logistic", "hinge", "absolute"), SETS, (2, 6))
SAMPLE = [
    *ALWAYS,
    *[("squared", "l3", 6), ("squared", "wide", 6), ("logistic", "box", 6), ("hinge", "l3", 2)],
    *[("absolute", "ball", 2), ("absolute", "box", 6)],
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "kind", "dim"),
    [case if case in ALWAYS else slow(*case) for case in (CASES if FULL_MATRIX else SAMPLE)],
)
def test_the_best_point_in_hindsight_at_each_recorded_round(loss, kind, dim):
    targets = VALUES if loss in ("squared", "absolute") else np.sign(VALUES)
    named = (lambda p, y: jnp.abs(p - y)) if loss == "absolute" else loss
    env, (make, constraints) = envs.Data(ROWS[:, :dim], targets, named), SETS[kind]
    record = [1, 3, 10, 60]
    result = cv.simulate(Fixed((0.0,) * dim), env, make(dim), rounds=60, seeds=1, record=record)
    exact = [by_cvxpy(loss, ROWS[:n, :dim], targets[:n], constraints) for n in record]
    assert_allclose(result["regret"][0], exact, atol=1e-5, rtol=1e-6)
    assert 0 <= result["gap"].min() <= result["gap"].max() < 1e-4


@pytest.mark.slow
def test_pseudo_regret_is_against_the_exact_optimum():
    """The portfolio of cash and a stock that doubles or halves is best when split evenly."""
    env = envs.Portfolio([[1, 2], [1, 0.5]])
    result = cv.simulate(Fixed((1.0, 0.0)), env, cv.sets.Simplex(2), rounds=1000, seeds=2)
    assert_allclose(result["final"], 1000 * np.log(1.5 * 0.75) / 2, rtol=1e-9)
    assert result.attrs["regret"] == "pseudo" and result["gap"].max() < 1e-8


@pytest.mark.slow
def test_a_mean_loss_with_no_derivative_at_the_centre():
    def mean_loss(x):
        return jnp.linalg.norm(x) ** 2 - x[0]

    env = envs.Stochastic(
        lambda key: 0.0, lambda x, z: x @ x - x[0], lipschitz=3, mean_loss=mean_loss
    )
    assert_allclose(
        cv.rollout(Fixed((1.0, 0.0)), env, BALL, KEY, rounds=4).regret[-1], 1, rtol=1e-5
    )


@pytest.mark.slow
def test_an_adaptive_adversary_with_kinks_has_a_best_point_too(x64):
    """The losses are `|x - z|`, so the best point is a median."""
    env = envs.Adversary(
        lambda decision, t: -jnp.sin(3 * decision + t),
        lambda x, z: jnp.abs(x - z).sum(),
        lipschitz=1,
    )
    run = cv.rollout(cv.learners.OGD(), env, cv.sets.Ball(1), KEY, rounds=40)
    x = np.asarray(run.decisions)[:, 0]
    z = -np.sin(3 * x + np.arange(1, 41))
    best = [np.abs(np.median(z[:n]) - z[:n]).sum() for n in range(1, 41)]
    assert_allclose(run.regret, np.abs(x - z).cumsum() - best, atol=1e-9)


def test_the_mean_of_a_kinked_loss_is_not_the_loss_of_the_mean():
    env = envs.Stochastic(
        lambda key: jax.random.normal(key, (2,)),
        lambda x, z: jnp.abs(x - z).sum(),
        lipschitz=2,
        mean=[0, 0],
    )
    with pytest.raises(ValueError, match="not linear in z"):
        cv.rollout(Fixed((0.0, 0.0)), env, ELLIPSE, KEY, rounds=2, comparator=[0, 0])


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", pytest.param("logistic", marks=pytest.mark.slow)])
def test_the_derivative_follows_the_comparator(x64, loss):
    @jax.jit
    def regret(s):
        env = envs.Data(ROWS[:20, :2] + s, np.sign(VALUES[:20]), loss)
        domain = cv.sets.Ball(2, s / 4)
        return cv.rollout(cv.learners.OGD(0.1), env, domain, KEY, rounds=20, record=[20]).regret[0]

    slope = (regret(0.500001) - regret(0.499999)) / 2e-6
    assert float(jax.grad(regret)(0.5)) == pytest.approx(float(slope), rel=1e-5)


@pytest.mark.slow
def test_metagrad_on_the_slab_predicts_within_it_and_others_are_refused(x64):
    env, slab = envs.Data(ROWS[:, :3], VALUES, "squared"), cv.sets.PredictionSlab(3, 0.5)
    run = cv.rollout(cv.learners.MetaGrad(5.0), env, slab, KEY, rounds=60, comparator=np.zeros(3))
    predictions = np.sum(run.decisions * ROWS[:, :3], axis=1)
    assert np.abs(predictions).max() == pytest.approx(0.5) and np.abs(run.decisions).max() > 0.5
    assert_allclose(run.regret, np.cumsum((predictions - VALUES) ** 2 - VALUES**2), atol=1e-9)
    for learner, comparator, message in [
        (cv.learners.OGD(), np.zeros(3), "OGD cannot play on a PredictionSlab"),
        (cv.learners.MetaGrad(), np.zeros(3), "needs sigma"),
        (cv.learners.MetaGrad(1.0), None, "name a comparator"),
    ]:
        with pytest.raises(ValueError, match=message):
            cv.simulate(learner, env, slab, rounds=60, seeds=1, comparator=comparator)


def test_the_slab_projects_as_its_two_halfspaces_do(x64):
    metric = ROWS[:5, :3].T @ ROWS[:5, :3]
    slab, rows = cv.sets.PredictionSlab(3, 0.5).at(ROWS[0, :3]), [ROWS[0, :3], -ROWS[0, :3]]
    wide = cv.sets.Polytope([*rows, *np.eye(3), *-np.eye(3)], [0.5, 0.5, *[1e3] * 6])
    for y in 3 * ROWS[:6, :3]:
        assert_allclose(slab.project(y, metric), wide.project(y, metric), atol=1e-9)


@pytest.mark.slow
def test_a_guarded_loop_in_a_sampler_terminates_in_validation_and_in_the_solver():
    def sample(key):
        def double_to_one(size):  # it would never end for a size of 0
            return jax.lax.while_loop(lambda size: size < 1, lambda size: 2 * size, size)

        size = jnp.where(jax.random.bernoulli(key), 0.25, 0.0)
        return jax.lax.cond(size > 0, double_to_one, lambda size: size + 1, size)

    env = envs.Stochastic(sample, lambda x, z: jnp.exp(z * x[0]), lipschitz=3)
    result = cv.simulate(Fixed((0.0,) * 5), env, cv.sets.Ball(5), rounds=8, seeds=2, record=[8])
    assert_allclose(result["final"], 8 * (1 - np.exp(-1)))
