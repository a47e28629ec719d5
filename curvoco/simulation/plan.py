"""A call of `simulate`, checked and spelled out as a list of games."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from curvoco.base import checks
from curvoco.engine import ENGINES, host_memory
from curvoco.game import Game, checked_record
from curvoco.results.schema import decades
from curvoco.simulation import sweep as sweeps
from curvoco.simulation.describe import describe, label, numbered
from curvoco.simulation.precision import choose_dtype

MAX_SEEDS = 10**9
MAX_SHARE_OF_MEMORY = 0.75  # that a result may fill
MAX_TOTAL_ROUNDS = 10**16

_KEEPABLE = ("curves", "decisions", "gradients")
_DEFAULT_RECORDED = 120
_BYTES_PER_RECORDED_ROUND = 96  # of each run: its statistics, and what they are made from


@dataclasses.dataclass(frozen=True)
class Run:
    """One learner at one point of the sweep."""

    learner: str
    title: str  # the learner and the point, for messages
    place: list[int | None]  # in the result; None along axes that do not concern it
    game: Game


@dataclasses.dataclass(frozen=True)
class Plan:
    learners: list[str]
    axes: list[sweeps.Axis]
    runs: list[Run]
    recorded: np.ndarray
    seeds: int
    seed: int
    keep: tuple[str, ...]
    dtype: np.dtype
    may_widen: bool  # whether float32 is a default that the run may show to be inaccurate
    engine: str
    description: dict[str, Any]

    def widen(self) -> "Plan":
        return dataclasses.replace(self, dtype=np.dtype(np.float64), may_widen=False)

    @property
    def grid(self) -> dict[str, int]:
        return {"learner": len(self.learners)} | {axis.name: len(axis.rows) for axis in self.axes}

    def bytes_per_seed(self, shapes: dict[str, tuple[int, ...]]) -> int:
        """Of variables with these shapes for each seed, over the whole grid."""
        numbers = sum(map(math.prod, shapes.values())) * math.prod(self.grid.values())
        return numbers * self.dtype.itemsize

    def per_seed_shapes(self) -> dict[str, tuple[int, ...]]:
        """The variables that have an entry for every seed of a run, with the shape of one."""
        curves = (len(self.recorded),)
        points = (*curves, *self.runs[0].game.shape)
        return {"final": ()} | {name: curves if name == "curves" else points for name in self.keep}


def make_plan(
    learners: Any,
    env: Any,
    domain: Any,
    *,
    rounds: Any,
    seeds: Any,
    seed: Any,
    regret: Any,
    record: Any,
    keep: Any,
    comparator: Any,
    sweep: Any,
    dtype: Any,
    engine: Any,
) -> Plan:
    seeds = checks.whole("seeds", seeds, 1, MAX_SEEDS)
    seed = checks.seed(seed)
    engine, keep = checks.one_of("engine", engine, ENGINES), _checked_keep(keep)
    experiment = {
        "learners": _named(learners),
        "env": env,
        "domain": domain,
        "rounds": rounds,
        "comparator": comparator,
    }
    if checks.is_traced(list(experiment.values())):
        raise TypeError("a simulation needs concrete numbers; under jit, vmap or grad, use rollout")
    axes = sweeps.parse(sweep, experiment)
    runs = _runs(experiment, axes, regret, tuple(name for name in keep if name != "curves"))
    horizons = sorted({run.game.rounds for run in runs})
    recorded = (
        _default_record(*horizons) if record is None else checked_record(record, horizons[-1])
    )
    if recorded[0] > horizons[0]:
        raise ValueError(f"record has no round within the swept horizon of {horizons[0]} rounds")
    chosen = choose_dtype(dtype, [run.game for run in runs])
    precision = chosen, dtype is None and chosen == np.float32
    swept = {axis.name: [row if len(row) > 1 else row[0] for row in axis.rows] for axis in axes}
    given = {"seeds": seeds, "seed": seed, "regret": regret, "keep": keep, "sweep": swept or None}
    given["record"] = None if record is None else recorded
    description = describe({k: v for k, v in (experiment | given).items() if v is not None})
    names = list(experiment["learners"])
    plan = Plan(names, axes, runs, recorded, seeds, seed, keep, *precision, engine, description)
    check_size(plan, plan.per_seed_shapes())
    check_work(plan, seeds, "seeds")
    return plan


def _named(learners: Any) -> dict[str, Any]:
    if isinstance(learners, Mapping):
        named = dict(learners)
    else:
        several = isinstance(learners, list | tuple) and not hasattr(learners, "predict")
        listed = learners if several else [learners]
        named = dict(zip(numbered(type(one).__name__ for one in listed), listed, strict=True))
    if not named:
        raise ValueError("learners must not be empty")
    for name in named:
        if not isinstance(name, str) or not name.strip() or "\0" in name:
            raise TypeError(f"the names in learners must be text, got {checks.shown(name)}")
    return named


def _checked_keep(keep: Any) -> tuple[str, ...]:
    names = keep if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    return tuple(sorted({checks.one_of("name in keep:", name, _KEEPABLE) for name in names}))


def _runs(
    experiment: dict[str, Any], axes: list[sweeps.Axis], regret: Any, keep: tuple[str, ...]
) -> list[Run]:
    """A run for each learner and each point that differs for that learner."""
    runs = []
    for position, (name, learner) in enumerate(experiment["learners"].items()):
        choices = [range(len(axis.rows)) if axis.concerns(name) else [None] for axis in axes]
        for point in itertools.product(*choices):
            changes = {
                path: value
                for axis, at in zip(axes, point, strict=True)
                if isinstance(at, int)
                for path, value in zip(axis.paths, axis.rows[at], strict=True)
                if path[0] != "learners" or path[1] == name
            }
            where = ", ".join(
                f"{'.'.join(path)} = {label(value)}" for path, value in changes.items()
            )
            title = f"learner {name!r}" + (f" at {where}" if where else "")
            with checks.naming(f"sweep at {where}" if where else None):
                parts = sweeps.changed(experiment | {"learners": {name: learner}}, changes)
                played = parts["learners"][name], parts["env"], parts["domain"], parts["comparator"]
                game = Game(*played, parts["rounds"], regret, keep)
            runs.append(Run(name, title, [position, *point], game))
    return runs


@functools.lru_cache(maxsize=32)
def _default_record(*horizons: int) -> np.ndarray:
    """Log-spaced rounds, every power of ten, and each horizon with its tenth and hundredth."""
    last = horizons[-1]
    spaced = np.geomspace(1, last, _DEFAULT_RECORDED).round()
    marks = [10**power for power in range(len(str(last)))]
    return np.unique(np.concatenate([spaced, marks, *map(decades, horizons)])).astype(np.int32)


def check_size(plan: Plan, per_seed: dict[str, tuple[int, ...]]) -> None:
    shapes = {run.game.shape for run in plan.runs}
    if len(shapes) > 1 and plan.runs[0].game.keep:
        raise ValueError(
            f"cannot keep {plan.runs[0].game.keep[0]} while sweep changes the dimension"
        )
    size = plan.seeds * plan.bytes_per_seed(per_seed)
    size += math.prod(plan.grid.values()) * _BYTES_PER_RECORDED_ROUND * len(plan.recorded)
    if size > (limit := MAX_SHARE_OF_MEMORY * host_memory()):
        raise ValueError(
            f"the result would take {size / 2**30:,.1f} GiB, and the limit on this machine is "
            f"{limit / 2**30:,.1f} GiB. Lower seeds, or shorten record, keep or sweep"
        )


def check_work(plan: Plan, seeds: int, name: str) -> None:
    total = seeds * sum(run.game.rounds for run in plan.runs)
    if total > MAX_TOTAL_ROUNDS:
        raise ValueError(
            f"{name} times rounds, over all learners and sweep points, is {total:.1e}, and the "
            f"limit is {MAX_TOTAL_ROUNDS:.0e}"
        )
