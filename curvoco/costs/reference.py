"""How wrong an answer is, judged in float64 by the conditions that the right one meets.

Comparing a method with itself in float64 would pass any mistake in it. So projection and linear
minimisation are each held against the other, and against points known to be in the set.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from curvoco.base.pytrees import is_built_in
from curvoco.base.x64 import switch_x64
from curvoco.sets.projection_validation import maximize_by_ascent

CHECKED = 16  # the points of a batch whose errors are worked out
# Of the differences, in units of the reach. The long one rounds less; the short one rarely
# straddles a kink.
_STEPS = (1e-5, 1e-7)


class Reference:
    """A set in float64. Its methods take up to `CHECKED` points, each flattened to a row."""

    def __init__(self, domain: Any, shape: tuple[int, ...]) -> None:
        self._is_users = not is_built_in(domain)
        self._project = _on_rows(lambda y: domain.project(y), shape)
        self._minimize = _on_rows(lambda g: domain.minimize_linear(g), shape)
        self._probes = _unit(np.random.default_rng(0).normal(size=(CHECKED, np.prod(shape))))
        # The set's own circumradius would do, but on a large polytope that is slow.
        half = self._probes[: CHECKED // 2]
        extremes = self._minimize(np.concatenate([half, -half]))
        self._extremes = extremes = extremes[np.isfinite(extremes).all(axis=1)]
        self.middle = extremes.mean(axis=0) if len(extremes) else np.zeros(np.prod(shape))
        spread = np.abs(extremes - self.middle).max(initial=0)
        # A set that is one point has no size of its own, only the rounding of the mean.
        sized = spread > CHECKED * np.spacing(np.abs(self.middle).max())
        self.reach = (
            float(spread * _norm((extremes - self.middle) / spread).max()) if sized else 1.0
        )

    def projection_errors(
        self, x: np.ndarray, y: np.ndarray, metrics: np.ndarray | None = None
    ) -> np.ndarray:
        normals = (y - x) / self.reach
        if metrics is not None:
            normals = np.matvec(metrics.reshape(*x.shape, -1), normals)
        return self._residuals(x, normals)

    def linear_errors(self, x: np.ndarray, g: np.ndarray) -> np.ndarray:
        return self._residuals(x, -_unit(g))

    def gradient_errors(
        self, gradients: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """The gradients of `<weights, project(y)>` against central differences in one direction."""
        probes, misses = self._probes[: len(y)], []
        for step in self.reach * np.array(_STEPS):
            ahead, behind = y + step * probes, y - step * probes
            rise = np.vecdot(weights, self._project(ahead) - self._project(behind))
            misses.append(np.abs(np.vecdot(gradients, ahead - behind) - rise) / (2 * step))
        # A random direction sees about 1 / sqrt(dim) of a vector's length.
        return np.min(misses, axis=0) * np.sqrt(y.shape[1]) / _norm(weights)

    def _residuals(self, x: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """How far each `x` is, in reaches, from being a point of the set with that outer normal."""
        # Half a step, because a whole one would repeat the very call that gave a projection.
        starts = x + normals * (self.reach / 2)
        returned = self._project(starts)
        moved = _norm((returned - x) / self.reach)

        # The duality gap. Known points count too, in case `minimize_linear` shares the mistake.
        gaps = np.vecdot(normals, (self._furthest(normals) - x) / self.reach)
        if self._is_users:
            best = maximize_by_ascent(self._project, starts, normals, self.reach)
            gaps = np.maximum(gaps, np.vecdot(normals, (best - x) / self.reach))
        for known in (*self._extremes, *returned):
            gaps = np.maximum(gaps, np.vecdot(normals, (known - x) / self.reach))
        gaps = np.abs(gaps) / np.maximum(_norm(normals), 1)

        # A point that was left where it is has no normal, so look for a plane that cuts it off.
        outward = _unit((x - self.middle) / self.reach)
        beyond = np.vecdot(outward, (x - self._furthest(outward)) / self.reach)
        return np.max([moved, gaps, beyond], axis=0)

    def _furthest(self, normals: np.ndarray) -> np.ndarray:
        """Any point serves for a normal of zero, which a user's set may not expect."""
        is_zero = ~normals.any(axis=1, keepdims=True)
        return self._minimize(np.where(is_zero, self._probes[0], -normals))


def _on_rows(method: Callable[..., Any], shape: tuple[int, ...]) -> Callable[..., np.ndarray]:
    batch = np.zeros((CHECKED, *shape))  # one size, so one compilation
    with switch_x64(True):
        compiled = jax.jit(jax.vmap(method)).lower(batch).compile()

    def apply(rows: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):
            answers = compiled(np.resize(rows, batch.shape))
        return np.asarray(answers, float).reshape(CHECKED, -1)[: len(rows)]

    return apply


def _norm(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows, axis=1)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(_norm(rows), np.finfo(float).tiny)[:, None]
