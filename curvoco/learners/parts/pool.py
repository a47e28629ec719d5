"""Families of experts, mixed into one learner."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import checks
from curvoco.base.numerics import dot
from curvoco.learners.geometry import length_unit, unit_set
from curvoco.learners.parts.grids import Grid
from curvoco.learners.parts.mixers import Mixer, Score, TiltedWeights, weighted_mean
from curvoco.learners.protocol import Problem, call_with, check_rounding
from curvoco.learners.steps import StepState

type Loss = Callable[[Array], Array]


class Family(NamedTuple):
    """For each rate of the grid, the learner `base(rate)` on the loss `surrogate(rate, ...)`."""

    grid: Grid
    surrogate: Callable[[Array, Array, Array], Array]
    base: Callable[[Array], Any]


class PoolState(NamedTuple):
    point: Array
    experts: list[Any]  # for each family, the states of its learners along a first axis
    records: list[Any]  # the mixer's, likewise


@dataclasses.dataclass(frozen=True)
class Pool:
    """A learner that mixes some families, for a problem in units where `G` is 1."""

    families: Sequence[Family]
    mixer: Mixer

    def __post_init__(self) -> None:
        for rates, priors in (family.grid for family in self.families):
            if np.ndim(rates) != 1 or np.shape(rates) != np.shape(priors):
                raise ValueError("a grid must have a list of rates, and a prior for each")
            if isinstance(self.mixer, TiltedWeights) and not checks.is_traced(rates):
                checks.positive("under tilted weights, the rates", rates, ndim=1)

    def init(self, problem: Problem) -> PoolState:
        def start(family: Family, rate: Array, own: Problem) -> tuple[Any, Any]:
            return family.base(rate).init(own), self.mixer.start(rate, self._count)

        return self._gathered(start, problem)

    def predict(self, state: PoolState) -> Array:
        return state.point

    def update(
        self,
        state: PoolState,
        gradient: Array,
        problem: Problem,
        played: Array | None = None,
        loss: Loss | None = None,
    ) -> PoolState:
        """Distances are measured from `played`, by default the mixture.

        Given the whole `loss`, experts follow its gradients at their own points, not the
        surrogates.
        """
        mixture = state.point
        played = mixture if played is None else played

        def move(family: Family, rate: Array, own: Problem, expert: Any, record: Any) -> Any:
            def surrogate(x: Array) -> Array:
                away = x - played
                return family.surrogate(rate, dot(gradient, x - mixture), dot(away, away))

            base, followed = family.base(rate), loss or surrogate
            point, offered = (
                _point(base, expert, own),
                {"loss": followed, "true_gradient": gradient},
            )
            later = call_with(offered, base, "update", expert, jax.grad(followed)(point), own)
            gaps = (dot(gradient, x - mixture) for x in (point, _point(base, later, own)))
            score = Score(rate, surrogate(point), *gaps)
            return later, self.mixer.update(record, score, self._count)

        return self._gathered(move, problem, state)

    @property
    def _count(self) -> int:
        return sum(len(family.grid.rates) for family in self.families)

    def _gathered(
        self, advance: Callable[..., Any], problem: Problem, state: PoolState | None = None
    ) -> PoolState:
        """Apply `advance` to every expert, and mix the outcome."""
        dtype, outcomes, first = jnp.asarray(problem.domain.center).dtype, [], 0
        for i, family in enumerate(self.families):
            rates, priors = (jnp.asarray(values, dtype) for values in family.grid)
            numbers = np.arange(first, first := first + len(rates), dtype=np.uint32)

            def one(rate: Any, prior: Any, number: Any, *past: Any, family: Any = family) -> Any:
                expert, record = advance(family, rate, own := problem.part(number), *past)
                weight = self.mixer.weight(record, rate, prior)
                return expert, record, weight, _point(family.base(rate), expert, own)

            past = () if state is None else (state.experts[i], state.records[i])
            like = past[0] if past else jax.eval_shape(one, rates[0], priors[0], numbers[0])[0]
            axis = StepState(0, 0, None) if isinstance(like, StepState) else 0  # type: ignore[arg-type]
            each = jax.vmap(one, (0, 0, 0, *[axis, 0][: len(past)]), (axis, 0, 0, 0))
            outcomes.append(each(rates, priors, numbers, *past))
        experts, records, weights, points = map(list, zip(*outcomes, strict=True))
        return PoolState(weighted_mean(weights, points), experts, records)


def _point(base: Any, state: Any, problem: Problem) -> Array:
    return call_with({"problem": problem}, base, "predict", state)


class UniversalState(NamedTuple):
    point: Array
    pool: PoolState


class Universal(abc.ABC):
    """A learner that runs the `Pool` of its method `pool` in units where `G` and `D` are 1."""

    @abc.abstractmethod
    def pool(self, rounds: int) -> Pool: ...

    def check_rounding(self, eps: float, lipschitz: Any, rounds: int) -> None:
        for family in self.pool(rounds).families:
            for end in 0, -1:
                check_rounding(family.base(family.grid.rates[end]), eps, lambda: 1.0, rounds)

    def init(self, problem: Problem) -> Any:
        return self.placed(self.pool(problem.rounds).init(in_units(problem)), problem)

    def predict(self, state: Any) -> Array:
        return state.point

    def update(self, state: Any, gradient: Array, problem: Problem) -> Any:
        return self.learn(state, gradient * (1 / problem.lipschitz), problem)

    def learn(self, state: Any, gradient: Array, problem: Problem, **options: Any) -> Any:
        """`update`, for a gradient that is in those units already."""
        pool = self.pool(problem.rounds).update(state.pool, gradient, in_units(problem), **options)
        return self.placed(pool, problem)

    def placed(self, pool: PoolState, problem: Problem) -> UniversalState:
        return UniversalState(from_units(pool.point, problem), pool)


def in_units(problem: Problem, domain: Any = None) -> Problem:
    domain = unit_set(problem.domain) if domain is None else domain
    return Problem(domain, problem.rounds, jnp.ones_like(problem.lipschitz), problem.key)


def from_units(point: Array, problem: Problem) -> Array:
    return problem.domain.center + length_unit(problem.domain) * point
