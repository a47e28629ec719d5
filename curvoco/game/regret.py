"""Keeping the score, for each notion of regret."""

from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvoco.base.calculus import is_affine
from curvoco.base.numerics import Sum, dot, norm
from curvoco.base.pytrees import STATIC, pytree, replaced
from curvoco.envs.protocol import expected_loss
from curvoco.game.hindsight import Past, Played, no_past
from curvoco.game.solver import Objective, Solution, minimize
from curvoco.learners.geometry import length_unit

NOTIONS = ("pseudo", "hindsight", "clean")
LUCK = "luck"  # its name among what a report keeps

type Loss = Callable[[Array], Array]


@pytree
class Luck:
    """Two sums whose mean is zero at every round, and which explain most of a regret's variance.

    A round's luck is what the decision lost to the best point, less what it was expected to lose.
    The decision was made before the draw, so that has mean zero whatever the learner, and still has
    when it is weighted by the expected loss, which serves where a learner strays far.
    """

    linear: bool = field(metadata=STATIC)
    best: Array
    first_state: Any
    per_loss: Array  # one over the size of a loss, which keeps the product in range
    sums: Array

    def add(self, env: Any, state: Any, decision: Array, z: Any) -> "Luck":
        expected = _above(env.expected_loss(self.first_state), decision, self.best, self.linear)
        luck = _above(lambda x: env.loss(x, z), decision, self.best, self.linear) - expected
        if departure := _get_mean_departure(env, state, "pseudo"):
            luck -= _above(departure, decision, self.best)
        return replaced(self, sums=self.sums + jnp.stack([luck, luck * (expected * self.per_loss)]))


class Score(NamedTuple):
    regret: Array
    gap: Array | None  # how much higher the regret may be, if a solver found the comparator
    rounding: Array  # a bound on the error from rounded decisions and losses


@pytree
class Ledger:
    """The regret so far.

    Each round is charged its loss above that of one fixed point, the anchor. Subtracting round by
    round keeps the digits that subtracting two totals would lose.
    """

    notion: str = field(metadata=STATIC)
    linear: bool = field(metadata=STATIC)
    drawn: bool = field(metadata=STATIC)  # whether a round is charged its own loss, not the mean
    anchor: Array
    excess: Sum
    anchor_loss: Array  # the largest absolute loss of the anchor that a charge has subtracted
    first_state: Any  # the environment's, which fixes the expected loss
    past: Past | None = None  # kept while the comparator is the best point in hindsight
    gap: Array | None = None  # by how much the anchor may miss the least expected loss
    shifts: Sum | None = None  # the departures' slopes, if the comparator depends on all the seeds
    luck: Luck | None = None

    def charge(self, env: Any, state: Any, decision: Array, z: Any, t: Array) -> "Ledger":
        """`state` is the environment's after the round."""
        loss = (lambda x: env.loss(x, z)) if self.drawn else env.expected_loss(self.first_state)
        excess = _above(loss, decision, self.anchor, self.linear)
        past, shifts = self.past and self.past.add(loss, self.anchor, z, t), self.shifts
        anchor_loss = self.anchor_loss
        if self.drawn and not self.linear:
            anchor_loss = jnp.maximum(anchor_loss, jnp.abs(loss(self.anchor)))
        if departure := _get_mean_departure(env, state, self.notion):
            excess += 0 if self.drawn else _above(departure, decision, self.anchor)
            shifts = shifts and shifts.add(jax.grad(departure)(self.anchor))
        elif self.drawn and self.notion == "clean" and (added := _departure(env, state, "pseudo")):
            excess -= _above(added, decision, self.anchor)
        luck = self.luck and self.luck.add(env, state, decision, z)
        sums = {"excess": self.excess.add(excess), "past": past, "shifts": shifts, "luck": luck}
        return replaced(self, anchor_loss=anchor_loss, **sums)

    def compute_score(self, played: Played, decision: Array, max_gradient: Array) -> Score:
        """`decision` is the learner's next one, which stands for the size of the others."""
        regret, comparator, anchor_loss = self.excess.total, self.anchor, self.anchor_loss
        gap = None if self.gap is None else self.gap * played.rounds
        if self.past is not None:
            comparator, least, gap = self.past.least(played, self.anchor)
            regret -= least
        if not self.drawn:
            anchor_loss = jnp.abs(played.env.expected_loss(self.first_state)(self.anchor))
        points = jnp.abs(jnp.stack([decision, comparator, jnp.asarray(played.domain.center)]))
        per_round = max_gradient * norm(points.max(axis=0)) + (0 if self.linear else anchor_loss)
        rounding = lax.stop_gradient(jnp.finfo(regret.dtype).eps * per_round * played.rounds)
        return Score(jnp.where(jnp.isfinite(anchor_loss), regret, jnp.nan), gap, rounding)


