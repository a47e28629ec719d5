"""`tune` against grids and known optima, and `worst_case` against plain loops and proved bounds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import COIN, ELLIPSE, Fixed

import curvoco as cv
from curvoco import envs, learners, sets
from curvoco.base.pytrees import replaced
from curvoco.learners import FTL, OGD
from curvoco.tuning import search

DISC = sets.Ball(2)
BRIEF = {"rounds": 50, "steps": 8, "batch": 4, "seeds": 64}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heavy:
    """A user's learner: a constant step along a moving average of the gradients."""

    rate: float
    momentum: float = 0.5

    def init(self, problem):
        return problem.domain.center, jnp.zeros_like(problem.domain.center)

    def predict(self, state):
        return state[0]

    def update(self, state, gradient, problem):
        velocity = self.momentum * state[1] + (1 - self.momentum) * gradient
        return problem.domain.project(state[0] - self.rate * velocity), velocity


def expected(learner, env=COIN, domain=ELLIPSE, rounds=50):
    result = cv.simulate(learner, env, domain, rounds=rounds, record=[rounds], seeds=4096, seed=9)
    return result["final"].mean().item()


def plain_regret(gradients, next_point):
    """On the unit disc."""
    x, total, paid = np.zeros(2), np.zeros(2), 0.0
    for t, g in enumerate(gradients, 1):
        paid, total = paid + g @ x, total + g
        x = next_point(x, g, total, t)
    return paid + np.linalg.norm(total)


def plain_ftl(x, g, total, t):
    return -total / np.linalg.norm(total)


def plain_ogd(x, g, total, t, lipschitz=1.0):
    y = x - 2 / (lipschitz * t**0.5) * g
    return y / max(1, np.linalg.norm(y))


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "rounds"), [(30, 100), (30, 1000), (1 / 30, 1000)])
def test_ogd_is_tuned_to_the_best_of_a_grid(factor, rounds):
    env, grid = envs.Coin(0.1), np.geomspace(0.05, 5, 49)
    regrets = [expected(OGD(size), env, rounds=rounds) for size in grid]
    assert 0 < np.argmin(regrets) < len(grid) - 1
    tuned = cv.tune(OGD(factor * grid[np.argmin(regrets)]), env, ELLIPSE, rounds=rounds)
    assert type(tuned) is OGD and isinstance(tuned.step_size, float)
    assert expected(tuned, env, rounds=rounds) < 1.02 * min(regrets)


@pytest.mark.slow
def test_an_open_default_is_tuned_and_the_answer_repeats():
    tuned = cv.tune(OGD(), COIN, ELLIPSE, **BRIEF)
    assert expected(tuned) < 0.9 * expected(OGD())
    assert cv.tune(OGD(), COIN, ELLIPSE, **BRIEF).step_size == tuned.step_size


@pytest.mark.slow
def test_a_users_settings_stay_in_range_where_regret_pulls_them_out():
    """Against alternating signs every step hurts, and a negative one would help."""
    env = envs.Sequence(np.outer((-1.0) ** np.arange(50), [1, 0]))
    tuned = cv.tune(Heavy(0.3), env, DISC, **BRIEF)
    assert tuned.rate > 0 and 0 < tuned.momentum < 1
    assert abs(expected(tuned, env, DISC)) < 0.01 * expected(Heavy(0.3), env, DISC)


@pytest.mark.slow
def test_only_the_named_settings_move_and_within_their_range():
    tuned = cv.tune(Heavy(0.005), COIN, ELLIPSE, settings={"rate": (0.001, 0.01)}, **BRIEF)
    assert tuned.momentum == 0.5 and 0.009 < tuned.rate <= 0.01


