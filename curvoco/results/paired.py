"""Intervals from shared draws: between two learners, and between two rounds of one."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from curvoco.results.intervals import (
    Interval,
    influences_of,
    interval,
    mean_interval,
    powers,
    ratio_interval,
)
from curvoco.results.layout import swept
from curvoco.results.schema import DIFFERENCE, ERROR_TERMS


def slack(result: xr.Dataset) -> np.ndarray:
    """For each run, the most that its regret may be off however many seeds there are."""
    dims = "learner", *swept(result), "round"
    parts = [result.variables[name] for name in ERROR_TERMS if name in result]
    return np.nansum([part.transpose(*dims).to_numpy() for part in parts], axis=0).max(axis=-1)


def differences(
    finals: Callable[[Any], np.ndarray], slacks: np.ndarray, sweep: list[str], confidence: float
) -> dict[str, Any]:
    """The variables of `DIFFERENCE`, given the seeds' final regrets at each place in the grid."""
    values = np.zeros((3, len(slacks), *slacks.shape))
    for a, b in itertools.combinations(range(len(slacks)), 2):
        for point in np.ndindex(slacks.shape[1:]):
            first, second = (a, *point), (b, *point)
            total_slack = slacks[first] + slacks[second]
            ends = estimate_difference(finals(first), finals(second), total_slack, confidence)
            values[(..., a, b) + point], values[(..., b, a) + point] = ends, -ends[[0, 2, 1]]
    dims = "learner", "versus", *sweep
    return {name: (dims, ends) for name, ends in zip(DIFFERENCE, values, strict=True)}


def estimate_difference(a: np.ndarray, b: np.ndarray, slack: Any, confidence: float) -> np.ndarray:
    """The difference of two means and the ends of its interval, from samples paired by index.

    Seeds that only one has played add to its precision, but spoil the pairing of like runs.
    """
    shared = min(len(a), len(b))
    with np.errstate(invalid="ignore", over="ignore"):
        paired = mean_interval(a[:shared].astype(float) - b[:shared], confidence)
        if len(a) == len(b):
            return _loosened(paired, slack)
        (mean_a, of_a), (mean_b, of_b) = influences_of(a), influences_of(b)
        influences = np.concatenate([of_a[:shared] - of_b[:shared], of_a[shared:], -of_b[shared:]])
        whole = interval(mean_a - mean_b, powers(influences), shared, confidence)
    return _loosened(paired if paired.stderr < whole.stderr else whole, slack)


def stack_samples(samples: list[np.ndarray]) -> np.ndarray:
    """Samples of different lengths as columns, with each one's mean and influences unchanged."""
    count = max(map(len, samples))
    with np.errstate(invalid="ignore", over="ignore"):
        return np.column_stack(
            [
                mean + count * np.pad(influences, (0, count - len(influences)))
                for mean, influences in map(influences_of, samples)
            ]
        )


def growth(rounds: np.ndarray, regrets: np.ndarray, slack: float, confidence: float) -> np.ndarray:
    """`RATES` with their intervals, from each seed's regrets at `T / 100`, `T / 10` and `T`."""
    (early, middle, last), rates = regrets.T, np.full((3, 3), np.nan)

    def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
        found, size = ratio_interval(top, bottom, confidence), abs(bottom.mean())
        ends = _loosened(found, slack * (1 + abs(found.value)) / size)
        return ends if size > 10 * slack else np.full(3, np.nan)

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if span := np.log(rounds[2] / rounds[1]):
            if min(middle.mean(), last.mean()) > 0:
                rates[0] = np.log(np.maximum(ratio(last, middle), 0)) / span
            rates[2] = _loosened(mean_interval(last - middle, confidence), slack) / span
        if rounds[2] >= 100:
            rates[1] = ratio(last - middle, middle - early)
    return rates


def _loosened(found: Interval, slack: Any) -> np.ndarray:
    return np.array([found.value, found.lower - slack, found.upper + slack])
