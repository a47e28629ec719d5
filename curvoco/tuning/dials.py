"""A learner's settings as one vector, along which a step of 1 is neither tiny nor out of range."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import checks
from curvoco.base.pytrees import is_real
from curvoco.base.pytrees import settings as settings_of
from curvoco.learners import Problem

# No value tells a momentum from a step size, so these names do.
_SHARES = re.compile(r"(^|[._])(momentum|decay|discount|forgetting|share|rho|betas?|b\d)[\d.]*$")
_FREE = (-math.inf, math.inf)


class Dial(NamedTuple):
    """A setting, with the range that it stays in."""

    start: np.ndarray
    low: float
    high: float

    def turned(self, turn: Array) -> Array:
        """The distance to a lone end changes by a factor, as do the odds between two ends."""
        start, low, high = self
        if np.any((start == low) | (start == high)) or (low, high) == _FREE:
            unit = min(float(np.abs(start).max()) or 0.25, (high - low) / 4)
            return jnp.clip(start + unit * turn, low, high)
        if math.isinf(high):
            return low + jnp.exp(turn) * (start - low)
        if math.isinf(low):
            return high - jnp.exp(-turn) * (high - start)
        odds = jnp.clip(np.log((start - low) / (high - start)) + turn, -14, 14)  # short of rounding
        return low + (high - low) * jax.nn.sigmoid(odds)


@dataclasses.dataclass(frozen=True)
class Dials:
    """The settings to tune, by their dotted paths. With no turn, they are the learner's own."""

    learner: Any
    dials: dict[str, Dial]

    @classmethod
    def of(cls, learner: Any, names: Mapping[str, Any], problem: Problem) -> "Dials":
        starts = {name: np.asarray(v, float) for name, v in _numbers(learner, problem).items()}
        return cls(learner, {name: _dial(name, starts[name], names[name]) for name in names})

    @property
    def size(self) -> int:
        return sum(dial.start.size for dial in self.dials.values())

    def ways(self) -> Iterator[np.ndarray]:
        """For each setting, the turn that moves all its entries together."""
        sizes = [dial.start.size for dial in self.dials.values()]
        return (np.repeat(row, sizes) for row in np.eye(len(sizes)))

    def traced(self, turns: Array) -> Any:
        """The learner, for a derivative."""
        return self._with(self._values(turns))

    def concrete(self, turns: np.ndarray) -> Any:
        """The learner in plain numbers. Its constructors may refuse them."""
        with jax.enable_x64(True):
            values = {name: np.array(value) for name, value in self._values(turns).items()}
        for name, value in values.items():
            start = self.dials[name].start
            value = np.where(np.isclose(value, start, rtol=1e-12, atol=0), start, value)
            values[name] = checks.reals(name, value)
        return _constructed(self._with(values))

    def _values(self, turns: Any) -> dict[str, Any]:
        values, end = {}, 0
        for name, dial in self.dials.items():
            own = turns[end : (end := end + dial.start.size)]
            values[name] = dial.turned(own.reshape(dial.start.shape))
        return values

    def _with(self, values: Mapping[str, Any]) -> Any:
        return jax.tree.map_with_path(
            lambda path, leaf: values.get(_name(path), leaf),
            self.learner,
            is_leaf=lambda leaf: leaf is None,
        )


def chosen(learner: Any, settings: Any, problem: Problem) -> dict[str, Any]:
    """The names of the settings to tune, each with its range if one was given."""
    found: dict[str, Any] = {}
    jax.eval_shape(lambda: found.update(_numbers(learner, problem)))  # so that nothing compiles
    if settings is None:
        settings = [name for name, value in found.items() if not isinstance(value, int)]
    if not found or (isinstance(settings, list) and not settings):
        raise ValueError(
            f"{type(learner).__name__} has nothing to tune: settings must name at least one "
            "field of a pytree that holds real numbers. Name one that holds an int to tune it"
        )
    if isinstance(settings, str):
        settings = [settings]
    if not isinstance(settings, Iterable):
        raise TypeError(f"settings must be a list of names, got {checks.shown(settings)}")
    ranges = settings if isinstance(settings, Mapping) else dict.fromkeys(settings)
    checks.whole("the length of settings", len(ranges), 1, len(ranges) + 1)
    return {
        checks.one_of("name in settings:", name, found): _checked_range(name, ends)
        for name, ends in ranges.items()
    }


def _checked_range(name: str, ends: Any) -> tuple[float, float] | None:
    if ends is None:
        return None
    what = f"in settings, the range of {name}"
    ends = checks.reals(what, ends, ndim=1, finite=False)
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(f"{what} must be (low, high), got {checks.shown(ends)}")
    return float(ends[0]), float(ends[1])


def _dial(name: str, start: np.ndarray, ends: tuple[float, float] | None) -> Dial:
    if ends is not None:
        within = (start >= ends[0]) & (start <= ends[1])
        checks.require(name, start, within, f"within its range in settings, {ends}")
        return Dial(start, *ends)
    if _SHARES.search(name) and np.all((start >= 0) & (start < 1)):
        return Dial(start, 0, 1 if np.all(start > 0) else 1 - 2**-10)
    if np.all(start > 0) or (start.ndim == 0 and start == 0):
        return Dial(start, 0, math.inf)
    return Dial(start, *_FREE)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _children(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)


def _numbers(node: Any, problem: Problem, path: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Every setting that holds numbers or has an open default, at any depth."""
    if is_real(node) or type(node) is int:
        return {_name(path): node}
    found: dict[str, Any] = {}
    defaults = node.defaults(problem) if callable(getattr(node, "defaults", None)) else {}
    declared = getattr(node, "__dataclass_fields__", {})
    for step, child in _children(node)[0]:
        name = _name(step)
        if child is None and name in defaults:
            child = defaults[name] * 1.0
        elif type(child) is int and name in declared and declared[name].type in (float, "float"):
            child = float(child)
        found |= _numbers(child, problem, (*path, *step)) if step else {}
    return found


def _constructed(node: Any) -> Any:
    """The same tree, made by the constructors of its dataclasses so that their checks run."""
    children, structure = _children(node)
    node = structure.unflatten(_constructed(child) if step else child for step, child in children)
    kind = type(node)
    return kind(**settings_of(node)) if dataclasses.is_dataclass(node) else node
