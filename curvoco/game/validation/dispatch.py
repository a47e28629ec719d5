"""Runs the validation tests that a game needs, once for each distinct input."""

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from curvoco.base import checks, jaxprs
from curvoco.base.pytrees import is_built_in, is_numeric
from curvoco.base.x64 import switch_x64
from curvoco.envs import Stochastic
from curvoco.game.protocol import Game
from curvoco.game.validation.comparator import validate_comparator, validate_comparator_by_round
from curvoco.game.validation.convexity import validate_convexity
from curvoco.game.validation.mean import extend_linearly, validate_mean
from curvoco.game.validation.sampling import RANDOM_POINT_COUNT, Geometry, make_evaluator
from curvoco.game.validation.tracing import Traces, get_parameters, trace_game, unwrap_environment
from curvoco.sets.protocol import is_changing

_MAX_BATCHES = 32  # for the first game of a call. The n-th distinct game gets 1/n of that
_CONVEXITY_DRAW_COUNT = 32

_passed: collections.deque[int] = collections.deque(maxlen=4096)  # hashes of validated inputs


@dataclasses.dataclass
class ValidationCache:
    """Shared by the games of one call, during which no user's variable changes."""

    traces: dict[Hashable, Traces] = dataclasses.field(default_factory=dict)
    games: dict[Hashable, Game] = dataclasses.field(default_factory=dict)  # keeps their ids valid


def validate_game(game: Game, dtype: Any, cache: ValidationCache | None = None) -> None:
    """Raise a `ValueError` if the regret of `game` would rest on a false premise.

    These are a comparator outside the set, a non-convex loss that a solver would minimize, and a
    stated mean that the draws contradict. The user's code is evaluated in `dtype`. A game with
    traced values is not tested.
    """
    if game.comparator is None and is_built_in(unwrap_environment(game.env)):
        return
    leaves, structure = jax.tree.flatten((game.env, game.domain))
    if checks.is_traced((leaves, game.comparator)):
        return
    cache = cache or ValidationCache()
    comparator = None if game.comparator is None else jaxprs.digest(game.comparator)
    identity = structure, *map(id, leaves), comparator, game.rounds, game.regret
    if identity in cache.games:
        return
    cache.games[identity] = game
    batch_count = max(1, _MAX_BATCHES // len(cache.games))

    types = [(np.shape(a), getattr(a, "dtype", None)) if is_numeric(a) else id(a) for a in leaves]
    signature = structure, *types, comparator is None, game.regret
    with switch_x64(np.dtype(dtype) == np.float64), np.errstate(all="ignore"):
        if signature not in cache.traces:
            cache.traces[signature] = trace_game(game)
        traces = cache.traces[signature]
        if checks.is_traced(traces) or (traces.sampler is None and comparator is None):
            return
        arrays, layout = jax.tree.flatten((traces, [*filter(is_numeric, leaves)]))
        codes = [function.code for function in jax.tree.leaves(traces, is_leaf=callable)]
        digests = map(jaxprs.digest, arrays)
        inputs = hash((layout, *codes, *digests, comparator, game.rounds, batch_count))
        if inputs not in _passed:
            with jax.core.eval_context():
                _run_tests(game, traces, np.dtype(dtype), batch_count)
            _passed.append(inputs)


def _run_tests(game: Game, traces: Traces, dtype: np.dtype, batch_count: int) -> None:
    center, radius = np.asarray(game.domain.center, float).ravel(), float(game.domain.circumradius)
    if is_changing(game.domain):
        radius = float(np.linalg.norm(game.comparator)) or 1.0
    geometry = Geometry(traces.projection, get_parameters(game.domain), center, radius, dtype)
    if not (game.comparator is None or is_changing(game.domain)) and np.any(
        np.ravel(game.comparator) != center
    ):
        validate_comparator(game.comparator, geometry)
    if (sampler := traces.sampler) is None:
        return
    parameters = get_parameters(game.env, game.domain)

    def prepare_evaluator(statistic: Any, point_count: int, kept_count: int | None = None) -> Any:
        get_rounds = sampler.plan_rounds(statistic, point_count, game.rounds)
        return make_evaluator(sampler, statistic, parameters, get_rounds, geometry, kept_count)

    if traces.distance:
        evaluate = prepare_evaluator(traces.distance, 1)
        validate_comparator_by_round(game.comparator, evaluate, batch_count)
    if not (traces.loss or traces.mean_loss or traces.drawn_and_stated or traces.slopes):
        return
    points = geometry.sample_points()
    for name, statistic, draw_count in [
        ("the loss of env", traces.loss, _CONVEXITY_DRAW_COUNT),
        ("the mean loss of env", traces.mean_loss, 2),
    ]:
        if statistic:
            evaluate = prepare_evaluator(statistic, len(points), draw_count)
            validate_convexity(name, evaluate, points, geometry, batch_count)
    points = points[: RANDOM_POINT_COUNT + len(center)]
    if traces.slopes:
        evaluate = extend_linearly(prepare_evaluator(traces.slopes, 1))
    elif traces.drawn_and_stated:
        evaluate = prepare_evaluator(traces.drawn_and_stated, len(points))
    else:
        return
    eps = float(np.finfo(dtype).eps)
    validate_mean(_describe_mean(game.env), evaluate, points, eps, batch_count)


def _describe_mean(env: Any) -> str:
    source = unwrap_environment(env)
    if type(source) is not Stochastic:
        return f"{type(source).__name__}.expected_loss"
    return "mean_loss" if source.mean is None else f"mean = {checks.shown(source.mean)}"
