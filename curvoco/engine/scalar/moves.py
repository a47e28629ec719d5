"""Primitives that only rearrange entries, as NumPy functions of their operands and parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def _broadcast_in_dim(
    x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any
) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(
        np.expand_dims(x.transpose(np.argsort(broadcast_dimensions).tolist()), new_axes), shape
    )


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[(*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)]


def _pad(x: np.ndarray, value: np.ndarray, *, padding_config: Any, **_: Any) -> np.ndarray:
    for axis, (low, high, gap) in enumerate(padding_config):
        size = x.shape[axis]
        places = low + (gap + 1) * np.arange(size)
        source = np.full(low + high + size + gap * max(size - 1, 0), size)
        kept = (places >= 0) & (places < len(source))  # negative padding cuts entries off
        source[places[kept]] = np.flatnonzero(kept)
        filler = np.broadcast_to(value, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, filler], axis).take(source, axis)
    return x


MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "pad": _pad,
    "reshape": lambda x, *, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "rev": lambda x, *, dimensions, **_: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(dimensions),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "tile": lambda x, *, reps, **_: np.tile(x, reps),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    "unstack": lambda x, *, axis, **_: list(np.moveaxis(x, axis, 0)),
}
