"""The polytopes with closed forms: boxes, simplices and l_1 balls."""

import itertools
import math
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import checks
from curvoco.base.calculus import with_value
from curvoco.base.metrics import LowRank, Metric
from curvoco.base.numerics import first_largest, norm
from curvoco.base.pytrees import STATIC, pytree, store
from curvoco.sets.protocol import ConvexSet, rounding
from curvoco.sets.solvers import active_set
from curvoco.sets.solvers.threshold import lowered

_FACETS_LISTED_UP_TO = 6  # dimensions: an l_1 ball has 2^dim


class _Polyhedron(ConvexSet):
    def _project_in(self, y: Array, metric: Array) -> Array:
        if (halfspaces := self._halfspaces()) is None:
            return super()._project_in(y, metric)
        matrix, bounds = (jnp.asarray(part, y.dtype) for part in halfspaces)
        x = active_set.project(matrix, bounds, y, metric)
        return with_value(self._project(x), x)  # so that an entry on a bound is not just past it


@pytree
class Box(_Polyhedron):
    """The points with `lower <= x <= upper`. A single number stands for every entry.

    >>> Box([0.0, 0.0], 1.0).project([2.0, 0.5])
    Array([1. , 0.5], dtype=float32)
    """

    lower: Any
    upper: Any

    _multiplies_its_numbers = False

    def __post_init__(self) -> None:
        checks.require_same_index(lower=self.lower, upper=self.upper)
        lower, upper = checks.reals("lower", self.lower), checks.reals("upper", self.upper)
        store(self, original_settings={"lower": lower, "upper": upper})  # before broadcasting
        shapes = {np.shape(lower), np.shape(upper)} - {()} or {(1,)}
        if len(shapes) > 1 or len(shape := shapes.pop()) > 1:
            raise ValueError(
                "lower and upper must be lists of one length, or numbers, got shapes "
                f"{np.shape(lower)} and {np.shape(upper)}"
            )
        lower, upper = (
            (jnp if checks.is_traced(end) else np).broadcast_to(end, shape)
            for end in (lower, upper)
        )
        checks.require("lower", lower, lower <= upper, "at most upper")
        store(self, lower=lower, upper=upper)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lower.shape

    @property
    def center(self) -> Any:
        return self.lower / 2 + self.upper / 2

    @property
    def circumradius(self) -> Any:
        half = self._half_widths
        return norm(half) if isinstance(half, jax.Array) else np.hypot.reduce(half)

    @property
    def diameter(self) -> Any:
        return 2 * self.circumradius

    @property
    def _half_widths(self) -> Any:
        return self.upper / 2 - self.lower / 2

    def bounding_box(self) -> tuple[Array, Array]:
        return jnp.asarray(self.lower), jnp.asarray(self.upper)

    def _project(self, y: Array) -> Array:
        return _clip(y, self.lower, self.upper)

    def _project_with(self, y: Array, metric: Metric) -> Array:
        diagonal = isinstance(metric, LowRank) and metric.rows is None
        return self._project(y) if diagonal else super()._project_with(y, metric)

    def _minimize_linear(self, g: Array) -> Array:
        return jnp.select([g > 0, g < 0, g == 0], [self.lower, self.upper, self.center], jnp.nan)

    def _contains(self, x: Array) -> Array:
        slack = 8 * jnp.finfo(x.dtype).eps * jnp.maximum(jnp.abs(self.lower), jnp.abs(self.upper))
        return jnp.all(jnp.abs(x - self._project(x)) <= slack)

    def _enclosing_radius(self, g: Array) -> Array:
        half = self._half_widths
        return jnp.max(half / jnp.where(half > 0, jnp.abs(g), 1))

    def _halfspaces(self) -> tuple[Any, Any]:
        eye = np.eye(len(self.lower))
        return np.concatenate([eye, -eye]), jnp.concatenate([self.upper, -self.lower])


