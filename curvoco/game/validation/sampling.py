"""Seeded points of a set and draws of an environment, for the validation tests."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import jaxprs
from curvoco.base.loop_guards import guard_function
from curvoco.base.traced import TracedFunction

RANDOM_POINT_COUNT = 16  # they come first among the sampled points, and the axis points next
_POINT_COUNT, _MAX_POINT_ENTRIES = 144, 2**22
_MAX_BATCH_DRAWS, _MAX_BATCH_OPERATIONS = 4096, 2**21
_MIN_SCALE = 1e-7  # of a point's distance from the center, relative to the boundary
_SEED = 0x76616C69


class Geometry(NamedTuple):
    """A set in NumPy. Points are flattened to float64 rows, and representable in `dtype`."""

    projection: TracedFunction
    parameters: list[Any]
    center: np.ndarray
    radius: float
    dtype: np.dtype

    def round_points(self, points: np.ndarray) -> np.ndarray:
        return points.astype(self.dtype).astype(float)

    def unflatten_points(self, points: np.ndarray) -> np.ndarray:
        return points.astype(self.dtype).reshape(-1, *self.projection.output_types.shape)

    def project_points(self, points: np.ndarray) -> np.ndarray:
        projected = _project_batch(self.projection, self.parameters, self.unflatten_points(points))
        return np.asarray(projected, float).reshape(points.shape)

    def sample_points(self) -> np.ndarray:
        """Points of the set along random directions and axes, at many distances from the center.

        The first is next to the center, where a norm may have no derivative.
        """
        rng, dim = np.random.default_rng(0), len(self.center)
        count = int(np.clip(_MAX_POINT_ENTRIES // dim, RANDOM_POINT_COUNT, _POINT_COUNT))
        directions = rng.normal(size=(count, dim))
        scales = np.where(np.arange(count) % 4, rng.random(count), _MIN_SCALE ** rng.random(count))
        scales[:RANDOM_POINT_COUNT] = np.geomspace(0.01, 0.999, RANDOM_POINT_COUNT)
        axes = np.linspace(0, dim - 1, min(dim, count - RANDOM_POINT_COUNT)).round().astype(int)
        rows = RANDOM_POINT_COUNT + np.arange(len(axes))
        directions[rows], scales[rows] = 0, 0.999
        directions[rows, axes] = 1
        directions *= self.radius / np.linalg.norm(directions, axis=1, keepdims=True)
        offsets = self.project_points(self.center + directions) - self.center
        scales[0] = 0
        return self.round_points(self.center + _MIN_SCALE * offsets[0] + scales[:, None] * offsets)


@jax.jit
def _project_batch(projection: TracedFunction, parameters: list[Any], points: Array) -> Array:
    return jax.vmap(guard_function(projection), (None, 0))(parameters, points)


class Draw(NamedTuple):
    """One round of an environment."""

    first_state: Any
    previous_state: Any
    next_state: Any
    key: Any
    t: Any
    z: Any


class Sampler(NamedTuple):
    """An environment's traced methods. Each takes the numeric leaves of it and the set first."""

    start: TracedFunction  # (parameters, key) -> the first state, the gradient bound
    step: TracedFunction  # (parameters, state, key, t, decision) -> the next state, z

    def plan_rounds(
        self, statistic: TracedFunction, point_count: int, rounds: int
    ) -> Callable[[int], np.ndarray]:
        """The round numbers by batch index, with a row for each trajectory.

        A stateless environment is sampled over the whole horizon, at other rounds in each batch.
        Any other is sampled from round 1.
        """
        state = jax.tree.leaves(self.start.output_types[0])
        operations = count_operations(self.step) + sum(math.prod(leaf.shape) for leaf in state)
        operations += point_count * count_operations(statistic)
        draw_count = int(np.clip(_MAX_BATCH_OPERATIONS // operations, 16, _MAX_BATCH_DRAWS))
        if not state:
            spaced = np.arange(draw_count)[:, None] * rounds // draw_count
            return lambda batch_index: 1 + (spaced + batch_index) % rounds
        length = min(rounds, draw_count)
        return lambda batch_index: np.tile(np.arange(1, length + 1), (draw_count // length, 1))


def count_operations(function: TracedFunction) -> int:
    """An estimate of the cost of one call: the number of array entries that it computes."""
    equations = jaxprs.plain_equations(function.code.jaxpr)
    return 1 + sum(getattr(out.aval, "size", 0) for e in equations for out in e.outvars)


def make_evaluator(
    sampler: Sampler,
    statistic: TracedFunction,
    parameters: list[Any],
    get_rounds: Callable[[int], np.ndarray],
    geometry: Geometry,
    kept_count: int | None = None,
) -> Callable[[int, np.ndarray], Any]:
    """A function of a batch index and points, which evaluates `statistic` at each draw and point.

    It returns the gradient bound, and float64 arrays with the axes `[draw, point, ...]`. With
    `kept_count`, only that many evenly spaced draws are evaluated.
    """
    kept = None
    if kept_count is not None:
        draw_count = get_rounds(0).size
        kept = np.linspace(0, draw_count - 1, min(kept_count, draw_count))
        kept = kept.round().astype(np.int32)

    def evaluate(batch_index: int, points: np.ndarray) -> Any:
        points = geometry.unflatten_points(points)
        batch = np.uint32(batch_index), get_rounds(batch_index), kept, points
        outputs = _evaluate_batch(sampler, statistic, parameters, *batch)
        return jax.tree.map(lambda output: np.asarray(output, float), outputs)

    return evaluate


@jax.jit
def _evaluate_batch(
    sampler: Sampler,
    statistic: TracedFunction,
    parameters: list[Any],
    batch_index: Array,
    round_numbers: Array,
    kept: Array | None,
    points: Array,
) -> Any:
    trajectory_count, length = round_numbers.shape
    indices = np.arange(round_numbers.size, dtype=np.uint32).reshape(round_numbers.shape)

    def make_key(index: Array) -> Array:
        counter = batch_index * (2 * round_numbers.size) + index
        return jax.random.fold_in(jax.random.key(_SEED), counter)

    def play_trajectory(indices: Array, ts: Array) -> tuple[Draw, Array]:
        first_state, bound = sampler.start(parameters, make_key(indices[0] + round_numbers.size))

        def play_round(state: Any, inputs: tuple[Array, Array]) -> tuple[Any, Draw]:
            index, t = inputs
            key, decision = make_key(index), points[index % len(points)]
            next_state, z = sampler.step(parameters, state, key, t, decision)
            return next_state, Draw(first_state, state, next_state, key, t, z)

        return lax.scan(play_round, first_state, (indices, ts))[1], bound

    draws, bounds = jax.vmap(guard_function(play_trajectory))(indices, round_numbers)
    draws = jax.tree.map(lambda a: a.reshape(trajectory_count * length, *a.shape[2:]), draws)
    if kept is not None:
        draws = jax.tree.map(lambda leaf: leaf[kept], draws)
    at_points = jax.vmap(guard_function(statistic), (None, None, 0))
    return jnp.asarray(bounds)[0], jax.vmap(at_points, (None, 0, None))(parameters, draws, points)
