"""The caches that hold programs, and a bound on the bytes that they keep for deleted user code."""

import functools
from collections.abc import Callable
from typing import Any

from curvoco.base import jaxprs

_MAX_ENTRIES = 128
_MAX_ORPHANED_BYTES = 2**26

_caches: list[Any] = []
_orphaned_bytes: dict[int, int] = {}  # by a program's hash


def cache_by_program(function: Callable[..., Any]) -> Any:
    """An LRU cache whose keys or values hold programs. `jax.clear_caches()` clears it."""
    cached = functools.lru_cache(maxsize=_MAX_ENTRIES)(function)
    jaxprs.register_backend_cache(cached, function.__qualname__)
    _caches.append(cached)
    return cached


def record_orphan(program_hash: int, constant_bytes: int) -> None:
    """Count a program whose trace is no longer cached, and clear the caches if over the limit.

    Below the limit its compiled code stays, because a new function may trace to an equal program.
    """
    _orphaned_bytes[program_hash] = constant_bytes
    if sum(_orphaned_bytes.values()) > _MAX_ORPHANED_BYTES:
        _orphaned_bytes.clear()
        for cached in _caches:
            cached.cache_clear()
