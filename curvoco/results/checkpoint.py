"""Checkpoints on disk. Reading one runs no code, and needs nothing of the experiment that wrote it.

Each process has a folder of numbered saves. A save is a NumPy `.npz` archive, whose checksums show
any damage. It holds all the statistics, the batches under way, and the entries of the seeds that
have finished since the save that it builds on. So only a save that is mostly such entries is kept
for good, and of the others the latest two.
"""

import contextlib
import dataclasses
import errno
import json
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from curvoco.base.version import CHECKPOINT_FORMAT
from curvoco.results.dataset import Result, update_provenance
from curvoco.results.files import replacing, sync_directory
from curvoco.results.netcdf import read_netcdf
from curvoco.results.outcome import SUMS, Outcome, Outline, RunOutline, Tally
from curvoco.results.progress import Flight, Progress

FINAL_RESULT = "result.nc"  # in the directory of process 0, once a shared comparator is fitted

_BYTES_WORTH_KEEPING = 2**22
_COMPARATOR_DEPENDENT = ("regret", "stderr", "lower", "upper", "final", "curves")
_SAVES = "[0-9]" * 9 + ".npz"


class Chain(NamedTuple):
    """The saves that make up the last good state in a process's folder."""

    saves: list[Path]
    damaged: list[Path]  # those that do not open, if a later state was lost with them


def process_folder(root: Path, index: int) -> Path:
    return root / f"process-{index}"


def process_folders(root: Path) -> list[Path]:
    named = (f for f in root.glob("process-*") if re.fullmatch("process-(0|[1-9][0-9]*)", f.name))
    found = (folder for folder in named if any(folder.glob(_SAVES)))
    return sorted(found, key=lambda folder: (len(folder.name), folder.name))


def stamp_in(root: Path) -> dict[str, Any] | None:
    """What a save in a checkpoint, or in one process's folder, says of the call that wrote it."""
    for folder in [root, *process_folders(root)]:
        for _, archive in _saves_in(folder, ["stamp"]):
            if archive:
                return _from_json(archive["stamp"])
    return None


def read_outline(root: Path) -> Outline | None:
    """The outline in the first readable save of a checkpoint, or None if there is none."""
    for directory in process_folders(root):
        for _, archive in _saves_in(directory, ["outline"]):
            if archive:
                return _outline_from(_from_json(archive["outline"]))
    return None


def delete_saves(directory: Path) -> None:
    """Delete one process's saves, newest first, so that a crash leaves a valid earlier state."""
    (directory / FINAL_RESULT).unlink(missing_ok=True)
    for path in sorted(directory.glob(_SAVES), reverse=True):
        path.unlink()
        sync_directory(directory)


def last_good(folder: Path) -> Chain:
    chains: dict[int, list[Path]] = {0: []}
    damaged, newest = [], 0
    for path, archive in _saves_in(folder):
        newest = int(path.stem)
        if not archive:
            damaged.append(path)
        elif (base := _from_json(archive["header"])["builds_on"]) in chains:
            chains[newest] = [*chains[base], path]
    return Chain(chains[max(chains)], [] if newest in chains else damaged)


