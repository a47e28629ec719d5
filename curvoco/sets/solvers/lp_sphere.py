"""The radius of the enclosing sphere of the unit l_p ball, for `1 < p < inf`.

Take `g` and the optimum `u` with nonnegative entries. The sphere of radius `r` is about `-c`, with
`c = r g - u`, and encloses the ball if `u` maximises `|x + c|` over it. Flipping the sign of an
entry of `u` must not gain, so `c >= 0`. For `p >= 2` that suffices, as `|x + c|^2` is then concave
in the `x_i^p`. For `p < 2` swapping the two largest entries must not gain either, which suffices
in the plane.

Beyond the plane, a maximiser has `x_i + c_i = m x_i^(p - 1)`, an equation with two roots. Its
entries are in the order of `c`, so all but the largest are at the lower root. That leaves one
curve of candidates, along which the largest entry runs, and it is searched from end to end.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvoco.base.calculus import with_value
from curvoco.base.numerics import dot, first_largest, norm
from curvoco.sets.solvers.lp import onto_sphere, safe_log

_CANDIDATES = 64
_PASSES = 12  # each moves the curve to the best radius so far, and looks closer at its best point
_NEWTON_STEPS = 40  # a double root gains only a binary digit in each


def radius(g: Array, u: Array, p: Array) -> Array:
    """Over `|g|`, given the maximiser `u` of `<g, x>`."""
    flipped = jnp.where(g > 0, u / jnp.where(g > 0, g, 1), jnp.where(p > 2, jnp.inf, 0))
    if len(g) == 1:
        return flipped[0]
    top, place = first_largest(g)
    is_top = jnp.arange(len(g), dtype=place.dtype) == place
    fall = safe_log(jnp.max(jnp.where(is_top, 0, g)) / top)
    fall = jnp.where(fall < 0, fall, fall - jnp.finfo(g.dtype).eps)  # a tie is its own limit
    power = 1 / (jnp.minimum(p, 2) - 1)
    least = u[place] / top * jnp.expm1(power * fall) / jnp.expm1(fall)
    if len(g) > 2:
        rival = _best_rival(*lax.stop_gradient((g, u, 1 + 1 / power, least)), is_top)
        least = jnp.maximum(least, _radius_through(onto_sphere(rival, 1 + 1 / power), g, u, p))
    return jnp.where(p < 2, least, jnp.max(flipped))


def _radius_through(x: Array, g: Array, u: Array, p: Array) -> Array:
    """The radius of the sphere that touches at `u` and passes through `x`; 0 if they are one."""
    rise = safe_log(x) - safe_log(u)
    # On the l_p sphere `<g, u - x>` is this sum of positive terms, which keeps its digits near u.
    near = jnp.abs(rise) < 1
    rise, u_p = jnp.where(near, rise, 0), jnp.exp(p * safe_log(u))
    normal = g / dot(g, u)
    gaps = jnp.where(
        near,
        u_p * (jnp.expm1(p * rise) / p - jnp.expm1(rise)),
        (jnp.exp(p * safe_log(x)) - u_p) / p - normal * (x - u),
    )
    distance = norm(x - u)
    apart = (distance > jnp.finfo(x.dtype).eps ** 0.25) & (p < 2)
    depth = jnp.where(apart, jnp.sum(gaps), 1) * dot(g, u)
    plain = jnp.where(apart, dot(g, u - x), 1)  # its derivative is the simpler
    return jnp.where(apart, distance * distance / (2 * with_value(depth, plain)), 0)


def _best_rival(g: Array, u: Array, p: Array, least: Array, is_top: Array) -> Array:
    """The logarithms of the point that needs the largest sphere."""
    k = p - 1

    def candidate(r: Array, top: Array) -> tuple[Array, Array]:
        c = jnp.maximum(r * g - u, 0)
        m = (top + jnp.sum(c, where=is_top)) / top**k

        def newton(_: Array, n: Array) -> Array:  # in `n = x^k`, from 0 up to the lower root
            ratio = n ** (1 / k - 1)
            slope, miss = m - ratio / k, n * ratio + c - m * n
            return jnp.minimum(n + jnp.where(slope > 0, miss / slope, 0), top**k)

        n = lax.fori_loop(0, _NEWTON_STEPS, newton, jnp.zeros_like(c))
        logs = jnp.where(is_top, jnp.log(top), safe_log(n) / k)
        return jnp.nan_to_num(_radius_through(onto_sphere(logs, p), g, u, p)), logs

    grid = (jnp.arange(_CANDIDATES, dtype=g.dtype) + 1) / _CANDIDATES
    lowest = -jnp.log(jnp.asarray(len(g), g.dtype)) / p

    def look(i: Array, best: tuple[Array, ...]) -> tuple[Array, ...]:
        r, _, at, _ = best
        closer = at + (2 * grid - 1) * lowest * 4.0 ** -(i + 1).astype(g.dtype)
        places = jnp.minimum(jnp.concatenate([lowest * (1 - grid), closer]), 0)
        radii, logs = jax.vmap(candidate, (None, 0))(r, jnp.exp(places))
        found, j = first_largest(radii)
        return jnp.maximum(r, found), found, places[j], logs[j]

    return lax.fori_loop(0, _PASSES, look, (least, least, lowest / 2, g))[3]
