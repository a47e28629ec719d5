"""`validate_game`: comparators, convexity and stated means."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import COIN, ELLIPSE, slow

import curvoco as cv
from curvoco import envs, sets
from curvoco.game import Game
from curvoco.game.validation import ValidationCache, validate_game

BALL, MEAN = sets.Ball(2), np.array([0.0, 0.5])
ROWS = np.random.default_rng(0).normal(size=(300, 2))


def validate(env, domain=BALL, comparator=None, regret=None, dtype="float64", cache=None):
    learner = cv.learners.MetaGrad(1.0)
    game = Game(learner, env, domain, comparator, 300, regret, ())
    return validate_game(game, dtype, cache) is None


def sample_normal(key):
    return MEAN + jax.random.normal(key, (2,))


def make_stochastic(loss, dim=2, **options):
    options.setdefault("lipschitz", 20)
    return envs.Stochastic(lambda key: jax.random.normal(key, (dim,)), loss, **options)


@pytest.mark.parametrize(
    ("domain", "inside", "outside"),
    [
        (BALL, [0.707107, 0.707107], [0.7072, 0.7072]),
        (BALL, np.float32([0.6, 0.8]), [0, 5]),
        slow(sets.Simplex(3), [0.333333] * 3, [0.33] * 3),
        slow(sets.Ellipsoid([1e6, 1]), [1e6 + 1, 0], [5e5, 1]),
        slow(sets.Ball(2, 1, [1e6, 0]), [1e6 + 1, 0], [1e6 + 2, 0]),
        slow(sets.Ball(2, 1e-9), [0, 1e-9], [0, 1.01e-9]),
        slow(sets.SchattenBall((2, 2), 1), np.eye(2) / 2, np.eye(2) * 0.6),
    ],
)
def test_comparator_must_be_in_domain_up_to_rounding(domain, inside, outside):
    env = envs.Gaussian(np.zeros(domain.shape))
    assert validate(env, domain, inside)
    with pytest.raises(ValueError, match="(?s)comparator .* is outside domain"):
        validate(env, domain, outside)


@pytest.mark.parametrize("order", ["given", slow("shuffled"), slow("resampled")])
def test_comparator_must_be_in_the_slab_of_every_round(order):
    env, largest = envs.Data(ROWS, ROWS[:, 0], "squared", order), np.abs(ROWS[:, 0]).max()
    assert validate(env, sets.PredictionSlab(2, largest), [1, 0])
    with pytest.raises(ValueError, match="comparator .* is outside the set .* in round"):
        validate(env, sets.PredictionSlab(2, 0.999 * largest), [1, 0])


NON_CONVEX = {
    "cosine": (make_stochastic(lambda x, z: jnp.cos(3 * x - z).sum()), BALL),
    "concave": (make_stochastic(lambda x, z: 1e6 - (x - z) @ (x - z), lipschitz=1e6), BALL),
    "ripple": (make_stochastic(lambda x, z: x @ x + z @ x + 1e-4 * jnp.sin(300 * x[0])), BALL),
    "zero-one": (make_stochastic(lambda x, z: jnp.where(x @ z > 0.1, 1.0, 0.0)), BALL),
    "saddle": (make_stochastic(lambda x, z: x @ x - 1.05 * x[-1] ** 2 + z @ x, 40), sets.Ball(40)),
    "data": (envs.Data(ROWS, ROWS[:, 0], lambda p, y: jnp.minimum((p - y) ** 2, 1)), BALL),
    "mean": (envs.Data(ROWS, ROWS[:, 0], lambda p, y: jnp.cos(3 * p), "resampled"), BALL),
    "late": (envs.Adversary(lambda t: 250.0 - t, lambda x, z: z * x @ x, lipschitz=500), BALL),
    "wrapped": (envs.StronglyConvex(make_stochastic(lambda x, z: z @ x - x @ x), 1.9), BALL),
}


@pytest.mark.parametrize("dtype", ["float64", slow("float32")])
@pytest.mark.parametrize("name", ["cosine", *map(slow, list(NON_CONVEX)[1:])])
def test_non_convex_loss_is_refused_unless_comparator_is_named(name, dtype):
    env, domain = NON_CONVEX[name]
    with pytest.raises(ValueError, match="loss of env is not convex"):
        validate(env, domain, dtype=dtype)
    assert validate(env, domain, domain.center, dtype=dtype)


CONVEX = {
    "kinks": (make_stochastic(lambda x, z: jnp.abs(x - z).max() + jnp.linalg.norm(x)), BALL),
    "cancellation": (make_stochastic(lambda x, z: jnp.sum((x - z - 99) ** 2 - 99**2)), BALL),
    "float32": (make_stochastic(lambda x, z: ((x @ z - 1).astype("f4") ** 2).astype(float)), BALL),
    "saturated": (make_stochastic(lambda x, z: jnp.log1p(jnp.exp(x[0] + 20)) - x[0]), BALL),
    "only on the set": (make_stochastic(lambda x, z: z @ x - jnp.cos(x).sum()), BALL),
    "only on the simplex": (
        make_stochastic(lambda x, z: x @ jnp.log(x) - 9 * x.sum() ** 2, 5),
        sets.Simplex(5),
    ),
    "after wrapping": (envs.StronglyConvex(make_stochastic(lambda x, z: z @ x - x @ x), 2), BALL),
    "on average": (make_stochastic(lambda x, z: (1 + z[0]) * x @ x, mean=[0, 0]), BALL),
    "single point": (make_stochastic(lambda x, z: -x @ x), sets.Box([1, 1], 1)),
}


@pytest.mark.parametrize("dtype", ["float32", slow("float64")])
@pytest.mark.parametrize("name", ["kinks", *map(slow, list(CONVEX)[1:])])
def test_loss_that_is_convex_on_domain_is_accepted(name, dtype):
    assert validate(*CONVEX[name], dtype=dtype)


class ShiftedGaussian(envs.Gaussian):
    def sample(self, key):
        return super().sample(key) + 0.1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Counter:
    """A stateful environment whose stated mean is true only for the first `valid_rounds`."""

    valid_rounds: float

    def init(self, key, domain):
        return 0

    def step(self, state, key, t, decision):
        return state + 1, sample_normal(key) + (state >= self.valid_rounds)

    def loss(self, x, z):
        return x @ z

    def gradient_bound(self, domain):
        return 10.0

    def expected_loss(self, state):
        return lambda x: x @ MEAN


def make_quadratic(center):
    return make_stochastic(
        lambda x, z: (x - z) @ (x - z), mean_loss=lambda x: (x - center) @ (x - center)
    )


def make_linear(error):
    return envs.Stochastic(sample_normal, lipschitz=10, mean=MEAN + [error, 0])


@pytest.mark.parametrize(
    ("true", "false"),
    [
        (make_linear(0), make_linear(0.02)),
        slow(envs.Gaussian(MEAN), ShiftedGaussian(MEAN)),
        slow(make_quadratic(0.0), make_quadratic(0.05)),
        slow(Counter(300.0), Counter(250.0)),
        slow(*(envs.Hinted(envs.Corrupted(make_linear(error), 50)) for error in (0, 0.1))),
        slow(
            envs.SEA(lambda t: envs.Gaussian(MEAN * jnp.sin(t)), lipschitz=10),
            envs.SEA(lambda t: ShiftedGaussian(MEAN * jnp.sin(t)), lipschitz=10),
        ),
    ],
)
def test_stated_mean_must_match_draws_where_it_is_used(true, false):
    assert validate(true)
    with pytest.raises(ValueError, match="draws of env contradict its stated mean"):
        validate(false)
    assert validate(false, regret="hindsight")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("sample", "lipschitz", "mean"),
    [
        (lambda key: 1e8 * (jax.random.bits(key, (1,), "u4") < 2**32 // 10**8), 1e8, 1.0),
        (lambda key: 1e4 * jax.random.bernoulli(key, 1e-4, (1,)), 1, 1.0),
        (lambda key: jax.random.pareto(key, 1.1, (1,)), 10, 11.0),
        (lambda key: jax.random.lognormal(key, 3.0, (1,)), 10, np.exp(4.5)),
        (lambda key: jnp.full(1, 1 / 3), 1, 0.333333),
    ],
)
def test_true_mean_of_heavy_tails_and_rare_events_is_accepted(sample, lipschitz, mean, dtype):
    env = envs.Stochastic(sample, lipschitz=lipschitz, mean=[mean])
    assert validate(env, sets.Ball(1), dtype=dtype)


@pytest.mark.slow
def test_wrong_mean_is_refused_in_many_dimensions():
    assert validate(make_stochastic(None, 200, lipschitz=30, mean=np.zeros(200)), sets.Ball(200))
    with pytest.raises(ValueError, match="contradict its stated mean"):
        validate(
            make_stochastic(None, 200, lipschitz=30, mean=np.eye(200)[-1] / 10), sets.Ball(200)
        )


@pytest.mark.slow
def test_mean_loss_needs_to_hold_only_on_domain():
    env = envs.Stochastic(sample_normal, lipschitz=10, mean_loss=lambda x: 7 - x[0] / 2)
    assert validate(env, sets.Simplex(2))
    with pytest.raises(ValueError, match=r"stated mean \(mean_loss\)"):
        validate(env, BALL)


def test_changed_variable_is_validated_again_without_compiling(compilations):
    shift = np.zeros(2)
    env = envs.Stochastic(lambda key: sample_normal(key) + shift, lipschitz=10, mean=MEAN)
    assert validate(env)
    with compilations() as seen:
        cache = ValidationCache()
        assert all(validate(env, sets.Ball(2, radius), cache=cache) for radius in (1, 2, 3))
        assert validate(COIN, ELLIPSE)
        shift = np.ones(2)
        with pytest.raises(ValueError, match="stated mean"):
            validate(env)
    assert not seen


def test_only_concrete_values_are_validated_inside_a_trace():
    def validate_traced(shift):
        assert validate(envs.Stochastic(lambda key: MEAN + shift, lipschitz=1, mean=[9, 9]))
        assert validate(COIN, BALL, comparator=shift + 9)
        with pytest.raises(ValueError, match="outside domain"):
            validate(COIN, BALL, comparator=[9, 9])

    jax.eval_shape(validate_traced, np.zeros(2))


@pytest.mark.slow
def test_comparator_is_tested_in_every_round_of_a_long_table():
    rows = np.full((20_000, 2), 0.1)
    rows[12_346] = 5
    env, domain = envs.Data(rows, rows[:, 0], "squared"), sets.PredictionSlab(2, 1)
    game = Game(cv.learners.MetaGrad(1.0), env, domain, [1, 0], len(rows), None, ())
    with pytest.raises(ValueError, match="round 12347"):
        validate_game(game, "float64")


@pytest.mark.slow
def test_wrong_mean_is_refused_under_a_loose_lipschitz():
    with pytest.raises(ValueError, match="contradict its stated mean"):
        validate(envs.Stochastic(sample_normal, lipschitz=5000, mean=[0.1, 0.5]))


ROOT_LOSSES = {
    "root of a square": (lambda x, z: jnp.sqrt((x @ z - 0.1) ** 2), True),
    "power of a square": (lambda x, z: jnp.sum(((x - z) ** 2) ** 0.5), True),
    "norm of one residual": (lambda x, z: jnp.linalg.norm((x - z)[:1]), True),
    "norm of two residuals": (lambda x, z: jnp.linalg.norm(x - z), False),
    "pseudo-Huber": (lambda x, z: jnp.sqrt(0.01 + (x @ z - 0.1) ** 2), False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROOT_LOSSES)
def test_derivative_through_a_root_is_refused_only_at_a_kink(name):
    loss, has_kink = ROOT_LOSSES[name]

    def compute_regret(step_size):
        game = cv.learners.OGD(step_size), make_stochastic(loss), BALL, jax.random.key(0)
        return cv.rollout(*game, rounds=30, comparator=[0, 0]).regret[-1]

    if has_kink:
        with pytest.raises(TypeError, match="the loss has a kink"):
            jax.eval_shape(jax.grad(compute_regret), 0.5)
    else:
        assert jax.eval_shape(jax.grad(compute_regret), 0.5).shape == ()
