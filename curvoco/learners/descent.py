"""Projected gradient descent, with fixed, adaptive and optimistic steps."""

from contextlib import nullcontext
from dataclasses import field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.calculus import declare_jump
from curvoco.base.metrics import LowRank
from curvoco.base.numerics import Sum, dot, middle_scale, norm, scaled_square, unit_scale
from curvoco.base.pytrees import STATIC, pytree, store
from curvoco.learners.protocol import Problem, setting
from curvoco.learners.steps import Optimistic, Stepper, StepState, gradient_step, newton_step


def _declare_sign_step(is_sign_step: bool) -> Any:
    """A coordinate's first gradient, divided by its own magnitude, jumps as it passes 0."""
    description = "the first step depends only on the sign of the first gradient"
    return declare_jump(description, first_round_only=True) if is_sign_step else nullcontext()


@pytree
class OGD(Stepper):
    """Online gradient descent with steps `step_size / sqrt(t)` (Zinkevich, 2003).

    `x_{t+1}` is the projection of `x_t - step_size g_t / sqrt(t)`. With the default step size
    `D / G`, `Lin <= 1.5 G D sqrt(T)` on any convex losses.

    With `strong_convexity = alpha` the steps are `1 / (alpha t)` (Hazan, Agarwal and Kale, 2007),
    and `Lin <= alpha W / 2 + G^2 (1 + ln T) / (2 alpha)`. On `alpha`-strongly convex losses the
    regret is at most the second term.

    With `running_max` it needs no `G`: the steps are `step_size / (G_t sqrt(t))`, for the largest
    norm `G_t` so far, and `step_size` defaults to `D`. The first bound holds with `G_T`.

    Source: these were derived and checked against the bounds, without the authors' text.
    """

    step_size: Any = None
    strong_convexity: Any = None
    running_max: bool = field(default=False, metadata=STATIC)

    def __post_init__(self) -> None:
        store(self, running_max=checks.flag("running_max", self.running_max))
        if self.strong_convexity is not None and (self.step_size is not None or self.running_max):
            raise ValueError("give strong_convexity, or step_size and running_max, not both")
        store(self, **checks.positive_or_none(self, "step_size", "strong_convexity"))

    def defaults(self, problem: Problem) -> dict[str, Any]:
        if self.strong_convexity is not None:
            return {}
        diameter = problem.domain.diameter
        return {"step_size": diameter if self.running_max else diameter / problem.lipschitz}

    def first_memory(self, problem: Problem) -> Any:
        return jnp.zeros_like(problem.lipschitz) if self.running_max else ()

    def remember(self, memory: Any, gradient: Array, t: Array, problem: Problem) -> Any:
        with _declare_sign_step(gradient.size == 1):
            return jnp.maximum(memory, norm(gradient)) if self.running_max else memory

    def move(self, point: Array, gradient: Array, memory: Any, t: Array, problem: Problem) -> Array:
        # The optimistic form moves once before it has seen anything.
        t = jnp.maximum(t, 1).astype(gradient.dtype)
        if self.strong_convexity is not None:
            return gradient_step(problem.domain, point, 1 / (self.strong_convexity * t), gradient)
        step_size = setting(self, "step_size", problem)
        if self.running_max:
            step_size = step_size / jnp.where(memory > 0, memory, problem.lipschitz)
        return gradient_step(problem.domain, point, step_size * lax.rsqrt(t), gradient)


class _AdaGradMemory(NamedTuple):
    squares: Sum  # `epsilon + sum g^2`, times `(scale / G)^2`
    scale: Array  # a power of two, which keeps the squares of tiny gradients from underflowing
    step_size: Array


