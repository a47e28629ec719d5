"""Experiment files: the arguments of `simulate` or of `estimate`, written as TOML.

A table's `kind` is a class name and its other keys are that class's arguments.
"""

import dataclasses
import inspect
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from curvoco import envs, learners, sets
from curvoco.base import checks
from curvoco.estimation import estimate
from curvoco.simulation import simulate
from curvoco.simulation.describe import describe

MAX_FILE_BYTES = 64 * 2**20
MAX_NESTING_DEPTH = 32  # of tables and lists

BUILT_IN = {
    path.stem: path for path in sorted(Path(__file__).with_name("experiments").glob("*.toml"))
}


def _kinds(module: Any, *, needs: str) -> dict[str, Any]:
    members = {name: getattr(module, name) for name in module.__all__}
    return {
        name: cls
        for name, cls in members.items()
        if dataclasses.is_dataclass(cls) and hasattr(cls, needs)
    }


KINDS = {
    "domain": _kinds(sets, needs="project"),
    "env": _kinds(envs, needs="step"),
    "attack": _kinds(envs, needs="propose"),
    "learners": _kinds(learners, needs="update"),
}
_ALL_KINDS = {name: cls for kinds in KINDS.values() for name, cls in kinds.items()}
_SIMULATE, _ESTIMATE = (inspect.signature(call).parameters for call in (simulate, estimate))
_SETTINGS = [*(_SIMULATE | _ESTIMATE)]
NEXT_PATH = re.compile(r",\s*(?=(?:env|domain|learners|rounds|comparator)\b)", re.IGNORECASE)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The keyword arguments that a file describes, for `simulate` or `estimate`."""
    path = Path(path).expanduser()
    with checks.naming(str(path)):
        arguments = _spelled(_parsed(checks.text_of(path, MAX_FILE_BYTES)), _SETTINGS)
        for name, value in arguments.items():
            if name == "learners":
                arguments[name] = _learners(value, path.parent)
            elif name == "sweep" and isinstance(value, dict):
                arguments[name] = _unique(_sweep(value, path.parent))
            elif name in KINDS:
                arguments[name] = _build(name, value, KINDS[name], path.parent)
            elif name == "checkpoint" and isinstance(value, str) and value:
                arguments[name] = _beside(path.parent, name, value)
        _check_complete(arguments, call_for(arguments))
    return arguments


def call_for(arguments: dict[str, Any]) -> Callable[..., Any]:
    """Whichever of `simulate` and `estimate` takes these arguments."""
    if not (precision := [name for name in arguments if name not in _SIMULATE]):
        return simulate
    if others := [name for name in arguments if name not in _ESTIMATE]:
        advice = ". To cap the work, give max_seeds" * (others[0] == "seeds")
        raise ValueError(f"{precision[0]} asks for an estimate, which takes no {others[0]}{advice}")
    return estimate


def serialize_arguments(arguments: dict[str, Any]) -> str:
    """JSON that is equal for the arguments of the same experiment, however its file is written."""
    parameters = inspect.signature(call_for(arguments)).parameters
    significant = {
        name: described
        for name, value in arguments.items()
        if name not in ("checkpoint", "engine")
        and (described := describe(value)) != describe(parameters[name].default)
    }
    normalized = json.loads(json.dumps(significant), parse_float=_parse_number)
    return json.dumps(normalized, sort_keys=True)


def _parse_number(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() else number


def _parsed(text: str) -> dict[str, Any]:
    too_deep = ValueError(f"tables and lists may be nested at most {MAX_NESTING_DEPTH} deep")
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError as error:
        # Quoted, the line shows what an editor hides, such as a no-break space.
        lines = text.split("\n")
        line = f": {lines[error.lineno - 1][:100]!r}" if hasattr(error, "lineno") else ""  # 3.14
        raise ValueError(f"this is not valid TOML: {error}{line}") from None
    containers: list[Any] = [document]
    for _ in range(MAX_NESTING_DEPTH + 1):
        children = (node.values() if isinstance(node, dict) else node for node in containers)
        containers = [node for nodes in children for node in nodes if isinstance(node, dict | list)]
    if containers:
        raise too_deep
    return document


def _spelled(table: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The table with its keys spelled as these names are."""
    return _unique((checks.one_of("key", key, names), value) for key, value in table.items())


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key} is given twice")
        table[key] = value
    return table


def _check_complete(arguments: dict[str, Any], function: Callable[..., Any]) -> None:
    parameters = inspect.signature(function).parameters.values()
    missing = [p.name for p in parameters if p.default is p.empty and p.name not in arguments]
    if missing:
        raise ValueError(f"missing key{'s' * (len(missing) > 1)}: {', '.join(missing)}")


def _kind_key(value: Any) -> str | None:
    keys = value if isinstance(value, dict) else ()
    return next(
        (k for k in keys if k.casefold() == "kind" and not isinstance(value[k], dict)), None
    )


def _build(place: str, table: Any, kinds: dict[str, type], folder: Path) -> Any:
    key = _kind_key(table)
    with checks.naming(place):
        if key is None:
            misplaced = place.rpartition(".")[2] in _SETTINGS and "." in place
            advice = ". Settings of the whole experiment go above the first [table]" * misplaced
            raise ValueError(
                f'expected a table such as {{ kind = "{next(iter(kinds))}", ... }}, got '
                f"{checks.shown(table)}{advice}"
            )
        make: Any = kinds[checks.one_of("kind", table[key], kinds)]
        if hasattr(make, "read") and "path" in map(str.casefold, table):
            make = make.read
        given = {name: value for name, value in table.items() if name != key}
        arguments = _spelled(given, inspect.signature(make).parameters)
        _check_complete(arguments, make)
        if "path" in arguments:
            arguments["path"] = _beside(folder, "path", arguments["path"])
        return make(**{name: value_of(name, value, folder) for name, value in arguments.items()})


def _beside(folder: Path, name: str, path: Any) -> Path:
    if not isinstance(path, str) or not path:
        raise TypeError(f"{name} must be a path in quotes, got {checks.shown(path)}")
    return folder / Path(path).expanduser()


def value_of(place: str, value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [value_of(place, entry, folder) for entry in value]
    return _build(place, value, _ALL_KINDS, folder) if _kind_key(value) else value


def _learners(value: Any, folder: Path) -> Any:
    kinds = KINDS["learners"]
    if isinstance(value, list):
        return [_build("learners", table, kinds, folder) for table in value]
    if not isinstance(value, dict) or _kind_key(value):
        return _build("learners", value, kinds, folder)
    return {name: _build(f"learners.{name}", table, kinds, folder) for name, table in value.items()}


def _sweep(table: dict[str, Any], folder: Path, prefix: str = "") -> Iterable[tuple[Any, Any]]:
    """Paths and their values. TOML reads an unquoted `env.drift` as a table within a table."""
    for key, values in table.items():
        if isinstance(values, dict):
            yield from _sweep(values, folder, f"{prefix}{key}.")
        else:
            paths = NEXT_PATH.split(prefix + key)
            yield (
                tuple(paths) if len(paths) > 1 else paths[0],
                value_of(f"sweep.{prefix}{key}", values, folder),
            )
