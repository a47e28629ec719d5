"""The universal learners that mix by Adapt-ML-Prod.

Their published constants assume that `G` and `D` are near 1. Working in units where they are 1 is
our choice; a bound is multiplied by `G D`.
"""

from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import checks
from curvoco.base.numerics import dot
from curvoco.base.pytrees import STATIC, cast, pytree, store
from curvoco.learners import parts
from curvoco.learners.descent import OGD, VariationSteps
from curvoco.learners.geometry import length_unit, outward
from curvoco.learners.newton import ONS
from curvoco.learners.parts import Family, Optimistic, Pool, Universal
from curvoco.learners.parts.pool import PoolState, UniversalState, from_units, in_units
from curvoco.learners.protocol import Problem
from curvoco.learners.tilted import strongly_convex_experts
from curvoco.sets import Ball


def _families(rounds: int) -> list[Family]:
    def newton(rate: Array) -> ONS:
        return ONS(gamma=2 * rate, initial_matrix=0.25 / (rate * rate))

    grid = parts.doubling_grid(rounds)
    return [
        Family(parts.one_rate(0.0), parts.convex, lambda rate: OGD(step_size=1.0)),
        Family(grid.scaled(1 / 4, at_most=1 / 16), parts.exp_concave, newton),
        strongly_convex_experts(grid.scaled(1 / 2)),
    ]


@pytree
class USC(Universal):
    """The universal strategy for online convex optimization (Zhang, Wang, Yi and Yang, 2022).

    In units where `G = D = 1`, it has an `OGD` expert and, for each `theta = 2^k / T`,
    `k = 0, ..., ceil(log2(T))`, an `ONS` expert with `gamma = min(1/4, theta) / 2` and an `OGD`
    expert for strong convexity `theta`: `N` in all. Adapt-ML-Prod mixes them on the linearised
    loss. Each follows the gradient of the whole loss at its own point. That gives the best rates
    for convex, exp-concave and strongly convex losses, but not the paper's bound (3), so the
    paper's theorems on curved sets do not cover it.

    With `surrogate`, the experts follow `s + gamma s^2 / 2` and `s + theta |x - x_t|^2 / 2`
    instead, for `s = <g_t, x - x_t>`, which needs one gradient a round and does give (3). For every
    `theta`, with `C = 3 ln N + ln(1 + N (1 + ln(T + 1)) / (2 e))`, on any convex losses

        Lin <= theta W / 2 + 4 C (2 + 1 / sqrt(ln N)) + C^2 / (2 min(theta, 1/2) ln N)
               + (1 + 2 theta)^2 (1 + ln T) / (2 theta).

    Source: the design and the mixing were read in Yang, Wang, Zhao and Zhang (2024), and the rest
    is recalled. The surrogate form is our own pairing of that mixing with their losses, checked
    against the bound. The units are our choice.
    """

    surrogate: bool = field(default=False, metadata=STATIC)

    def __post_init__(self) -> None:
        store(self, surrogate=checks.flag("surrogate", self.surrogate))

    def pool(self, rounds: int) -> Pool:
        return Pool(_families(rounds), parts.AdaptMLProd())

    def update(
        self,
        state: UniversalState,
        gradient: Array,
        problem: Problem,
        *,
        loss: Callable[[Array], Array] | None = None,
    ) -> UniversalState:
        if self.surrogate:
            return super().update(state, gradient, problem)
        if loss is None:
            raise TypeError("USC.update needs loss, unless it is USC(surrogate=True)")
        shrink = 1 / (problem.lipschitz * length_unit(problem.domain))

        def scaled(x: Array) -> Array:
            return loss(from_units(x, problem)) * shrink

        return self.learn(state, gradient * (1 / problem.lipschitz), problem, loss=scaled)


class OneProjectionState(NamedTuple):
    point: Array
    normal: Array
    pool: PoolState


