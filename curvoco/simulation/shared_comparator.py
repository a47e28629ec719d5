"""Pseudo-regret where the losses answer the learner, so that the best point depends on all seeds.

A run plays against the best point for the clean mean, and keeps each seed's summed departures from
that mean. Seeds with the same clean mean then share the best point for their average, and seeds
with means of their own are pooled by regression. A point that is fitted to the seeds overstates
their regret. One fitted to other seeds understates it, and the difference is the `overfit`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvoco.base.pytrees import cast, copied, is_built_in
from curvoco.base.retracing import retrace_user_code
from curvoco.engine import Job
from curvoco.engine.program import KEY_IMPL
from curvoco.game import Game
from curvoco.results.outcome import CLEAN, SUMS, Outcome
from curvoco.simulation.departure_regression import extract_parameters, regress_departures
from curvoco.simulation.plan import Plan

_SEEDS_COMPARED = 512
_MAX_GROUPS = 16  # of seeds with one clean mean. More are pooled by regression


def shapes(plan: Plan, jobs: list[Job]) -> dict[str, tuple[int, ...]]:
    """What is kept for each seed: its regret and departures by stop, and its clean mean."""
    size = max(map(_size, jobs))
    return {SUMS: (1 + size, len(plan.recorded) + 1), CLEAN: (2 * size,)} if size else {}


def fits_each_seed(outcome: Outcome, run: int, job: Job) -> bool:
    """Whether most seeds cannot be pooled, so that more of them do not lower the overfit."""
    if not _size(job):
        return False
    clean = outcome.of_run(CLEAN, run)[:_SEEDS_COMPARED, : 2 * _size(job)]
    distinct = len(np.unique(clean, axis=0)) > max(1, len(clean) / 2)
    return distinct and extract_parameters(clean, job.program.report_type.linear) is None


def _size(job: Job) -> int:
    shifts = job.program.report_type.shifts
    return 0 if shifts is None else shifts.size


class _Halves(NamedTuple):
    """Seeds in groups by their clean mean, and each group in two halves. One may be empty."""

    firsts: np.ndarray  # each group's first seed
    group: np.ndarray  # each seed's
    counts: np.ndarray  # [half, group, 1, 1]
    totals: np.ndarray  # [half, group, coordinate, stop]

    @classmethod
    def of(cls, clean: np.ndarray, shifts: np.ndarray) -> "_Halves":
        from scipy import sparse  # it takes a while to import

        seeds = np.arange(len(clean))
        firsts, group = seeds[:1], np.zeros_like(seeds)
        if (clean != clean[0]).any():
            _, firsts, group = np.unique(clean, return_index=True, return_inverse=True, axis=0)
        places, shape = (seeds % 2 * len(firsts) + group, seeds), (2 * len(firsts), len(seeds))
        members = sparse.csr_array((np.ones(len(seeds)), places), shape)
        totals = (members @ shifts.reshape(len(seeds), -1)).reshape(2, -1, *shifts.shape[1:])
        return cls(firsts, group, members.sum(axis=1).reshape(2, -1, 1, 1), totals)

    def means(self) -> np.ndarray:
        """Each group's, and for each half that of the other half; of all groups, if it has none."""
        counts, totals = self.counts[::-1], self.totals[::-1]
        everyone = totals.sum(1, keepdims=True) / np.maximum(counts.sum(1, keepdims=True), 1)
        others = np.where(counts > 0, totals / np.maximum(counts, 1), everyone)
        return np.stack([totals.sum(0) / counts.sum(0), *others])


def settle(plan: Plan, jobs: list[Job], outcome: Outcome, skipped: int = 0) -> None:
    """Put the regret against the shared comparators in place of that against the clean ones."""
    for index, job in enumerate(jobs):
        if _size(job) and outcome.tallies[index].seeds[-1]:
            _settle_run(plan, index, job, outcome, skipped)


