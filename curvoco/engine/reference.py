"""The `vmap` engine: the program as written, under `jax.vmap`. It runs anything."""

from typing import Any

import jax
from jax import Array

from curvoco.base import jaxprs
from curvoco.base.jax_config import get_optimization_options
from curvoco.engine.lapack import on_one_core
from curvoco.engine.program import Program
from curvoco.engine.protocol import LoopEngine


class VmapEngine(LoopEngine):
    name = "vmap"
    vector_lanes = 1
    pauses_anywhere = True

    def __init__(self, program: Program, optimization_level: int | None = None) -> None:
        self.program = program
        self.work = 200 * program.state_size
        in_cache = max(1, 2**17 // program.state_size)
        self.block_size = min(512, 1 << in_cache.bit_length() - 1)
        self.compiler_options: dict[str, Any] = {}
        if optimization_level is not None:
            self.compiler_options = get_optimization_options(optimization_level)

    def split(self, state: list[Array], lanes: int) -> list[Array]:
        return state

    def play(
        self, numbers: list[Array], state: list[Array], done: Array, stop: Array, lanes: int
    ) -> list[Array]:
        axes = self.program.seed_axes
        play = jax.vmap(self.program.guarded.play, (None, axes, None, None), axes, axis_size=lanes)
        return on_one_core(play, self.program.step)(numbers, state, done, stop)

    def report(self, numbers: list[Array], state: list[Array], lanes: int) -> list[Array]:
        axes = (*[None] * len(numbers), *self.program.seed_axes)
        report = jax.vmap(
            jaxprs.as_function(self.program.guarded.report), axes, -1, axis_size=lanes
        )
        return on_one_core(report, self.program.report)(*numbers, *state)
