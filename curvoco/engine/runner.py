"""Compile engines for a batch of seeds, and drive it through the rounds in short calls."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import jaxprs
from curvoco.base.fallback import format_error, warn_of_fallback
from curvoco.base.jax_config import get_optimization_options
from curvoco.engine.hardware import Hardware
from curvoco.engine.program import KEY_IMPL
from curvoco.engine.protocol import Course, Engine, Load
from curvoco.engine.shards import EACH, SAME, Shards, along_last

# Calls are this short so that a progress bar moves, progress is saved and Ctrl-C is heard.
_SECONDS_PER_CALL, _MAX_SECONDS_PER_CALL = 0.1, 1.0
_FIRST_CALL_WORK = 10**7
# Where the clock must not decide where calls end, a rough model of an accelerator does.
_WORK_PER_FIXED_CALL = 10**11
_LANES_AS_SLOW_AS_ONE = 2**16

_MAX_STOPS_PER_CALL = 128
_MAX_REPORTED_ON_CPU, _MAX_REPORTED = 2**22, 2**27  # numbers in one call

_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_prefer_vector_width": 512,
        # Each core has a block of its own, so splitting an operation over cores only adds waiting.
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    },
    # A resumed run must round as the first did, so nothing may be chosen by timing it.
    "gpu": {"xla_gpu_autotune_level": 0, "xla_gpu_exclude_nondeterministic_ops": True},
}


class Part(NamedTuple):
    """One program's share of a batch."""

    engine: Engine
    blocks: int  # on each device


class Position(NamedTuple):
    """Where a batch stands."""

    done: int
    state: Any


class Chunk(NamedTuple):
    """What one call brought back."""

    position: Position
    rounds: int  # how many it played
    stops: slice  # which of the requested stops it reached
    reports: Any  # leaves [slot, ..., lane] on the device; those stops fill the first slots