class Journal:
    """One process's saves."""

    def __init__(self, folder: Path, stamp: dict[str, Any], outline: Outline, first: int) -> None:
        """`stamp` identifies the call, and `first` is the first of the process's seeds."""
        self._folder, self._first = folder, first
        self._fixed = {"stamp": _to_json(stamp), "outline": _to_json(_plain_outline(outline))}
        self._number = max((int(path.stem) for path in folder.glob(_SAVES)), default=0)
        self._chain: list[Path] = []  # of the latest state
        self._kept: list[Path] = []
        self._kept_seeds = np.zeros(len(outline.runs), np.int64)

    def resume(self, saves: list[Path], outcome: Outcome) -> Progress:
        progress = _read(saves, outcome)
        self._chain = saves
        for path in saves:
            with np.load(path) as archive:
                if _from_json(archive["header"])["kept"]:
                    self._kept, self._kept_seeds = [*self._kept, path], archive["finished"]
        return progress

    def save(self, progress: Progress, flights: Mapping[int, Flight]) -> None:
        """Write the progress with some of its flights, whose states are lists of arrays."""
        finished, before = progress.finished(), self._kept_seeds
        new = np.column_stack([np.arange(len(before)), self._first + before, finished - before])
        new = new[new[:, 2] > 0]
        spans = np.concatenate([new, *(np.array(flight.spans) for flight in flights.values())])
        arrays: dict[str, Any] = self._fixed | {
            "finished": finished,
            "tallied": progress.outcome.tallied,
        }
        arrays |= {"spans": spans, **progress.outcome.extract(spans)}
        for number, flight in flights.items():
            arrays[f"flight-{number}-spans"] = np.array(flight.spans)
            arrays[f"flight-{number}-tally"] = flight.tally.values
            arrays |= {f"flight-{number}-{i}": x for i, x in enumerate(flight.position[1])}
        entries = sum(arrays[name].nbytes for name in progress.outcome.per_seed)
        lasting = entries * new[:, 2].sum() / max(1, spans[:, 2].sum())
        kept = lasting > max(_BYTES_WORTH_KEEPING, sum(a.nbytes for a in arrays.values()) / 4)
        header = {
            "builds_on": int(self._kept[-1].stem) if self._kept else 0,
            "kept": bool(kept),
            "merged": progress.merged,
            "members": len(arrays) + 2,
            "flights": [(n, f.position[0], len(f.position[1])) for n, f in flights.items()],
        }
        self._number += 1
        path = self._folder / f"{self._number:09}.npz"
        with replacing(path) as draft:
            np.savez(draft, format=CHECKPOINT_FORMAT, header=_to_json(header), **arrays)
        earlier, self._chain = self._chain, [*self._kept, path]
        if kept:
            self._kept, self._kept_seeds = self._chain, finished
        for outdated in set(self._folder.glob(_SAVES)) - {*earlier, *self._chain}:
            with contextlib.suppress(PermissionError):  # a reader on Windows; the next save retries
                outdated.unlink()


def load_checkpoint(root: Path) -> xr.Dataset:
    """The finished part of a checkpoint, over all the processes that have saved there."""
    folders = process_folders(root)
    chains = list(map(last_good, folders))
    if not chains:
        raise ValueError(f"{root} is a folder, and holds no checkpoint")
    if len({json.dumps(stamp["identity"]) for stamp in map(stamp_in, folders) if stamp}) > 1:
        raise ValueError(f"the processes' folders in {root} are from different experiments")
    if (final_result := process_folder(root, 0) / FINAL_RESULT).exists():
        result = read_netcdf(final_result)
        finished = result.sizes["seed"] * (result["round"] <= result["horizon"])
        return result.assign(finished=finished.transpose(*result["regret"].dims))
    damaged = ", ".join(str(path) for chain in chains for path in chain.damaged)
    if not any(chain.saves for chain in chains):
        raise ValueError(f"no save of the checkpoint {root} opens. Damaged: {damaged or 'none'}")
    if damaged:
        message = f"{damaged} is truncated or damaged, so this is the last good state before it"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    outline = read_outline(root)
    assert outline is not None  # a save has opened
    outcome = Outcome(outline)
    for chain in chains:
        try:
            progress = _read(chain.saves, outcome)
        except FileNotFoundError:  # the run has moved on, but the saves before the last one stay
            progress = _read(chain.saves[:-1], outcome)
        for flight in progress.flights.values():
            outcome.merge_blocks(flight.spans, flight.tally)
    result = Result(outcome, partial=True).filled()
    return _separate_clean_regret(result, outcome) if SUMS in outcome.per_seed else result


