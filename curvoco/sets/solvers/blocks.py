"""A short cut to the projection onto `A x <= b` in many dimensions: guess all the tight rows.

`active_set` takes in one row for each pass over its basis. Here a few cheap gradient steps on the
multipliers name the tight rows, and each solve with them corrects the whole guess (Hintermüller,
Ito and Kunisch, 2002). That need not converge, and near a vertex rarely does, so the answer is
only offered where it meets the optimality conditions.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve

from curvoco.base.batches import in_groups
from curvoco.base.numerics import matvec, norm
from curvoco.sets.solvers.rows import Rows

FROM_DIM = 48  # below this the rows are quicker one by one

_POWER_STEPS = 8
_GRADIENT_STEPS = 50
_MAX_GUESSES = 6
_GROUP = 8  # enough for the gradient steps to be products of matrices


def guess(rows: Rows, y: Array) -> tuple[Array, Array]:
    """A point, and whether it is the projection."""
    return in_groups(_guess, _GROUP)(rows, y)


def _guess(anyone: Any, rows: Rows, y: Array) -> Any:
    dim, eps, normals, bounds = len(y), jnp.finfo(y.dtype).eps, rows.normals, rows.bounds
    allowed = 2 * eps * jnp.min(rows.units) * rows.reaches

    def excess_at(multipliers: Array) -> Array:
        return rows.excess(y - matvec(multipliers, normals))

    def power(_: Array, v: Array) -> Array:
        return matvec(matvec(normals, v / norm(v)), normals)

    start = jnp.asarray(np.random.default_rng(0).normal(size=dim), y.dtype)
    step = 0.85 / norm(lax.fori_loop(0, _POWER_STEPS, power, start))

    def ascend(i: Array, points: tuple[Array, Array]) -> tuple[Array, Array]:
        last, ahead = points
        later = jnp.maximum(ahead + step * excess_at(ahead), 0)
        return later, later + (i / (i + 3)).astype(y.dtype) * (later - last)

    def solve(search: tuple[Array, ...]) -> tuple[Array, ...]:
        scores, best, found, guesses = search
        top, chosen = lax.top_k(scores, dim)
        tight = jnp.where(top[:, None] > 0, normals[chosen], 0)
        targets = jnp.where(top > 0, bounds[chosen], 0)
        factor = cho_factor(matvec(tight, tight.T) + jnp.diag((top <= 0).astype(y.dtype)), True)
        x, multipliers = y, jnp.zeros_like(y)
        for _ in range(2):  # the second pass removes the first one's rounding
            change = cho_solve(factor, matvec(tight, x) - targets)
            x, multipliers = x - matvec(change, tight), multipliers + change
        excess, slack = rows.excess(x), allowed * norm(x)
        right = jnp.all(excess <= slack) & jnp.all(multipliers >= 0)
        right &= jnp.all((top <= 0) | (excess >= -slack)[chosen])
        right &= norm(multipliers) * eps**0.25 <= norm(y - x)  # or their rounding is in x
        scores = (excess - slack).at[chosen].add(multipliers)
        return scores, jnp.where(found, best, x), found | right, guesses + 1

    none = jnp.zeros_like(bounds)
    multipliers, _ = lax.fori_loop(0, _GRADIENT_STEPS, ascend, (none, none))
    search: Any = multipliers + excess_at(multipliers), y, False, 0
    search = lax.while_loop(lambda s: anyone(~s[2]) & (s[3] < _MAX_GUESSES), solve, search)
    return search[1], search[2]
