"""Derivatives: questions about them while tracing, and those of the solutions of equations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from curvoco.base import jaxprs

_FLAT = ("ceil", "floor", "rem", "round", "sign", "stop_gradient")
_UNNESTED_UP_TO, _LONGEST_LOOP = 128, 1024  # steps
_FREE_ENTRIES = 512  # so many can be added up in a fraction of a step's time

# A context manager. Within `PATHWISE(True)` no derivative is refused; `jit` caches depend on it.
PATHWISE = jax.make_user_context(default_value=False)
JUMP_SCOPE, FIRST_ROUND_JUMP_SCOPE = "curvoco_jump:", "curvoco_first_round_jump:"


class NoDerivative(TypeError):
    """A derivative that would be wrong, and so is refused."""


def describe_bias(cause: str) -> str:
    return (
        f"{cause}, so the derivative of a run is not the derivative of the expected regret. Take "
        "differences of simulate with one seed, or pass pathwise=True to rollout for the "
        "derivative of the single run"
    )


def declare_jump(description: str, *, first_round_only: bool = False) -> Any:
    """A context manager that marks operations as discontinuous in their inputs, at no cost.

    `rollout` reads the mark if it is differentiated. `description` must not contain a slash.
    """
    prefix = FIRST_ROUND_JUMP_SCOPE if first_round_only else JUMP_SCOPE
    return jax.named_scope(prefix + description)


def is_affine(function: Callable[..., Any], point: Any, *others: Any) -> bool:
    """Whether the derivative in the first argument is computed without looking at it."""
    return not (
        depends_on(jax.jacfwd(function), point, *others) or has_jumps(function, point, *others)
    )


def depends_on(function: Callable[..., Any], point: Any, *others: Any) -> bool:
    """Whether the function may look at its first argument."""
    batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((2, *leaf.shape), leaf.dtype), point)
    # `vmap` batches only what depends on the point. Its error for `out_axes=None` leaks the trace.
    observe, is_batched = jax.custom_batching.custom_vmap(lambda outputs: outputs), []

    @observe.def_vmap
    def record_batching(size: int, batched: Any, outputs: Any) -> Any:
        is_batched.extend(jax.tree.leaves(batched))
        return outputs, batched[0]

    def evaluate_batch(batch: Any, *others: Any) -> Any:
        return jax.vmap(lambda point: observe(function(point, *others)))(batch)

    jax.eval_shape(evaluate_batch, batch, *others)
    return any(is_batched)


def has_jumps(function: Callable[..., Any], point: Any, *others: Any) -> bool:
    """Whether the first argument may act in a way that its derivative does not show."""
    traced = jax.make_jaxpr(lambda point: function(point, *others))(point)
    return any(
        equation.primitive.name in _FLAT
        or not all(jnp.issubdtype(out.aval.dtype, jnp.inexact) for out in equation.outvars)
        for equation, _ in jaxprs.dependents(traced, [True] * len(traced.in_avals))
    )


def without_derivative(value: Any, name: str, jumping: str = "the draws") -> Any:
    """Pass a setting through, and refuse to differentiate with respect to it.

    It refuses whether or not what it returns is used.
    """
    if PATHWISE.value:
        return value

    @jax.custom_jvp
    def guarded(value: Any) -> Any:
        return value

    @guarded.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        cause = f"cannot differentiate with respect to {name}: {jumping} jump as it changes"
        raise NoDerivative(describe_bias(cause))

    return guarded(value)


def with_value(value: Array, differentiable: Array) -> Array:
    """The value of the first array, with the derivatives of the second."""
    return lax.stop_gradient(value) + (differentiable - lax.stop_gradient(differentiable))


def implicit(
    conditions: Callable[..., tuple[Array, Array]],
    answer: Array,
    unknown: Array,
    *data: Any,
    solve: Callable[..., Any] | None = None,
) -> Array:
    """An answer that a search has found, with the derivatives that its conditions imply.

    `conditions(unknown, *data)` gives a residual vector, which is zero, and the answer. It is
    called only to differentiate. If the residual's derivative in the vector `unknown` is symmetric
    and already factored, `solve(residual, *data)` may apply its inverse.
    """
    return _implicit(conditions, solve, *lax.stop_gradient((answer, unknown)), data)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _implicit(conditions: Any, solve: Any, answer: Array, unknown: Any, data: Any) -> Any:
    return answer, unknown


@_implicit.defjvp
def _implicit_jvp(conditions: Any, solve: Any, primals: Any, tangents: Any) -> Any:
    # Calling it again gives the unknown a derivative here too, so higher orders are right.
    (answer, unknown), data = _implicit(conditions, solve, *primals), primals[2]
    _, (push, direct) = jax.jvp(lambda data: conditions(unknown, *data), (data,), (tangents[2],))
    _, respond = jax.linearize(lambda unknown: conditions(unknown, *data), unknown)
    if solve is None:
        columns, _ = jax.vmap(respond, out_axes=-1)(jnp.eye(len(unknown), dtype=unknown.dtype))
        change = jnp.linalg.solve(columns, push)
    else:
        change = lax.custom_linear_solve(
            lambda change: respond(change)[0],
            push,
            lambda _, residual: solve(residual, *data),
            symmetric=True,
        )
    return (answer, unknown), (direct - respond(change)[1], -change)


def long_scan(step: Callable[[Any], tuple[Any, Any]], first: Any, length: int) -> tuple[Any, Any]:
    """`lax.scan` without inputs, whose reverse mode keeps few of the states and redoes the rest.

    The loops for that are made only when a derivative is taken, so the value costs no more.
    """
    # A derivative rule cannot reach the traced values that a closure holds, so they are passed in.
    traced, types = jax.make_jaxpr(lambda carry: step(carry), return_shape=True)(first)
    jaxpr, values = jaxprs.opened(traced)

    def body(values: list[Any], carry: Any, _: None) -> Any:
        leaves = jax.core.eval_jaxpr(jaxpr, values, *jax.tree.leaves(carry))
        return jax.tree.unflatten(jax.tree.structure(types), leaves)

    @jax.custom_jvp
    def scan(values: list[Any], first: Any) -> Any:
        return _batch_first(lax.scan(functools.partial(body, values), first, length=length))

    def scan_jvp(primals: Any, tangents: Any) -> Any:
        leaves, structure = jax.tree.flatten(primals)
        moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if is_nonzero_tangent(t)}
        # Each inner loop adds up a derivative of every array that it reads, however little of it.
        shortest = sum(t.size for t in tangents[0] if is_nonzero_tangent(t)) // _FREE_ENTRIES

        def nested(moved: dict[int, Array]) -> Any:
            filled = [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
            values, first = jax.tree.unflatten(structure, filled)
            bound = functools.partial(body, values)
            return _batch_first(_nested_scan(bound, first, length, shortest))

        return jax.jvp(nested, ({i: leaves[i] for i in moving},), (moving,))

    scan.defjvp(scan_jvp, symbolic_zeros=True)
    # JAX 0.12 fails if a custom rule is given what `vmap` made straight from a NumPy array.
    return scan(*jax.tree.map(jnp.copy, (values, first)))


def is_nonzero_tangent(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _batch_first(scanned: tuple[Any, Any]) -> tuple[Any, Any]:
    """Under `vmap`, JAX trusts a rule to put the batch on the same axis as its function does.

    A scan puts it first in the carry but second in the outputs, and a reshape puts it first.
    """
    return scanned[0], jax.tree.map(lambda leaf: leaf[None].reshape(leaf.shape), scanned[1])


def _nested_scan(step: Any, carry: Any, length: int, shortest: int) -> tuple[Any, Any]:
    """A loop over blocks of at least `shortest` steps, of which only the first states are kept."""
    if length <= max(_UNNESTED_UP_TO, 2 * shortest):
        return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, length=length)
    size = _block_size(length, shortest)
    shortest = max(shortest, _LONGEST_LOOP // 2)  # each further level plays every step once more

    def block(carry: Any, _: None) -> Any:
        return _nested_scan(step, carry, size, shortest)

    # Stored backwards and flipped, the outputs' cotangent is written once, and not then copied.
    redone = jax.checkpoint(block, prevent_cse=False)
    carry, seen = lax.scan(redone, carry, length=length // size, reverse=True)
    seen = jax.tree.map(lambda leaf: lax.collapse(jnp.flip(leaf, 0), 0, 2), seen)
    if length % size:
        carry, rest = _nested_scan(step, carry, length % size, shortest)
        seen = jax.tree.map(lambda *parts: jnp.concatenate(parts), seen, rest)
    return carry, seen


def _block_size(length: int, shortest: int) -> int:
    """One that leaves no remainder if there is one near, since a remainder is compiled apart."""
    aim = max(math.isqrt(length), length // _LONGEST_LOOP, shortest)
    sizes = (length // count for count in range(2, 2 * _LONGEST_LOOP) if length % count == 0)
    near = [size for size in sizes if aim <= 2 * size <= 4 * aim]
    return min(near, key=lambda size: size / aim + aim / size, default=aim)
