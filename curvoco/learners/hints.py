"""Learning from hints about the coming gradient."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvoco.base.numerics import Sum, dot, unit_scale
from curvoco.base.pytrees import pytree
from curvoco.learners.geometry import ellipsoid
from curvoco.learners.protocol import Problem
from curvoco.sets import Ball
from curvoco.sets.ellipsoids import Ellipsoidal


class HintsState(NamedTuple):
    base: Array  # y
    gradients: Sum
    mistrust: Sum  # r^2 - 1
    curvature: Sum  # sigma
    damping: Sum  # Lambda


@pytree
class Hints:
    """Learning with imperfect hints (Bhaskara, Cutkosky, Kumar and Purohit, 2020), on ellipsoids.

    On the unit ball with `G = 1` it is shown a direction `h_t`, and plays
    `y + (|y|^2 - 1) h_t / (2 r)`. From `y = 0`, `r = 1` and `sigma = Lambda = 0`, with
    `p = <g_t, h_t>`: `sigma` grows by `|p| / r`, then `r^2` by `|p|` if `p < 0`, then `Lambda` by
    `(sqrt(q^2 + 4 |g_t|^2) - q) / 2` for `q = sigma + Lambda`, and `y` becomes the projection of
    `-S_t / (1 + sigma + Lambda)`.

    If every hint has `<g_t, h_t> >= alpha |g_t|^2`, then `Lin <= 4.1 + 2.5 (1 + ln T) / alpha`. The
    regret may then be negative and linear in `T`. With `B` bad hints it is
    `O((1 + sqrt(B)) ln T / alpha)`.

    Source: recalled and checked against the first bound; the second is only recalled. The form for
    semi-axes `a` is our choice: it uses the gradient `a g / (G R)` and the hint `a h / |a h|`, and
    the bound is multiplied by `G R`.
    """

    def init(self, problem: Problem) -> HintsState:
        origin = jnp.zeros_like(ellipsoid(problem.domain, self).center)
        zero = Sum.zeros_like(origin[0])
        return HintsState(origin, Sum.zeros_like(origin), zero, zero, zero)

    def predict(self, state: HintsState, *, hint: Array, problem: Problem) -> Array:
        domain, y = ellipsoid(problem.domain, self), state.base
        lean = (dot(y, y) - 1) * 0.5 * lax.rsqrt(1 + state.mistrust.total)
        return domain.from_unit_ball(y + lean * _direction(domain, hint)).reshape(hint.shape)

    def update(
        self, state: HintsState, gradient: Array, problem: Problem, *, hint: Array
    ) -> HintsState:
        domain = ellipsoid(problem.domain, self)
        g = domain.unit_ball_gradient(gradient.ravel() * (1 / problem.lipschitz))
        agreement, square = dot(g, _direction(domain, hint)), dot(g, g)
        curvature = state.curvature.add(jnp.abs(agreement) * lax.rsqrt(1 + state.mistrust.total))
        mistrust = state.mistrust.add(jnp.maximum(-agreement, 0))
        q = curvature.total + state.damping.total
        # The same increase without the difference of two nearly equal numbers.
        root = jnp.sqrt(jnp.where(square > 0, q * q + 4 * square, 1))
        damping, gradients = state.damping.add(2 * square / (root + q)), state.gradients.add(g)
        base = Ball(g.size).project(gradients.total * (-1 / (1 + curvature.total + damping.total)))
        return HintsState(base, gradients, mistrust, curvature, damping)


def _direction(domain: Ellipsoidal, hint: Array) -> Array:
    h = domain.unit_ball_gradient(hint.ravel() * unit_scale(hint))
    square = dot(h, h)
    return h * lax.rsqrt(jnp.where(square == 0, 1, square))
