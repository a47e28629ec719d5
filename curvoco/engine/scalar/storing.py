"""Decide which values XLA's CPU back end should store.

It makes one loop for each stored value, and copies into that loop all the cheap work that the
value needs. Left alone it would compute one random hash a dozen times in a round.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from curvoco.engine.scalar.emit import Emitter
from curvoco.engine.scalar.graph import Node

_STORED_BY_XLA = frozenset(["div", "exp", "log", "log1p", "rsqrt", "sqrt"])
# XLA expands each of these into several loops, all of which read the argument.
_COMPOSITE = frozenset(["digamma", "erf", "erf_inv", "erfc", "lgamma"])

# How many repeated operations a store must save. A hash has two long strands that cross at every
# step, so it is cheaper to repeat once than to cut.
_WORTH_STORING = 8
_WORTH_STORING_INTEGERS = 150


class StoringEmitter(Emitter):
    def compute(self, roots: Sequence[Node]) -> list[Any]:
        nodes = self.pending(roots)
        chosen = _worth_storing([node for node in nodes if self.varies(node)], set(roots))
        for node in nodes:
            value = self.emit(node)
            self.values[node] = _stored(value) if node in chosen else value
        return [self.values[root] for root in roots]


def _worth_storing(nodes: list[Node], roots: set[Node]) -> set[Node]:
    fused = {node for node in nodes if _is_fused(node)} - roots
    forced = {
        part
        for node in nodes
        if _name(node) in _COMPOSITE
        for part in (node, *node.args)
        if part in fused
    }
    forced |= {node for node in fused if node.kind == "join" and len(node.args) > 2}
    # A pack that is taken apart would have its work written out again for each piece.
    pieces = collections.Counter(node.args[0] for node in nodes if node.kind in ("pick", "part"))
    forced |= {pack for pack, count in pieces.items() if count > 1 and pack in fused}
    fused -= forced
    work: dict[Node, int] = {}  # the operations that repeating a node repeats, as a set of bits

    def weigh(node: Node) -> None:
        work[node] = (node.kind == "apply") << node.order
        for arg in node.args:
            work[node] |= work.get(arg, 0)

    def repays(node: Node, repeats: int) -> bool:
        worth = _WORTH_STORING_INTEGERS if node.dtype.kind in "iu" else _WORTH_STORING
        return work[node].bit_count() * repeats > worth

    for node in filter(fused.__contains__, nodes):
        weigh(node)
    repeats: dict[Node, int] = {}
    loops: dict[Node, set[Node]] = {node: set() for node in nodes}  # those that need each node
    for node in reversed(nodes):
        # A loop over a pack repeats a single number's work for each of its entries.
        extra = sum(4 if loop.size > node.size else 1 for loop in loops[node]) - 1
        if node in fused and repays(node, extra):
            repeats[node] = extra
        inlined = node in fused and node not in repeats
        for arg in node.args:
            loops.get(arg, set()).update(loops[node] if inlined else {node})
    # Storing a value makes those after it cheap to repeat, so some candidates are now needless.
    chosen = forced
    for node in filter(fused.__contains__, nodes):
        weigh(node)
        if repays(node, repeats.get(node, 0)):
            chosen.add(node)
            work[node] = 0
    return chosen


def _name(node: Node) -> str:
    return node.detail[0].name if node.kind == "apply" else node.kind


def _is_fused(node: Node) -> bool:
    return node.kind in ("apply", "pick", "part", "join") and _name(node) not in _STORED_BY_XLA


def _stored(value: Array) -> Array:
    # XLA drops a barrier before it fuses, but cannot fuse across the call that held it.
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(value), inlineable="false")
