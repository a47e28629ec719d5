"""Expansions of matrix products, factorisations and solves, with the results of XLA and LAPACK."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base.linalg import ldl
from curvoco.engine.scalar.cells import PACK_FROM, check_limit
from curvoco.engine.scalar.graph import Unsupported

# Past these sizes XLA's own routines win, and the written-out code takes long to compile.
_MAX_MULTIPLIED = 24
_MAX_FACTORED = 8


def map_leading_axes(core_ndim: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Lift a rule for one matrix, key or number to a batch of them."""

    def lift(rule: Callable[..., Any]) -> Callable[..., Any]:
        def batched(*operands: Array, **params: Any) -> Any:
            function: Callable[..., Any] = functools.partial(rule, **params)
            for _ in range(operands[0].ndim - core_ndim):
                function = jax.vmap(function)
            return function(*operands)

        return batched

    return lift


def expand_dot_general(
    a: Array, b: Array, *, dimension_numbers: Any, precision: Any, **params: Any
) -> Array:
    dtype = params["preferred_element_type"]
    if dtype is None:
        product = functools.partial(lax.dot_general, dimension_numbers=dimension_numbers)
        dtype = jax.eval_shape(product, a, b).dtype
    a, b = _convert_factors(a, b, np.dtype(dtype), precision)
    return _contract(a, b, dimension_numbers).astype(dtype)


def _convert_factors(a: Array, b: Array, dtype: np.dtype, precision: Any) -> list[Array]:
    """The operands of a product whose result has `dtype`, in the dtype that accumulates it."""
    presets = lax.DotAlgorithmPreset
    if precision == presets.BF16_BF16_F32:  # the graph has no bfloat16, so round in float32
        return [lax.reduce_precision(x, 8, 7).astype(np.float32) for x in (a, b)]
    if precision in (presets.F16_F16_F32, presets.F32_F32_F32, presets.F64_F64_F64):
        stored, accumulated = precision.supported_lhs_types[0], precision.accumulation_type
        return [x.astype(stored).astype(accumulated) for x in (a, b)]
    if isinstance(precision, presets | lax.DotAlgorithm) and precision != presets.DEFAULT:
        raise Unsupported(f"it has no rule for dot_general with precision={precision}")
    # Every `lax.Precision` permits the full precision of the dtype, which is what a CPU uses.
    if a.dtype != b.dtype or a.dtype.kind != "f":
        a, b = a.astype(dtype), b.astype(dtype)
    if dtype.kind == "f":
        dtype = np.result_type(a.dtype, dtype, np.float32)
    return [a.astype(dtype), b.astype(dtype)]


def _contract(a: Array, b: Array, dimension_numbers: Any) -> Array:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    a = a.transpose(*a_batch, *a_free, *a_summed)
    b = b.transpose(*b_batch, *b_free, *b_summed)
    terms = math.prod(a.shape[a.ndim - len(a_summed) :])
    a_end = len(a_batch) + len(a_free)
    a = jnp.expand_dims(a, range(a_end, a_end + len(b_free)))
    b = jnp.expand_dims(b, range(len(a_batch), a_end))
    a, b = (x.reshape(*x.shape[: a_end + len(b_free)], terms) for x in (a, b))
    result = np.broadcast_shapes(a.shape, b.shape)[:-1]
    if max(result, default=0) < PACK_FROM or not terms:
        return jnp.sum(a * b, axis=-1, dtype=a.dtype)
    # Term by term, so that the result's long axis stays whole.
    check_limit(terms, _MAX_MULTIPLIED, "a matrix product")
    return functools.reduce(jnp.add, (a[..., k] * b[..., k] for k in range(terms)))


@map_leading_axes(2)
def expand_cholesky(a: Array, **_: Any) -> Array:
    size = len(a)
    check_limit(size, _MAX_FACTORED, "a Cholesky factorisation")
    lower, pivots = ldl(a)
    roots = [jnp.sqrt(pivot) for pivot in pivots]
    entries = {(i, j): entry * roots[j] for (i, j), entry in lower.items()}
    entries |= {(i, i): root for i, root in enumerate(roots)}
    # Like LAPACK, it leaves the upper triangle as it was.
    factor = [[entries.get((i, j), a[i, j]) for j in range(size)] for i in range(size)]
    return jnp.where(jnp.all(jnp.stack(pivots) > 0), jnp.array(factor), jnp.nan)


@map_leading_axes(2)
def expand_lu(a: Array, **_: Any) -> list[Array]:
    """Gaussian elimination with LAPACK's choice of pivots."""
    check_limit(max(a.shape), _MAX_FACTORED, "an LU factorisation")
    rows, columns = np.arange(a.shape[0])[:, None], np.arange(a.shape[1])[None]
    permutation, pivots = jnp.arange(len(a), dtype=np.int32), []
    for k in range(min(a.shape)):
        pivots.append(k + _find_pivot(a[k:, k]))
        a, permutation = (_swap_down(x, k, pivots[k]) for x in (a, permutation))
        factors = a[:, k, None] / jnp.where(a[k, k] == 0, 1, a[k, k])
        eliminated = jnp.where(columns == k, factors, a - factors * a[None, k])
        a = jnp.where((rows > k) & (columns >= k), eliminated, a)
    return [a, jnp.array(pivots, np.int32), permutation]


def _find_pivot(column: Array) -> Array:
    """The index of the first largest magnitude. Unlike in `argmax`, a NaN wins only at index 0."""
    largest, *rest = jnp.abs(column)
    index = jnp.int32(0)
    for i, magnitude in enumerate(rest, 1):
        is_larger = magnitude > largest
        largest, index = jnp.where(is_larger, magnitude, largest), jnp.where(is_larger, i, index)
    return index


def _swap_down(x: Array, k: int, other: Array) -> Array:
    rows = list(x)
    for i in range(k + 1, len(rows)):
        rows[k], rows[i] = (
            jnp.where(other == i, rows[i], rows[k]),
            jnp.where(other == i, rows[k], rows[i]),
        )
    return jnp.stack(rows)


@map_leading_axes(1)
def expand_lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    permutation = jnp.arange(permutation_size, dtype=np.int32)
    for k, pivot in enumerate(pivots):
        permutation = permutation.at[k].set(permutation[pivot]).at[pivot].set(permutation[k])
    return permutation


@map_leading_axes(2)
def expand_triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Array:
    size = len(a)
    check_limit(size, _MAX_FACTORED, "a triangular solve")
    if transpose_a == left_side:  # x a = b is a' x' = b'
        a, lower = a.T, not lower
    rows = list(b if left_side else b.T)
    order = range(size) if lower else range(size)[::-1]
    for solved_count, i in enumerate(order):
        for j in order[:solved_count]:
            rows[i] = rows[i] - a[i, j] * rows[j]
        if not unit_diagonal:
            rows[i] = rows[i] * (1 / a[i, i])
    return jnp.stack(rows, 0 if left_side else 1)
