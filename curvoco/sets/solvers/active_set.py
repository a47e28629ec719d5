"""Projection onto `A x <= b`, by the dual method of Goldfarb and Idnani (1983).

It starts at `y` and takes in one violated row at a time, letting go of a held row whose multiplier
would turn negative. The held rows stay independent, so repeated rows, degenerate vertices and sets
with no interior need no care, and the answer is exact after finitely many steps.

The state is a square `basis` with a slot for each dimension, and `x = basis' coordinates`. A slot
that holds a row has the direction that changes that row alone, and its `b` as the coordinate. The
free slots are orthonormal directions that change no held row. So `x` never carries the rounding of
a distant `y` across a face.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base.batches import fitting_in_cache, fold, in_groups
from curvoco.base.calculus import implicit
from curvoco.base.linalg import inverse_root
from curvoco.base.numerics import first_largest, matvec, unit_scale
from curvoco.sets.solvers import blocks
from curvoco.sets.solvers.rows import Rows

_FREE = np.int32(-1)
_STEPS_PER_DIMENSION = 50  # random problems take about two


class _Search(NamedTuple):
    basis: Array
    coordinates: Array
    held: Array  # each slot's row
    multipliers: Array
    row: Array  # the one being taken in
    excess: Array  # by which it is violated
    multiplier: Array  # what it has gathered so far
    slack: Array  # violations below this have been found to be rounding
    steps: Array


@jax.custom_jvp
def project(matrix: Array, bounds: Array, y: Array, metric: Array | None) -> Array:
    if metric is None and len(y) >= blocks.FROM_DIM:
        rows, scale = Rows.of(matrix, bounds).scaled(y)
        x, found = blocks.guess(rows, y * scale)
        # Under `vmap` a branch would take both ways, but a search with no bounds takes no step.
        bounds, y = jnp.where(found, jnp.inf, bounds), jnp.where(found, x / scale, y)
    rows, scale = Rows.of(matrix, bounds).scaled(y)
    x, search = _grouped_search(rows, y * scale, metric)
    return jnp.where(jnp.all(search.held == _FREE) & ~jnp.isnan(x[0]), y, x / scale)


@project.defjvp
def _project_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The rows to hold are those for a point next to `y`, which may meet an equation unaided."""
    x = project(*primals)

    def moving(matrix: Array, bounds: Array, y: Array, metric: Array | None) -> Array:
        (rows, scale), info = Rows.of(matrix, bounds).scaled(y), jnp.finfo(y.dtype)
        size = jnp.max(jnp.maximum(jnp.abs(x), jnp.abs(y)) * rows.units) * scale
        aside = np.random.default_rng(0).uniform(8, 24, len(y)).astype(y.dtype) * len(y) ** 0.5
        nudge = aside * (info.eps * size + info.tiny**0.75) / rows.units
        _, search = _grouped_search(rows, y * scale + nudge, metric)
        return _differentiable(x * scale, search, rows, y * scale, metric) / scale

    return x, jax.jvp(moving, primals, tangents)[1]


