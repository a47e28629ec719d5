"""Cut runs into batches of seeds, in an order that depends only on the job and the hardware."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from curvoco.base import checks, jaxprs
from curvoco.engine import sizing
from curvoco.engine.caches import cache_by_program
from curvoco.engine.choice import choose
from curvoco.engine.hardware import Hardware
from curvoco.engine.program import Program
from curvoco.engine.runner import Part, Position, Runner

_MAX_CARRIED = 64  # entries of a number that may differ between the blocks of a batch
_MAX_LANES_SIDE_BY_SIDE = 2**16
_MAX_WORK_SIDE_BY_SIDE = 40_000  # which bounds the length of one kernel


class Job(NamedTuple):
    """One run: a program with its numbers."""

    title: str
    program: Program
    numbers: list[Any]
    rounds: int


class Block(NamedTuple):
    job: int
    first: int
    seeds: int  # 0 in a block that only fills up a batch


@dataclasses.dataclass(frozen=True)
class Batch:
    runner: Runner
    rounds: int
    blocks: list[Block]  # in the runner's order
    numbers: list[list[Any]]  # for each part
    own: list[list[Any]]  # for each part, the carried numbers by block
    skipped: int = 0  # the trajectories before the one that the blocks call 0

    def start(self, seed: int) -> Position:
        spans = np.array(self.blocks)[:, 1:] + [self.skipped, 0]
        return self.runner.start(self.numbers, self.own, seed, spans)


@dataclasses.dataclass(frozen=True)
class Shift:
    """Jobs with one horizon that share compiled code."""

    runner: Runner
    rounds: int
    filled: int  # the seeds in a full block
    members: list[list[int]]  # for each part, its jobs
    mixed: bool  # whether a batch may hold several jobs of a part
    # For a later installment of seeds: how many came before, and the jobs that need no more.
    skipped: int = 0
    done: frozenset[int] = frozenset()

    def is_one_batch(self, seeds: range) -> bool:
        jobs, seats = len(self.members[0]), self.runner.devices * self.runner.parts[0].blocks
        return (self.mixed or jobs == 1) and jobs * len(seeds[:: self.filled]) <= seats

    def batches(self, jobs: Sequence[Job], seeds: range) -> Iterator[Batch]:
        runner = self.runner
        for members in [self.members] if self.mixed else [[[job]] for job in self.members[0]]:
            waiting = [[job for job in own if job not in self.done] for own in members]
            if not any(waiting):
                continue
            numbers = [runner.placed(jobs[own[0]].numbers) for own in members]
            queues = [_blocks(own, seeds, self.filled) for own in waiting]
            while batch := self._next(jobs, members, numbers, queues):
                yield batch

    def _next(
        self, jobs: Sequence[Job], members: list[list[int]], numbers: Any, queues: list[Any]
    ) -> Batch | None:
        by_device: list[list[Block]] = [[] for _ in range(self.runner.devices)]
        own = []
        for part, queue, (first_job, *_) in zip(self.runner.parts, queues, members, strict=True):
            filler = Block(first_job, 0, 0)
            blocks = [next(queue, filler) for _ in range(self.runner.devices * part.blocks)]
            carried = part.engine.program.carried
            own.append([np.stack([jobs[b.job].numbers[i] for b in blocks]) for i in carried])
            for device, seated in enumerate(by_device):
                seated += blocks[device * part.blocks : (device + 1) * part.blocks]
        blocks = list(itertools.chain(*by_device))
        if not any(block.seeds for block in blocks):
            return None
        return Batch(self.runner, self.rounds, blocks, numbers, own, self.skipped)


def _blocks(jobs: list[int], seeds: range, filled: int) -> Iterator[Block]:
    return (Block(job, at, min(filled, seeds.stop - at)) for job in jobs for at in seeds[::filled])


def schedule(
    jobs: Sequence[Job],
    engine_name: str,
    seeds: int,
    share: int,
    hardware: Hardware,
    failures: dict[Program, str],
) -> list[Shift]:
    """The shifts of a process that plays at most `share` of each job's seeds."""
    groups: dict[Program, dict[int, list[int]]] = collections.defaultdict(dict)
    for i, job in enumerate(jobs):
        groups[job.program].setdefault(job.rounds, []).append(i)
    shifts = []
    for program, by_rounds in groups.items():
        runs, longest = sum(map(len, by_rounds.values())), max(by_rounds)
        for rounds, members in by_rounds.items():
            mixed = not hardware.on_cpu and sizing.leaves_room(program, share, hardware)
            carried = _differing([jobs[i].numbers for i in members]) if mixed else None
            played = program.carrying(carried) if carried else program
            with checks.naming(jobs[members[0]].title):
                engine = choose(engine_name, played, runs * seeds, longest, hardware, failures)
            if hardware.on_cpu:
                size = sizing.on_cpu(engine, seeds, share, longest, runs, hardware)
            else:
                together = 1 if carried is None else len(members)
                size = sizing.on_accelerator(played, share, together, hardware)
            runner = runner_for((Part(engine, size.blocks),), size.lanes, size.devices, hardware)
            shifts.append(Shift(runner, rounds, size.filled, [members], carried is not None))
    return _side_by_side(shifts) if hardware.runs_kernels else shifts


def _differing(numbers: list[list[Any]]) -> tuple[int, ...] | None:
    """Which numbers differ between some jobs, or None if a trajectory cannot carry them."""
    differing = []
    for i, (first, *rest) in enumerate(zip(*numbers, strict=True)):
        plain = np.asarray(jaxprs.words(first)).tobytes() if rest else None
        if any(n is not first and np.asarray(jaxprs.words(n)).tobytes() != plain for n in rest):
            if first.size > _MAX_CARRIED or jaxprs.is_key(first):
                return None
            differing.append(i)
    return tuple(differing)


def _side_by_side(shifts: list[Shift]) -> list[Shift]:
    """Put kernels that leave the card idle into one launch."""
    joined: list[Shift] = []
    for shift in shifts:
        host = next((i for i, other in enumerate(joined) if _fit(other, shift)), None)
        if host is None:
            joined.append(shift)
            continue
        old, new = joined[host].runner, shift.runner
        runner = runner_for((*old.parts, *new.parts), old.lanes, old.devices, old.hardware)
        members = joined[host].members + shift.members
        joined[host] = dataclasses.replace(shift, runner=runner, members=members)
    return joined


def _fit(first: Shift, second: Shift) -> bool:
    def form(shift: Shift) -> tuple[Any, ...]:
        reports = jax.tree.flatten(shift.runner.parts[0].engine.program.report_type)
        return shift.rounds, shift.filled, shift.runner.lanes, shift.runner.devices, reports

    parts, runner = [*first.runner.parts, *second.runner.parts], first.runner
    return (
        all(part.engine.name == "kernel" for part in parts)
        and first.mixed
        and second.mixed
        and runner.lanes * sum(part.blocks for part in parts) <= _MAX_LANES_SIDE_BY_SIDE
        and sum(part.engine.work for part in parts) <= _MAX_WORK_SIDE_BY_SIDE
        and form(first) == form(second)
    )


runner_for = cache_by_program(Runner)
