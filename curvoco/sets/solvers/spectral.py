"""Functions of a matrix that act on its singular values."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvoco.base.batches import fold
from curvoco.base.numerics import matvec, unit_scale

# Up to these sides, rotations across a batch beat a call of LAPACK for each matrix.
_MAX_ROTATED = (4, 8)
_MAX_SWEEPS = 30


def decompose(matrix: Array) -> tuple[Array, Array, Array]:
    """`U`, `s` and `V'` of a tall matrix. Where an `s` is zero its column of `U` may be too."""
    if matrix.shape[1] > _MAX_ROTATED[0] or matrix.shape[0] > _MAX_ROTATED[1]:
        return _by_lapack(matrix)
    scale = unit_scale(matrix)
    left, sizes, right = _by_rotations(matrix * scale)
    return left, sizes / scale, right


def _by_lapack(matrix: Array) -> tuple[Array, Array, Array]:
    finite = jnp.isfinite(matrix)  # LAPACK may never return from anything else
    left, sizes, right = jnp.linalg.svd(jnp.where(finite, matrix, 0), full_matrices=False)
    return left, jnp.where(jnp.all(finite), sizes, jnp.nan), right


def _by_rotations(matrix: Array) -> tuple[Array, Array, Array]:
    """One-sided Jacobi (Hestenes, 1958): rotate pairs of columns until all are orthogonal."""
    height, width = matrix.shape
    eps = jnp.finfo(matrix.dtype).eps
    negligible = jnp.finfo(matrix.dtype).tiny / eps  # a column with this square counts as zero

    def sweep(search: Any) -> Any:
        columns, turns, _, count = search
        columns, turns, skew = list(columns), list(turns), jnp.asarray(False)
        for i, j in itertools.combinations(range(width), 2):
            a, b = columns[i], columns[j]
            aa, bb, ab = fold(*((lax.add, v) for v in (a * a, b * b, a * b)))
            # Sweeps converge quadratically, so one that starts this close to the end is the last.
            skew |= (jnp.abs(ab) > (eps**0.75) * jnp.sqrt(aa) * jnp.sqrt(bb)) & (
                jnp.minimum(aa, bb) > negligible
            )
            share = 1 / jnp.maximum(aa + bb, negligible)  # so that the squares below stay in range
            half, ab = (bb - aa) / 2 * share, ab * share
            span = jnp.abs(half) + jnp.sqrt(half * half + ab * ab)
            tangent = jnp.where(half < 0, -ab, ab) / jnp.maximum(span, eps * eps)
            cosine = lax.rsqrt(1 + tangent * tangent)
            sine = tangent * cosine
            for pair in columns, turns:
                a, b = pair[i], pair[j]
                pair[i], pair[j] = cosine * a - sine * b, sine * a + cosine * b
        return columns, turns, skew, count + 1

    start = list(matrix.T), list(jnp.eye(width, dtype=matrix.dtype)), True, jnp.int32(0)
    columns, turns, skew, _ = lax.while_loop(lambda s: s[2] & (s[3] < _MAX_SWEEPS), sweep, start)
    left = jnp.stack(columns, axis=1)
    squares = jnp.sum(left * left, axis=0)
    sizes = jnp.where(skew, jnp.nan, jnp.where(squares <= negligible, 0, jnp.sqrt(squares)))
    return left * (1 / jnp.where(sizes == 0, jnp.inf, sizes))[None], sizes, jnp.stack(turns)


def on_singular_values(function: Callable[..., Array], data: Any, matrix: Array) -> Array:
    """`U function(data, s) V'`, for a function that commutes with permutations and signs."""
    if matrix.shape[0] < matrix.shape[1]:
        return _spectral(function, data, matrix.T).T
    return _spectral(function, data, matrix)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _spectral(function: Callable[..., Array], data: Any, matrix: Array) -> Array:
    left, sizes, right = decompose(matrix)
    values = function(data, sizes)
    return jnp.where(jnp.all(values == sizes), matrix, matvec(left * values[None], right))


@_spectral.defjvp
def _spectral_jvp(function: Callable[..., Array], primals: Any, tangents: Any) -> Any:
    """Divided differences of the function, which have limits where singular values meet.

    The derivative of the decomposition itself has none there.
    """
    (data, matrix), (d_data, d_matrix) = primals, tangents
    left, sizes, right = _by_lapack(matrix)
    turned = matvec(d_matrix, right.T)
    core = matvec(left.T, turned)
    values, d_values = jax.jvp(function, (data, sizes), (d_data, jnp.diagonal(core)))
    slopes = jax.jacfwd(function, 1)(data, sizes)
    own, eps = jnp.diagonal(slopes), jnp.finfo(sizes.dtype).eps
    sums, noise = sizes[:, None] + sizes[None], 8 * eps * jnp.max(sizes)

    def quotient(rise: Array, run: Array, limit: Array, tolerance: Array) -> Array:
        met = jnp.abs(run) <= tolerance
        return jnp.where(met, limit, rise / jnp.where(met, 1, run))

    mean = (own[:, None] + own[None]) / 2
    tied = eps**0.5 * sums + noise
    even = quotient(
        values[:, None] - values[None], sizes[:, None] - sizes[None], mean - slopes, tied
    )
    odd = quotient(values[:, None] + values[None], sums, mean, 2 * noise)
    mixed = even * (core + core.T) / 2 + odd * (core - core.T) / 2
    change = matvec(left, jnp.where(jnp.eye(len(sizes), dtype=bool), d_values[None], mixed))
    if len(matrix) > len(sizes):
        change += (turned - matvec(left, core)) * jnp.diagonal(odd)[None]
    return _spectral(function, data, matrix), matvec(change, right)
