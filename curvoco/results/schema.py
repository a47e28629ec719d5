"""The names of a result's variables, and the rounds that its rates rest on."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

_ENDS = ("", "_lower", "_upper")
DIFFERENCE = tuple(f"difference{end}" for end in _ENDS)
RATES = ("growth", "decade_ratio", "slope")
GROWTH = tuple(f"{rate}{end}" for rate in RATES for end in _ENDS)

BY_ROUND = ("regret", "stderr", "lower", "upper", "rounding")
BY_RUN = {"horizon": np.int64, "non_finite": np.int64, "lipschitz": float, "max_gradient": float}
BY_ESTIMATED_RUN = {"converged": bool, "seeds": np.int64, "variance_cut": float}
BY_ESTIMATED_RUN |= dict.fromkeys(GROWTH, float)
PROVENANCE = ("seeds", "game_id", "notion_id")
VIOLATIONS = ("infeasible", "bound_exceeded")
CHECKSUM = "statistics_checksum"
FIXED_DIMENSIONS = ("learner", "versus", "seed", "round", "coordinate", "row", "column")
RESERVED = (
    *BY_ROUND,
    *BY_RUN,
    *PROVENANCE,
    *VIOLATIONS,
    *DIFFERENCE,
    CHECKSUM,
    *("converged", "final", "finished", "curves", "decisions", "gradients"),
    *FIXED_DIMENSIONS,
)
COMPARATOR_ERRORS = ("gap", "overfit")  # measures that widen the interval
ERROR_TERMS = ("rounding", *COMPARATOR_ERRORS)  # they do not average out over seeds

_BOUND_RTOL = 1e-5  # a gradient norm this close to the bound is on it
# HDF5 reads "/" and "." as paths, NetCDF-4 owns the prefix, and UTF-8 cannot encode surrogates.
_UNSTORABLE_NAME = re.compile(r"^\.?$|^_nc4_non_coord_|[/\x00-\x1f\ud800-\udfff]")


def validate_measure_names(names: Iterable[Any], taken: Collection[str]) -> None:
    """Check an environment's measure names against `RESERVED`, `taken` and NetCDF's rules."""
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"the keys of env.measures must be strings, got {name!r}")
        if name in (*RESERVED, *COMPARATOR_ERRORS, *taken):
            raise ValueError(
                f"env.measures gives {name!r}, which already has a meaning in a result; rename it"
            )
        if _UNSTORABLE_NAME.search(name):
            raise ValueError(
                f"env.measures gives {name!r}, which is not a valid NetCDF variable name; use a "
                "non-empty name without '/' or control characters"
            )


def exceeds_bound(max_gradient: Any, lipschitz: Any) -> Any:
    return max_gradient > lipschitz * (1 + _BOUND_RTOL)


def decades(horizon: int) -> np.ndarray:
    """The rounds that growth is measured between."""
    return np.maximum(horizon // np.array([100, 10, 1], np.int32), 1)
