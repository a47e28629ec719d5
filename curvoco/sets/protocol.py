"""What a feasible set offers, and the entry checks that all of ours share."""

import abc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from curvoco.base import checks
from curvoco.base.metrics import Metric
from curvoco.base.numerics import dot, norm, unit_scale
from curvoco.base.pytrees import cast, copied, is_built_in, is_real
from curvoco.base.retracing import keep_traces
from curvoco.sets.curvature import EnclosingSphere, UniformConvexity
from curvoco.sets.solvers import general


class ConvexSet(abc.ABC):
    """A compact convex set. Each method takes one point and answers in that point's dtype.

    The public methods check their input. The underscored ones hold the mathematics, and see the
    set's own numbers in the dtype of the point. Only `_project` has no general implementation.
    """

    _multiplies_its_numbers = True

    if TYPE_CHECKING:  # each is a field in some sets and a property in others

        @property
        def shape(self) -> tuple[int, ...]:
            """The shape of a point."""

        @property
        def center(self) -> Any:
            """A point of the set, at which learners start."""

        @property
        def circumradius(self) -> Any:
            """The largest distance from `center` to a point of the set."""

        @property
        def diameter(self) -> Any:
            """The largest distance between two points of the set."""

    @property
    def upper_bounds(self) -> tuple[str, ...]:
        """Which of `diameter` and `circumradius` are certified upper bounds, not exact values."""
        return ()

    @property
    def uniform_convexity(self) -> UniformConvexity | None:
        """None if the set has a flat face, or is not known to have none."""
        return None

    def project(self, y: ArrayLike, metric: ArrayLike | Metric | None = None) -> Array:
        """The point `x` of the set that minimises `(x - y)' metric (x - y)`.

        The metric is the identity by default. A point of the set comes back unchanged.
        """
        y = self._point("y", y)
        if metric is None:
            return call(type(self)._project, self, y)
        if isinstance(metric, Metric):
            return call(type(self)._project_with, self, y, metric)
        return call(_project_in, self, y, _checked_metric(metric, y))

    def minimize_linear(self, g: ArrayLike) -> Array:
        """A minimiser of `<g, x>` over the set; the centre when `g` is zero."""
        return call(type(self)._minimize_linear, self, self._point("g", g))

    def support(self, g: ArrayLike) -> Array:
        """The maximum of `<g, x>` over the set."""
        g = self._point("g", g)
        # The maximiser's own motion does not count (Danskin), and is infinite at g = 0.
        return dot(g, self.minimize_linear(-lax.stop_gradient(g)))

    def contains(self, x: ArrayLike) -> Array:
        """Whether `x` is in the set, allowing for the rounding of its dtype."""
        x = self._point("x", x)
        if x.dtype != _working_dtype(x):
            return call(_is_near, self, x, float(jnp.finfo(x.dtype).eps))
        return call(_contains, self, x)

    def enclosing_sphere(self, g: ArrayLike) -> EnclosingSphere:
        """The smallest sphere around the set that touches it at the minimiser of `<g, x>`."""
        g = self._point("g", g)
        return call(_enclosing_sphere, self, g, self.minimize_linear(g))

    def span(self, g: ArrayLike) -> tuple[Array, Array]:
        """The least and the greatest value of `<g, x - center>` over the set."""
        g = jnp.asarray(checks.convert_leaves("g", g))
        low, high = jax.vmap(self.minimize_linear)(lax.stop_gradient(jnp.stack([g, -g])))
        return dot(g, low - self.center), dot(g, high - self.center)

    def bounding_box(self) -> tuple[Array, Array]:
        """The least and the greatest value of each coordinate over the set."""
        center = jnp.asarray(self.center)

        def ends(place: Array) -> tuple[Array, Array]:
            axis = jnp.zeros(center.size, center.dtype).at[place].set(1).reshape(center.shape)
            return -self.support(-axis), self.support(axis)

        lower, upper = lax.map(ends, jnp.arange(center.size))
        return lower.reshape(center.shape), upper.reshape(center.shape)

    def measured(self) -> Self:
        """The same set, carrying its centre and sizes if they are costly, for use in a loop."""
        return self

    @abc.abstractmethod
    def _project(self, y: Array) -> Array: ...

    def _project_in(self, y: Array, metric: Array) -> Array:
        """The metric is symmetric, with its largest entry near 1."""
        return general.project_in(self, y, metric)

    def _project_with(self, y: Array, metric: Metric) -> Array:
        """For a learner's metric, which is known to be definite."""
        return self._project(y) if y.size == 1 else _project_in(self, y, metric.dense())

    def _minimize_linear(self, g: Array) -> Array:
        return jnp.where(jnp.all(g == 0), self.center, general.minimize_linear(self, g))

    def _contains(self, x: Array) -> Array:
        return norm(self._project(x) - x) <= self._noise()

    def _noise(self) -> Array:
        """The distance that rounding may put between a projection and the set."""
        center, radius = self._outline()
        return rounding(center) * (norm(center) + radius)

    def _enclosing_radius(self, g: Array) -> Array:
        """The radius of `enclosing_sphere` over `|g|`, for a `g` with entries of about 1."""
        raise ValueError(
            f"the enclosing sphere of a {type(self).__name__} is not known: no number of "
            "projections can certify it"
        )

    def _has_exact_sphere(self) -> bool:
        return True

    def _outline(self) -> tuple[Array, Array]:
        """The centre and radius of a ball around the set, found cheaply."""
        return jnp.asarray(self.center), jnp.asarray(self.circumradius)

    def _halfspaces(self) -> tuple[Any, Any] | None:
        """`A` and `b`, if the set is `A x <= b` with few enough rows to list."""
        return None

    def _tilting(self) -> dict[str, Any]:
        """The numbers, by name, that may turn a flat face, and so make a linear minimiser jump."""
        return {}

    def _prepared(self, dtype: Any) -> Self:
        """The same set in the form that is rounded to `dtype` and passed to compiled code."""
        return self

    def _point(self, name: str, value: ArrayLike) -> Array:
        point = jnp.asarray(value if _is_jax(value) else checks.convert_array(name, value))
        if point.shape != self.shape:
            raise ValueError(
                f"{name} has shape {point.shape}, but the points of this {type(self).__name__} "
                f"have shape {self.shape}. For a batch of points, use jax.vmap"
            )
        if jnp.issubdtype(point.dtype, jnp.complexfloating):
            raise TypeError(f"{name} must be real, got {point.dtype}")
        return point if jnp.issubdtype(point.dtype, jnp.floating) else point.astype(float)


