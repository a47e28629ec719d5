"""A written-out program as XLA operations, and the layout of its state."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from curvoco.base import jaxprs
from curvoco.engine.protocol import Load, LoopEngine
from curvoco.engine.scalar import cpu
from curvoco.engine.scalar.cells import MAX_CELLS, stored_type
from curvoco.engine.scalar.emit import Emitter
from curvoco.engine.scalar.graph import Node
from curvoco.engine.scalar.storing import StoringEmitter
from curvoco.engine.scalar.unrolled import UnrollingEmitter
from curvoco.engine.scalar.written import Written

_MAX_UNROLLED_ROUNDS = 8
_MAX_UNROLLED_OPERATIONS = 5000

type Columns = list[list[Array]]  # for each leaf, the values of its nodes


class ScalarEngine(LoopEngine):
    name = "scalar"
    vector_lanes = 64  # LLVM unrolls shorter loops before it would vectorise them

    def __init__(self, written: Written, on_cpu: bool) -> None:
        self.written, self.program, self.work = written, written.program, written.work
        self._on_cpu, self._cells = on_cpu, written.cells
        self.pauses_anywhere = on_cpu  # XLA may round each unrolled copy of a round differently
        self.block_size = 256 if self.work < 1000 else 128 if self.work < 3000 else 64
        self.compiler_options = cpu.ONE_FUNCTION_OPTIONS if on_cpu else {}

    def split(self, state: list[Array], lanes: int) -> Columns:
        return list(map(self._split, self.written.get_words(state), self.program.varying))

    def play(
        self, numbers: list[Array], state: Columns, done: Array, stop: Array, lanes: int
    ) -> Columns:
        scope = self._scope([*numbers, done, stop], state, lanes)
        burst = max(
            1, min(_MAX_UNROLLED_ROUNDS, _MAX_UNROLLED_OPERATIONS // len(self.written.nodes))
        )
        emitter = StoringEmitter(*scope) if self._on_cpu else UnrollingEmitter(*scope, burst=burst)
        return self._compute(
            emitter, self.written.played, self.program.state_types, self.program.varying
        )

    def report(self, numbers: list[Array], state: Columns, lanes: int) -> list[Array]:
        types = self.program.report.out_avals
        emitter = Emitter(*self._scope(numbers, state, lanes))
        columns = self._compute(emitter, self.written.reported, types, [True] * len(types))
        return [self._join(*leaf, lanes) for leaf in zip(columns, types, strict=True)]

    def advance(self, loads: Sequence[Load], course: Array) -> tuple[list[Any], list[Array], Any]:
        if not self._on_cpu:
            return super().advance(loads, course)
        ((_, numbers, state, live),) = loads
        legs = cpu.as_one_function(functools.partial(self.legs, len(live)))
        (state, reports), read = legs(numbers, state, course)
        return [state], reports, read

    def _scope(
        self, shared: list[Array], state: Columns, lanes: int
    ) -> tuple[dict[Node, Any], frozenset[Node], int]:
        values = dict(zip(jax.tree.leaves(self.written.state), jax.tree.leaves(state), strict=True))
        for table, array in zip(self.written.shared, shared, strict=False):
            # A table too large for a pack stays flat, since XLA would copy it to add an axis.
            size = table.node.size
            shape = (size,) if size > MAX_CELLS else (size, 1) if table.shape else ()
            values[table.node] = jaxprs.words(array).reshape(shape)
        return values, self.written.varying, lanes

    def _compute(
        self, emitter: Emitter, leaves: list[list[Node]], types: list[Any], varying: list[bool]
    ) -> Columns:
        emitter.compute(jax.tree.leaves(leaves))
        return [
            [emitter.spread(emitter.values[node], self._pack_size(aval), varies) for node in nodes]
            for nodes, aval, varies in zip(leaves, types, varying, strict=True)
        ]

    def _pack_size(self, aval: Any) -> int:
        shape = stored_type(aval).shape
        axis = self._cells.packed_axis(shape)
        return 0 if axis is None else shape[axis]

    def _split(self, leaf: Array, varies: bool) -> list[Array]:
        leaf = jnp.moveaxis(leaf, 0, -1) if varies else leaf[..., None]
        *shape, lanes = leaf.shape
        axis = self._cells.packed_axis(shape)
        if axis is None:
            return list(leaf.reshape(math.prod(shape), *([lanes] if lanes > 1 else [])))
        return list(jnp.moveaxis(leaf, axis, -2).reshape(-1, shape[axis], lanes))

    def _join(self, columns: list[Array], aval: Any, lanes: int) -> Array:
        shape, axis = list(aval.shape), self._cells.packed_axis(aval.shape)
        if not columns:
            return jnp.zeros((*shape, lanes), aval.dtype)
        if axis is None:
            return jnp.stack(columns).reshape(*shape, lanes)
        size = shape.pop(axis)
        return jnp.moveaxis(jnp.stack(columns).reshape(*shape, size, lanes), -2, axis)
