"""A typical set of each kind, in any dimension."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from curvoco import sets
from curvoco.base import checks

_MAX_POLYTOPE_DIM = 1024


def _ellipsoid(dim: int) -> Any:
    return sets.Ellipsoid(np.geomspace(1, 0.1, dim))


def _polytope(dim: int) -> Any:
    """The intersection of two random simplices about the origin, so it is surely bounded."""
    checks.whole("dim", dim, 1, _MAX_POLYTOPE_DIM)
    rng = np.random.default_rng(0)
    # Orthonormal columns that each sum to zero: their rows are the normals of a regular simplex.
    drawn = rng.normal(size=(2, dim + 1, dim))
    normals = np.linalg.qr(drawn - drawn.mean(axis=1, keepdims=True))[0].reshape(-1, dim)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    return sets.Polytope(normals, rng.uniform(0.5, 1, len(normals)))


def _nearly_square(dim: int) -> tuple[int, int]:
    rows = max(n for n in range(1, math.isqrt(dim) + 1) if dim % n == 0)
    return rows, dim // rows


FAMILIES: dict[str, Callable[[int], Any]] = {
    "ball": lambda dim: sets.Ball(dim),
    "ellipsoid": _ellipsoid,
    "l1": lambda dim: sets.LpBall(dim, 1),
    "lp": lambda dim: sets.LpBall(dim, 3),
    "box": lambda dim: sets.Box(-np.ones(dim), np.ones(dim)),
    "simplex": lambda dim: sets.Simplex(dim),
    "polytope": _polytope,
    "nuclear": lambda dim: sets.SchattenBall(_nearly_square(dim), 1),
    "spectral": lambda dim: sets.SchattenBall(_nearly_square(dim), math.inf),
    # The plane is this near the centre so that it binds for many points in any dimension.
    "truncated": lambda dim: sets.Truncated(sets.Ball(dim), np.ones(dim), 0.25),
}

_BY_CLASS_NAME = {"LpBall": "lp", "SchattenBall": "nuclear"}  # the others differ only in case


def family_name(text: str) -> str:
    """The key of `FAMILIES` that a family's or a class's name stands for."""
    name = checks.one_of("set", text, [*FAMILIES, *_BY_CLASS_NAME])
    return _BY_CLASS_NAME.get(name, name)