@pytest.mark.slow
def test_adam_finds_what_no_one_setting_can():
    """The entries of an array must move apart, to the weights behind the targets."""
    env = envs.LeastSquares([0.3, -0.4])
    tuned = cv.tune(Fixed(np.array([-0.2, 0.5])), env, DISC, **BRIEF | {"steps": 200})
    assert_allclose(tuned.point, [0.3, -0.4], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        learners.ONS(),
        learners.ABProd(OGD(20.0), OGD(0.001)),
        learners.FromOptax("adam", {"learning_rate": 1e-3, "b1": 0.9, "eps_root": 1e-8}),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_defaults_nested_learners_and_optimisers(learner):
    assert expected(cv.tune(learner, COIN, ELLIPSE, **BRIEF)) < 0.9 * expected(learner)


@pytest.mark.slow
def test_a_setting_whose_derivative_is_zero_is_still_tuned():
    env, learner = envs.BetaCoin(0.5, 8), learners.Bayes(envs.BetaCoin(0.5, 0.01))
    tuned = cv.tune(learner, env, ELLIPSE, settings="prior.k", **BRIEF | {"seeds": 4096})
    assert 5 < tuned.prior.k < 13  # the true prior is the best there is
    box = sets.Box([-1, -1], [1, 1])
    tuned = cv.tune(learners.Bayes(envs.Coin(0.5, 0.3)), envs.Coin(0.5, 0.8), box, **BRIEF)
    assert tuned.prior.p > 0.5


def choose_distribution(decision):
    return envs.Gaussian(jnp.array([0.05, 0.1]) - 0.5 * decision, 2.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        envs.SEA(choose_distribution, lipschitz=20.0),
        envs.Corrupted(envs.HiddenSign(0.2, 0.3), 1e4, lambda z, x, t, remaining: z + x / 2, 9.0),
    ],
    ids=["one mean loss", "two mean losses"],
)
def test_tune_descends_the_regret_that_it_scores(x64, env):
    """The comparator is shared, so the hindsight regret of each run has another derivative."""
    game = search.checked_game(OGD(0.3), env, DISC, 20)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), np.arange(16))

    def compute_mean(step_size):
        return search.compute_batch_regrets(replaced(game, learner=OGD(step_size)), keys).mean()

    def compute_score(step_size, regret=None):
        tried = replaced(game, learner=OGD(step_size), regret=regret)
        return search.judge(tried, 16, 0, "float64").regret

    value, derivative = jax.jit(jax.value_and_grad(compute_mean))(0.3)
    scored, hindsight = (
        (compute_score(0.3 + 1e-6, regret) - compute_score(0.3 - 1e-6, regret)) / 2e-6
        for regret in (None, "hindsight")
    )
    assert_allclose([value, derivative], [compute_score(0.3), scored], rtol=1e-4)
    assert abs(hindsight - scored) > 0.01 * abs(scored)


@pytest.mark.slow
def test_a_game_that_jumps_is_tuned():
    env = envs.Hinge([1.0, -1.0])
    options = {"rounds": 50, "comparator": np.zeros(2), "record": [50], "seeds": 1024}
    tuned = cv.tune(OGD(0.01), env, sets.Ball(2, 3.0), comparator=np.zeros(2), **BRIEF)
    result = cv.simulate({"start": OGD(0.01), "tuned": tuned}, env, sets.Ball(2, 3.0), **options)
    start, end = result["final"].mean("seed").to_numpy()
    assert end < start - 5


@pytest.mark.slow
def test_a_learner_without_a_reverse_mode_derivative_is_tuned():
    class Looping(Heavy):
        def update(self, state, gradient, problem):
            rate = jax.lax.while_loop(lambda rate: rate > 1, lambda rate: rate / 2, self.rate)
            return Heavy(rate, self.momentum).update(state, gradient, problem)

    learner = jax.tree_util.register_dataclass(Looping)(0.001)
    tuned = cv.tune(learner, COIN, ELLIPSE, settings="rate", **BRIEF)
    assert expected(tuned) < 0.9 * expected(learner)


@pytest.mark.slow
def test_the_answer_is_judged_on_seeds_that_did_not_choose_it(monkeypatch):
    seeds, judge = [], search.judge

    def watched(game, count, seed, dtype):
        seeds.append(seed)
        return judge(game, count, seed, dtype)

    monkeypatch.setattr(search, "judge", watched)
    cv.tune(OGD(), COIN, ELLIPSE, seed=3, **BRIEF)
    assert seeds[-1] != seeds[0] and 3 not in seeds


