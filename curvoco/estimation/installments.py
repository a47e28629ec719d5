"""A plan that is compiled once, and then plays one range of seeds after another."""

import dataclasses
import functools

import jax
from tqdm import tqdm

from curvoco.engine import cluster, local_hardware, trusted_schedule
from curvoco.engine.sizing import WORK_PER_CORE_SECOND
from curvoco.game.regret import LUCK
from curvoco.results.outcome import Outcome
from curvoco.results.progress import Progress
from curvoco.results.schema import BY_ESTIMATED_RUN
from curvoco.simulation import shared_comparator
from curvoco.simulation.agreement import agree
from curvoco.simulation.execute import execute, prepare, validate_games
from curvoco.simulation.float64_replay import Float64Replay
from curvoco.simulation.identity import identify
from curvoco.simulation.outline import engines_of, outline_of
from curvoco.simulation.plan import Plan, check_size
from curvoco.simulation.pooling import check_same_call, pool

# The seeds that batches are sized for. A size for each installment would compile each time.
_TYPICAL_ON_CPU, _TYPICAL = 2**13, 2**16
_BYTES_AT_ONCE = 2**27


class Installments:
    def __init__(self, plan: Plan, max_seeds: int, peers: cluster.Peers) -> None:
        """`plan` is for the first installment."""
        self.plan, self._peers, self._hardware = plan, peers, local_hardware()
        self.jobs = jobs = prepare(plan, BY_ESTIMATED_RUN)
        validate_games(plan)
        self.replay = Float64Replay(plan, jobs, peers)
        if peers.count > 1:
            check_same_call(peers, identify(plan, jobs))
        typical = min(max_seeds, _TYPICAL_ON_CPU if self._hardware.on_cpu else _TYPICAL)
        sizes, judge = (typical, len(cluster.shares(typical)[0])), functools.partial(agree, plan)
        self._shifts = trusted_schedule(
            jobs, plan.engine, *sizes, self._hardware, judge, peers.poll
        )
        self.outline = outline_of(plan, jobs, peers.meet(engines_of(plan, self._shifts)))
        self.keeps_luck = [LUCK in job.program.report_type.kept for job in jobs]
        if any(self.keeps_luck):
            self.outline.per_seed[LUCK] = (len(plan.recorded), 2)
            check_size(plan, self.outline.per_seed)

    @property
    def most_seeds(self) -> int:
        """In one installment, whose entries for every seed are in memory together."""
        size = self.plan.bytes_per_seed(self.outline.per_seed)
        return self.plan.seeds * max(1, _BYTES_AT_ONCE // (size * self.plan.seeds))

    def core_seconds(self, run: int, seeds: int) -> float:
        """By a model, since the clock must not decide what is played."""
        parts = (pair for s in self._shifts for pair in zip(s.runner.parts, s.members, strict=True))
        work = next(part.engine.work for part, runs in parts if run in runs)
        return seeds * self.jobs[run].rounds * work / WORK_PER_CORE_SECOND

    def play(self, skipped: int, seeds: int, done: frozenset[int], bar: tqdm) -> Outcome:
        """Some trajectories after the first `skipped`, of all the runs that are not `done`."""
        plan, shares = dataclasses.replace(self.plan, seeds=seeds), cluster.shares(seeds)
        outcome = Outcome(dataclasses.replace(self.outline, seeds=seeds))
        shifts = [dataclasses.replace(shift, skipped=skipped, done=done) for shift in self._shifts]
        share, workers = shares[jax.process_index()], self._hardware.workers
        progress, chores = Progress(outcome), self._peers.poll
        execute(self.jobs, shifts, plan.seed, share, progress, workers, chores, bar)
        if self._peers.count > 1:
            self._peers.meet()
            pool(outcome, shares)
        shared_comparator.settle(plan, self.jobs, outcome, skipped)
        return outcome
