"""The best point of a set for a sum of convex losses, with a certificate of how good it is.

Every point at which the sum is looked at gives a lower bound on the minimum, from convexity alone.
The gap is the distance between the best of those and the value at the answer.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base.calculus import with_value
from curvoco.base.metrics import Dense, padded
from curvoco.base.numerics import dot, matvec, norm, unit_scale
from curvoco.base.pytrees import either
from curvoco.learners.geometry import length_unit, outward
from curvoco.learners.steps import gradient_step, newton_step

# Above the first dimension gradient steps are tried first; above the second no matrix is formed.
_HESSIANS_FIRST_UP_TO, _HESSIANS_UP_TO = 512, 4096
_MAX_NEWTON_STEPS, _MAX_GRADIENT_STEPS, _MAX_STALLS = 300, 5000, 2
_MIN_DAMPING = 1e-4
_DAMPING_AT_A_KINK = 1e3  # a smooth objective does not reject the steps that raise it this far
# Once the gap is below this share of the value, cuts get the smaller of each pair of budgets.
_ACCEPTABLE_GAP = 1e-5
_MAX_CUTS = 30_000, 1_000_000
_MAX_CUT_WORK = 2e9, 1e11  # terms times dimensions, over all the cuts

type Term = Callable[[Any, Array], Array]  # some of the losses of an environment, at a point


class Objective(NamedTuple):
    """`summed(measure, thinly)` adds up `measure(term)`; if `thinly`, it may estimate that."""

    summed: Callable[[Callable[[Term], Any], Any], Any]
    env: Any
    terms: Any  # how many losses it has
    lipschitz: Array  # of each
    is_differentiated: bool  # whether the answer may need a derivative
    is_smooth: bool = False  # for certain


class Solution(NamedTuple):
    point: Array
    value: Array
    gap: Any  # None if the point is exact


def minimize(objective: Objective, domain: Any, whole: Term | None = None) -> Solution:
    """The point has the derivative that the value needs: that of its following the boundary.

    Given `whole`, a differentiable form of the objective, the value has a derivative too.

    Every tolerance is relative to the values that the search meets. A bound such as
    `lipschitz * diameter` would make the answer depend on the units of the largest coordinate.
    """
    fixed, env = jax.tree.map(_constant, (domain, objective.env))
    traced_env = objective.env
    objective, center = objective._replace(env=env), jnp.asarray(fixed.center)
    smoothed = getattr(env, "smoothed", lambda width: None)
    search = _descend(objective, fixed, smoothed, center.size <= _HESSIANS_FIRST_UP_TO)
    if _HESSIANS_FIRST_UP_TO < center.size <= _HESSIANS_UP_TO:
        search = _descend(objective, fixed, smoothed, True, search)
    found = Solution(search.at.point, search.at.value, jnp.maximum(search.gap, 0))
    has_kinks = smoothed(search.width) is not None
    if not (objective.is_smooth or has_kinks) and center.size <= _HESSIANS_FIRST_UP_TO:
        found = _cut(objective, fixed, search)
    found, slope, width = lax.stop_gradient((found, search.at.slope, search.width))
    if not objective.is_differentiated:
        return found
    # This point projects onto the answer. A linear minimiser would be at a vertex of its face.
    outside = found.point - length_unit(fixed) * (slope * unit_scale(slope))
    found = found._replace(point=with_value(found.point, domain.project(outside)))
    if whole is None:
        return found
    # At a kink only the smoothed loss has the subgradient that makes the point stationary.
    total = whole(traced_env.smoothed(width) if has_kinks else traced_env, found.point)
    return found._replace(value=with_value(found.value, total))


def _constant(leaf: Any) -> Any:
    return lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf


def _compute_magnitude(value: Array, slope: Array, point: Array) -> Array:
    """The scale of a value's rounding error: its own size, and its change with the coordinates."""
    return jnp.abs(value) + dot(jnp.abs(slope), jnp.abs(point))


def _compute_tolerance(magnitude: Array) -> Array:
    return max(4 * float(jnp.finfo(magnitude.dtype).eps), 1e-13) * magnitude


class _Evaluation(NamedTuple):
    point: Array
    value: Array
    smooth: Array  # the value of a smooth function that is nowhere higher
    slope: Array
    descent: Array  # by how much that function's tangent falls over the set

    @property
    def magnitude(self) -> Array:
        return _compute_magnitude(self.value, self.slope, self.point)


