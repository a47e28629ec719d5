"""Sweeps: paths into an experiment, and the grid of their values."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from curvoco.base import checks
from curvoco.base.jaxprs import is_key
from curvoco.base.pytrees import is_real, settings
from curvoco.game import MAX_ROUNDS
from curvoco.simulation.derived_settings import validate_reconstruction
from curvoco.simulation.describe import MAX_IN_LABEL, label, numbered

MAX_POINTS = 100_000

type Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Axis:
    """One dimension of a sweep: paths that move together, and a row of their values per point."""

    paths: tuple[Path, ...]
    rows: list[tuple[Any, ...]]
    # Paths given float32 values. xarray casts a label to the coordinate's dtype, so a float32
    # coordinate is selected both by 0.3 and by the array's own element.
    float32_paths: frozenset[Path] = frozenset()

    @property
    def name(self) -> str:
        return ", ".join(".".join(path) for path in self.paths)

    def coordinates(self) -> dict[str, np.ndarray]:
        """The labels of the dimension itself and, if it has several paths, those of each."""
        columns = zip(self.paths, zip(*self.rows, strict=True), strict=True)
        own = {
            ".".join(path): _labels(values, np.float32 if path in self.float32_paths else None)
            for path, values in columns
        }
        if len(self.paths) == 1:
            return own
        return {
            self.name: np.array(numbered(", ".join(map(label, row)) for row in self.rows)),
            **own,
        }

    def concerns(self, learner: str) -> bool:
        return any(path[0] != "learners" or path[1] == learner for path in self.paths)


def parse(sweep: Any, experiment: dict[str, Any]) -> list[Axis]:
    if sweep is None:
        return []
    if not isinstance(sweep, Mapping):
        raise TypeError(f"sweep must map paths to lists of values, got {checks.shown(sweep)}")
    axes = [_axis(key, values, experiment) for key, values in sweep.items()]
    paths = [path for axis in axes for path in axis.paths]
    for first, second in itertools.combinations(paths, 2):
        if first[: len(second)] == second[: len(first)]:
            raise ValueError(f"sweep sets {'.'.join(max(first, second))} twice")
    points = np.prod([len(axis.rows) for axis in axes], dtype=float)
    checks.whole("the number of points in sweep", points, 1, MAX_POINTS)
    return axes


def changed(node: Any, changes: Mapping[Path, Any]) -> Any:
    """A copy of a dict or dataclass with new values at the paths, checked by its constructors."""
    if not changes:
        return node
    if () in changes:
        return changes[()]
    parts, swept = _parts(node), sorted({path[0] for path in changes})
    for name in swept:
        below = {path[1:]: value for path, value in changes.items() if path[0] == name}
        parts[name] = changed(parts[name], below)
    if isinstance(node, Mapping):
        return parts
    validate_reconstruction(node, parts, swept)
    return type(node)(**parts)


def _parts(node: Any) -> dict[str, Any]:
    return dict(node) if isinstance(node, Mapping) else settings(node)


def _axis(key: Any, values: Any, experiment: dict[str, Any]) -> Axis:
    texts = key if isinstance(key, tuple) else (key,)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"a sweep path must be text such as 'env.drift', got {checks.shown(key)}")
    paths, currents = zip(*(_resolve(text, experiment) for text in texts), strict=True)
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"sweep needs a list of values for {key!r}, got {checks.shown(values)}")
    values = np.asarray(values) if isinstance(values, jax.Array) and not is_key(values) else values
    rows, float32_paths = [], set(paths) - {("rounds",)}
    for value in itertools.islice(values, MAX_POINTS + 1):
        row = value if isinstance(key, tuple) else (value,)
        if not isinstance(row, list | tuple | np.ndarray) or len(row) != len(paths):
            raise ValueError(
                f"each sweep value for {key!r} must have {len(paths)} entries, one for each path, "
                f"got {checks.shown(value)}"
            )
        float32_paths -= {path for path, x in zip(paths, row, strict=True) if not _is_narrow(x)}
        rows.append(tuple(map(_conformed, paths, currents, row)))
    checks.whole(f"the number of sweep values for {key!r}", len(rows), 1, MAX_POINTS)
    columns = map(_alike, paths, currents, zip(*rows, strict=True))
    axis = Axis(paths, list(zip(*columns, strict=True)), frozenset(float32_paths))
    if "/" in axis.name:
        raise ValueError(f"a result file cannot hold the sweep path {axis.name!r}: it has a '/'")
    labels, counts = np.unique(axis.coordinates()[axis.name], return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"sweep lists {labels[counts.argmax()]} more than once for {key!r}")
    return axis


def _resolve(text: str, experiment: dict[str, Any]) -> tuple[Path, Any]:
    """The names along a dotted path, and the value there. A learner's name may hold dots."""
    path: list[str] = []
    node: Any = experiment
    pieces = text.split(".")
    while pieces:
        parts = _parts(node)
        if not parts:
            raise ValueError(
                f"sweep path {text!r} goes too far: {'.'.join(path)} has no settings. Only the "
                "fields of a dataclass can be swept"
            )
        taken = max(
            (n for n in range(1, len(pieces) + 1) if ".".join(pieces[:n]) in parts), default=1
        )
        path.append(checks.one_of(f"name in sweep path {text!r}:", ".".join(pieces[:taken]), parts))
        node, pieces = parts[path[-1]], pieces[taken:]
    if path == ["learners"]:
        raise ValueError("sweep path 'learners' must go on, as in 'learners.OGD.step_size'")
    return tuple(path), node


def _conformed(path: Path, current: Any, value: Any) -> Any:
    """A value in the type of the one it replaces, where that is plain."""
    if path == ("rounds",):
        return checks.whole("rounds", value, 1, MAX_ROUNDS)
    name = ".".join(path)
    if _is_narrow(value) and value.size <= MAX_IN_LABEL:
        # The shortest decimal that rounds to each entry is what was typed, and becomes the label.
        value = checks.convert_array(name, value).astype(str).astype(float)[()]
    if isinstance(value, np.ndarray | np.generic):
        value = checks.convert_leaves(name, value)
    if (
        isinstance(value, jax.Array | np.ndarray | np.generic)
        and value.ndim == 0
        and not is_key(value)
    ):
        value = value.item()
    if isinstance(current, np.ndarray | jax.Array) and isinstance(value, list | tuple):
        return checks.reals(name, value)
    return value


def _is_narrow(value: Any) -> bool:
    """Whether the value is a NumPy or JAX float or array of less than double precision."""
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    return is_array and not is_key(value) and value.dtype.kind == "f" and value.dtype.itemsize < 8


def _alike(path: Path, current: Any, values: tuple[Any, ...]) -> list[Any]:
    """Whole numbers as floats where the setting is a float, since each int compiles anew."""
    real = path != ("rounds",) and any(map(is_real, (current, *values)))
    return [float(value) if real and type(value) is int else value for value in values]


def _labels(values: tuple[Any, ...], dtype: Any) -> np.ndarray:
    if all(isinstance(value, numbers.Real) and not isinstance(value, bool) for value in values):
        return np.array(values, dtype)
    return np.array(numbered(map(label, values)))
