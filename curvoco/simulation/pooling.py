"""What the processes of a cluster must have in common, and the pooling of their outcomes."""

import hashlib
import json
from typing import Any

import jax
import numpy as np

from curvoco.engine.cluster import Peers, gather
from curvoco.results.outcome import Outcome

_BYTES_AT_ONCE = 2**26


def check_same_call(peers: Peers, identity: dict[str, Any]) -> None:
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    first, *others = peers.meet([digest, jax.local_device_count()])
    for index, other in enumerate(others, 1):
        if other != first:
            what = "experiments, or in their releases of curvoco or JAX"
            what = what if other[0] != first[0] else "numbers of devices"
            raise ValueError(
                f"processes 0 and {index} of the cluster differ in their {what}. Every process "
                "must make the same call, with as many devices"
            )


def pool(outcome: Outcome, shares: list[range]) -> None:
    """Give every process the outcome of all."""
    tallied = gather(outcome.tallied)
    outcome.tallied[:] = 0
    for part in tallied:
        outcome.merge_tallied(part)
    for values in outcome.per_seed.values():
        by_seed = np.moveaxis(values, len(outcome.outline.grid), 0)
        step = min(len(shares[0]), max(1, _BYTES_AT_ONCE // (len(shares) * by_seed[0].nbytes)))
        for offset in range(0, len(shares[0]), step):
            rows = [by_seed[share.start : share.stop][offset : offset + step] for share in shares]
            mine = np.zeros((step, *by_seed.shape[1:]), values.dtype)
            mine[: len(rows[jax.process_index()])] = rows[jax.process_index()]
            for place, received in zip(rows, gather(mine), strict=True):
                place[...] = received[: len(place)]
