"""Every built-in learner, by its name in the reference values, and environments to play them in."""

import collections
import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np

import curvoco as cv
from curvoco import learners

ROSTER = {
    "ogd": learners.OGD,
    "ogd_strong": lambda alpha=0.5: learners.OGD(strong_convexity=alpha),
    "adagrad_norm": learners.AdaGrad,
    "adagrad_diag": lambda: learners.AdaGrad(diagonal=True),
    "ons": lambda beta=1.0: learners.ONS(beta),
    "ftl": learners.FTL,
    "ftrl": learners.FTRL,
    "ftsl": learners.FTSL,
    "ab_prod": learners.ABProd,
    "metagrad_2016": learners.MetaGrad2016,
    "metagrad_full": lambda sigma=None: learners.MetaGrad(sigma),
    "metagrad_sketch": lambda sigma=None, m=2: learners.MetaGrad(sigma, sketch=m),
    "metagrad_coord": lambda: learners.MetaGrad(coordinatewise=True),
    "maler": learners.Maler,
    "usc": learners.USC,
    "usc_surrogate": lambda: learners.USC(surrogate=True),
    "one_projection": learners.OneProjection,
    "gradient_variation": learners.GradientVariation,
    "hints": lambda hint=None: learners.Hints(),
    "ofw": learners.OFW,
    "ofw_line_search": lambda: learners.OFW(line_search=True),
    "optimistic_omd": lambda smoothness=0.0: learners.OptimisticOMD(smoothness),
    "ogd_running_max": lambda: learners.OGD(running_max=True),
    "u": learners.Reference,
    "u_plus": lambda: learners.Reference(plus=True),
    "bayes": learners.Bayes,
    "optax": lambda: learners.FromOptax("adam", {"learning_rate": 0.1, "eps_root": 1e-16}),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scripted:
    """The losses `<v_t, x> + bend |x|^2 / 2`, with `v_t` from a table."""

    table: np.ndarray
    bend: float
    lipschitz: float

    def init(self, key, domain):
        return ()

    def step(self, state, key, t, decision):
        return state, jnp.asarray(self.table)[t - 1]

    def loss(self, x, z):
        return jnp.vdot(z, x) + self.bend * jnp.vdot(x, x) / 2

    def gradient_bound(self, domain):
        return self.lipschitz


FULL_MATRIX = os.environ.get("CURVOCO_FULL_MATRIX") == "1"


def sample_pairs(pairs, required):
    """The `required` pairs, and enough others that each learner and each set or table appears.

    With `CURVOCO_FULL_MATRIX=1` it is all the pairs.
    """
    if FULL_MATRIX:
        return pairs
    chosen = [pair for pair in pairs if pair in required]
    for axis in 0, 1:
        for name in dict.fromkeys(pair[axis] for pair in pairs):
            if all(pair[axis] != name for pair in chosen):
                counts = collections.Counter(pair[1 - axis] for pair in chosen)
                options = (pair for pair in pairs if pair[axis] == name)
                chosen.append(min(options, key=lambda pair: counts[pair[1 - axis]]))
    return chosen


def hinted_coin(dim=2):
    return cv.envs.Hinted(cv.envs.BetaCoin(0.3, 4, dim), bad_share=0.2)