def _settle_run(plan: Plan, index: int, job: Job, outcome: Outcome, skipped: int) -> None:
    stops, size, game = outcome.outline.stops(job.rounds), _size(job), plan.runs[index].game
    sums = outcome.of_run(SUMS, index)[:, : 1 + size, : len(stops)]
    clean = outcome.of_run(CLEAN, index)[:, : 2 * size]
    halves = _Halves.of(clean, sums[:, 1:])
    linear = job.program.report_type.linear
    parameters = extract_parameters(clean, linear) if len(halves.firsts) > _MAX_GROUPS else None
    if parameters is None:
        totals = halves.means()
    else:
        totals = regress_departures(parameters, sums[:, 1:])[:, halves.firsts]
    means = np.moveaxis(totals / stops, -2, -1)  # [fit, group, stop, coordinate]
    if linear:
        moves, rises, gaps = _linear(game, clean[halves.firsts], means)
    else:
        moves, rises, gaps = _curved(game, plan.seed, skipped + halves.firsts, means)
    moves, rises = np.moveaxis(moves, -1, -2), rises * stops

    def paid(fit: Any) -> np.ndarray:
        total = halves.counts[..., 0] * rises[fit] + np.sum(halves.totals * moves[fit], axis=2)
        return total.sum(axis=(0, 1)) / plan.seeds

    at = halves.group if len(halves.firsts) > 1 else slice(None)
    regret = sums[:, 0] - rises[0, at]
    for j in range(size):
        regret -= sums[:, 1 + j] * moves[0, at, j]
    tally, places = outcome.tallies[index], outcome.outline.measures
    tally.mean[:] = regret.mean(axis=0)
    tally.squares[:] = regret.var(axis=0) * plan.seeds
    overfit = np.maximum(paid(slice(1, 3)) - paid(0), 0)
    tally.measures[places.index("overfit")] = overfit if skipped + plan.seeds > 1 else np.nan
    if gaps is not None:
        tally.measures[places.index("gap")] = (gaps[0] * stops)[at].mean(axis=0)
    outcome.entries("final", index, 0, plan.seeds)[...] = regret[:, -1]
    if "curves" in outcome.per_seed:
        reached = outcome.outline.reached(job.rounds)
        outcome.entries("curves", index, 0, plan.seeds)[..., :reached] = regret[:, :reached]


def _linear(game: Game, clean: np.ndarray, means: np.ndarray) -> tuple[Any, Any, None]:
    """For each mean: the move from the clean best point, and the clean mean loss's rise with it."""
    anchors, slopes = np.split(clean[:, None].astype(float), 2, axis=-1)
    best = _run(_leaders, game.domain, (slopes + means).reshape(-1, *game.shape))
    moves = np.asarray(best, float).reshape(means.shape) - anchors
    return moves, np.sum(slopes * moves, axis=-1), None


def _curved(game: Game, seed: int, firsts: np.ndarray, means: np.ndarray) -> tuple[Any, Any, Any]:
    root = jax.random.wrap_key_data(jnp.array(divmod(seed, 2**32), np.uint32), impl=KEY_IMPL)
    fits, groups, stops, _ = means.shape
    shifts = means.swapaxes(0, 1).reshape(groups, -1, *game.shape)
    found = _run(_shifted_optima, game, root, firsts.astype(np.uint32), shifts)
    moves, rises, gaps = (
        np.reshape(a, (groups, fits, stops, -1)).swapaxes(0, 1) for a in jax.device_get(found)
    )
    return moves, rises[..., 0], gaps[..., 0]


def _leaders(domain: Any, totals: jax.Array) -> jax.Array:
    return jax.vmap(domain.minimize_linear)(totals)


def _shifted_optima(game: Game, root: jax.Array, firsts: jax.Array, shifts: jax.Array) -> Any:
    def of_group(group: tuple[jax.Array, jax.Array]) -> Any:
        return game.shifted_optima(jax.random.fold_in(root, group[0]), group[1])

    return jax.lax.map(of_group, (firsts, shifts))


_compiled = jax.jit(lambda function, tree, *args: function(tree, *args), static_argnums=0)


def _run(function: Any, tree: Any, *args: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        # A user's code may read variables that change between calls, so only ours stays compiled.
        if is_built_in(tree):
            return _compiled(function, *cast((copied(tree), *args), float))
        with retrace_user_code():
            return function(*cast((copied(tree), *args), float))
