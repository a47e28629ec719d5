"""What every set must do."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base.x64 import switch_x64
from curvoco.learners import OGD
from curvoco.testing import trial
from curvoco.testing.trial import Trial, expect

_POINTS = 64


def check_set(domain: Any) -> None:
    """Try a set on seeded points, and raise an `AssertionError` that says what is wrong.

    In float32 and float64, projections, also in a metric, and linear minimisers must have that
    dtype, lie in the set, and beat all the other points found. `center`, `diameter` and
    `circumradius` must fit those points, and the projection's derivative must be finite. The
    engines that can run `OGD` on the set must agree.
    """
    for dtype in trial.DTYPES:
        with switch_x64(dtype == "float64"):
            _check_geometry(domain, dtype)
    trial.check_engines(OGD(), Trial.on(domain), domain)


def _check_geometry(domain: Any, dtype: str) -> None:
    rng, center = np.random.default_rng(0), np.asarray(domain.center, dtype)
    diameter, size = float(domain.diameter), trial.size_of(domain) or 1.0
    slack, shape = np.finfo(dtype).eps ** 0.5 * size, center.shape
    directions = rng.normal(size=(_POINTS, center.size))
    directions = (directions / np.linalg.norm(directions, axis=1, keepdims=True)).astype(dtype)
    reaches = np.append(0, np.geomspace(0.01, 10, _POINTS - 1))[:, None] * (diameter or 1)
    points = (center.ravel() + reaches * directions).astype(dtype)
    metric = (np.eye(center.size) + 0.3 * directions[:8].T @ directions[:8]).astype(dtype)

    def each(name: str, method: Any, rows: np.ndarray) -> np.ndarray:
        answers = np.asarray(jax.vmap(method)(jnp.asarray(rows.reshape(-1, *shape))))
        expect(answers.dtype == dtype, f"{name} gives {answers.dtype} for {dtype}")
        expect(np.isfinite(answers), f"{name} is not finite in {dtype}")
        inside = jax.vmap(domain.contains)(jnp.asarray(answers))
        expect(inside, f"{name} gives a point that the set does not contain, in {dtype}")
        return answers.reshape(len(rows), -1)

    def check_best(name: str, answers: np.ndarray, slopes: np.ndarray, known: np.ndarray) -> None:
        gains = np.sum(slopes * answers, axis=1) - np.min(slopes @ known.T, axis=1)
        allowed = slack * (np.linalg.norm(slopes, axis=1) + slack * (name != "minimize_linear"))
        expect(gains <= 4 * allowed, f"{name} does not give the best point of the set, in {dtype}")

    nearest = each("project", domain.project, points)
    expect(np.abs(nearest[0] - center.ravel()) <= slack, "center is not in the set")
    again = each("project", domain.project, nearest)
    expect(np.abs(again - nearest) <= slack, f"project moves its own answers, in {dtype}")
    check_best("project", nearest, nearest - points, nearest)
    spread = max(np.linalg.norm(nearest - point, axis=1).max() for point in nearest)
    expect(spread <= diameter + slack, f"diameter is {diameter:g}, but points are {spread:g} apart")

    extreme = each("minimize_linear", domain.minimize_linear, directions)
    skewed = each("project in a metric", lambda y: domain.project(y, metric), points)
    known = np.concatenate([nearest, extreme, skewed])
    check_best("project", nearest, nearest - points, known)
    check_best("minimize_linear", extreme, directions, known)
    check_best("project in a metric", skewed, (skewed - points) @ metric, known)
    farthest = np.linalg.norm(known - center.ravel(), axis=1).max()
    expect(
        farthest <= float(domain.circumradius) + slack,
        f"circumradius is {float(domain.circumradius):g}, but a point is {farthest:g} from center",
    )

    def total(y: Array) -> Array:
        return jnp.sum(
            jax.vmap(domain.project)(y.reshape(-1, *shape)).reshape(y.shape) * directions
        )

    trial.check_derivative(total, points, f"project in {dtype}")
