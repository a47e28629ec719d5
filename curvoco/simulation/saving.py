"""A call's checkpoint: whether it may be resumed, and when progress is saved."""

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from curvoco.base import checks
from curvoco.base.signals import Terminated, defer_signals, trap_sigterm
from curvoco.engine import Hardware, Job, Shift, core_count
from curvoco.engine.cluster import PeerFailed
from curvoco.engine.runner import stored
from curvoco.results import checkpoint as saves
from curvoco.results import storage
from curvoco.results.files import DRAFT_PREFIX
from curvoco.results.locks import hold_lock
from curvoco.results.outcome import SUMS, Outcome
from curvoco.results.progress import Flight, Progress
from curvoco.simulation.identity import calls_back, difference, first_difference

_SECONDS_BETWEEN_SAVES = 3.0
_SHARE_OF_CORES, _SHARE_OF_TIME = 0.02, 0.1  # that saving may take, beside the run


def read_stored_dtype(root: Any) -> str | None:
    """The dtype name of the saves in the checkpoint directory `root`, or None if it has none."""
    outline = saves.read_outline(_resolve_root(root))
    return outline.dtype if outline else None


def _resolve_root(root: Any) -> Path:
    if not isinstance(root, str | os.PathLike) or not os.fspath(root):
        raise TypeError(f"checkpoint must be the path of a folder, got {checks.shown(root)}")
    path = Path(root).expanduser()
    if path.exists() and not path.is_dir():
        raise ValueError(f"checkpoint must be a directory, but {path} is a file")
    return path


class Checkpoint:
    """Making one checks that whatever is in the folder belongs to this call."""

    def __init__(
        self, root: Any, identity: dict[str, Any], jobs: list[Job], hardware: Hardware
    ) -> None:
        self.root, self.hardware, self._identity = _resolve_root(root), hardware, identity
        if job := next((job for job in jobs if calls_back(job.program)), None):
            raise ValueError(
                f"{job.title} calls back into Python, where a checkpoint could not see a change. "
                "Write that function in jax.numpy, or run without checkpoint"
            )
        self.root.mkdir(parents=True, exist_ok=True)
        self._folder = saves.process_folder(self.root, jax.process_index())
        if stamp := saves.stamp_in(self.root):
            self._check_experiment(stamp)
        if stamp := saves.stamp_in(self._folder):
            # The work is cut as it was then, or the batches under way would be lost.
            self.hardware = then = Hardware(*stamp["hardware"])
            if then[:2] != hardware[:2] or stamp["devices"] > hardware.devices:
                raise self._refusal(
                    f"was made on other hardware: {_named(then, stamp['devices'])} there, and "
                    f"{_named(hardware, hardware.devices)} here"
                )

    @contextlib.contextmanager
    def saving(
        self, shifts: list[Shift], outcome: Outcome, share: range
    ) -> Iterator[tuple[Progress, "Saver"]]:
        """The progress so far. It is saved once more on leaving, also by a signal or a peer."""
        stamp = {
            "identity": self._identity,
            "hardware": self.hardware,
            "devices": max(shift.runner.devices for shift in shifts),
            "layout": {
                "engine": outcome.outline.attributes["engines"],
                "the size of the batches": list(map(_layout, shifts)),
            },
        }
        with self._locked() as check_lock:
            chain = saves.last_good(self._folder)
            if chain.damaged:
                raise ValueError(
                    f"the checkpoint file {chain.damaged[0]} is truncated or damaged. Delete it to "
                    "go on from the last good state, which curvoco.load also opens"
                )
            if earlier := saves.stamp_in(self._folder):
                self._check_experiment(earlier)
                if differs := first_difference(earlier["layout"], stamp["layout"]):
                    raise self._refusal(f"was run another way: {differs}")
            for draft in self._folder.glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(draft)
            journal = saves.Journal(self._folder, stamp, outcome.outline, share.start)
            progress = journal.resume(chain.saves, outcome)
            saver = Saver(journal, progress, self.root, check_lock)
            if not chain.saves:
                (self._folder / saves.FINAL_RESULT).unlink(missing_ok=True)  # of deleted saves
                saver.save()  # so that a folder that takes no files is known before any work
            try:
                yield progress, saver
                saver.save_news()
            except (KeyboardInterrupt, SystemExit, PeerFailed):
                if progress.is_whole:
                    saver.save_news()
                raise

    def discard_saves(self) -> None:
        """Delete this process's saves of this call. Call it outside `saving`, which holds the lock.

        In a cluster, every process must have done so before any starts another call in `root`.
        """
        with self._locked():
            if stamp := saves.stamp_in(self._folder):
                self._check_experiment(stamp)
            saves.delete_saves(self._folder)

    def save_result(self, result: xr.Dataset, outcome: Outcome) -> None:
        """Store the call's `result` if the saves alone cannot reproduce it."""
        if SUMS in outcome.per_seed and jax.process_index() == 0:
            with self._locked():
                storage.save(result, self._folder / saves.FINAL_RESULT)

    @contextlib.contextmanager
    def advising(self) -> Iterator[None]:
        """Have SIGTERM save as Ctrl-C does, and have the interrupt say how to resume."""
        is_trapped = False
        try:
            with trap_sigterm() as is_trapped:
                yield
        except KeyboardInterrupt as interrupt:
            if is_trapped and isinstance(interrupt, Terminated):
                signal.raise_signal(signal.SIGTERM)  # the default action, now that the save is done
            advice = f"progress is saved in {self.root}. Run the same again to resume"
            raise type(interrupt)(advice) from None

    def _locked(self) -> contextlib.AbstractContextManager[Callable[[], None]]:
        self._folder.mkdir(exist_ok=True)
        return hold_lock(self._folder / "lock", f"the checkpoint {self.root}")

    def _check_experiment(self, stamp: dict[str, Any]) -> None:
        if differs := difference(stamp["identity"], self._identity):
            raise self._refusal(f"is from another experiment: {differs}")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"the checkpoint {self.root} {reason}. It is left as it is, and curvoco.load opens its "
            "finished part. Name another folder to start afresh"
        )


