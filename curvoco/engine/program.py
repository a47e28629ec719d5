"""A traced program, which is all that an engine sees."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from curvoco.base import jaxprs
from curvoco.base.loop_guards import guard_loops
from curvoco.engine.caches import cache_by_program
from curvoco.engine.lapack import on_one_core

INDEX = jax.ShapeDtypeStruct((), np.int32)
KEY_WORDS = jax.ShapeDtypeStruct((2,), np.uint32)
KEY_IMPL = "threefry2x32"  # the only generator whose stream is the same on every device


class Extent(NamedTuple):
    equations: int
    entries: int  # of all the arrays that they make


@dataclasses.dataclass(frozen=True)
class Program:
    """A process as three jaxprs, each of which takes the process's numbers first.

    Programs that compute the same under the same JAX settings are equal, and share compiled code.
    """

    fingerprint: Hashable = dataclasses.field(repr=False)
    settings: Hashable = dataclasses.field(repr=False)
    start: Any = dataclasses.field(compare=False)
    step: Any = dataclasses.field(compare=False)
    report: Any = dataclasses.field(compare=False)
    report_type: Any = dataclasses.field(compare=False)
    carried: tuple[int, ...] = ()  # the numbers that may differ between trajectories

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.fingerprint, self.settings))

    @property
    def number_types(self) -> list[Any]:
        return _types(self.start.in_avals[:-1])

    @property
    def state_types(self) -> list[Any]:
        return _types(self.start.out_avals)

    @functools.cached_property
    def state_size(self) -> int:
        return sum(leaf.size for leaf in self.start.out_avals)

    @functools.cached_property
    def varying(self) -> list[bool]:
        """Which leaves of the state differ between seeds. The others are computed only once."""
        shared = [False] * len(self.number_types)
        own = [i in self.carried for i in range(len(shared))]
        varying, before = jaxprs.depends(self.start, [*own, True]), None
        while varying != before:
            before, reached = varying, jaxprs.depends(self.step, [*shared, *varying, False])
            varying = [old or new for old, new in zip(before, reached, strict=True)]
        return varying

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether the reports differ between seeds."""
        return any(jaxprs.depends(self.report, [False] * len(self.number_types) + self.varying))

    @functools.cached_property
    def extent(self) -> Extent:
        """Of a round and a report, with the body of each loop counted once."""
        plain = [e for jaxpr in (self.step, self.report) for e in jaxprs.plain_equations(jaxpr)]
        return Extent(len(plain), sum(getattr(v.aval, "size", 0) for e in plain for v in e.outvars))

    @property
    def seed_axes(self) -> list[int | None]:
        return [0 if varies else None for varies in self.varying]

    @functools.cached_property
    def bytes_per_seed(self) -> int:
        """The state of one trajectory, and the largest array that it alone makes on the way."""
        made = (out.aval for equation, _ in self._per_seed() for out in equation.outvars)
        state = sum(map(jaxprs.size_in_bytes, self.start.out_avals))
        return state + max(map(jaxprs.size_in_bytes, made), default=0)

    @functools.cached_property
    def constant_bytes(self) -> int:
        """The size of the arrays that the jaxprs embed, which compiled code holds copies of."""
        parts = self.start, self.step, self.report
        constants = (value for jaxpr in parts for value in jaxprs.collect_constants(jaxpr))
        return sum(map(jaxprs.size_in_bytes, constants))

    @functools.cached_property
    def guarded(self) -> "Program":
        """The same program, with a step and a report that terminate under `jax.vmap`."""
        step, report = guard_loops(self.step), guard_loops(self.report)
        return dataclasses.replace(self, step=step, report=report)

    def _per_seed(self) -> Iterator[tuple[Any, list[bool]]]:
        own = [i in self.carried for i in range(len(self.number_types))]
        yield from jaxprs.dependents(self.start, [*own, True])
        yield from jaxprs.dependents(self.step, [*own, *self.varying, False])
        yield from jaxprs.dependents(self.report, [*own, *self.varying])

    @cache_by_program
    def carrying(self, carried: tuple[int, ...]) -> "Program":
        """The same program with some numbers kept in the state, where each seed has its own."""
        kept = len(self.state_types)

        def start(numbers: list[Array], key: Array) -> list[Array]:
            return [*jaxprs.as_function(self.start)(*numbers, key), *(numbers[i] for i in carried)]

        def call(jaxpr: Any, numbers: list[Array], state: list[Array], *t: Array) -> list[Array]:
            numbers = _replaced(numbers, carried, state[kept:])
            return jaxprs.as_function(jaxpr)(*numbers, *state[:kept], *t)

        def step(numbers: list[Array], state: list[Array], t: Array) -> list[Array]:
            return [*call(self.step, numbers, state, t), *state[kept:]]

        started, state = jaxprs.trace(start, self.number_types, KEY_WORDS)
        stepped, _ = jaxprs.trace(step, self.number_types, state, INDEX)
        reported, _ = jaxprs.trace(functools.partial(call, self.report), self.number_types, state)
        return dataclasses.replace(
            self, start=started, step=stepped, report=reported, carried=carried
        )

    def start_many(self, numbers: list[Array], own: list[Array], keys: Array) -> list[Array]:
        """The first states for the words of some keys, with the carried numbers of each."""
        start_one = jaxprs.as_function(guard_loops(self.start))

        def start(own: list[Array], key: Array) -> list[Array]:
            return start_one(*_replaced(numbers, self.carried, own), key)

        return on_one_core(jax.vmap(start, out_axes=self.seed_axes), self.start)(own, keys)

    def play(
        self, numbers: list[Array], state: list[Array], done: Array, stop: Array
    ) -> list[Array]:
        """Play rounds `done + 1` to `stop` of one trajectory."""
        step = jaxprs.as_function(self.step)
        return lax.fori_loop(done + 1, stop + 1, lambda t, state: step(*numbers, *state, t), state)


def _replaced(numbers: list[Array], places: tuple[int, ...], others: list[Array]) -> list[Array]:
    changes = dict(zip(places, others, strict=True))
    return [changes.get(i, number) for i, number in enumerate(numbers)]


def _types(avals: list[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
