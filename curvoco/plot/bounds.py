"""What theory knows of each curve of a result, whose experiment is rebuilt from its attributes."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from curvoco import theory
from curvoco.base import checks
from curvoco.base.version import __version__
from curvoco.experiment import NEXT_PATH, value_of
from curvoco.learners import FTL
from curvoco.results.layout import swept
from curvoco.simulation.describe import label, restore_non_finite
from curvoco.simulation.game_id import compute_game_id
from curvoco.simulation.sweep import Axis, changed
from curvoco.theory.certificates import certify
from curvoco.theory.instance import Inapplicable, in_float64
from curvoco.theory.reading import Reading

_KINDS = (*theory.CERTIFICATES, "exact", "floor")
_ROUNDING = 1e-4  # of a gradient's norm in a float32 run

type Curve = tuple[np.ndarray, np.ndarray]  # rounds and values


@in_float64
def known_curves(
    result: xr.Dataset, runs: list[xr.Dataset], bounds: Any, domain: Any, env: Any
) -> list[dict[str, Curve]]:
    """For each run, which is one learner at one point of the sweep, the bounds that hold for it."""
    if not (bounds is True or isinstance(bounds, Iterable)):
        raise TypeError(f"bounds must be True or some names, got {checks.shown(bounds)}")
    names = _KINDS if bounds is True else [bounds] if isinstance(bounds, str) else bounds
    kinds = [checks.one_of("bound", name, _KINDS) for name in names]
    experiment, known, reasons = _Experiment(result, domain, env), [], dict[str, str]()
    for run in runs:
        learner, reading = experiment.at(run)
        own: dict[str, Curve] = {}
        if reading is None:
            known.append(own)
            continue
        for kind in kinds:
            try:
                own[kind] = reading.rounds, experiment.bound(kind, run, learner, reading)
            except Inapplicable as error:
                # That a bound is for another learner is the least telling of reasons.
                if kind not in reasons or reasons[kind].startswith("the learner"):
                    reasons[kind] = str(error)
        if bounds is True:
            upper = sorted(own.keys() & {*theory.CERTIFICATES}, key=lambda k: (own[k][1][-1], k))
            own = {kind: curve for kind, curve in own.items() if kind not in upper[1:]}
        known.append(own)
    missing = [kind for kind in kinds if not any(kind in own for own in known)]
    if missing and (bounds is not True or not any(known)):
        why = "; ".join(f"{kind}: {reasons.get(kind, 'no round was reached')}" for kind in missing)
        raise Inapplicable(f"these bounds hold for none of the runs. {why}")
    return known


class _Experiment:
    def __init__(self, result: xr.Dataset, domain: Any, env: Any) -> None:
        if "experiment" not in result.attrs:
            raise ValueError("bounds needs the attributes that simulate gives, and result has none")
        described = restore_non_finite(json.loads(result.attrs["experiment"]))
        self.notion = result.attrs["regret"]
        # Another release may name or store a setting differently, which changes the digest.
        self.checks_game_id = result.attrs.get("curvoco_version") == __version__
        self.learners = {name: _rebuilt(one) for name, one in described["learners"].items()}
        given = {"domain": domain, "env": env}
        self.parts = {k: _rebuilt(described[k]) if v is None else v for k, v in given.items()}
        self.axes = [self._axis(name, rows) for name, rows in described.get("sweep", {}).items()]
        if "comparator" in described or any(("comparator",) in axis.paths for axis in self.axes):
            raise ValueError("bounds are for the best comparator, and this result fixes another")
        if added := set(swept(result)) - {axis.name for axis in self.axes}:
            raise ValueError(
                f"bounds needs the experiment of every run, but result joins several calls along "
                f"{added.pop()!r}; plot each result separately"
            )
        self.readings: dict[Any, Reading] = {}
        self.game_ids: dict[Any, int] = {}
        self.floors: dict[Reading, np.ndarray] = {}

    def at(self, run: xr.Dataset) -> tuple[Any, Reading | None]:
        """The run's learner, and its set and environment over the rounds that it reached."""
        name, changes = str(run["learner"].item()), dict[Any, Any]()
        for axis in self.axes:
            changes |= dict(zip(axis.paths, _row(axis, run), strict=True))
        own = {path[2:]: value for path, value in changes.items() if path[:2] == ("learners", name)}
        learner = _changed(self.learners.get(name), own)
        shared = {path: value for path, value in changes.items() if path[0] in self.parts}
        rounds = run["round"].to_numpy()
        rounds = rounds[rounds <= float(run["horizon"])]
        key = len(rounds), *map(id, shared.values())
        if len(rounds) and key not in self.readings:
            parts = [self._part(part, shared) for part in ("domain", "env")]
            self.readings[key] = Reading(parts[0], parts[1], rounds, {})
            self.game_ids[key] = compute_game_id(env=parts[1], domain=parts[0])
        stored_id = float(run.get("game_id", np.nan))
        if self.checks_game_id and stored_id > 0 and self.game_ids.get(key, stored_id) != stored_id:
            raise ValueError(
                f"domain and env are not those of the result: learner {name!r} has another "
                "game_id. Pass the domain and env that produced it, and plot each game separately"
            )
        return learner, self.readings.get(key)

    def bound(self, kind: str, run: xr.Dataset, learner: Any, reading: Reading) -> np.ndarray:
        game, told = (reading.domain, reading.env, reading.rounds), float(run["lipschitz"])
        if abs(float(reading.env.gradient_bound(reading.domain)) - told) > _ROUNDING * told:
            raise ValueError("domain and env are not those of the result: their G is another")
        if kind == "floor":
            if not reading.is_hidden:
                raise Inapplicable("the losses must hide a bias, as BetaCoin and HiddenSign do")
            if reading not in self.floors:
                self.floors[reading] = theory.bayes_floor(*game, regret=self.notion)
            return self.floors[reading]
        if learner is None or isinstance(learner, dict):
            raise Inapplicable("the learner must be a built-in one")
        if kind == "exact":
            if type(learner) is not FTL:
                raise Inapplicable("the learner must be FTL")
            return theory.ftl_regret(*game, regret=self.notion)
        if float(run["max_gradient"]) > told * (1 + _ROUNDING):
            raise Inapplicable("lipschitz must bound the gradients, and a run had a larger one")
        return certify(kind, reading, learner, self.notion, int(run["horizon"]))

    def _part(self, name: str, changes: dict[Any, Any]) -> Any:
        own = {path[1:]: value for path, value in changes.items() if path[0] == name}
        if isinstance(part := _changed(self.parts[name], own), dict):
            raise ValueError(
                f"the result cannot describe its {name}, which holds your own code or a large "
                f"array: pass it as {name}="
            )
        return part

    def _axis(self, name: str, rows: list[Any]) -> Axis:
        paths = tuple(map(self._path, NEXT_PATH.split(name)))
        return Axis(paths, [tuple(map(_rebuilt, row if len(paths) > 1 else [row])) for row in rows])

    def _path(self, text: str) -> tuple[str, ...]:
        """A learner's name may hold dots."""
        for name in sorted(self.learners, key=len, reverse=True):
            if f"{text}.".startswith(head := f"learners.{name}."):
                return "learners", name, *filter(None, text[len(head) :].split("."))
        return tuple(text.split("."))


def _rebuilt(described: Any) -> Any:
    """Or else the description, as for a user's class or function, or an array's digest."""
    with contextlib.suppress(ValueError, TypeError):
        return value_of("experiment", described, Path())
    return described


def _changed(node: Any, changes: dict[Any, Any]) -> Any:
    """A description stands for whatever cannot be rebuilt."""
    if () not in changes and (node is None or isinstance(node, dict)):
        return node
    with contextlib.suppress(TypeError):
        return changed(node, changes)
    return {}


def _row(axis: Axis, run: xr.Dataset) -> tuple[Any, ...]:
    """By its label, since the result may have been cut or sorted."""
    if axis.name not in run.coords:
        raise ValueError(f"bounds needs the coordinate {axis.name!r}, which result has lost")
    wanted = run[axis.name].to_numpy()[()]  # a float32 label compares in its own precision
    for row, own in zip(axis.rows, axis.coordinates()[axis.name].tolist(), strict=True):
        # A long array is labelled by its digest, and was described as a list.
        digest = ", ".join(label(np.array(v) if isinstance(v, list) else v) for v in row)
        if wanted in (own, digest):
            return row
    raise ValueError(f"the result cannot describe its sweep at {axis.name} = {wanted}")
