"""Linear models: the loss is a convex function of the prediction `<x, features>` and a target."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from curvoco.base.calculus import is_affine
from curvoco.base.numerics import dot, matvec, norm
from curvoco.envs.protocol import check_shape, positive_bound
from curvoco.sets import ConvexSet
from curvoco.sets.protocol import is_changing, span

type Example = tuple[Array, Array]  # features and a target
type Link = Callable[[Array, Array], Array]


def squared(prediction: Array, target: Array) -> Array:
    error = prediction - target
    return error * error


def logistic(prediction: Array, label: Array) -> Array:
    return jax.nn.softplus(-label * prediction)


def hinge(prediction: Array, label: Array, width: Array | None = None) -> Array:
    """Its derivative at the kink is 0. With a `width` it is smooth, and up to half that lower."""
    shortfall = 1 - label * prediction
    if width is None:
        return jnp.where(shortfall <= 0, 0, shortfall)
    return (jnp.sqrt(shortfall * shortfall + width * width) + shortfall - width) / 2


class LinearModel(abc.ABC):
    """An environment whose `z` is an example, drawn without regard to the learner."""

    @abc.abstractmethod
    def link(self, prediction: Array, target: Array) -> Array: ...

    @abc.abstractmethod
    def example(self, state: Any, key: Array, t: Array) -> Example: ...

    def init(self, key: Array, domain: ConvexSet) -> Any:
        return ()

    def step(self, state: Any, key: Array, t: Array, decision: Array) -> tuple[Any, Example]:
        return state, self.example(state, key, t)

    def next_features(self, state: Any, key: Array, t: Array) -> Array:
        return self.example(state, key, t)[0]

    def loss(self, x: Array, z: Example) -> Array:
        check_shape("a row of features", z[0], x)
        return self.link(matvec(z[0], x), z[1])  # a solver's batch of these is then one product

    def flipped(self, z: Example) -> Example:
        return z[0], -z[1]

    def loss_change(self, new: Example, old: Example, domain: ConvexSet) -> Array:
        """The largest change over the set, or an upper bound.

        It is at an end of the predictions' range if only the target differs, and either it is
        reversed or the link is a square. Otherwise, a loss is between 0 and its value at an end.
        """
        after, before = (self._at_ends(self.link, z, domain) for z in (new, old))
        is_square = is_affine(jax.grad(self.link, 1), old[1], old[1])
        same = jnp.all(new[0] == old[0]) & (is_square | (jnp.abs(new[1]) == jnp.abs(old[1])))
        return jnp.max(jnp.where(same, jnp.abs(after - before), jnp.maximum(after, before)))

    def _bound_over(self, features: Array, targets: Array, domain: ConvexSet) -> Array:
        """The largest gradient: a convex link is steepest at an end of the predictions' range."""

        def steepest(z: Example) -> Array:
            return jnp.max(jnp.abs(self._at_ends(jax.grad(self.link), z, domain))) * norm(z[0])

        examples = jnp.asarray(features), jnp.asarray(targets)
        return positive_bound(jnp.max(jax.lax.map(steepest, examples, batch_size=1024)))

    def _at_ends(self, function: Link, z: Example, domain: Any) -> Array:
        return jnp.stack([function(end, z[1]) for end in prediction_range(z[0], domain)])


def prediction_range(features: Array, domain: Any) -> list[Array]:
    center = jnp.asarray(domain.center)
    check_shape("a row of features", features, center)
    domain = domain.at(features) if is_changing(domain) else domain
    return [dot(features, center) + end for end in span(domain, features)]
