"""Whether a named comparator is in the set."""

from collections.abc import Callable
from typing import Any

import numpy as np

from curvoco.base import checks
from curvoco.game.validation.sampling import Geometry

_RELATIVE_TOLERANCE = 1e-5  # covers a coordinate typed to six significant digits
_ABSOLUTE_TOLERANCE = 1e-6  # covers one typed to six decimals


def validate_comparator(comparator: np.ndarray, geometry: Geometry) -> None:
    """Raise unless rounding each coordinate can explain the distance from the set."""
    point = geometry.round_points(np.ravel(comparator))
    normal = point - geometry.project_points(point[None])[0]
    distance = np.hypot.reduce(np.abs(normal))
    scale = np.hypot.reduce(np.abs(geometry.center)) + geometry.radius
    if not distance > 8 * len(point) ** 0.5 * np.finfo(geometry.dtype).eps * scale:
        return
    tolerances = np.minimum(_RELATIVE_TOLERANCE * np.abs(point), geometry.radius / 1000)
    tolerances += np.finfo(np.float32).eps * np.abs(point)
    tolerances += _ABSOLUTE_TOLERANCE * min(geometry.radius, 1)
    if distance > np.abs(normal / distance) @ tolerances:
        raise ValueError(
            f"comparator {checks.shown(comparator)} is outside domain, at distance {distance:.3g}. "
            "Pass a point of the set, such as domain.project(comparator)"
        )


def validate_comparator_by_round(
    comparator: np.ndarray, evaluate: Callable[[int, np.ndarray], Any], batch_count: int
) -> None:
    """For a set that changes each round. `evaluate` gives each draw's round and distance."""
    tolerance = _RELATIVE_TOLERANCE * np.linalg.norm(comparator)
    for batch_index in range(batch_count):
        _, (ts, distances) = evaluate(batch_index, np.reshape(comparator, (1, -1)))
        if (outside := distances > tolerance).any():
            index = outside.argmax()
            raise ValueError(
                f"comparator {checks.shown(comparator)} is outside the set that domain can have in "
                f"round {ts.flat[index]:.0f}, at distance {distances.flat[index]:.3g}. It must be "
                "in the set of every round"
            )
