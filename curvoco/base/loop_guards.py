"""Make a jaxpr terminate under `jax.vmap` whenever it terminates for each seed alone.

`vmap` evaluates every branch of a `cond` in every lane, and the body of a `while` in lanes that
have finished. A loop in such code may never end on the operands of an inactive lane. So inactive
lanes compute on the operands of an active lane, and a branch without an active lane is skipped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import jaxprs

_UNBOUNDED_LOOPS = frozenset(["random_gamma", "random_poisson", "while"])


def guard_loops(jaxpr: Any) -> Any:
    """An equivalent jaxpr for `jax.vmap`. It is `jaxpr` itself if no equation needs a change."""
    return jaxprs.rewritten(jaxpr, _find_replacement)


def guard_function[T](function: Callable[..., T]) -> Callable[..., T]:
    """`guard_loops` for a function that returns arrays. A guard has no reverse-mode derivative."""
    return lambda *args: jaxprs.call_rewritten(lambda: function(*args), _find_replacement)


def _find_replacement(equation: Any) -> Callable[..., list[Array]] | None:
    name, params = equation.primitive.name, equation.params
    if not all(isinstance(operand.aval, jax.core.ShapedArray) for operand in equation.invars):
        return None  # a mutable reference cannot be copied between lanes
    if name == "while" and _contains_loop(params["body_jaxpr"]):
        return functools.partial(_run_while, **params)
    if name == "clamp" and not equation.outvars[0].aval.ndim:
        # JAX's batching rule fails if only the upper bound of a scalar differs between lanes.
        is_literal = jaxprs.constant_of(equation.invars[2]) is not None
        return None if is_literal else lambda low, x, high: [lax.min(lax.max(x, low), high)]
    is_dynamic_cond = name == "cond" and "branches_platforms" not in params
    if is_dynamic_cond and any(map(_contains_loop, params["branches"])):
        return functools.partial(_run_cond, **params)
    return None


def _contains_loop(jaxpr: Any) -> bool:
    return jaxprs.uses(jaxpr, _UNBOUNDED_LOOPS)


def _run_cond(index: Array, *operands: Array, branches: Sequence[Any]) -> list[Array]:
    def run_branch(number: int, branch: Any) -> list[Array]:
        function = jaxprs.as_function(guard_loops(branch))
        if not _contains_loop(branch):
            return function(*operands)
        any_active, active_operands = _fill_inactive_lanes(index == number, list(operands))
        return lax.cond(
            any_active,
            lambda: function(*active_operands),
            lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in branch.out_avals],
        )

    return lax.switch(index, [functools.partial(run_branch, *pair) for pair in enumerate(branches)])


def _run_while(
    *operands: Array, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> list[Array]:
    test, body = (jaxprs.as_function(guard_loops(jaxpr)) for jaxpr in (cond_jaxpr, body_jaxpr))
    carry_start = cond_nconsts + body_nconsts

    def evaluate_test(carry: list[Array]) -> Array:
        return test(*operands[:cond_nconsts], *carry)[0]

    def evaluate_body(carry: list[Array]) -> list[Array]:
        active = evaluate_test(carry)
        body_operands = [*operands[cond_nconsts:carry_start], *carry]
        updates = body(*_fill_inactive_lanes(jnp.any(active), body_operands)[1])
        if not active.ndim:
            return updates
        # The program's own vmap made this predicate: each element of it stops separately.
        return [
            lax.select(lax.broadcast_in_dim(active, old.shape, range(active.ndim)), new, old)
            for new, old in zip(updates, carry, strict=True)
        ]

    initial = list(operands[carry_start:])
    return lax.while_loop(lambda carry: jnp.any(evaluate_test(carry)), evaluate_body, initial)


@jax.custom_batching.custom_vmap
def _fill_inactive_lanes(active: Array, operands: list[Array]) -> tuple[Any, list[Array]]:
    """Whether any lane is active, and the operands, copied from the first such lane to the rest.

    If `active` is not batched, control flow is real, and reaches this call only where it is true.
    """
    return np.True_, operands


@_fill_inactive_lanes.def_vmap
def _fill_batch(lane_count: int, batched: Any, active: Array, operands: list[Array]) -> Any:
    active_is_batched, operands_are_batched = batched
    if not active_is_batched:
        return (jnp.asarray(True), operands), (False, operands_are_batched)
    source = jnp.argmax(active)

    def fill_operand(operand: Array) -> Array:
        mask = lax.broadcast_in_dim(active, operand.shape, [0])
        replacement = lax.dynamic_index_in_dim(operand, source, allow_negative_indices=False)
        return lax.select(mask, operand, jnp.broadcast_to(replacement, operand.shape))

    pairs = zip(operands, operands_are_batched, strict=True)
    filled = [fill_operand(operand) if is_batched else operand for operand, is_batched in pairs]
    return (jnp.any(active), filled), (False, operands_are_batched)
