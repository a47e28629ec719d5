"""MetaGrad with a grid of rates that moves, so that it needs no bound on the gradients."""

import functools
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.calculus import declare_jump
from curvoco.base.numerics import Sum, dot, exponent_of, norm, power_of_two
from curvoco.base.pytrees import STATIC, either, pytree, store
from curvoco.learners.geometry import outward, project_in, simplest
from curvoco.learners.parts.mixers import weighted_mean
from curvoco.learners.parts.surrogates import exp_concave
from curvoco.learners.products import Products, Sketch
from curvoco.learners.protocol import Problem, setting
from curvoco.learners.steps import newton_step
from curvoco.sets import Box
from curvoco.sets.protocol import is_changing, span

MAX_SKETCH = 10**4


class _Ranges(NamedTuple):
    """What is known of the losses' ranges `b`."""

    largest: Array  # B
    clipped: Sum  # each at most the largest before it
    relative: Sum  # each over the largest so far
    at_restart: Array  # the largest when the weights were last reset

    def add(self, b: Array) -> tuple["_Ranges", Array]:
        """The new ranges, and whether the weights start again."""
        largest = jnp.maximum(self.largest, b)
        relative = self.relative.add(b / jnp.where(largest > 0, largest, 1))
        restart = largest > self.at_restart * relative.total
        clipped = self.clipped.add(jnp.minimum(b, self.largest))
        return _Ranges(
            largest, clipped, relative, jnp.where(restart, largest, self.at_restart)
        ), restart

    def rates(self, slots: int) -> Array:
        """The active rate `2^i` in slot `i mod slots`, and 0 in the empty slots."""
        largest = lax.stop_gradient(self.largest)
        below = exponent_of(largest)
        top = -1 - below - (largest > power_of_two(below, largest.dtype)).astype(np.int32)
        turn = top % np.int32(slots) - np.arange(slots, dtype=np.int32)
        rates = power_of_two(top - jnp.where(turn < 0, turn + slots, turn), largest.dtype)
        return jnp.where(2 * rates * (self.clipped.total + largest) >= 1, rates, 0)


class _Experts(NamedTuple):
    points: Array
    matrices: Products | Sketch
    log_weights: Array


class _Copy(NamedTuple):
    """The state of one MetaGrad. The coordinate version has one for each coordinate."""

    point: Array
    experts: _Experts
    rates: Array
    ranges: _Ranges


class MetaGradState(NamedTuple):
    point: Array
    copies: _Copy
    seen: Array
    box: tuple[Array, Array] | None  # the corners of the coordinate version's box
    normal: Array | None  # from the set to its point, if it has left the set


