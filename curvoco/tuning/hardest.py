"""`worst_case`: the linear losses on which a learner has the most regret."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.calculus import NoDerivative, with_value
from curvoco.base.numerics import dot, norm
from curvoco.base.progress_bar import create_progress_bar
from curvoco.base.pytrees import pytree, replaced
from curvoco.base.x64 import switch_x64
from curvoco.envs import Sequence
from curvoco.game import MAX_ROUNDS, Game, rollout
from curvoco.learners import Learner
from curvoco.learners.geometry import length_unit
from curvoco.sets import Ball, ConvexSet
from curvoco.simulation.precision import choose_dtype
from curvoco.tuning import search

# No one pull or rate suits all learners, so the starts take these pairs in turn.
_PULLS_AND_RATES = (
    (1.0, 0.3),
    (0.2, 0.3),
    (0.0, 0.3),
    (1.0, 1.0),
    (0.03, 0.1),
    (0.2, 1.0),
    (0.0, 0.1),
    (0.2, 0.1),
)
_SEEDS = 256  # over which the regret of a learner that draws is averaged
_REPLAYS_WITHIN = 1e-4  # of the regret
_EPS = float(np.finfo(np.float32).eps)


@pytree
class WorstCase(Sequence):
    """A `Sequence`, with the hindsight regret of the learner that it was found for."""

    regret: Any = None


class _Climb(NamedTuple):
    aims: Array
    optimizer: Any
    best: Array  # the gradients, in units of `lipschitz`
    highest: Array


def worst_case(
    learner: Learner,
    domain: ConvexSet,
    *,
    rounds: int,
    lipschitz: float = 1.0,
    steps: int = 1000,
    starts: int = 8,
    seed: int = 0,
) -> WorstCase:
    """A sequence of linear losses, found by gradient ascent on the learner's regret.

    Its `regret` is what `rollout` and `simulate` give on it, in float64 and by default, and so is a
    lower bound on the worst case. For a learner that draws, it is the mean over 256 seeds.

    Args:
        lipschitz: the bound on the norm of each gradient, which the learner is told.
        steps: how many steps Adam takes.
        starts: how many random sequences it starts from, side by side.
        seed: chooses those.
    """
    rounds = checks.whole("rounds", rounds, 1, MAX_ROUNDS)
    checks.has_members("domain", domain, ["project", "center"], "sets.Ball(2)")
    shape = (rounds, *np.shape(domain.center))
    steps = checks.whole("steps", steps, 1, search.MAX_STEPS)
    starts, seed = (
        checks.whole("starts", starts, 1, 4096),
        checks.seed(seed),
    )
    checks.whole(
        "starts times rounds times the dimension", starts * np.prod(shape, dtype=float), 1, 10**8
    )
    lipschitz = checks.positive("lipschitz", lipschitz)
    game = search.checked_game(learner, Sequence(np.zeros(shape), lipschitz), domain, rounds)
    dtype = choose_dtype(None, [game])

    with switch_x64(dtype == np.float64):
        key = jax.random.key(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        try:
            found = _ascent(game, search.final_regret, key, starts, steps)
        except NoDerivative:
            found = _ascent(game, _regret_of_fixed_decisions, key, starts, steps)
    return _first_that_replays(game, found)


def _regret_of_fixed_decisions(game: Game, key: Array) -> Array:
    """For a learner that jumps. This is no true derivative, but each step is judged exactly."""
    gradients, domain = game.env.gradients, game.domain  # type: ignore[attr-defined]
    run = rollout(game.learner, lax.stop_gradient(game.env), domain, key, rounds=game.rounds)
    best = domain.minimize_linear(run.gradients.sum(axis=0))
    return with_value(run.regret[-1], dot(gradients, run.decisions - best))


def _steered(aims: Array, pull: Array | float) -> Array:
    """Gradients in the unit ball, each its aim less `pull` times the sum of those before it.

    With no pull, a change to one gradient shifts every later sum, which is what most learners
    follow. With a pull of 1 the aims are the sums themselves, and each moves on its own.
    """
    ball = Ball(aims[0].size)

    def step(total: Array, aim: Array) -> tuple[Array, Array]:
        gradient = ball.project(aim - pull * total)
        return total + gradient, gradient

    rows = aims.reshape(len(aims), -1)
    return lax.scan(step, jnp.zeros_like(rows[0]), rows)[1].reshape(aims.shape)


def _ascent(
    game: Game, regret: Callable[[Game, Array], Array], key: Array, starts: int, steps: int
) -> np.ndarray:
    """The best sequence from each start, in units of `lipschitz`, and the best of them first."""
    env: Any = game.env
    shape, optimizer = env.gradients.shape, search.adam(steps, negligible=1e-8)
    spread = env.gradients[0].size ** -0.5  # of the entries of a unit vector

    def height(gradients: Array, key: Array) -> Array:
        losses = replaced(env, gradients=gradients * env.lipschitz)
        return regret(replaced(game, env=losses), key) / env.lipschitz / length_unit(game.domain)

    def begin(key: Array) -> _Climb:
        aims = spread * jax.random.normal(key, shape)
        return _Climb(
            aims, optimizer.init(aims), _steered(aims, 0.0), jnp.full((), -jnp.inf, float)
        )

    def climb(at: _Climb, pull: Array, rate: Array, key: Array) -> _Climb:
        gradients, back = jax.vjp(lambda aims: _steered(aims, pull), at.aims)
        value, slope = jax.value_and_grad(height)(gradients, key)
        # Where the slope is this steep, rounding would change the regret on a replay.
        steady = ~(_EPS * norm(slope) > _REPLAYS_WITHIN * jnp.maximum(jnp.abs(value), 1))
        better = steady & (value > at.highest)
        move, state = optimizer.update(-back(slope)[0], at.optimizer)
        best = jnp.where(better, gradients, at.best), jnp.where(better, value, at.highest)
        return _Climb(at.aims + 2**0.5 * spread * rate * move, state, *best)

    @jax.jit
    def step(at: _Climb, number: Array) -> _Climb:
        own = jax.random.fold_in(drawing, number)
        return jax.vmap(climb, (0, 0, 0, None))(at, pulls, rates, own)

    pulls, rates = np.resize(_PULLS_AND_RATES, (starts, 2)).T
    starting, drawing = jax.random.split(key)
    first = jax.jit(jax.vmap(begin)), jax.random.split(starting, starts)
    step.trace(jax.eval_shape(*first), 0)  # so that a mistake is reported before compiling
    at = first[0](first[1])
    with create_progress_bar(steps, "steps") as bar:
        for number in range(steps):
            at = jax.block_until_ready(step(at, number))
            bar.update()
    return np.asarray(at.best, float)[np.argsort(-np.asarray(at.highest), stable=True)]


def _first_that_replays(game: Game, found: np.ndarray) -> WorstCase:
    lipschitz = game.env.lipschitz  # type: ignore[attr-defined]
    doubted = []
    for gradients in found:
        # The margin keeps a norm within the bound, even when it is worked out in float32.
        lengths = np.linalg.norm(gradients.reshape(game.rounds, -1), axis=1)
        limit = 1 - (4 + gradients[0].size ** 0.5) * _EPS
        gradients = (gradients.T * (lipschitz * limit / np.maximum(lengths, limit))).T
        regret, doubt = _replayed(replaced(game, env=Sequence(gradients, lipschitz)))
        if doubt <= _REPLAYS_WITHIN:
            return WorstCase(gradients, lipschitz, regret)
        if np.isfinite(doubt):
            doubted.append((doubt, WorstCase(gradients, lipschitz, regret)))
    if not doubted:
        raise ValueError("the learner's regret is not finite on any sequence that was tried")
    doubt, case = min(doubted, key=lambda pair: pair[0])
    message = (
        f"{type(game.learner).__name__} amplifies rounding, so a replay may differ from this "
        f"regret by about {doubt:.1e} of it"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=3)
    return case


def _replayed(game: Game) -> tuple[float, float]:
    """The regret in float64, and by what share of it `simulate` and `rollout` differ from that."""
    exact, others = search.judge(game, _SEEDS, 0, "float64"), []
    with jax.enable_x64(False):
        dtypes = {choose_dtype(None, [game]), np.dtype("float64")}
    for dtype in dtypes:
        with switch_x64(dtype == np.float64):
            others.append(float(search.final_regret(game, jax.random.key(0))))
        others.append(search.judge(game, _SEEDS, 0, dtype).regret)
    size = game.env.lipschitz * float(length_unit(game.domain))  # type: ignore[attr-defined]
    apart = np.max(np.abs(np.array(others) - exact.regret)) - 6 * exact.finals.std()
    return exact.regret, apart / max(abs(exact.regret), size)
