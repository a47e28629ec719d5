"""Digests that tell whether runs of different calls played the same game."""

import contextlib
import dataclasses
import dis
import functools
import inspect
import sys
import types
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from curvoco.base.jaxprs import words
from curvoco.base.pytrees import settings
from curvoco.game import Game

_MAX_DEPTH = 24
_MAX_CONVERTED_SIZE = 1000  # a larger array is hashed in its own dtype, to avoid a copy


def compute_game_ids(games: Iterable[Game]) -> list[int]:
    """For each game, a positive digest of its environment, domain and comparator."""
    hasher = _Hasher()
    return [hasher.hash_game(game.env, game.domain, game.comparator) for game in games]


def compute_game_id(env: Any, domain: Any, comparator: Any = None) -> int:
    return _Hasher().hash_game(env, domain, comparator)


def hash_value(value: Any) -> int:
    return _Hasher().hash_value(value)


class _Hasher:
    """Hashes settings by value, and user code by its bytecode and the variables that it reads.

    A digest is the same in every process. Other library objects count by their type alone.
    """

    def __init__(self) -> None:
        # Each entry holds a reference to its object, so that the id is not reused.
        self._cache: dict[int, tuple[Any, int]] = {}

    def hash_game(self, env: Any, domain: Any, comparator: Any) -> int:
        return 1 + self.hash_value((env, domain, comparator))

    def hash_value(self, value: Any, depth: int = 0) -> int:
        if isinstance(value, int | float) and not isinstance(value, np.generic):
            return _hash_text(str(int(value) if value % 1 == 0 else value))  # 1 equals 1.0
        if value is None or isinstance(value, str | bytes):
            return _hash_text(repr(value))
        if depth > _MAX_DEPTH or _is_unreadable(value):
            return 0
        if id(value) not in self._cache:
            self._cache[id(value)] = value, 0  # the digest of a cyclic reference
            self._cache[id(value)] = value, self._hash_object(value, depth + 1)
        return self._cache[id(value)][1]

    def _hash_object(self, value: Any, depth: int) -> int:
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            array = np.asarray(words(value))
            if array.size <= _MAX_CONVERTED_SIZE or array.dtype.kind not in "biuf":
                return self.hash_value(array.tolist(), depth)
            header = _hash_text(f"{array.dtype} {array.shape}")
            return zlib.crc32(np.ascontiguousarray(array).data, header)
        digests = [self.hash_value(part, depth) for part in _list_parts(value)]
        return _hash_text(str(sorted(digests) if isinstance(value, set | frozenset) else digests))


def _is_unreadable(value: Any) -> bool:
    """User code may keep a tracer, or an array whose buffer was donated, in a variable."""
    if isinstance(value, jax.core.Tracer):
        return True
    return isinstance(value, jax.Array) and value.is_deleted()


def _hash_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


def _list_parts(value: Any) -> Iterable[Any]:
    if isinstance(value, type):
        bases = [base for base in value.__mro__ if _is_user_code(base)]
        members = [member for base in bases for member in vars(base).items()]
        public = [pair for pair in members if pair[0] == "__call__" or pair[0][:2] != "__"]
        return value.__name__, *public
    if dataclasses.is_dataclass(value):
        # Without the defaults, a digest survives a release that adds a setting.
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        given = settings(value).items()
        return type(value), *(pair for pair in given if not _is_default(pair[1], defaults[pair[0]]))
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_consts
    if callable(value) and inspect.isfunction(function := inspect.unwrap(value)):
        if not _is_user_code(function):
            return [function.__qualname__]
        names = _list_global_names(function.__code__)
        variables = [*(function.__closure__ or ()), *map(function.__globals__.get, names)]
        return function.__code__, function.__defaults__, function.__kwdefaults__, *variables
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # the variable is unbound
            return [value.cell_contents]
    return type(value), getattr(value, "__dict__", None) if _is_user_code(type(value)) else None


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = np.asarray(words(value))
        return value.ndim == 0 and value.item() == default
    return isinstance(value, int | float | str | None) and value == default


def _is_user_code(definition: Any) -> bool:
    package = str(definition.__module__).partition(".")[0]
    if package == "curvoco" or package in sys.stdlib_module_names:
        return False
    return "-packages" not in str(getattr(sys.modules.get(package), "__file__", ""))


@functools.lru_cache(maxsize=256)
def _list_global_names(code: types.CodeType) -> list[str]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return names + [name for inner in nested for name in _list_global_names(inner)]
