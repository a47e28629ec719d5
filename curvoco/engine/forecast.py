"""Rough models of whether writing a program out saves more in running than it costs in compiling.

Those for a CPU are fitted to the samples of `benchmarks/surface.py`. Only their ratios matter.
"""

from typing import Any

from curvoco.engine.hardware import Hardware
from curvoco.engine.program import Program
from curvoco.engine.scalar import ScalarEngine
from curvoco.engine.sizing import WORK_PER_CORE_SECOND

# On a CPU, in seconds. `vmap` compiles and calls a small kernel for every few equations.
_VMAP_COMPILE, _VMAP_COMPILE_PER_EQUATION = 0.6, 1.6e-3
_SAVED_PER_EQUATION, _SECONDS_PER_OPERATION = 4e-8, 5e-11  # in each round
_VMAP_SLOWDOWN_ON_CPU = 3
_MAX_UNOPTIMIZED_SECONDS = 0.01
# What `scalar` adds. It compiles one function, and LLVM's time grows fast with the loops in that.
_WRITING_PER_ENTRY, _EXTRA_PER_PACK, _EXTRA_PER_CUBED_NODE = 1.7e-5, 8e-4, 3e-10
_NODES_AT_NO_EXTRA = 1150
_CALLS_WITHOUT_LANES, _CUBES_WITHOUT_LANES = 0.3, 0.05  # as shares, with no loop over the seeds
_BENEFIT_OF_DOUBT = 0.2  # of `vmap`'s compiling, since a second call would gain for nothing

# On an accelerator.
_VMAP_SLOWDOWN, _ACCELERATOR_SPEEDUP = 10, 100
_OPERATIONS_COMPILED_AS_FAST_AS_VMAP = 2000
_COMPILE_SECONDS_PER_SQUARED_OPERATION = {"scalar": 1e-6, "kernel": 5e-8}
_LANES_AS_SLOW_AS_ONE = 2**15


def may_repay(program: Program, trajectories: int, rounds: int, hardware: Hardware) -> bool:
    """Before the program is written out, which itself takes a while if its arrays are long."""
    if not hardware.on_cpu:
        return True
    entries = program.extent.entries
    affordable = _affordable(program, entries, trajectories, rounds, hardware)
    return entries * _WRITING_PER_ENTRY <= affordable


def repays(engine: Any, trajectories: int, rounds: int, hardware: Hardware) -> bool:
    nodes, program = len(engine.written.nodes), engine.program
    if hardware.on_cpu:
        share = 1 if _lanes(program, trajectories, hardware) > 1 else _CUBES_WITHOUT_LANES
        packs = sum(node.size > 0 for node in engine.written.nodes)
        cubes = share * max(0, nodes**3 - _NODES_AT_NO_EXTRA**3)
        extra = packs * _EXTRA_PER_PACK + cubes * _EXTRA_PER_CUBED_NODE
        return extra <= _affordable(program, engine.work, trajectories, rounds, hardware)
    extra = nodes**2 - _OPERATIONS_COMPILED_AS_FAST_AS_VMAP**2
    lanes = max(trajectories, _LANES_AS_SLOW_AS_ONE) / _ACCELERATOR_SPEEDUP
    saved = lanes * rounds * engine.work * _VMAP_SLOWDOWN / WORK_PER_CORE_SECOND
    return extra * _COMPILE_SECONDS_PER_SQUARED_OPERATION[engine.name] <= saved


def choose_optimization_level(
    program: Program, trajectories: int, rounds: int, hardware: Hardware
) -> int | None:
    """LLVM's level for a short job on `vmap`, or None for XLA's default.

    Level 1 compiles in 0.6 to 0.8 of the default's time and runs about as fast. Level 0 compiles in
    0.45 of it and runs up to 6 times slower. The margins are wide, because loops within a round
    are not counted and a call may be repeated.
    """
    if not hardware.on_cpu:
        return None
    lanes = _lanes(program, trajectories, hardware)
    calls, entries = program.extent
    operations = _VMAP_SLOWDOWN_ON_CPU * lanes * entries
    running = rounds * (calls * _SAVED_PER_EQUATION + operations * _SECONDS_PER_OPERATION)
    if running < _MAX_UNOPTIMIZED_SECONDS:
        return 0
    return 1 if 2 * running < _compiling_vmap(program) else None


def _affordable(
    program: Program, work: int, trajectories: int, rounds: int, hardware: Hardware
) -> float:
    saved = _saved_running(program, work, trajectories, rounds, hardware)
    return saved + _BENEFIT_OF_DOUBT * _compiling_vmap(program)


def _compiling_vmap(program: Program) -> float:
    return _VMAP_COMPILE + program.extent.equations * _VMAP_COMPILE_PER_EQUATION


def _saved_running(
    program: Program, work: int, trajectories: int, rounds: int, hardware: Hardware
) -> float:
    lanes = _lanes(program, trajectories, hardware)
    share = 1 if lanes > 1 else _CALLS_WITHOUT_LANES
    calls = share * program.extent.equations * _SAVED_PER_EQUATION
    full = ScalarEngine.vector_lanes
    played = max(lanes, full) if 8 * lanes > full else lanes  # by `scalar`, with the idle ones
    saved = (_VMAP_SLOWDOWN_ON_CPU * lanes - played) * work * _SECONDS_PER_OPERATION
    return rounds * (calls + saved)


def _lanes(program: Program, trajectories: int, hardware: Hardware) -> float:
    """The distinct trajectories that each core plays."""
    return max(1, trajectories / hardware.workers) if program.is_random else 1
