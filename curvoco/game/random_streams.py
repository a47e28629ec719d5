"""Make `jax.random` draw the same numbers in 64-bit mode as in 32-bit mode, up to rounding.

JAX derives unrelated bits from one key for each width. Here the leading 32 bits of a 64-bit word
are the 32-bit word, so a float64 draw is the float32 draw with more digits.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import jaxprs

_INT32 = np.iinfo(np.int32)


def align_draws[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that returns arrays, so that its draws do not depend on 64-bit mode."""

    @functools.wraps(function)
    def aligned(*args: P.args, **kwargs: P.kwargs) -> T:
        if not jax.enable_x64.value:
            return function(*args, **kwargs)
        return jaxprs.call_rewritten(lambda: function(*args, **kwargs), _find_replacement)

    return aligned


def _find_replacement(equation: Any) -> Callable[..., Any] | None:
    name, dtypes = equation.primitive.name, [str(v.aval.dtype) for v in equation.outvars[:1]]
    if name == "random_bits" and dtypes == ["uint64"]:
        return functools.partial(_draw_bits, equation)
    if name == "random_gamma" and dtypes == ["float64"]:
        return functools.partial(_draw_gamma, equation.params["log_space"])
    if name == "jit" and equation.params["name"] == "_randint" and dtypes == ["int64"]:
        return _replace_randint(equation)
    return None


def _draw_bits(equation: Any, key: Array) -> Any:
    leading, trailing = (
        equation.primitive.bind(key, **equation.params | {"bit_width": width}) for width in (32, 64)
    )
    return jax.tree.map(
        lambda high, low: high.astype(np.uint64) << 32 | low & 0xFFFFFFFF, leading, trailing
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _draw_gamma(log_space: bool, key: Array, alpha: Array) -> Array:
    """The primitive hides its draws until it is lowered, so its implementation is traced."""
    sample = align_draws(jaxprs.random_sampler("gamma"))
    return sample(key, alpha, log_space=log_space, use_vmap=True)


@_draw_gamma.defjvp
def _differentiate_gamma(log_space: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    drawn, alpha = _draw_gamma(log_space, *primals), primals[1]
    sample = jnp.maximum(jnp.exp(drawn), np.finfo(float).tiny) if log_space else drawn
    return drawn, tangents[1] * lax.random_gamma_grad(alpha, sample) / (sample if log_space else 1)


def _replace_randint(equation: Any) -> Callable[..., Array] | None:
    """`randint` takes a remainder, which depends on the trailing bits, so it is drawn as int32."""
    wide = equation.params["jaxpr"]
    bits = next(e for e in jaxprs.plain_equations(wide) if e.primitive.name == "random_bits")
    shape, output = bits.params["shape"], equation.outvars[0].aval
    key, *bounds = (variable.aval for variable in equation.invars)
    # Under a user's `vmap` the operands have batch axes, at unknown positions.
    if output.shape != key.shape + shape or any(
        key.ndim and bound.ndim and bound.shape != output.shape for bound in bounds
    ):
        return None

    def draw_int32(key: Array, low: Array, high: Array) -> Array:
        if key.ndim:
            return jax.vmap(draw_int32)(key, low, high)
        return jax.random.randint(key, shape, low, high, np.int32)

    def draw_integers(key: Array, *bounds: Array) -> Array:
        low, high = (jnp.broadcast_to(bound, output.shape) for bound in bounds)
        fits = (low >= _INT32.min) & (high <= _INT32.max)
        return jnp.where(fits, draw_int32(key, low, high), *jaxprs.as_function(wide)(key, *bounds))

    return draw_integers