def open_ledger(
    played: Played,
    state: Any,
    key: Array,
    z: Any,
    notion: str | None,
    comparator: Any,
    foreseen: bool,
) -> Ledger:
    """The ledger before round 1. `key` is that of the rounds, and `z` is any draw.

    The mean loss gives pseudo-regret with less noise than the drawn loss, but is wrong for a
    learner that has `foreseen` something of the draw.
    """
    env, center = played.env, jnp.asarray(played.domain.center)
    zero = Sum.zeros_like(jnp.zeros((), center.dtype))
    notion = _checked_notion(played, state, notion, comparator)
    first_state = None if notion == "hindsight" else state
    drawn = notion == "hindsight" or foreseen or getattr(env, "mean_is_costly", False)
    linear = (
        is_affine(env.loss, center, z) if drawn else is_affine(env.expected_loss(state), center)
    )
    ledger = Ledger(notion, linear, drawn, center, zero, zero.total, first_state)
    if comparator is not None:
        return replaced(ledger, anchor=comparator)
    if notion == "hindsight":
        return replaced(ledger, past=no_past(env, state, key, z, center, played.horizon))
    if _departure(env, state, notion):
        ledger = replaced(ledger, shifts=Sum.zeros_like(center))
    anchor, gap = _optimum(played, state, linear)
    return replaced(ledger, anchor=anchor, gap=gap)


def with_luck(ledger: Ledger, played: Played, state: Any, z: Any) -> Ledger:
    """The same ledger, which keeps the luck too if the mean loss is known and cheap."""
    env, center = played.env, jnp.asarray(played.domain.center)
    mean = expected_loss(env, state)
    if mean is None or getattr(env, "mean_is_costly", False):
        return ledger
    linear = is_affine(mean, center)
    best = ledger.anchor if ledger.gap is not None else _optimum(played, state, linear)[0]
    per_loss = 1 / (played.lipschitz * length_unit(played.domain))
    linear &= is_affine(env.loss, center, z)
    return replaced(ledger, luck=Luck(linear, best, state, per_loss, jnp.zeros(2, center.dtype)))


def _above(loss: Loss, x: Array, anchor: Array, linear: bool = False) -> Array:
    if linear:
        return dot(jax.grad(loss)(anchor), x - anchor)
    return (loss(x) - loss(anchor)).astype(x.dtype)


def _optimum(played: Played, state: Any, linear: bool) -> tuple[Array, Array | None]:
    """The best point for the expected loss, with its gap if a solver found it."""
    center = jnp.asarray(played.domain.center)
    if linear:
        slope = jax.grad(played.env.expected_loss(state))(center)
        return played.domain.minimize_linear(slope), None
    found = best_on_average(played, state, jnp.zeros_like(center))
    return found.point, found.gap


def best_on_average(played: Played, state: Any, shift: Array) -> Solution:
    """The best point for the expected loss plus `<shift, x>`."""
    center, mean = jnp.asarray(played.domain.center), played.env.expected_loss(state)
    # The solver's tolerances are relative to `total`, so a constant is taken out of it. With a
    # feature in large units, the loss at a nonzero centre is far too large an estimate of that.
    at_center, at_origin = mean(center), mean(jnp.zeros_like(center))
    offset = lax.stop_gradient(jnp.where(abs(at_origin) < abs(at_center), at_origin, at_center))

    def total(env: Any, x: Array) -> Array:
        return env.expected_loss(state)(x) - offset + dot(shift, x - center)

    smooth = is_affine(jax.grad(mean), center)
    objective = Objective(
        lambda measure, _: measure(total), played.env, 1, played.lipschitz, played.alone, smooth
    )
    return minimize(objective, played.domain)


def _checked_notion(played: Played, state: Any, notion: str | None, comparator: Any) -> str:
    if notion == "hindsight":
        return notion
    env, obstacle = played.env, None
    departure = _departure(env, state, notion or "pseudo")
    if expected_loss(env, state) is None:
        obstacle = (
            "needs the mean loss, which this environment does not know. Use regret='hindsight', "
            "which is the same on a run with no randomness, or give the mean (Stochastic takes "
            "mean or mean_loss, and Data has one if it is resampled)"
        )
    elif departure and played.alone and (comparator is None or notion is None):
        obstacle = (
            "has a comparator that depends on all the seeds here, and this is one trajectory. Use "
            "simulate, or name a comparator"
        )
    elif departure and comparator is None and not is_affine(departure, played.domain.center):
        obstacle = (
            "has a comparator that would need every loss of every seed, since this corruption is "
            "not affine. Use regret='clean' or 'hindsight', or name a comparator"
        )
    if notion and obstacle:
        raise ValueError(f"regret={notion!r} {obstacle}")
    return notion or ("hindsight" if obstacle else "pseudo")


def _departure(env: Any, state: Any, notion: str) -> Loss | None:
    departs = notion != "hindsight" and hasattr(env, "departure")
    return env.departure(state, notion) if departs else None


def _get_mean_departure(env: Any, state: Any, notion: str) -> Loss | None:
    """The departure, less any noise that the environment can take out of it."""
    departure = _departure(env, state, notion)
    noise = env.departure_noise(state) if hasattr(env, "departure_noise") else None
    if departure is None or noise is None:
        return departure
    return lambda x: departure(x) - dot(noise, x)
