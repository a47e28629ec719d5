"""Positive definite systems. Small ones are written out, since LAPACK's call costs more."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

from curvoco.base.numerics import matvec

WRITTEN_OUT_UP_TO = 8

type Entries = dict[tuple[int, int], Array]


def ldl(matrix: Array) -> tuple[Entries, list[Array]]:
    """The entries below the diagonal of L, and the pivots D, with `matrix = L D L'`."""
    size = len(matrix)
    rest = {(i, j): matrix[i, j] for i in range(size) for j in range(i + 1)}
    lower = {}
    for k in range(size):
        for i in range(k + 1, size):
            lower[i, k] = rest[i, k] * (1 / rest[k, k])
            for j in range(k + 1, i + 1):
                rest[i, j] = rest[i, j] - lower[i, k] * rest[j, k]
    return lower, [rest[k, k] for k in range(size)]


def substitute(entries: Any, rows: list[Array], order: Iterable[int]) -> list[Array]:
    """Solve a triangular system with a unit diagonal, taking the unknowns in `order`."""
    known: dict[int, Array] = {}
    for i in order:
        value = rows[i]
        for j, unknown in known.items():
            value = value - entries[i, j] * unknown
        known[i] = value
    return [known[i] for i in range(len(rows))]


def solver(matrix: Array) -> Callable[[Array], Array]:
    """Factor a positive definite matrix once, and return `b -> matrix^-1 b`.

    Any other matrix gives NaN.
    """
    size = len(matrix)
    if size > WRITTEN_OUT_UP_TO:
        factor = cho_factor(matrix, lower=True)
        return lambda b: cho_solve(factor, b)
    lower, pivots = ldl(matrix)
    inverses = [jnp.where(pivot > 0, 1 / pivot, jnp.nan) for pivot in pivots]
    upper = {(j, i): entry for (i, j), entry in lower.items()}

    def solve(b: Array) -> Array:
        rows = substitute(lower, list(b), range(size))
        rows = [row * inverse for row, inverse in zip(rows, inverses, strict=True)]
        return jnp.stack(substitute(upper, rows, reversed(range(size))))

    return solve


def inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix, exactly symmetric."""
    root = inverse_root(matrix)
    return matvec(root.T, root)


def inverse_root(matrix: Array) -> Array:
    """A lower triangular `R` with `R matrix R' = I`, or NaN if the matrix is not definite."""
    size = len(matrix)
    eye = jnp.eye(size, dtype=matrix.dtype)
    if size > WRITTEN_OUT_UP_TO:
        return solve_triangular(jnp.linalg.cholesky(matrix), eye, lower=True)
    lower, pivots = ldl(matrix)
    scales = jnp.stack(pivots)
    scales = jnp.where(scales > 0, lax.rsqrt(scales), jnp.nan)
    return jnp.stack(substitute(lower, list(eye), range(size))) * scales[:, None]


def is_definite(matrix: Array) -> Array:
    """Whether a symmetric matrix with entries of about 1 is positive definite, up to rounding."""
    size = len(matrix)
    padded = matrix + 16 * size * jnp.finfo(matrix.dtype).eps * jnp.eye(size, dtype=matrix.dtype)
    if size > WRITTEN_OUT_UP_TO:
        return jnp.linalg.cholesky(padded)[0, 0] > 0
    return jnp.all(jnp.stack(ldl(padded)[1]) > 0)
