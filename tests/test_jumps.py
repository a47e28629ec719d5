"""The derivative of a random run is refused if the run jumps, and only then."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose
from support import Rule, slow_but

import curvoco as cv
from curvoco import envs, learners, sets
from curvoco.base.calculus import NoDerivative
from curvoco.base.pytrees import pytree
from curvoco.learners import OGD

KEY, DISC, BOX = jax.random.key(0), sets.Ball(2, 2.0), sets.Box([-1, -1], [1, 1])
MEAN = np.array([0.1, 0.3])
NOISE = envs.Gaussian(MEAN)


def compute_regret(learner, env, domain, key=KEY, rounds=30, **options):
    options |= {"rounds": rounds, "record": [rounds], "comparator": domain.center}
    return cv.rollout(learner, env, domain, key, **options).regret[0]


def create_residual_env(link, dim=2):
    def compute_loss(x, z):
        return jnp.sum(link(x - z))

    return envs.Stochastic(lambda key: jax.random.normal(key, (dim,)), compute_loss, lipschitz=9)


def create_step_game(transform):
    """A user's learner, which closes over the differentiated value."""

    def create_game(value):
        def move_point(x, g, problem):
            return problem.domain.project(transform(x - value * g))

        return Rule(move_point), NOISE, DISC

    return create_game


@pytree
class CountingRestarts:
    """It returns to the centre after every fifth round with a positive loss."""

    step_size: float

    def init(self, problem):
        return problem.domain.center, jnp.int32(0)

    def predict(self, state):
        return state[0]

    def update(self, state, gradient, problem):
        count = state[1] + (state[0] @ gradient > 0)
        point = problem.domain.project(state[0] - self.step_size * gradient)
        return jnp.where(count == 5, 0, point), count % 5


@pytree
class StoredMask(CountingRestarts):
    """Its state jumps, but its decision is the positive part of a continuous point."""

    def init(self, problem):
        return problem.domain.center, jnp.zeros(2, bool)

    def predict(self, state):
        return state[0] * state[1]

    def update(self, state, gradient, problem):
        point = problem.domain.project(state[0] - self.step_size * gradient)
        return point, point > 0


@pytree
class UserLeader(learners.FTL):
    def follow(self, point, total, t, problem):
        return problem.domain.minimize_linear(total)


def project_onto_simplex(y):
    descending = jnp.sort(y)[::-1]
    thresholds = (jnp.cumsum(descending) - 1) / jnp.arange(1, len(y) + 1)
    return jnp.maximum(y - thresholds[jnp.sum(descending > thresholds) - 1], 0)


def rescale_in_branch(y):
    return lax.cond(y @ y > 1, lambda: y / jnp.linalg.norm(y), lambda: y)


def precondition_point(y):
    matrix = jnp.eye(2).at[0].add(y**2) + jnp.outer(y, y)
    return jnp.linalg.solve(matrix, y) * jnp.linalg.eigvalsh(matrix @ matrix.T)[0]


def rescale_by_bisection(y):
    def halve_interval(_, ends):
        middle = ends.mean()
        return jnp.where(middle**2 * (y @ y) > 1, ends.at[1].set(middle), ends.at[0].set(middle))

    return y * lax.fori_loop(0, 24, halve_interval, jnp.array([0.0, 1.0]))[0]


def halve_in_loop(y):
    return lax.fori_loop(0, 3, lambda _, y: jnp.where(y @ y > 1, y / 2, y), y)


def create_reactive_env(respond):
    def choose_gradient(decision, key):
        return respond(decision) + jax.random.normal(key, (2,))

    return envs.Adversary(choose_gradient, lipschitz=9)


def create_biased_coin(p):
    return envs.Stochastic(lambda key: 2.0 * jax.random.bernoulli(key, p, (2,)) - 1, lipschitz=2)


def create_noise(scale, dim=2):
    return envs.Gaussian(scale * MEAN[:dim], lipschitz=9)


