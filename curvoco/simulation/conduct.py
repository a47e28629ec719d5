"""The stages of a call, which all the processes of a cluster go through together."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from curvoco.base.jax_config import isolate_execution
from curvoco.base.progress_bar import create_progress_bar
from curvoco.base.x64 import switch_x64
from curvoco.engine import Job, cluster, local_hardware, trusted_schedule
from curvoco.results.outcome import Outcome
from curvoco.results.progress import Progress
from curvoco.simulation import shared_comparator
from curvoco.simulation.agreement import agree
from curvoco.simulation.execute import execute, prepare, validate_games
from curvoco.simulation.float64_replay import Float64Replay, widen_if_cheaper
from curvoco.simulation.identity import identify
from curvoco.simulation.outline import engines_of, outline_of
from curvoco.simulation.plan import Plan
from curvoco.simulation.pooling import check_same_call, pool
from curvoco.simulation.troubles import warn_of_troubles

if TYPE_CHECKING:
    import xarray as xr


def conduct(make_plan: Callable[[], Plan], folder: Any) -> "xr.Dataset":
    """Plan and play a call. A process that finds a mistake stops the others too."""
    with isolate_execution(), cluster.together() as peers:
        plan, jobs = widen_if_cheaper(make_plan())
        if folder is not None and plan.may_widen:
            from curvoco.simulation.saving import read_stored_dtype

            plan = plan.widen() if "float64" in peers.meet(read_stored_dtype(folder)) else plan
        while not (finished := _run_plan(plan, jobs, folder, peers)):
            plan = plan.widen()
    outcome, dataset = finished
    warn_of_troubles(plan, outcome)
    return dataset


def _run_plan(
    plan: Plan, jobs: list[Job] | None, folder: Any, peers: cluster.Peers
) -> "tuple[Outcome, xr.Dataset] | None":
    """Return None if the plan must be run again in float64. `jobs` is its trace, if it has one."""
    with contextlib.ExitStack() as stack:
        checkpoint = None
        stack.enter_context(switch_x64(plan.dtype == np.float64))
        jobs, shares = jobs or prepare(plan), cluster.shares(plan.seeds)
        validate_games(plan)
        hardware = cut_for = local_hardware()
        if folder is not None or peers.count > 1:
            identity = identify(plan, jobs)
            check_same_call(peers, identity)
        if folder is not None:
            from curvoco.simulation.saving import Checkpoint

            checkpoint = Checkpoint(folder, identity, jobs, hardware)
            cut_for = checkpoint.hardware
            stack.enter_context(checkpoint.advising())

        def while_compiling() -> None:
            _result_class()
            peers.poll()

        sizes, judge = (plan.seeds, len(shares[0])), functools.partial(agree, plan)
        shifts = trusted_schedule(jobs, plan.engine, *sizes, cut_for, judge, while_compiling)
        outcome = Outcome(outline_of(plan, jobs, peers.meet(engines_of(plan, shifts))))
        result = functools.cache(lambda: _result_class()(outcome))
        share, progress, saver = shares[jax.process_index()], Progress(outcome), None

        def chores() -> None:
            result()
            peers.poll()
            if saver:
                saver.save_if_due()

        with contextlib.ExitStack() as saving:
            if checkpoint:
                progress, saver = saving.enter_context(checkpoint.saving(shifts, outcome, share))
            # Handing a lone batch to a thread would take as long as a GPU takes to play it.
            lone = not saver and len(shifts) == 1 and shifts[0].is_one_batch(share)
            total = len(share) * sum(job.rounds for job in jobs)
            with create_progress_bar(total, "rounds", progress.played()) as bar:
                workers = 0 if lone else hardware.workers
                execute(jobs, shifts, plan.seed, share, progress, workers, chores, bar)

        if peers.count > 1:
            peers.meet()
            pool(outcome, shares)
        shared_comparator.settle(plan, jobs, outcome)
        if Float64Replay(plan, jobs, peers).requires_float64(outcome):
            if checkpoint:
                checkpoint.discard_saves()
                peers.meet()
            return None
        dataset = result().filled()
        if checkpoint:
            checkpoint.save_result(dataset, outcome)
        return outcome, dataset


def _result_class() -> Any:
    """Importing xarray takes as long as compiling a small job, so the two are done together."""
    from curvoco.results.dataset import Result

    return Result
