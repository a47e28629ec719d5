"""An outcome as a labelled dataset."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from curvoco.base.version import RESULT_FORMAT
from curvoco.results.outcome import CLEAN, SUMS, Outcome, RunOutline, Tally
from curvoco.results.provenance import compute_checksum, compute_notion_id
from curvoco.results.schema import BY_ROUND, BY_RUN, CHECKSUM, PROVENANCE, VIOLATIONS, exceeds_bound

CONFIDENCE = 0.95


class Result:
    """An outcome's dataset. Labelling takes a while, so it may be done as the run goes on."""

    def __init__(self, outcome: Outcome, *, partial: bool = False) -> None:
        """A `partial` one also says how many seeds have `finished` each round."""
        self._outcome, outline = outcome, outcome.outline
        grid = tuple(outline.grid)
        sizes = {**outline.grid, "round": len(outline.recorded)}
        self._by_round = {
            name: np.empty(tuple(sizes.values()), np.int64 if name == "finished" else float)
            for name in (*BY_ROUND, *outline.measures, *["finished"] * partial)
        }
        variables: dict[str, Any] = {n: (tuple(sizes), x) for n, x in self._by_round.items()}
        dtypes = dict(BY_RUN)
        if all(run.game_id for run in outline.runs):
            dtypes |= dict.fromkeys((*VIOLATIONS, *PROVENANCE), np.int64)
            variables[CHECKSUM] = tuple(sizes), np.empty(tuple(sizes.values()))
        elif any(tally.infeasible for tally in outcome.tallies):  # a checkpoint without provenance
            dtypes["infeasible"] = np.int64
        self._by_run: dict[str, np.ndarray] = {
            name: np.zeros(tuple(outline.grid.values()), dtype) for name, dtype in dtypes.items()
        }
        for name, values in outcome.per_seed.items():
            if name in (SUMS, CLEAN):
                continue
            point = ("row", "column") if values.ndim == len(grid) + 4 else ("coordinate",)
            variables[name] = ((*grid, "seed", "round", *point)[: values.ndim], values)
        variables |= {name: (grid, values) for name, values in self._by_run.items()}
        counted = {"round": outline.recorded.astype(np.int64), "seed": pd.RangeIndex(outline.seeds)}
        attributes = outline.attributes | {"confidence": CONFIDENCE, "format": RESULT_FORMAT}
        self._dataset = xr.Dataset(variables, outline.coordinates | counted, attributes)

    def filled(self) -> xr.Dataset:
        """The dataset, with the statistics that the outcome has now."""
        outline = self._outcome.outline
        for run, tally in zip(outline.runs, self._outcome.tallies, strict=True):
            own = _collect_run_values(run, tally)
            for name in own.keys() & self._by_run.keys():
                self._by_run[name][run.where] = own[name]
        statistics = _statistics(self._outcome)
        for name, values in self._by_round.items():
            values[...] = statistics[name]
        update_provenance(self._dataset)
        return self._dataset


def update_provenance(result: xr.Dataset) -> None:
    """Recompute `notion_id` and the checksum in place, once the statistics are final."""
    if CHECKSUM in result:
        result.variables["notion_id"].data[...] = compute_notion_id(result.attrs)
        result.variables[CHECKSUM].data[...] = compute_checksum(result.variables)


def _collect_run_values(run: RunOutline, tally: Tally) -> dict[str, Any]:
    return {
        "horizon": run.horizon,
        "game_id": run.game_id,
        "seeds": tally.seeds[-1],
        "non_finite": tally.non_finite,
        "lipschitz": tally.lipschitz,
        "max_gradient": tally.max_gradient,
        "infeasible": tally.infeasible > 0,
        "bound_exceeded": exceeds_bound(tally.max_gradient, tally.lipschitz),
    }


def widened(mean: Any, below: Any, above: Any, rounding: Any, measures: Any) -> tuple[Any, Any]:
    """The ends of an interval, with the errors that do not average out over seeds."""
    lower = mean - np.hypot(below, rounding) - measures.get("overfit", 0)
    # A better comparator would raise the regret.
    return lower, mean + np.hypot(above, rounding) + measures.get("gap", 0)


def _statistics(outcome: Outcome) -> dict[str, np.ndarray]:
    outline = outcome.outline
    shape = (*outline.grid.values(), len(outline.recorded))
    (mean, squares, rounding), seeds = np.full((3, *shape), np.nan), np.zeros(shape)
    measures = {name: np.full(shape, np.nan) for name in outline.measures}
    for run, tally in zip(outline.runs, outcome.tallies, strict=True):
        reached = slice(outline.reached(run.horizon))
        place = (*run.where, reached)
        seeds[place], mean[place] = tally.seeds[reached], tally.mean[reached]
        squares[place] = tally.squares[reached]
        for values, measured in zip(measures.values(), tally.measures, strict=True):
            values[place] = np.where(tally.seeds, measured, np.nan)[reached]
        rounding[place] = outline.rounding(run, tally)[reached]
    mean[np.isinf(mean) | (seeds == 0)] = np.nan
    stderr = np.sqrt(squares / np.where(seeds > 1, seeds * (seeds - 1), np.nan))
    alike = seeds.min() == seeds.max()  # the quantile is slow to work out
    width = stdtrit((seeds.max() if alike else seeds) - 1, (1 + CONFIDENCE) / 2)
    lower, upper = widened(mean, width * stderr, width * stderr, rounding, measures)
    interval = {"lower": lower, "upper": upper, "rounding": rounding}
    return {**measures, "regret": mean, "stderr": stderr, **interval, "finished": seeds}
