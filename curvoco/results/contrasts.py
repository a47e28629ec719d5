"""Pairwise comparison of the learners in a result."""

import itertools

import numpy as np
import pandas as pd
import xarray as xr

from curvoco.results.dataset import CONFIDENCE
from curvoco.results.layout import LastRound, find_violations, get_run_values, swept
from curvoco.results.paired import estimate_difference
from curvoco.results.schema import DIFFERENCE, ERROR_TERMS
from curvoco.results.selection import matches_statistics, validate_selection


def compare(result: xr.Dataset) -> pd.DataFrame:
    """Is one learner better than another? A row for each pair at each sweep point.

    `difference` is the regret of `learner` less that of `versus` at their last recorded round, as
    in `summary`. Its interval `lower` to `upper` uses their shared draws at the horizon, and at
    any round with `keep="curves"`. Elsewhere it combines their two intervals, which is wider. Each
    interval has the result's confidence on its own.

    `better` names the one with less regret, or is "undecided" if the interval holds zero. It is
    "not comparable (infeasible)" if either left the domain. The name is followed by
    "(bound exceeded)" if either saw a gradient above `lipschitz`.
    """
    result = validate_selection(result)
    learners, sweep = result["learner"].to_numpy().tolist(), swept(result)
    if len(learners) < 2:
        raise ValueError("compare needs a result with at least two learners")
    if not (index := result.indexes["learner"]).is_unique:
        raise ValueError(
            "compare needs distinct learner names, but result has "
            f"{index[index.duplicated()][0]!r} more than once; rename them with assign_coords"
        )
    points = list(itertools.product(*(result[name].to_numpy() for name in sweep)))
    comparison, keys, rows = _Comparison(result), [], []
    for pair in itertools.combinations(range(len(learners)), 2):
        for offset, point in enumerate(points):
            keys.append((*(learners[i] for i in pair), *point))
            rows.append(comparison.compute_row(*(i * len(points) + offset for i in pair)))
    index = pd.MultiIndex.from_tuples(keys, names=["learner", "versus", *sweep])
    return pd.DataFrame(rows, index, ["difference", "lower", "upper", "better"])


class _Comparison:
    """Compares two runs, given by their flat indices in the result's grid."""

    def __init__(self, result: xr.Dataset) -> None:
        last = self._last = LastRound(result)
        self._confidence = result.attrs.get("confidence", CONFIDENCE)
        self._names = np.repeat(result["learner"].to_numpy(), result["horizon"][0].size).tolist()
        self._game_ids, self._violations = (
            get_run_values(result, "game_id"),
            find_violations(result),
        )
        self._regret, self._stderr, self._lower, self._upper = map(
            last.get_values, ("regret", "stderr", "lower", "upper")
        )
        self._slack = np.nansum([last.get_values(n) for n in ERROR_TERMS if n in result], axis=0)
        sources = [get_run_values(result, "final")] if "final" in result else []
        sources = [np.where(last.is_horizon[:, None], finals, np.nan) for finals in sources]
        sources += [last.get_values("curves")] if "curves" in result else []
        self._samples = [self._select_samples(sources, run) for run in range(len(self._names))]
        self._versus: dict[str, int] = {}  # each learner's column in the stored differences
        if all(name in result for name in DIFFERENCE):
            self._stored = np.stack([get_run_values(result, name) for name in DIFFERENCE], axis=-1)
            self._versus = {name: i for i, name in enumerate(result["versus"].to_numpy().tolist())}

    def compute_row(self, a: int, b: int) -> tuple[float, float, float, str]:
        self._validate_pair(a, b)
        difference, lower, upper = self._estimate_difference(a, b)
        if self._violations["infeasible"][[a, b]].any():
            better = "not comparable (infeasible)"
        elif upper < 0 or lower > 0:
            better = self._names[a if upper < 0 else b]
            if self._violations["bound_exceeded"][[a, b]].any():
                better = f"{better} (bound exceeded)"
        else:
            better = "undecided"
        return difference, lower, upper, better

    def _select_samples(self, sources: list[np.ndarray], run: int) -> np.ndarray | None:
        """Each seed's regret at the run's last round, if the result has it."""
        statistics = self._regret[run], self._stderr[run]
        return next((x[run] for x in sources if matches_statistics(x[run], *statistics)), None)

    def _validate_pair(self, a: int, b: int) -> None:
        pair, rounds = f"{self._names[a]!r} with {self._names[b]!r}", self._last.rounds
        if abs(self._game_ids[a] - self._game_ids[b]) > 0:  # a stored result may lack the variable
            raise ValueError(
                f"cannot compare {pair}: their game_id differs, so they played different games "
                "(another env, domain or comparator)"
            )
        if self._last.exists[[a, b]].all() and rounds[a] != rounds[b]:
            raise ValueError(
                f"cannot compare {pair}: their horizons or last recorded rounds differ "
                f"({rounds[a]} and {rounds[b]}); select a common round with sel(round=[...])"
            )

    def _estimate_difference(self, a: int, b: int) -> np.ndarray:
        if (stored := self._get_stored_difference(a, b)) is not None:
            return stored
        first, second = self._samples[a], self._samples[b]
        if first is None or second is None:
            # The standard error of a difference is at most the sum of the two, at any correlation.
            ends = self._lower[a] - self._upper[b], self._upper[a] - self._lower[b]
            return np.array([self._regret[a] - self._regret[b], *ends])
        shared_first = np.argsort(np.isnan(first) | np.isnan(second), kind="stable")
        first, second = (x[~np.isnan(x)] for x in (first[shared_first], second[shared_first]))
        return estimate_difference(first, second, self._slack[[a, b]].sum(), self._confidence)

    def _get_stored_difference(self, a: int, b: int) -> np.ndarray | None:
        """That of `estimate`, if it is for these two runs and their last round."""
        names = self._names[a], self._names[b]
        if not (self._last.is_horizon[[a, b]].all() and self._versus.keys() >= {*names}):
            return None
        column_a, column_b = (self._versus[name] for name in names)
        forward, backward = self._stored[a, column_b], self._stored[b, column_a]
        # Runs from different calls or sweep points, or under other names, break the antisymmetry.
        is_antisymmetric = forward[0] == -backward[0] and not self._stored[a, column_a].any()
        return forward if is_antisymmetric else None
