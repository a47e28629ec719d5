"""Games of every shape, on which the engines must agree."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from support import BUILT_IN, ELLIPSE

import curvoco as cv

OGD, MALER = BUILT_IN["OGD"], BUILT_IN["Maler"]
TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NoisyAdam:
    """A user's learner with a library's state, a key of its own, a solve and a branch."""

    rate: float = 0.1

    def init(self, problem):
        x = problem.domain.center
        return {"x": x, "adam": optax.adam(self.rate).init(x), "key": problem.key, "sum": 0}

    def predict(self, state):
        return state["x"]

    def update(self, state, gradient, problem):
        key, draw = jax.random.split(state["key"])
        step, adam = optax.adam(self.rate).update(gradient, state["adam"])
        step = jnp.linalg.solve(jnp.eye(len(step)) + jnp.outer(gradient, gradient), step)
        step = jax.lax.cond(jax.random.bernoulli(draw), jnp.negative, lambda s: 3 * s, step)
        x = problem.domain.project(state["x"] + step)
        return {"x": x, "adam": adam, "key": key, "sum": state["sum"] + gradient @ x}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chaser:
    """A user's adaptive adversary, with the four methods and nothing more."""

    def init(self, key, domain):
        return jax.random.uniform(key, domain.center.shape)

    def step(self, state, key, t, decision):
        state = 0.9 * state + 0.1 * decision
        return state, jnp.tanh(state + jax.random.normal(key, state.shape) / t)

    def loss(self, x, z):
        return z @ x

    def gradient_bound(self, domain):
        return domain.center.size**0.5


ROWS = np.random.default_rng(1).uniform(0.5, 1.5, (10_000, 2))
LABELS = np.sign(ROWS[:, 0] - ROWS[:, 1] + np.random.default_rng(2).normal(size=10_000))
ENVIRONMENTS = {
    "Gaussian": cv.envs.Gaussian([0, 1]),
    "Sphere": cv.envs.Sphere([0, 1]),
    "ExpConcave": cv.envs.ExpConcave([0, 1]),
    "Hinge": cv.envs.Hinge([0, 1]),
    "Portfolio": cv.envs.Portfolio(ROWS[:9]),
    "Zigzag": cv.envs.Zigzag(),
    "Contrarian": cv.envs.Contrarian(),
    "SEA": cv.envs.SEA(lambda t: cv.envs.IndependentCoins(jnp.ones(2) / t), lipschitz=2),
    "Corrupted": cv.envs.Corrupted(cv.envs.StronglyConvex(cv.envs.Coin(0.3), 1), 5),
    "Data": cv.envs.Data(ROWS, LABELS, "logistic", "shuffled"),
    "Data, resampled": cv.envs.Data(ROWS, LABELS, "logistic", "resampled"),
}
GAMES = {
    "coin": (BUILT_IN, cv.envs.Coin(0.3, 0.6), ELLIPSE),
    "rotated": (
        [MALER],
        cv.envs.BetaCoin(0.3, 2, dim=3),
        cv.sets.Ellipsoid([1, 2, 0.5], [1, 0, 3], TURN),
    ),
    "packed": ([OGD, BUILT_IN["ONS"]], cv.envs.Coin(0.3, dim=6), cv.sets.Ball(6)),
    "wide": ([OGD], cv.envs.Coin(0.3, dim=70), cv.sets.Ellipsoid(np.linspace(0.5, 1, 70))),
    "corrupted": ([OGD], cv.envs.Corrupted(cv.envs.HiddenSign(0.3, 0.2), 9.0, "zigzag"), ELLIPSE),
    "data": ([OGD], cv.envs.Data(ROWS[:999], LABELS[:999], "logistic", "shuffled"), ELLIPSE),
    "line": ([MALER], cv.envs.Coin(0.3, dim=1), cv.sets.Ball(1)),
    "users": ([NoisyAdam()], Chaser(), cv.sets.Ball(3)),
}
