"""The matrix `I + sum v v'` of a Newton learner, kept whole or sketched."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import linalg
from curvoco.base.batches import rarely
from curvoco.base.metrics import Dense, Inverted, LowRank, Metric, padded
from curvoco.base.numerics import Sum, dot, matvec
from curvoco.sets.solvers.spectral import decompose, on_singular_values

_UPDATES_PER_INVERSION = 32


class Products(NamedTuple):
    """The sum is compensated, and held apart from the identity, which would round small terms away.

    A small system is solved afresh each round. For a large one the inverse is carried along by
    rank-one updates, and made anew from the sum before they can drift, and after any that cancels.
    """

    total: Sum
    inverse: Array | None

    @classmethod
    def of(cls, products: Array) -> "Products":
        total = Sum(products, jnp.zeros_like(products))
        return cls(total, _inverted(products) if len(products) > linalg.WRITTEN_OUT_UP_TO else None)

    @classmethod
    def none(cls, point: Array) -> "Products":
        eye = jnp.eye(point.size, dtype=point.dtype)
        return cls(Sum.zeros_like(eye), eye if point.size > linalg.WRITTEN_OUT_UP_TO else None)

    def add(self, v: Array, t: Array) -> "Products":
        v = v.ravel()
        total = self.total.add(jnp.outer(v, v))
        if self.inverse is None:
            return Products(total, None)
        inverse, v, products = lax.stop_gradient((self.inverse, v, total.total))
        pulled = matvec(inverse, v)
        novelty = dot(v, pulled)
        pulled = pulled * lax.rsqrt(1 + novelty)
        stale = (t % _UPDATES_PER_INVERSION == 0) | ~(jnp.abs(novelty) <= 1)
        inverse = rarely(_inverted, stale, inverse - jnp.outer(pulled, pulled), products)
        return Products(total, inverse)

    def metric(self) -> Metric:
        if self.inverse is None:
            return Dense(padded(self.total.total, 1))
        return Inverted(self.total.total, self.inverse)


def _inverted(products: Array) -> Array:
    return linalg.inverse(padded(lax.stop_gradient(products), 1))


class Sketch(NamedTuple):
    """Frequent directions: `2 m` rows, of which the first `m - 1` sum up all but the latest."""

    rows: Array
    latest: Array  # how many vectors have been written below those

    @classmethod
    def none(cls, point: Array, m: int) -> "Sketch":
        return cls(jnp.zeros((2 * m, point.size), point.dtype), jnp.zeros((), jnp.int32))

    def add(self, v: Array, t: Array) -> "Sketch":
        m = len(self.rows) // 2
        place = np.arange(2 * m, dtype=np.int32)[:, None] == m - 1 + self.latest
        rows, full = jnp.where(place, v.ravel()[None], self.rows), self.latest == m
        shrunk = jnp.concatenate([_shrunk(rows), jnp.zeros_like(rows[m - 1 :])])
        return Sketch(jnp.where(full, shrunk, rows), jnp.where(full, 0, self.latest + 1))

    def metric(self) -> Metric:
        metric = LowRank(jnp.ones_like(self.rows[0]), self.rows)
        return metric if len(self.rows) < self.rows.shape[1] else Dense(metric.dense())


def _lowered(m: int, _: Any, sizes: Array) -> Array:
    """`sqrt(s^2 - s_m^2)` for the singular values above the `m`-th, and 0 for the others."""
    cut = jnp.sort(sizes)[-m]
    square = (sizes - cut) * (sizes + cut)
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)


def _leading(rows: Array) -> tuple[Array, Array]:
    """The first `m - 1` left singular vectors, as rows, and the share of each that is kept."""
    m, wide = len(rows) // 2, len(rows) < rows.shape[1]
    left, sizes, right = decompose(matvec(rows, rows.T) if wide else rows)
    sizes = jnp.sqrt(sizes) if wide else sizes
    shares = _lowered(m, None, sizes) / jnp.where(sizes > 0, sizes, 1)
    places = np.arange(len(sizes))
    ahead = (sizes[None] > sizes[:, None]) | (
        (sizes[None] == sizes[:, None]) & (places[None] < places[:, None])
    )
    chosen = (jnp.sum(ahead, axis=1)[None] == places[: m - 1, None]).astype(rows.dtype)
    return matvec(chosen, right if wide else left.T), matvec(chosen, shares)


@jax.custom_jvp
def _shrunk(rows: Array) -> Array:
    vectors, shares = _leading(rows)
    return matvec(vectors * shares[:, None], rows)


@_shrunk.defjvp
def _shrunk_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Only `rows' rows` matters, so the vectors, which have no derivative at ties, may stay."""
    lowering = functools.partial(_lowered, len(primals[0]) // 2)
    _, change = jax.jvp(functools.partial(on_singular_values, lowering, ()), primals, tangents)
    rows = lax.stop_gradient(primals[0])
    return _shrunk(rows), matvec(_leading(rows)[0], change)
