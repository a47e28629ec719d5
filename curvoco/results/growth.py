"""How fast regret grows: within a run, or across the horizons of a sweep of `rounds`."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from curvoco.results.layout import LastRound, get_recorded_mask, get_run_values

_AGREEMENT_RTOL = 1e-6
_AGREEMENT_STDERRS = 4  # the runs of an estimate use different seed counts and control variates


class Growth(NamedTuple):
    """The growth of each run, up to its last recorded round `T`."""

    rates: np.ndarray  # [run, rate], in the order of `RATES`
    indices: np.ndarray  # [run, 3]: of the points nearest `T / 100`, nearest `T / 10`, and at `T`
    crosses_zero: np.ndarray  # between the first and the last of those points


def measure_within_runs(result: xr.Dataset) -> Growth:
    """Along each run's own curve. The indices are of rounds."""
    rounds = np.where(get_recorded_mask(result), result["round"].to_numpy(), np.nan)
    curves = (get_run_values(result, name) for name in ("regret", "rounding"))
    return _measure_curves(rounds, *curves)


def measure_across_horizons(result: xr.Dataset) -> Growth:
    """Along the final regrets of a run and those with shorter horizons. The indices are of runs."""
    last, peers = LastRound(result), _find_horizon_peers(result)
    horizons = np.where(last.is_horizon, last.rounds, np.nan)
    rounds = np.where(horizons[peers] <= horizons[:, None], horizons[peers], np.nan)
    # In a joint sweep that repeats a horizon, the points do not form one curve.
    rounds[(np.diff(np.sort(horizons[peers])) == 0).any(axis=1)] = np.nan
    curves = (last.get_values(name)[peers] for name in ("regret", "rounding"))
    growth = _measure_curves(rounds, *curves)
    return growth._replace(indices=np.take_along_axis(peers, growth.indices, axis=1))


def find_horizon_dependent(result: xr.Dataset) -> np.ndarray:
    """By run: whether the curves of its swept horizons differ at a round that they share."""
    regret, shape = result["regret"].to_numpy(), result["horizon"].shape
    if (axis := _find_horizon_axis(result)) is None:
        return np.zeros(shape, bool).ravel()
    tolerance = result["rounding"].to_numpy() + _AGREEMENT_RTOL * np.abs(regret)
    if "converged" in result:
        tolerance = tolerance + _AGREEMENT_STDERRS * np.nan_to_num(result["stderr"].to_numpy())
    highest = np.fmax.reduce(regret - tolerance, axis, keepdims=True)
    lowest = np.fmin.reduce(regret + tolerance, axis, keepdims=True)
    return np.broadcast_to((highest > lowest).any(axis=-1), shape).ravel()


def combine_rates(across: np.ndarray, within: np.ndarray, is_dependent: np.ndarray) -> np.ndarray:
    """Prefer rates across horizons. A run's own curve fills in only if no horizon changes it.

    The rates are by run and rate, and then optionally by the value and the ends of its interval.
    """
    values = across.reshape(*across.shape[:2], -1)[..., 0]
    uses_within, rates = np.isnan(values) & ~is_dependent[:, None], across.copy()
    rates[uses_within] = within[uses_within]
    return rates


def _find_horizon_axis(result: xr.Dataset) -> int | None:
    dimensions = result["horizon"].dims
    swept = result["rounds"].dims if "rounds" in result.coords else ()
    return dimensions.index(swept[0]) if len(swept) == 1 and swept[0] in dimensions[1:] else None


def _find_horizon_peers(result: xr.Dataset) -> np.ndarray:
    """For each run, the runs that differ from it only along the sweep of `rounds`, and itself."""
    runs = np.arange(result["horizon"].size).reshape(result["horizon"].shape)
    if (axis := _find_horizon_axis(result)) is None:
        return runs.reshape(-1, 1)
    peers = np.expand_dims(np.moveaxis(runs, axis, -1), axis)
    return np.broadcast_to(peers, (*runs.shape, runs.shape[axis])).reshape(runs.size, -1)


def _measure_curves(rounds: np.ndarray, regret: np.ndarray, rounding: np.ndarray) -> Growth:
    """All are by curve and point. A point is absent where `rounds` is NaN."""
    end = np.fmax.reduce(rounds, axis=1, keepdims=True)
    earlier = np.where(rounds < end, rounds, np.inf)
    nearest = [np.abs(np.log(earlier * factor / end)).argmin(axis=1) for factor in (100, 10)]
    indices = np.column_stack([*nearest, (rounds == end).argmax(axis=1)])
    points, values, errors = (
        np.take_along_axis(array, indices, axis=1).T for array in (rounds, regret, rounding)
    )
    in_window = rounds >= points[0, :, None]
    is_negative, is_positive = in_window & (regret < -rounding), in_window & (regret > rounding)
    crosses_zero = is_negative.any(axis=1) & is_positive.any(axis=1)
    earlier_rise, rise = np.diff(values, axis=0)
    has_decades = (points[:2] == points[2] // [[100], [10]]).all(axis=0)
    has_decades &= np.abs(earlier_rise) > 10 * errors[2]
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        span = np.log(points[2] / points[1])
        exponent = np.where(values[1] > errors[1], np.log(values[2] / values[1]) / span, np.nan)
        ratio = np.where(has_decades, rise / earlier_rise, np.nan)
        rates = np.column_stack([exponent, ratio, rise / span])
    rates[crosses_zero, :2] = np.nan
    return Growth(np.where(np.isfinite(rates), rates, np.nan), indices, crosses_zero)
