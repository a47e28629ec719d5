"""Neighbouring threads that share one trajectory.

Every thread of a team holds each single number. A pack is dealt out: the thread of rank `r` holds
entry `r + size * j` in its slot `j`, and whatever lies past the pack's end is ignored. Nothing that
is computed depends on the size of the team, not even in its rounding.

Numbers pass between threads far quicker if a whole warp takes part, so teams of more than one keep
in step with their warp: they all take a branch that any of them needs.
"""

from collections.abc import Sequence

import numpy as np

from curvoco.engine.kernel.arithmetic import apply, convert, reinterpret, select
from curvoco.engine.kernel.assembler import Memory, Register, Registers, call, constant, when
from curvoco.engine.scalar.graph import get_identity

WARP = 32


def index(number: int) -> Register:
    return constant(np.int32(number))


def slot_count(entries: int, team_size: int) -> int:
    """How many registers of each thread hold a pack, or with no entries a single number."""
    return max(1, -(-entries // team_size))


class Team:
    def __init__(self, size: int, thread: Register) -> None:
        """`size` is a power of two, up to the threads of a warp."""
        self.size = size
        self.rank = apply("and", thread, index(size - 1))
        self._leader = apply("and", thread, index(WARP - size))

    def any_in_step(self, test: Register) -> Register:
        """Whether the test holds in any thread that keeps in step with this one."""
        return test if self.size == 1 else call("llvm.nvvm.vote.any.sync", bool, index(-1), test)

    def spread(self, slots: Registers, entries: int) -> Registers:
        """A pack as it is, and a single number in every slot of one."""
        return slots if len(slots) > 1 else slots * slot_count(entries, self.size)

    def load(self, memory: Memory, start: Register, stride: int, entries: int) -> Registers:
        return [memory.load(at) for at in self._places(start, stride, entries)]

    def store(
        self, memory: Memory, start: Register, stride: int, entries: int, slots: Registers
    ) -> None:
        *whole, last = zip(
            self._places(start, stride, entries), self.spread(slots, entries), strict=True
        )
        for at, number in whole:
            memory.store(at, number)
        when(self._is_before(max(entries, 1), len(whole)), lambda: memory.store(*last))

    def pick(self, pack: Registers, entry: int) -> Register:
        slot, rank = divmod(entry, self.size)
        return self._from_rank(pack[slot], index(rank))

    def part(self, pack: Registers, start: int, entries: int) -> Registers:
        return [self._moved(pack, start, slot) for slot in range(slot_count(entries, self.size))]

    def join(self, pieces: Sequence[tuple[Registers, bool, int]]) -> Registers:
        """One pack from pieces: their slots, whether each is a pack, and the entries it fills."""
        joined: Registers = []
        start = 0
        for slots, is_pack, entries in pieces:
            for slot in range(start // self.size, slot_count(start + entries, self.size)):
                number = self._moved(slots, -start, slot) if is_pack else slots[0]
                if slot < len(joined):
                    number = select(self._is_before(start, slot), joined.pop(), number)
                joined.append(number)
            start += entries
        return joined

    def fold(self, name: str, pack: Registers, entries: int) -> Register:
        """Combine the upper half of the entries with the lower, until one is left."""
        *slots, last = pack
        neutral = constant(get_identity(name, last.dtype))
        if name == "add":
            neutral = apply("neg", neutral)  # unlike 0.0, adding -0.0 keeps the sign of a zero
        slots.append(select(self._is_before(entries, len(slots)), last, neutral))
        while len(slots) > 1:
            half = 1 << (len(slots) - 1).bit_length() - 1
            pairs = [apply(name, *pair) for pair in zip(slots, slots[half:], strict=False)]
            slots = [*pairs, *slots[len(pairs) : half]]
        total, half = slots[0], self.size
        while half := half // 2:
            total = apply(name, total, self._from_rank(total, apply("xor", self.rank, index(half))))
        return total

    def _places(self, start: Register, stride: int, entries: int) -> Registers:
        last = index(max(entries, 1) - 1)
        own = (self._entry(slot) for slot in range(slot_count(entries, self.size)))
        return [
            apply("add", start, apply("mul", apply("min", e, last), index(stride))) for e in own
        ]

    def _entry(self, slot: int) -> Register:
        return apply("add", self.rank, index(self.size * slot))

    def _is_before(self, entry: int, slot: int) -> Register:
        return apply("lt", self._entry(slot), index(entry))

    def _moved(self, pack: Registers, by: int, slot: int) -> Register:
        """A slot of the pack whose entry `i` is entry `i + by` of this one."""
        slots, ranks = divmod(by, self.size)
        low, high = (pack[min(max(slot + slots + i, 0), len(pack) - 1)] for i in (0, 1))
        if not ranks:
            return low
        sent = select(self._is_before(ranks, 0), high, low)
        source = apply("and", apply("add", self.rank, index(ranks)), index(self.size - 1))
        return self._from_rank(sent, source)

    def _from_rank(self, number: Register, rank: Register) -> Register:
        """The number as another thread of the team has it. It travels 32 bits at a time."""
        if self.size == 1:
            return number
        source, dtype = apply("add", self._leader, rank), number.dtype

        def fetch(word: Register) -> Register:
            args = index(-1), convert(word, np.uint32), source, index(WARP - 1)
            return convert(call("llvm.nvvm.shfl.sync.idx.i32", np.uint32, *args), word.dtype)

        whole = number if dtype.kind == "b" else reinterpret(number, f"u{dtype.itemsize}")
        fetched = fetch(whole)
        if dtype.itemsize == 8:
            high = fetch(apply("shift_right_logical", whole, whole.like(32)))
            fetched = apply("or", fetched, apply("shift_left", high, whole.like(32)))
        return reinterpret(fetched, dtype)