class Runner:
    """Programs compiled for a batch: on each of some devices, blocks of `lanes` seeds.

    Blocks are in the order of their devices, and on a device in the order of the parts.
    """

    def __init__(self, parts: Sequence[Part], lanes: int, devices: int, hardware: Hardware) -> None:
        self.parts, self.lanes, self.devices, self.hardware = parts, lanes, devices, hardware
        self._engine, self._shards = parts[0].engine, Shards(devices)
        self.work = lanes * sum(part.blocks * part.engine.work for part in parts)
        self._report_types, self._report_tree = jax.tree.flatten(self._engine.program.report_type)
        self._blocks = sum(part.blocks for part in parts)
        reported = self._blocks * lanes * sum(leaf.size for leaf in self._report_types)
        room = min(
            _MAX_REPORTED_ON_CPU if hardware.on_cpu else _MAX_REPORTED, hardware.memory // 32
        )
        self._slots = max(1, min(_MAX_STOPS_PER_CALL, room // reported))
        if self._engine.pauses_anywhere:
            self._rounds_per_call = max(1, _FIRST_CALL_WORK // self.work)
        else:
            work = max(self.work, _LANES_AS_SLOW_AS_ONE * self._engine.work)
            self._rounds_per_call = max(1, _WORK_PER_FIXED_CALL // work)
        self._seconds_per_call = _SECONDS_PER_CALL
        self._compiled: dict[str, Any] = {}

    @property
    def is_compiled(self) -> bool:
        return len(self._compiled) == 2

    def compiled(self) -> tuple[Any, Any]:
        """The executables that start a batch and advance it. The first call compiles them."""
        for finish in () if self.is_compiled else self.compilations():
            finish()
        return self._compiled["start"], self._compiled["advance"]

    def compilations(self) -> Iterator[Callable[[], None]]:
        """Does Python's part of compiling. What it yields is XLA's, which other threads may do."""

        def finish(name: str, lowered: Any, own: dict[str, Any]) -> None:
            options = _OPTIONS.get(self.hardware.backend, {}) | own
            try:
                self._compiled[name] = lowered.compile(options)
            except Exception as error:
                if self._engine.name != "vmap":  # the last resort, which must not need options
                    raise
                self._compiled[name] = lowered.compile()
                warn_of_fallback(
                    f"engine 'vmap' was compiled without the XLA options {sorted(options)}, "
                    f"because compiling with them failed ({format_error(error)})"
                )

        start, advance = self.traced()
        yield functools.partial(finish, "advance", advance.lower(), self._engine.compiler_options)
        yield functools.partial(finish, "start", start.lower(), self._get_start_options())

    def _get_start_options(self) -> dict[str, Any]:
        """A start runs once for many rounds, so on a CPU it is optimized at level 1 or less."""
        if not self.hardware.on_cpu:
            return {}
        unoptimized = get_optimization_options(0)
        is_unoptimized = self._engine.compiler_options == unoptimized
        return unoptimized if is_unoptimized else get_optimization_options(1)

    def traced(self) -> tuple[Any, Any]:
        numbers = [part.engine.program.number_types for part in self.parts]
        own = [
            [
                jax.ShapeDtypeStruct((self.devices * part.blocks, *types[i].shape), types[i].dtype)
                for i in part.engine.program.carried
            ]
            for part, types in zip(self.parts, numbers, strict=True)
        ]
        seeds = jax.ShapeDtypeStruct((self.devices * self._blocks, 4), np.uint32)
        course = jax.ShapeDtypeStruct((Course.FIRST_END + self._slots,), np.int32)
        reports = [along_last(leaf.ndim + 2) for leaf in self._report_types]
        start = self._shards.jit(self._start, (SAME, EACH, EACH), EACH).trace(numbers, own, seeds)
        advance = self._shards.jit(self._advance, (SAME, EACH, SAME), (EACH, reports, EACH))
        return start, advance.trace(numbers, start.out_info, course)

    def placed(self, numbers: list[Any]) -> list[Any]:
        # A few numbers travel with each call for less than it costs to move them once.
        return [self._shards.copy_to_all(n) if n.size > 1000 else n for n in numbers]

    def start(self, numbers: list[Any], own: list[Any], seed: int, spans: np.ndarray) -> Position:
        """Begin trajectories of `seed`; each block has a row of `spans`: its first, and a count.

        Each part has a list of `numbers`, and of those that its program carries, by block.
        """
        seeds = np.empty((len(spans), 4), np.uint32)
        seeds[:, :2], seeds[:, 2:] = divmod(seed, 2**32), spans
        return Position(0, self.compiled()[0](numbers, own, seeds))

    def run(self, numbers: list[Any], position: Position, stops: np.ndarray) -> Iterator[Chunk]:
        """Play on to the last stop, reporting at each."""
        advance, (done, state) = self.compiled()[1], position
        reached = int(np.searchsorted(stops, done, side="right"))
        while reached < len(stops):
            ahead = stops[reached : reached + self._slots]
            until = min(int(ahead[-1]), done + self._rounds_per_call)
            passed = int(np.searchsorted(ahead, until, side="right"))
            # The last leg ends at `until`, which need not be a stop.
            ends = np.minimum(ahead[: np.searchsorted(ahead, until) + 1], until)
            began = time.perf_counter()
            state, reports, _ = advance(numbers, state, Course.of(done, ends, passed, self._slots))
            stopped = slice(reached, reached + passed)
            yield Chunk(
                Position(until, state),
                until - done,
                stopped,
                jax.tree.unflatten(self._report_tree, reports),
            )
            reports[0].block_until_ready()
            self._pace(until - done, time.perf_counter() - began)
            done, reached = until, reached + passed

    def _pace(self, rounds: int, seconds: float) -> None:
        if rounds == self._rounds_per_call == 1:
            # All that may be the call's own cost, as with a huge state, which no shorter call
            # escapes. Without more time, the run would crawl on at one round a call.
            self._seconds_per_call = min(max(4 * seconds, _SECONDS_PER_CALL), _MAX_SECONDS_PER_CALL)
        fitting = max(1, int(rounds * self._seconds_per_call / max(seconds, 1e-6)))
        if self._engine.pauses_anywhere and (
            seconds > self._seconds_per_call or fitting > self._rounds_per_call
        ):
            self._rounds_per_call = fitting

    def _start(self, numbers: list[Any], own: list[Any], seeds: Array) -> Any:
        root = jax.random.wrap_key_data(seeds[0, :2], impl=KEY_IMPL)
        places = jnp.arange(self.lanes, dtype=np.uint32)[None]
        first, count = seeds[:, 2:3], seeds[:, 3:]
        # Spare lanes repeat a real trajectory, so they can bring no trouble of their own.
        indices, live = first + jnp.minimum(places, jnp.maximum(count, 1) - 1), places < count
        keys = jax.vmap(jax.random.fold_in, (None, 0))(root, indices.ravel())
        loads, begin = [], 0
        for (engine, blocks), shared, by_block in zip(self.parts, numbers, own, strict=True):
            lanes = slice(begin, begin := begin + blocks * self.lanes)
            by_lane = [jnp.repeat(number, self.lanes, axis=0) for number in by_block]
            state = engine.program.start_many(shared, by_lane, jax.random.key_data(keys[lanes]))
            loads.append((engine.split(state, blocks * self.lanes), live.ravel()[lanes]))
        return self._shards.own(loads)

    def _advance(self, numbers: list[Any], state: Any, course: Array) -> tuple[Any, ...]:
        each = zip(self.parts, numbers, self._shards.opened(state), strict=True)
        loads = [Load(part.engine, shared, *load) for part, shared, load in each]
        states, reports, extra = self._engine.advance(loads, course)
        state = [(new, load.live) for new, load in zip(states, loads, strict=True)]
        return self._shards.own(state), reports, self._shards.own(extra)


def stored(state: Any) -> list[np.ndarray]:
    """A batch's state as plain bytes."""
    leaves = (np.asarray(jaxprs.words(leaf)) for leaf in jax.tree.leaves(state))
    return [leaf.ravel().view(np.uint8) for leaf in leaves]


def restored(leaves: Sequence[np.ndarray], like: Any) -> Any:
    """The inverse of `stored`, given any state of the same batch."""

    def one(data: np.ndarray, model: Array) -> Any:
        words = jaxprs.words(model)
        leaf = jax.device_put(data.view(words.dtype).reshape(words.shape), words.sharding)
        return (
            leaf
            if words is model
            else jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(model))
        )

    return jax.tree.map(one, jax.tree.unflatten(jax.tree.structure(like), leaves), like)
