"""A random set of each kind, with its constraints spelled out independently for cvxpy."""

import jax.numpy as jnp
import numpy as np

from curvoco import sets

DIM = 4


def random_rotation(rng, dim):
    return np.linalg.qr(rng.normal(size=(dim, dim)))[0]


def random_metric(rng, dim, decades=2):
    axes = random_rotation(rng, dim)
    return axes * 10 ** rng.uniform(-decades, 0, dim) @ axes.T


def random_rows(rng, dim, count):
    """Of a bounded polytope around the origin."""
    normals = rng.normal(size=(count - 1, dim))
    normals = np.vstack([normals, -normals.sum(axis=0)])
    return normals, rng.uniform(0.3, 1, count) * np.linalg.norm(normals, axis=1)


def _lp(p, dim=DIM):
    def make(rng, unit):
        radius = rng.uniform(0.5, 2) * unit
        return sets.LpBall(dim, p, radius), lambda cp, x: [cp.norm(x, p) <= radius]

    return make


def _schatten(shape, p, name):
    def make(rng, unit):
        radius = rng.uniform(0.5, 2) * unit
        return sets.SchattenBall(shape, p, radius), lambda cp, x: [cp.norm(x, name) <= radius]

    return make


def _ellipsoid(rng, unit, turned=True):
    axes, center = 10 ** rng.uniform(-1, 0, DIM) * unit, rng.normal(size=DIM) * unit / 50
    rotation = random_rotation(rng, DIM) if turned else np.eye(DIM)
    domain = sets.Ellipsoid(axes, center, rotation if turned else None)
    return domain, lambda cp, x: [cp.norm(rotation.T @ (x - center) / axes) <= 1]


def _box(rng, unit):
    lower, upper = -rng.uniform(0.2, 1, DIM) * unit, rng.uniform(0.2, 1, DIM) * unit
    return sets.Box(lower, upper), lambda cp, x: [lower <= x, x <= upper]


def _simplex(rng, unit):
    return sets.Simplex(DIM + 2), lambda cp, x: [x >= 0, cp.sum(x) == 1]


def _polytope(rng, unit):
    normals, bounds = random_rows(rng, DIM, 9)
    return sets.Polytope(normals, bounds * unit), lambda cp, x: [normals @ x <= bounds * unit]


def _cut(uncut):
    def make(rng, unit):
        domain, constraints = uncut(rng, unit)
        normal, offset = rng.normal(size=DIM), 0.1 * unit
        cut = sets.Truncated(domain, normal, offset)
        return cut, lambda cp, x: [*constraints(cp, x), normal @ x <= offset]

    return make


def _own(rng, unit):
    """A cylinder: flat and curved faces, and a norm with no derivative at the centre."""
    size = rng.uniform(0.5, 2, 1) * unit

    def project(y):
        across = y[1:] / jnp.maximum(1, jnp.hypot(y[1], jnp.hypot(y[2], y[3])) / size)
        return jnp.append(jnp.clip(y[0], -size, size), across)

    domain = sets.FromProjection(project, np.zeros(DIM), 3 * size[0])
    return domain, lambda cp, x: [cp.abs(x[0]) <= size, cp.norm(x[1:]) <= size]


ZOO = {
    "ellipsoid": _ellipsoid,
    "l1": _lp(1, dim=7),
    "l1.25": _lp(1.25),
    "l4": _lp(4),
    "box": _box,
    "simplex": _simplex,
    "polytope": _polytope,
    "nuclear": _schatten((2, 3), 1, "nuc"),
    "spectral": _schatten((3, 2), np.inf, 2),
    "cut ellipsoid": _cut(lambda rng, unit: _ellipsoid(rng, unit, turned=False)),
    "cut box": _cut(_box),
    "own": _own,
}


def drawn(kind, rng, unit=1.0):
    return ZOO[kind](rng, unit)[0]


VECTORS = ["l1", "l4", "box", "simplex", "polytope", "cut ellipsoid", "own"]


def small(kind):
    """Of dimension `DIM`, up to which the fast engines take every vector set."""
    made = {"l1": sets.LpBall(DIM, 1), "simplex": sets.Simplex(DIM)}
    return made.get(kind) or drawn(kind, np.random.default_rng(0))
