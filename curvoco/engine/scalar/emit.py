"""Write a graph as JAX operations over a block of seeds.

Seeds are the last axis. A number is `[]` if all seeds share it and `[seeds]` if not; a pack is
`[size, 1]` or `[size, seeds]`. NumPy's broadcasting then combines any two of them.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.engine.scalar.graph import Node, ancestry


class Emitter:
    """One scope: the values computed so far, and the inputs that differ between seeds."""

    def __init__(self, values: dict[Node, Any], varying: frozenset[Node], lanes: int) -> None:
        self.values, self.varying, self.lanes = values, varying, lanes

    def compute(self, roots: Sequence[Node]) -> list[Any]:
        for node in self.pending(roots):
            self.values[node] = self.emit(node)
        return [self.values[root] for root in roots]

    def pending(self, roots: Sequence[Node]) -> list[Node]:
        return ancestry(roots, self.values, lambda node: node.args)

    def emit(self, node: Node) -> Any:
        return getattr(self, f"_{node.kind}")(node, *(self.values[arg] for arg in node.args))

    def spread(self, value: Array, size: int, varies: bool) -> Array:
        """A value in the full shape of a number (`size` 0) or of a pack."""
        lanes = (self.lanes,) if varies and self.lanes > 1 else (1,) if size else ()
        return _broadcast(value, (size, *lanes) if size else lanes)

    def varies(self, node: Node) -> bool:
        """Whether the node may differ between seeds. It errs only towards yes."""
        return not self.varying.isdisjoint(node.inputs)

    def inner(self, values: dict[Node, Any], varying: frozenset[Node] = frozenset()) -> Self:
        scope = copy.copy(self)
        scope.values, scope.varying = self.values | values, self.varying | varying
        return scope

    def _constant(self, node: Node) -> Any:
        return node.detail[:, None] if node.size else node.detail

    def _apply(self, node: Node, *args: Array) -> Array:
        primitive, params = node.detail
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        operands = [_broadcast(arg, shape) for arg in args]
        if primitive.name == "mul":  # its parameters differ between releases
            return lax.mul(*operands)
        result = primitive.bind(*operands, **dict(params))
        return result[0] if primitive.multiple_results else result

    def _pick(self, node: Node, pack: Array) -> Array:
        return _as_number(lax.slice_in_dim(pack, node.detail, node.detail + 1))

    def _part(self, node: Node, pack: Array) -> Array:
        return lax.slice_in_dim(pack, node.detail, node.detail + node.size).reshape(node.size, -1)

    def _join(self, node: Node, *pieces: Array) -> Array:
        varies, sized = any(map(_has_lanes, pieces)), zip(pieces, node.detail, strict=True)
        return lax.concatenate([self.spread(*piece, varies) for piece in sized], 0)

    def _fold(self, node: Node, pack: Array) -> Array:
        return _as_number(getattr(lax, node.detail)(pack, (0,)))

    def _lookup(self, node: Node, table: Array, index: Array) -> Array:
        if not index.shape:
            return _as_number(
                lax.dynamic_slice_in_dim(table, index, 1, allow_negative_indices=False)
            )
        return jnp.ravel(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _result(self, node: Node, results: list[Array]) -> Array:
        return self.spread(results[node.detail], node.size, _has_lanes(results[node.detail]))

    def _case(self, node: Node, values: Sequence[Node]) -> list[Array]:
        """The results of a branch in one of its cases, in shapes that suit them all."""
        sizes = [max(value.size for value in rivals) for rivals in zip(*node.detail, strict=True)]
        sized = zip(self.compute(values), sizes, strict=True)
        return [self.spread(*value, self.varies(node)) for value in sized]

    def _branch(self, node: Node, index: Array) -> list[Array]:
        if not index.shape:
            return lax.switch(
                index, [lambda c=c: self.inner({})._case(node, c) for c in node.detail]
            )
        return selected(index, [self._case(node, values) for values in node.detail])

    def _loop(self, node: Node, *args: Array) -> list[Array]:
        run = LoopRun(self, node)
        return lax.while_loop(lambda carry: any_lane(run.test(carry)), run.advance, run.first)


class LoopRun:
    """A loop over a block of seeds. Seeds that have finished wait, unchanged, for the others."""

    def __init__(self, outer: Emitter, node: Node) -> None:
        self.outer, self.loop = outer, node.detail
        self.varying = self.loop.varying(node.args, outer.varying)
        self.first = self._carry(outer.compute(node.args[: len(self.loop.carried)]))

    def test(self, carry: Sequence[Array]) -> Array:
        return self._scope(carry).compute([self.loop.test])[0]

    def advance(self, carry: Sequence[Array]) -> list[Array]:
        scope = self._scope(carry)
        updated = self._carry(scope.compute(self.loop.updates))
        if self.loop.idles or not scope.varies(self.loop.test):
            return updated
        return where(scope.compute([self.loop.test])[0], updated, carry)

    def _scope(self, carry: Sequence[Array]) -> Emitter:
        return self.outer.inner(dict(zip(self.loop.carried, carry, strict=True)), self.varying)

    def _carry(self, values: Sequence[Array]) -> list[Array]:
        pairs = zip(values, self.loop.carried, strict=True)
        return [self.outer.spread(value, node.size, node in self.varying) for value, node in pairs]


def selected(index: Array, cases: Sequence[Sequence[Array]]) -> list[Array]:
    rivals = zip(*cases, strict=True)
    return [lax.select_n(_broadcast(index, values[0].shape), *values) for values in rivals]


def where(condition: Array, chosen: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    pairs = zip(chosen, others, strict=True)
    return [lax.select(_broadcast(condition, a.shape), a, b) for a, b in pairs]


def any_lane(flags: Array) -> Array:
    """`jnp.any`, which XLA would work through one byte at a time, in vector operations."""
    if not flags.shape:
        return flags
    counts = flags.astype(np.int32)
    while len(counts) > 32 and len(counts) % 2 == 0:
        counts = jnp.bitwise_or(*jnp.split(counts, 2))
    return jnp.sum(counts, dtype=np.int32) > 0


def _broadcast(value: Array, shape: tuple[int, ...]) -> Array:
    if value.shape == shape:
        return value
    return lax.broadcast_in_dim(value, shape, range(len(shape) - value.ndim, len(shape)))


def _has_lanes(value: Array) -> bool:
    return value.shape[-1:] not in ((), (1,))


def _as_number(row: Array) -> Array:
    return lax.reshape(row, row.shape[-1:] if _has_lanes(row) else ())