class _Search(NamedTuple):
    at: _Evaluation
    lower: Array
    damping: Array  # as a multiple of `at.descent`
    width: Array
    stale: Array  # whether `at` is yet to be evaluated with this width
    thinly: Array
    stalls: Array  # consecutive steps that changed the value only by its rounding error
    steps: Array

    @property
    def gap(self) -> Array:
        return self.at.value - self.lower


def _estimate_change(old: _Evaluation, new: _Evaluation) -> Array:
    """`new.smooth - old.smooth`, from the slopes where cancellation has spoiled the difference.

    By convexity the change lies between those of the two tangents.
    """
    move, change = new.point - old.point, new.smooth - old.smooth
    least, most = dot(old.slope, move), dot(new.slope, move)
    spoiled = (change < least) | (change > most) | (change == 0)
    return jnp.where(spoiled & jnp.isfinite(change), (least + most) / 2, change)


def _descend(
    objective: Objective, domain: Any, smoothed: Any, curved: bool, earlier: _Search | None = None
) -> _Search:
    """Projected Newton steps if `curved`, else gradient steps, until the gap closes or they stall.

    They are damped in proportion to the gap, and more after a step has failed. A loss that can be
    smoothed is, less and less. The search goes on from an `earlier` one only if its gap is large.
    """
    center, unit = jnp.asarray(domain.center), length_unit(domain)
    zero, one = jnp.zeros((), center.dtype), jnp.ones((), center.dtype)
    eps, has_kinks = float(jnp.finfo(center.dtype).eps), smoothed(one) is not None
    step_limit = _MAX_NEWTON_STEPS if curved else _MAX_GRADIENT_STEPS
    # It keeps the products below in range, and changes no decision.
    scale = lax.stop_gradient(objective.terms * objective.lipschitz * unit)
    aside = np.linspace(1, 2, center.size, dtype=center.dtype).reshape(center.shape)
    aside = center + 2**-10 * (domain.minimize_linear(aside) - center)

    def get_env(width: Array) -> Any:
        return smoothed(width) if has_kinks else objective.env

    def evaluate(x: Array, width: Array) -> _Evaluation:
        def measure(term: Term) -> Any:
            smooth, slope = jax.value_and_grad(term, 1)(get_env(width), x)
            return term(objective.env, x) if has_kinks else smooth, smooth, slope

        value, smooth, slope = objective.summed(measure, False)
        return _Evaluation(x, value, smooth, slope, dot(slope, x - domain.minimize_linear(slope)))

    def propose(search: _Search) -> Array:
        at, slope = search.at, search.at.slope * (unit / scale)
        if not curved:
            return gradient_step(domain, at.point, unit / search.damping, slope)
        bend = objective.summed(
            lambda term: jax.hessian(term, 1)(get_env(search.width), at.point), search.thinly
        )
        bend = jnp.nan_to_num(bend.reshape(center.size, -1) * (unit / scale) * unit, posinf=0)
        damping = jnp.maximum(search.damping * at.descent / scale, eps**0.5 * norm(slope))
        metric = Dense(padded(bend, jnp.where(search.stale, 1, damping)))
        return newton_step(domain, at.point, unit, slope, metric)

    def compute_target(at: _Evaluation) -> Array:
        return eps ** (2 / 3) * at.magnitude / 4 if has_kinks else _compute_tolerance(at.magnitude)

    def step(search: _Search) -> _Search:
        old, stale = search.at, search.stale
        new = evaluate(jnp.where(stale, old.point, propose(search)), search.width)
        change, noise = _estimate_change(old, new), _compute_tolerance(old.magnitude)
        level = (jnp.abs(change) <= noise) & ~stale
        better = stale | (change < -noise) | level & (new.descent < old.descent)
        # A short step proves nothing while the damping can still fall.
        stalled = level & (~better | (search.damping <= _MIN_DAMPING) & curved)
        progressed = better & (~level | (2 * new.descent < old.descent))
        stalls = jnp.where(progressed, 0, search.stalls + stalled)
        at = either(better, new, old)
        smoothing = at.value - at.smooth
        exhausted = (stalls >= _MAX_STALLS) & (2 * smoothing > compute_target(at))
        sharpen = ((at.descent < smoothing) | exhausted) & has_kinks
        # A user's norm may have no derivative at the centre.
        restart = (search.steps == 0) & ~jnp.isfinite(at.descent)
        eased = jnp.maximum(search.damping * (1 / 4 if curved else 2 / 3), _MIN_DAMPING * curved)
        return _Search(
            at._replace(point=jnp.where(restart, aside, at.point)),
            jnp.fmax(search.lower, jnp.where(restart, -jnp.inf, new.smooth - new.descent)),
            jnp.where(better, eased, 8 * search.damping),
            jnp.where(sharpen, search.width / 8, search.width),
            sharpen | restart,
            search.thinly & (stale | (new.descent < old.descent * 0.75)),
            jnp.where(sharpen, 0, stalls),
            search.steps + 1,
        )

    def is_unfinished(search: _Search) -> Array:
        stuck = (search.damping > 1 / eps) | (search.width < eps) | (search.steps >= step_limit)
        stuck |= search.stalls >= _MAX_STALLS
        return (search.stale | (search.gap > compute_target(search.at))) & ~stuck

    first = _Search(
        _Evaluation(center, zero, zero, jnp.zeros_like(center), zero),
        -jnp.inf * one,
        one * (_MIN_DAMPING if curved and objective.is_smooth else 1),
        one,
        jnp.asarray(True),
        jnp.asarray(not has_kinks),
        jnp.int32(0),
        jnp.int32(0),
    )
    if earlier is not None:
        closed = earlier.gap <= _ACCEPTABLE_GAP / 100 * earlier.at.magnitude
        steps = jnp.where(closed, np.int32(step_limit), np.int32(0))
        first = first._replace(at=earlier.at, lower=earlier.lower, width=earlier.width, steps=steps)
    return lax.while_loop(is_unfinished, step, first)


