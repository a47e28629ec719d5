"""The parts of a universal learner: grids of rates, surrogate losses, base learners and mixers.

All of them work in units where `G` and `D` are 1 and the centre is the origin, so whatever is built
from them is right at every scale.
"""

from curvoco.learners.parts.grids import Grid, doubling_grid, halving_grid, one_rate
from curvoco.learners.parts.mixers import AdaptMLProd, Mixer, OptimisticProd, Score, TiltedWeights
from curvoco.learners.parts.pool import Family, Pool, Universal
from curvoco.learners.parts.surrogates import convex, exp_concave, strongly_convex
from curvoco.learners.steps import OnTrueGradients, Optimistic, Stepper, gradient_step

__all__ = [
    "AdaptMLProd",
    "Family",
    "Grid",
    "Mixer",
    "OnTrueGradients",
    "Optimistic",
    "OptimisticProd",
    "Pool",
    "Score",
    "Stepper",
    "TiltedWeights",
    "Universal",
    "convex",
    "doubling_grid",
    "exp_concave",
    "gradient_step",
    "halving_grid",
    "one_rate",
    "strongly_convex",
]
