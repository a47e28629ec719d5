"""Decides which tests a game needs, and traces the functions that they evaluate."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from curvoco.base.calculus import is_affine
from curvoco.base.numerics import norm
from curvoco.base.pytrees import cast, copied, is_built_in, is_numeric
from curvoco.base.traced import TracedFunction, trace_function
from curvoco.envs import Corrupted, Data, Hinted, StronglyConvex
from curvoco.envs.protocol import expected_loss
from curvoco.game.protocol import Game
from curvoco.game.states import in_form_of, settled
from curvoco.game.validation.sampling import Draw, Sampler
from curvoco.sets.protocol import is_changing


class Traces(NamedTuple):
    """The statistics take `(parameters, draw, x)`. Each is None if its test is not needed."""

    projection: TracedFunction
    sampler: Sampler | None = None
    distance: TracedFunction | None = None  # the round, and the distance of x from its set
    drawn_and_stated: TracedFunction | None = None  # the loss, and what its mean is said to be
    slopes: TracedFunction | None = None  # their gradients instead, if both are affine
    loss: TracedFunction | None = None  # the value and the gradient
    mean_loss: TracedFunction | None = None  # the value and the gradient


def unwrap_environment(env: Any) -> Any:
    """The environment inside the built-in wrappers, which keep a true mean and convexity."""
    return unwrap_environment(env.env) if type(env) in (Corrupted, Hinted, StronglyConvex) else env


def get_parameters(*objects: Any) -> list[Any]:
    """The numeric leaves, which a traced function takes in place of the objects."""
    return copied([leaf for leaf in jax.tree.leaves(objects) if is_numeric(leaf)])


def _trace_with(objects: Any, function: Callable[..., Any], *arguments: Any) -> TracedFunction:
    leaves, structure = jax.tree.flatten(objects)

    def call_with_objects(parameters: list[Any], *arguments: Any) -> Any:
        numbers = iter(cast(parameters, float))
        filled = [next(numbers) if is_numeric(leaf) else leaf for leaf in leaves]
        return function(*jax.tree.unflatten(structure, filled), *arguments)

    return trace_function(call_with_objects, get_parameters(objects), *arguments)


def trace_game(game: Game) -> Traces:
    point = jax.ShapeDtypeStruct(game.shape, jnp.result_type(float))
    trace = functools.partial(_trace_with, (game.env, game.domain))
    traces = Traces(_trace_with([game.domain], lambda domain, y: domain.project(y), point))
    source = unwrap_environment(game.env)
    if is_built_in(source) and not is_changing(game.domain):
        return traces

    key = jax.eval_shape(jax.random.key, 0)
    t = jax.ShapeDtypeStruct((), jnp.result_type(int))
    statistics: dict[str, Callable[..., Any]] = {}

    def start(env: Any, domain: Any, key: Array) -> tuple[Any, Array]:
        center = jnp.asarray(domain.center, float)

        def step(state: Any) -> tuple[Any, Any]:
            return env.step(state, key, jnp.ones((), int), center)

        state = settled(env.init(key, domain), lambda state: step(state)[0])
        if is_changing(domain):
            statistics["distance"] = _compute_distance
        if not is_built_in(source):
            statistics.update(_select_loss_statistics(game, env, state, step(state)[1], center))
        return state, jnp.asarray(env.gradient_bound(domain), float)

    traced_start = trace(start, key)
    if not statistics:
        return traces
    state = traced_start.output_types[0]
    traced_step = trace(_step_environment, state, key, t, point)
    draw = Draw(state, state, state, key, t, traced_step.output_types[1])
    traced = {name: trace(statistic, draw, point) for name, statistic in statistics.items()}
    return Traces(traces.projection, Sampler(traced_start, traced_step), **traced)


def _select_loss_statistics(
    game: Game, env: Any, state: Any, z: Any, center: Array
) -> dict[str, Callable[..., Any]]:
    statistics: dict[str, Callable[..., Any]] = {}
    mean_loss = None if game.regret == "hindsight" else expected_loss(env, state)
    is_loss_affine = is_affine(env.loss, center, z)
    is_mean_affine = mean_loss is None or is_affine(mean_loss, center)
    if mean_loss is not None and type(unwrap_environment(env)) is not Data:
        if is_loss_affine and is_mean_affine:
            statistics["slopes"] = jax.jacrev(_compute_drawn_and_stated, argnums=3)
        else:
            statistics["drawn_and_stated"] = _compute_drawn_and_stated
    if game.comparator is not None:
        return statistics
    if not is_mean_affine:
        statistics["mean_loss"] = _differentiate_mean_loss
    # With departures from the mean, the default notion may be hindsight regret too.
    may_use_hindsight = mean_loss is None or (game.regret is None and hasattr(env, "departure"))
    if may_use_hindsight and not is_loss_affine:
        statistics["loss"] = _differentiate_loss
    return statistics


def _step_environment(env: Any, domain: Any, state: Any, key: Array, t: Array, x: Array) -> Any:
    next_state, z = env.step(state, key, t, x)
    return in_form_of(state, next_state, f"{type(env).__name__}.step"), z


def _compute_distance(env: Any, domain: Any, draw: Draw, x: Array) -> tuple[Array, Array]:
    features = env.next_features(draw.previous_state, draw.key, draw.t)
    return draw.t, norm(domain.at(features).project(x) - x)


def _compute_drawn_and_stated(env: Any, domain: Any, draw: Draw, x: Array) -> tuple[Array, Array]:
    stated = env.expected_loss(draw.first_state)(x)
    if hasattr(env, "departure") and (departure := env.departure(draw.next_state, "pseudo")):
        stated = stated + departure(x)
    return env.loss(x, draw.z), stated


def _differentiate_loss(env: Any, domain: Any, draw: Draw, x: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(env.loss)(x, draw.z)


def _differentiate_mean_loss(env: Any, domain: Any, draw: Draw, x: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(env.expected_loss(draw.first_state))(x)
