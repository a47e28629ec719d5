"""Balls of matrices."""

from dataclasses import field
from typing import Any

import jax.numpy as jnp
from jax import Array

from curvoco.base import checks
from curvoco.base.numerics import middle_scale, unit_scale
from curvoco.base.pytrees import STATIC, pytree, replaced, store
from curvoco.sets.lp_ball import NormBall
from curvoco.sets.protocol import rounding
from curvoco.sets.solvers.spectral import decompose, on_singular_values


@pytree
class SchattenBall(NormBall):
    """The matrices whose singular values have `|s|_p <= radius`.

    `p = 1` is the nuclear norm, 2 the Frobenius norm and infinity the spectral norm. Distances are
    in the Frobenius norm, and a metric acts on the rows laid end to end.

    >>> SchattenBall((2, 2), 1).project([[2.0, 0.0], [0.0, 1.5]])
    Array([[0.75, 0.  ],
           [0.  , 0.25]], dtype=float32)
    """

    shape: tuple[int, ...] = field(metadata=STATIC)
    p: Any
    radius: Any = 1.0

    def __post_init__(self) -> None:
        if jnp.shape(checks.reals("shape", self.shape)) != (2,):
            raise ValueError(f"shape must be (rows, columns), got {checks.shown(self.shape)}")
        rows, columns = (checks.whole("shape", n, 1, checks.MAX_DIM) for n in self.shape)
        checks.whole("the number of entries in shape", rows * columns, 1, checks.MAX_DIM)
        store(self, shape=(rows, columns))
        self._check_norm()

    def _project(self, y: Array) -> Array:
        scale = middle_scale(y, self.radius)  # a singular value can overflow where no entry does
        ball = replaced(self, radius=self.radius * scale)
        return on_singular_values(_projected, ball, y * scale) * (1 / scale)

    def _minimize_linear(self, g: Array) -> Array:
        return on_singular_values(_minimiser, self, g * unit_scale(g))

    def _contains(self, x: Array) -> Array:
        tall = x if x.shape[0] >= x.shape[1] else x.T
        return self._vectors()._contains(decompose(tall)[1] * (1 - rounding(x)))

    def _enclosing_radius(self, g: Array) -> Array:
        # By von Neumann's trace inequality the furthest point shares the singular vectors of g.
        sizes = jnp.linalg.svd(g, compute_uv=False)
        largest, noise = sizes[0], rounding(sizes) * sizes[0]
        sizes = jnp.where(sizes < noise, 0, jnp.where(sizes > largest - noise, largest, sizes))
        return self._vectors()._enclosing_radius(sizes)


def _projected(ball: SchattenBall, sizes: Array) -> Array:
    return ball._vectors()._project(sizes)


def _minimiser(ball: SchattenBall, sizes: Array) -> Array:
    return ball._vectors()._minimize_linear(sizes)