ROWS = np.random.default_rng(0).normal(size=(40, 2))
LABELS = np.sign(ROWS[:, 0] + ROWS[::-1, 1])
DISCONTINUOUS = {
    "abs loss": (lambda v: (OGD(v), create_residual_env(jnp.abs), DISC), "kink.*compute_loss"),
    "maximum loss": (
        lambda v: (OGD(v), create_residual_env(lambda r: jnp.maximum(r, 0)), DISC),
        "kink.*<lambda>",
    ),
    "relu loss": (lambda v: (OGD(v), create_residual_env(jax.nn.relu), BOX), "kink"),
    "norm in one dimension": (
        lambda v: (OGD(v), create_residual_env(jnp.linalg.norm, 1), sets.Ball(1)),
        "kink",
    ),
    "Hinge": (lambda v: (OGD(v), envs.Hinge([1.0, -1.0]), DISC), "kink in hinge"),
    "Data": (lambda v: (OGD(v), envs.Data(ROWS, LABELS, "hinge", "shuffled"), DISC), "kink"),
    "MetaGrad": (lambda v: (learners.MetaGrad(v), NOISE, DISC), "MetaGrad's active rates"),
    "nested MetaGrad": (
        lambda v: (learners.ABProd(learners.MetaGrad(), OGD()), create_noise(v), DISC),
        "MetaGrad's active rates",
    ),
    "OneProjection": (
        lambda v: (learners.OneProjection(), create_noise(v), DISC),
        "leaves the set",
    ),
    "AdaGrad in one dimension": (
        lambda v: (learners.AdaGrad(), create_noise(v, 1), sets.Ball(1)),
        "sign of the first gradient",
    ),
    "diagonal AdaGrad": (
        lambda v: (learners.AdaGrad(diagonal=True), create_noise(v), BOX),
        "sign of the first gradient",
    ),
    "running maximum": (
        lambda v: (OGD(running_max=True), create_noise(v, 1), sets.Ball(1)),
        "sign of the first gradient",
    ),
    "sign": (create_step_game(jnp.sign), "discrete step in .*move_point"),
    "quotient": (create_step_game(lambda y: y / jnp.abs(y)), "discrete step"),
    "rounding": (create_step_game(lambda y: jnp.round(4 * y) / 4), "discrete step"),
    "argmax": (create_step_game(lambda y: jax.nn.one_hot(jnp.argmax(y), 2)), "discrete step"),
    "loop": (create_step_game(halve_in_loop), "halve_in_loop"),
    "counter": (lambda v: (CountingRestarts(v), NOISE, DISC), "CountingRestarts.update"),
    "leader": (lambda v: (UserLeader(), create_noise(v), BOX), "UserLeader.follow"),
    "lion": (
        lambda v: (learners.FromOptax("lion", {"learning_rate": 0.1}), create_noise(v), BOX),
        "optax",
    ),
    "adversary": (lambda v: (OGD(v), create_reactive_env(jnp.sign), DISC), "choose_gradient"),
    "discrete draw": (lambda v: (OGD(), create_biased_coin(v), DISC), "create_biased_coin"),
    "budget": (lambda v: (OGD(), envs.Corrupted(create_noise(v), 20.0), DISC), "Corrupted.step"),
}
CONTINUOUS = {
    "huber loss": lambda v: (OGD(v), create_residual_env(optax.huber_loss), DISC),
    "squared hinge": lambda v: (OGD(v), create_residual_env(lambda r: jax.nn.relu(r) ** 2), DISC),
    "smooth root": lambda v: (
        OGD(v),
        create_residual_env(lambda r: jnp.sqrt(r * r + 1e-4), 1),
        sets.Ball(1),
    ),
    "logistic": lambda v: (OGD(v), envs.Logistic([1.0, -1.0]), DISC),
    "clip": create_step_game(lambda y: jnp.clip(y, -0.5, 0.5)),
    "where": create_step_game(lambda y: jnp.where(y > 0.5, 0.5, y)),
    "soft threshold": create_step_game(lambda y: jnp.sign(y) * jnp.maximum(jnp.abs(y) - 0.1, 0)),
    "simplex": create_step_game(project_onto_simplex),
    "branch": create_step_game(rescale_in_branch),
    "linear solve": create_step_game(precondition_point),
    "bisection": create_step_game(rescale_by_bisection),
    "gamma draws": lambda v: (
        OGD(v),
        envs.Stochastic(
            lambda key: jax.random.gamma(key, 2.0, (2,)) - 2,
            lambda x, z: optax.huber_loss(x, z).sum(),
            lipschitz=2,
        ),
        DISC,
    ),
    "hints": lambda v: (learners.Hints(), envs.Hinted(create_noise(v)), DISC),
    "stored mask": lambda v: (StoredMask(v), NOISE, DISC),
    "leader on a disc": lambda v: (UserLeader(), create_noise(v), DISC),
    "sign of a constant": lambda v: (learners.FromOptax("lion", {"learning_rate": v}), NOISE, BOX),
    "AdaGrad's step size": lambda v: (learners.AdaGrad(v, True), envs.ExpConcave(MEAN), BOX),
    "adversary": lambda v: (OGD(v), create_reactive_env(jnp.abs), DISC),
    "oblivious attack": lambda v: (OGD(v), envs.Corrupted(NOISE, 20.0), DISC),
    "deterministic hinge": lambda v: (OGD(v), envs.Data(ROWS, LABELS, "hinge"), DISC),
    "deterministic MetaGrad": lambda v: (learners.MetaGrad(v), envs.Sequence(ROWS), DISC),
}