@pytree
class Simplex(_Polyhedron):
    """The probability simplex: `dim` nonnegative entries that add up to 1.

    >>> Simplex(3).project([1.0, 0.5, -1.0])
    Array([0.75, 0.25, 0.  ], dtype=float32)
    """

    dim: int = field(metadata=STATIC)

    def __post_init__(self) -> None:
        store(self, dim=checks.whole("dim", self.dim, 1, checks.MAX_DIM))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dim,)

    @property
    def center(self) -> Any:
        return np.full(self.dim, 1 / self.dim)

    @property
    def circumradius(self) -> Any:
        return math.sqrt(1 - 1 / self.dim)

    @property
    def diameter(self) -> Any:
        return math.sqrt(2) if self.dim > 1 else 0.0

    def bounding_box(self) -> tuple[Array, Array]:
        return jnp.full(self.dim, float(self.dim == 1)), jnp.ones(self.dim)

    def _project(self, y: Array) -> Array:
        return lowered(y, jnp.ones((), y.dtype), False)

    def _minimize_linear(self, g: Array) -> Array:
        return jnp.where(jnp.all(g == 0), 1 / self.dim, _at_largest(-g))

    def _contains(self, x: Array) -> Array:
        return (jnp.abs(jnp.sum(x) - 1) <= rounding(x)) & (jnp.min(x) >= -rounding(x) / self.dim)

    def _enclosing_radius(self, g: Array) -> Array:
        return 1 / _lead(-g, -jnp.inf)

    def _halfspaces(self) -> tuple[Any, Any]:
        ones = np.ones((1, self.dim))
        return np.concatenate([-np.eye(self.dim), ones, -ones]), np.r_[np.zeros(self.dim), 1, -1]


@pytree
class CrossPolytope(_Polyhedron):
    """What `LpBall` is for `p = 1`."""

    shape: tuple[int, ...] = field(metadata=STATIC)
    radius: Array

    def _outline(self) -> tuple[Array, Array]:
        return jnp.zeros(self.shape, self.radius.dtype), self.radius

    def _project(self, y: Array) -> Array:
        return lowered(y, self.radius, True)

    def _minimize_linear(self, g: Array) -> Array:
        return -self.radius * jnp.sign(g) * _at_largest(jnp.abs(g))

    def _contains(self, x: Array) -> Array:
        return jnp.sum(jnp.abs(x)) <= self.radius * (1 + rounding(x))

    def _enclosing_radius(self, g: Array) -> Array:
        return self.radius / _lead(jnp.abs(g), 0)

    def _halfspaces(self) -> tuple[Any, Any] | None:
        if self.shape[0] > _FACETS_LISTED_UP_TO:
            return None
        signs = np.array(list(itertools.product([1.0, -1.0], repeat=self.shape[0])))
        return signs, jnp.full(len(signs), self.radius)


@jax.custom_jvp
def _clip(y: Array, lower: Array, upper: Array) -> Array:
    return jnp.clip(y, lower, upper)


@_clip.defjvp
def _clip_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """`clip` has the derivative 1/2 on a bound, which is that of neither side."""
    (y, lower, upper), (d_y, d_lower, d_upper) = primals, tangents
    below = (y < lower) | ((y == lower) & (y == upper))
    return _clip(*primals), jnp.where(below, d_lower, jnp.where(y > upper, d_upper, d_y))


def _at_largest(values: Array) -> Array:
    """The vertex of the simplex at the first largest entry."""
    largest, place = first_largest(values)
    vertex = (np.arange(len(values), dtype=np.int32) == place).astype(values.dtype)
    return jnp.where(jnp.isnan(largest), jnp.nan, vertex)


def _lead(values: Array, floor: float) -> Array:
    """By how much the largest entry exceeds the next, or `floor` if it is alone."""
    return jnp.abs(jnp.max(values) - jnp.max(jnp.where(_at_largest(values) == 1, floor, values)))
