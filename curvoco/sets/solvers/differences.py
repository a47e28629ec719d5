"""Derivatives by central differences, for a user's projection whose own are wrong.

JAX differentiates the steps of a bisection, which is not the derivative of its answer.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from curvoco.base.numerics import matvec, norm

_PROBES = 16


def _step(point: Array, size: Array) -> Array:
    """It balances the rounding at `point` against bends that are about `size` apart."""
    return size * jnp.cbrt(jnp.finfo(point.dtype).eps * (1 + jnp.max(jnp.abs(point)) / size))


def _difference(function: Callable[[Array], Array], at: Array, size: Array, way: Array) -> Array:
    step = _step(at, size)
    return (function(at + step * way) - function(at - step * way)) / (2 * step)


def disagree(project: Callable[[Array], Array], center: Array, diameter: Array) -> Array:
    """Whether JAX's derivative is off at two or more points around the set. One may be a kink."""
    drawn = np.random.default_rng(0).normal(size=(2, _PROBES, *center.shape)) / center.size**0.5
    offsets, ways = jnp.asarray(drawn, center.dtype)

    def agree(offset: Array, way: Array) -> Array:
        y = center + diameter * offset
        error = jax.jvp(project, (y,), (way,))[1] - _difference(project, y, diameter, way)
        return norm(error) <= 10 * jnp.finfo(y.dtype).eps ** (1 / 3)

    return jnp.sum(~jax.vmap(agree)(offsets, ways)) >= 2


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differenced(function: Callable[..., Array], size: Array, *arrays: Array) -> Array:
    """`function(*arrays)`, whose last argument is a point of a set of that size."""
    return function(*arrays)


def _differenced_jvp(function: Callable[..., Array], primals: Any, tangents: Any) -> Any:
    size, *arrays = primals
    x = differenced(function, *primals)
    change = jnp.zeros_like(x)
    for i, (array, tangent) in enumerate(zip(arrays, tangents[1:], strict=True)):
        if isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0:
            continue

        def varied(value: Array, i: int = i) -> Array:
            return function(*arrays[:i], value, *arrays[i + 1 :]).ravel()

        own = size if i == len(arrays) - 1 else jnp.where(array.any(), norm(array), 1)
        ways = jnp.eye(array.size, dtype=array.dtype).reshape(-1, *array.shape)
        columns = jax.vmap(functools.partial(_difference, varied, array, own))(ways)
        change += matvec(tangent.ravel(), columns).reshape(x.shape).astype(x.dtype)
    return x, change


differenced.defjvp(_differenced_jvp, symbolic_zeros=True)