@pytree
class MetaGrad:
    """MetaGrad (van Erven, Koolen and van der Hoeven, 2021), which needs neither `G` nor `T`.

    Let `b_t` be the largest `|<g_t, x_t - u>|` over the set, and `B` the largest so far. Each power
    of two `eta` from `1 / (2 (sum b + B))` to `1 / (2 B)` has an expert, which starts at the centre
    when its rate enters. It takes Newton steps on `z + z^2`, for `z = eta <g_t, x - x_t>`, in
    `A = I / sigma^2 + 2 eta^2 sum g_s g_s'`. They are mixed by tilted exponential weights on
    clipped losses, which start again when `B` leaps. `sigma` is a guess of `|u - c|`. On any convex
    losses,

        Lin <= 2.5 sqrt(V Z) + 5 B Z + 2 B,    where
        Z = |u - c|^2 / (2 sigma^2) + d ln(1 + sigma^2 sum |g_t|^2 / (2 B^2 d))
            + 2 ln ceil(2 log2 T) + 1/2.

    With `sketch = m`, each expert keeps only `m - 1` directions of `A`, in `2 m d` numbers. For
    `m > d` that is the same learner; otherwise the bound gains a term for what is discarded.

    With `coordinatewise`, each coordinate has a copy of its own, on its side of the smallest box
    around the set, with `sigma` half that side. On a box the bounds for `d = 1` add up. On another
    set it plays the projection of their point `y`, gives them `(g_t + |g_t| n) / 2` for the unit
    normal `n` towards `y`, and has twice that bound in terms of `y` and those gradients.

    Source: the updates were read in the authors' code, and the first bound was checked; that of the
    sketch is recalled. The exact `b_t` on every set, the default `sigma = R`, and the coordinate
    version's box and `sigma` are our choices. The horizon only sizes the arrays.
    """

    sigma: Any = None
    sketch: int | None = field(default=None, metadata=STATIC)
    coordinatewise: bool = field(default=False, metadata=STATIC)

    def __post_init__(self) -> None:
        store(self, **checks.positive_or_none(self, "sigma"))
        store(self, coordinatewise=checks.flag("coordinatewise", self.coordinatewise))
        if self.sketch is not None:
            store(self, sketch=checks.whole("sketch", self.sketch, 2, MAX_SKETCH))
            if self.coordinatewise:
                raise ValueError("give sketch or coordinatewise, not both")

    def defaults(self, problem: Problem) -> dict[str, Any]:
        """The coordinates' copies each have their own `sigma`, which no one number stands for."""
        return {} if self.coordinatewise else {"sigma": problem.domain.circumradius}

    def init(self, problem: Problem) -> MetaGradState:
        domain, seen = problem.domain, jnp.zeros((), jnp.int32)
        center = jnp.asarray(domain.center)
        if self.sigma is None and is_changing(domain):
            raise ValueError(
                f"MetaGrad needs sigma on a {type(domain).__name__}, which is unbounded"
            )
        start = functools.partial(self._start, slots=(problem.rounds - 1).bit_length() + 1)
        if not self.coordinatewise:
            return MetaGradState(center, start(center), seen, None, None)
        checks.has_members("domain", domain, ["bounding_box"], "sets.Ball(2)")
        is_box = center.size == 1 or isinstance(simplest(domain), Box)
        copies, normal = jax.vmap(start)(center.reshape(-1, 1)), jnp.zeros_like(center)
        return MetaGradState(
            center, copies, seen, domain.bounding_box(), None if is_box else normal
        )

    def predict(self, state: MetaGradState) -> Array:
        return state.point

    def enter(self, state: MetaGradState, problem: Problem) -> MetaGradState:
        """On a set that changes, the experts are projected only once the round's set is known."""
        copy, domain = state.copies, problem.domain
        points = jax.vmap(lambda e: project_in(domain, e.points, e.matrices.metric()))(copy.experts)
        copy = _mixed(copy._replace(experts=copy.experts._replace(points=points)), domain.center)
        return state._replace(point=copy.point, copies=copy)

    def update(self, state: MetaGradState, gradient: Array, problem: Problem) -> MetaGradState:
        domain, t = problem.domain, state.seen + 1
        center = jnp.asarray(domain.center)
        if state.box is None:
            (low, high), paid = span(domain, gradient), dot(gradient, state.point - center)
            reach = jnp.maximum(paid - low, high - paid)
            sigma = setting(self, "sigma", problem)
            copy = self._learn(state.copies, gradient, reach, t, domain, center, sigma)
            return state._replace(point=copy.point, copies=copy, seen=t)

        def learn(copy: _Copy, g: Array, start: Array, lower: Array, upper: Array) -> _Copy:
            side = (upper - lower)[0]
            sigma = side / 2 if self.sigma is None else self.sigma
            return self._learn(copy, g, side * jnp.abs(g[0]), t, Box(lower, upper), start, sigma)

        if state.normal is not None:
            gradient = (gradient + norm(gradient) * state.normal) / 2
        columns = (array.reshape(-1, 1) for array in (gradient, center, *state.box))
        copies = jax.vmap(learn)(state.copies, *columns)
        y = copies.point.reshape(center.shape)
        point, normal = (y, None) if state.normal is None else outward(domain, y)
        return MetaGradState(point, copies, t, state.box, normal)

    def _newborn(self, center: Array) -> _Experts:
        whole = self.sketch is None or self.sketch > center.size
        matrix = Products.none(center) if whole else Sketch.none(center, self.sketch or 0)
        return _Experts(center, matrix, jnp.zeros((), center.dtype))

    def _start(self, center: Array, slots: int) -> _Copy:
        zero, rates = jnp.zeros((), center.dtype), jnp.zeros(slots, center.dtype)
        experts = jax.vmap(lambda _: self._newborn(center))(rates)
        none = Sum.zeros_like(zero)
        return _Copy(center, experts, rates, _Ranges(zero, none, none, zero))

    def _learn(
        self, copy: _Copy, g: Array, reach: Array, t: Array, domain: Any, center: Array, sigma: Any
    ) -> _Copy:
        with declare_jump("MetaGrad's active rates change and its weights restart at thresholds"):
            ranges, restart = copy.ranges.add(reach)
        clip = copy.ranges.largest / jnp.where(ranges.largest > 0, ranges.largest, 1)

        def move(rate: Array, expert: _Experts) -> _Experts:
            gap, slope = dot(g, expert.points - copy.point), (rate * sigma) * g
            matrix = expert.matrices.add(2**0.5 * slope, t)
            size = sigma * (1 + 2 * rate * gap)
            within = None if is_changing(domain) else domain
            point = newton_step(within, expert.points, size, slope, matrix.metric())
            return _Experts(
                point, matrix, expert.log_weights - rate * exp_concave(rate, clip * gap, gap)
            )

        def renewed(stays: Array, expert: _Experts) -> _Experts:
            return either(stays, expert, self._newborn(center))

        experts, rates = jax.vmap(move)(copy.rates, copy.experts), ranges.rates(len(copy.rates))
        # The total weight is kept, since that is what a newcomer's weight of 1 is measured against.
        lost = _log_ratio(copy.experts.log_weights, experts.log_weights, copy.rates > 0)
        experts = experts._replace(log_weights=jnp.where(restart, 0, experts.log_weights + lost))
        experts = jax.vmap(renewed)((rates == copy.rates) & (rates > 0), experts)
        return _mixed(_Copy(copy.point, experts, rates, ranges), center)


def _mixed(copy: _Copy, center: Array) -> _Copy:
    tilts = copy.rates * lax.stop_gradient(copy.ranges.largest)
    weights = tilts, _masked(copy.experts.log_weights, copy.rates > 0)
    return copy._replace(point=center + weighted_mean([weights], [copy.experts.points - center]))


def _masked(log_weights: Array, active: Array) -> Array:
    return jnp.where(active, log_weights, jnp.finfo(log_weights.dtype).min / 2)


def _log_ratio(before: Array, after: Array, active: Array) -> Array:
    """The logarithm of the ratio of two total weights, which differ little expert by expert."""
    before, after = _masked(before, active), _masked(after, active)
    top = lax.stop_gradient(jnp.max(before))
    return jnp.log(jnp.sum(jnp.exp(before - top)) / jnp.sum(jnp.exp(after - top)))
