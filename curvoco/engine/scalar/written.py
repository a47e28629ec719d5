"""A program written out as graphs, from which both the scalar engine and the kernel start."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from curvoco.base import jaxprs
from curvoco.engine.program import INDEX, Program
from curvoco.engine.scalar.cells import Cells, Table, Value, stored_type
from curvoco.engine.scalar.graph import Graph, Node, ancestry
from curvoco.engine.scalar.interpret import Interpreter


class Written:
    """Raises `Unsupported` if the program cannot be written out.

    `state`, `played` and `reported` hold the nodes of each leaf: of the state before some rounds
    and after them, and of its report. `shared` is the numbers, then the rounds' two ends.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.cells = cells = Cells(Graph())
        self.shared = [self._table(aval) for aval in (*program.number_types, INDEX, INDEX)]
        self.state = [cells.inputs(stored_type(aval)) for aval in program.state_types]
        shapes = [stored_type(aval).shape for aval in program.state_types]
        leaves = zip(self.state, program.varying, strict=True)
        self.varying = frozenset(node for nodes, varies in leaves if varies for node in nodes)
        arrays: list[Value] = [*self.shared[:-2], *map(cells.from_columns, self.state, shapes)]

        def outputs(jaxpr: Any, args: list[Value], counted: bool = False) -> list[list[Node]]:
            values = Interpreter(cells).evaluate(jaxpr, args, counted)
            return [cells.columns(cells.of(value)) for value in values]

        play, _ = jaxprs.trace(
            program.play, program.number_types, program.state_types, INDEX, INDEX
        )
        self.played = outputs(play, [*arrays, *self.shared[-2:]], counted=True)
        self.reported = outputs(program.report, arrays)
        roots = jax.tree.leaves([self.played, self.reported])
        self.nodes = ancestry(roots, (), lambda node: node.needs)
        operations = (max(node.size, 1) for node in self.nodes if node.kind == "apply")
        self.work = max(1, sum(operations))  # callers divide by it

    def get_words(self, state: list[Any]) -> list[Array]:
        """The leaves of a state as arrays of their stored dtype. A leaf may be a Python scalar."""
        pairs = zip(state, self.program.state_types, strict=True)
        return [jnp.asarray(jaxprs.words(leaf), stored_type(aval).dtype) for leaf, aval in pairs]

    def _table(self, aval: Any) -> Table:
        stored = stored_type(aval)
        node = self.cells.graph.input(stored.dtype, stored.size if stored.shape else 0)
        return Table(node, stored.shape)
