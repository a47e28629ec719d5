"""Balls and ellipsoids: the images `center + rotation @ (semi_axes * u)` of the unit ball."""

import functools
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from curvoco.base import checks
from curvoco.base.batches import rarely
from curvoco.base.linalg import is_definite
from curvoco.base.metrics import Dense, Inverted, LowRank, Metric
from curvoco.base.numerics import dot, matvec, norm, scaled_square, unit_scale
from curvoco.base.pytrees import STATIC, pytree, store
from curvoco.sets.curvature import UniformConvexity
from curvoco.sets.protocol import ConvexSet
from curvoco.sets.solvers.secular import Curvature, Near, minimize_on_sphere, nearest_on_sphere

# Lets through a rotation typed to four digits; anything further off is a mistake.
_ROTATION_TOLERANCE = 1e-3


class _OriginByDefault:
    """A `center` field that reads as the origin while it is None, whatever the dimension."""

    def __get__(self, domain: Any, owner: type) -> Any:
        if domain is None:
            return None
        center = vars(domain)["center"]
        if center is not None:
            return center
        axes = domain.semi_axes
        return (jnp if isinstance(axes, jax.Array) else np).zeros_like(axes)

    def __set__(self, domain: Any, center: Any) -> None:
        store(domain, center=center)


class Ellipsoidal(ConvexSet):
    """The mathematics that balls and ellipsoids share."""

    semi_axes: Any
    rotation: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.semi_axes.shape

    @property
    def circumradius(self) -> Any:
        return self.semi_axes.max()

    @property
    def diameter(self) -> Any:
        return 2 * self.circumradius

    @property
    def uniform_convexity(self) -> UniformConvexity:
        return UniformConvexity(self.semi_axes.min() / self.circumradius / self.circumradius, 2, 2)

    def bounding_box(self) -> tuple[Array, Array]:
        half = jnp.asarray(self.semi_axes)
        if self.rotation is not None:
            half = jax.vmap(norm)(self.rotation * half[None])
        return self.center - half, self.center + half

    def span(self, g: ArrayLike) -> tuple[Array, Array]:
        reach = self.circumradius * norm(self.unit_ball_gradient(self._point("g", g)))
        return -reach, reach

    def from_unit_ball(self, u: Array) -> Array:
        """The point that `u` stands for."""
        return self.center + self._from_axes(self.semi_axes * u)

    def unit_ball_gradient(self, g: Array) -> Array:
        """The gradient with respect to `u`, over the circumradius, so that it is no longer."""
        return self.semi_axes / self.circumradius * self._to_axes(g)

    def _project(self, y: Array) -> Array:
        return self._nearest(y, *self._locate(y), LowRank(jnp.ones_like(y)))

    def _project_in(self, y: Array, metric: Array) -> Array:
        offset, reach = self._locate(y)
        reach = jnp.where(is_definite(metric), reach, jnp.nan)  # the multiplier could hide it
        return self._nearest(y, offset, reach, self._turned(metric))

    def _project_with(self, y: Array, metric: Metric) -> Array:
        if isinstance(metric, Inverted):
            return _project_by_inverse(self, y, metric)
        if isinstance(metric, LowRank) and self.rotation is None:
            return self._nearest(y, *self._locate(y), metric)
        return self._nearest(y, *self._locate(y), self._turned(metric.dense()))

    def _turned(self, metric: Array) -> Dense:
        if self.rotation is None:
            return Dense(metric)
        return Dense(matvec(self.rotation.T, matvec(metric, self.rotation)))

    def _nearest(self, y: Array, offset: Array, reach: Array, metric: Curvature) -> Array:
        """`y` if it is inside, or else the boundary point that the secular equation gives."""
        ratios = self._ratios
        stretched = offset * (1 / ratios)
        square, near = dot(stretched, stretched), None
        if isinstance(metric, Dense) or metric.rows is not None:  # a diagonal loses no digits
            holds = square < 4 * reach * reach
            near = Near(holds, stretched * (1 / jnp.where(holds, reach, 1)))
        u = minimize_on_sphere(metric.stretched(ratios, reach), ratios * metric.times(offset), near)
        return jnp.where(square <= reach * reach, y, self.from_unit_ball(u))

    def _minimize_linear(self, g: Array) -> Array:
        v = self._ratios * self._to_axes(g * unit_scale(g))
        square = dot(v, v)
        return self.from_unit_ball(-v * lax.rsqrt(jnp.where(square == 0, jnp.inf, square)))

    def _contains(self, x: Array) -> Array:
        # Rounding moves each coordinate in proportion to its size, not to the axis it lies along.
        rounding = 8 * jnp.finfo(x.dtype).eps
        slack = rounding * jnp.maximum(jnp.abs(x), jnp.abs(self.center))
        if self.rotation is not None:
            slack = jnp.sum(slack)
        u = jnp.maximum(jnp.abs(self._to_axes(x - self.center)) - slack, 0) / self.semi_axes
        return dot(u, u) <= 1 + rounding * x.size**0.5

    def _enclosing_radius(self, g: Array) -> Array:
        longest = self.circumradius
        return longest / norm(self.semi_axes / longest * self._to_axes(g))

    @property
    def _ratios(self) -> Array:
        """The semi-axes in units of the longest. No answer depends on that choice of unit."""
        return self.semi_axes / lax.stop_gradient(self.circumradius)

    def _locate(self, y: Array) -> tuple[Array, Array]:
        """`y` along the axes and the longest semi-axis, in units that keep both below about 1."""
        offset, radius = y - self.center, lax.stop_gradient(self.circumradius)
        scale = unit_scale(offset, radius)
        return self._to_axes(offset * scale), radius * scale

    def _to_axes(self, v: Array) -> Array:
        return v if self.rotation is None else matvec(self.rotation.T, v)

    def _from_axes(self, v: Array) -> Array:
        return v if self.rotation is None else matvec(self.rotation, v)

    def _check_center(self) -> None:
        if vars(self)["center"] is None:
            return
        center = checks.reals("center", self.center, ndim=1)
        if center.shape != self.shape:
            raise ValueError(
                f"center has {center.size} entries, but the set has dimension {self.shape[0]}"
            )
        store(self, center=center)


