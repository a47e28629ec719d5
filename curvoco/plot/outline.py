"""The boundary of a set in the plane, from linear minimisation alone."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_BATCH = 32  # directions in each call, so that one compilation serves all
_BULGE = 5e-5  # how far the set may reach past a chord, over its width in that direction
_NOISE = 1e-9  # the same over its length, for a set with no width
_MAX_POINTS = 2000


def outline(domain: Any) -> np.ndarray:
    """Boundary points in anticlockwise order: every corner, and enough of a curve to look smooth.

    Each chord is split at the point of the set that lies furthest beyond it. On a polygon that is
    a corner, so the chords end as its edges. Call it in 64-bit mode.
    """
    furthest = _furthest(domain)
    points = furthest(np.array([[1.0, 0], [0, 1], [-1, 0], [0, -1]]))
    floor = _NOISE * np.ptp(points, axis=0).max() + 8 * np.spacing(np.abs(points).max())
    unsettled = np.ones(len(points), bool)  # for the chord that starts at each point
    while len(points) < _MAX_POINTS:
        chords = np.roll(points, -1, axis=0) - points
        lengths = np.hypot(*chords.T)
        (at,) = np.nonzero(unsettled & (lengths > floor))
        if not at.size:
            break
        normals = chords[at, ::-1] * [1, -1] / lengths[at, None]
        found = furthest(normals)
        widths = np.ptp((points - points[0]) @ normals.T, axis=0)
        beyond = np.vecdot(found - points[at], normals) > _BULGE * widths + floor
        unsettled[:] = False
        unsettled[at[beyond]] = True
        points = np.insert(points, at[beyond] + 1, found[beyond], axis=0)
        unsettled = np.insert(unsettled, at[beyond] + 1, True)
    return points


def _furthest(domain: Any) -> Callable[[np.ndarray], np.ndarray]:
    batched = jax.jit(jax.vmap(lambda g: domain.minimize_linear(g)))
    compiled = batched.lower(np.zeros((_BATCH, 2))).compile()

    def furthest(directions: np.ndarray) -> np.ndarray:
        batches = np.resize(-directions, (-(-len(directions) // _BATCH), _BATCH, 2))
        found = np.concatenate([np.asarray(compiled(batch), float) for batch in batches])
        if not np.isfinite(found).all():
            raise ValueError("domain cannot be drawn: its minimize_linear is not always finite")
        return found[: len(directions)]

    return furthest
