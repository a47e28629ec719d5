"""What projections cost on this machine, and how accurate they are."""

from curvoco.costs.call import projection_costs
from curvoco.costs.families import FAMILIES
from curvoco.costs.operations import OPERATIONS

__all__ = ["FAMILIES", "OPERATIONS", "projection_costs"]
