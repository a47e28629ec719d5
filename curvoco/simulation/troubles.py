"""Tell the user when a run's numbers do not mean what they seem to."""

import warnings
from collections.abc import Iterator

import numpy as np

from curvoco.results.outcome import Outcome, Outline, RunOutline, Tally
from curvoco.results.schema import exceeds_bound
from curvoco.simulation.plan import Plan

_NOTABLE_SHARE = 0.05  # of the regret or, if that is near zero, of the larger of these two:
_ROUNDING_MULTIPLE = 100
_SOLVER_RTOL = 1e-9  # relative to one round's loss


def warn_of_troubles(plan: Plan, outcome: Outcome) -> None:
    """One warning for each learner and kind of trouble, about the sweep point where it is worst."""
    found: dict[tuple[str, str], list[tuple[float, str]]] = {}
    outline = outcome.outline
    for run, run_outline, tally in zip(plan.runs, outline.runs, outcome.tallies, strict=True):
        for kind, severity, message in _troubles(outline, run_outline, tally):
            found.setdefault((run.learner, kind), []).append((severity, f"{run.title} {message}"))
    for cases in found.values():
        warnings.warn(max(cases)[1] + likewise(len(cases) - 1), RuntimeWarning, stacklevel=4)


def likewise(others: int) -> str:
    return f" (likewise at {others} more sweep points)" if others else ""


def _troubles(outline: Outline, run: RunOutline, tally: Tally) -> Iterator[tuple[str, float, str]]:
    if tally.non_finite:
        share = f"{tally.non_finite:.0f} of {tally.seeds[-1]:.0f} trajectories"
        yield (
            "finite",
            float(tally.non_finite),
            f"turned non-finite in {share}, so its mean regret is NaN",
        )
    if exceeds_bound(tally.max_gradient, tally.lipschitz):
        message = (
            f"saw a gradient of norm {tally.max_gradient:.6g}, above the stated lipschitz of "
            f"{tally.lipschitz:.6g}, so its guarantees do not hold"
        )
        yield "lipschitz", float(tally.max_gradient), message
    last = dict(zip(outline.measures, tally.measures[:, -1], strict=True))
    rounding_floor = _ROUNDING_MULTIPLE * outline.rounding(run, tally)[-1]
    solver_floor = _SOLVER_RTOL * tally.max_gradient * run.reach
    notable = _NOTABLE_SHARE * max(abs(tally.mean[-1]), rounding_floor, solver_floor)
    if (gap := last.get("gap", 0)) > notable:
        message = f"may have {gap:.3g} more regret: its comparator is certified only to that"
        yield "gap", float(gap), message
    stderr = np.sqrt(tally.squares[-1]) / tally.seeds[-1]
    if (overfit := last.get("overfit", 0)) > max(notable, 4 * stderr):
        message = (
            f"may have {overfit:.3g} less regret: too few seeds share a mean loss to fit its "
            "comparator. Use more seeds, regret='clean', or a named comparator"
        )
        yield "overfit", float(overfit), message
    if tally.infeasible:
        yield "feasible", 0, "chose points outside the domain, so its regret is not comparable"
