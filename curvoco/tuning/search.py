"""What both searches share."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.calculus import PATHWISE, long_scan
from curvoco.base.pytrees import cast, replaced
from curvoco.game import Game, rollout
from curvoco.game.protocol import GameState, Report
from curvoco.simulation import simulate

MAX_STEPS = 10**6


class Verdict(NamedTuple):
    finals: np.ndarray  # each seed's regret at the horizon
    feasible: bool

    @property
    def regret(self) -> float:
        return float(self.finals.mean())


def checked_game(
    learner: Any, env: Any, domain: Any, rounds: Any, regret: Any = None, comparator: Any = None
) -> Game:
    if checks.is_traced((learner, env, domain, comparator)):
        raise TypeError("a search needs concrete numbers; under jit, vmap or grad, use rollout")
    return Game(learner, env, domain, comparator, rounds, regret, ())


def final_regret(game: Game, key: Array, pathwise: bool = False) -> Array:
    """Of one trajectory, open to derivatives."""
    options: dict[str, Any] = {"regret": game.regret, "comparator": game.comparator}
    options |= {"rounds": game.rounds, "record": [game.rounds], "pathwise": pathwise}
    return rollout(game.learner, game.env, game.domain, key, **options).regret[0]


def compute_batch_regrets(game: Game, keys: Array) -> Array:
    """The final regrets in the notion that `simulate` uses, with pathwise derivatives."""
    game = cast(game, float)
    initial = jax.eval_shape(lambda key: game.report(game.start(key)), keys[0])
    if initial.shifts is None:
        game = replaced(game, regret=initial.notion)
        return jax.vmap(lambda key: final_regret(game, key, pathwise=True))(keys)
    with PATHWISE(True), jax.default_matmul_precision("highest"):
        return _compute_shared_regrets(game, keys)


def _compute_shared_regrets(game: Game, keys: Array) -> Array:
    """Trajectories with the same clean mean loss share the best point for their mean departure."""

    def play_round(state: GameState) -> tuple[GameState, None]:
        return game.step(state, state.played + 1), None

    def play_game(key: Array) -> Report:
        return game.report(long_scan(play_round, game.start(key), game.rounds)[0])

    reports: Any = jax.vmap(play_game)(keys)
    shifts, clean = (array.reshape(len(keys), -1) for array in (reports.shifts, reports.clean))
    groups = jnp.unique(lax.stop_gradient(clean), axis=0, size=len(keys), return_inverse=True)[1]
    # The comparator minimises the group's total, so its own motion does not count (Danskin).
    totals = jax.ops.segment_sum(lax.stop_gradient(shifts), groups, len(keys))[groups]
    means = totals / jnp.bincount(groups, length=len(keys))[groups, None] / game.rounds
    optima = jax.vmap(game.shifted_optima)(keys, means.reshape(-1, 1, *game.shape))
    moves, rises, _ = lax.stop_gradient(optima)
    paid = game.rounds * rises[:, 0] + jnp.sum(shifts * moves.reshape(shifts.shape), axis=1)
    return reports.regret - paid


def judge(game: Game, seeds: int, seed: int, dtype: Any) -> Verdict:
    """On the fast engines, and quietly, since a search tries many things that it will drop."""
    options: dict[str, Any] = {"regret": game.regret, "comparator": game.comparator}
    options |= {"rounds": game.rounds, "record": [game.rounds], "seeds": seeds, "seed": seed}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        result = simulate(game.learner, game.env, game.domain, dtype=dtype, **options)
    feasible = not result["infeasible"].any().item()
    return Verdict(result["final"].to_numpy()[0].astype(float), feasible)


def adam(steps: int, negligible: float) -> optax.GradientTransformation:
    """Steps of about 1 that fall to 0, and shorter ones where the slope is `negligible`."""
    return optax.chain(
        optax.stateless(lambda slopes, _: jax.tree.map(_finite, slopes)),
        optax.adam(optax.linear_schedule(1.0, 0.0, steps), b2=0.99, eps=negligible),
    )


def _finite(slope: Array) -> Array:
    return jnp.where(jnp.isfinite(slope * slope), slope, 0)
