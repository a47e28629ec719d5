"""The default dtype gives the float64 answer, whatever the data and the user's code."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import COIN, ELLIPSE, Fixed, Rule, slow

import curvoco as cv
from curvoco import envs, sets
from curvoco.learners import FTL, OGD
from curvoco.simulation import float64_replay

KEY = jax.random.key(0)


@pytest.fixture
def always_replay(monkeypatch):
    """Treat every job as large, so that a user's code starts in float32."""
    monkeypatch.setattr(float64_replay, "_FEW_SEEDS", 0)
    monkeypatch.setattr(float64_replay, "_FEW_COORDINATES", 0)


def compute_ftl_regret(gradients):
    totals = gradients.cumsum(axis=0)
    chosen = gradients[np.arange(1, len(totals)), totals[:-1].argmin(axis=1)]
    return gradients[0].mean() + chosen.sum() - totals[-1].min()


@pytest.mark.parametrize(("offset", "dtype"), [(0, "float32"), (1e4, "float64")])
def test_an_offset_in_the_gradients_leaves_the_regret_on_a_simplex(offset, dtype):
    gradients = np.random.default_rng(0).random((10_000, 2)) + [0, 0.1]
    game = FTL(), envs.Sequence(gradients + offset), sets.Simplex(2)
    result = cv.simulate(*game, rounds=10_000, seeds=1)
    assert result.attrs["dtype"] == dtype
    run = cv.rollout(*game, KEY, rounds=10_000, record=[10_000])
    assert run.regret.dtype == np.float32
    for regret in result["final"].item(), run.regret[-1]:
        assert regret == pytest.approx(compute_ftl_regret(gradients), rel=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("always_replay")
@pytest.mark.parametrize("notion", ["pseudo", "hindsight"])
def test_a_constant_in_the_loss_leaves_the_regret(notion):
    """OGD with steps 1 / (2 t) plays the mean of the draws, so its regret has a closed form."""
    env = envs.Stochastic(
        lambda key: jax.random.uniform(key, (2,), minval=-0.3, maxval=0.3),
        lambda x, z: 1e3 + jnp.sum((x - z) ** 2),
        lipschitz=3,
        mean_loss=lambda x: 1e3 + 0.06 + x @ x,
    )
    options = {"rounds": 10_000, "seeds": 256, "regret": notion, "record": [10_000]}
    result = cv.simulate(OGD(strong_convexity=2.0), env, sets.Ball(2), **options)
    expected = 0.06 * (np.sum(1 / np.arange(1, 10_000)) + (notion == "hindsight"))
    assert result["lower"].item() < expected < result["upper"].item() < 1.15 * expected


@pytest.mark.slow
def test_the_interval_does_not_depend_on_a_boundary_that_is_never_reached():
    env = envs.StronglyConvex(envs.Gaussian([1.0, 2.0], 3.0), 1.0)
    options = {"rounds": 1000, "seeds": 64, "sweep": {"domain.radius": [100, 1e6]}}
    result = cv.simulate(OGD(strong_convexity=1.0), env, sets.Ball(2), **options)
    for name in "lower", "upper":
        assert_allclose(*result[name][0, :, -1], rtol=1e-4)


@pytest.mark.slow
def test_gradients_far_below_the_stated_bound_are_played_in_float64():
    def run(scale):
        env = envs.Adversary(lambda t: scale * jnp.cos(jnp.array([t, 2.0 * t])), lipschitz=2)
        return cv.simulate(FTL(), env, sets.Ball(2), rounds=100, seeds=200_000, record=[100])

    assert run(1e-25)["regret"].item() * 1e25 == pytest.approx(run(1.0)["regret"].item(), rel=1e-4)


def update_weights(weights, gradient, problem):
    weights = weights * jnp.exp(-0.2 * gradient)
    return weights / weights.sum()


@pytest.mark.parametrize("is_large", [False, slow(True)])
def test_a_users_weights_do_not_underflow(request, is_large, tmp_path):
    if is_large:
        request.getfixturevalue("always_replay")
    env = envs.Corrupted(envs.IndependentCoins([-0.5, 0.5]), 1000.0)
    options = {"rounds": 5000, "seeds": 8, "regret": "hindsight", "keep": "gradients"}
    options |= {"record": range(1, 5001), "checkpoint": tmp_path if is_large else None}
    result = cv.simulate(Rule(update_weights), env, sets.Simplex(2), **options)
    gradients = result["gradients"][0].to_numpy()
    totals = gradients.cumsum(axis=1)
    earlier = totals - gradients
    weights = np.exp(-0.2 * (earlier - earlier.min(axis=2, keepdims=True)))
    paid = np.sum(weights / weights.sum(axis=2, keepdims=True) * gradients, axis=(1, 2))
    assert_allclose(result["final"][0], paid - totals[:, -1].min(axis=1), rtol=1e-6)
    if is_large:
        assert cv.simulate(Rule(update_weights), env, sets.Simplex(2), **options).identical(result)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CubicStep:
    """Descent whose step size comes from the sum of squares, with an integer or a float counter."""

    first_round: int | float

    def init(self, problem):
        return problem.domain.center, self.first_round

    def predict(self, state):
        return state[0]

    def update(self, state, gradient, problem):
        x, t = state
        step = t / jnp.sqrt(jnp.abs(t * (t + 1) * (2 * t + 1) / 6) + 1)
        return problem.domain.project(x - step * gradient), t + 1


@pytest.mark.slow
@pytest.mark.usefixtures("always_replay")
def test_a_users_counter_does_not_overflow_and_safe_code_stays_in_float32():
    integer, real = (
        cv.simulate(CubicStep(first), COIN, sets.Ball(2), rounds=5000, seeds=16)
        for first in (1, 1.0)
    )
    assert (integer.attrs["dtype"], real.attrs["dtype"]) == ("float64", "float32")
    assert_allclose(integer["final"], real["final"], rtol=1e-3)


@pytest.mark.slow
def test_estimate_replays_a_users_code_too():
    integer, real = (
        cv.estimate(CubicStep(first), COIN, sets.Ball(2), rounds=5000, rtol=0.05)
        for first in (1, 1.0)
    )
    assert_allclose(integer["regret"], real["regret"], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("always_replay")
def test_an_overflow_in_a_rare_seed_is_found_by_its_extreme_regret():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class RarelyLarge(Fixed):
        def init(self, problem):
            size = jnp.where(jax.random.uniform(problem.key) < 0.01, 50_000, 1)
            return jnp.array(self.point) * jnp.sign(size * size)

    result = cv.simulate(RarelyLarge((0.0, 0.25)), COIN, ELLIPSE, rounds=8, seeds=512)
    assert_allclose(result["final"], 8 * 0.5 * 0.25)


@pytest.mark.slow
def test_rollout_replays_a_users_code_too():
    integer, real = (
        cv.rollout(CubicStep(first), COIN, sets.Ball(2), KEY, rounds=5000) for first in (1, 1.0)
    )
    assert integer.regret.dtype == np.float32
    assert_allclose(integer.regret, real.regret, rtol=1e-3, atol=1e-3)


def test_the_round_number_does_not_overflow_in_an_adversary():
    env = envs.Adversary(lambda t: jnp.array([t * t / 1e10]), lipschitz=1)
    result = cv.simulate(Fixed((0.0,)), env, sets.Ball(1), rounds=10**5, seeds=1)
    assert result["final"].item() == pytest.approx(np.sum(np.arange(1.0, 10**5 + 1) ** 2) / 1e10)


@pytest.mark.slow
@pytest.mark.usefixtures("always_replay")
def test_a_numpy_array_in_a_closure_keeps_its_digits_and_stays_usable():
    table = 1e4 + np.random.default_rng(0).random((2000, 2))
    look_up = jax.jit(lambda t: jnp.asarray(table)[t - 1] + 0 * (jnp.ones(2000) @ table))
    assert look_up(1).dtype == np.float32
    env = envs.Adversary(lambda t: look_up(t), lipschitz=2e4)
    result = cv.simulate(FTL(), env, sets.Simplex(2), rounds=2000, seeds=1)
    assert result["final"].item() == pytest.approx(compute_ftl_regret(table), rel=1e-6)
    assert jax.jit(lambda x: x @ table)(jnp.ones(2000)).dtype == np.float32


@pytest.mark.slow
def test_an_assignment_to_a_float32_array_does_not_warn_in_float64():
    def move(x, gradient, problem):
        return x * 0 + jnp.zeros(2, jnp.float32).at[1].set(-gradient[1])

    result = cv.simulate(Rule(move), COIN, ELLIPSE, rounds=8, seeds=2)
    assert result.attrs["dtype"] == "float64"
    assert_allclose(result["final"], 0.25)


def test_code_that_fixes_float32_still_runs_and_says_that_it_is_unchecked():
    def halve(x, gradient, problem):
        return jax.lax.fori_loop(0, 1, lambda _, y: y + x / 2, jnp.zeros(2, jnp.float32))

    with pytest.warns(RuntimeWarning, match="could not be checked.*fails in float64"):
        result = cv.simulate(Rule(halve), COIN, ELLIPSE, rounds=8, seeds=2)
    assert_allclose(result["final"], 8 * 0.25)


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, slow(True)])
def test_an_infeasible_decision_between_recorded_rounds_is_found(request, is_large):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class LeavesOnce:
        def init(self, problem):
            return 1

        def predict(self, t):
            return jnp.array([0.0, 1.0]) * (t == 5)

        def update(self, t, gradient, problem):
            return t + 1

    if is_large:
        request.getfixturevalue("always_replay")
    with pytest.warns(RuntimeWarning, match="outside the domain"):
        result = cv.simulate(LeavesOnce(), COIN, ELLIPSE, rounds=9, seeds=2, record=[9])
    assert result["infeasible"].item()


