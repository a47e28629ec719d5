"""Arrays as NumPy object arrays of graph nodes, so that indexing them costs nothing at run time."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from curvoco.base import jaxprs
from curvoco.engine.scalar.graph import Graph, Node, Unsupported

MAX_CELLS = 8192
PACK_FROM = 5


@dataclasses.dataclass(frozen=True)
class Table:
    """An array that all seeds share, as one pack. It may be huge, as long as it is only indexed."""

    node: Node
    shape: tuple[int, ...]


type Value = np.ndarray | Table


def stored_type(aval: Any) -> jax.ShapeDtypeStruct:
    """How a value is held: a random key is its two words, along a last axis."""
    if not jaxprs.is_key(aval):
        if not hasattr(aval, "dtype") or np.dtype(aval.dtype).kind not in "biuf":
            raise Unsupported(f"it has no values of type {aval}")
        if jax.dtypes.canonicalize_dtype(aval.dtype) != aval.dtype:
            raise Unsupported(f"it has no values of type {aval} while jax_enable_x64 is off")
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    if str(aval.dtype) != "key<fry>":
        raise Unsupported(f"it draws only from threefry2x32 keys, not from {aval.dtype}")
    return jax.ShapeDtypeStruct((*aval.shape, 2), np.uint32)


def array_of(nodes: Iterable[Node], shape: Sequence[int]) -> np.ndarray:
    check_size(shape)
    return np.fromiter(nodes, object, math.prod(shape)).reshape(shape)


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_CELLS:
        raise Unsupported(f"an array of shape {tuple(shape)} has more than {MAX_CELLS} entries")


def check_limit(size: int, limit: int, operation: str) -> None:
    if size > limit:
        raise Unsupported(f"it writes out {operation} only up to size {limit}, not {size}")


class Cells:
    """Operations on such arrays.

    An axis of length `PACK_FROM` or more, such as an axis of experts, is kept as a pack: one
    operation serves the whole axis, so code and compile time do not grow with its length.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def of(self, value: Value) -> np.ndarray:
        if not isinstance(value, Table):
            return value
        entries = range(math.prod(value.shape))
        return array_of((self.graph.pick(value.node, i) for i in entries), value.shape)

    def constant(self, value: Any, aval: Any) -> Table:
        value = np.asarray(jaxprs.words(value), stored_type(aval).dtype)
        return Table(self.graph.constant(value.ravel() if value.ndim else value), value.shape)

    def packed_axis(self, shape: Sequence[int]) -> int | None:
        return next((axis for axis, n in enumerate(shape) if n >= PACK_FROM), None)

    def inputs(self, stored: jax.ShapeDtypeStruct) -> list[Node]:
        """New input nodes for an array, as `columns` would lay it out."""
        check_size(stored.shape)
        axis = self.packed_axis(stored.shape)
        size = 0 if axis is None else stored.shape[axis]
        return [self.graph.input(stored.dtype, size) for _ in range(stored.size // max(size, 1))]

    def columns(self, array: np.ndarray) -> list[Node]:
        """The array as few nodes: a pack for each line along its packed axis."""
        return self._columns(array, self.packed_axis(array.shape))

    def from_columns(self, nodes: Iterable[Node], shape: Sequence[int]) -> np.ndarray:
        """The inverse of `columns`. It takes only as many nodes as it needs."""
        return self._from_columns(nodes, shape, self.packed_axis(shape))

    def each(self, function: Callable[..., Node], *arrays: np.ndarray) -> np.ndarray:
        """Apply an elementwise function, with broadcasting."""
        arrays = np.broadcast_arrays(*arrays)
        shape = arrays[0].shape
        check_size(shape)
        axis = self._axis_already_packed(arrays) if math.prod(shape) else None
        columns = zip(*(self._columns(array, axis) for array in arrays), strict=True)
        return self._from_columns([function(*args) for args in columns], shape, axis)

    def packs_along(self, array: np.ndarray, axis: int) -> list[Node]:
        """The lines along an axis, if that is how the array is packed; otherwise nothing."""
        return self._columns(array, axis) if axis == self._axis_already_packed([array]) else []

    def _axis_already_packed(self, arrays: Sequence[np.ndarray]) -> int | None:
        """Of the long axes, the first along which an operand comes from a pack."""
        shape = arrays[0].shape
        long = [axis for axis, n in enumerate(shape) if n >= PACK_FROM]
        for axis in long if len(long) > 1 else ():
            starts = (np.moveaxis(array, axis, -1).flat[:2] for array in arrays)
            if any(
                a.kind == b.kind == "pick" and (a.args, a.detail + 1) == (b.args, b.detail)
                for a, b in starts
            ):
                return axis
        return long[0] if long else None

    def _columns(self, array: np.ndarray, axis: int | None) -> list[Node]:
        if axis is None:
            return list(array.flat)
        lines = np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])
        return [self.graph.pack(list(line)) for line in lines]

    def _from_columns(
        self, nodes: Iterable[Node], shape: Sequence[int], axis: int | None
    ) -> np.ndarray:
        if axis is None:
            return array_of(nodes, shape)
        picks = (self.graph.pick(node, i) for node in nodes for i in range(shape[axis]))
        return np.moveaxis(
            array_of(picks, (*shape[:axis], *shape[axis + 1 :], shape[axis])), -1, axis
        )
