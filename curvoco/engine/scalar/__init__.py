"""The `scalar` engine: the program re-traced so that its small axes are gone.

`vmap` keeps a trajectory's small arrays, and XLA then spends its time on slices, transposes and
reductions of length two. Here `interpret` turns a jaxpr into a `graph` of operations on single
numbers, and `emit` writes each of those as one vector operation over the seeds.
"""

from curvoco.engine.scalar.engine import ScalarEngine
from curvoco.engine.scalar.graph import Unsupported
from curvoco.engine.scalar.written import Written

__all__ = ["ScalarEngine", "Unsupported", "Written"]
