"""Frozen dataclasses as pytrees, and their settings."""

import dataclasses
import types
from collections.abc import Iterable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

STATIC = {"static": True}
# The attribute in which a constructor keeps the arguments that it replaced by derived values.
_ORIGINAL_SETTINGS = "original_settings"


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a frozen dataclass whose fields are leaves, except those marked `STATIC`.

    `jax.tree_util.register_dataclass` rebuilds through the constructor, which would run the input
    checks on placeholders and batches. This rebuilds without it.
    """
    made: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(made)
    static = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in static]

    def flatten(node: T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        stored = vars(node)
        children = [(jax.tree_util.GetAttrKey(name), stored[name]) for name in traced]
        return children, tuple(stored[name] for name in static)

    def unflatten(fixed: tuple[Any, ...], children: Iterable[Any]) -> T:
        node = object.__new__(cls)
        vars(node).update(zip([*static, *traced], [*fixed, *children], strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


class StoredApart:
    """A field that keeps what the user gave, and still reads as the method of that name."""

    def __init__(self, name: str, method: Any) -> None:
        self._name, self._method = name, method

    def __get__(self, node: Any, owner: type) -> Any:
        if node is None:
            raise AttributeError(self._name)  # so that the field has no default
        return types.MethodType(self._method, node)

    def __set__(self, node: Any, value: Any) -> None:
        store(node, **{self._name: value})


def store(node: Any, **values: Any) -> None:
    """Replace fields of a frozen dataclass by their checked values, in `__post_init__`."""
    vars(node).update(values)


def replaced[T](node: T, **values: Any) -> T:
    """A copy of a frozen dataclass with other fields, which are not checked."""
    copy = object.__new__(type(node))
    store(copy, **vars(node) | values)
    vars(copy).pop(_ORIGINAL_SETTINGS, None)
    return copy


def settings(node: Any) -> dict[str, Any]:
    """The constructor arguments of a dataclass or named tuple, with open defaults left open."""
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node) if field.init]
    else:
        names = getattr(node, "_fields", [])
    stored = getattr(node, "__dict__", {})
    values = {name: stored[name] if name in stored else getattr(node, name) for name in names}
    return values | stored.get(_ORIGINAL_SETTINGS, {})


def is_numeric(leaf: Any) -> bool:
    """Whether the leaf is traced. A Python int is not: in JAX, `2**-k` would be 0."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, jax.Array | float)


def is_real(leaf: Any) -> bool:
    """Whether the leaf holds floating-point numbers."""
    if isinstance(leaf, float):
        return True
    return hasattr(leaf, "dtype") and is_numeric(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def cast[T](tree: T, dtype: Any) -> T:
    """The tree with its floating-point leaves as JAX arrays of `dtype`."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_real(leaf) else leaf, tree)


def either[T](condition: Any, chosen: T, other: T) -> T:
    """`jnp.where` on each leaf of two trees."""
    return jax.tree.map(lambda *both: jnp.where(condition, *both), chosen, other)


def copied[T](tree: T) -> T:
    """The tree with new NumPy arrays, to pass to compiled code.

    While any trace that read an array is alive, JAX gives it that trace's dtype, and then fails if
    the user has changed the 64-bit setting.
    """
    return jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def is_built_in(tree: Any) -> bool:
    """Whether the tree holds only this package's code, so its structure fixes what it computes."""
    return _is_built_in(jax.tree.structure(tree)) and all(map(is_numeric, jax.tree.leaves(tree)))


def _is_built_in(structure: Any) -> bool:
    if structure.node_data() is None:
        return True
    kind, static = structure.node_data()
    ours = kind.__module__.split(".")[0] in ("curvoco", "builtins")
    functions = any(map(callable, jax.tree.leaves(static)))
    return ours and not functions and all(map(_is_built_in, structure.children()))
