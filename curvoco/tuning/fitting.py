"""`tune`: the settings with the least expected regret."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import checks
from curvoco.base.calculus import NoDerivative
from curvoco.base.progress_bar import create_progress_bar
from curvoco.base.pytrees import replaced
from curvoco.base.x64 import switch_x64
from curvoco.envs import Environment
from curvoco.game import Game
from curvoco.learners import Learner, Problem
from curvoco.sets import ConvexSet
from curvoco.simulation.plan import MAX_SEEDS
from curvoco.simulation.precision import choose_dtype
from curvoco.tuning import search
from curvoco.tuning.dials import Dials, chosen

_RUNG, _RUNGS, _MAX_RUNGS = math.log(3), 4, 16  # the survey's factor, and its reach each way
_RATE = 0.2  # of Adam, in turns
_SNAPSHOTS = 4  # of the descent, that are judged
_FINEST = 0.02  # turn

type Score = Callable[[np.ndarray], float]


def tune[L: Learner](
    learner: L,
    env: Environment,
    domain: ConvexSet,
    *,
    rounds: int,
    settings: Iterable[str] | Mapping[str, tuple[float, float] | None] | None = None,
    steps: int = 40,
    batch: int = 16,
    seeds: int = 1024,
    seed: int = 0,
    regret: str | None = None,
    comparator: Any = None,
) -> L:
    """The learner with its settings fitted to lower the expected regret at the horizon.

    Each setting is first tried over a wide range, since regret is flat far from the best one.
    Adam then descends from the best of those. The answer is whichever of the start and the points
    on the way does best on fresh seeds, so a run that jumps and biases the derivative does no harm.
    Where there is no derivative, Adam is left out.

    Args:
        settings: which to tune, as paths such as "step_size" or "safe.step_size". By default, all
            that hold real numbers or have an open default. A dict gives each a range
            `(low, high)`. Without one, a positive setting stays positive, and one that is named as
            a momentum or a decay stays below 1.
        steps: how many steps Adam takes.
        batch: the trajectories behind each step, which are new each time.
        seeds: the trajectories on which candidates are judged.
        seed: chooses the draws, which are not those that `simulate` makes from it.
        regret, comparator: as in `simulate`.
    """
    game = search.checked_game(learner, env, domain, rounds, regret, comparator)
    steps = checks.whole("steps", steps, 1, search.MAX_STEPS)
    batch, seeds = (
        checks.whole("batch", batch, 1, 2**20),
        checks.whole("seeds", seeds, 1, MAX_SEEDS),
    )
    entropy = np.random.SeedSequence(checks.seed(seed))
    surveyed, descended, fresh = map(int, entropy.generate_state(3))
    names = chosen(learner, settings, Problem(game.domain, game.rounds, 1.0, None))  # type: ignore[arg-type]
    dtype = choose_dtype(None, [game])

    with switch_x64(dtype == np.float64), create_progress_bar(steps, "steps") as bar:
        key, bound = jax.random.key(descended), env.gradient_bound(game.domain)
        dials = Dials.of(learner, names, Problem(game.domain, game.rounds, bound, key))
        slope, still = _slope(game, dials, batch), np.zeros(dials.size)
        with checks.naming(f"tuning {', '.join(names)}"):
            try:
                slope.trace(jnp.asarray(still), key)  # a mistake comes out before the long work
            except NoDerivative:
                steps = 0
            except ValueError as error:  # from a while loop, as in a line search
                if not str(error).startswith("Reverse-mode differentiation does not work"):
                    raise
                steps = 0

        def scorer(seeds: int, seed: int) -> Score:
            start = search.judge(game, seeds, seed, None)

            def score(turns: np.ndarray) -> float:
                bar.update(0)
                try:
                    tried = replaced(game, learner=dials.concrete(turns))
                    verdict = search.judge(tried, seeds, seed, None) if turns.any() else start
                except ValueError:  # the learner refuses these settings
                    return math.inf
                counts = math.isfinite(verdict.regret) and verdict.feasible >= start.feasible
                return verdict.regret if counts else math.inf

            return score

        path = [_surveyed(dials, scorer(-(-seeds // 4), surveyed))]
        for turns in _descent(slope, path[0], key, steps):
            path.append(turns)
            bar.update()
        score = scorer(seeds, fresh)
        places = np.unique(np.linspace(0, steps, _SNAPSHOTS + 1).round().astype(int))
        best = _polished(dials, score, [still, *(path[i] for i in places[::-1])])
    return dials.concrete(best)


def _slope(game: Game, dials: Dials, batch: int) -> Any:
    def regret(turns: Array, key: Array) -> Array:
        tried = replaced(game, learner=dials.traced(turns))
        return search.compute_batch_regrets(tried, jax.random.split(key, batch))

    def relative(turns: Array, key: Array) -> Array:
        regrets = regret(turns, key)
        return regrets.mean() / jax.lax.stop_gradient(jnp.abs(regrets).mean())

    return jax.jit(jax.grad(relative))


def _is_better(new: float, old: float) -> bool:
    """By more than rounding, so that a setting that does not matter stays where it is."""
    return new + 1e-5 * abs(new) < old


def _surveyed(dials: Dials, score: Score) -> np.ndarray:
    """One setting after another, on a ladder that goes on for as long as its end is the best."""
    best = np.zeros(dials.size)
    least = score(best)
    for way in dials.ways():
        foot = best
        for side in _RUNG * way, -_RUNG * way:
            last = least
            for rung in range(1, _MAX_RUNGS + 1):
                before, last = last, score(foot + rung * side)
                if _is_better(last, least):
                    best, least = foot + rung * side, last
                if rung >= _RUNGS and not _is_better(last, before):
                    break
    return best


def _descent(slope: Any, turns: np.ndarray, key: Array, steps: int) -> Iterator[np.ndarray]:
    optimizer = search.adam(steps, negligible=1e-3)
    update, state = jax.jit(optimizer.update), optimizer.init(jnp.asarray(turns))
    for step in range(steps):
        move, state = update(slope(jnp.asarray(turns), jax.random.fold_in(key, step)), state)
        turns = turns + _RATE * np.asarray(move)
        yield turns


def _polished(dials: Dials, score: Score, candidates: list[np.ndarray]) -> np.ndarray:
    """The best candidate, after ever smaller tries to each side: a derivative can be far off.

    It is noisy where a run is chaotic, and blind to the kinks of a loss.
    """
    scores = [score(turns) for turns in candidates]
    best, least, size = candidates[np.argmin(scores)], min(scores), _RUNG / 2
    while size > _FINEST:
        for way in dials.ways():
            for turns in best + size * way, best - size * way:
                if _is_better(regret := score(turns), least):
                    best, least = turns, regret
                    break
        size /= 2
    if math.isinf(least):
        raise ValueError(
            "the learner's regret is not finite at any of the settings that were tried"
        )
    return best
