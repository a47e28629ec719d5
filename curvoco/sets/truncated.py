"""The part of a set on one side of a plane."""

from dataclasses import field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.calculus import implicit
from curvoco.base.linalg import solver
from curvoco.base.numerics import dot, norm, unit_scale
from curvoco.base.pytrees import pytree, replaced, store
from curvoco.sets.ellipsoids import Ball, Ellipsoid
from curvoco.sets.measured import MeasuredSet
from curvoco.sets.polytope import Polytope, balanced
from curvoco.sets.protocol import ConvexSet, rounding
from curvoco.sets.solvers import general
from curvoco.sets.solvers.crossing import Trial, crossing

_LISTED_UP_TO = 64  # dimensions: past that no polytope is small, so its rows need not be made


@pytree
class Truncated(MeasuredSet):
    """The points of `domain` with `<normal, x> <= offset`.

    `center` lies between the domain's centre and its deepest point, no higher than midway to the
    plane. A small polytope that is cut is still a polytope, and exact as one. Otherwise the sizes
    are those of a cut ball around the domain, and the enclosing sphere comes from the domain's:
    they are certified bounds, and are labelled so.

    >>> Truncated(Ball(2), [1.0, 0.0], 0.0).project([1.0, 0.5])
    Array([0. , 0.5], dtype=float32)
    """

    domain: ConvexSet
    normal: Any
    offset: Any
    known: Any = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.domain, ConvexSet):
            raise TypeError(
                f"domain must be a set such as sets.Ball(2), got {checks.shown(self.domain)}. "
                "For a set of your own, use FromProjection"
            )
        normal = checks.reals("normal", self.normal)
        if np.shape(normal) != self.shape:
            raise ValueError(
                f"normal has shape {np.shape(normal)}, but the points of domain have shape "
                f"{self.shape}"
            )
        store(self, normal=normal, offset=checks.reals("offset", self.offset, ndim=0), known=None)
        if not checks.is_traced(normal) and not normal.any():
            raise ValueError("normal must not be zero")
        if not checks.is_traced(self._prepared(float)):
            deepest, empty = self._found(Truncated._deepest)
            if empty:
                raise ValueError(
                    f"the truncated set is empty: offset is {self.offset}, but <normal, x> is at "
                    f"least {np.vdot(normal, deepest):.6g} on domain"
                )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.domain.shape

    @property
    def upper_bounds(self) -> tuple[str, ...]:
        if polytope := jax.eval_shape(Truncated._as_polytope, self._prepared(float)):
            return polytope.upper_bounds
        return () if isinstance(self.domain, Ball) else ("circumradius", "diameter")

    def _prepared(self, dtype: Any) -> Self:
        normal, offset = self.normal, self.offset
        if not checks.is_traced((normal, offset)):
            normal, (offset,) = balanced(np.reshape(normal, (1, -1)), [offset])
        domain = self.domain._prepared(dtype)
        return replaced(self, domain=domain, normal=normal.reshape(self.shape), offset=offset)

    def _outline(self) -> tuple[Array, Array]:
        center, radius = self.domain._outline()
        return center.astype(self.normal.dtype), radius.astype(self.normal.dtype)

    def _halfspaces(self) -> tuple[Any, Any] | None:
        if (halfspaces := self.domain._halfspaces()) is None:
            return None
        matrix, bounds = (jnp.asarray(part, self.normal.dtype) for part in halfspaces)
        return jnp.vstack([matrix, self.normal]), jnp.append(bounds, self.offset)

    def _tilting(self) -> dict[str, Any]:
        return self.domain._tilting() | {"Truncated.normal": self.normal}

    @property
    def _uncut(self) -> ConvexSet:
        return self.domain._uncut if isinstance(self.domain, Truncated) else self.domain

    def _as_polytope(self) -> Polytope | None:
        """A large box or simplex projects so cheaply that it is better not treated as one."""
        given = isinstance(self._uncut, Polytope)
        halfspaces = self._halfspaces() if given or self.shape[0] <= _LISTED_UP_TO else None
        polytope = halfspaces and Polytope(*halfspaces)
        return polytope if given or (polytope and not polytope.upper_bounds) else None

    def _plane(self) -> tuple[Array, Array]:
        """The normal and the offset, for a normal of length 1."""
        scale = unit_scale(self.normal)
        shrink = 1 / norm(self.normal * scale)
        return self.normal * scale * shrink, self.offset * scale * shrink

    def _project(self, y: Array) -> Array:
        if polytope := self._as_polytope():
            return polytope._project(y)
        return self._pushed(y, None)[0]

    def _project_in(self, y: Array, metric: Array) -> Array:
        if halfspaces := self._halfspaces():
            return Polytope(*halfspaces)._project_in(y, metric)
        if isinstance(self._uncut, Ball | Ellipsoid):
            return self._pushed(y, metric)[0]
        return super()._project_in(y, metric)

    def _pushed(self, y: Array, metric: Array | None) -> tuple[Array, Array]:
        """The domain's projection of `y`, once pushed back far enough, and the push."""
        y = general.within_reach(self, y)
        push, _, x = _search(*lax.stop_gradient((self, y, metric)))
        both = implicit(_conditions, jnp.append(x, push), push[None], self, y, metric)
        return both[:-1].reshape(y.shape), both[-1]

    def _minimize_linear(self, g: Array) -> Array:
        if polytope := self._as_polytope():
            return polytope._minimize_linear(g)
        (normal, offset), uncut = self._plane(), self.domain._minimize_linear(g)
        spared = dot(normal, uncut) <= offset
        return jnp.where(spared, uncut, general.minimize_linear(self, jnp.where(spared, 0, g)))

    def _contains(self, x: Array) -> Array:
        if polytope := self._as_polytope():
            return polytope._contains(x)
        normal, offset = self._plane()
        return self.domain._contains(x) & (dot(normal, x) <= offset + self._noise())

    def _has_exact_sphere(self) -> bool:
        return self._as_polytope() is not None

    def _enclosing_radius(self, g: Array) -> Array:
        """The optimum also minimises `g + m normal` over the domain, for the plane's multiplier.

        On the cut set `<g, x - optimum>` is at least as large as that, so its `gamma` holds too.
        """
        if polytope := self._as_polytope():
            return polytope._enclosing_radius(g)
        radius = lax.stop_gradient(self._outline()[1])
        reach = jnp.where(radius > 0, radius, 1)
        push = self._pushed(self._minimize_linear(g) - reach * g, None)[1]
        tilted = g + push / reach * self._plane()[0]
        scale = unit_scale(tilted)
        bound = self.domain._enclosing_radius(tilted * scale) * scale
        # The multiplier's rounding can break a tie, and so make an infinite radius only huge.
        vouched = (push == 0) | (bound * jnp.finfo(g.dtype).eps ** 0.5 <= radius)
        return jnp.where(vouched, bound, jnp.inf)

    def _deepest(self, like: Array) -> tuple[Array, Array]:
        """The domain's lowest point along the normal, and whether the plane lies below it."""
        ends = jax.vmap(self.domain._minimize_linear)(jnp.stack([self.normal, -self.normal]))
        normal, offset = self._plane()
        return ends[0], dot(normal, ends[0]) > offset + rounding(normal) * norm(ends) / 4

    def _is_bounded(self, like: Array) -> Array:
        polytope = self._as_polytope()
        return polytope._is_bounded(like) if polytope else super()._is_bounded(like)

    def _find_center(self, like: Array) -> Array:
        if polytope := self._as_polytope():
            return polytope._find_center(like)
        inner = self.domain
        center = inner._find_center(like) if isinstance(inner, Truncated) else self._outline()[0]
        (normal, offset), deepest = self._plane(), inner._minimize_linear(self.normal)
        room, height = offset - dot(normal, deepest), dot(normal, center - deepest)
        lower = (room < 2 * height) & (height > 0)
        share = jnp.maximum(room, 0) / jnp.where(lower, 2 * height, 1)
        return jnp.where(lower, deepest + share * (center - deepest), center)

    def _find_sizes(self, center: Array) -> tuple[Array, Array]:
        if polytope := self._as_polytope():
            return polytope._find_sizes(center)
        inner, (normal, offset) = self.domain, self._plane()
        middle, radius = self._outline()
        if isinstance(inner, Truncated):
            diameter = inner._find_sizes(center)[1]
        else:
            diameter = jnp.asarray(inner.diameter, center.dtype)
        # In units of the radius, the plane is at this height, and the cut has this rim.
        level = jnp.clip((offset - dot(normal, middle)) / jnp.where(radius > 0, radius, 1), -1, 1)
        rim = jnp.sqrt(jnp.where(jnp.abs(level) < 1, (1 - level) * (1 + level), 1))
        rim = jnp.where((jnp.abs(level) < 1) & (center.size > 1), rim, 0)
        away = middle - center
        rise = dot(normal, away)
        at_rim = norm(jnp.stack([rise + level * radius, norm(away - rise * normal) + rim * radius]))
        furthest = jnp.where(rise > level * norm(away), at_rim, norm(away) + radius)
        width = radius * (1 + level if center.size == 1 else 2 * jnp.where(level < 0, rim, 1))
        diameter = jnp.minimum(diameter, width)
        return jnp.minimum(furthest, diameter), diameter


