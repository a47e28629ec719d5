"""Whether two engines have played the same trajectories."""

from typing import Any

import jax
import numpy as np

from curvoco.base.pytrees import replaced
from curvoco.game import Report
from curvoco.simulation.plan import Plan

_TOLERANCE = {"float32": 1e-3, "float64": 1e-8}  # as a share of the largest number of its kind
_ERROR_MULTIPLE = 4


def agree(plan: Plan, run: int, rounds: int, played: Report, expected: Report) -> bool:
    """Compare the reports of some seeds of a run, from its first `rounds` rounds."""
    # A regret that is truly zero reads as rounding, which is all that its size would allow for.
    # Two solvers may stop at different points, each within its gap.
    error = _ERROR_MULTIPLE * sum(map(_largest, expected.errors.values()))

    def close(mine: np.ndarray, theirs: np.ndarray) -> bool:
        allowed = _TOLERANCE[plan.dtype.name] * _largest(theirs)
        allowed += error if theirs is expected.regret else 0
        return np.allclose(mine, theirs, rtol=0, atol=allowed, equal_nan=True)

    compared = (replaced(report, errors={}) for report in (played, expected))
    return jax.tree.all(jax.tree.map(close, *compared))


def _largest(values: Any) -> float:
    return float(np.max(np.abs(values), initial=0, where=np.isfinite(values)))
