"""What a user asks to have measured, checked and spelled out before anything compiles."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from curvoco import sets as built_in
from curvoco.base import checks
from curvoco.costs.families import FAMILIES, family_name

MAX_DIM = 2**20  # the reference holds a few hundred points in float64
MAX_NUMBERS = 2**26  # in one array of a batch: half a gigabyte in float64, and several are needed


class Subject(NamedTuple):
    name: str
    domain: Any
    shape: tuple[int, ...]


def distinct[T](name: str, values: Any, check: Callable[[Any], T]) -> list[T]:
    """One value or several, each checked, in their order and without repeats."""
    return list(dict.fromkeys(map(check, _listed(name, values))))


def subjects(sets: Any, dims: list[int], batch: int, operations: list[str]) -> list[Subject]:
    """Each set in each of its dimensions. `batch` is the largest one."""
    found = []
    for name, source in _named(sets).items():
        with checks.naming(f"sets[{name!r}]"):
            if _is_instance(source):
                domains = [source]
            else:
                _check_size(max(dims), batch, "metric" in operations)  # building may be slow
                domains = [source(dim) for dim in dims]
            found += [Subject(name, d, _checked_shape(d, batch, operations)) for d in domains]
    return found


def _listed(name: str, values: Any) -> list[Any]:
    single = isinstance(values, str | type) or getattr(values, "ndim", None) == 0
    listed = list(values) if isinstance(values, Iterable) and not single else [values]
    if not listed:
        raise ValueError(f"{name} must not be empty")
    return listed


def _named(sets: Any) -> dict[str, Any]:
    """A set, or a function from a dimension to a set, for each name."""
    if isinstance(sets, Mapping):
        pairs = [(str(name), _source(sets[name])[1]) for name in _listed("sets", sets)]
    else:
        pairs = [*map(_source, [sets] if _is_instance(sets) else _listed("sets", sets))]
    named: dict[str, Any] = {}
    for name, source in pairs:
        # Different sets of one name are numbered, and a set that is listed twice counts once.
        label, count = name, 1
        while named.setdefault(label, source) is not source:
            count += 1
            label = f"{name} {count}"
    return named


def _source(entry: Any) -> tuple[str, Any]:
    if isinstance(entry, type) and entry.__module__.startswith(f"{built_in.__name__}."):
        entry = entry.__name__
    if isinstance(entry, str):
        name = family_name(entry)
        return name, FAMILIES[name]
    if _is_instance(entry):
        return type(entry).__name__, entry
    if callable(entry):
        return getattr(entry, "__name__", "set").strip("<>"), entry
    raise TypeError(
        "sets must hold names such as 'ball', sets such as sets.Ball(2), or functions from a "
        f"dimension to a set, got {checks.shown(entry)}"
    )


def _is_instance(entry: Any) -> bool:
    return hasattr(entry, "project") and not isinstance(entry, type)


def _checked_shape(domain: Any, batch: int, operations: list[str]) -> tuple[int, ...]:
    sized_by = "shape" if hasattr(domain, "shape") else "center"
    checks.has_members("a set", domain, ["project", "minimize_linear", sized_by], "sets.Ball(2)")
    shape = tuple(domain.shape if sized_by == "shape" else np.shape(domain.center))
    dim = checks.whole("its dimension", math.prod(shape), 1, MAX_DIM)
    _check_size(dim, batch, "metric" in operations or isinstance(domain, built_in.Polytope))
    if "metric" in operations:
        try:
            inspect.signature(domain.project).bind("y", "metric")
        except TypeError:
            raise TypeError(
                "its project takes no metric: add that, or leave 'metric' out of operations"
            ) from None
    return shape


def _check_size(dim: int, batch: int, needs_matrices: bool) -> None:
    count, formula = (dim * dim, "dim * dim") if needs_matrices else (dim, "dim")
    if batch * count > MAX_NUMBERS:
        why = " for the operation 'metric' and for polytopes" if needs_matrices else ""
        raise ValueError(
            f"batch * {formula} must be at most {MAX_NUMBERS:,}{why}, "
            f"got batch {batch:,} and dim {dim:,}"
        )