def _line(cut: Truncated, y: Array, metric: Array | None) -> Any:
    """The domain's projection of `y` after a push, which lowers `<normal, y>` by its size."""
    normal, _ = cut._plane()
    if metric is None:
        return lambda push: cut.domain._project(y - push * normal)
    heading = solver(metric)(normal.ravel()).reshape(y.shape)
    heading = heading / dot(normal, heading)
    return lambda push: cut.domain._project_in(y - push * heading, metric)


def _tolerance(normal: Array, x: Array) -> Array:
    return 2 * jnp.finfo(x.dtype).eps * dot(jnp.abs(normal), jnp.abs(x))


def _search(cut: Truncated, y: Array, metric: Array | None) -> Trial:
    (normal, offset), line = cut._plane(), _line(cut, y, metric)

    def evaluate(push: Array) -> tuple[Array, Array, Array]:
        x = line(push)
        return dot(normal, x) - offset, _tolerance(normal, x), x

    # A projection moves no further than its argument, so a smaller push cannot be enough.
    return crossing(evaluate, y, lambda excess: excess, cut._noise() / 2)


def _conditions(push: Array, cut: Truncated, y: Array, metric: Array | None) -> tuple[Array, Array]:
    (normal, offset), x = cut._plane(), _line(cut, y, metric)(push[0])
    # Where the plane only touches, the push has no effect, and this keeps the system regular.
    radius = cut._outline()[1]
    ridge = lax.stop_gradient(jnp.finfo(y.dtype).eps * radius / (radius + norm(y - x) + push))
    on_plane = offset - dot(normal, x) + ridge * (push - lax.stop_gradient(push))
    # A plane that is just met counts too, since with another cut it may make an equation.
    binds = (push > 0) | (dot(normal, x) >= offset - _tolerance(normal, x))
    return jnp.where(binds, on_plane, push), jnp.append(x, push)
