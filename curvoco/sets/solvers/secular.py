"""The one equation behind every projection onto a ball or an ellipsoid.

Minimising `u'Mu/2 - b'u` over the unit ball gives `u = (M + mu I)^-1 b`, where the multiplier `mu`
is the least nonnegative number with `|u| <= 1`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvoco.base.batches import fold
from curvoco.base.metrics import Dense, LowRank
from curvoco.base.numerics import dot

_MAX_PRODUCTS = 40  # about the cost of one factorisation

type Curvature = Dense | LowRank


class Near(NamedTuple):
    """`M^-1 b`, where it is near the ball.

    The minimiser is then found as a move from there, so that the condition of `M` magnifies only
    the rounding of that move, which for a learner is tiny.
    """

    holds: Array
    target: Array


def minimize_on_sphere(curvature: Curvature, pull: Array, near: Near | None) -> Array:
    """The minimiser for `M = curvature` and `b = pull`, given that the ball's constraint binds."""
    mu = _multiplier(curvature, pull, lax.stop_gradient(near))
    solve = curvature.shifted(mu).solver()
    u = _minimizer(solve, mu, pull, near)
    # The last step moves `u` itself, since `M + mu I` may round away so small a change of `mu`.
    velocity, square = solve(u), dot(u, u)
    slope = jnp.where(square > 0.5, 2 * dot(u, velocity), jnp.inf)
    return _polished(u - lax.stop_gradient((square - 1) / slope * velocity))


def _minimizer(solve: Callable[[Array], Array], mu: Array, pull: Array, near: Near | None) -> Array:
    if near is None:
        return solve(pull)
    solved = solve(jnp.where(near.holds, near.target, pull))
    return jnp.where(near.holds, near.target - mu * solved, solved)


def _polished(u: Array) -> Array:
    """A Newton step for `1/|u|` removes the last rounding, and never lands outside the ball."""
    return u * (1.5 - 0.5 * dot(u, u))


@jax.custom_jvp
def _multiplier(curvature: Curvature, pull: Array, near: Near | None) -> Array:
    """Newton's method on `1/|u(mu)| = 1`, which rises to the root from any point below it.

    A step that moves `u` by `m` leaves `|u| - 1` under `1.5 m^2`, and the caller's last step
    squares that again, so the loop ends once `m^3` is within rounding. Until then `mu` grows
    geometrically, so no cap on the steps is needed.
    """

    def step(search: tuple[Array, Array]) -> tuple[Array, Array]:
        mu, _ = search
        solve = curvature.shifted(mu).solver()
        u = _minimizer(solve, mu, pull, near)
        velocity, square = solve(u), dot(u, u)
        rise = jnp.where(square <= 1, 0, (jnp.sqrt(square) - 1) * square / dot(u, velocity))
        return mu + rise, dot(rise * velocity, rise * velocity)

    # No entry of u exceeds 1 at the root, which bounds mu from below and keeps squares in range.
    start = jnp.maximum(jnp.max(jnp.abs(pull) - curvature.row_sums()), 0)
    start = start if near is None else jnp.where(near.holds, 0, start)
    enough, first = float(jnp.finfo(pull.dtype).eps) ** (2 / 3), (start, jnp.ones_like(start))
    return lax.while_loop(lambda search: search[1] > enough, step, first)[0]


@_multiplier.defjvp
def _multiplier_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Differentiate `|u|^2 = 1`, not the iteration."""
    (curvature, pull, near), (d_curvature, d_pull, _) = primals, tangents
    mu = _multiplier(*primals)
    solve = curvature.shifted(mu).solver()
    u = _minimizer(solve, mu, pull, near)
    velocity = solve(u)
    push = d_pull - jax.jvp(lambda matrix: matrix.times(u), (curvature,), (d_curvature,))[1]
    slope = dot(u, velocity)
    return mu, dot(velocity / jnp.where(slope > 0, slope, 1), push)


class _Return(NamedTuple):
    back: Array  # from the target to the point
    move: Array  # its last change
    pulled: Array  # `M^-1` times the point before that change
    mu: Array
    error: Array
    steps: Array


def nearest_on_sphere(divide: Callable[[Array], Array], target: Array) -> tuple[Array, Array]:
    """The minimiser for `b = M target` from products with `M^-1` alone, and whether it was found.

    It iterates `u = target - mu M^-1 u`, with the `mu` that keeps `u` on the sphere, damped by
    Barzilai and Borwein's rule. That takes a few products when `mu` is not far above the least
    eigenvalue of `M`, as after a learner's step from inside the set. It has no derivative.
    """
    outside, limit = dot(target, target) - 1, jnp.finfo(target.dtype).eps ** 2

    def step(search: _Return) -> _Return:
        back, move = search.back, search.move
        pulled = divide(target - back)
        bend, length = fold((lax.add, move * (search.pulled - pulled)), (lax.add, move * move))
        share = jnp.where(length > 0, length / (length + jnp.maximum(search.mu * bend, 0)), 1)
        kept = (1 - share) * back
        gain, slope, square = fold(
            (lax.add, kept * (2 * target - kept)),
            (lax.add, (target - kept) * pulled),
            (lax.add, pulled * pulled),
        )
        excess = outside - gain
        room = slope * slope - square * excess  # negative if the line misses the sphere
        stride = jnp.where(room < 0, slope / square, excess / (slope + jnp.sqrt(jnp.abs(room))))
        move = stride * pulled - share * back
        error = jnp.where(room < 0, 1, dot(move, move) / (share * share))
        return _Return(back + move, move, pulled, stride / share, error, search.steps + 1)

    still, zero = jnp.zeros_like(target), jnp.zeros_like(outside)
    start = _Return(still, still, still, zero, jnp.where(outside <= 0, zero, 1), jnp.int32(0))
    end = lax.while_loop(lambda s: (s.error > limit) & (s.steps < _MAX_PRODUCTS), step, start)
    return _polished(target - end.back), (end.error <= limit) & (end.mu >= 0)
