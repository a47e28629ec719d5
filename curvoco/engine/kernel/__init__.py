"""The `kernel` engine: the whole loop over rounds in one Mosaic GPU kernel.

It starts from the scalar engine's graph. `arithmetic` writes each node as instructions for one
thread, `teams` spreads long axes over neighbouring threads, and `emit` follows the graph's loops
and branches. A trajectory stays in registers from one round to the next.
"""

from curvoco.engine.kernel.engine import KernelEngine

__all__ = ["KernelEngine"]
