"""One trajectory, as a pure function."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.calculus import long_scan
from curvoco.base.pytrees import cast, copied, is_built_in, pytree
from curvoco.base.retracing import retrace_user_code
from curvoco.base.x64 import switch_x64
from curvoco.envs import Environment
from curvoco.game.accuracy import is_accurate, matches_replay
from curvoco.game.differentiation import guard_derivatives
from curvoco.game.protocol import Game, GameState
from curvoco.game.validation import validate_game
from curvoco.learners import Learner
from curvoco.sets import ConvexSet

MAX_RECORDED = 10**8
_MAX_FROM_ITERATOR = 10**7  # each item takes a Python object


@pytree
class Rollout:
    """A trajectory. The first axis of each field runs over the recorded rounds, in order.

    The true regret is between `regret` and `regret + gap`, up to `rounding`. It unpacks as
    `regret, decisions, gradients`.
    """

    regret: Array
    decisions: Array
    gradients: Array
    gap: Array
    rounding: Array

    def __iter__(self) -> Iterator[Array]:
        return iter((self.regret, self.decisions, self.gradients))


def rollout(
    learner: Learner,
    env: Environment,
    domain: ConvexSet,
    key: Array,
    *,
    rounds: int,
    regret: str | None = None,
    record: Iterable[int] | None = None,
    comparator: Any = None,
    pathwise: bool = False,
) -> Rollout:
    """Play one trajectory. It works under `jit`, `vmap` and `grad`, in JAX's default float type.

    With `key = jax.random.fold_in(jax.random.key(seed), i)` it is trajectory `i` of `simulate`.
    For a `seed` of 2^32 or more, make that key under `jax.enable_x64(True)`, or JAX truncates it.
    Every round is returned unless `record` lists some; memory then does not grow with `rounds`.
    `regret` and `comparator` are as in `simulate`. Outside a transformation, a float32 run is
    replaced by a float64 run, returned as float32, if its `gap` or `rounding` is large or your own
    code gives another regret in float64.

    If the run jumps as a differentiated value changes, its derivative is a biased estimate of that
    of the expected regret, and raises a `TypeError`. With `pathwise` it is returned.
    """
    game = Game(learner, env, domain, comparator, rounds, regret, ("decisions", "gradients"), True)
    stops = None if record is None else checked_record(record, game.rounds)
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {checks.shown(key)}")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.shape:
        raise ValueError(f"key must be one key, got shape {key.shape}. For many, use jax.vmap")
    play = _compiled_play if is_built_in(game) else _play_user_code
    with guard_derivatives(game, pathwise):
        game.check_rounding(float(jnp.finfo(jnp.result_type(float)).eps))
        run = play(copied(game), key, stops)
    validate_game(game, jnp.result_type(float))
    if jax.enable_x64.value or checks.is_traced(run):
        return run
    regrets, gradients, errors = map(np.asarray, (run.regret, run.gradients, run.gap))
    errors = errors + np.asarray(run.rounding)
    accurate = is_accurate(regrets, errors, np.abs(gradients).max())
    if accurate and (is_built_in(game) or jax.config.jax_disable_jit):
        return run
    try:
        with switch_x64(True):
            replay = jax.block_until_ready(cast(play(copied(game), key, stops), np.float32))
    except Exception:
        if is_built_in(game):
            raise
        return run  # a user's code fixes 32-bit types
    if accurate and matches_replay(regrets, np.asarray(replay.regret), abs(regrets).max(), errors):
        return run
    return replay


def checked_record(record: Iterable[int], rounds: int) -> np.ndarray:
    """The rounds to keep, in increasing order and without repeats."""
    if not isinstance(record, Iterable):
        raise TypeError(f"record must be a list of rounds, got {checks.shown(record)}")
    if isinstance(record, range):
        checks.whole("the length of record", len(record), 0, MAX_RECORDED)
        record = np.arange(record.start, record.stop, record.step)
    elif not isinstance(record, Sized):
        record = list(itertools.islice(record, _MAX_FROM_ITERATOR + 1))
        checks.whole(
            "the length of an iterator given as record", len(record), 0, _MAX_FROM_ITERATOR
        )
    given = checks.reals("record", record if hasattr(record, "shape") else list(record), ndim=1)
    stops = np.round(given)
    # `geomspace` and the like miss whole numbers by their rounding, which may be float32's.
    is_whole = np.abs(given - stops) <= np.minimum(2e-6 * stops, 0.01)
    valid = (stops >= 1) & (stops <= rounds) & is_whole
    checks.require("record", given, valid, f"whole numbers from 1 to rounds = {rounds}")
    return np.unique(stops).astype(np.int32)


def _play(game: Game, key: Array, stops: Any) -> Rollout:
    game = cast(game, float)

    def observe(state: GameState) -> Rollout:
        report = game.report(state)
        errors = {"gap": jnp.zeros_like(report.regret)} | report.errors
        return Rollout(report.regret, **report.kept, **errors)

    def play_and_observe(carry: tuple[GameState, Array]) -> tuple[Any, Rollout]:
        state = game.step(*carry)
        return (state, carry[1] + 1), observe(state)

    with jax.default_matmul_precision("highest"):
        first = (game.start(key), jnp.int32(1))
        if stops is None:
            return long_scan(play_and_observe, first, game.rounds)[1]

        # Each round overwrites the slot of the next recorded round, which then keeps its own.
        # A loop from stop to stop would be simpler, but has no reverse-mode derivative.
        def play_into_slot(carry: tuple[Any, Rollout, Array]) -> tuple[Any, None]:
            playing, slots, slot = carry
            due, state = playing[1] == jnp.asarray(stops)[slot], game.step(*playing)
            if game.solves_to_report(state):
                seen = lax.cond(due, observe, lambda _: blank, state)
            else:
                seen = observe(state)
            slots = jax.tree.map(lambda column, new: column.at[slot].set(new), slots, seen)
            return ((state, playing[1] + 1), slots, slot + due), None

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(observe, first[0]))
        slots = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], len(stops) + 1, axis=0), blank)
        (_, slots, _), _ = long_scan(play_into_slot, (first, slots, jnp.int32(0)), game.rounds)
        return jax.tree.map(lambda column: column[:-1], slots)


def _play_user_code(game: Game, key: Array, stops: Any) -> Rollout:
    """It may read variables that change between calls, so only built-in code stays compiled."""
    with retrace_user_code():
        return _play(game, key, stops)


_compiled_play = jax.jit(_play)