@pytree
class OneProjection:
    """A universal learner with one projection onto the set a round (Yang et al., 2024).

    The experts of `USC(surrogate=True)` live in the ball of radius `D` about the centre. It plays
    the projection `x_t` of their mixture `y_t`. With the unit normal `n` from `x_t` to `y_t`, they
    see `g_t - min(0, <g_t, n>) n`, their gaps are measured from `y_t`, and the strongly convex ones
    are pulled towards `x_t`. It has the bound of `USC(surrogate=True)`.

    Source: read in Yang, Wang, Zhao and Zhang (2024), Algorithm 2. The units are our choice.
    """

    def init(self, problem: Problem) -> OneProjectionState:
        pool, around = self._parts(problem)
        center = jnp.asarray(problem.domain.center)
        return OneProjectionState(center, jnp.zeros_like(center), pool.init(around))

    def predict(self, state: OneProjectionState) -> Array:
        return state.point

    def update(
        self, state: OneProjectionState, gradient: Array, problem: Problem
    ) -> OneProjectionState:
        (pool, around), domain = self._parts(problem), problem.domain
        g = gradient * (1 / problem.lipschitz)
        g = g - jnp.minimum(0, dot(g, state.normal)) * state.normal
        played = (state.point - domain.center) * (1 / length_unit(domain))
        later = pool.update(state.pool, g.ravel(), around, played.ravel())
        y = from_units(later.point.reshape(played.shape), problem)
        return OneProjectionState(*outward(domain, y), later)

    def _parts(self, problem: Problem) -> tuple[Pool, Problem]:
        ball = cast(Ball(np.size(problem.domain.center)), jnp.result_type(problem.lipschitz))
        return Pool(_families(problem.rounds), parts.AdaptMLProd(4.0)), in_units(problem, ball)


@pytree
class _DampedSteps(parts.Stepper):
    curvature: Array

    def move(self, point: Array, gradient: Array, memory: Any, t: Array, problem: Problem) -> Array:
        size = 1 / (0.5 + self.curvature * (t + 1).astype(gradient.dtype))
        return parts.gradient_step(problem.domain, point, size, gradient)


class VariationState(NamedTuple):
    point: Array
    pool: PoolState
    earlier: Array  # the mixture of the round before


@pytree
class GradientVariation(Universal):
    """A universal learner whose regret follows the variation of the gradients (Yu and Zhao).

    It has the experts of `USC(surrogate=True)` in optimistic form, on the corrected gradient
    `g_t + x_t - x_{t-1}`. With `s` the gap under it, they follow `s`, `s + theta s^2 / 4` and
    `s + theta |x - x_t|^2 / 4`, and an optimistic Adapt-ML-Prod mixes them. On smooth losses with
    `V_T = sum sup_x |grad f_t(x) - grad f_{t-1}(x)|^2`, the regret is `O(sqrt(V_T))`, or
    `O(d ln V_T)` if they are exp-concave and `O(ln V_T)` if strongly convex. It has the paper's
    bound (3). No constants are known, and its mixing settles slowly at short horizons.

    Source: read in "A Simple and Unified Method for Gradient-Variation Regret", Algorithm 2. The
    units, in which `G = D = 1`, are our choice.
    """

    def pool(self, rounds: int) -> Pool:
        def newton(rate: Array) -> Optimistic:
            return Optimistic(ONS(gamma=rate / 2, initial_matrix=2 / rate + 16))

        grid = parts.doubling_grid(rounds).scaled(1 / 4)
        families = [
            Family(parts.one_rate(0.0), parts.convex, lambda _: Optimistic(VariationSteps(1.0, 2))),
            Family(grid, parts.exp_concave, newton),
            Family(grid, parts.strongly_convex, lambda rate: Optimistic(_DampedSteps(rate))),
        ]
        return Pool(families, parts.OptimisticProd())

    def init(self, problem: Problem) -> VariationState:
        state = super().init(problem)
        return VariationState(state.point, state.pool, state.pool.point)

    def update(self, state: VariationState, gradient: Array, problem: Problem) -> VariationState:
        corrected = gradient * (1 / problem.lipschitz) + (state.pool.point - state.earlier)
        later = self.learn(state, corrected, problem)
        return VariationState(later.point, later.pool, state.pool.point)
