"""The labels and attributes of a plan's result."""

import itertools
import json
from typing import Any

import jax
import jaxlib
import numpy as np

from curvoco.base.jax_config import get_platform
from curvoco.base.version import __version__
from curvoco.engine import Job, Shift
from curvoco.results.outcome import SUMS, Outline, RunOutline
from curvoco.simulation import shared_comparator
from curvoco.simulation.game_id import compute_game_ids
from curvoco.simulation.plan import Plan, check_size
from curvoco.simulation.precision import reach


def engines_of(plan: Plan, shifts: list[Shift]) -> list[tuple[str, str]]:
    """Each learner with each engine that plays it."""
    parts = (pair for s in shifts for pair in zip(s.runner.parts, s.members, strict=True))
    return sorted({(plan.runs[i].learner, part.engine.name) for part, runs in parts for i in runs})


def outline_of(plan: Plan, jobs: list[Job], engines: list[list[tuple[str, str]]]) -> Outline:
    """`engines` has an entry for each process."""
    coordinates = {"learner": ("learner", np.array(plan.learners, object))}
    for axis in plan.axes:
        coordinates |= {name: (axis.name, labels) for name, labels in axis.coordinates().items()}
    game_ids = compute_game_ids(run.game for run in plan.runs)
    runs = [
        RunOutline(run.place, run.game.rounds, reach(run.game), game_id)
        for run, game_id in zip(plan.runs, game_ids, strict=True)
    ]
    per_seed = plan.per_seed_shapes() | shared_comparator.shapes(plan, jobs)
    check_size(plan, per_seed)
    reports = [job.program.report_type for job in jobs]
    named = {name for report in reports for name in report.measures | report.errors}
    measures = sorted(named | {"overfit"} if SUMS in per_seed else named)
    sizes = plan.recorded, plan.seeds, plan.dtype.name, per_seed
    attributes = _attributes(plan, jobs, engines)
    return Outline(plan.grid, coordinates, *sizes, runs, attributes, measures)


def _attributes(plan: Plan, jobs: list[Job], by_process: list[Any]) -> dict[str, Any]:
    engines: dict[str, set[str]] = {name: set() for name in plan.learners}
    for learner, engine in itertools.chain(*by_process):
        engines[learner].add(engine)
    return {
        "experiment": json.dumps(plan.description),
        "regret": jobs[0].program.report_type.notion,
        "engine": ", ".join(sorted(set.union(*engines.values()))),
        "engines": json.dumps({name: ", ".join(sorted(used)) for name, used in engines.items()}),
        "dtype": plan.dtype.name,
        "backend": get_platform(),
        "curvoco_version": __version__,
        "jax_version": jax.__version__,
        "jaxlib_version": jaxlib.__version__,
    }
