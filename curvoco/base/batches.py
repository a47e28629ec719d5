"""Forms of loops and reductions that XLA's CPU back end runs well under `jax.vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base.jax_config import get_platform
from curvoco.base.pytrees import either

SHORT = 4  # a reduction of so few entries costs several times the arithmetic, written out
_CACHED_BYTES = 2**19
_IDENTITIES: dict[Any, float] = {lax.add: 0, lax.max: -np.inf, lax.min: np.inf}


def fold(*pairs: tuple[Callable[[Array, Array], Array], Array]) -> list[Array]:
    """Reduce vectors of one length in a single pass, each by `lax.add`, `max` or `min`."""
    operations, vectors = zip(*pairs, strict=True)
    if len(vectors[0]) <= SHORT:
        return [functools.reduce(*pair) for pair in pairs]

    def combine(left: Any, right: Any) -> list[Array]:
        return [operation(a, b) for operation, a, b in zip(operations, left, right, strict=True)]

    starts = [np.asarray(_IDENTITIES[operation], vector.dtype) for operation, vector in pairs]
    return lax.reduce(list(vectors), starts, combine, [0])


def fitting_in_cache(bytes_each: int) -> int:
    return max(2, _CACHED_BYTES // bytes_each)  # XLA multiplies a lone matrix and vector slowly


def map_parts(function: Callable[[list[Array]], Any], batch: list[Array], size: int) -> Any:
    """Apply a batched function to `size` members at a time. Repeats fill up the last part."""
    count = len(batch[0])
    filled = [jnp.concatenate([leaf, leaf[: -count % size]]) for leaf in batch]
    answers = lax.map(function, [leaf.reshape(-1, size, *leaf.shape[1:]) for leaf in filled])
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:count], answers)


def in_groups(function: Callable[..., Any], size: int) -> Callable[..., Any]:
    """The function, which `vmap` then applies to one group of the batch after another.

    A group's arrays can stay in the cache, and its loops end when its own members are done. The
    function must not be differentiated. Its first argument says whether a flag is set for anyone
    in the group: a loop that tests that spares `vmap` from copying the state of those who wait.
    """
    grouped = jax.custom_batching.custom_vmap(functools.partial(function, lambda flag: flag))

    @grouped.def_vmap
    def rule(count: int, batched: Any, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        marks = jax.tree.leaves(batched)

        def anyone(flag: Array) -> Array:
            return lax.pmax(flag.astype(np.int32), rule) > 0

        def one(own: list[Array]) -> Any:
            rest = iter(own)
            merged = [
                next(rest) if mark else leaf for leaf, mark in zip(leaves, marks, strict=True)
            ]
            return function(anyone, *jax.tree.unflatten(structure, merged))

        own = [leaf for leaf, mark in zip(leaves, marks, strict=True) if mark]
        group = jax.vmap(one, axis_name=rule)
        at_once = count <= size or get_platform() != "cpu"
        answers = group(own) if at_once else map_parts(group, own, size)
        return answers, jax.tree.map(lambda _: True, answers)

    return grouped


def rarely(function: Callable[..., Any], needed: Array, otherwise: Any, *args: Any) -> Any:
    """`function(*args)` if it is needed. Unlike a branch, `vmap` skips it when no one needs it.

    The function must read no traced value but its arguments, and must not be differentiated.
    """

    @jax.custom_batching.custom_vmap
    def branch(needed: Array, otherwise: Any, *args: Any) -> Any:
        return lax.cond(needed, lambda: function(*args), lambda: otherwise)

    @branch.def_vmap
    def rule(count: int, batched: Any, *operands: Any) -> Any:
        axes = jax.tree.map(lambda mark: 0 if mark else None, tuple(batched))

        def one(needed: Array, otherwise: Any, *args: Any) -> Any:
            return either(needed, function(*args), otherwise)

        unchanged = jax.vmap(lambda tree: tree, axes[1:2], axis_size=count)(operands[1])
        answers = rarely(jax.vmap(one, axes), jnp.any(operands[0]), unchanged, *operands)
        return answers, jax.tree.map(lambda _: True, answers)

    return branch(needed, otherwise, *args)
