"""From the reports of a batch to its statistics and to the entries that are kept for each seed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curvoco.engine import Batch, Chunk
from curvoco.engine.shards import EACH, Shards, along_last
from curvoco.results.outcome import CLEAN, MARKS, SUMS, Outcome, Tally


def take(chunk: Chunk, batch: Batch, tally: Tally, outcome: Outcome) -> None:
    """Batches write to separate places, so threads may call this. A repeat changes nothing."""
    stops, reports = chunk.stops, chunk.reports
    passed, seeds = stops.stop - stops.start, np.array([b.seeds for b in batch.blocks], np.int32)
    if not passed:
        return
    scored = reports.regret, reports.feasible, reports.lipschitz, reports.max_gradient
    measures = reports.measures | reports.errors
    scored += tuple(measures.values())  # type: ignore[assignment]
    if batch.runner.hardware.on_cpu:
        summaries, last = _on_host(scored, seeds, passed)
    else:
        summaries, last = _on_devices(scored, seeds, passed, batch.runner.devices)
    slots = (summaries.shape[1] - MARKS) // (2 + len(measures))
    tally.mean[:, stops] = summaries[:, :passed]
    tally.squares[:, stops] = summaries[:, slots : slots + passed]
    places = {name: (2 + i) * slots for i, name in enumerate(measures)}
    for i, name in enumerate(outcome.outline.measures):
        absent = 0 if name in ("corruption", "gap", "overfit") else np.nan
        measured = summaries[:, places[name] :][:, :passed] if name in places else absent
        tally.measures[:, i, stops] = measured
    infeasible = np.maximum(tally.infeasible, summaries[:, -3])
    tally.values[:, -MARKS:] = summaries[:, -MARKS:]
    tally.infeasible[:] = infeasible
    tally.seeds[:, stops] = seeds[:, None]

    # Every stop is a recorded round, except perhaps the horizon.
    recorded = min(outcome.outline.reached(batch.rounds) - stops.start, passed)
    for name, values in ({"curves": reports.regret} | reports.kept).items():
        if name in outcome.per_seed:
            by_lane = np.moveaxis(np.asarray(values)[:recorded], -1, 0)
            _keep(outcome, batch, name, by_lane, slice(stops.start, stops.start + recorded))
    if reports.shifts is not None:
        _keep_shared(outcome, batch, reports, stops)
    if chunk.position.done == batch.rounds:
        _keep(outcome, batch, "final", np.asarray(last).ravel())


def _keep(outcome: Outcome, batch: Batch, name: str, by_lane: np.ndarray, *rounds: slice) -> None:
    within: Any = (..., *rounds, *[slice(None)] * (by_lane.ndim - 2))
    for i, block in enumerate(batch.blocks):
        outcome.entries(name, *block)[within] = by_lane[i * batch.runner.lanes :][: block.seeds]


def _keep_shared(outcome: Outcome, batch: Batch, reports: Any, stops: slice) -> None:
    passed, lanes = stops.stop - stops.start, reports.regret.shape[-1]
    regret, shifts, clean = (
        np.asarray(leaf)[:passed].reshape(passed, -1, lanes).T
        for leaf in (reports.regret, reports.shifts, reports.clean)
    )
    for i, block in enumerate(batch.blocks):
        own = slice(i * batch.runner.lanes, i * batch.runner.lanes + block.seeds)
        sums = outcome.entries(SUMS, *block)[..., stops]
        sums[..., :1, :], sums[..., 1 : 1 + shifts.shape[1], :] = regret[own], shifts[own]
        outcome.entries(CLEAN, *block)[..., : clean.shape[1]] = clean[own, :, 0]


def _summary(xp: Any, scored: Any, last: Any, live: Any = True, reached: Any = True) -> Any:
    """One block's means, squared deviations and measures by stop, then its marks at stop `last`."""
    regret, feasible, lipschitz, max_gradient, *measures = scored
    regret = regret.astype(np.float64)
    mean = xp.mean(regret, axis=1, where=live)
    squares = xp.sum(xp.square(regret - mean[:, None]), axis=1, where=live)
    marks = [
        xp.sum(~xp.isfinite(regret[last]), where=live),
        ~xp.all(feasible, where=live & reached),
        xp.max(lipschitz[last], where=live, initial=0),
        xp.max(max_gradient[last], where=live, initial=0),
    ]
    means = [xp.mean(values.astype(np.float64), axis=1, where=live) for values in measures]
    return xp.concatenate([mean, squares, *means, xp.asarray(marks, np.float64)])


def _on_host(scored: Any, seeds: np.ndarray, passed: int) -> tuple[np.ndarray, Any]:
    scored = [np.asarray(leaf)[:passed].reshape(passed, len(seeds), -1) for leaf in scored]
    summaries = np.zeros((len(seeds), (len(scored) - 2) * passed + MARKS))
    with np.errstate(invalid="ignore", over="ignore"):  # such runs are reported by name
        for i in np.flatnonzero(seeds):
            summaries[i] = _summary(np, [leaf[:, i, : seeds[i]] for leaf in scored], -1)
    return summaries, scored[0][-1]


def _on_devices(
    scored: Any, seeds: np.ndarray, passed: int, devices: int
) -> tuple[np.ndarray, Any]:
    """Copying every seed's reports to the host would take longer than playing them."""
    counts = np.column_stack([seeds, np.full_like(seeds, passed)])
    with jax.enable_x64(True):
        summaries, last = _sharded_summaries(devices)(scored, counts)
    last.copy_to_host_async()
    return np.asarray(summaries), last


@functools.cache
def _sharded_summaries(devices: int) -> Any:
    return Shards(devices).jit(_summaries, (along_last(2), EACH), EACH)


def _summaries(scored: Any, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    seeds, passed = counts[:, 0], counts[0, 1]
    scored = [leaf.reshape(len(leaf), len(seeds), -1) for leaf in scored]
    slots, _, lanes = scored[0].shape
    live, reached = jnp.arange(lanes)[None] < seeds[:, None], jnp.arange(slots)[:, None] < passed
    summarize = functools.partial(_summary, jnp, last=passed - 1, reached=reached)
    summaries = jax.vmap(lambda block, live: summarize(block, live=live), (1, 0))(scored, live)
    return summaries, scored[0][passed - 1]
