"""Check the input, run an engine, label the answer."""

from curvoco.simulation.call import simulate

__all__ = ["simulate"]
