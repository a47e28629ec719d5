"""A result as a table."""

import os
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from curvoco.results import growth
from curvoco.results.files import replacing
from curvoco.results.layout import LastRound, find_violations, get_run_values, swept
from curvoco.results.schema import GROWTH, RATES
from curvoco.results.selection import validate_selection

_FORMULA_MARKS = ("=", "+", "-", "@")


def summary(result: xr.Dataset) -> pd.DataFrame:
    """A row for each learner and sweep point, at the last recorded round `T` of its run.

    `regret`, `stderr`, `lower` and `upper` are the mean, its standard error and its interval.
    `growth` is the exponent `e` of a regret that grows like `T^e`, measured from the recorded
    round nearest `T / 10`. `decade_ratio` is the rise over the last decade of rounds divided by
    the rise over the one before: 1 for `ln T`, and 3.16 for `sqrt(T)`. It is NaN where
    rounding could move it by more than 0.1. Both are NaN if the regret changes sign from `T / 100`
    on. In a sweep of "rounds", they are measured across the horizons.

    The columns `infeasible` and `bound_exceeded` are added if any run has that violation.

    For a result of `estimate` it also has the `seeds`, whether the run `converged`, the `slope`
    against `ln T` over the last decade, and an interval for each of the three rates.
    """
    result = validate_selection(result)
    grid, last = ["learner", *swept(result)], LastRound(result)
    table = {"round": last.rounds}
    table |= {name: last.get_values(name) for name in ("regret", "stderr", "lower", "upper")}
    table |= _tabulate_rates(result, last)
    table |= {name: flags for name, flags in find_violations(result).items() if flags.any()}
    index = pd.MultiIndex.from_product([result[name].to_numpy() for name in grid], names=grid)
    return pd.DataFrame(table, index if len(grid) > 1 else index.get_level_values(0))


def _tabulate_rates(result: xr.Dataset, last: LastRound) -> dict[str, np.ndarray]:
    across, within = growth.measure_across_horizons(result), growth.measure_within_runs(result)
    is_dependent = growth.find_horizon_dependent(result)
    rates = growth.combine_rates(across.rates, within.rates, is_dependent)
    if "converged" not in result:
        return dict(zip(RATES[:2], rates.T, strict=False))
    columns = {name: get_run_values(result, name) for name in ("seeds", "converged")}
    stored = np.column_stack([get_run_values(result, name) for name in GROWTH])
    stored = stored.reshape(*rates.shape, -1)
    # The stored rates and intervals hold at the horizon, and for the horizons that were swept.
    is_stale = is_dependent[:, None] & ~np.isclose(stored[..., 0], rates)
    is_stale &= ~np.isnan(stored[..., 0])
    is_stale |= (~last.is_horizon | np.isnan(columns["converged"]))[:, None]
    is_stale[:, :2] |= np.where(is_dependent, across.crosses_zero, within.crosses_zero)[:, None]
    stored[is_stale] = np.nan
    stored[is_stale, 0] = rates[is_stale]
    return columns | dict(zip(GROWTH, stored.reshape(len(rates), -1).T, strict=True))


def write_csv(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table so that a spreadsheet shows its text as text."""
    with replacing(path) as draft:
        table.reset_index().map(_as_text).to_csv(draft, index=False, encoding="utf-8")


def _as_text(cell: Any) -> Any:
    formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_MARKS)
    return f"'{cell}" if formula else cell
