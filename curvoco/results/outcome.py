"""Statistics over seeds, gathered block by block in float64, and the entries for every seed."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

MARKS = 4  # the numbers at the end of a tally, which are not by stop
SUMS, CLEAN = "shared sums", "shared clean"  # by seed, until a shared comparator is found from them


class RunOutline(NamedTuple):
    """One learner at one point of a sweep."""

    place: list[int | None]  # in the grid; None along an axis that does not concern it
    horizon: int
    reach: float  # the size of a decision's coordinates
    game_id: int = 0  # a digest of the environment, domain and comparator; 0 if unknown

    @property
    def where(self) -> tuple[Any, ...]:
        return tuple(slice(None) if at is None else at for at in self.place)


@dataclasses.dataclass(frozen=True)
class Outline:
    """All of a result but its measurements."""

    grid: dict[str, int]  # the learners and the swept dimensions, with their lengths
    coordinates: dict[str, tuple[str, np.ndarray]]
    recorded: np.ndarray
    seeds: int
    dtype: str
    per_seed: dict[str, tuple[int, ...]]  # each variable's shape for one seed of one run
    runs: list[RunOutline]
    attributes: dict[str, Any]
    # Other means over seeds, by stop. Checkpoints of format 1 have none.
    measures: Sequence[str] = ()

    def stops(self, horizon: int) -> np.ndarray:
        """The rounds at which a run is looked at: those recorded, and always the last."""
        return np.append(self.recorded[self.recorded < horizon], np.int32(horizon))

    def reached(self, horizon: int) -> int:
        """How many of the recorded rounds are within a horizon."""
        # With a Python int, NumPy would copy `recorded` to int64 on every call.
        return int(np.searchsorted(self.recorded, np.int32(horizon), side="right"))

    def rounding(self, run: RunOutline, tally: "Tally") -> np.ndarray:
        """How far the rounding of decisions may have moved a regret, by stop."""
        if "rounding" in self.measures:
            return tally.measures[self.measures.index("rounding")]
        # Stored checkpoints may lack the measure.
        return np.finfo(self.dtype).eps * tally.max_gradient * run.reach * self.stops(run.horizon)


class Tally:
    """What some seeds have shown at each stop, as views of one array that is easily stored.

    Leading axes of that array make it the tallies of several blocks.
    """

    def __init__(self, values: np.ndarray, measures: int) -> None:
        self.values, stops = values, (values.shape[-1] - MARKS) // (3 + measures)
        self.measures = values[..., 3 * stops : -MARKS].reshape(*values.shape[:-1], measures, stops)
        # `squares` is the sum of squared deviations from the mean.
        self.seeds, self.mean, self.squares = (
            values[..., i * stops : (i + 1) * stops] for i in range(3)
        )
        self.non_finite, self.infeasible, self.lipschitz, self.max_gradient = (
            values[..., i] for i in range(-MARKS, 0)
        )

    @classmethod
    def empty(cls, stops: int, measures: int, blocks: int) -> "Tally":
        return cls(np.zeros((blocks, (3 + measures) * stops + MARKS)), measures)

    def over(self, values: np.ndarray) -> "Tally":
        """Another tally with the same measures."""
        return Tally(values, self.measures.shape[-2])

    def merge(self, other: "Tally") -> None:
        """The pairwise update of Chan, Golub and LeVeque, which loses no digits to cancellation."""
        share = other.seeds / np.maximum(self.seeds + other.seeds, 1)
        with np.errstate(invalid="ignore", over="ignore"):
            gap = other.mean - self.mean
            self.mean += gap * share
            self.measures += (other.measures - self.measures) * share
            self.squares += other.squares + (gap * self.seeds) * (gap * share)
        self.seeds += other.seeds
        self.non_finite += other.non_finite
        largest = self.values[1 - MARKS :]
        np.maximum(largest, other.values[1 - MARKS :], out=largest)


class Outcome:
    """Each run's tally, and the arrays with an entry for every seed.

    A span is a run, a first seed and a number of seeds.
    """

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        stops = {h: len(outline.stops(h)) for h in {run.horizon for run in outline.runs}}
        ends = np.cumsum(
            [(3 + len(outline.measures)) * stops[run.horizon] + MARKS for run in outline.runs]
        )
        self._ends, self.tallied = ends[:-1], np.zeros(ends[-1])
        self.tallies = self._tallies(self.tallied)
        self.per_seed = {
            name: np.full((*outline.grid.values(), outline.seeds, *shape), np.nan, outline.dtype)
            for name, shape in outline.per_seed.items()
        }

    def merge_tallied(self, tallied: np.ndarray) -> None:
        """Add the `tallied` of an outcome for other seeds."""
        for mine, other in zip(self.tallies, self._tallies(tallied), strict=True):
            mine.merge(other)

    def merge_blocks(self, spans: Iterable[Any], tally: Tally) -> None:
        for (run, _, seeds), values in zip(spans, tally.values, strict=True):
            if seeds:
                self.tallies[run].merge(tally.over(values))

    def entries(self, name: str, run: int, first: int, seeds: int) -> np.ndarray:
        """A span of a variable, to write into. Axes that do not concern the run come first."""
        return self.per_seed[name][(*self.outline.runs[run].where, slice(first, first + seeds))]

    def of_run(self, name: str, run: int) -> np.ndarray:
        """A variable's entries for one run, by seed."""
        return self.per_seed[name][tuple(at or 0 for at in self.outline.runs[run].place)]

    def extract(self, spans: Iterable[Any]) -> dict[str, np.ndarray]:
        """Each variable's entries in the spans, end to end."""
        pieces = {name: [np.empty(0, self.outline.dtype)] for name in self.per_seed}
        for name, entries, shape in self._each(spans):
            pieces[name].append(entries[(0,) * (entries.ndim - len(shape))].ravel())
        return {name: np.concatenate(parts) for name, parts in pieces.items()}

    def insert(self, spans: Iterable[Any], flat: Mapping[str, np.ndarray]) -> None:
        """The inverse of `extract`."""
        rest = {name: flat[name] for name in self.per_seed}
        for name, entries, shape in self._each(spans):
            mine, rest[name] = np.split(rest[name], [math.prod(shape)])
            entries[...] = mine.reshape(shape)

    def _each(self, spans: Iterable[Any]) -> Iterator[tuple[str, np.ndarray, tuple[int, ...]]]:
        for run, first, seeds in spans:
            for name, shape in self.outline.per_seed.items():
                yield name, self.entries(name, run, first, seeds), (seeds, *shape)

    def _tallies(self, tallied: np.ndarray) -> list[Tally]:
        return [
            Tally(values, len(self.outline.measures)) for values in np.split(tallied, self._ends)
        ]
