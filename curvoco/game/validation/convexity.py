"""A search for two points of the set that prove a loss non-convex.

The solver's lower bound, and so the regret and its gap, hold only for a convex objective.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from curvoco.base import checks
from curvoco.game.validation.sampling import Geometry

_EPS32 = float(np.finfo(np.float32).eps)  # a loss may compute in float32 within a float64 run
_NEIGHBORHOOD = 1 / 32  # the relative size of the region from which a Hessian is estimated
_MIN_JUMP = 0.01  # of the loss's range: values cancel more digits than gradients do


def validate_convexity(
    name: str,
    evaluate: Callable[[int, np.ndarray], Any],
    points: np.ndarray,
    geometry: Geometry,
    batch_count: int,
) -> None:
    """`evaluate` gives the values and gradients of some draws' losses at points.

    Pairs of random points miss a few concave directions among many convex ones. So the least
    eigenvector of the Hessian is estimated in some neighborhoods, and tested too.
    """
    draw_step = max(1, 16 // batch_count)

    def evaluate_rows(batch_index: int, rows: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        bound, outputs = evaluate(batch_index, rows)
        values, gradients = (np.where(np.isfinite(a), a, np.nan)[::draw_step] for a in outputs)
        return bound, values, gradients.reshape(*values.shape, -1)

    centroid = points.mean(axis=0)
    if not np.isfinite(centroid).all():
        return
    left, widths, basis = np.linalg.svd(points - centroid, full_matrices=False)
    noise = 64 * np.finfo(geometry.dtype).eps * np.abs(points).max() * points.size**0.5
    rank = np.count_nonzero(widths > noise)
    if not rank:
        return
    magnitude = 1 + np.linalg.norm(geometry.center / geometry.radius)

    for batch_index in range(1 + batch_count // 16):
        bound, values, gradients = evaluate_rows(batch_index, points)
        largest = np.fmax.reduce(np.linalg.norm(gradients, axis=2), axis=1)
        gradient_noise = 16 * magnitude * (_EPS32 * largest + np.finfo(geometry.dtype).eps * bound)
        spread = np.fmax.reduce(values, axis=1) - np.fmin.reduce(values, axis=1)
        value_noise = _MIN_JUMP * spread + 16 * _EPS32 * np.fmax.reduce(np.abs(values), axis=1)
        noises = gradient_noise, value_noise + gradient_noise * geometry.radius
        _validate_pairs(name, points, values, gradients, *noises)

        base = centroid if batch_index == 0 else points[-batch_index]
        nearby = geometry.round_points(base + _NEIGHBORHOOD * (points - base))
        _, values, gradients = evaluate_rows(batch_index, nearby)
        _validate_pairs(name, nearby, values, gradients, *noises)

        hessians = (left[:, :rank] / widths[:rank]).T @ np.nan_to_num(gradients) @ basis[:rank].T
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(hessians + hessians.mT))
        draw_index = eigenvalues[:, 0].argmin()
        if eigenvalues[draw_index, 0] < 0:
            direction = eigenvectors[draw_index, :, 0] @ basis[:rank]
            steps = geometry.radius * np.linspace(-1, 1, len(points))[:, None] ** 3
            line = geometry.project_points(base + steps * direction)
            line = geometry.round_points(base + 0.999 * (line - base))
            _validate_pairs(name, line, *evaluate_rows(batch_index, line)[1:], *noises)


def _validate_pairs(
    name: str,
    points: np.ndarray,
    values: np.ndarray,
    gradients: np.ndarray,
    gradient_noise: np.ndarray,
    value_noise: np.ndarray,
) -> None:
    """Between any two points the slope must not decrease, nor the value fall below a tangent."""
    offsets = points - points.mean(axis=0)
    squares = np.vecdot(offsets, offsets)
    distances = np.sqrt(
        np.abs(squares[:, None] + squares - 2 * offsets @ offsets.T) + 1e-14 * squares.max()
    )
    for value, gradient, *noise in zip(values, gradients, gradient_noise, value_noise, strict=True):
        # Entry [i, j] is the change of the tangent at point i, from there to point j.
        tangents = gradient @ offsets.T - np.vecdot(gradient, offsets)[:, None]
        violated = tangents + tangents.T > noise[0] * distances
        violated |= value[:, None] + tangents - value > noise[1]
        if violated.any():
            excess = np.where(violated, tangents + tangents.T, -np.inf)
            first, second = points[
                [*np.unravel_index(np.nan_to_num(excess).argmax(), excess.shape)]
            ]
            raise ValueError(
                f"{name} is not convex on domain: convexity fails between x = "
                f"{checks.shown(first)} and x = {checks.shown(second)}, so the best point cannot "
                "be certified. Use a convex loss, or name a comparator"
            )
