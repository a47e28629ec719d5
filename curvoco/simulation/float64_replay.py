"""Whether a float32 run stands, which for a user's code takes a replay of some seeds in float64.

An underflow or an integer overflow in that code leaves no trace in the run itself.
"""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Hashable

import numpy as np

from curvoco.base import jaxprs
from curvoco.base.fallback import format_error
from curvoco.base.pytrees import is_built_in
from curvoco.base.x64 import switch_x64
from curvoco.engine import Job, Program, Shift, local_hardware, trusted_schedule
from curvoco.engine.cluster import PeerFailed, Peers
from curvoco.envs.wrapper import layers
from curvoco.game import Game
from curvoco.game.accuracy import matches_replay
from curvoco.results.outcome import SUMS, Outcome
from curvoco.simulation.agreement import agree
from curvoco.simulation.execute import prepare
from curvoco.simulation.identity import calls_back
from curvoco.simulation.plan import Plan
from curvoco.simulation.precision import compute_regret_scale, is_outcome_accurate, sum_errors

_SEEDS_PER_WINDOW = 4
# Up to either size a float64 run is quicker than a float32 run and its replay. The second counts
# the coordinates of every decision.
_FEW_SEEDS, _FEW_COORDINATES = 128, 2**22

# For each float32 program, the jobs whose replay has agreed.
_verified: weakref.WeakKeyDictionary[Program, set[Hashable]] = weakref.WeakKeyDictionary()


def widen_if_cheaper(plan: Plan) -> tuple[Plan, list[Job] | None]:
    """The float64 plan and its jobs, if a float32 run and its replay would cost more."""
    games = [run.game for run in plan.runs]
    if not plan.may_widen or is_built_in(games):
        return plan, None
    coordinate_count = plan.seeds * sum(game.rounds * np.prod(game.shape) for game in games)
    if plan.seeds > _FEW_SEEDS and coordinate_count > _FEW_COORDINATES:
        return plan, None
    try:
        with switch_x64(True):
            jobs = prepare(plan.widen())
    except Exception:  # the float32 trace raises it again, or else the replay reports it
        return plan, None
    # A callback's declared types are checked only when it runs.
    return (plan, None) if any(calls_back(job.program) for job in jobs) else (plan.widen(), jobs)


