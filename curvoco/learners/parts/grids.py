"""Grids of rates."""

from typing import Any, NamedTuple

import numpy as np


class Grid(NamedTuple):
    """A rate for each expert of a family, and its prior weight. Only the priors' ratios count."""

    rates: Any
    priors: Any

    def uniform(self) -> "Grid":
        return Grid(self.rates, np.full(len(self.rates), 1 / len(self.rates)))

    def scaled(self, factor: Any, at_most: float = np.inf) -> "Grid":
        return Grid((np.asarray(self.rates) * factor).clip(max=at_most), self.priors)


def one_rate(rate: float) -> Grid:
    return Grid(np.array([rate]), np.ones(1))


def halving_grid(rounds: int) -> Grid:
    """`2^-i / 5` for `i = 0, ..., ceil(log2(T) / 2)`, with priors that fall as `1 / i^2`."""
    count = ((rounds - 1).bit_length() + 1) // 2 + 1
    i = np.arange(count)
    return Grid(2.0**-i / 5, (1 + 1 / count) / ((i + 1) * (i + 2)))


def doubling_grid(rounds: int) -> Grid:
    """`2^k / T` for `k = 0, ..., ceil(log2(T))`, with equal priors."""
    return Grid(2.0 ** np.arange((rounds - 1).bit_length() + 1) / rounds, None).uniform()
