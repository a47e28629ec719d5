"""Play one process's share of the seeds, batch by batch, on every core and device."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from tqdm import tqdm

from curvoco.base import checks
from curvoco.engine import Batch, Job, Position, Shift, Tracer, in_order
from curvoco.engine.runner import restored
from curvoco.game.validation import ValidationCache, validate_game
from curvoco.results.outcome import Tally
from curvoco.results.progress import Flight, Progress
from curvoco.results.schema import validate_measure_names
from curvoco.simulation.plan import Plan
from curvoco.simulation.tallying import take

MAX_STATE_BYTES = 2 * 2**30


def prepare(plan: Plan, reserved: Iterable[str] = ()) -> list[Job]:
    """Trace every game, so that any mistake in any of them is reported before compiling starts."""
    tracer, jobs = Tracer(plan.dtype), []
    for run in plan.runs:
        with checks.naming(run.title):
            jobs.append(Job(run.title, *tracer(run.game), run.game.rounds))
            size = jobs[-1].program.state_size * plan.dtype.itemsize
            if size > MAX_STATE_BYTES:
                raise ValueError(
                    f"the state of one trajectory would take {size / 2**30:,.1f} GiB, and the "
                    f"limit is {MAX_STATE_BYTES // 2**30} GiB. Lower the dimension"
                )
    if len({job.program.report_type.notion for job in jobs}) > 1:
        raise ValueError(
            "the swept environments default to different notions of regret; set regret"
        )
    taken = {*reserved, *plan.grid, *(name for axis in plan.axes for name in axis.coordinates())}
    for program in {job.program for job in jobs}:
        validate_measure_names(program.report_type.measures, taken)
    return jobs


def validate_games(plan: Plan) -> None:
    """Test what the regret assumes of a user's input. `prepare` comes first, for its messages."""
    cache = ValidationCache()
    for run in plan.runs:
        with checks.naming(run.title):
            validate_game(run.game, plan.dtype, cache)


def execute(
    jobs: list[Job],
    shifts: list[Shift],
    seed: int,
    share: range,
    progress: Progress,
    workers: int,
    chores: Callable[[], None],
    bar: tqdm,
) -> None:
    """Go on from `progress` to the end. It is fit to be saved whenever `chores` is called."""
    outcome = progress.outcome

    def flights() -> Iterator[tuple[Batch, Flight]]:
        batches = enumerate(batch for shift in shifts for batch in shift.batches(jobs, share))
        for number, batch in itertools.islice(batches, progress.merged, None):
            stops, measures = outcome.outline.stops(batch.rounds), outcome.outline.measures
            tally = Tally.empty(len(stops), len(measures), len(batch.blocks))
            yield batch, progress.flights.setdefault(number, Flight(batch.blocks, tally))

    def play(task: tuple[Batch, Flight], is_abandoned: Callable[[], bool | None]) -> None:
        batch, flight = task
        (done, saved), seeds = flight.position, sum(block.seeds for block in batch.blocks)
        if done == batch.rounds:
            return
        position = batch.start(seed)
        if done:
            position = Position(done, restored(saved, like=position.state))
        for chunk in batch.runner.run(batch.numbers, position, outcome.outline.stops(batch.rounds)):
            if is_abandoned():
                break
            take(chunk, batch, flight.tally, outcome)
            over = chunk.position.done == batch.rounds
            flight.position = (batch.rounds, None) if over else chunk.position
            bar.update(seeds * chunk.rounds)

    with in_order(play, flights(), workers, chores) as landed:
        # Batches are merged in their order, so the mean does not depend on which core was faster.
        for _ in landed:
            progress.merge_next()
