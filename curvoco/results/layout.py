"""What every result has."""

from typing import Any

import numpy as np
import xarray as xr

from curvoco.base import checks
from curvoco.results.schema import BY_ROUND, CHECKSUM, FIXED_DIMENSIONS, exceeds_bound


def check_result(result: Any) -> None:
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"result must be a dataset from simulate, got {checks.shown(result)}")
    required = (*BY_ROUND, "horizon", "learner", "round")
    if missing := [name for name in required if name not in result.variables]:
        raise ValueError(
            f"result is not from simulate, or was reduced over a dimension: it has no "
            f"{', '.join(missing)}"
        )


def swept(result: xr.Dataset) -> list[str]:
    """The dimensions that come from a sweep."""
    return [str(name) for name in result.variables["regret"].dims if name not in FIXED_DIMENSIONS]


def get_run_values(result: xr.Dataset, name: str) -> np.ndarray:
    """A variable with the learner and sweep dimensions flattened to one; NaN if it is absent.

    The variable's dimensions must be in the order that `simulate` gives.
    """
    runs = result.variables["horizon"]
    if name not in result.variables:
        return np.full(runs.size, np.nan)
    values = result.variables[name].to_numpy()
    return values.reshape(runs.size, *values.shape[runs.ndim :])


def get_recorded_mask(result: xr.Dataset) -> np.ndarray:
    """By run and round: within the horizon, and not masked by `where` or an outer join."""
    mask = result.variables["round"].to_numpy() <= get_run_values(result, "horizon")[:, None]
    if CHECKSUM in result:  # it is not NaN in a run that is non-finite or unfinished
        regret, checksum = (get_run_values(result, name) for name in ("regret", CHECKSUM))
        mask &= ~(np.isnan(regret) & np.isnan(checksum))
    return mask


class LastRound:
    """Reads variables at each run's last recorded round."""

    def __init__(self, result: xr.Dataset) -> None:
        self._result, mask = result, get_recorded_mask(result)
        self._indices = mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)
        self.exists = mask.any(axis=1)
        self.rounds = result.variables["round"].to_numpy()[self._indices]
        self.is_horizon = self.exists & (self.rounds == get_run_values(result, "horizon"))

    def get_values(self, name: str) -> np.ndarray:
        return get_run_values(self._result, name)[np.arange(len(self.rounds)), ..., self._indices]


def find_violations(result: xr.Dataset) -> dict[str, np.ndarray]:
    """For each name in `VIOLATIONS`, a flag by run."""
    # Stored results may lack `bound_exceeded`, but all have what it is computed from.
    norms = (get_run_values(result, name) for name in ("max_gradient", "lipschitz"))
    infeasible = get_run_values(result, "infeasible") > 0
    return {"infeasible": infeasible, "bound_exceeded": exceeds_bound(*norms)}