class Saver:
    def __init__(
        self, journal: saves.Journal, progress: Progress, root: Path, check_lock: Callable[[], None]
    ) -> None:
        self._journal, self._progress, self._root = journal, progress, root
        self._check_lock = check_lock
        self._due = time.monotonic() + _SECONDS_BETWEEN_SAVES
        self._saved = progress.extent()

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save_news()

    def save_news(self) -> None:
        if self._progress.extent() != self._saved:
            self.save()

    @defer_signals()  # after an aborted save, no final one could be made
    def save(self) -> None:
        self._check_lock()
        began, busy = time.monotonic(), time.thread_time()
        self._saved = self._progress.extent()
        flights = {n: self._frozen(f) for n, f in self._progress.flights.items() if f.position[0]}
        try:
            self._journal.save(self._progress, flights)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot save the checkpoint in {self._root} ({error.strerror}). Its last good "
                "state is intact: put that right, then run the same again to resume",
            ) from None
        self._due = began + max(
            _SECONDS_BETWEEN_SAVES,
            (time.thread_time() - busy) / (core_count() * _SHARE_OF_CORES),
            (time.monotonic() - began) / _SHARE_OF_TIME,
        )

    def _frozen(self, flight: Flight) -> Flight:
        """A copy, while its thread plays on. What the tally has past the position is left out."""
        done, state = flight.position
        tally, outline = (
            flight.tally.over(flight.tally.values.copy()),
            self._progress.outcome.outline,
        )
        later = outline.stops(outline.runs[flight.spans[0][0]].horizon) > done
        tally.seeds[:, later] = tally.mean[:, later] = tally.squares[:, later] = 0
        return Flight(flight.spans, tally, (done, stored(state)))


def _layout(shift: Shift) -> list[int]:
    runner = shift.runner
    return [runner.devices, runner.lanes, shift.filled, *(part.blocks for part in runner.parts)]


def _named(hardware: Hardware, devices: int) -> str:
    older = " before Hopper" * (hardware.backend == "gpu" and not hardware.runs_kernels)
    return f"{devices} {hardware.backend} device{'s' * (devices > 1)}{older}"
