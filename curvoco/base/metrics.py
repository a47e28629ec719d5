"""Positive definite matrices with a structure that is cheaper than their entries."""

import abc
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from curvoco.base import linalg
from curvoco.base.numerics import matvec
from curvoco.base.pytrees import pytree


class Metric(abc.ABC):
    """Every set projects in one. Those that cannot use the structure ask for `dense`."""

    @abc.abstractmethod
    def dense(self) -> Array: ...

    @abc.abstractmethod
    def solver(self) -> Callable[[Array], Array]:
        """The function `b -> matrix^-1 b`."""


@pytree
class Dense(Metric):
    matrix: Array

    def dense(self) -> Array:
        return self.matrix

    def solver(self) -> Callable[[Array], Array]:
        return linalg.solver(self.matrix)

    def times(self, v: Array) -> Array:
        return matvec(self.matrix, v)

    def row_sums(self) -> Array:
        return jnp.sum(jnp.abs(self.matrix), axis=1)

    def shifted(self, mu: Array) -> "Dense":
        return Dense(_with_diagonal(self.matrix, self.matrix + mu))

    def stretched(self, factors: Array, scale: Array) -> "Dense":
        """`scale diag(factors) matrix diag(factors)`."""
        return Dense(self.matrix * jnp.outer(factors, factors) * scale)


@pytree
class LowRank(Metric):
    """`diag(diagonal) + rows' rows`, with the methods of `Dense`."""

    diagonal: Array
    rows: Array | None = None

    def dense(self) -> Array:
        own = jnp.diag(self.diagonal)
        return own if self.rows is None else own + padded(matvec(self.rows.T, self.rows), 0)

    def solver(self) -> Callable[[Array], Array]:
        inverse, rows = 1 / self.diagonal, self.rows
        if rows is None:
            return lambda b: b * inverse
        divided = rows * inverse[None]
        solve = linalg.solver(padded(matvec(divided, rows.T), 1))  # Woodbury's identity
        return lambda b: b * inverse - matvec(solve(matvec(divided, b)), divided)

    def times(self, v: Array) -> Array:
        own = self.diagonal * v
        return own if self.rows is None else own + matvec(matvec(self.rows, v), self.rows)

    def row_sums(self) -> Array:
        """Or more."""
        sizes = None if self.rows is None else jnp.abs(self.rows)
        return LowRank(self.diagonal, sizes).times(jnp.ones_like(self.diagonal))

    def shifted(self, mu: Array) -> "LowRank":
        return LowRank(self.diagonal + mu, self.rows)

    def stretched(self, factors: Array, scale: Array) -> "LowRank":
        rows = None if self.rows is None else self.rows * (factors * jnp.sqrt(scale))[None]
        return LowRank(self.diagonal * factors * factors * scale, rows)


@pytree
class Inverted(Metric):
    """`I + products`, whose inverse is known. Derivatives come from `products` alone."""

    products: Array
    inverse: Array

    def dense(self) -> Array:
        return padded(self.products, 1)

    def solver(self) -> Callable[[Array], Array]:
        inverse = lax.stop_gradient(self.inverse)
        return lambda b: lax.custom_linear_solve(
            lambda x: x + matvec(self.products, x),
            b,
            lambda _, residual: matvec(inverse, residual),
            symmetric=True,
        )


def padded(products: Array, identity: Array | float) -> Array:
    """`identity I + products` for a sum of outer products, which rounding may have left indefinite.

    The diagonal is raised by as much as that rounding, so that the sum can always be factored.
    """
    margin = 1 + 2 * len(products) * float(jnp.finfo(products.dtype).eps)
    return _with_diagonal(products, products * margin + identity)


def _with_diagonal(matrix: Array, other: Array) -> Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), other, matrix)
