"""Keep a batch of factorisations on the core that asked for it.

On a CPU, jaxlib deals a large batch out to XLA's threads, and blocks one of them until it is done.
With a block of seeds on every core, all those threads can end up waiting for each other for ever.
So such a batch becomes a loop over parts that are too small to be dealt out.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from curvoco.base import jaxprs
from curvoco.base.batches import map_parts
from curvoco.base.jax_config import get_platform

_SHARED_FROM = 200_000  # operations: `kMinWorkPerTask` in jaxlib's lapack_kernels.cc

# At least what jaxlib reckons for a matrix, in units of rows times columns times the longer side.
_COSTLY = "eig eigh geqp3 geqrf hessenberg householder_product ormqr qr schur svd tridiagonal"
_COSTS = {"cholesky": 1, "lu": 1, "triangular_solve": 1} | dict.fromkeys(_COSTLY.split(), 32)


def on_one_core(function: Callable[..., Any], source: Any) -> Callable[..., Any]:
    """The function, which is the jaxpr `source` over a batch, without such waiting."""
    if get_platform() != "cpu" or not jaxprs.uses(source, _COSTS):
        return function

    def run(*args: Any) -> Any:
        closed, types = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = jaxprs.as_function(jaxprs.rewritten(closed, _in_parts))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(types), outputs)

    return run


def _in_parts(equation: Any) -> Callable[..., list[Array]] | None:
    if equation.primitive.name not in _COSTS:
        return None
    avals = [variable.aval for variable in equation.invars]
    batch, sides = avals[0].shape[:-2], avals[0].shape[-2:]
    cost = math.prod(sides) * max(sides) * _COSTS[equation.primitive.name]
    if equation.primitive.name == "triangular_solve":
        cost = math.prod(avals[1].shape[-2:]) * sides[0]
    cost *= 3 if avals[0].dtype.kind == "c" else 1
    count, fitting = math.prod(batch), max(1, (_SHARED_FROM - 1) // max(cost, 1))
    if count <= fitting:
        return None
    parts = -(-count // fitting)
    size = -(-count // parts)

    def on_part(part: list[Array]) -> Any:
        return equation.primitive.bind(*part, **equation.params)

    def looped(*operands: Array) -> list[Array]:
        flat = [lax.collapse(operand, 0, len(batch)) for operand in operands]
        found = map_parts(on_part, flat, size)
        return [answer.reshape(*batch, *answer.shape[1:]) for answer in jax.tree.leaves(found)]

    return looped
