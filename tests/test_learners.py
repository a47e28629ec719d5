import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bounds import BOUNDS, Run
from hypothesis import given, settings
from hypothesis import strategies as st
from roster import ROSTER
from support import BUILT_IN, ELLIPSE, Rule, slow_but, zigzag

import curvoco as cv
from curvoco.base.pytrees import cast, pytree
from curvoco.game import MAX_ROUNDS

KEY = jax.random.key(0)
each_learner = pytest.mark.parametrize("name", slow_but(BUILT_IN, ["OGD"]))


def play(learner, gradients, domain=ELLIPSE, lipschitz=None, **options):
    env = cv.envs.Sequence(gradients, lipschitz)
    return cv.rollout(learner, env, domain, KEY, rounds=len(gradients), **options)


def test_ogd_is_the_textbook_loop(x64):
    gradients, x, played = np.random.default_rng(0).normal(size=(200, 3)), np.zeros(3), []
    for t, g in enumerate(gradients, 1):
        played.append(x)
        x = x - 0.7 * g / math.sqrt(t)
        x = x * min(1, 2 / np.linalg.norm(x))
    run = play(cv.learners.OGD(0.7), gradients, cv.sets.Ball(3, 2))
    paid = np.cumsum(np.sum(gradients * played, axis=1))
    np.testing.assert_allclose(run.decisions, played, atol=1e-12)
    np.testing.assert_allclose(run.regret, paid + 2 * np.linalg.norm(gradients.cumsum(0), axis=1))


@pytest.mark.slow
@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.floats(0, 1), st.floats(0, 1))
def test_proved_bounds_hold_on_random_mixes(seed, noise, swing):
    rng = np.random.default_rng(seed)
    g = noise * rng.normal(size=(4000, 2)) + swing * zigzag(4000, 0) + rng.normal(size=2) / 9
    g /= np.maximum(1, np.linalg.norm(g, axis=1, keepdims=True))
    best = np.asarray(ELLIPSE.minimize_linear(g.sum(0)))
    for name in "OGD", "Maler":
        run = play(BUILT_IN[name], g, lipschitz=1)
        seen = Run(np.asarray(run.decisions), g, best, 1.0, ELLIPSE, None, None)
        assert run.regret[-1] <= BOUNDS[name.lower()](seen)


@each_learner
def test_a_decision_has_not_seen_its_own_round(name):
    first = np.random.default_rng(2).uniform(-0.7, 0.7, (12, 2))
    second = np.vstack([first[:4], -first[4:]])
    a, b = (play(BUILT_IN[name], gradients, lipschitz=1).decisions for gradients in (first, second))
    np.testing.assert_array_equal(a[:5], b[:5])
    assert not np.allclose(a[5], b[5])


@pytest.mark.parametrize("name", slow_but(["FTL", "OGD", "Maler"], ["OGD"]))
def test_units_only_rescale_a_run(name):
    gradients = np.random.default_rng(3).uniform(-0.6, 0.7, (12, 2))
    expected = play(BUILT_IN[name], gradients).decisions
    for scale in 2.0**-40, 2.0**40:
        run = play(BUILT_IN[name], gradients * scale, cv.sets.Ellipsoid([scale, scale / 2]))
        np.testing.assert_allclose(run.decisions / scale, expected, atol=1e-6)


@pytest.mark.slow
@each_learner
def test_the_gradient_of_a_run_matches_finite_differences(x64, name):
    gradients = np.random.default_rng(4).uniform(-0.4, 0.7, (30, 2))

    @jax.jit
    def regret(s):
        domain = cv.sets.Ellipsoid([1.0, s])
        return play(BUILT_IN[name], gradients + s / 9, domain, 2.0, record=[7, 30]).regret.sum()

    slope = float(regret(0.500001) - regret(0.499999)) / 2e-6
    assert float(jax.grad(regret)(0.5)) == pytest.approx(slope, 1e-5)


TINY_GRADIENTS = np.random.default_rng(5).normal(0.2, 1, (40, 2)) / 4


