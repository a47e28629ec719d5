"""Write a graph as the program of one thread, with real loops and branches."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from curvoco.engine.kernel import assembler
from curvoco.engine.kernel.arithmetic import apply, multiply_add, select
from curvoco.engine.kernel.assembler import Memory, Register, Registers
from curvoco.engine.kernel.teams import Team, index, slot_count
from curvoco.engine.scalar.graph import Node, ancestry
from curvoco.engine.scalar.interpret import COMBINERS
from curvoco.engine.scalar.written import Written

_COUNTERS = ("int32", "uint32")


def _opaque(word: Register) -> Register:
    return assembler.ptx("mov.b32", word.dtype, word)


def fused_products(written: Written) -> frozenset[Node]:
    """The products that only one node reads, so that a sum may take them in unrounded.

    Deciding that here, not in the compiler, makes every copy of a round compute the same bits.
    """
    reads = collections.Counter(read for node in written.nodes for read in node.needs)
    reads.update(itertools.chain(*written.played, *written.reported))
    return frozenset(
        node
        for node in written.nodes
        if node.kind == "apply"
        and node.detail[0].name == "mul"
        and node.dtype.kind == "f"
        and reads[node] == 1
    )


@dataclasses.dataclass(frozen=True)
class ThreadEmitter:
    """One scope: the values computed so far. A table is read from memory where it is needed."""

    team: Team
    fused: frozenset[Node]
    varying: frozenset[Node]  # the inputs and loop variables that may differ between seeds
    values: dict[Node, Any]

    def inner(self, values: Mapping[Node, Any]) -> "ThreadEmitter":
        return dataclasses.replace(self, values={**self.values, **values})

    def holding(self, nodes: Iterable[Node], flat: Registers) -> "ThreadEmitter":
        return self.inner(dict(self._dealt(list(nodes), flat)))

    def compute(self, roots: Sequence[Node]) -> list[Registers]:
        for node in ancestry(roots, self.values, lambda node: node.args):
            self.values[node] = getattr(self, f"_{node.kind}")(node, *node.args)
        return list(map(self._slots, roots))

    def flat(self, roots: Sequence[Node], sizes: Iterable[int]) -> Registers:
        """The slots of the nodes, end to end, as packs of the given sizes."""
        pairs = zip(self.compute(roots), sizes, strict=True)
        return [register for pair in pairs for register in self.team.spread(*pair)]

    def _dealt(self, nodes: Sequence[Node], flat: Registers) -> list[tuple[Node, Registers]]:
        return list(zip(nodes, self._cut([node.size for node in nodes], flat), strict=True))

    def _cut(self, sizes: Iterable[int], flat: Registers) -> list[Registers]:
        rest = iter(flat)
        return [list(itertools.islice(rest, slot_count(size, self.team.size))) for size in sizes]

    def _slots(self, node: Node) -> Registers:
        value = self.values[node]
        return self.team.load(value, index(0), 1, node.size) if isinstance(value, Memory) else value

    def _constant(self, node: Node) -> Registers:
        return list(map(assembler.constant, node.detail.reshape(-1)))

    def _apply(self, node: Node, *args: Node) -> Registers:
        def rows(*operands: Node) -> Iterable[tuple[Any, ...]]:
            return zip(
                *(self.team.spread(self._slots(x), node.size) for x in operands), strict=True
            )

        name, params = node.detail[0].name, dict(node.detail[1])
        if name not in ("add", "add_any", "sub") or self.fused.isdisjoint(args):
            return [apply(name, *row, **params) for row in rows(*args)]
        product, other = args if args[0] in self.fused else args[::-1]
        fused = []
        for a, b, c in rows(*product.args, other):
            if name == "sub":
                a, c = (a, apply("neg", c)) if product is args[0] else (apply("neg", a), c)
            fused.append(multiply_add(a, b, c))
        return fused

    def _pick(self, node: Node, pack: Node) -> Registers:
        value = self.values[pack]
        if isinstance(value, Memory):
            return [value.load(index(node.detail))]
        return [self.team.pick(value, node.detail)]

    def _part(self, node: Node, pack: Node) -> Registers:
        value = self.values[pack]
        if isinstance(value, Memory):
            return self.team.load(value, index(node.detail), 1, node.size)
        return self.team.part(value, node.detail, node.size)

    def _join(self, node: Node, *pieces: Node) -> Registers:
        sized = zip(pieces, node.detail, strict=True)
        return self.team.join([(self._slots(p), p.size > 0, entries) for p, entries in sized])

    def _fold(self, node: Node, pack: Node) -> Registers:
        return [self.team.fold(COMBINERS[node.detail], self._slots(pack), pack.size)]

    def _lookup(self, node: Node, table: Node, at: Node) -> Registers:
        return [self.values[table].load(*self._slots(at))]

    def _result(self, node: Node, source: Node) -> Registers:
        return self.team.spread(self.values[source][node.detail], node.size)

    def _branch(self, node: Node, which: Node) -> list[Registers]:
        sizes = [max(value.size for value in rivals) for rivals in zip(*node.detail, strict=True)]
        (chosen,) = self._slots(which)

        def from_case(i: int) -> Registers:
            def case() -> Registers:
                return self.inner({}).flat(node.detail[i], sizes)

            if i + 1 == len(node.detail):
                return case()
            taken = apply("eq", chosen, chosen.like(i))
            if not self._parts_a_warp(which):
                return assembler.branch(taken, case, lambda: from_case(i + 1))
            others = from_case(i + 1)
            needed = self.team.any_in_step(taken)
            return assembler.branch(needed, lambda: _where(taken, case(), others), lambda: others)

        return self._cut(sizes, from_case(0))

    def _loop(self, node: Node, *args: Node) -> list[Registers]:
        loop = node.detail
        sizes = [carried.size for carried in loop.carried]

        body = dataclasses.replace(self, varying=self.varying | loop.varying(args, self.varying))
        in_step = body._parts_a_warp(loop.test)

        def going(carry: Registers) -> Register:
            return body.holding(loop.carried, carry).compute([loop.test])[0][0]

        def test(carry: Registers) -> Register:
            return self.team.any_in_step(going(carry)) if in_step else going(carry)

        def advance(carry: Registers) -> Registers:
            updates = body.holding(loop.carried, carry).flat(loop.updates, sizes)
            if in_step and not loop.idles:
                updates = _where(going(carry), updates, carry)
            # LLVM would turn each sum that a counter enters, as in a hash, into a counter too.
            return [
                _opaque(new) if new is not old and new.dtype in _COUNTERS else new
                for old, new in zip(carry, updates, strict=True)
            ]

        return self._cut(sizes, assembler.loop(test, advance, self.flat(args[: len(sizes)], sizes)))

    def _parts_a_warp(self, test: Node) -> bool:
        """Whether threads that must keep in step may disagree about a test."""
        return self.team.size > 1 and not self.varying.isdisjoint(test.inputs)


def _where(test: Register, chosen: Registers, others: Registers) -> Registers:
    return [a if a is b else select(test, a, b) for a, b in zip(chosen, others, strict=True)]
