"""Feasible sets: projection, linear minimisation and curvature, under `jit`, `vmap` and `grad`."""

from curvoco.sets.curvature import EnclosingSphere, UniformConvexity
from curvoco.sets.ellipsoids import Ball, Ellipsoid
from curvoco.sets.from_projection import FromProjection
from curvoco.sets.lp_ball import LpBall
from curvoco.sets.polyhedra import Box, Simplex
from curvoco.sets.polytope import Polytope
from curvoco.sets.protocol import ConvexSet
from curvoco.sets.schatten import SchattenBall
from curvoco.sets.slab import PredictionSlab
from curvoco.sets.truncated import Truncated

__all__ = [
    "Ball",
    "Box",
    "ConvexSet",
    "Ellipsoid",
    "EnclosingSphere",
    "FromProjection",
    "LpBall",
    "Polytope",
    "PredictionSlab",
    "SchattenBall",
    "Simplex",
    "Truncated",
    "UniformConvexity",
]