def _separate_clean_regret(result: xr.Dataset, outcome: Outcome) -> xr.Dataset:
    """Move the statistics of runs whose shared comparator is not fitted to `clean_*` variables."""
    grid = tuple(outcome.outline.grid)
    sums = outcome.per_seed[SUMS]  # NaN throughout for a run with a comparator of its own
    is_shared = xr.DataArray(~np.isnan(sums).all(tuple(range(len(grid), sums.ndim))), dims=grid)
    for name in _COMPARATOR_DEPENDENT:
        if name in result:
            result[f"clean_{name}"] = result[name].where(is_shared)
            result[name] = result[name].where(~is_shared)
    if "overfit" in result:
        result["overfit"] = result["overfit"].where(~is_shared)
    message = (
        "regret is NaN, because its comparator is fitted to all the seeds when the call ends. "
        "clean_regret is against the best point for the clean losses; repeat the call for the "
        "pseudo-regret"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    update_provenance(result)
    return result


def _read(saves: list[Path], outcome: Outcome) -> Progress:
    """Add a chain's seeds to an outcome."""
    progress = Progress(outcome)
    for path in saves:
        with np.load(path) as archive:
            outcome.insert(archive["spans"], archive)
            if path == saves[-1]:
                outcome.merge_tallied(archive["tallied"])
                header = _from_json(archive["header"])
                progress = Progress(
                    outcome, header["merged"], dict(_flights(header, archive, outcome))
                )
    return progress


def _flights(
    header: dict[str, Any], archive: Any, outcome: Outcome
) -> Iterator[tuple[int, Flight]]:
    for number, done, leaves in header["flights"]:
        spans, tally = (archive[f"flight-{number}-{name}"] for name in ("spans", "tally"))
        state = [archive[f"flight-{number}-{i}"] for i in range(leaves)]
        yield (
            number,
            Flight(spans.tolist(), Tally(tally, len(outcome.outline.measures)), (done, state)),
        )


def _saves_in(folder: Path, names: list[str] | None = None) -> Iterator[tuple[Path, Any]]:
    for path in sorted(folder.glob(_SAVES)):
        with contextlib.suppress(FileNotFoundError):  # a run that is going on has replaced it
            yield path, _opened(path, names)


def _opened(path: Path, names: list[str] | None) -> dict[str, np.ndarray] | None:
    """Some members of a save, by default its header once all are checked. None if it is damaged."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            version = int(archive["format"])
            if version <= CHECKPOINT_FORMAT:
                if names:
                    return {name: archive[name] for name in names}
                whole = len(archive) == _from_json(archive["header"])["members"]
                return (
                    {"header": archive["header"]}
                    if whole and not zipfile.ZipFile(file).testzip()
                    else None
                )
    except Exception as error:  # a damaged archive raises nearly anything
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (
            None,
            errno.EINVAL,
        ):
            raise
        return None
    raise ValueError(
        f"{path} has checkpoint format {version}, and this release reads up to "
        f"{CHECKPOINT_FORMAT}. Upgrade curvoco"
    )


def _to_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _from_json(text: np.ndarray) -> Any:
    return json.loads(text.tobytes())


def _plain_outline(outline: Outline) -> dict[str, Any]:
    coordinates = {
        name: (dim, labels.tolist(), labels.dtype.str)
        for name, (dim, labels) in outline.coordinates.items()
    }
    fields = {field.name: getattr(outline, field.name) for field in dataclasses.fields(outline)}
    return fields | {"coordinates": coordinates, "recorded": outline.recorded.tolist()}


def _outline_from(plain: dict[str, Any]) -> Outline:
    rebuilt: dict[str, Any] = {
        "coordinates": {
            name: (dim, np.array(labels, dtype))
            for name, (dim, labels, dtype) in plain["coordinates"].items()
        },
        "recorded": np.array(plain["recorded"], np.int32),
        "runs": [RunOutline(*run) for run in plain["runs"]],
    }
    return Outline(**plain | rebuilt)