def _project_by_factoring(domain: Ellipsoidal, y: Array, metric: Inverted) -> Array:
    return domain._project_with(y, Dense(metric.dense()))


@jax.custom_jvp
def _project_by_inverse(domain: Ellipsoidal, y: Array, metric: Inverted) -> Array:
    shrink, solve = 1 / domain._ratios, metric.solver()
    target = domain._to_axes(y - domain.center) / domain.semi_axes
    u, found = nearest_on_sphere(
        lambda v: shrink * domain._to_axes(solve(domain._from_axes(shrink * v))), target
    )
    x = jnp.where(dot(target, target) <= 1, y, domain.from_unit_ball(u))
    return rarely(_project_by_factoring, ~found, x, domain, y, metric)


_project_by_inverse.defjvp(functools.partial(jax.jvp, _project_by_factoring))


@pytree
class Ball(Ellipsoidal):
    """The Euclidean ball of the given radius about `center`, by default the origin.

    >>> Ball(2).project([3.0, 4.0])
    Array([0.6, 0.8], dtype=float32)
    """

    dim: int = field(metadata=STATIC)
    radius: Any = 1.0
    center: Any = _OriginByDefault()

    rotation = None

    def __post_init__(self) -> None:
        store(self, dim=checks.whole("dim", self.dim, 1, checks.MAX_DIM))
        store(self, radius=checks.positive("radius", self.radius))
        self._check_center()

    @property
    def semi_axes(self) -> Any:  # type: ignore[override]
        return (jnp if isinstance(self.radius, jax.Array) else np).full(self.dim, self.radius)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dim,)

    @property
    def circumradius(self) -> Any:
        return self.radius

    def _project(self, y: Array) -> Array:
        given = vars(self)["center"]
        offset = y if given is None else y - given
        scale, square = scaled_square(offset, self.radius)
        reach = lax.stop_gradient(self.radius) * scale
        inside = square <= reach * reach
        shrink = self.radius * lax.rsqrt(jnp.where(inside, 1, square))
        v = offset * jnp.where(inside, 1, scale) * jnp.where(inside, 1, shrink)
        return v if given is None else jnp.where(inside, y, given + v)


@pytree
class Ellipsoid(Ellipsoidal):
    """The ellipsoid with the given semi-axes about `center`, along the columns of `rotation`.

    A rotation that is orthogonal only to a few digits is replaced by the nearest exact one.

    >>> Ellipsoid([1.0, 0.5]).project([0.0, 2.0])
    Array([0. , 0.5], dtype=float32)
    """

    semi_axes: Any
    center: Any = _OriginByDefault()
    rotation: Any = None

    def __post_init__(self) -> None:
        checks.require_same_index(semi_axes=self.semi_axes, center=vars(self)["center"])
        store(self, semi_axes=checks.positive("semi_axes", self.semi_axes, ndim=1))
        self._check_center()
        if self.rotation is not None:
            store(self, rotation=_checked_rotation(self.rotation, self.shape[0]))


def _checked_rotation(value: Any, dim: int) -> Any:
    rotation = checks.reals("rotation", value, ndim=2)
    if rotation.shape != (dim, dim):
        raise ValueError(f"rotation must have shape {(dim, dim)}, got {rotation.shape}")
    if checks.is_traced(rotation):
        return rotation
    left, stretches, right = np.linalg.svd(rotation.astype(float))
    error = np.abs(stretches - 1).max()
    if error > _ROTATION_TOLERANCE:
        raise ValueError(
            f"rotation must have orthonormal columns, but it changes a length by {error:.2g}"
        )
    return rotation if error <= 4 * np.finfo(float).eps else left @ right
