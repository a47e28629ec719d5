"""Compile a schedule, with `vmap` in place of each engine that fails.

A kernel can compile and still be wrong, so each is first compared with `vmap` on its device.
"""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from curvoco.base import jaxprs
from curvoco.base.fallback import format_error, warn_of_fallback
from curvoco.engine.choice import vmap_engine
from curvoco.engine.cores import in_order
from curvoco.engine.hardware import Hardware, core_count
from curvoco.engine.program import Program
from curvoco.engine.runner import Part, Runner
from curvoco.engine.schedule import Batch, Job, Shift, runner_for, schedule

# Two calls, so that the state passes through memory, and long enough for a coin's third word.
_CALLS = ([1, 2, 5], [12, 33, 70])
_LANES = 256

# Whether, for a job and after some rounds, the reports of a kernel pass for those expected.
type Judge = Callable[[int, int, Any, Any], bool]

_trusted: weakref.WeakSet[Runner] = weakref.WeakSet()


def trusted_schedule(
    jobs: Sequence[Job],
    engine_name: str,
    seeds: int,
    share: int,
    hardware: Hardware,
    agree: Judge,
    chores: Callable[[], None],
) -> list[Shift]:
    """The schedule, compiled. A fallback to `vmap` warns, and a named engine's failure raises."""
    failures: dict[Program, str] = {}
    while True:
        # The engines' own array code relies on both defaults. Traced programs are not affected.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            shifts = schedule(jobs, engine_name, seeds, share, hardware, failures)
            new_failures = _find_failures(shifts, jobs, share, agree, chores)
        if not new_failures:
            break
        failures |= new_failures
    titles = {
        shift.runner.parts[0].engine.program: jobs[shift.members[0][0]].title for shift in shifts
    }
    for program, reason in failures.items():
        warn_of_fallback(f"{titles[program]} runs on the slower engine 'vmap': {reason}")
    return shifts


def _find_failures(
    shifts: list[Shift], jobs: Sequence[Job], share: int, agree: Judge, chores: Callable[[], None]
) -> dict[Program, str]:
    """The programs whose engines do not compile or disagree with `vmap`, with the reasons."""
    kernels = [s for s in shifts if _is_kernel(s.runner) and s.runner not in _trusted]
    references = [reference for shift in kernels for reference in _references(shift.runner)]
    failures = _compile_all([*(shift.runner for shift in shifts), *references], chores)
    for shift in kernels:
        chores()
        if shift.runner.is_compiled:
            disagreements = _compare(next(shift.batches(jobs, range(share))), agree)
            failures |= disagreements
            if not disagreements:
                _trusted.add(shift.runner)
    return failures


def _compile_all(runners: Iterable[Runner], chores: Callable[[], None]) -> dict[Program, str]:
    """Compile on every core, and return the failures. An error of `vmap` is raised."""
    failures: dict[Program, str] = {}

    @contextlib.contextmanager
    def record_failure(runner: Runner) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (name := runner.parts[0].engine.name) == "vmap":
                raise
            for engine, _ in runner.parts:
                failures[engine.program] = f"{name!r} does not compile ({format_error(error)})"

    def tasks() -> Iterator[tuple[Runner, Callable[[], None]]]:
        for runner in ordered:
            with record_failure(runner):
                for finish in runner.compilations():
                    yield runner, finish

    def compile_one(task: tuple[Runner, Callable[[], None]], _: Any) -> None:
        with record_failure(task[0]):
            task[1]()

    waiting = dict.fromkeys(runner for runner in runners if not runner.is_compiled)
    # The slowest to compile goes first, so that the others fit beside it.
    ordered = sorted(waiting, key=lambda runner: -runner.work / runner.lanes)
    if ordered:
        with in_order(compile_one, tasks(), core_count(), chores) as compiled:
            collections.deque(compiled, maxlen=0)
    return failures


def _is_kernel(runner: Runner) -> bool:
    return runner.parts[0].engine.name == "kernel"


def _references(runner: Runner) -> list[Runner]:
    """For each part of a kernel, `vmap` for the first seeds of each of its blocks."""
    blocks = runner.devices * max(part.blocks for part in runner.parts)
    lanes = max(1, min(runner.lanes, _LANES, 16 * _LANES // blocks))
    parts = [Part(vmap_engine(e.program, None), runner.devices * n) for e, n in runner.parts]
    return [runner_for((part,), lanes, 1, runner.hardware) for part in parts]


def _compare(batch: Batch, agree: Judge) -> dict[Program, str]:
    runner, found = batch.runner, {}
    references = _references(runner)
    blocks = [block._replace(seeds=min(block.seeds, references[0].lanes)) for block in batch.blocks]
    played = _reports(dataclasses.replace(batch, blocks=blocks))
    seats = np.tile(
        [i for i, p in enumerate(runner.parts) for _ in range(p.blocks)], runner.devices
    )
    for i, reference in enumerate(references):
        mine = np.flatnonzero(seats == i)
        numbers = [n if jaxprs.is_key(n) else np.asarray(n) for n in batch.numbers[i]]
        same = Batch(
            reference, batch.rounds, [blocks[at] for at in mine], [numbers], [batch.own[i]]
        )
        rounds, cases = min(batch.rounds, _CALLS[-1][-1]), zip(mine, _reports(same), strict=True)
        if not all(agree(blocks[at].job, rounds, played[at], wanted) for at, wanted in cases):
            found[runner.parts[i].engine.program] = "a short run on 'kernel' differs from 'vmap'"
    return found


def _reports(batch: Batch) -> list[Any]:
    """For each block its reports, with leaves `[stop, ..., seed]`."""
    position, lanes, chunks = batch.start(seed=0), batch.runner.lanes, []
    wanted = np.concatenate([i * lanes + np.arange(b.seeds) for i, b in enumerate(batch.blocks)])
    for stops in _CALLS:
        for chunk in batch.runner.run(
            batch.numbers, position, np.unique(np.minimum(stops, batch.rounds))
        ):
            position, passed = chunk.position, chunk.stops.stop - chunk.stops.start
            if passed:
                leaves = jax.tree.leaves(chunk.reports)
                chunks.append(
                    [np.asarray(_first_slots(leaf))[:passed, ..., wanted] for leaf in leaves]
                )
    ends = np.cumsum([block.seeds for block in batch.blocks])[:-1]
    by_leaf = [np.split(np.concatenate(leaf), ends, axis=-1) for leaf in zip(*chunks, strict=True)]
    structure = jax.tree.structure(chunk.reports)
    return [jax.tree.unflatten(structure, leaves) for leaves in zip(*by_leaf, strict=True)]


@jax.jit
def _first_slots(leaf: jax.Array) -> jax.Array:
    return leaf[: max(map(len, _CALLS))]
