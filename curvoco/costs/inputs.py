"""Seeded inputs for a set. A batch starts with the inputs of every smaller batch."""

import dataclasses

import numpy as np

_DISTANCES = (1.5, 3.0)  # from the middle of the set, in units of its reach
_NEAR_EVERY, _NEARER = 8, 0.05  # one point in so many is drawn in by this factor
_METRIC_RANK = 4
_METRIC_SCALES = (0.1, 1.0)  # the eigenvalues of every metric lie between these


@dataclasses.dataclass(frozen=True)
class Inputs:
    middle: np.ndarray  # in the shape of a point
    reach: float
    batch: int
    seed: int

    def points(self) -> np.ndarray:
        """Points around the set, most of them outside it."""
        offsets = self._stream(0).normal(size=(self.batch, self.middle.size))
        distances = self.reach * self._stream(1).uniform(*_DISTANCES, self.batch)
        distances[_NEAR_EVERY - 1 :: _NEAR_EVERY] *= _NEARER
        offsets *= (distances / np.linalg.norm(offsets, axis=1))[:, None]
        return self.middle + offsets.reshape(self.batch, *self.middle.shape)

    def directions(self) -> np.ndarray:
        return self._stream(2).normal(size=(self.batch, *self.middle.shape))

    def metrics(self) -> np.ndarray:
        """A dense metric for each point, as in a simulation: a shared one is factored only once."""
        (low, high), dim = _METRIC_SCALES, self.middle.size
        factors = self._stream(3).normal(size=(self.batch, dim, _METRIC_RANK))
        factors *= np.sqrt(high / 2) / np.linalg.norm(factors, axis=(1, 2), keepdims=True)
        metrics = factors @ factors.mT
        diagonal = np.arange(dim)
        metrics[:, diagonal, diagonal] += self._stream(4).uniform(low, high / 2, (self.batch, dim))
        return metrics

    def _stream(self, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, index])
