"""Run one step function over many seeds, fast. Knows no learner, set or loss."""

from curvoco.engine.choice import ENGINES, CannotRun
from curvoco.engine.cores import in_order
from curvoco.engine.hardware import Hardware, core_count, host_memory, local_hardware
from curvoco.engine.program import Program
from curvoco.engine.runner import Chunk, Position, Runner
from curvoco.engine.schedule import Batch, Job, Shift
from curvoco.engine.tracer import Process, Tracer
from curvoco.engine.trust import trusted_schedule

__all__ = [
    "ENGINES",
    "Batch",
    "CannotRun",
    "Chunk",
    "Hardware",
    "Job",
    "Position",
    "Process",
    "Program",
    "Runner",
    "Shift",
    "Tracer",
    "core_count",
    "host_memory",
    "in_order",
    "local_hardware",
    "trusted_schedule",
]
