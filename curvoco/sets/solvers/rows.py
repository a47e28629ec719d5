"""The inequalities of a polytope, in the form that its searches read."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base.numerics import matvec, middle_scale, norm, unit_scale

_PICKED_BY_PRODUCT_UP_TO = 4  # dimensions; the scalar engine would write a gather out row by row


class Rows(NamedTuple):
    """`A x <= b` with rows of length 1, and the scales in which rounding is judged."""

    normals: Array
    columns: Array  # the same, stored the other way round: XLA multiplies by that far faster
    bounds: Array
    units: Array  # for each coordinate, how much a row can feel it
    reaches: Array  # the rows' lengths in those units

    @classmethod
    def of(cls, matrix: Array, bounds: Array) -> "Rows":
        fixed = lax.stop_gradient(matrix)
        scales = jnp.vectorize(unit_scale, signature="(d)->()")(fixed)[:, None]
        lengths = jnp.sqrt(jnp.sum(jnp.square(fixed * scales), axis=1, keepdims=True))
        zero = lengths == 0
        scales, shrinks = jnp.where(zero, 1, scales), 1 / jnp.where(zero, 1, lengths)
        normals, bounds = matrix * scales * shrinks, bounds * scales[:, 0] * shrinks[:, 0]
        bounds = jnp.where(zero[:, 0] & (bounds >= 0), jnp.inf, bounds)
        fixed = lax.stop_gradient(normals)
        units = jnp.maximum(jnp.max(jnp.abs(fixed), axis=0), jnp.finfo(fixed.dtype).eps ** 2)
        reaches = jnp.sqrt(jnp.sum(jnp.square(fixed / units[None]), axis=1))
        return cls(normals, lax.optimization_barrier(normals.T), bounds, units, reaches)

    def scaled(self, *points: Array) -> tuple["Rows", Array]:
        """The rows in a unit of length that leaves room for the multipliers, and that scale."""
        scale = middle_scale(jnp.where(jnp.isinf(self.bounds), 0, self.bounds), *points)
        return self._replace(bounds=self.bounds * scale), scale

    def excess(self, x: Array) -> Array:
        return matvec(x, self.columns) - self.bounds

    def hold(self, x: Array, tolerance: Any) -> Array:
        slack = tolerance * norm(x * self.units) * self.reaches
        return jnp.all(self.excess(x) <= slack)

    def pick(self, index: Array) -> tuple[Array, Array, Array]:
        if len(self.units) > _PICKED_BY_PRODUCT_UP_TO:
            return self.normals[index], self.bounds[index], self.reaches[index]
        chosen = np.arange(len(self.bounds), dtype=np.int32) == index
        columns = [*self.columns, self.bounds, self.reaches]
        *normal, bound, reach = (jnp.sum(jnp.where(chosen, column, 0)) for column in columns)
        return jnp.stack(normal), bound, reach