class Float64Replay:
    """The judge of a plan's float32 outcomes. Every process of a cluster must call it."""

    def __init__(self, plan: Plan, jobs: list[Job], peers: Peers) -> None:
        self._plan, self._jobs, self._peers = plan, jobs, peers
        self._indices = [i for i, run in enumerate(plan.runs) if not is_built_in(run.game)]
        self._is_enabled = plan.may_widen

    def requires_float64(self, outcome: Outcome, skipped: int = 0) -> bool:
        """`outcome` has the trajectories from the index `skipped` on."""
        if not self._is_enabled:
            return False
        accurate, failure = is_outcome_accurate(outcome), None
        try:
            accurate &= self._agrees(outcome, skipped)
        except PeerFailed:
            raise
        except Exception as error:
            failure = format_error(error)
        verdicts = self._peers.meet([accurate, failure])
        if failure := next((failure for _, failure in verdicts if failure), None):
            self._is_enabled = False
            warnings.warn(
                f"the float32 result could not be checked, because your code fails in float64 "
                f"({failure}). Remove its fixed 32-bit dtypes, or pass dtype='float32'",
                RuntimeWarning,
                stacklevel=5,
            )
            return False
        return not all(accurate for accurate, _ in verdicts)

    def _agrees(self, outcome: Outcome, skipped: int) -> bool:
        """Replay the first seeds of each run, and those with its least and greatest regret."""
        keys = {i: self._make_cache_key(i, outcome, skipped) for i in self._indices}
        verified = {i: _verified.setdefault(self._jobs[i].program, set()) for i in keys}
        pending = [i for i in keys if outcome.tallies[i].seeds[-1]]
        if all(keys[i] in verified[i] for i in pending):
            return True
        finals = {i: _get_reported_finals(outcome, i) for i in pending}
        with switch_x64(True):
            for find_seed in (lambda _: 0, np.argmin, np.argmax):
                last = max(outcome.outline.seeds - _SEEDS_PER_WINDOW, 0)
                firsts = {i: min(int(find_seed(finals[i])), last) for i in pending}
                for i, (regrets, feasible) in self._replay(firsts, skipped).items():
                    expected, tally = finals[i][firsts[i] :][: len(regrets)], outcome.tallies[i]
                    scale, error = compute_regret_scale(tally), sum_errors(outcome, tally)[-1]
                    close = matches_replay(expected, regrets[: len(expected)], scale, error)
                    if not (close and (feasible or tally.infeasible)):
                        return False
        if any(_has_user_measures(self._plan.runs[i].game) for i in pending):
            return False  # the outcome has only their means, which no replay can be compared with
        for i in pending:
            verified[i].add(keys[i])
        return True

    def _replay(self, firsts: dict[int, int], skipped: int) -> dict[int, tuple[np.ndarray, bool]]:
        """For each run, the final regrets from its seed in `firsts` on, and their feasibility."""
        jobs, shifts = self._compiled
        found: dict[int, tuple[np.ndarray, bool]] = {}
        done = frozenset(j for j, i in enumerate(self._indices) if i not in firsts)
        for shift in shifts:
            shift = dataclasses.replace(shift, skipped=skipped, done=done)
            for batch in shift.batches(jobs, range(_SEEDS_PER_WINDOW)):
                runs = [self._indices[block.job] for block in batch.blocks]
                blocks = [
                    block._replace(first=block.first + firsts.get(i, 0))
                    for block, i in zip(batch.blocks, runs, strict=True)
                ]
                position = dataclasses.replace(batch, blocks=blocks).start(self._plan.seed)
                for chunk in batch.runner.run(batch.numbers, position, np.int32([batch.rounds])):
                    reports = chunk.reports
                    self._peers.poll()
                regrets, feasible = (
                    np.asarray(leaf)[0].reshape(len(blocks), -1)
                    for leaf in (reports.regret, reports.feasible)
                )
                for j, (i, block) in enumerate(zip(runs, blocks, strict=True)):
                    if block.seeds:
                        earlier, was_feasible = found.get(i, ([], True))
                        found[i] = (
                            np.append(earlier, regrets[j, : block.seeds]),
                            was_feasible and feasible[j, : block.seeds].all(),
                        )
        return found

    @functools.cached_property
    def _compiled(self) -> tuple[list[Job], list[Shift]]:
        runs = [self._plan.runs[i] for i in self._indices]
        plan = dataclasses.replace(self._plan.widen(), runs=runs)
        jobs, engine = prepare(plan), "vmap" if plan.engine == "vmap" else "auto"
        sizes, judge = (_SEEDS_PER_WINDOW, _SEEDS_PER_WINDOW), functools.partial(agree, plan)
        return jobs, trusted_schedule(
            jobs, engine, *sizes, local_hardware(), judge, self._peers.poll
        )

    def _make_cache_key(self, index: int, outcome: Outcome, skipped: int) -> Hashable:
        job = self._jobs[index]
        seeds = self._plan.seed, skipped, outcome.outline.seeds
        return job.rounds, *seeds, *map(jaxprs.digest, job.numbers)


def _get_reported_finals(outcome: Outcome, run: int) -> np.ndarray:
    """Each seed's final regret as its program reports it, before a shared comparator is fitted."""
    if SUMS in outcome.per_seed:
        sums = outcome.of_run(SUMS, run)[:, 0, len(outcome.tallies[run].mean) - 1]
        if not np.isnan(sums).all():
            return sums
    return outcome.of_run("final", run)


def _has_user_measures(game: Game) -> bool:
    return any(
        hasattr(type(env), "measures") and not type(env).measures.__module__.startswith("curvoco.")
        for env in layers(game.env)
    )
