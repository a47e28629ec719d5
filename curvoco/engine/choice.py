"""Which engine runs a program. That depends on the job and the hardware, never on earlier calls."""

from curvoco.base.fallback import format_error
from curvoco.engine.caches import cache_by_program
from curvoco.engine.forecast import choose_optimization_level, may_repay, repays
from curvoco.engine.hardware import Hardware
from curvoco.engine.program import Program
from curvoco.engine.protocol import Engine
from curvoco.engine.reference import VmapEngine
from curvoco.engine.scalar import ScalarEngine, Unsupported, Written

ENGINES = ("auto", "kernel", "scalar", "vmap")


class CannotRun(ValueError):
    """The engine that was named cannot run the job."""


def choose(
    name: str,
    program: Program,
    trajectories: int,
    rounds: int,
    hardware: Hardware,
    failures: dict[Program, str],
) -> Engine:
    """The named engine, or for "auto" the first that can run the job and repays its compiling.

    `failures` says why an engine failed on a program, and gets an entry if one cannot be built.
    Such a program runs on `vmap`, because the other two engines are built from one graph.
    """
    vmap = vmap_engine(program, choose_optimization_level(program, trajectories, rounds, hardware))
    if name == "auto" and not may_repay(program, trajectories, rounds, hardware):
        return vmap
    for candidate in ("kernel", "scalar") if name == "auto" else {name} - {"vmap"}:
        try:
            engine = failures.get(program) or _build_engine(candidate, program, hardware)
        except Exception as error:
            engine = failures[program] = f"{candidate!r} cannot be built ({format_error(error)})"
        if isinstance(engine, str):
            if name != "auto":
                raise CannotRun(f"engine {name!r} cannot run this: {engine}. Use 'auto' or 'vmap'")
        elif name != "auto" or repays(engine, trajectories, rounds, hardware):
            return engine
    return vmap


def _build_engine(name: str, program: Program, hardware: Hardware) -> Engine | str:
    """The engine, or the reason why it does not support the program or the hardware."""
    if name == "kernel" and not hardware.runs_kernels:
        return f"it needs an NVIDIA GPU from Hopper on, and JAX has only this {hardware.backend}"
    return _build_graph_engine(name, program, hardware.on_cpu)


@cache_by_program
def _build_graph_engine(name: str, program: Program, on_cpu: bool) -> Engine | str:
    try:
        if name == "scalar":
            return ScalarEngine(Written(program), on_cpu)
        from curvoco.engine.kernel import KernelEngine  # Mosaic takes a while to import

        return KernelEngine(Written(program))
    except Unsupported as reason:
        return str(reason)


vmap_engine = cache_by_program(VmapEngine)
