"""A launch: where each trajectory's state and reports lie in memory, and which threads play it."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mosaic
from jax.interpreters import mlir
from jaxlib.mlir import ir

from curvoco.base import jaxprs
from curvoco.engine.caches import cache_by_program
from curvoco.engine.kernel import assembler
from curvoco.engine.kernel.arithmetic import apply, check_supported, rule, select
from curvoco.engine.kernel.assembler import Memory, Register, Registers
from curvoco.engine.kernel.emit import ThreadEmitter, fused_products
from curvoco.engine.kernel.teams import WARP, Team, index, slot_count
from curvoco.engine.protocol import Course, Load
from curvoco.engine.scalar import Unsupported, Written
from curvoco.engine.scalar.cells import stored_type
from curvoco.engine.scalar.graph import Node

_THREADS_PER_BLOCK = 128
_STATE_REGISTERS = 110  # of a thread's 255, which leaves the rest for the round
_MAX_STATE_REGISTERS = 2048  # past this a thread's state is in memory, as under XLA
_THREADS_TO_FILL = 2**15  # an H100 then has two warps for each of its schedulers


class _Column(NamedTuple):
    """Where a node's entries lie in a flattened array."""

    start: int
    stride: int
    entries: int  # 0 for a single number


class KernelEngine:
    """Raises `Unsupported` if the program has no kernel."""

    name = "kernel"
    compiler_options: dict[str, Any] = {}
    pauses_anywhere = True

    def __init__(self, written: Written) -> None:
        self.written, self.program, self.work = written, written.program, written.work
        self._state_nodes: list[Node] = jax.tree.leaves(written.state)
        for node in (*written.nodes, *self._state_nodes):
            if node.kind == "apply":
                check_supported(node.detail[0].name, node.args[0].dtype, dict(node.detail[1]))
            if node.dtype is not None:
                rule("select_n", node.dtype)
        for aval in self.program.report.out_avals:  # an empty leaf has no nodes
            rule("select_n", aval.dtype)
        if self._registers(WARP) > _MAX_STATE_REGISTERS:
            raise Unsupported(f"a state of {self.program.state_size:,} numbers is too large for it")
        self.fused = fused_products(written)

    def instructions(self, team_size: int) -> int:
        """Roughly, the length of one thread's program."""
        return sum(slot_count(node.size, team_size) for node in self.written.nodes)

    @cache_by_program
    def team_size(self, trajectories: int) -> int:
        """Threads share a trajectory if one cannot hold it, or if the card has threads to spare."""
        size = 1
        while size < WARP:
            crowded = self._registers(size) > max(_STATE_REGISTERS, 1.2 * self._registers(2 * size))
            quicker = self.instructions(size) > 1.25 * self.instructions(2 * size)
            if not (crowded or (quicker and trajectories * size < _THREADS_TO_FILL)):
                break
            size *= 2
        return size

    def split(self, state: list[Array], lanes: int) -> dict[str, Array]:
        """One flat array for each dtype, with the seeds of each entry side by side."""
        rows = collections.defaultdict(list)
        for leaf, varies in zip(self.written.get_words(state), self.program.varying, strict=True):
            leaf = leaf if varies else jnp.broadcast_to(leaf, (lanes, *leaf.shape))
            if leaf.size:
                rows[leaf.dtype.name].append(leaf.reshape(lanes, -1).T)
        return {dtype: jnp.concatenate(leaves).ravel() for dtype, leaves in rows.items()}

    def advance(self, loads: Sequence[Load], course: Array) -> tuple[list[Any], list[Array], None]:
        """All the loads run side by side, each on thread blocks of its own."""
        lanes, slots = sum(len(load.live) for load in loads), Course.slots(course)
        parts = [_Part(load, lanes) for load in loads]
        shapes = [(slots, *aval.shape, lanes) for aval in self.program.report.out_avals]
        reports = [
            jax.ShapeDtypeStruct((max(1, math.prod(shape)),), aval.dtype)
            for shape, aval in zip(shapes, self.program.report.out_avals, strict=True)
        ]

        def body(given: Any, wanted: Any) -> None:
            block, first_block, first_lane = assembler.block_in_grid(), 0, 0
            for part, inputs, after in zip(parts, given[1], wanted[1], strict=True):
                start = apply(
                    "mul", apply("sub", block, index(first_block)), index(_THREADS_PER_BLOCK)
                )
                thread = apply("add", start, assembler.thread_in_block())
                mine = apply("lt", _unsigned(thread), _unsigned(index(part.threads)))
                places = given[0], inputs, after, wanted[0], first_lane
                assembler.when(mine, functools.partial(part.write, thread, *places))
                first_block, first_lane = first_block + part.blocks, first_lane + part.lanes

        inputs = course, [part.inputs for part in parts]
        outputs = reports, [load.state for load in loads]
        flat, states = _launch(body, sum(part.blocks for part in parts), inputs, outputs)
        pairs = zip(flat, shapes, strict=True)
        return states, [array[: math.prod(shape)].reshape(shape) for array, shape in pairs], None

    def _registers(self, team_size: int) -> int:
        return sum(
            slot_count(node.size, team_size) * (1 + (node.dtype.itemsize > 4))
            for node in self._state_nodes
        )


