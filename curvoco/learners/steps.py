"""Learners that remember something of the gradients, and take one projected step a round."""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from curvoco.base.metrics import Metric
from curvoco.base.pytrees import is_built_in, pytree
from curvoco.learners.geometry import project_in
from curvoco.learners.protocol import Problem, check_rounding


def gradient_step(domain: Any, point: Array, size: Array, gradient: Array) -> Array:
    return domain.project(point - size * gradient)


def newton_step(domain: Any, point: Array, size: Array, gradient: Array, metric: Metric) -> Array:
    """Projected in the metric, unless `domain` is None."""
    y = point - size * metric.solver()(gradient.ravel()).reshape(point.shape)
    return y if domain is None else project_in(domain, y, metric)


class StepState(NamedTuple):
    point: Array
    memory: Any
    seen: Array  # rounds so far; an integer, since a float32 stops counting at 2^24


class Stepper(abc.ABC):
    """Each round it adds the gradient to its memory, and then moves. It has seen `t` of them."""

    def first_memory(self, problem: Problem) -> Any:
        return ()

    def remember(self, memory: Any, gradient: Array, t: Array, problem: Problem) -> Any:
        return memory

    @abc.abstractmethod
    def move(self, point: Array, gradient: Array, memory: Any, t: Array, problem: Problem) -> Array:
        """The next point."""

    def init(self, problem: Problem) -> StepState:
        center = jnp.asarray(problem.domain.center)
        # A user's `move` may multiply `t`, so in a float64 run it gets an int64.
        seen = jnp.zeros((), jnp.int32 if is_built_in(self) else int)
        return StepState(center, self.first_memory(problem), seen)

    def predict(self, state: StepState) -> Array:
        return state.point

    def update(self, state: StepState, gradient: Array, problem: Problem) -> StepState:
        return self.advance(state, gradient, gradient, problem)

    def advance(
        self, state: StepState, remembered: Array, followed: Array, problem: Problem
    ) -> StepState:
        t = state.seen + 1
        memory = self.remember(state.memory, remembered, t, problem)
        return StepState(self.move(state.point, followed, memory, t, problem), memory, t)


class _OfStepper:
    stepper: Stepper

    def check_rounding(self, *args: Any) -> None:
        check_rounding(self.stepper, *args)

    def predict(self, state: StepState) -> Array:
        return state.point


@pytree
class Optimistic(_OfStepper):
    """A stepper's optimistic form, which guesses that the last gradient will come again.

    An anchor moves by the gradient, with the memory of before the round. The point played is one
    more such step from the anchor, with the new memory.
    """

    stepper: Stepper

    def init(self, problem: Problem) -> StepState:
        state = self.stepper.init(problem)
        return state._replace(memory=(state.point, state.memory))

    def update(self, state: StepState, gradient: Array, problem: Problem) -> StepState:
        anchor, memory = state.memory
        anchor = self.stepper.move(anchor, gradient, memory, state.seen, problem)
        later = self.stepper.update(StepState(anchor, memory, state.seen), gradient, problem)
        return later._replace(memory=(anchor, later.memory))


@pytree
class OnTrueGradients(_OfStepper):
    """An expert that follows its surrogate's gradient, but remembers that of the true loss."""

    stepper: Stepper

    def init(self, problem: Problem) -> StepState:
        return self.stepper.init(problem)

    def update(
        self, state: StepState, gradient: Array, problem: Problem, *, true_gradient: Array
    ) -> StepState:
        return self.stepper.advance(state, true_gradient, gradient, problem)