@pytest.mark.parametrize("diagonal", [False, True])
def test_adagrad_on_tiny_gradients_is_the_textbook_loop(diagonal):
    """Their squares underflow in float32, and `lipschitz` gives no hint of their size."""
    domain, epsilon = cv.sets.Box([-1, -1], [1, 1]), 1e-37 if diagonal else None
    learner = cv.learners.AdaGrad(0.5, diagonal, epsilon)
    compiled = jax.jit(lambda table: play(learner, table, domain, 1.0).decisions)
    for scale in 1.0, 1e-20, 1e-30, np.geomspace(1e-30, 1e10, 40)[:, None]:
        x, squares, expected = np.zeros(2), epsilon or 0, []
        for g in scale * TINY_GRADIENTS:
            expected.append(x)
            squares += g * g if diagonal else g @ g
            x = np.clip(x - 0.5 * g / np.sqrt(squares), -1, 1)
        np.testing.assert_allclose(compiled(scale * TINY_GRADIENTS), expected, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [2, 12])
def test_adagrad_on_tiny_gradients_in_a_float32_simulation(dim):
    table = np.tile(TINY_GRADIENTS, dim // 2) / dim
    game = cv.learners.AdaGrad(), cv.envs.Sequence(table, 1.0), cv.sets.Ball(dim)
    options = {"rounds": 40, "seeds": 1, "sweep": {"env.gradients": [table, 1e-20 * table]}}
    usual, tiny = cv.simulate(*game, dtype="float32", **options)["final"].to_numpy().ravel()
    assert tiny / 1e-20 == pytest.approx(usual, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ogd_running_max", "metagrad_full", "metagrad_coord", "ftl"])
def test_learners_that_need_no_bound_ignore_the_scale(name):
    compiled = jax.jit(lambda table: play(ROSTER[name](), table, lipschitz=1.0).decisions)
    for scale in 2.0**-66, 2.0**-90:
        np.testing.assert_allclose(
            compiled(scale * TINY_GRADIENTS), compiled(TINY_GRADIENTS), atol=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(ROSTER) - {"hints", "bayes", "optax"}))
def test_counters_do_not_overflow_at_the_longest_horizon(x64, name):
    """The last round gives the same with int32 counters as with int64 counters."""
    learner, domain = ROSTER[name](), cast(ELLIPSE, float)
    problem = cv.learners.Problem(domain, MAX_ROUNDS, jnp.ones(()), KEY)

    def play_last_round(dtype):
        def set_counter(path, leaf):
            is_counter = jax.tree_util.keystr(path).endswith(".seen")
            return jnp.full(leaf.shape, MAX_ROUNDS - 1, dtype) if is_counter else leaf

        state = jax.tree.map_with_path(set_counter, learner.init(problem))
        return learner.predict(learner.update(state, jnp.array([0.6, -0.3]), problem, **loss))

    loss = {"loss": lambda x: x @ jnp.array([0.6, -0.3])} if name == "usc" else {}
    narrow, wide = jax.jit(lambda: [*map(play_last_round, (np.int32, np.int64))])()
    np.testing.assert_allclose(narrow, wide, rtol=1e-12, equal_nan=False)


def test_a_users_stepper_counts_in_int64_in_a_float64_run(x64):
    @pytree
    class CubicSteps(cv.learners.parts.Stepper):
        def move(self, point, gradient, memory, t, problem):
            return jnp.full(2, t * t * t / 1e11)

    run = play(CubicSteps(), np.zeros((2001, 2)), record=[2001])
    np.testing.assert_allclose(run.decisions, 2000**3 / 1e11)


def test_a_learner_that_changes_its_state_is_told_so():
    with pytest.raises(
        TypeError, match=r"Rule.update changed state from float32\[2\] to float32\[\]"
    ):
        play(Rule(lambda x, g, problem: g[0]), np.ones((3, 2)))
    with pytest.raises(TypeError, match="Rule.update must return a state with the structure"):
        play(Rule(lambda x, g, problem: (x, g)), np.ones((3, 2)))
