"""Rules for weighing experts. Each method deals with one expert, of `count` in all."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax


class Score(NamedTuple):
    """How an expert did in a round."""

    rate: Array
    loss: Array  # its surrogate's
    gap: Array  # its linearised loss, less that of the mixture
    next_gap: Array  # the same for the point that it has moved to


class Mixer(Protocol):
    def start(self, rate: Array, count: int) -> Any:
        """What it keeps about an expert."""

    def update(self, record: Any, score: Score, count: int) -> Any: ...

    def weight(self, record: Any, rate: Array, prior: Array) -> tuple[Array, Array]:
        """`factor` and `exponent`, for the weight `factor exp(exponent)`, which may be tiny."""


@dataclasses.dataclass(frozen=True)
class TiltedWeights:
    """Exponential weights on rate times surrogate loss, tilted by the rate (as in MetaGrad)."""

    def start(self, rate: Array, count: int) -> Array:
        return jnp.zeros_like(rate)

    def update(self, record: Array, score: Score, count: int) -> Array:
        return record - score.rate * score.loss

    def weight(self, record: Array, rate: Array, prior: Array) -> tuple[Array, Array]:
        return rate * prior, record


class _Record(NamedTuple):
    pace: Array  # epsilon
    squares: Array  # v
    lead: Array  # ln(w) / epsilon, which unlike ln(w) need not be rescaled in every round


def _first_record(pace: float, like: Array, count: int) -> _Record:
    values = pace, 0, -math.log(count) / pace
    return _Record(*(jnp.full_like(like, value) for value in values))


def _next_record(record: _Record, gain: Array, miss: Array, count: int, bounds: Any) -> _Record:
    (fastest, start), squares = bounds, record.squares + miss * miss
    pace = jnp.minimum(fastest, math.log(max(count, 2)) ** 0.5 * lax.rsqrt(start + squares))
    return _Record(pace, squares, record.lead + gain)


@dataclasses.dataclass(frozen=True)
class AdaptMLProd:
    """Adapt-ML-Prod (Gaillard, Stoltz and van Erven, 2014) on `r = -gap / spread`, within 1/2 of 0.

    From `w = 1 / N`, `e = 1/2` and `v = 0`: `v` grows by `r^2`,
    `e' = min(1/2, sqrt(ln N / (1 + v)))` and `w` becomes `(w (1 + e r))^(e' / e)`. The weight is
    `e' w`, whatever the prior.
    """

    spread: float = 2.0

    def start(self, rate: Array, count: int) -> _Record:
        return _first_record(0.5, rate, count)

    def update(self, record: _Record, score: Score, count: int) -> _Record:
        advantage = score.gap * (-1 / self.spread)
        gain = jnp.log1p(record.pace * advantage) / record.pace
        return _next_record(record, gain, advantage, count, (0.5, 1))

    def weight(self, record: _Record, rate: Array, prior: Array) -> tuple[Array, Array]:
        return record.pace, record.pace * record.lead


@dataclasses.dataclass(frozen=True)
class OptimisticProd:
    """Adapt-ML-Prod with a guess `m` of the next `r = -gap`: `-next_gap` at rate 0, and else 0.

    From `w = 1 / N`, `e = 1/16` and `v = 0`: `v` grows by `(r - m)^2`,
    `e' = min(1/16, sqrt(ln N / (16 + v)))` and `w` becomes `(w exp(e r - e^2 (r - m)^2))^(e' / e)`.
    The weight is `e' w exp(e' m)` for the new `m`, whatever the prior.
    """

    def start(self, rate: Array, count: int) -> tuple[_Record, Array]:
        return _first_record(1 / 16, rate, count), jnp.zeros_like(rate)

    def update(self, record: Any, score: Score, count: int) -> tuple[_Record, Array]:
        record, guess = record
        miss = score.gap + guess
        gain = -score.gap - record.pace * miss * miss
        later = _next_record(record, gain, miss, count, (1 / 16, 16))
        return later, jnp.where(score.rate == 0, -score.next_gap, 0)

    def weight(self, record: Any, rate: Array, prior: Array) -> tuple[Array, Array]:
        record, guess = record
        return record.pace, record.pace * (record.lead + guess)


def weighted_mean(weights: Sequence[tuple[Array, Array]], points: Sequence[Array]) -> Array:
    """The mean of some families' points, with experts along the first axis; 0 if none counts."""
    top = lax.stop_gradient(functools.reduce(jnp.maximum, [jnp.max(own) for _, own in weights]))
    shares = [factor * jnp.exp(exponent - top) for factor, exponent in weights]
    pairs = zip(shares, points, strict=True)
    pull = functools.reduce(jnp.add, [jnp.sum(jax.vmap(jnp.multiply)(*p), axis=0) for p in pairs])
    total = functools.reduce(jnp.add, map(jnp.sum, shares))
    return pull * (1 / jnp.where(total == 0, 1, total))
