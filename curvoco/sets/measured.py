"""Sets whose centre and sizes take a search to find."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from curvoco.base import checks
from curvoco.base.pytrees import replaced
from curvoco.base.x64 import switch_x64
from curvoco.sets.curvature import EnclosingSphere
from curvoco.sets.protocol import ConvexSet, call


class MeasuredSet(ConvexSet):
    """They are found on first use, and are not leaves, where they would go stale.

    Only the copy that `measured` makes holds them, in `known`.
    """

    known: tuple[Any, Any, Any] | None

    @property
    def center(self) -> Any:
        return self._found(type(self)._find_center) if self.known is None else self.known[0]

    @property
    def circumradius(self) -> Any:
        return self._sizes()[0]

    @property
    def diameter(self) -> Any:
        return self._sizes()[1]

    def measured(self) -> Self:
        return replaced(self, known=(self.center, *self._sizes()))

    def minimize_linear(self, g: ArrayLike) -> Array:
        g = self._point("g", g)
        x, zero = super().minimize_linear(g), jnp.all(g == 0)
        if self.known is None and checks.is_traced(self):
            return lax.cond(zero, lambda: self.center.astype(x.dtype), lambda: x)
        if checks.is_traced(zero) or zero:
            return jnp.where(zero, jnp.asarray(self.center, x.dtype), x)
        return x

    def support(self, g: ArrayLike) -> Array:
        center = np.zeros(self.shape)  # at g = 0 any point will do, so none need be found
        known = self.known or (center, 0.0, 0.0)
        return ConvexSet.support(replaced(self, known=known), g)

    def enclosing_sphere(self, g: ArrayLike) -> EnclosingSphere:
        sphere = super().enclosing_sphere(g)
        radius, gamma = self._replace_if_unbounded([sphere.radius, sphere.gamma], [jnp.inf, 0])
        return sphere._replace(radius=radius, gamma=gamma)

    @abc.abstractmethod
    def _find_center(self, like: Array) -> Array: ...

    @abc.abstractmethod
    def _find_sizes(self, center: Array) -> tuple[Array, Array]:
        """The circumradius and the diameter."""

    def _sizes(self) -> Any:
        if self.known is not None:
            return self.known[1:]
        sizes = self._found(type(self)._find_sizes, lambda: self.center)
        return tuple(self._replace_if_unbounded(sizes, [jnp.inf, jnp.inf]))

    def _is_bounded(self, like: Array) -> Array:
        return jnp.asarray(True)

    def _replace_if_unbounded(self, values: Any, replacements: list[float]) -> Any:
        """A constructor cannot refuse traced rows, and vertices do not reveal a ray."""
        if not checks.is_traced(self):
            return values
        fixed = jax.tree.map(lax.stop_gradient, self._prepared(float))
        bounded = call(type(self)._is_bounded, fixed, jnp.zeros(self.shape))
        pairs = zip(values, replacements, strict=True)
        return [jnp.where(bounded | jnp.isnan(value), value, other) for value, other in pairs]

    def _found(self, method: Callable[..., Any], argument: Callable[[], Any] | None = None) -> Any:
        """For a set of plain numbers: worked out once, in float64, even within a trace."""
        cache = vars(self).setdefault("_cache", {})
        if method in cache:
            return cache[method]
        point = argument() if argument else np.zeros(self.shape)
        if checks.is_traced(self._prepared(float)):
            return call(method, self, jnp.asarray(point, float))
        with jax.core.eval_context(), switch_x64(True):
            found = call(method, self, jnp.asarray(point, float))
        cache[method] = jax.tree.map(lambda a: np.asarray(a) if a.ndim else float(a), found)
        return cache[method]