class _Cutting(NamedTuple):
    middle: Array
    axes: Array
    best: Array
    upper: Array
    lower: Array
    steps: Array


def _cut(objective: Objective, domain: Any, newton: _Search) -> Solution:
    """The ellipsoid method, for losses with kinks, on which Newton's has left a gap.

    The ellipsoid always holds a minimiser, so its width along a cut gives a lower bound.
    """
    center, at = jnp.asarray(domain.center), newton.at
    size, eps = center.size, float(jnp.finfo(center.dtype).eps)
    along, across = size / (size + 1), size / math.sqrt(max(size * size - 1, 1))
    sufficient = -3 * size * (size + 1) * math.log(eps)
    has_kinks = (newton.damping > _DAMPING_AT_A_KINK) | (newton.steps >= _MAX_NEWTON_STEPS)
    has_kinks &= newton.gap > 64 * _compute_tolerance(at.magnitude)
    low_limit, high_limit = (
        has_kinks * jnp.minimum(jnp.clip(work / size / objective.terms, 200, cuts), sufficient)
        for work, cuts in zip(_MAX_CUT_WORK, _MAX_CUTS, strict=True)
    )

    def step(search: _Cutting) -> _Cutting:
        y = search.middle.reshape(center.shape)
        x, normal = outward(domain, y)
        value, g = objective.summed(lambda t: jax.value_and_grad(t, 1)(objective.env, x), False)
        g = g - jnp.minimum(0, dot(g, normal)) * normal  # so that the cut may pass through `y`
        turned = matvec(g.ravel(), search.axes)
        width, blur = norm(turned), eps * norm(matvec(jnp.abs(g.ravel()), jnp.abs(search.axes)))
        turned = turned / jnp.where(width > 0, width, 1)
        reach = matvec(search.axes, turned)
        return _Cutting(
            search.middle - reach / (size + 1),
            across * search.axes + (along - across) * jnp.outer(reach, turned),
            jnp.where(value < search.upper, x, search.best),
            jnp.fmin(value, search.upper),
            jnp.fmax(search.lower, value + dot(g, y - x) - width - blur),
            jnp.where(width > blur, search.steps + 1, np.int32(max(_MAX_CUTS))),
        )

    def is_unfinished(search: _Cutting) -> Array:
        gap, magnitude = search.upper - search.lower, jnp.maximum(-search.upper, at.magnitude)
        limit = jnp.where(gap > _ACCEPTABLE_GAP * magnitude, high_limit, low_limit)
        return (gap > 4 * _compute_tolerance(magnitude)) & (search.steps < limit)

    axes = jnp.eye(size, dtype=center.dtype) * domain.circumradius
    first = _Cutting(center.ravel(), axes, at.point, at.value, newton.lower, jnp.int32(0))
    end = lax.while_loop(is_unfinished, step, first)
    return Solution(end.best, end.upper, jnp.maximum(end.upper - end.lower, 0))