def minimize_linear(matrix: Array, bounds: Array, g: Array) -> Array:
    """The projection of a point so far along `-g` that it is a minimiser to the last digit."""
    rows, scale = Rows.of(matrix, bounds).scaled()
    far = 2.0 ** (jnp.finfo(g.dtype).maxexp * 3 // 4)
    x, search = _grouped_search(rows, -(g * unit_scale(g)) * far, None)
    x = jnp.where(jnp.max(jnp.abs(x)) < far * jnp.finfo(g.dtype).eps, x, jnp.nan)  # or unbounded
    still = search._replace(multipliers=jnp.zeros_like(x))  # only the held rows move a vertex
    return _differentiable(x, still, rows, x, None) / scale


def _apply(metric: Array | None, v: Array) -> Array:
    return v if metric is None else matvec(metric, v)


def _grouped_search(rows: Rows, y: Array, metric: Array | None) -> tuple[Array, _Search]:
    size = fitting_in_cache(y.dtype.itemsize * (2 * y.size**2 + len(rows.bounds)))
    return in_groups(_search, size)(*lax.stop_gradient((rows, y, metric)))


def _search(anyone: Any, rows: Rows, y: Array, metric: Array | None) -> tuple[Array, _Search]:
    dim, eps = len(y), jnp.finfo(y.dtype).eps
    limit = _STEPS_PER_DIMENSION * (dim + 4)
    allowed = eps * jnp.abs(rows.bounds)

    def aimed(search: _Search, keep_row: Any) -> _Search:
        x = matvec(search.coordinates, search.basis)
        excess, row = first_largest(rows.excess(x) - allowed - search.slack * rows.reaches)
        return search._replace(
            row=jnp.where(keep_row, search.row, row), excess=jnp.where(keep_row, jnp.inf, excess)
        )

    basis = jnp.eye(dim, dtype=y.dtype) if metric is None else inverse_root(metric)
    coordinates = y if metric is None else matvec(basis, matvec(metric, y))
    zero, none, free = jnp.zeros((), y.dtype), jnp.int32(0), jnp.full(dim, _FREE)
    search = _Search(basis, coordinates, free, jnp.zeros_like(y), none, zero, zero, zero, none)
    search = lax.while_loop(
        lambda search: anyone((search.excess > 0) & (search.steps < limit)),
        lambda search: aimed(*_step(search, rows, metric, limit)),
        aimed(search, False),
    )
    x = matvec(search.coordinates, search.basis)
    # One correction puts the held rows right to the last digit, whatever their condition.
    errors = matvec(jax.vmap(rows.pick)(search.held)[0], x) - search.coordinates
    x = x - matvec(jnp.where(search.held == _FREE, 0, errors), search.basis)
    found = (search.excess <= 0) & (search.steps < limit) & rows.hold(x, eps**0.5)
    return jnp.where(found, x, jnp.nan), search


def _step(search: _Search, rows: Rows, metric: Array | None, limit: int) -> tuple[_Search, Array]:
    """Take the row in, or let go of one that is in its way, or find its violation to be rounding.

    The second answer says whether the row is still to be taken in.
    """
    basis, coordinates, free = search.basis, search.coordinates, search.held == _FREE
    dim, dtype = len(basis), basis.dtype
    eps, slots = float(jnp.finfo(dtype).eps), np.arange(dim, dtype=np.int32)
    normal, bound, reach = rows.pick(search.row)
    parts = matvec(basis, normal)
    across = jnp.where(free, parts, 0)
    sizes = jnp.sqrt(matvec(basis * basis, rows.units * rows.units))
    # The allowance for rounding grows with the steps taken, which ends any cycle that it causes.
    rounding = eps * reach * (4 + search.steps.astype(dtype) / dim) * sizes
    margin = max(eps**-0.25, 4 * dim)  # by which errors that have built up may exceed it
    room = jnp.where(~free & (parts > margin * rounding), search.multipliers / parts, jnp.inf)
    value, square, leverage, noise, clearance, steepest, partial = fold(
        (lax.add, parts * coordinates),
        (lax.add, across * across),
        (lax.add, jnp.abs(parts - across)),
        (lax.add, jnp.abs(coordinates) * rounding),
        (lax.max, jnp.abs(across) / rounding),
        (lax.max, jnp.abs(across)),
        (lax.min, room),
    )
    excess, stuck = jnp.maximum(value - bound, 0), partial == jnp.inf
    idle = (clearance <= margin) & (search.multiplier == 0)
    done = ~(search.excess > 0) | (search.steps >= limit)  # others in its group may not be
    idle = done | (idle & (excess <= noise * jnp.where(stuck, margin, 1) * dim**-0.5))
    # A row that the held ones all but imply would spoil the basis, so one makes way if it can.
    independent = ~idle & (clearance > jnp.where(stuck, 1, margin))
    adding = independent & (excess <= partial * square)
    stride = jnp.where(idle, 0, jnp.where(adding, excess / square, partial))  # inf: it is empty
    fit = jnp.where(adding, jnp.where(free, -jnp.abs(across), 1), room)
    slot = first_largest(-fit)[1]
    here = (slots == slot) & ~idle

    # To take a row in, a reflection turns one free slot towards it and the others away.
    shrink = jnp.where(adding, lax.rsqrt(square), 0)
    unit, sign = across * shrink, jnp.sign(parts[slot])
    mirror = unit / (1 + steepest * shrink)
    toward, pivot = matvec(unit, basis), matvec(here.astype(dtype), basis)
    # To let a row go, its direction becomes free and is taken out of the other held ones.
    overlaps = jnp.where(free, 0, matvec(basis, _apply(metric, pivot)))
    thin = jnp.where(adding | idle, 0, lax.rsqrt(overlaps[slot]))
    entering = jnp.where(adding, toward, pivot * thin)
    of_pivot = jnp.where(here, 1, sign * mirror)
    of_entering = jnp.where(free, mirror, parts * shrink + overlaps * thin)
    of_entering = jnp.where(here, jnp.where(adding, -shrink, -1), of_entering)
    basis = basis - jnp.outer(of_pivot, pivot) - jnp.outer(of_entering, entering)

    along, freed = fold((lax.add, unit * coordinates), (lax.add, overlaps * thin * coordinates))
    fall = jnp.where(adding, mirror * (along + sign * coordinates[slot]), stride * across)
    # Rounding can leave a set with no interior just empty. Then all rows share the violation.
    share = jnp.where(idle & ~done, search.excess / (1 + leverage), 0)
    fall += share * jnp.sign(parts - across)
    multiplier = search.multiplier + stride
    multipliers = jnp.where(free, 0, jnp.maximum(search.multipliers - stride * parts, 0))
    slack = 2 * (search.slack + share / reach)
    later = search._replace(
        basis=basis,
        coordinates=jnp.where(here, jnp.where(adding, bound, freed), coordinates - fall),
        held=jnp.where(here, jnp.where(adding, search.row, _FREE), search.held),
        multipliers=jnp.where(here, jnp.where(adding, multiplier, 0), multipliers),
        multiplier=jnp.where(adding, 0, multiplier),
        slack=jnp.where(done, search.slack, jnp.where(idle, slack, 0)),
        steps=jnp.where(stride < jnp.inf, search.steps + (~done).astype(np.int32), limit),
    )
    return later, ~idle & ~adding


def _differentiable(x: Array, search: _Search, rows: Rows, y: Array, metric: Any) -> Array:
    data = _Held(search.held, search.basis, metric), rows.normals, rows.bounds, y
    return implicit(_conditions, x, jnp.concatenate([x, search.multipliers]), *data, solve=_solve)


class _Held(NamedTuple):
    rows: Array
    basis: Array
    metric: Array | None


def _conditions(unknown: Array, held: _Held, normals: Array, bounds: Array, y: Array) -> Any:
    (x, multipliers), free = jnp.split(unknown, 2), held.rows == _FREE
    normals = jnp.where(free[:, None], 0, normals[held.rows])
    balance = _apply(held.metric, x - y) + matvec(multipliers, normals)
    gaps = jnp.where(free, multipliers, matvec(normals, x) - bounds[held.rows])
    return jnp.concatenate([balance, gaps]), x


def _solve(residual: Array, held: _Held, *_: Array) -> Array:
    (force, gaps), free = jnp.split(residual, 2), held.rows == _FREE
    x = matvec(jnp.where(free, matvec(held.basis, force), gaps), held.basis)
    multipliers = jnp.where(free, gaps, matvec(held.basis, force - _apply(held.metric, x)))
    return jnp.concatenate([x, multipliers])
