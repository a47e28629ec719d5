"""Make JAX read an array in a user's closure by its current values alone.

JAX caches the conversion of a NumPy array by its identity for as long as any trace holds the
result, even if the array has been edited or the 64-bit mode has changed. And the type of a JAX
array includes the mesh that it was made under, which spreads through a trace. No setting turns
either off, so two private entry points are wrapped. Outside a scope the wrappers change nothing.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from curvoco.base.fallback import warn_of_changed_interface

# By an array's id and the 64-bit mode: the array, which reserves the id, and its copy.
type _Snapshots = dict[tuple[int, bool], tuple[np.ndarray, np.ndarray]]

_snapshots: contextvars.ContextVar[_Snapshots | None] = contextvars.ContextVar("snapshots")
_drops_meshes = contextvars.ContextVar("drops_meshes", default=False)


@contextlib.contextmanager
def snapshot_arrays() -> Iterator[None]:
    """A scope in which this thread's JAX operations read a copy of each NumPy array."""
    is_wrapped = _install_wrappers()
    if not is_wrapped:
        jax.clear_caches()  # releases the traces that hold conversions
    token = _snapshots.set({})
    try:
        yield
    finally:
        _snapshots.reset(token)
        if not is_wrapped:
            jax.clear_caches()


@contextlib.contextmanager
def drop_meshes() -> Iterator[None]:
    """A scope within `snapshot_arrays` in which an array on a mesh is read as an unsharded one."""
    token = _drops_meshes.set(True)
    try:
        yield
    finally:
        _drops_meshes.reset(token)


@functools.cache
def _install_wrappers() -> bool:
    """Return whether this release of JAX has the entry points."""
    try:
        from jax._src import dtypes
        from jax._src.array import ArrayImpl
        from jax._src.core import pytype_aval_mappings
        from jax._src.dtypes import canonicalize_value
        from jax._src.literals import TypedNdArray
        from jax._src.random.prng import PRNGKeyArray

        type_rules = {cls: pytype_aval_mappings[cls] for cls in (ArrayImpl, PRNGKeyArray)}
    except (ImportError, KeyError) as error:
        warn_of_changed_interface(error)
        return False

    def has_mesh_to_drop(value: Any) -> bool:
        if not _drops_meshes.get():
            return False
        data = value._base_array if type(value) is PRNGKeyArray else value
        return (
            type(data) is ArrayImpl
            and isinstance(data.sharding, jax.NamedSharding)
            and data.is_fully_addressable
        )

    def get_type(value: Any) -> Any:
        if has_mesh_to_drop(value):
            return jax.core.ShapedArray(value.shape, value.dtype, value.aval.weak_type)
        return type_rules[type(value)](value)

    def canonicalize(value: Any) -> Any:
        if not has_mesh_to_drop(value):
            return canonicalize_value(_get_snapshot(value))
        if type(value) is PRNGKeyArray:
            return PRNGKeyArray(value._impl, np.asarray(value._base_array))
        return TypedNdArray(np.asarray(value), aval=get_type(value))

    dtypes.canonicalize_value = canonicalize
    pytype_aval_mappings.update(dict.fromkeys(type_rules, get_type))
    return True


def _get_snapshot(value: Any) -> Any:
    """In a scope, the copy of a NumPy array. Any other value is returned as it is."""
    snapshots = _snapshots.get(None)
    if snapshots is None or type(value) not in (np.ndarray, np.memmap):
        return value
    key = id(value), jax.enable_x64.value
    if key not in snapshots or not np.array_equal(*snapshots[key]):
        snapshots[key] = value, np.array(value)
    return snapshots[key][1]
