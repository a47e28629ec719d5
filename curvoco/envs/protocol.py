"""What an environment is."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from curvoco.base import checks
from curvoco.base.numerics import dot
from curvoco.sets import ConvexSet


class Environment(Protocol):
    """Four pure methods. The state is any pytree whose structure and shapes never change.

    The manual lists the members that are optional, such as `expected_loss(state)`.
    """

    def init(self, key: Array, domain: ConvexSet) -> Any:
        """The state before round 1."""

    def step(self, state: Any, key: Array, t: Array, decision: Array) -> tuple[Any, Any]:
        """The next state, and the `z` that fixes the loss of round `t = 1, 2, ...`.

        The key is new in every round. An adaptive adversary may look at the decision.
        """

    def loss(self, x: Array, z: Any) -> Array:
        """The loss of the point `x`: a scalar, convex in `x`."""

    def gradient_bound(self, domain: ConvexSet) -> Any:
        """A bound on the Euclidean norm of the gradients over the set."""


def check_environment(env: Any) -> None:
    checks.has_members("env", env, ["init", "step", "loss", "gradient_bound"], "envs.Coin(0.1)")


def expected_loss(env: Any, state: Any) -> Callable[[Array], Array] | None:
    return env.expected_loss(state) if hasattr(env, "expected_loss") else None


def any_draw(env: Any, domain: ConvexSet) -> Any:
    """Zeros in the form of the environment's `z`."""

    def draw() -> Any:
        key = jax.random.key(0)
        t, center = jnp.ones((), int), jnp.asarray(domain.center)
        return env.step(env.init(key, domain), key, t, center)[1]

    return jax.tree.map(jnp.zeros_like, jax.eval_shape(draw))


def positive_bound(bound: Any) -> Array:
    """Where every gradient is zero, any positive bound holds."""
    return jnp.where(bound == 0, 1, bound)


def check_shape(name: str, value: Any, point: Any) -> None:
    """Shapes must agree, since broadcasting would quietly play another game."""
    if jnp.shape(value) != jnp.shape(point):
        raise ValueError(
            f"dimension mismatch: {name} has shape {jnp.shape(value)}, but the points of domain "
            f"have shape {jnp.shape(point)}"
        )


class Linear:
    def loss(self, x: Array, z: Array) -> Array:
        return linear_loss(x, z)


class AroundMean(Linear):
    """Linear losses whose gradients have the known `mean`."""

    mean: Any

    def expected_loss(self, state: Any) -> Callable[[Array], Array]:
        return lambda x: linear_loss(x, self.mean)


class Independent:
    """`z` is `sample(key)`."""

    sample: Any

    def init(self, key: Array, domain: ConvexSet) -> tuple[()]:
        return ()

    def step(self, state: tuple[()], key: Array, t: Array, decision: Array) -> tuple[Any, Any]:
        return state, self.sample(key)


def linear_loss(x: Array, z: Array) -> Array:
    check_shape("the gradient that env gives", z, x)
    return dot(jnp.asarray(x), jnp.asarray(z))
