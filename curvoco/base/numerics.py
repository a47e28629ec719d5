"""Arithmetic that stays accurate over long horizons and extreme scales."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base.batches import SHORT
from curvoco.base.jax_config import get_platform


class Sum(NamedTuple):
    """Kahan's compensated sum: its error does not grow with the number of terms."""

    total: Array
    excess: Array  # what rounding has added to `total`, taken back from the next term

    @classmethod
    def zeros_like(cls, term: Array) -> "Sum":
        return cls(jnp.zeros_like(term), jnp.zeros_like(term))

    def add(self, term: Array) -> "Sum":
        term = term - self.excess
        total = self.total + term
        return Sum(total, (total - self.total) - term)


def unit_scale(*arrays: Array) -> Array:
    """A power of two that brings the largest entry near 1, so that scaling by it is exact.

    It is read off the exponent bits, which is far cheaper than a division, and is finite and
    nonzero for every input, including 0 and the largest float. Its derivative is zero.
    """
    info = np.finfo(arrays[0].dtype)
    integer = np.dtype(f"int{info.bits}").type
    last_bit = integer(1 << info.nmant)
    largest = integer(2 * info.maxexp - 2) * last_bit  # the exponent bits of the largest float
    bits = [lax.bitcast_convert_type(lax.stop_gradient(array), integer) for array in arrays]
    exponent = functools.reduce(jnp.maximum, [jnp.max(b & (largest + last_bit)) for b in bits])
    return lax.bitcast_convert_type(jnp.maximum(largest - exponent, last_bit), info.dtype)


def exponent_of(x: Array) -> Array:
    """The integer `floor(log2(x))`, read off the bits of a positive number, so exact."""
    info = np.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), np.dtype(f"int{info.bits}"))
    return (bits >> info.nmant).astype(np.int32) - np.int32(info.maxexp - 1)


def power_of_two(exponent: Array, dtype: Any) -> Array:
    """Exactly `2^exponent`, kept within the normal numbers."""
    info = np.finfo(dtype)
    biased = jnp.clip(exponent + np.int32(info.maxexp - 1), 1, 2 * info.maxexp - 2)
    return lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, info.dtype)


def middle_scale(*arrays: Array) -> Array:
    """A power of two near the root of `unit_scale`, which leaves room both above and below."""
    return unit_scale(*(jnp.sqrt(jnp.max(jnp.abs(lax.stop_gradient(array)))) for array in arrays))


def first_largest(values: Array) -> tuple[Array, Array]:
    """The largest entry of a vector and its first place. On a CPU, `argmax` is far slower."""
    largest, places = jnp.max(values), np.arange(len(values), dtype=np.int32)
    return largest, jnp.min(jnp.where(values == largest, places, places[-1]))


def dot(a: Array, b: Array) -> Array:
    """The inner product of two arrays of one shape, in full precision on every device."""
    return jnp.sum(a * b)


def matvec(matrix: Array, vector: Array) -> Array:
    """A matrix times a vector in full precision, which is not the default on a GPU."""
    # A CPU always gives full precision, but asking for it there turns off XLA's fast routine.
    on_cpu = get_platform() == "cpu"
    return jnp.matmul(matrix, vector, precision="default" if on_cpu else "highest")


@jax.custom_jvp
def scaled_square(x: Array, floor: Array) -> tuple[Array, Array]:
    """A power of two, and the squared norm of `x` times it: in range, or else far below `floor`."""

    def scaled(largest: Array) -> tuple[Array, Array]:
        scale = unit_scale(largest, floor)
        return scale, dot(x * scale, x * scale)

    if x.size <= SHORT or get_platform() != "cpu":
        return scaled(x)

    def again(search: Any) -> Any:
        return *scaled(jnp.max(jnp.abs(x * search[0]))), False  # the factor 1 keeps it in the loop

    # Finding the scale doubles the cost. Unlike a branch, a loop skips it under `vmap` too.
    square, limit = dot(x, x), 2.0 ** (np.finfo(x.dtype).maxexp // 3)
    extreme = (square > limit) | (floor * floor < 1 / limit)
    start: Any = jnp.ones_like(square), square, extreme
    return lax.while_loop(lambda search: search[2], again, start)[:2]


@scaled_square.defjvp
def _scaled_square_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    scale, square = scaled_square(*primals)
    change = 2 * dot(primals[0] * scale, tangents[0] * scale)
    return (scale, square), (jnp.zeros_like(scale), change)


@jax.custom_jvp
def norm(x: Array) -> Array:
    """The Euclidean norm, without overflow or underflow, and with derivative 0 at 0."""
    scale = unit_scale(x)
    scaled = jnp.clip(x * scale, -8, 8)  # changes nothing, but keeps XLA from squaring the scale
    return jnp.sqrt(dot(scaled, scaled)) / scale


@norm.defjvp
def _norm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), length = primals, norm(*primals)
    # XLA may round two copies of `x` differently, which matters where it is nothing but rounding.
    direction = jnp.clip(x / jnp.where(length == 0, 1, length), -2, 2)
    return length, dot(direction, tangents[0])
