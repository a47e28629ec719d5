"""Experiments in words: as JSON for a result's attributes, and as short labels."""

import collections
import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curvoco.base.jaxprs import words
from curvoco.base.pytrees import settings

_MAX_LISTED = 1000  # entries of an array
MAX_IN_LABEL = 8
_NON_FINITE = ("inf", "-inf", "nan")


def describe(value: Any, limit: int = _MAX_LISTED) -> Any:
    """Plain data in the form of an experiment file. A large array becomes its shape and digest.

    JSON has no non-finite numbers, so they become the strings "inf", "-inf" and "nan".
    """
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(words(value))
        if array.dtype == object:  # its bytes are addresses
            return describe(array.tolist(), limit)
        if array.size <= limit and array.dtype.kind in "biu":
            return array.tolist()
        if array.size <= limit and jnp.issubdtype(array.dtype, jnp.floating):
            entries = array.astype(float).tolist()
            return entries if np.isfinite(array).all() else describe(entries)
        digest = hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).hexdigest()[:12]
        return f"array of shape {array.shape}, sha256 {digest}"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(name): describe(part, limit) for name, part in value.items()}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return [describe(part, limit) for part in value]
    if hasattr(value, "__qualname__"):
        return f"function {value.__qualname__}"
    parts = value.describe_settings() if hasattr(value, "describe_settings") else settings(value)
    given = {
        name: part
        for name, part in parts.items()
        if part is not None and not (part is False and getattr(type(value), name, None) is False)
    }
    return describe(given, limit) | {"kind": type(value).__name__}


def restore_non_finite(described: Any) -> Any:
    """A description with floats in place of the strings that stand for non-finite numbers."""
    if isinstance(described, dict):
        return {name: restore_non_finite(part) for name, part in described.items()}
    if isinstance(described, list):
        return list(map(restore_non_finite, described))
    return float(described) if described in _NON_FINITE else described


def numbered(names: Iterable[str]) -> list[str]:
    """The names, with a number after each repeat."""
    seen = collections.Counter[str]()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} {seen[name]}")
    return distinct


def label(value: Any) -> str:
    """A value as a person would type it."""
    return _typed(describe(value, MAX_IN_LABEL))


def _typed(described: Any) -> str:
    if isinstance(described, list):
        return f"[{', '.join(map(_typed, described))}]"
    if isinstance(described, dict):
        parts = [f"{name}={_typed(part)}" for name, part in described.items() if name != "kind"]
        return f"{described.get('kind', '')}({', '.join(parts)})"
    return str(described)
