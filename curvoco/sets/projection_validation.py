"""Tests of a user's projection that use only its values. Points are the rows of NumPy arrays."""

from collections.abc import Callable

import numpy as np

from curvoco.base import checks

type Projection = Callable[[np.ndarray], np.ndarray]

POINT_COUNT, _ASCENT_STEPS = 16, 3
_MAX_DIRECTIONS, _MAX_ENTRIES = 64, 2**24  # over the finite differences of one ascent step
_DIFFERENCE_STEP, _LINE_STEPS = 0.01, 3.0 ** np.arange(-5, 2)  # relative to the size of the set
_FEASIBILITY_TOLERANCE, _OPTIMALITY_TOLERANCE = 1e-3, 2e-5  # likewise
_DIAMETER_TOLERANCE = 0.02  # accepts a diameter rounded to two digits
_MAX_DIAMETER_RATIO = 16  # to the measured width, up to which `diameter` serves as the set's size


def maximize_by_ascent(
    project: Projection, starts: np.ndarray, normals: np.ndarray, size: float
) -> np.ndarray:
    """Points `project(y)` with a large `<normal, project(y)>`, for `y` from `starts` onwards.

    In many dimensions, no random point of a set shows that a boundary point is not optimal.
    """
    rng, dim = np.random.default_rng(0), starts.shape[1]
    direction_count = int(np.clip(_MAX_ENTRIES // starts.size, 2, _MAX_DIRECTIONS))
    inputs, best = starts.copy(), project(starts).copy()
    for _ in range(_ASCENT_STEPS):
        gradients, origins = np.zeros_like(inputs), inputs.copy()
        for direction in np.linalg.qr(rng.normal(size=(dim, min(dim, direction_count))))[0].T:
            step = _DIFFERENCE_STEP * size * direction
            change = (project(origins + step) - project(origins - step)) / size
            gradients += np.vecdot(normals, change)[:, None] * direction
        lengths = np.linalg.norm(gradients, axis=1, keepdims=True)
        for step in _LINE_STEPS * size:
            candidates = origins + step * gradients / np.where(lengths > 0, lengths, 1)
            projected = project(candidates)
            improved = np.vecdot(normals, projected - best) > 0
            inputs[improved], best[improved] = candidates[improved], projected[improved]
    return best


def validate_projection(
    project: Projection, center: np.ndarray, diameter: float, eps: float
) -> None:
    """Raise unless `project` acts as the Euclidean projection onto a convex set this large."""

    def raise_if(failed: np.ndarray, points: np.ndarray, failure: str) -> None:
        if failed.any():
            raise ValueError(
                "project is not the Euclidean projection onto a convex set: at y = "
                f"{checks.shown(points[failed.argmax()])}, {failure}"
            )

    def project_finite(points: np.ndarray) -> np.ndarray:
        projected = project(points)
        raise_if(~np.isfinite(projected).all(axis=1), points, "project(y) is not finite")
        return projected

    directions = np.random.default_rng(0).normal(size=(POINT_COUNT // 2, len(center)))
    directions[::2] **= 5  # nearly along an axis
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    directions = np.concatenate([directions, -directions])

    def measure_set(size: float) -> tuple[np.ndarray, float, float]:
        """Extreme points, their largest distance, and the rounding error of projecting them."""
        extremes = project_finite(center + 2 * size * directions)
        width = max(_compute_norms(extremes - point).max() for point in extremes)
        return extremes, width, 16 * eps * (np.hypot.reduce(np.abs(center)) + 2 * size)

    extremes, width, rounding = measure_set(diameter)
    if width > (1 + _DIAMETER_TOLERANCE) * diameter + rounding:
        raise ValueError(f"diameter is {diameter:g}, but project returns points {width:g} apart")
    if diameter > _MAX_DIAMETER_RATIO * width:  # the tolerances must not grow with a loose bound
        extremes, width, rounding = measure_set(_MAX_DIAMETER_RATIO * width)
    if not width:
        return

    inputs = center + width * np.geomspace(2, 0.2, POINT_COUNT)[:, None] * directions
    outputs = project_finite(inputs)
    error = 0.0
    for points, failure in [
        (outputs, "project moves y, which is one of its own outputs"),
        ((outputs + extremes[::-1]) / 2, "project moves y, the midpoint of two of its outputs"),
    ]:
        errors = _compute_norms(project_finite(points) - points)
        raise_if(errors > _FEASIBILITY_TOLERANCE * width + rounding, points, failure)
        error = max(error, errors.max())

    normals = (inputs - outputs) / width
    moves = (maximize_by_ascent(project, inputs, normals, width) - outputs) / width
    tolerance = _OPTIMALITY_TOLERANCE + (rounding + 4 * error) / width
    suboptimal = np.vecdot(normals, moves) > tolerance * sum(map(_compute_norms, (normals, moves)))
    raise_if(suboptimal, inputs, "project(y) is not the nearest point of the set")


def _compute_norms(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows, axis=1)
