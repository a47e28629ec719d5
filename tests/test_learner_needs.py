"""What learners are given besides gradients, optax, and the refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from support import COIN, ELLIPSE

import curvoco as cv
from curvoco import learners
from curvoco.base.pytrees import pytree
from curvoco.learners import parts
from curvoco.testing.trial import Trial

KEY, BOX = jax.random.key(0), cv.sets.Box([-1, -1], 1)


@pytree
class Echo:
    """Plays what it is shown, plus what the last loss charged for the point (1, 1)."""

    def init(self, problem):
        return 0.0

    def predict(self, state, *, features, problem, hint=None):
        return features + state + problem.domain.center

    def update(self, state, gradient, problem, *, loss):
        return loss(jnp.ones(2))


@pytest.mark.slow
def test_features_come_before_the_round_and_the_loss_after_it():
    run = cv.rollout(Echo(), Trial.on(BOX), BOX, KEY, rounds=8)
    g = np.asarray(run.gradients)
    assert_allclose(run.decisions[1:], g[1:] + g[:-1].sum(1, keepdims=True), atol=1e-6)


@pytest.mark.slow
def test_hints_point_along_the_coming_gradient_but_for_the_bad_share():
    @pytree
    class Repeat(learners.OGD):
        def predict(self, state, *, hint):
            return hint

    env = cv.envs.Hinted(COIN, bad_share=0.3)
    run = cv.rollout(Repeat(), env, BOX, KEY, rounds=4000)
    agreement = np.sum(run.decisions * run.gradients, axis=1) / np.hypot(1, 0.5)
    assert_allclose(np.abs(agreement), 1, rtol=1e-5)
    assert (
        abs(np.mean(agreement < 0) - 0.3)
        < 4 * (0.21 / 4000) ** 0.5
        < abs(np.mean(agreement < 0) - 0.25)
    )
    plain = cv.rollout(learners.OGD(), COIN, BOX, KEY, rounds=4000)
    np.testing.assert_array_equal(run.gradients, plain.gradients)


def test_an_optax_optimiser_is_its_own_loop_with_a_projection(x64):
    gradients, optimizer = np.random.default_rng(0).normal(0.3, 1, (30, 2)), optax.adamw(0.2)
    x, played = jnp.zeros(2), []
    state = optimizer.init(x)
    for g in gradients:
        played.append(x)
        step, state = optimizer.update(jnp.asarray(g), state, x)
        x = jnp.clip(x + step, -1, 1)
    for learner in (
        learners.FromOptax(optimizer),
        learners.FromOptax("AdamW", {"learning_rate": 0.2}),
    ):
        run = cv.rollout(learner, cv.envs.Sequence(gradients), BOX, KEY, rounds=30)
        assert_allclose(run.decisions, played, atol=1e-12)


@pytest.mark.slow
def test_optax_gets_the_loss_and_a_key_for_each_trajectory():
    env = cv.envs.Sequence([[1.0, 0.0]] * 2)
    polyak = learners.FromOptax(optax.polyak_sgd(f_min=-0.25))
    assert_allclose(cv.rollout(polyak, env, BOX, KEY, rounds=2).decisions[1], [-0.25, 0])
    noisy = learners.FromOptax(optax.noisy_sgd(0.1, key=0))
    assert len(set(cv.simulate(noisy, env, BOX, rounds=2, seeds=3)["final"].values.ravel())) == 3


def pooled(base):
    @pytree
    class Pooled(parts.Universal):
        def pool(self, rounds):
            family = parts.Family(parts.Grid([0.1, 0.2], [1, 1]), parts.exp_concave, base)
            return parts.Pool([family], parts.TiltedWeights())

    return Pooled()


def test_optimistic_descent_is_its_loop(x64):
    gradients, anchor = np.random.default_rng(1).normal(size=(9, 2)), np.zeros(2)
    played = [anchor]
    for t, g in enumerate(gradients[:-1], 1):
        anchor = np.clip(anchor - 0.3 * g / max(t - 1, 1) ** 0.5, -1, 1)
        played.append(np.clip(anchor - 0.3 * g / t**0.5, -1, 1))
    run = cv.rollout(
        parts.Optimistic(learners.OGD(0.3)), cv.envs.Sequence(gradients), BOX, KEY, rounds=9
    )
    assert_allclose(run.decisions, played, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        pooled(lambda rate: parts.Optimistic(learners.AdaGrad())),
        pooled(lambda rate: learners.Bayes(cv.envs.BetaCoin(0.5, 4))),
        learners.ABProd(bold=learners.FromOptax(optax.polyak_sgd(f_min=-1.0))),
    ],
)
def test_learners_nest(learner):
    run = cv.rollout(learner, COIN, cv.sets.Simplex(2), KEY, rounds=60)
    assert run.regret[-1] < 0.25 * 60  # which is the centre's


@pytest.mark.parametrize("wrap", [parts.Optimistic, lambda ons: pooled(lambda rate: ons)])
def test_a_tiny_start_is_refused_within_another_learner(wrap):
    with pytest.raises(ValueError, match="initial_matrix is too small"):
        cv.rollout(wrap(learners.ONS(initial_matrix=1e-8)), COIN, BOX, KEY, rounds=3)


@pytree
class Greedy(learners.OGD):
    def update(self, state, gradient, problem, *, future):
        return state


@pytest.mark.parametrize(
    ("learner", "env", "domain", "message"),
    [
        (learners.FTSL(), COIN, BOX, "FTSL is defined only on balls and ellipsoids.*Box"),
        (learners.Hints(), cv.envs.Hinted(COIN), cv.sets.LpBall(2, 3), "Hints is defined only"),
        (learners.Hints(), COIN, ELLIPSE, "Hints needs hint, and this Coin has no.*Hinted"),
        (learners.Hints(), cv.envs.Hinted(COIN, hints=[[1, 0]]), ELLIPSE, "each of the 3 rounds"),
        (Echo(), cv.envs.Hinted(COIN), ELLIPSE, "Echo needs features"),
        (learners.Bayes(), cv.envs.Sequence(np.ones((3, 2))), ELLIPSE, "Bayes needs a prior"),
        (Greedy(), COIN, ELLIPSE, "Greedy.update needs future"),
        (learners.ONS(initial_matrix=np.eye(3)), COIN, ELLIPSE, "initial_matrix must have shape"),
    ],
)
def test_what_a_learner_cannot_play_is_refused_by_name(learner, env, domain, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cv.simulate(learner, env, domain, rounds=3, seeds=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: learners.OGD(1.0, 1.0), "not both"),
        (lambda: learners.AdaGrad(diagonal="no"), "diagonal must be true or false"),
        (lambda: learners.MetaGrad(sketch=1), "sketch must be at least 2"),
        (lambda: learners.MetaGrad(sigma=0), "sigma must be positive"),
        (lambda: learners.ONS(initial_matrix=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: learners.OptimisticOMD(-1), "smoothness must be at least 0"),
        (lambda: learners.ABProd(learners.Hints()), "Hints needs more"),
        (lambda: learners.FromOptax("rmsprob"), "Did you mean 'rmsprop'"),
        (lambda: learners.FromOptax(optax.adam), "optimizer: .*learning_rate"),
        (lambda: learners.Bayes(prior=3), "prior must be like"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
