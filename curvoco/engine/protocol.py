"""What a runner asks of an engine, and the part of the answer that XLA's engines share."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.engine.program import Program


class Course:
    """The rounds of one call, in legs that end at stops, but perhaps for the last. One array."""

    DONE, LEGS, STOPS, FIRST_END = range(4)

    @staticmethod
    def of(done: int, ends: np.ndarray, stops: int, slots: int) -> np.ndarray:
        course = np.zeros(Course.FIRST_END + slots, np.int32)
        course[: Course.FIRST_END] = done, len(ends), stops
        course[Course.FIRST_END :][: len(ends)] = ends
        return course

    @staticmethod
    def slots(course: Array) -> int:
        return len(course) - Course.FIRST_END


class Load(NamedTuple):
    """Trajectories of one program on one device."""

    engine: "Engine"
    numbers: list[Array]
    state: Any
    live: Array  # for each lane, whether anyone will look at it


class Engine(Protocol):
    """A program's rounds and reports for many seeds, in a layout of the engine's choosing."""

    name: str
    program: Program
    work: int  # roughly, the arithmetic operations in one round of one trajectory
    compiler_options: dict[str, Any]
    pauses_anywhere: bool  # whether not even the rounding depends on where a call ends

    def split(self, state: list[Array], lanes: int) -> Any:
        """From arrays with seeds first (in the leaves that vary) to the engine's layout."""

    def advance(self, loads: Sequence[Load], course: Array) -> tuple[list[Any], list[Array], Any]:
        """Play the course: each load's state, the reports as `[leg, ..., lane]`, and a by-product.

        The by-product is of no use, but must be an output of the compiled function.
        """


class LoopEngine(abc.ABC):
    """An engine that leaves the loops to XLA, and plays one program at a time."""

    program: Program
    block_size: int  # the number of seeds that run best together on a CPU core
    vector_lanes: int  # the fewest seeds for which the compiler uses vector instructions

    @abc.abstractmethod
    def play(self, numbers: list[Array], state: Any, done: Array, stop: Array, lanes: int) -> Any:
        """Play rounds `done + 1` to `stop`."""

    @abc.abstractmethod
    def report(self, numbers: list[Array], state: Any, lanes: int) -> list[Array]:
        """The leaves of the report, with seeds last."""

    def advance(self, loads: Sequence[Load], course: Array) -> tuple[list[Any], list[Array], Any]:
        ((_, numbers, state, live),) = loads
        state, reports = self.legs(len(live), numbers, state, course)
        return [state], reports, None

    def legs(
        self, lanes: int, numbers: list[Array], state: Any, course: Array
    ) -> tuple[Any, list[Array]]:
        def leg(i: Array, carry: tuple[Any, Array, list[Array]]) -> tuple[Any, Array, list[Array]]:
            state, done, slots = carry
            stop = course[Course.FIRST_END + i]
            state = self.play(numbers, state, done, stop, lanes)
            blank = [jnp.zeros_like(slot[0]) for slot in slots]
            # A report may take a solver, so none is made where a call merely ends.
            made = lax.cond(
                i < course[Course.STOPS], lambda: self.report(numbers, state, lanes), lambda: blank
            )
            reports = zip(slots, made, strict=True)
            return state, stop, [lax.dynamic_update_index_in_dim(*pair, i, 0) for pair in reports]

        types = jax.tree.leaves(self.program.report_type)
        slots = [jnp.zeros((Course.slots(course), *t.shape, lanes), t.dtype) for t in types]
        first = state, course[Course.DONE], slots
        state, _, slots = lax.fori_loop(np.int32(0), course[Course.LEGS], leg, first)
        return state, slots