@pytest.mark.parametrize(
    ("learner", "options", "error", "message"),
    [
        (FTL(), {}, ValueError, "FTL has nothing to tune"),
        (OGD, {}, TypeError, "learner"),
        (OGD(), {"settings": ["stepsize"]}, ValueError, "step_size"),
        (OGD(), {"settings": 3}, TypeError, "list of names"),
        (OGD(), {"settings": {"step_size": (2, 1)}}, ValueError, r"\(low, high\)"),
        (OGD(5.0), {"settings": {"step_size": (1, 2)}}, ValueError, "within its range"),
        (OGD(), {"steps": 0}, ValueError, "steps"),
        (OGD(), {"batch": 0}, ValueError, "batch"),
        (OGD(), {"seed": -1}, ValueError, "seed"),
    ],
)
def test_tune_refuses(learner, options, error, message):
    with pytest.raises(error, match=message):
        cv.tune(learner, COIN, ELLIPSE, rounds=10, **options)


def test_a_search_cannot_be_traced():
    with pytest.raises(TypeError, match="use rollout"):
        jax.jit(lambda size: cv.tune(OGD(size), COIN, ELLIPSE, rounds=10))(1.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "plain", "low", "high"),
    [(FTL(), plain_ftl, 500, 2000), (OGD(), plain_ogd, 0.9 * 94.9, 94.9)],
    ids=["FTL", "OGD"],
)
def test_the_worst_case_on_the_disc(learner, plain, low, high):
    case = cv.worst_case(learner, DISC, rounds=1000, seed=1)
    assert low < case.regret < high
    assert np.linalg.norm(case.gradients, axis=1).max() <= 1
    assert_allclose(plain_regret(case.gradients, plain), case.regret, rtol=1e-6)


@pytest.mark.slow
def test_a_worst_case_is_within_the_bound_and_replays():
    case = cv.worst_case(OGD(), DISC, rounds=30, lipschitz=5, steps=200, starts=3)
    assert isinstance(case, envs.Sequence) and case.gradients.shape == (30, 2)
    assert np.linalg.norm(case.gradients.astype(np.float32), axis=1).max() <= 5
    assert 0.7 < case.regret / (3 * 5 * 30**0.5) < 1
    replayed = plain_regret(case.gradients, lambda *seen: plain_ogd(*seen, lipschitz=5))
    assert_allclose([replayed, expected(OGD(), case, DISC, 30)], case.regret, rtol=1e-4)


@pytest.mark.slow
def test_the_worst_case_for_a_users_learner_is_found_exactly():
    """The point `x` loses at most `1 + |x|` a round to the best one."""
    case = cv.worst_case(Fixed((0.3, -0.4)), DISC, rounds=20, steps=300)
    assert_allclose(case.regret, 20 * 1.5, rtol=1e-3)


@pytest.mark.slow
def test_a_leader_that_jumps_is_driven_to_linear_regret():
    box = sets.Box([-1, -1], [1, 1])
    case = cv.worst_case(FTL(), box, rounds=100, steps=300)
    assert case.regret > 50
    assert_allclose(plain_box_regret(case.gradients), case.regret, rtol=1e-6)


def plain_box_regret(gradients):
    sums = gradients.cumsum(axis=0)
    return np.abs(sums[-1]).sum() - (gradients[1:] * np.sign(sums[:-1])).sum()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rounds": 0}, ValueError, "rounds"),
        ({"lipschitz": -1}, ValueError, "lipschitz must be positive"),
        ({"lipschitz": None}, TypeError, "lipschitz"),
        ({"starts": 0}, ValueError, "starts"),
        ({"rounds": 10**9}, ValueError, "starts times rounds"),
        ({"domain": "ball"}, TypeError, "domain"),
    ],
)
def test_worst_case_refuses(options, error, message):
    with pytest.raises(error, match=message):
        cv.worst_case(**{"learner": OGD(), "domain": DISC, "rounds": 10} | options)
