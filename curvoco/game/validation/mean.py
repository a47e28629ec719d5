"""A sequential test of an environment's stated mean loss against its draws."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from curvoco.base import checks

_MIN_BATCHES_TO_REFUSE, _MAX_BATCHES = 64, 4096
_MAX_UNDECIDABLE_BATCHES = 256  # more are drawn only for a bias that `_MAX_BATCHES` would refuse
_ACCEPTED_Z_SCORE = 3  # below it, no further batch is drawn
_LOG_INVERSE_LEVEL = math.log(1e12)  # of refusing a true mean, for each point and batch


def extend_linearly(evaluate_slopes: Callable[[int, np.ndarray], Any]) -> Callable[..., Any]:
    """Affine losses at many points from one gradient each, which allows far more draws."""

    def evaluate(batch_index: int, points: np.ndarray) -> Any:
        bound, slopes = evaluate_slopes(batch_index, points[:1])
        return bound, [slope.reshape(len(slope), -1) @ (points - points[0]).T for slope in slopes]

    return evaluate


def validate_mean(
    name: str,
    evaluate: Callable[[int, np.ndarray], Any],
    points: np.ndarray,
    eps: float,
    min_batch_count: int,
) -> None:
    """`evaluate` gives the drawn and the stated loss at each point.

    Only differences from the first point are compared, since regret ignores an added constant.
    A refusal needs an empirical Bernstein bound to be exceeded. Its range term uses the gradient
    bound, which covers events too rare to have been drawn, or the largest draw if that is larger,
    which covers heavy tails.
    """
    distances = np.linalg.norm(points[1:] - points[0], axis=1)
    count, sums = 0, np.zeros((3, len(distances)))
    largest, magnitude = np.zeros_like(distances), 0.0
    for batch_index in range(_MAX_BATCHES):
        bound, (drawn, stated) = evaluate(batch_index, points)
        magnitude = max(magnitude, np.abs(drawn).mean(), np.abs(stated).mean())
        drawn, stated = drawn[:, 1:] - drawn[:, :1], stated[:, 1:] - stated[:, :1]
        residuals, count = drawn - stated, count + len(drawn)
        sums += residuals.sum(axis=0), np.vecdot(residuals.T, residuals.T), stated.sum(axis=0)
        largest = np.maximum(largest, np.abs(residuals).max(axis=0))
        bias, square, stated_mean = sums / count
        standard_error = np.sqrt(np.maximum(square - bias * bias, 0) / count)
        excess = np.abs(bias) - 16 * eps * magnitude - eps**0.5 * np.abs(stated_mean)
        # A non-finite loss compares false here, and is reported by the run itself.
        suspect = np.any(excess > _ACCEPTED_Z_SCORE * standard_error)
        if not suspect and batch_index + 1 >= min_batch_count:
            return
        margin = excess - math.sqrt(2 * _LOG_INVERSE_LEVEL) * standard_error
        range_term = 2 * _LOG_INVERSE_LEVEL * np.maximum(bound * distances, largest) / count
        contradicted = margin > range_term
        if contradicted.any() and batch_index + 1 >= _MIN_BATCHES_TO_REFUSE:
            break
        is_decidable = np.any(margin > range_term * (batch_index + 1) / _MAX_BATCHES)
        if not is_decidable and batch_index + 1 >= _MAX_UNDECIDABLE_BATCHES:
            return
    if contradicted.any():
        index = np.where(contradicted, excess, 0).argmax()
        raise ValueError(
            f"the draws of env contradict its stated mean ({name}): at x = "
            f"{checks.shown(points[index + 1])} the loss, less that at the center, averages "
            f"{stated_mean[index] + bias[index]:.4g} +- {standard_error[index]:.2g} over {count:,} "
            f"draws, but the stated mean gives {stated_mean[index]:.4g}. Correct it, or use "
            "regret='hindsight'"
        )
