"""Projection in a metric and linear minimisation, for any set with a Euclidean projection `P`.

Both look for a point `w` outside the set: `P(w)` is the answer, and `w - P(w)` is a normal there.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvoco.base.calculus import implicit
from curvoco.base.linalg import solver
from curvoco.base.numerics import dot, matvec, norm, unit_scale
from curvoco.sets.solvers.crossing import crossing

_MAX_NEWTON_STEPS = 500
_EASY_CONDITION = 100  # up to which Newton's method needs no continuation
_EASING = 10


def within_reach(domain: Any, y: Array) -> Array:
    """`y`, or if it is so far off that only its direction counts, a nearer point that way."""
    center, radius = lax.stop_gradient(domain._outline())
    eps, offset = jnp.finfo(y.dtype).eps, y - center
    share = lax.stop_gradient(radius / (_largest(offset) * eps**2))
    far = (share < 1) & (radius > 0)
    return jnp.where(far, center + offset * jnp.where(far, share, 1), y)


def _largest(v: Array) -> Array:
    return jnp.max(jnp.abs(v))


def _flat_projection(domain: Any, w: Array) -> Array:
    return domain._project(w.reshape(domain.shape)).ravel()


def project_in(domain: Any, y: Array, metric: Array) -> Array:
    flat = within_reach(domain, y).ravel()
    x, w, stiffness = _newton(*lax.stop_gradient((domain, flat, metric)))
    return implicit(_balance, x, w, domain, flat, metric, stiffness).reshape(y.shape)


def _balance(w: Array, domain: Any, y: Array, metric: Array, stiffness: Array) -> Any:
    x = _flat_projection(domain, w)
    return matvec(metric, x - y) + stiffness * (w - x), x


class _Newton(NamedTuple):
    w: Array
    x: Array
    anchor: Array
    stiffness: Array
    shortest: Array  # of the steps at the final stiffness
    idle: Array  # the steps since that last halved
    steps: Array
    found: Array


def _newton(domain: Any, y: Array, metric: Array) -> tuple[Array, Array, Array]:
    """Solve `_balance` for a stiffness `s` below the metric's least eigenvalue.

    With `C = (metric - s I)^-1`, `C` times the residual is the gradient of a convex function of
    `w`, whose Hessian is `P' + s C`. So Newton's method with a line search converges from any
    start. For an ill-conditioned metric that function has narrow curved valleys, so the search
    starts stiffer, which is to add a pull towards an anchor, and eases off in stages.
    """
    project = functools.partial(_flat_projection, domain)
    eps, eye = jnp.finfo(y.dtype).eps, jnp.eye(len(y), dtype=y.dtype)
    _, radius = domain._outline()
    hardest = jnp.max(jnp.sum(jnp.abs(metric), axis=1))
    softest = 0.5 / jnp.max(jnp.sum(jnp.abs(solver(metric)(eye)), axis=1))
    divide = solver(metric - softest * eye)
    compliance = divide(eye)

    def step(search: _Newton) -> _Newton:
        w, stiffness = search.w, search.stiffness

        def residual(w: Array, x: Array) -> Array:
            pull = softest * (w - x) + (stiffness - softest) * (w - search.anchor)
            return matvec(metric, x - y) + pull

        x, respond = jax.linearize(project, w)
        jacobian, imbalance = jax.vmap(respond)(eye), residual(w, x)
        slope, ridge = divide(imbalance), 2 * eps * jnp.sum(jacobian * eye) * eye
        move = -solver((jacobian + jacobian.T) / 2 + stiffness * compliance + ridge)(slope)
        move = jnp.where(jnp.all(jnp.isfinite(move)), move, -slope)  # a user's derivative failed
        length, heading = _largest(move), move * unit_scale(move)
        # Below this a step may be all rounding, and is judged by whether it still shrinks.
        noise = eps * (_largest(w) + hardest / stiffness * (_largest(x) + _largest(y)))
        weights = divide(heading)
        steepest = jnp.abs(dot(weights, imbalance))
        blur = noise * stiffness * jnp.sum(jnp.abs(weights))
        blur += eps * _largest(w) * jnp.nan_to_num(jnp.sum(jnp.abs(matvec(jacobian, heading))))

        def along(share: Array) -> tuple[Array, Array, Array]:
            x = project(w + share * move)
            descent = -dot(weights, residual(w + share * move, x))
            tolerance = jnp.where(share > 0, steepest / 16 + 4 * blur, -1)
            return jnp.where(share > 0, descent, steepest), tolerance, x

        share, _, x = crossing(along, w, jnp.ones_like, jnp.zeros_like(length))
        w, final = w + share * move, stiffness <= softest
        idle = jnp.where(length < search.shortest / 2, 0, search.idle + 1)
        settled = (length <= 4 * eps * _largest(w)) | ((length <= 16 * noise) & (idle >= 2))
        ease = ~final & (settled | (length <= radius / 16))
        eased = jnp.where(ease, jnp.maximum(stiffness / _EASING, softest), stiffness)
        return _Newton(
            jnp.where(ease, x + (w - x) * (stiffness / eased), w),
            x,
            jnp.where(ease, x, search.anchor),
            eased,
            jnp.where(ease, jnp.inf, jnp.minimum(length, search.shortest)),
            idle,
            jnp.where(jnp.all(jnp.isfinite(w)), search.steps + 1, _MAX_NEWTON_STEPS),
            final & settled,
        )

    x, stiffness = project(y), jnp.maximum(softest, hardest / _EASY_CONDITION)
    inside, none = jnp.all(x == y), jnp.int32(0)
    w = x + matvec(metric, y - x) / stiffness
    search = _Newton(w, x, x, stiffness, jnp.full_like(softest, jnp.inf), none, none, inside)
    search = lax.while_loop(lambda s: ~s.found & (s.steps < _MAX_NEWTON_STEPS), step, search)
    x = project(search.x)  # a projection from as far as `w` may have left it just outside
    return jnp.where(search.found & (softest > 0), x, jnp.nan), search.w, softest


def minimize_linear(domain: Any, g: Array) -> Array:
    scaled = (g * unit_scale(g)).ravel()
    x, w, pull = _leaning_point(*lax.stop_gradient((domain, scaled)))
    return implicit(_leaning, x, w, domain, scaled, pull).reshape(g.shape)


def _leaning(w: Array, domain: Any, g: Array, pull: Array) -> tuple[Array, Array]:
    x = _flat_projection(domain, w)
    # On a flat face the minimiser is not unique, and the last term keeps the system regular.
    return w - x + pull * g + 4 * jnp.finfo(w.dtype).eps * (w - lax.stop_gradient(w)), x


def _leaning_point(domain: Any, g: Array) -> tuple[Array, Array, Array]:
    """The minimiser `x`, as the limit of `x <- P(w)` with `w = x - pull g`, and `w` and `pull`.

    A step that moves `x` by `m` leaves a gap of at most `m D / pull`. The pull grows only until
    that is rounding, since a projection from far away may be less accurate.
    """
    center, radius = domain._outline()
    eps = jnp.finfo(g.dtype).eps

    def step(search: tuple[Array, ...]) -> tuple[Array, ...]:
        x, _, pull, _ = search
        w = x - 4 * pull * g
        later = _flat_projection(domain, w)
        return later, w, 4 * pull, norm(later - x) > 4 * eps * (norm(w) + pull)

    start: Any = center.ravel(), center.ravel(), (radius + norm(center)) / 4, jnp.asarray(True)
    x, w, pull, _ = lax.while_loop(lambda search: search[3], step, start)
    return _flat_projection(domain, x), w, pull
