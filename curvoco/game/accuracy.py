"""Whether the numerical errors of a float32 run are small beside its regret."""

from typing import Any

import numpy as np

# `rounding` is a bound, over ten times the errors that were measured, and the gap of a solver that
# has converged is of the same kind. So this admits an error of about 5e-4 of the regret.
_MAX_RELATIVE_ERROR = 5e-3
_REPLAY_RTOL, _ERROR_MULTIPLE = 1e-3, 4
# Products of two such numbers, summed over the rounds of a float32 run, stay within its range.
FLOAT32_SCALES = (1e-12, 1e12)


def is_accurate(regret: Any, error: Any, max_gradient: Any) -> bool:
    """`regret` and its bound `error` are by round. A value that is not finite is not accurate."""
    in_range = FLOAT32_SCALES[0] <= max_gradient <= FLOAT32_SCALES[1]
    return bool(in_range and np.max(error) <= _MAX_RELATIVE_ERROR * np.max(np.abs(regret)) < np.inf)


def matches_replay(regret: Any, replayed: Any, regret_scale: Any, error: Any) -> bool:
    """Whether a float32 `regret` with the error bound `error` agrees with its float64 replay."""
    tolerance = _REPLAY_RTOL * regret_scale + _ERROR_MULTIPLE * error
    return bool(np.all(np.abs(replayed - regret) <= tolerance))