@pytree
class AdaGrad(Stepper):
    """Gradient descent with steps from the gradients seen, so it needs neither `G` nor `T`.

    `x_{t+1}` is the projection of `x_t - step_size g_t / sqrt(epsilon + sum |g_s|^2)`, and it stays
    put while that sum is zero. By default `step_size = D / sqrt(2)` and `epsilon = 0`, and
    `Lin <= D sqrt(2 sum |g_t|^2)` on any convex losses.

    With `diagonal` (Duchi, Hazan and Singer, 2011), coordinate `j` divides by its own
    `h_j = sqrt(epsilon + sum g_{s,j}^2)`, and the projection is in the norm of `diag(h)`, which is
    clipping only on a box. By default `step_size = E / sqrt(2)`, for the widest extent `E` of the
    set along a coordinate, and `Lin <= sqrt(2) E sum_j h_j`.

    Source: derived and checked against these bounds. The diagonal default `epsilon = 1e-16 G^2` is
    our choice.
    """

    step_size: Any = None
    diagonal: bool = field(default=False, metadata=STATIC)
    epsilon: Any = None

    def __post_init__(self) -> None:
        store(self, diagonal=checks.flag("diagonal", self.diagonal))
        store(self, **checks.positive_or_none(self, "step_size", "epsilon"))

    def defaults(self, problem: Problem) -> dict[str, Any]:
        if not self.diagonal:
            return {"step_size": problem.domain.diameter * 0.5**0.5}
        checks.has_members("domain", problem.domain, ["bounding_box"], "sets.Ball(2)")
        lower, upper = problem.domain.bounding_box()
        return {"step_size": jnp.max(upper - lower) * 0.5**0.5}

    def first_memory(self, problem: Problem) -> _AdaGradMemory:
        center, size = jnp.asarray(problem.domain.center), setting(self, "step_size", problem)
        zero, default = jnp.zeros((), center.dtype), 1e-8 * self.diagonal
        root = zero + (default if self.epsilon is None else self.epsilon**0.5 / problem.lipschitz)
        # The diagonal form keeps its scale, which leaves room for all squares from `root` to 1.
        scale = middle_scale(jnp.maximum(root, 2.0**-80)) if self.diagonal else unit_scale(root)
        first = jnp.broadcast_to(jnp.square(root * scale), center.shape if self.diagonal else ())
        return _AdaGradMemory(Sum(first, jnp.zeros_like(first)), scale, zero + size)

    def remember(self, memory: Any, gradient: Array, t: Array, problem: Problem) -> Any:
        squares, scale, size = memory
        with _declare_sign_step(self.epsilon is None and (self.diagonal or gradient.size == 1)):
            g = gradient * (1 / problem.lipschitz)
        if self.diagonal:
            return _AdaGradMemory(squares.add(jnp.square(g * scale)), scale, size)
        unit = unit_scale(scale)  # the reciprocal, without a division
        new_scale, square = scaled_square(g, unit)
        shrinkage = jnp.square(new_scale * unit)
        squares = Sum(*(part * shrinkage for part in squares))
        return _AdaGradMemory(squares.add(square), new_scale, size)

    def move(self, point: Array, gradient: Array, memory: Any, t: Array, problem: Problem) -> Array:
        (total, _), scale, size = memory
        g, is_positive = gradient * (1 / problem.lipschitz), total > 0
        total = jnp.where(is_positive, total, 1)
        if self.diagonal:
            metric = LowRank(jnp.sqrt(total).ravel())
            return newton_step(problem.domain, point, size, g * scale, metric)
        inverse_root = jnp.where(is_positive, scale * lax.rsqrt(total), 1)
        return gradient_step(problem.domain, point, size, g * inverse_root)


@pytree
class VariationSteps(Stepper):
    """Steps `D / sqrt(start G^2 + sum |g_s - g_{s-1}|^2)`, from `s = first`, with `g_0 = 0`."""

    start: Any
    first: int = field(metadata=STATIC)

    def first_memory(self, problem: Problem) -> tuple[Sum, Array]:
        center = jnp.asarray(problem.domain.center)
        return Sum.zeros_like(center.ravel()[0]), jnp.zeros_like(center)

    def remember(self, memory: Any, gradient: Array, t: Array, problem: Problem) -> Any:
        variation, last = memory
        change = (gradient - last) * (1 / problem.lipschitz)
        return variation.add(jnp.where(t >= self.first, dot(change, change), 0)), gradient

    def move(self, point: Array, gradient: Array, memory: Any, t: Array, problem: Problem) -> Array:
        size = problem.domain.diameter / problem.lipschitz * lax.rsqrt(self.start + memory[0].total)
        return gradient_step(problem.domain, point, size, gradient)


@pytree
class OptimisticOMD:
    """Optimistic mirror descent, for losses between stochastic and adversarial.

    Let `U_t = 10 D^2 L^2 + 4 G^2 + sum_{s<=t} |g_s - g_{s-1}|^2`, for `L = smoothness` and
    `g_0 = 0`. An anchor takes a projected step `D g_t / sqrt(U_{t-1})`, and `x_{t+1}` is one more,
    `D g_t / sqrt(U_t)`, from there. On any convex losses `Lin <= 2.5 D sqrt(U_T)`. Under
    independent noise that is `sqrt(T)`, however curved the set is.

    Source: the step size is that of Chen, Tu, Zhao and Zhang (2023), recalled and checked against
    the bound, without their text.
    """

    smoothness: Any = 0.0

    def __post_init__(self) -> None:
        store(self, smoothness=checks.nonnegative("smoothness", self.smoothness))

    def init(self, problem: Problem) -> StepState:
        return self._steps(problem).init(problem)

    def predict(self, state: StepState) -> Array:
        return state.point

    def update(self, state: StepState, gradient: Array, problem: Problem) -> StepState:
        return self._steps(problem).update(state, gradient, problem)

    def _steps(self, problem: Problem) -> Optimistic:
        bend = self.smoothness * problem.domain.diameter / problem.lipschitz
        return Optimistic(VariationSteps(10 * bend * bend + 4, first=1))