@pytest.mark.slow
def test_float32_constants_are_feasible_on_a_simplex_in_float64():
    uniform, env = jnp.full(3, 1 / 3), envs.IndependentCoins([-0.5, 0.5, 0.0])
    learners = {"inside": Rule(lambda *_: uniform), "outside": Rule(lambda *_: 1.001 * uniform)}
    with pytest.warns(RuntimeWarning, match="'outside' chose points outside the domain"):
        result = cv.simulate(learners, env, sets.Simplex(3), rounds=4, seeds=2)
    assert result.attrs["dtype"] == "float64"
    assert result["infeasible"].to_numpy().tolist() == [False, True]


@pytest.mark.parametrize("notion", ["hindsight", slow("pseudo")])
def test_a_loss_that_is_nan_with_a_finite_gradient_spoils_the_run(notion):
    env = envs.Stochastic(
        lambda key: jax.random.uniform(key, (2,), minval=-0.1),
        lambda x, z: z @ x + jnp.log(z[0]),
        lipschitz=2,
        mean_loss=(lambda x: 0.45 * x.sum()) if notion == "pseudo" else None,
    )
    with pytest.warns(RuntimeWarning, match="non-finite in 2 of 2"):
        result = cv.simulate(OGD(), env, ELLIPSE, rounds=200, seeds=2, regret=notion)
    assert np.isnan(result["final"]).all()
