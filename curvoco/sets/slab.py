"""A set that changes each round."""

import math
from dataclasses import field
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from curvoco.base import checks
from curvoco.base.metrics import Dense, LowRank, Metric
from curvoco.base.numerics import dot, norm, unit_scale
from curvoco.base.pytrees import STATIC, pytree, replaced, store
from curvoco.sets.protocol import ConvexSet, rounding


@pytree
class PredictionSlab(ConvexSet):
    """The weights whose prediction for this round's features is within `bound` of 0.

    `at(features)` is the set of one round, `|<w, features>| <= bound`. It is unbounded, so it has
    no linear minimiser, and a game on it needs a comparator.

    >>> PredictionSlab(2, 1.0).at([1.0, 0.0]).project([3.0, 4.0])
    Array([1., 4.], dtype=float32)
    """

    dim: int = field(metadata=STATIC)
    bound: Any
    features: Any = field(default=None, init=False)

    circumradius = diameter = math.inf

    def __post_init__(self) -> None:
        store(self, dim=checks.whole("dim", self.dim, 1, checks.MAX_DIM))
        store(self, bound=checks.positive("bound", self.bound), features=np.zeros(self.dim))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dim,)

    @property
    def center(self) -> Any:
        return np.zeros(self.dim)

    def at(self, features: ArrayLike) -> Self:
        return replaced(self, features=self._point("features", features))

    def span(self, g: ArrayLike) -> tuple[Array, Array]:
        """Finite only for a `g` along the features, as a linear model's gradient is."""
        g = self._point("g", g)
        length = norm(jnp.asarray(self.features, g.dtype))
        along = self.features / jnp.where(length > 0, length, 1)
        parallel = norm(g - dot(g, along) * along) <= 16 * rounding(g) * norm(g)
        reach = jnp.where(
            parallel, self.bound * norm(g) / jnp.where(length > 0, length, 1), jnp.inf
        )
        return -reach, reach

    def bounding_box(self) -> tuple[Array, Array]:
        raise ValueError("a PredictionSlab is unbounded, so it has no bounding box")

    def _minimize_linear(self, g: Array) -> Array:
        raise ValueError("a PredictionSlab is unbounded, so it has no linear minimiser")

    def _project(self, y: Array) -> Array:
        return self._project_with(y, LowRank(jnp.ones_like(y)))

    def _project_in(self, y: Array, metric: Array) -> Array:
        return self._project_with(y, Dense(metric))

    def _project_with(self, y: Array, metric: Metric) -> Array:
        prediction = dot(y, self.features)
        excess = prediction - jnp.clip(prediction, -self.bound, self.bound)
        way = metric.solver()(self.features * unit_scale(self.features))
        return y - excess / jnp.where(excess == 0, 1, dot(way, self.features)) * way

    def _contains(self, x: Array) -> Array:
        terms = x * self.features
        return jnp.abs(jnp.sum(terms)) <= self.bound + rounding(x) * jnp.sum(jnp.abs(terms))
