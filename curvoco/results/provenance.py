"""Variables that tie a run's statistics to each other and to the game that produced them.

Attributes cannot do this: `xr.concat` and `xr.merge` keep only those of the first operand.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from curvoco.results.schema import PROVENANCE

CHECKSUM_INPUTS = ("regret", "stderr", "lower", "upper", "horizon", *PROVENANCE, "round")

_MODULUS, _MULTIPLIER = 2**31 - 1, 48271  # their product is exact in float64


def compute_notion_id(attributes: Mapping[Any, Any]) -> int:
    """A digest of the notion of regret and the confidence level."""
    return zlib.crc32(f"{attributes['regret']} {float(attributes['confidence'])}".encode())


def compute_checksum(variables: Mapping[Any, Any]) -> np.ndarray:
    """By run and round, from the variables of `CHECKSUM_INPUTS`.

    It is continuous in the statistics, so results that agree up to rounding still do. It is
    strictly concave, and decreasing in their magnitudes, so it commutes with no mean, minimum or
    maximum of distinct runs or rounds.
    """
    arrays = {name: np.asarray(variables[name], float) for name in CHECKSUM_INPUTS}
    key: Any = 0
    with np.errstate(over="ignore", invalid="ignore"):
        for part in (
            *(arrays[name][..., None] for name in ("horizon", *PROVENANCE)),
            arrays["round"],
        ):
            key = (key + part) * _MULTIPLIER % _MODULUS
        squares = sum(np.fmax(np.square(arrays[name]), 0) for name in CHECKSUM_INPUTS[:4])
        return -(1 + key / _MODULUS) * np.where(np.isnan(arrays["regret"]), 1, squares)