class _Part:
    """The threads of a launch that play one program."""

    def __init__(self, load: Load, all_lanes: int) -> None:
        self._engine = cast(KernelEngine, load.engine)
        self._written = self._engine.written
        self.lanes, self._all_lanes = len(load.live), all_lanes
        self._team_size = self._engine.team_size(all_lanes)
        self.threads = self.lanes * self._team_size
        self.blocks = -(-self.threads // _THREADS_PER_BLOCK)
        numbers = zip(self._written.shared, load.numbers, strict=False)
        tables = {table.node: jaxprs.words(number).ravel() for table, number in numbers}
        searched = {node.args[0] for node in self._written.nodes if node.kind == "lookup"}
        for node in self._written.nodes:
            if node.kind == "constant" and (node in searched or node.size and self._team_size > 1):
                tables[node] = jnp.asarray(node.detail).ravel()
        needed = set(self._written.nodes)
        self._tables = [node for node, array in tables.items() if node in needed and array.size]
        self.inputs = [tables[node] for node in self._tables], load.state, load.live

    def write(
        self,
        thread: Register,
        course: Memory,
        inputs: tuple[list[Memory], dict[str, Memory], Memory],
        after: dict[str, Memory],
        reports: list[Memory],
        first_lane: int,
    ) -> None:
        """A thread's program: load the state, play and report each leg, and store the state."""
        tables, before, live = inputs
        written, team = self._written, Team(self._team_size, thread)
        lane = apply("shift_right_logical", thread, index(team.size.bit_length() - 1))
        in_memory = dict(zip(self._tables, tables, strict=True))
        outer = ThreadEmitter(team, self._engine.fused, written.varying, in_memory)
        nodes = jax.tree.leaves(written.state)
        sizes = [node.size for node in nodes]

        def place(column: _Column, lanes: int, origin: Register) -> tuple[Register, int, int]:
            start = apply("add", origin, index(column.start * lanes))
            return start, column.stride * lanes, column.entries

        def leg(carry: Registers) -> Registers:
            i, done, *state = carry
            stop = course.load(apply("add", i, index(Course.FIRST_END)))
            ends = zip((table.node for table in written.shared[-2:]), ([done], [stop]), strict=True)
            scope = outer.holding(nodes, state).inner(dict(ends))
            state = scope.flat(jax.tree.leaves(written.played), sizes)
            scope = outer.holding(nodes, state)
            leaves = zip(reports, written.reported, written.program.report.out_avals, strict=True)
            for memory, leaf, aval in leaves:
                slot = apply("mul", i, index(aval.size * self._all_lanes))
                origin = apply("add", slot, apply("add", lane, index(first_lane)))
                for column, value in zip(self._columns(aval), scope.compute(leaf), strict=True):
                    team.store(memory, *place(column, self._all_lanes, origin), value)
            return [apply("add", i, index(1)), stop, *state]

        stored = list(self._state_columns())
        loaded = (team.load(before[name], *place(c, self.lanes, lane)) for name, c in stored)
        first = [index(0), course.load(index(Course.DONE)), *itertools.chain(*loaded)]
        legs = select(team.any_in_step(live.load(lane)), course.load(index(Course.LEGS)), index(0))
        _, _, *last = assembler.loop(lambda carry: apply("lt", carry[0], legs), leg, first)
        for (name, column), value in zip(
            stored, outer.holding(nodes, last).compute(nodes), strict=True
        ):
            team.store(after[name], *place(column, self.lanes, lane), value)

    def _state_columns(self) -> Iterator[tuple[str, _Column]]:
        filled = collections.Counter[str]()
        for stored in map(stored_type, self._written.program.state_types):
            name = stored.dtype.name
            yield from ((name, column) for column in self._columns(stored, filled[name]))
            filled[name] += stored.size

    def _columns(self, aval: Any, start: int = 0) -> list[_Column]:
        places = start + np.arange(aval.size).reshape(aval.shape)
        axis = self._written.cells.packed_axis(aval.shape)
        if axis is None:
            return [_Column(int(at), 0, 0) for at in places.flat]
        lines = np.moveaxis(places, axis, -1).reshape(-1, aval.shape[axis]).tolist()
        return [_Column(line[0], line[1] - line[0], len(line)) for line in lines]


def _unsigned(number: Register) -> Register:
    return Register(number.value, np.dtype(np.uint32))


def _launch(body: Any, blocks: int, inputs: Any, like: Any) -> Any:
    """Run `body(inputs, outputs)` in every thread, on two pytrees of flat arrays in memory."""
    arrays, structure = jax.tree.flatten((inputs, like))
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    count = len(jax.tree.leaves(inputs))

    def on_refs(context: Any, *refs: Any) -> None:
        memories = [Memory(ref, np.dtype(t.dtype)) for ref, t in zip(refs, types, strict=False)]
        body(*jax.tree.unflatten(structure, memories))

    grid, block = (blocks, 1, 1), (_THREADS_PER_BLOCK, 1, 1)
    with mlir.make_ir_context(), ir.Location.unknown():
        kernel = mosaic.as_gpu_kernel(
            on_refs, grid, block, types[:count], types[count:], (), kernel_name="rounds"
        )
        return jax.tree.unflatten(jax.tree.structure(like), kernel(*arrays[:count]))
