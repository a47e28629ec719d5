"""Pictures of results, of sets, and of what projections cost."""

from curvoco.plot.costs import projection_costs
from curvoco.plot.curves import regret
from curvoco.plot.plane import geometry

__all__ = ["geometry", "projection_costs", "regret"]
