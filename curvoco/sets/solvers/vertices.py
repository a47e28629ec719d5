"""All the vertices of a small polytope, found by trying every choice of rows."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base.calculus import with_value
from curvoco.base.numerics import matvec, norm
from curvoco.sets.solvers.rows import Rows

_MAX_WORK = 5e8  # multiplications, which take a second or two
_CHUNK = 1024


def can_list(count: int, dim: int) -> bool:
    return math.comb(count, dim) * dim * (3 * dim * dim + count + 100) <= _MAX_WORK


def _most_vertices(count: int, dim: int) -> int:
    """McMullen's upper bound (1970)."""
    low, high = dim // 2, (dim + 1) // 2
    return math.comb(count - high, low) + math.comb(count - low - 1, high - 1)


class Vertices(NamedTuple):
    """Points of the polytope that include all its vertices. The rest is padding."""

    points: Array
    errors: Array  # bounds on the rounding of each entry
    sure: Array  # a point where rows meet that are parallel to rounding may be on an edge


def vertices(matrix: Array, bounds: Array) -> Vertices:
    rows, scale = Rows.of(matrix, bounds).scaled()
    (count, dim), fixed, eps = matrix.shape, lax.stop_gradient(rows), jnp.finfo(matrix.dtype).eps
    choices = np.fromiter(itertools.combinations(range(count), dim), np.dtype((np.int32, dim)))
    marks = np.random.default_rng(0).integers(2**32, size=(count, 2), dtype=np.uint32)

    def meet(choice: Array) -> tuple[Array, Array, Array, Array]:
        """Where the chosen rows meet, its errors, their inverse and its condition."""
        square, sides = fixed.normals[choice], fixed.bounds[choice]
        inverse = jnp.linalg.inv(square / fixed.units[None]) / fixed.units[:, None]
        x = jnp.linalg.solve(square, sides)
        x = x + matvec(inverse, sides - matvec(square, x))
        spread = matvec(jnp.abs(inverse), jnp.abs(square))
        floor = eps**0.5 * norm(x * fixed.units) / fixed.units
        errors = (1 + dim / 2) * eps * (matvec(spread, jnp.abs(x)) + floor)
        # A bound that is this wide would let points outside the set pass.
        errors = jnp.minimum(errors, eps**0.25 * floor)
        return x, errors, inverse, jnp.max(matvec(spread, 1 / fixed.units) * fixed.units)

    def examine(choice: Array) -> tuple[Array, Array]:
        """A signature of the rows through that point, or zeros if it is outside."""
        x, errors, _, condition = meet(choice)
        excess, allowed = fixed.excess(x), matvec(errors, jnp.abs(fixed.columns))
        signature = jnp.sum(jnp.where((excess >= -allowed)[:, None], marks, 0), 0, dtype=np.uint32)
        inside = jnp.all(excess <= allowed) & jnp.isfinite(condition) & jnp.all(jnp.isfinite(x))
        return jnp.where(inside, signature | 1, 0), condition

    signatures, conditions = lax.map(examine, choices, batch_size=min(_CHUNK, len(choices)))
    records = *signatures.T, conditions, jnp.arange(len(choices))
    first, second, conditions, order = lax.sort(records, num_keys=3)
    repeats = ((first == jnp.roll(first, 1)) & (second == jnp.roll(second, 1))).at[0].set(False)
    ranks = jnp.where((first == 0) | repeats, 0, jnp.where(conditions * (64 * eps) < 1, 2, 1))
    room = min(len(choices), 2 * _most_vertices(count, dim))  # rounding may split a vertex
    kept, places = lax.top_k(ranks, room)
    chosen = jnp.asarray(choices)[order[jnp.where(kept > 0, places, places[0])]]

    def followed(choice: Array) -> tuple[Array, Array]:
        x, errors, inverse, _ = meet(choice)
        moving = matvec(inverse, rows.bounds[choice] - matvec(rows.normals[choice], x))
        return with_value(x, moving) / scale, errors / scale

    points, errors = jax.vmap(followed)(chosen)
    complete = (kept[0] > 0) & (jnp.sum(ranks == 2) <= room)
    return Vertices(jnp.where(complete, points, jnp.nan), errors, kept == kept[0])