@pytest.mark.parametrize("name", slow_but(DISCONTINUOUS, ["abs loss", "MetaGrad"]))
def test_a_jump_is_refused_with_its_cause(name):
    create_game, cause = DISCONTINUOUS[name]
    with pytest.raises(NoDerivative, match=f"{cause}.*pathwise=True"):
        jax.eval_shape(jax.grad(lambda value: compute_regret(*create_game(value))), 0.3)


@pytest.mark.parametrize("name", slow_but(CONTINUOUS, ["soft threshold"]))
def test_a_continuous_or_deterministic_run_has_its_derivative(name):
    def evaluate_regret(value):
        return compute_regret(*CONTINUOUS[name](value))

    derivative = jax.eval_shape(jax.grad(evaluate_regret), 0.3)
    assert (derivative.shape, derivative.dtype) == ((), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Hinge", "sign"])
def test_the_refusal_holds_under_every_transformation(name):
    def evaluate_regret(value, key=KEY):
        return compute_regret(*DISCONTINUOUS[name][0](value), key)

    def compute_mean(value):
        return jax.vmap(evaluate_regret, (None, 0))(value, jax.random.split(KEY, 2)).mean()

    for differentiate in jax.grad(jax.jit(compute_mean)), jax.jacfwd(evaluate_regret):
        with pytest.raises(NoDerivative):
            differentiate(0.3)
    assert np.isfinite(jax.vmap(evaluate_regret)(np.array([0.1, 0.3]))).all()


@pytest.mark.slow
def test_the_pathwise_derivative_is_that_of_one_run_and_is_biased(x64):
    """On `|x - z|` with normal `z`, the expected regret of three rounds has a closed form."""
    from scipy.stats import norm

    def compute_mean_loss(x):
        return x * (2 * norm.cdf(x) - 1) + 2 * norm.pdf(x) - 2 * norm.pdf(0)

    def compute_expected_regret(step):
        back, second = norm.cdf(step), step / 2**0.5
        third = back * compute_mean_loss(step - second)
        return compute_mean_loss(step) + third + (1 - back) * compute_mean_loss(step + second)

    env = envs.Stochastic(
        lambda key: jax.random.normal(key, (1,)), lambda x, z: jnp.abs(x - z)[0], lipschitz=1
    )

    @jax.jit
    def evaluate_runs(step):
        def evaluate_run(step, key):
            return compute_regret(OGD(step), env, sets.Ball(1, 9.0), key, 3, pathwise=True)

        keys = jax.random.split(KEY, 50_000)
        return jax.vmap(jax.value_and_grad(evaluate_run), (None, 0))(step, keys)

    regrets, derivatives = evaluate_runs(1.0)
    differences = (evaluate_runs(1 + 1e-8)[0] - evaluate_runs(1 - 1e-8)[0]) / 2e-8
    assert_allclose(derivatives[:100], differences[:100], atol=1e-6)
    assert_allclose(regrets.mean(), compute_expected_regret(1.0), atol=0.02)
    expected = (compute_expected_regret(1 + 1e-6) - compute_expected_regret(1 - 1e-6)) / 2e-6
    assert derivatives.mean() - expected > 10 * derivatives.std() / len(derivatives) ** 0.5


@pytest.mark.slow
def test_pathwise_lifts_the_refusals_of_probabilities_and_leaders():
    def evaluate_regret(values, pathwise):
        env = envs.Coin(values[0], values[1])
        return compute_regret(learners.FTL(), env, BOX, regret="hindsight", pathwise=pathwise)

    values = jnp.array([0.5, 0.4])
    assert_allclose(jax.grad(evaluate_regret)(values, True), [-29, 0])  # x[1] is 1 from round 2
    with pytest.raises(NoDerivative, match="Coin.p"):
        jax.grad(evaluate_regret)(values, False)


def test_pathwise_must_be_a_flag():
    with pytest.raises(TypeError, match="pathwise must be true or false"):
        compute_regret(OGD(), NOISE, DISC, pathwise="yes")
