"""Reading and writing at indices that may be known only at run time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from curvoco.engine.scalar.cells import Cells, Table, Value, array_of
from curvoco.engine.scalar.graph import Graph, Node


class Windows(NamedTuple):
    """XLA's dimension numbers, in the order that a gather's and a scatter's share."""

    window_axes: Sequence[int]  # the axes of the result, or of the updates, that span a window
    collapsed: Sequence[int]  # the operand's axes along which a window is one entry
    indexed: Sequence[int]  # the operand's axis for each component of an index
    operand_batch: Sequence[int] = ()
    indices_batch: Sequence[int] = ()

    def spanned(self, ndim: int) -> list[int]:
        """The operand's axes that correspond to `window_axes`."""
        return [axis for axis in range(ndim) if axis not in (*self.collapsed, *self.operand_batch)]


class _Shift(NamedTuple):
    """How far an index moves a window through the flattened operand."""

    distance: Node
    possible: list[int]
    in_bounds: Node


def gather(
    cells: Cells,
    operand: Value,
    indices: np.ndarray,
    windows: Windows,
    shape: Any,
    fill: Node | None,
) -> np.ndarray:
    """Windows of the operand. One out of bounds is `fill`, or without it moves back inside."""
    graph = cells.graph

    def read(base: int, shift: _Shift) -> Node:
        if isinstance(operand, Table):
            index = graph.op("add", shift.distance, _index(graph, base))
            value = graph.lookup(operand.node, index)
        else:
            value = operand.flat[base + shift.possible[0]]
            for distance in shift.possible[1:]:
                here = graph.op("eq", shift.distance, _index(graph, distance))
                value = graph.op("select_n", here, value, operand.flat[base + distance])
        return value if fill is None else graph.op("select_n", shift.in_bounds, fill, value)

    places = _places(graph, operand.shape, indices, windows, shape, not isinstance(operand, Table))
    return array_of((read(*place) for place in places), shape)


def scatter(
    cells: Cells,
    operand: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    windows: Windows,
    combine: Callable[[Node, Node], Node],
    clip: bool,
) -> np.ndarray:
    """The operand with the updates combined into it. One out of bounds is dropped or clipped."""
    graph, entries = cells.graph, operand.flatten()
    places = _places(graph, operand.shape, indices, windows, updates.shape, True)
    for update, (base, shift) in zip(updates.flat, places, strict=True):
        for distance in shift.possible:
            here = graph.op("eq", shift.distance, _index(graph, distance))
            here = here if clip else graph.op("and", here, shift.in_bounds)
            old = entries[base + distance]
            entries[base + distance] = graph.op("select_n", here, old, combine(old, update))
    return entries.reshape(operand.shape)


def _places(
    graph: Graph, extent: Any, indices: np.ndarray, windows: Windows, shape: Any, listed: bool
) -> Iterator[tuple[int, _Shift]]:
    """For each entry of the windows: its flat position at index zero, and its window's shift."""
    strides = [math.prod(extent[axis + 1 :]) for axis in range(len(extent))]
    spanned = dict(zip(windows.spanned(len(extent)), windows.window_axes, strict=True))

    @functools.cache
    def shift(batch: tuple[int, ...]) -> _Shift:
        distance, possible, in_bounds = _index(graph, 0), [0], graph.constant(True)
        for axis, start in zip(windows.indexed, indices[batch], strict=True):
            last = extent[axis] - (shape[spanned[axis]] if axis in spanned else 1)
            lowest, highest = (
                graph.constant(start.dtype.type(end))
                for end in (0, min(last, np.iinfo(start.dtype).max))
            )
            clipped = graph.op("min", graph.op("max", start, lowest), highest)
            in_bounds = graph.op("and", in_bounds, graph.op("eq", clipped, start))
            clipped = graph.convert(clipped, np.int32)
            distance = graph.op(
                "add", distance, graph.op("mul", clipped, _index(graph, strides[axis]))
            )
            if listed:
                starts = [int(clipped.detail)] if clipped.kind == "constant" else range(last + 1)
                possible = [before + i * strides[axis] for before in possible for i in starts]
        return _Shift(distance, possible, in_bounds)

    for entry in np.ndindex(*shape):
        batch = tuple(i for axis, i in enumerate(entry) if axis not in windows.window_axes)
        base = sum(strides[axis] * entry[window_axis] for axis, window_axis in spanned.items())
        pairs = zip(windows.operand_batch, windows.indices_batch, strict=True)
        yield base + sum(strides[axis] * batch[i] for axis, i in pairs), shift(batch)


def _index(graph: Graph, value: int) -> Node:
    return graph.constant(np.int32(value))
