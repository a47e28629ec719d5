"""`estimate`: expected regret to a stated precision."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xarray as xr

from curvoco.base import checks
from curvoco.base.jax_config import isolate_execution
from curvoco.engine import cluster
from curvoco.envs import Environment
from curvoco.estimation.goal import Goal
from curvoco.estimation.labelling import labelled
from curvoco.estimation.pursuit import pursue
from curvoco.learners import Learner
from curvoco.sets import ConvexSet
from curvoco.simulation.plan import make_plan


def estimate(
    learners: Learner | Sequence[Learner] | Mapping[str, Learner],
    env: Environment,
    domain: ConvexSet,
    *,
    rounds: int | None = None,
    rtol: float = 0.01,
    atol: float = 0.0,
    confidence: float = 0.95,
    max_seeds: int = 1_000_000,
    seed: int = 0,
    control_variates: bool = True,
    regret: str | None = None,
    record: Iterable[int] | None = None,
    comparator: Any = None,
    sweep: Mapping[Any, Iterable[Any]] | None = None,
    dtype: Any = None,
    engine: str = "auto",
) -> xr.Dataset:
    """Play the trajectories of `simulate` until each final regret is known well enough.

    Args:
        rtol, atol: each end of the interval must be within `max(atol, rtol |regret|)` of the
            estimate. A regret near zero needs `atol`.
        confidence: that of every interval in the result.
        max_seeds: the most trajectories for one learner at one point of the sweep.
        control_variates: whether to take out of each trajectory's regret what the luck of its draws
            explains. That keeps the mean, and applies where the environment knows its mean loss.

    The other arguments are those of `simulate`.

    Returns:
        A dataset like that of `simulate`, without entries for each seed. It says whether each run
        `converged` and how many `seeds` it took, and has intervals for the `difference` between any
        two learners and for the growth rates. `summary` and `compare` show them as tables.
    """
    with isolate_execution(), cluster.together() as peers:
        goal = Goal(rtol, atol, confidence, max_seeds)
        plan = make_plan(
            learners,
            env,
            domain,
            rounds=rounds,
            seeds=1,
            seed=seed,
            regret=regret,
            record=record,
            keep=(),
            comparator=comparator,
            sweep=sweep,
            dtype=dtype,
            engine=engine,
        )
        controlled = checks.flag("control_variates", control_variates)
        pursuit = pursue(plan, goal, controlled, peers)
    return labelled(plan, pursuit)
