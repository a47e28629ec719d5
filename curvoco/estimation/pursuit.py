"""The stopping rule: play, look at each interval, and play on where it is too wide."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from curvoco.base import checks
from curvoco.base.progress_bar import create_progress_bar
from curvoco.base.pytrees import replaced
from curvoco.base.x64 import switch_x64
from curvoco.engine.cluster import Peers
from curvoco.estimation.controls import stretch_ends
from curvoco.estimation.goal import FIRST_SEEDS, Goal, Standing
from curvoco.estimation.installments import Installments
from curvoco.estimation.sample import Sample
from curvoco.game.regret import LUCK
from curvoco.results.dataset import widened
from curvoco.results.intervals import Interval
from curvoco.results.outcome import Outcome
from curvoco.results.schema import decades
from curvoco.simulation.plan import Plan, check_work
from curvoco.simulation.shared_comparator import fits_each_seed

MAX_RECORDED = 100_000

_ROUNDING_SHARE = 1 / 3  # of the tolerance. Past it, float64 costs less than the extra seeds
_SECONDS_WORTH_COMPILING = 0.1


def pursue(plan: Plan, goal: Goal, controlled: bool, peers: Peers) -> "Pursuit":
    """Play until every run has met the goal or cannot. The plan may be widened to that end."""
    checks.whole("the length of record", len(plan.recorded), 1, MAX_RECORDED)
    check_work(plan, goal.max_seeds, "max_seeds")
    settings = dataclasses.asdict(goal) | {"control_variates": controlled}
    description = {k: v for k, v in plan.description.items() if k not in ("seeds", "keep")}
    horizons = {run.game.rounds for run in plan.runs}
    marks = [part(horizon) for horizon in horizons for part in (stretch_ends, decades)]
    plan = dataclasses.replace(
        plan,
        recorded=np.unique(np.concatenate([plan.recorded, *marks])),
        seeds=min(FIRST_SEEDS, goal.max_seeds),
        keep=("curves",),
        description=description | settings,
    )
    lucky = set(range(len(plan.runs)) if controlled else ())
    while True:
        with switch_x64(plan.dtype == np.float64):
            pursuit = Pursuit(_keeping_luck(plan, lucky), goal, peers)
            pursuit.play(plan.seeds)
            pursuit.requires_float64 |= plan.may_widen and pursuit.needs_digits()
            if not pursuit.requires_float64:
                pursuit.drop_idle_luck()
            while not (misled := pursuit.misled()) and (seeds := pursuit.next_installment()):
                pursuit.play(seeds)
        pursuit.bar.close()
        if pursuit.requires_float64:
            plan = plan.widen()
            continue
        if not misled:
            return pursuit
        lucky -= set(misled)
        for run in [i for i in misled if pursuit.samples[i].luck_is_biased][:1]:
            warnings.warn(
                f"{plan.runs[run].title} met losses that do not average to the mean that env "
                "states, so it runs without control variates. Pseudo-regret rests on that mean too",
                RuntimeWarning,
                stacklevel=3,
            )


def _keeping_luck(plan: Plan, lucky: Collection[int]) -> Plan:
    runs = [
        dataclasses.replace(run, game=replaced(run.game, luck=i in lucky))
        for i, run in enumerate(plan.runs)
    ]
    return dataclasses.replace(plan, runs=runs)


class Pursuit:
    """All runs play the same trajectories in the same order, and each stops on its own."""

    def __init__(self, plan: Plan, goal: Goal, peers: Peers) -> None:
        self.plan, self.goal, self._peers = plan, goal, peers
        self._installments = Installments(plan, goal.max_seeds, peers)
        outline = self._installments.outline
        self.outcome = Outcome(dataclasses.replace(outline, per_seed={}))  # of plain sampling
        self.samples = [Sample(outline.stops(run.horizon)) for run in outline.runs]
        self._played, self._needed = 0, [plan.seeds] * len(plan.runs)
        self._least_overfit: set[int] = set()  # the runs in which no installment could lower it
        self.bar = create_progress_bar(self._forecast(), "rounds")
        self.requires_float64 = False

    def play(self, seeds: int) -> None:
        done = frozenset(i for i, needed in enumerate(self._needed) if needed <= self._played)
        outcome = self._installments.play(self._played, seeds, done, self.bar)
        self.requires_float64 = self._installments.replay.requires_float64(outcome, self._played)
        self._played, self._last = self._played + seeds, sorted({*range(len(self.samples))} - done)
        self.outcome.merge_tallied(outcome.tallied)
        for i in self._last:
            reached, lucky = slice(len(self.samples[i].stops)), self._installments.keeps_luck[i]
            luck = outcome.of_run(LUCK, i)[:, reached] if lucky else None
            self.samples[i].add(outcome.of_run("curves", i)[:, reached], luck)
            job = self._installments.jobs[i]
            if seeds >= self._installments.most_seeds or fits_each_seed(outcome, i, job):
                self._least_overfit.add(i)
            self._needed[i] = self.goal.seeds_needed(self.standing(i))
        self.bar.total = self._forecast()

    def next_installment(self) -> int:
        """How many seeds to play before the next look, or 0 at the end."""
        waiting = [needed for needed in self._needed if needed > self._played]
        if not waiting or self.requires_float64:
            return 0
        # A shared comparator is fitted to one installment, so short ones would keep it overfitted.
        least = 3 * self._played if any(map(self._is_overfitted, self._last)) else 0
        seeds = self.goal.installment(self._played, max(min(waiting), least))
        return min(seeds, self._installments.most_seeds)

    def curve(self, run: int) -> Interval:
        """At each stop."""
        mean, stderr, lower, upper = self.samples[run].interval(self.goal.confidence)
        mean = np.where(np.isfinite(mean), mean, np.nan)
        errors = self._rounding(run), self._measures(run)
        return Interval(mean, stderr, *widened(mean, mean - lower, upper - mean, *errors))

    def standing(self, run: int) -> Standing:
        mean, _, lower, upper = (float(values[-1]) for values in self.curve(run))
        lasting = self._measures(run) | ({} if run in self._least_overfit else {"overfit": 0})
        floor = np.abs(widened(0, 0, 0, self._rounding(run), lasting))[:, -1].max()
        margin = np.max([mean - lower, upper - mean])
        return Standing(self.samples[run].seeds, mean, float(margin), float(floor))

    def variance_cut(self, run: int) -> float:
        """By the controls, at the horizon."""
        tally, sample = self.outcome.tallies[run], self.samples[run]
        if not sample.controls:
            return 1.0
        plain = tally.squares[-1] / (sample.seeds * (sample.seeds - 1))
        with np.errstate(divide="ignore", invalid="ignore"):
            return plain / sample.interval(self.goal.confidence).stderr[-1] ** 2

    def misled(self) -> list[int]:
        """The runs whose controls have turned out to be biased, or to do harm."""
        return [i for i in self._last if self.samples[i].luck_is_biased or self.variance_cut(i) < 1]

    def needs_digits(self) -> bool:
        """Whether rounding would use up much of some run's tolerance."""
        for run in range(len(self.samples)):
            now, rounding = self.standing(run), self._rounding(run)[-1]
            tolerance = self.goal.tolerance(abs(now.regret) + now.margin)
            if not self.goal.is_met(now) and rounding > _ROUNDING_SHARE * tolerance:
                return True
        return False

    def drop_idle_luck(self) -> None:
        """Go on without keeping the luck of the runs in which it explains too little."""
        lucky = {i for i, sample in enumerate(self.samples) if sample.controls}
        seconds = sum(
            self._installments.core_seconds(i, needed - self._played)
            for i, needed in enumerate(self._needed)
            if self._installments.keeps_luck[i] and i not in lucky
        )
        if seconds > _SECONDS_WORTH_COMPILING:
            plan = _keeping_luck(self.plan, lucky)
            self._installments = Installments(plan, self.goal.max_seeds, self._peers)

    def _forecast(self) -> int:
        rounds = (run.game.rounds for run in self.plan.runs)
        return sum(a * b for a, b in zip(self._needed, rounds, strict=True)) // self._peers.count

    def _rounding(self, run: int) -> np.ndarray:
        outline, tally = self.outcome.outline, self.outcome.tallies[run]
        return outline.rounding(outline.runs[run], tally)[: len(tally.mean)]

    def _measures(self, run: int) -> dict[str, Any]:
        names, values = self.outcome.outline.measures, self.outcome.tallies[run].measures
        return dict(zip(names, values, strict=True))

    def _is_overfitted(self, run: int) -> bool:
        """Whether the run goes on, and its comparator's overfit takes much of its tolerance."""
        overfit = self._measures(run).get("overfit", [0])[-1]
        allowed = self.goal.tolerance(self.outcome.tallies[run].mean[-1]) / 2
        return self._needed[run] > self._played and overfit > allowed
