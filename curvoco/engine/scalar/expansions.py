"""Composite primitives, rewritten in `jax.numpy` with nothing but elementwise steps and slices.

Each function takes the primitive's operands and parameters. It may return a key as its words.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.random import key_data

from curvoco.base import jaxprs
from curvoco.engine.scalar import linalg
from curvoco.engine.scalar.cells import check_limit
from curvoco.engine.scalar.graph import Unsupported
from curvoco.engine.scalar.linalg import map_leading_axes

# Past these sizes XLA's own routines win, and the written-out code takes long to compile.
_MAX_SORTED = 32
_MAX_UNROLLED_SCAN = 16
_REDUCTIONS: dict[str, Any] = {"add": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}


def _running(combine: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def accumulate(x: Array, *, axis: int, reverse: bool, **_: Any) -> Array:
        direction = -1 if reverse else 1
        totals = list(itertools.accumulate(jnp.unstack(x, axis=axis)[::direction], combine))
        return jnp.stack(totals[::direction], axis)

    return accumulate


def _reduce(*operands: Array, jaxpr: Any, dimensions: Sequence[int], **hints: Any) -> list[Array]:
    """Several arrays reduced at once, each by an operation of its own."""
    count, (body, _) = len(operands) // 2, jaxprs.opened(jaxpr)
    equations = {equation.outvars[0]: equation for equation in body.eqns}
    reduced = []
    for i, (array, start) in enumerate(zip(operands[:count], operands[count:], strict=True)):
        is_literal = jaxprs.constant_of(body.outvars[i]) is not None
        equation: Any = None if is_literal else equations.get(body.outvars[i])
        name = equation.primitive.name if equation else ""
        if name not in _REDUCTIONS or list(equation.invars) != list(body.invars[i::count]):
            raise Unsupported("it reduces several arrays only by their own sums or extremes")
        reduced.append(getattr(lax, name)(start, _REDUCTIONS[name](array, dimensions)))
    return reduced


def _first_extreme(beats: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def position(x: Array, *, axes: Sequence[int], index_dtype: Any, **_: Any) -> Array:
        best, *rest = jnp.unstack(x, axis=axes[0])
        check_limit(len(rest), np.iinfo(index_dtype).max, f"an index of dtype {index_dtype}")
        index = jnp.zeros(best.shape, index_dtype)
        for i, entry in enumerate(rest, 1):
            better = beats(entry, best) | ((entry != entry) & (best == best))  # a NaN wins
            best, index = jnp.where(better, entry, best), jnp.where(better, i, index)
        return index

    return position


@functools.partial(jax.jit, static_argnums=2)
def _ordered(left: Sequence[Array], right: Sequence[Array], num_keys: int) -> tuple[Any, Any]:
    """Two records, swapped if the right one sorts strictly first. NaN sorts last."""

    def before(a: Array, b: Array) -> Array:
        return (a < b) | ((b != b) & (a == a))

    swap = before(right[num_keys - 1], left[num_keys - 1])
    for key in reversed(range(num_keys - 1)):
        swap = before(right[key], left[key]) | (swap & ~before(left[key], right[key]))
    pairs = list(zip(left, right, strict=True))
    return [jnp.where(swap, b, a) for a, b in pairs], [jnp.where(swap, a, b) for a, b in pairs]


def _sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """Odd-even transposition sort: stable, since it swaps only neighbours."""
    size = operands[0].shape[dimension]
    check_limit(size, _MAX_SORTED, "a sort")
    records = [
        list(r) for r in zip(*(jnp.unstack(x, axis=dimension) for x in operands), strict=True)
    ]
    for sweep in range(size):
        for i in range(sweep % 2, size - 1, 2):
            records[i], records[i + 1] = _ordered(records[i], records[i + 1], num_keys)
    return [jnp.stack(column, dimension) for column in zip(*records, strict=True)]


def _top_k(x: Array, *, k: int, axis: int, **hints: Any) -> list[Array]:
    # Sorting the reversed array puts, once reversed again, the first of equal entries first.
    columns = (_rank_in_total_order(x), x, lax.broadcasted_iota(np.int32, x.shape, axis))
    _, *ranked = _sort(*(jnp.flip(a, axis) for a in columns), dimension=axis, num_keys=1)
    return [lax.slice_in_dim(jnp.flip(a, axis), 0, k, axis=axis) for a in ranked]


def _rank_in_total_order(x: Array) -> Array:
    """Integers in the order of `top_k`, which for floats is -NaN, -inf, -0.0, 0.0, inf, NaN."""
    if x.dtype.kind != "f":
        return x
    word = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(word < 0, word ^ np.iinfo(word.dtype).max, word)


def _expand_polynomial(x: Array, *coefficients: Array, **_: Any) -> Array:
    """Horner's rule. The coefficients start with the constant term."""
    x, *terms = jnp.broadcast_arrays(x, *coefficients)
    multiply_add = lax.fmuladd if x.dtype.kind == "f" else lambda a, b, c: a * b + c
    return functools.reduce(lambda total, term: multiply_add(total, x, term), reversed(terms))


