"""Which float type a run needs, by its settings and by what it met."""

from typing import Any

import jax
import numpy as np

from curvoco.base import checks
from curvoco.base.pytrees import is_real
from curvoco.game import Game
from curvoco.game.accuracy import FLOAT32_SCALES, is_accurate
from curvoco.results.outcome import Outcome, Tally
from curvoco.sets.protocol import is_changing

# A float32 decision is off by up to 6e-8 of its size in every round, however carefully the losses
# are added up. Over this many rounds that reaches a thousandth of a regret as small as G D.
_FLOAT32_ROUNDS = 25_000


def choose_dtype(dtype: Any, games: list[Game]) -> np.dtype:
    if dtype is None:
        single = not jax.enable_x64.value and all(map(_suits_float32, games))
        dtype = np.float32 if single else np.float64
    dtype = np.dtype(checks.dtype_name(dtype))
    for game in games:
        game.check_rounding(float(np.finfo(dtype).eps))
    return dtype


def is_outcome_accurate(outcome: Outcome) -> bool:
    """Whether every run that has played has small numerical errors beside its regret."""
    return all(
        is_accurate(compute_regret_scale(tally), sum_errors(outcome, tally), tally.max_gradient)
        for tally in outcome.tallies
        if tally.seeds[-1]
    )


def compute_regret_scale(tally: Tally) -> float:
    """The largest root mean square of the regret over the stops."""
    return float(np.max(np.hypot(tally.mean, np.sqrt(tally.squares / tally.seeds))))


def sum_errors(outcome: Outcome, tally: Tally) -> np.ndarray:
    """The mean `rounding` plus the mean `gap`, by stop."""
    return tally.measures[np.isin(outcome.outline.measures, ("rounding", "gap"))].sum(axis=0)


def _suits_float32(game: Game) -> bool:
    if game.comparator is None and getattr(game.env, "is_data", False):
        return False  # real features are often too ill-conditioned for a solver in float32
    low, high = FLOAT32_SCALES
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(game) if is_real(leaf)]
    sizes = [max(array.max(), -array.min()) for array in arrays if array.size]
    if any(0 < size < low or high < size < np.inf for size in sizes):
        return False
    try:
        game.check_rounding(float(np.finfo(np.float32).eps) * max(1, game.rounds / 8))
    except ValueError:
        return False
    return game.rounds * reach(game) <= _FLOAT32_ROUNDS * float(game.domain.circumradius)


def reach(game: Game) -> float:
    """The size of a decision's coordinates. A set far from the origin spends digits on that."""
    if is_changing(game.domain):  # it is unbounded
        return float(np.abs(game.comparator).max())
    return max(float(game.domain.circumradius), float(np.abs(np.asarray(game.domain.center)).max()))
