"""Checks of users' input. They use NumPy, so that nothing compiles, and let tracers through."""

import contextlib
import difflib
import numbers
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_DIM = 10**7


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def shown(value: Any) -> str:
    """A value as a message quotes it, cut short if it is long."""
    if isinstance(value, np.ndarray | np.generic):
        return np.array2string(np.asarray(value), threshold=8, separator=", ")
    return reprlib.repr(value)


def whole(name: str, value: Any, low: int, high: int) -> int:
    """An integer in `[low, high]`. A float such as `1e6` counts when it is whole."""
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    if is_array and value.ndim == 0 and not is_traced(value):
        value = convert_array(name, value).item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, got {shown(value)}")
    number: Any = value
    if number > high:
        raise ValueError(f"{name} must be at most {high:,}, got {shown(value)}")
    if number < low:
        raise ValueError(f"{name} must be at least {low}, got {shown(value)}")
    if number % 1 != 0:
        raise ValueError(f"{name} must be a whole number, got {shown(value)}")
    return int(number)


def seed(value: Any) -> int:
    return whole("seed", value, 0, 2**63 - 1)


def convert_array(name: str, value: Any) -> np.ndarray:
    """A NumPy copy that JAX accepts: no mask, native byte order, and at most 64 bits a float."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
            raise ValueError(f"{name} has masked entries. Fill them in, or remove them")
    try:
        array = np.array(value)
    except ValueError:
        raise ValueError(f"{name} must be an array, but its rows differ in length") from None
    dtype = float if array.dtype.type is np.longdouble else array.dtype.newbyteorder("=")
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def convert_leaves[T](name: str, tree: T) -> T:
    """A user's pytree with `convert_array` applied, and 16-bit floats widened, where needed."""

    def needs_conversion(leaf: Any) -> bool:
        if not isinstance(leaf, np.ndarray | np.generic):
            return False
        is_unusual_float = _is_float(leaf) and leaf.dtype not in (np.float32, np.float64)
        return isinstance(leaf, np.ma.MaskedArray) or not leaf.dtype.isnative or is_unusual_float

    def convert(leaf: Any) -> Any:
        return _widen_floats(convert_array(name, leaf)) if needs_conversion(leaf) else leaf

    needed = any(map(needs_conversion, jax.tree.leaves(tree)))
    return jax.tree.map(convert, tree) if needed else tree


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)  # to NumPy, bfloat16 is not a float


def _widen_floats(array: Any) -> Any:
    return array.astype(float) if _is_float(array) and array.dtype.itemsize < 4 else array


def require_same_index(**values: Any) -> None:
    """Refuse to pair the rows of two labelled arrays by position unless their indexes are equal."""
    indexes = [index for index in map(_get_row_index, values.values()) if index is not None]
    if len(indexes) == 2 and not indexes[0].equals(indexes[1]):
        first, second = (shown(index.tolist()) for index in indexes)
        raise ValueError(
            f"{' and '.join(values)} have different indexes, {first} and {second}. Align them "
            "with reindex, or pass NumPy arrays to pair them by position"
        )


def _get_row_index(value: Any) -> Any:
    """That of a pandas object or an xarray array, or None."""
    if hasattr(value, "iloc"):
        return value.index
    return value.indexes.get(value.dims[0]) if hasattr(value, "isel") and value.dims else None


def reals(name: str, value: Any, ndim: int | None = None, *, finite: bool = True) -> Any:
    """Real numbers with every digit they were given: a float, or a read-only array."""
    kind = {0: "a number", 1: "a list of numbers", 2: "a matrix", None: "an array of numbers"}[ndim]
    traced = is_traced(value)
    array = _widen_floats(jnp.asarray(value) if traced else convert_array(name, value))
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be {kind}, got {shown(value)}")
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must be {kind}, got shape {array.shape}")
    if array.size == 0:
        raise ValueError(f"{name} must not be empty")
    if array.dtype.kind != "f":
        array = array.astype(float)
    if traced:
        return array
    if finite:
        require(name, array, np.isfinite(array), "finite")
    require(name, array, ~np.isnan(array), "a number")
    array.flags.writeable = False
    return float(array) if array.ndim == 0 else array


def positive(name: str, value: Any, ndim: int = 0) -> Any:
    value = reals(name, value, ndim)
    require(name, value, value > 0, "positive")
    return value


def nonnegative(name: str, value: Any) -> Any:
    value = reals(name, value, ndim=0)
    require(name, value, value >= 0, "at least 0")
    return value


def point(name: str, value: Any) -> Any:
    value = reals(name, value)
    if np.ndim(value) not in (1, 2):
        raise ValueError(f"{name} must be a vector or a matrix, got shape {np.shape(value)}")
    return value


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be a Python function, got {shown(value)}")
    return value


def probability(name: str, value: Any) -> Any:
    value = reals(name, value, ndim=0)
    require(name, value, (value >= 0) & (value <= 1), "between 0 and 1")
    return value


def positive_or_none(node: Any, *names: str) -> dict[str, Any]:
    """The checked values of those of these settings that were given."""
    given = {name: getattr(node, name) for name in names}
    return {name: positive(name, value) for name, value in given.items() if value is not None}


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be true or false, got {shown(value)}")
    return bool(value)


def require(name: str, value: Any, holds: Any, quality: str) -> None:
    """Name the first entry of `value` at which `holds` is false."""
    if is_traced(holds) or np.all(holds):
        return
    place = np.unravel_index(np.argmin(holds), np.shape(holds))
    where = f" at index {[int(i) for i in place]}" if place else ""
    raise ValueError(f"{name} must be {quality}, got {np.asarray(value)[place]}{where}")


def one_of(what: str, value: Any, valid: Iterable[str]) -> str:
    """The valid name that `value` is, letter case aside. An error suggests the nearest."""
    valid = list(valid)
    if isinstance(value, str):
        same = [name for name in valid if name.casefold() == value.strip().casefold()]
        if value in valid or len(same) == 1:
            return value if value in valid else same[0]
    folded = {name.casefold(): name for name in valid}
    near = difflib.get_close_matches(str(value).casefold(), folded, n=1)
    hint = f" Did you mean {folded[near[0]]!r}?" if near else ""
    raise ValueError(f"unknown {what} {value!r}.{hint} Choose from: {', '.join(valid) or '(none)'}")


def dtype_name(dtype: Any) -> str:
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    return one_of("dtype", name, ["float32", "float64"])


def has_members(name: str, value: Any, members: Iterable[str], example: str) -> None:
    """Check that an object follows a protocol."""
    if isinstance(value, type):
        raise TypeError(f"{name} must be an instance, not a class: write {value.__name__}(...)")
    missing = [member for member in members if not hasattr(value, member)]
    if missing:
        raise TypeError(
            f"{name} must be like {example}, but {shown(value)} has no {', '.join(missing)}"
        )


@contextlib.contextmanager
def naming(place: str | None) -> Iterator[None]:
    """Say where a mistake in the input is, ahead of what it is."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if place and (type(error) in (ValueError, TypeError) or _is_ours(error)):
            error.args = (f"{place}: {error}",)
        raise


def _is_ours(error: Exception) -> bool:
    return type(error).__module__.startswith("curvoco.")


def text_of(path: Path, max_bytes: int) -> str:
    whole("the file's size in bytes", path.stat().st_size, 0, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("this is not UTF-8 text; save the file as UTF-8") from None
