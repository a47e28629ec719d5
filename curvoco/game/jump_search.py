"""A numerical search for a discontinuity of one round, in float64.

A comparison alone does not show one, since `where(x > 0, x, 0)` is continuous. So line segments
through reachable states are refined to where a comparison changes, and the game is continued from
both sides of that point.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvoco.base import jaxprs
from curvoco.base.dataflow import Graph, Operation, is_float, widen_dtype

_MIN_SEGMENTS, _MAX_SEGMENTS, _MAX_BATCH_ENTRIES = 16, 256, 2**21
_MAX_ROUNDS = 64  # before the searched round, and after it
_LOG10_SCALE_RANGE = (-1.5, 3.0)
_MARGIN = 1e-4  # excludes a segment's ends, which may be special values such as 0
_CELL_COUNT, _LEVEL_COUNT = 8, 13  # the last cell has the width 8^-13 = 2e-12
_CONTROL_OFFSET = 1e-9  # over this distance a continuous function changes more than in that cell
_MIN_RELATIVE_JUMP, _MIN_RATIO_TO_CONTROL = 1e-3, 100

type Inputs = dict[int, Any]  # by value index, with a leading axis over the segments


class RoundGraph(NamedTuple):
    """One round, `(parameters, key, is_first, t, state) -> state`, in value indices of `graph`."""

    graph: Graph
    types: dict[int, Any]  # of the inputs
    parameters: list[int]  # the traced values, which are unknown
    key: int
    is_first: int  # if true, the round begins from the initial state and ignores `state`
    t: int
    next_state: dict[int, int]  # for each input leaf of the state, the output leaf
    observed: list[int]  # outputs of one size, such as the decision and the gradient
    rounds: int
    dimension: int


def locate_jump(
    round_graph: RoundGraph, candidates: list[Operation], varying: set[int]
) -> Operation | None:
    """One of `candidates` at which an observed value jumps as the values `varying` change."""
    with (
        jax.core.eval_context(),
        jax.enable_x64(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        return _Search(round_graph, candidates, varying).locate_jump()


class _Search:
    def __init__(
        self, round_graph: RoundGraph, candidates: list[Operation], varying: set[int]
    ) -> None:
        self._round, self._candidates, self._rounds = round_graph, candidates, round_graph.rounds
        self._rng = np.random.default_rng(0)
        graph, types = round_graph.graph, round_graph.types
        self._varying = [index for index in types if index in varying and is_float(types[index])]
        entry_count = sum(types[index].size for index in types)
        self._count = int(np.clip(_MAX_BATCH_ENTRIES // entry_count, _MIN_SEGMENTS, _MAX_SEGMENTS))
        indicators = [candidate.outputs for candidate in candidates]
        targets, structure = jax.tree.flatten(
            (round_graph.next_state, round_graph.observed, indicators)
        )

        def play_round(inputs: Inputs) -> Any:
            state, observed, indicators = jax.tree.unflatten(
                structure, graph.evaluate_in_float64(inputs, targets)
            )
            vectors = [_concatenate_entries(*group) for group in indicators]
            return state, [*map(_concatenate_entries, observed)], vectors

        self._play_round = jax.jit(jax.vmap(play_round))

    def locate_jump(self) -> Operation | None:
        get_inputs = self._sample_segments()
        low, high, choices = self._refine_segments(get_inputs)
        positions = low - _CONTROL_OFFSET, low, high, high + _CONTROL_OFFSET
        sides = [*map(get_inputs, positions)]
        largest: Any = 0  # over the rounds so far: the magnitude, and the change without a jump
        for _ in range(min(self._rounds, _MAX_ROUNDS) if (choices >= 0).any() else 0):
            sides, observed = zip(*map(self._advance, sides), strict=True)
            values = np.array(observed)  # [side, observed value, segment, entry]
            left, jump, right = np.abs(np.diff(values, axis=0)).max(axis=-1)
            current = np.abs(values).max(axis=(0, -1)), np.maximum(left, right)
            magnitude, control = largest = np.maximum(largest, current)
            threshold = np.maximum(_MIN_RELATIVE_JUMP * magnitude, _MIN_RATIO_TO_CONTROL * control)
            if (confirmed := choices[(jump > threshold).any(axis=0) & (choices >= 0)]).size:
                return self._candidates[np.bincount(confirmed).argmax()]
        return None

    def _advance(self, inputs: Inputs) -> tuple[Inputs, Any]:
        """The inputs of the next round, and this round's observed values."""
        state, observed, _ = self._play_round(inputs)
        t, is_first = self._round.t, self._round.is_first
        return inputs | state | {t: inputs[t] + 1, is_first: np.zeros(self._count, bool)}, observed

    def _create_inputs(self) -> Inputs:
        """Those of round 1. The unknown parameters are in (0, 1), and increase with their index."""
        inputs, parameters = {}, self._round.parameters
        for index, aval in self._round.types.items():
            shape = (self._count, *aval.shape)
            if jaxprs.is_key(aval):
                inputs[index] = jax.random.split(jax.random.key(index, dtype=aval.dtype), shape)
            elif index in parameters and is_float(aval):
                offsets = parameters.index(index) + self._rng.uniform(size=aval.shape)
                inputs[index] = np.broadcast_to(0.1 + 0.8 * offsets / len(parameters), shape)
            else:
                inputs[index] = np.ones(shape, widen_dtype(aval.dtype))
        return inputs

    def _sample_segments(self) -> Callable[[np.ndarray], Inputs]:
        """The inputs by position in [0, 1], from one trajectory's state to a multiple of another's.

        The parameters share one positive factor, as do the leaves of the state, which preserves
        their signs and their order.
        """
        rng, count, t, is_first = self._rng, self._count, self._round.t, self._round.is_first
        inputs, length = self._create_inputs(), min(self._rounds, _MAX_ROUNDS)
        # A trajectory repeats round 1 until its start, so the batch ends in different rounds.
        starts = np.where(rng.uniform(size=count) < 0.25, length, rng.integers(length, size=count))
        for step in range(1, length + 1):
            inputs = self._advance(inputs)[0]
            inputs[is_first] = step <= starts
            inputs[t] = np.where(inputs[is_first], 1, inputs[t]).astype(inputs[t].dtype)
        is_late = ~inputs[is_first] & (rng.uniform(size=count) < 0.5)
        late_rounds = rng.integers(1, self._rounds + 1, count, inputs[t].dtype)
        inputs[t] = np.where(is_late, late_rounds, inputs[t])

        exponents = rng.uniform(*_LOG10_SCALE_RANGE, (2, count)) * rng.integers(2, size=(2, count))
        ends = {}
        for index in self._varying:
            origin = np.asarray(inputs[index]).T  # the segments are on the last axis
            factor = 10 ** exponents[int(index in self._round.parameters)]
            ends[index] = origin, np.roll(origin, 1, axis=-1) * factor - origin

        def get_inputs(positions: np.ndarray) -> Inputs:
            return inputs | {i: (origin + positions * span).T for i, (origin, span) in ends.items()}

        return get_inputs

    def _refine_segments(self, get_inputs: Callable[[np.ndarray], Inputs]) -> tuple[Any, Any, Any]:
        """For each segment, a narrow cell, and the candidate that jumps in it or else -1."""
        priorities = self._rng.uniform(size=(len(self._candidates), 1, self._count)) ** 2
        low, width = np.full(self._count, _MARGIN), 1 - 2 * _MARGIN
        for _ in range(_LEVEL_COUNT):
            width /= _CELL_COUNT
            grid = [
                self._play_round(get_inputs(low + i * width))[2] for i in range(_CELL_COUNT + 1)
            ]
            scores = np.stack(
                [_score_cells(np.array(values)) for values in zip(*grid, strict=True)]
            )
            best = (scores * priorities).reshape(-1, self._count).argmax(axis=0)
            choices, cells = np.divmod(best, _CELL_COUNT)
            low = low + cells * width
        has_jump = scores[choices, cells, np.arange(self._count)] > 0.5
        return low, low + width, np.where(has_jump, choices, -1)


def _score_cells(values: np.ndarray) -> np.ndarray:
    """From [grid point, segment, entry] to [cell, segment]: near 1 at a jump, and 0 if linear."""
    changes = np.diff(values, axis=0)
    variation = np.abs(changes).sum(axis=0) + 1e-9 * np.abs(values).max(axis=0)
    shares = np.abs(changes - np.median(changes, axis=0)) / variation
    return np.nan_to_num(shares, posinf=0).max(axis=-1, initial=0)


def _concatenate_entries(*arrays: Any) -> Any:
    return jnp.concatenate([jnp.real(jaxprs.words(a)).ravel().astype(float) for a in arrays])
