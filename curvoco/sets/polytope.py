"""A polytope given by its inequalities."""

from dataclasses import field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.numerics import first_largest, matvec, norm
from curvoco.base.pytrees import pytree, replaced, store
from curvoco.sets.measured import MeasuredSet
from curvoco.sets.protocol import rounding
from curvoco.sets.solvers import active_set, vertices
from curvoco.sets.solvers.rows import Rows

MAX_DIM = 4096  # the solver keeps a square matrix
_CENTERING_PAIRS = 8
_AT_ONCE = 2**22  # entries of the arrays that a survey of the set works on at one time


@pytree
class Polytope(MeasuredSet):
    """The points with `A x <= b`, which must be bounded and not empty.

    Rows may be repeated, zero or of any scale, `b` may be infinite, and two opposite rows make an
    equation. If there are few enough choices of rows to list the vertices, `center` is their mean
    and the sizes are exact. Otherwise `center` is the mean of sixteen vertices, the sizes are those
    of the bounding box and are named in `upper_bounds`, and `enclosing_sphere` is refused.

    >>> Polytope([[-1, 0], [0, -1], [1, 1]], [0, 0, 1]).project([1.0, 0.5]).round(6)
    Array([0.75, 0.25], dtype=float32)
    """

    A: Any
    b: Any
    known: Any = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        checks.require_same_index(A=self.A, b=self.b)
        matrix, bounds = checks.reals("A", self.A, 2), checks.reals("b", self.b, 1, finite=False)
        if len(matrix) != len(bounds):
            raise ValueError(f"A has {len(matrix)} rows, but b has {len(bounds)} entries")
        checks.whole("the number of columns of A", matrix.shape[1], 1, MAX_DIM)
        store(self, A=matrix, b=bounds, known=None)
        if not checks.is_traced(self):
            _check_nonempty_and_bounded(*balanced(matrix, bounds))
        elif len(matrix) <= matrix.shape[1]:
            raise ValueError(f"the polytope is unbounded: A has only {len(matrix)} rows")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.A.shape[1:]

    @property
    def upper_bounds(self) -> tuple[str, ...]:
        return () if self._is_small else ("circumradius", "diameter")

    @property
    def _is_small(self) -> bool:
        return vertices.can_list(*self.A.shape)

    def _prepared(self, dtype: Any) -> Self:
        if checks.is_traced(self):
            return self
        matrix, bounds = balanced(self.A, self.b)
        bounds = np.where(bounds > np.finfo(dtype).max, np.inf, bounds)
        return replaced(self, A=matrix, b=bounds)

    def _halfspaces(self) -> tuple[Any, Any]:
        return self.A, self.b

    def _tilting(self) -> dict[str, Any]:
        return {"Polytope.A": self.A}

    def _project(self, y: Array) -> Array:
        return active_set.project(self.A, self.b, y, None)

    def _project_in(self, y: Array, metric: Array) -> Array:
        return active_set.project(self.A, self.b, y, metric)

    def _minimize_linear(self, g: Array) -> Array:
        return active_set.minimize_linear(self.A, self.b, g)

    def _contains(self, x: Array) -> Array:
        # Rounding can leave a set with no interior empty, by more than one row's error.
        return Rows.of(self.A, self.b).hold(x, 4 * rounding(x))

    def _enclosing_radius(self, g: Array) -> Array:
        if not self._is_small:
            raise ValueError(
                "the enclosing sphere of a polytope depends on all its vertices, and with "
                f"{len(self.A)} rows in {len(g)} dimensions there may be too many to list"
            )
        points, errors, _ = vertices.vertices(self.A, self.b)
        best = first_largest(-matvec(points, g))[1]
        best = first_largest(matvec(points[best, None] - points, g))[1]  # now without the offset

        def radius_through(point: Array, error: Array) -> Array:
            away = point - points[best]
            error = jnp.where(away == 0, 0, error + errors[best])
            distance, rise = norm(away), matvec(g, away)
            tied = rise <= matvec(jnp.abs(g), error)
            radius = jnp.where(tied, jnp.inf, distance / jnp.where(tied, 1, rise) * distance / 2)
            return jnp.where(jnp.all(jnp.abs(away) <= error), 0, radius)

        return jnp.max(jax.vmap(radius_through)(points, errors))

    def _find_center(self, like: Array) -> Array:
        if self._is_small:
            points, _, sure = vertices.vertices(self.A, self.b)
            return jnp.mean(points, axis=0, where=sure[:, None])
        # Opposite directions give opposite vertices, so a symmetric set gets its true centre.
        directions = np.random.default_rng(0).normal(size=(_CENTERING_PAIRS, len(like)))
        return jnp.mean(self._extremes(jnp.asarray(directions, like.dtype)), axis=(0, 1))

    def _find_sizes(self, center: Array) -> tuple[Array, Array]:
        if not self._is_small:
            low, high = map(jnp.diagonal, self._extremes(jnp.eye(len(center), dtype=center.dtype)))
            diameter = norm(high - low)
            return norm(jnp.maximum(high - center, center - low)), diameter
        points = vertices.vertices(self.A, self.b).points

        def furthest(point: Array) -> Array:
            return jnp.max(jax.vmap(norm)(points - point[None]))

        batch = min(len(points), max(1, _AT_ONCE // points.size))
        return furthest(center), jnp.max(lax.map(furthest, points, batch_size=batch))

    def _is_bounded(self, like: Array) -> Array:
        """Every ray descends along one of these `d + 1` directions."""
        directions = jnp.vstack([jnp.eye(len(like), dtype=like.dtype), -jnp.ones_like(like)])
        return jnp.all(jnp.isfinite(lax.map(self._minimize_linear, directions)))

    def _extremes(self, directions: Array) -> Array:
        """The minimisers and the maximisers along each direction."""
        points = lax.map(self._minimize_linear, jnp.concatenate([directions, -directions]))
        return points.reshape(2, *directions.shape)


def balanced(matrix: Any, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows scaled exactly to a largest entry near 1, so that any dtype can hold them."""
    matrix = np.asarray(matrix, float)
    exponents = -np.frexp(np.abs(matrix).max(axis=1))[1]
    with np.errstate(over="ignore"):
        return np.ldexp(matrix, exponents[:, None]), np.ldexp(np.asarray(bounds, float), exponents)


def _check_nonempty_and_bounded(matrix: np.ndarray, bounds: np.ndarray) -> None:
    from scipy.optimize import nnls  # it takes a while to import

    zero = ~matrix.any(axis=1)
    if (never := (bounds == -np.inf) | (zero & (bounds < 0))).any():
        raise ValueError(f"the polytope is empty: no point meets row {never.argmax()} of A x <= b")
    real = np.flatnonzero(~zero & (bounds < np.inf))
    units = np.abs(matrix[real]).max(axis=0, initial=np.finfo(float).tiny)
    matrix, bounds = balanced(matrix[real] / units, bounds[real])
    tolerance, steps = 1e-12, 30 * (len(real) + 1)
    if (needed := -bounds.min(initial=0)) > 0:
        # Farkas: it is empty if some nonnegative mix of the rows reads `0 <= -1`.
        near = bounds < needed / tolerance
        sides = np.vstack([matrix[near].T, bounds[near] / needed])
        mix, miss = nnls(sides, np.r_[np.zeros(len(units)), -1], maxiter=steps)
        if miss < 1e-3 and mix.sum() * tolerance < 1e-2 and miss <= 1e-14 * mix.sum():
            culprits = checks.shown(real[near][mix > 1e-9 * mix.max()])
            raise ValueError(f"the polytope is empty: rows {culprits} of A x <= b conflict")
    # Stiemke: it is bounded if the rows span the space and some positive mix of them is zero.
    if len(real) > len(units) and np.linalg.matrix_rank(matrix) == len(units):
        mix, miss = nnls(matrix.T, -matrix.sum(axis=0), maxiter=steps)
        if miss <= tolerance * (len(real) + mix.sum()):
            return
    raise ValueError("the polytope is unbounded: A x <= b holds along a whole ray. Add rows")