def _is_jax(value: Any) -> bool:
    return isinstance(value, jax.Array) or checks.is_traced(value)


def is_changing(domain: Any) -> bool:
    """Whether the set is another in each round: `domain.at(features)`. Such a set is unbounded."""
    return hasattr(domain, "at")


def span(domain: Any, g: Array) -> tuple[Array, Array]:
    """`domain.span`, also for a set that is not one of ours."""
    return getattr(type(domain), "span", ConvexSet.span)(domain, g)


def tilting(domain: Any) -> dict[str, Any]:
    """`domain._tilting`. Of a set that is not one of ours, any number may."""
    if isinstance(domain, ConvexSet):
        return domain._tilting()
    numbers = [leaf for leaf in jax.tree.leaves(domain) if is_real(leaf)]
    return {f"a number of {type(domain).__name__}": numbers}


def rounding(x: Array) -> float:
    """The relative slack of `contains`, which covers the rounding of a projection."""
    return 8 * math.sqrt(x.size) * float(jnp.finfo(x.dtype).eps)


def call(method: Callable[..., Any], domain: ConvexSet, point: Any, *more: Any) -> Any:
    """Run an underscored method compiled, in the dtype of the point."""
    domain = copied(domain._prepared(_working_dtype(point)))
    # A user's code may read variables that change between calls, so only ours stays compiled.
    return (_compiled_apply if is_built_in(domain) else _apply)(method, domain, point, *more)


def _working_dtype(point: Array) -> Any:
    return np.dtype(f"float{max(8 * point.dtype.itemsize, 32)}")  # half precision cannot iterate


def _apply(method: Callable[..., Any], domain: ConvexSet, point: Array, *more: Any) -> Any:
    inner, *arrays = cast((domain, point, *more), _working_dtype(point))
    # XLA regroups products of constants, which would undo the scaling that prevents overflow.
    inner = jax.tree.map(_opaque, inner) if domain._multiplies_its_numbers else inner
    return cast(method(inner, *jax.tree.map(_opaque, arrays)), point.dtype)


def _opaque(leaf: Any) -> Any:
    return lax.optimization_barrier(leaf) if is_real(leaf) else leaf


_compiled_apply = jax.jit(keep_traces(_apply), static_argnums=0)


def _project_in(domain: ConvexSet, y: Array, metric: Array) -> Array:
    metric = metric * unit_scale(metric)
    return domain._project_in(y, metric + metric.T)  # the form sees only the symmetric part


def _contains(domain: ConvexSet, x: Array) -> Array:
    return domain._contains(x) & jnp.all(jnp.isfinite(x))


def _is_near(domain: ConvexSet, x: Array, tolerance: Array) -> Array:
    return _contains(domain, x) | (norm(domain._project(x) - x) <= tolerance * norm(x))


def _enclosing_sphere(domain: ConvexSet, g: Array, point: Array) -> EnclosingSphere:
    scale, zero = unit_scale(g), jnp.all(g == 0)
    scaled = jnp.where(zero, 1, g * scale)
    length = norm(scaled)
    radius = jnp.where(zero, jnp.inf, length * domain._enclosing_radius(scaled))
    radius = jnp.where(jnp.isfinite(length), radius, jnp.nan)
    center = point + jnp.where(g == 0, 0, radius) * (scaled / length)
    exact = jnp.asarray(domain._has_exact_sphere())
    return EnclosingSphere(center, radius, length / (2 * radius) / scale, point, exact)


def _checked_metric(value: ArrayLike, y: Array) -> Any:
    metric = checks.reals("metric", value, ndim=2)
    if metric.shape != (y.size, y.size):
        raise ValueError(f"metric must have shape {(y.size, y.size)}, got {metric.shape}")
    if checks.is_traced(metric):
        return metric
    # The answer does not depend on the metric's scale, so bring it within any dtype's range.
    metric = np.ldexp(metric.astype(float), -np.frexp(np.abs(metric).max())[1])
    dtype = _working_dtype(y)
    try:
        np.linalg.cholesky((metric + metric.T).astype(dtype).astype(float))
    except np.linalg.LinAlgError:
        raise ValueError(f"metric must be positive definite when rounded to {dtype}") from None
    return metric