def _scan(*operands: Array, jaxpr: Any, length: int, reverse: bool, **params: Any) -> list[Array]:
    constants, carried = jaxprs.scan_counts(params)
    fixed, carry = operands[:constants], list(operands[constants : constants + carried])
    if not length:
        return [*carry, *(jnp.zeros((0, *y.shape), y.dtype) for y in jaxpr.out_avals[carried:])]
    # The call keeps the step's own loops apart from the counted loop below, the only top-level one.
    step = jax.jit(jaxprs.as_function(jaxpr))

    def body(i: Any, carry: list[Array]) -> list[Array]:
        at = length - 1 - i if reverse else i
        return step(*fixed, *carry, *(xs[at] for xs in operands[constants + carried :]))

    if (
        len(jaxpr.out_avals) == carried
        and not 0 < length * len(jaxpr.eqns) <= _MAX_UNROLLED_SCAN**2
    ):
        counted = lax.while_loop(
            lambda loop: loop[0] < length,
            lambda loop: (loop[0] + 1, body(*loop)),
            (np.int32(0), carry),
        )
        return counted[1]
    check_limit(length, _MAX_UNROLLED_SCAN**2, "a scan that stacks its outputs")
    stacked: list[list[Array]] = []
    for i in range(length):
        outputs = body(i, carry)
        carry, stacked = outputs[:carried], [*stacked, outputs[carried:]]
    return [*carry, *map(jnp.stack, zip(*stacked[:: -1 if reverse else 1], strict=True))]


@jax.jit
def _threefry2x32(key0: Array, key1: Array, x0: Array, x1: Array) -> list[Array]:
    """The 20 rounds of Threefry (Salmon, Moraes, Dror and Shaw, 2011), as JAX keys it."""
    schedule = (key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA))
    rotations = np.array([13, 15, 26, 6, 17, 29, 16, 24], np.uint32)
    x0, x1 = x0 + key0, x1 + key1
    for turn in range(20):
        rotation = rotations[turn % 8]
        x0 = x0 + x1
        x1 = ((x1 << rotation) | (x1 >> (32 - rotation))) ^ x0
        if turn % 4 == 3:
            injection = turn // 4 + 1
            x0 = x0 + schedule[injection % 3]
            x1 = x1 + (schedule[(injection + 1) % 3] + np.uint32(injection))
    return [x0, x1]


def _fold_in(key: Array, data: Array, **_: Any) -> Array:
    # JAX's own rule shifts a 32-bit word by 32, which is undefined outside XLA.
    shape = jnp.broadcast_shapes(key.shape, data.shape)
    words: Any = (*jnp.unstack(key_data(key), axis=-1), np.uint32(0), data.astype(np.uint32))
    return jnp.stack(_threefry2x32(*(jnp.broadcast_to(word, shape) for word in words)), axis=-1)


@map_leading_axes(0)
def _random_bits(key: Array, *, bit_width: int, shape: Any, num_streams: int = 1, **_: Any) -> Any:
    generator: Any = jaxprs.threefry_prng_impl
    if num_streams == 1:
        return generator.random_bits(key_data(key), bit_width, shape)
    if (num_streams, bit_width) != (2, 32):
        raise Unsupported(f"it does not draw {num_streams} streams of {bit_width} bits at once")
    return generator.raw_bits(key_data(key), shape)


@map_leading_axes(0)
def _random_split(key: Array, *, shape: Any, **_: Any) -> Array:
    return jaxprs.threefry_prng_impl.split(key_data(key), shape)


@map_leading_axes(0)
def _random_seed(seed: Array, **_: Any) -> Array:
    return jaxprs.threefry_prng_impl.seed(seed)


def _rejection_sampler(name: str, **fixed: Any) -> Callable[..., Array]:
    def sample(key: Array, parameter: Array, *, out_sharding: Any = None, **params: Any) -> Array:
        return jaxprs.random_sampler(name)(key, parameter, **params, **fixed)

    return sample


def _iota_2x32_shape(*, shape: Any, **_: Any) -> list[Any]:
    low = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return [jnp.zeros_like(low), low]


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "argmax": _first_extreme(jnp.greater),
    "argmin": _first_extreme(jnp.less),
    "cholesky": linalg.expand_cholesky,
    "cumlogsumexp": _running(jnp.logaddexp),
    "cummax": _running(jnp.maximum),
    "cummin": _running(jnp.minimum),
    "cumprod": _running(jnp.multiply),
    "cumsum": _running(jnp.add),
    "dot_general": linalg.expand_dot_general,
    "empty": lambda *, shape, dtype, **_: jnp.zeros(shape, dtype),
    "iota_2x32_shape": _iota_2x32_shape,
    "lu": linalg.expand_lu,
    "lu_pivots_to_permutation": linalg.expand_lu_pivots_to_permutation,
    "pmax": lambda *arrays, axes, **_: [jnp.max(array, axes) for array in arrays],
    "polynomial": _expand_polynomial,
    "random_bits": _random_bits,
    "random_fold_in": _fold_in,
    "random_gamma": _rejection_sampler("gamma", use_vmap=True),
    "random_poisson": _rejection_sampler("poisson"),
    "random_seed": _random_seed,
    "random_split": _random_split,
    "raw_bits": functools.partial(_random_bits, bit_width=32, num_streams=2),
    "reduce": _reduce,
    "scan": _scan,
    "sort": _sort,
    "threefry2x32": lambda *words: _threefry2x32(*jnp.broadcast_arrays(*words)),
    "top_k": _top_k,
    "triangular_solve": linalg.expand_triangular_solve,
}
