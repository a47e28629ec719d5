"""Detects a setting that a user's constructor derived, which a sweep would pass back to it.

An instance keeps its fields, but not the arguments that they were computed from.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from curvoco.base.jaxprs import words
from curvoco.base.pytrees import is_numeric, settings
from curvoco.simulation.game_id import hash_value

_RTOL = 1e-5  # normalizing a value again changes it by rounding


def validate_reconstruction(node: Any, arguments: dict[str, Any], swept: Collection[str]) -> None:
    """Raise if `type(node)(**arguments)` may differ from the user's call with `swept` changed."""
    cls = type(node)
    post_init = getattr(cls, "__post_init__", None)
    if not dataclasses.is_dataclass(cls) or not post_init:
        return
    if str(post_init.__module__).startswith("curvoco."):  # it keeps its original settings
        return
    current = settings(node)
    repeated = _construct_settings(cls, current) or current
    for name in (name for name in current if name not in swept):
        advice = f"Sweep {name} together with {', '.join(swept)}, as a tuple of paths"
        if _has_other_numbers(current[name], repeated[name]):
            raise ValueError(
                f"{cls.__name__}.__post_init__ changes {name} each time that it runs, so the "
                f"argument that was given is unknown. {advice}"
            )
        default = _construct_settings(cls, current, omitted=name)
        if not default or hash_value(default[name]) != hash_value(current[name]):
            continue
        kept, derived = (_construct_settings(cls, arguments, omitted) for omitted in (None, name))
        if kept and derived and hash_value(kept[name]) != hash_value(derived[name]):
            raise ValueError(
                f"{cls.__name__}.__post_init__ derives the default of {name} from a swept setting, "
                f"and it is unknown whether {name} was given. {advice}; its default value derives "
                "it again"
            )


def _construct_settings(
    cls: Any, arguments: dict[str, Any], omitted: str | None = None
) -> dict[str, Any] | None:
    """The settings of a new instance, or None if the constructor rejects the arguments."""
    try:
        return settings(cls(**{k: v for k, v in arguments.items() if k != omitted}))
    except Exception:  # a user's constructor may raise any class
        return None


def _has_other_numbers(first: Any, second: Any) -> bool:
    def flatten_numbers(tree: Any) -> np.ndarray:
        leaves = (x for x in jax.tree.leaves(tree) if is_numeric(x) or isinstance(x, int))
        return np.concatenate([[], *(np.ravel(words(leaf)) for leaf in leaves)])

    if first is second:
        return False
    first, second = flatten_numbers(first), flatten_numbers(second)
    tolerance = _RTOL * np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape != second.shape or not np.allclose(first, second, 0, tolerance, True)
