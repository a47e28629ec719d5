"""A finished pursuit as a dataset, with a warning for each run that fell short."""

import warnings

import numpy as np
import xarray as xr

from curvoco.estimation.pursuit import Pursuit
from curvoco.results import growth, paired
from curvoco.results.dataset import Result, update_provenance
from curvoco.results.schema import BY_ESTIMATED_RUN, GROWTH, decades
from curvoco.simulation.plan import Plan
from curvoco.simulation.troubles import likewise, warn_of_troubles


def labelled(asked: Plan, pursuit: Pursuit) -> xr.Dataset:
    """It has the rounds that were `asked` for, and each horizon."""
    outline, confidence = pursuit.outcome.outline, pursuit.goal.confidence
    plain = Result(pursuit.outcome).filled()
    dims, shape, slack = list(outline.grid), tuple(outline.grid.values()), paired.slack(plain)
    curves = [plain.variables[name].to_numpy() for name in ("regret", "stderr", "lower", "upper")]
    runs = np.empty(shape, int)
    for i, (run, sample) in enumerate(zip(outline.runs, pursuit.samples, strict=True)):
        runs[run.where] = i
        for values, estimated in zip(curves, pursuit.curve(i), strict=True):
            values[*run.where, : len(sample.stops)] = estimated
    indices = range(len(outline.runs))
    by_run = {
        "converged": [pursuit.goal.is_met(pursuit.standing(i)) for i in indices],
        "seeds": [sample.seeds for sample in pursuit.samples],
        "variance_cut": [pursuit.variance_cut(i) for i in indices],
    }
    plain = plain.assign(
        {name: (dims, np.array(x, BY_ESTIMATED_RUN[name])[runs]) for name, x in by_run.items()}
    )
    rates = _estimate_rates(plain, pursuit, runs.ravel(), slack.ravel()).reshape(*shape, -1)
    finals = [sample.at_decades()[:, -1] for sample in pursuit.samples]
    added = paired.differences(lambda place: finals[runs[place]], slack, dims[1:], confidence)
    added |= {name: (dims, rates[..., i]) for i, name in enumerate(GROWTH)}
    warn_of_troubles(pursuit.plan, pursuit.outcome)
    _warn_of_shortfalls(pursuit)
    shown = np.union1d(asked.recorded, [run.horizon for run in outline.runs])
    result = plain.drop_vars("seed").isel(round=np.searchsorted(outline.recorded, shown))
    result = result.assign(added | {"versus": outline.coordinates["learner"][1]})
    result = result.assign_attrs(confidence=confidence)
    update_provenance(result)
    return result


def _estimate_rates(
    result: xr.Dataset, pursuit: Pursuit, runs: np.ndarray, slack: np.ndarray
) -> np.ndarray:
    """The rates with their intervals. `runs` and `slack` are by flat index in the result's grid."""
    confidence, horizons = pursuit.goal.confidence, result["horizon"].to_numpy().ravel()
    samples = [pursuit.samples[run].at_decades() for run in runs]
    across, within = growth.measure_across_horizons(result), growth.measure_within_runs(result)
    across_rates, within_rates = np.full((2, *across.rates.shape, 3), np.nan)
    for i, peers in enumerate(across.indices):
        within_rates[i] = paired.growth(decades(horizons[i]), samples[i], slack[i], confidence)
        if not np.isnan(across.rates[i]).all():
            finals = paired.stack_samples([samples[peer][:, -1] for peer in peers])
            peer_slack = slack[peers].max()
            across_rates[i] = paired.growth(horizons[peers], finals, peer_slack, confidence)
    across_rates[np.isnan(across.rates)] = within_rates[np.isnan(within.rates)] = np.nan
    return growth.combine_rates(across_rates, within_rates, growth.find_horizon_dependent(result))


def _warn_of_shortfalls(pursuit: Pursuit) -> None:
    goal = pursuit.goal
    found: dict[str, list[str]] = {}
    for i, run in enumerate(pursuit.plan.runs):
        now = pursuit.standing(i)
        if goal.is_met(now) or np.isnan(now.regret):
            continue
        if abs(now.regret) <= now.margin and not goal.atol:
            advice = "If it is near zero, give atol"
        elif goal.is_out_of_reach(now):
            advice = "More seeds cannot help: see the result's rounding, gap and overfit"
        else:
            advice = "Raise max_seeds, rtol or atol"
        cap = "max_seeds = " if now.seeds == goal.max_seeds else ""
        found.setdefault(run.learner, []).append(
            f"{run.title} did not converge: after {cap}{now.seeds:,}{' seeds' * (not cap)} its "
            f"regret is {now.regret:.5g} +- {now.margin:.3g}, and the tolerance is "
            f"{goal.tolerance(now.regret):.3g}. {advice}"
        )
    for first, *rest in found.values():
        warnings.warn(first + likewise(len(rest)), RuntimeWarning, stacklevel=4)
