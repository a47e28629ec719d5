"""Time `cv.simulate` against the same game written by hand as `jit(vmap(scan))`.

    python benchmarks/engines.py [--quick] [WORD ...]

Words choose the jobs whose names contain them. `--quick` plays a tenth of the rounds. A GPU has
jobs of its own, whose targets are those for an H100.
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import by_hand
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import curvoco as cv

ROUNDS = 10_000
UNROLLS, MAX_UNROLL = (1, 2, 4, 8), 32  # longer ones are tried for as long as they gain
ON_CPU = jax.default_backend() == "cpu"
PATIENCE = 3.0 if ON_CPU else 0.6  # seconds for which a run is repeated, to take its best time


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Momentum:
    """A user's own learner: gradient descent along a moving average of the gradients."""

    decay: float = by_hand.MOMENTUM

    def init(self, problem: cv.learners.Problem) -> tuple[Any, ...]:
        return problem.domain.center, jnp.zeros_like(problem.domain.center), 0

    def predict(self, state: tuple[Any, ...]) -> Array:
        return state[0]

    def update(self, state: Any, gradient: Array, problem: cv.learners.Problem) -> tuple[Any, ...]:
        x, velocity, t = state
        velocity = self.decay * velocity + (1 - self.decay) * gradient
        step = problem.domain.diameter / (problem.lipschitz * jnp.sqrt(t + 1.0))
        return problem.domain.project(x - step * velocity), velocity, t + 1


class Job(NamedTuple):
    learner: type
    dim: int
    seeds: int
    target: float  # times the baseline
    rate: float = 0  # a second target, in rounds per second
    rounds: int = ROUNDS

    @property
    def name(self) -> str:
        return f"{self.learner.__name__}, d = {self.dim}, {self.seeds} seeds by {self.rounds}"


CPU_JOBS = [
    Job(cv.learners.FTL, 2, 4096, 20),
    Job(cv.learners.OGD, 2, 4096, 20),
    Job(cv.learners.Maler, 2, 4096, 8),
    Job(Momentum, 3, 4096, 10),
    # The baseline is slower at a power of two of seeds, and a short call has more overhead.
    Job(cv.learners.FTL, 2, 3584, 20, rounds=3000),
    Job(cv.learners.OGD, 2, 3584, 20, rounds=3000),
    Job(cv.learners.Maler, 2, 3584, 8, rounds=3000),
    Job(Momentum, 3, 3584, 10, rounds=3000),
    Job(cv.learners.OGD, 16, 4096, 5),
    Job(cv.learners.OGD, 256, 4096, 1),
    Job(cv.learners.FTL, 2, 8, 1),
    Job(cv.learners.OGD, 2, 8, 1),
    Job(cv.learners.ONS, 2, 8, 1),
    Job(cv.learners.Maler, 2, 8, 1),
    Job(Momentum, 3, 8, 1),
]
GPU_JOBS = [
    Job(cv.learners.FTL, 2, 4096, 5),
    Job(cv.learners.FTL, 2, 262144, 5, 4e11),
    Job(cv.learners.OGD, 2, 4096, 7),
    Job(cv.learners.OGD, 2, 262144, 7, 1e11),
    Job(cv.learners.Maler, 2, 4096, 5),
    Job(cv.learners.Maler, 2, 262144, 5, 8e9),
    Job(Momentum, 3, 4096, 5),
    Job(cv.learners.OGD, 16, 4096, 3),
    Job(cv.learners.OGD, 256, 4096, 1),
]


def timed(run: Callable[[], Any], patience: float = 0.0) -> tuple[float, Any]:
    """The best time of as many runs as fit in `patience` seconds, and their answer."""
    times: list[float] = []
    while not times or sum(times) < patience:
        began = time.perf_counter()
        answer = jax.block_until_ready(run())
        times.append(time.perf_counter() - began)
    return min(times), answer


def best_baseline(job: Job, rounds: int) -> tuple[int, Callable[[], Array]]:
    """The hand-written loop at its best unroll, which is found on a run short enough to repeat."""
    player = getattr(by_hand, job.learner.__name__.lower())(job.dim, rounds)
    keys = jax.random.split(jax.random.key(0), job.seeds)

    def compiled(rounds: int, unroll: int) -> Callable[[], Array]:
        run = by_hand.final_regrets(player, job.dim, rounds, unroll)
        return functools.partial(run.lower(keys).compile(), keys)

    trial = min(rounds, 8 * max(4, 2**17 // (job.seeds * job.dim) * 2))
    trial = trial if ON_CPU else min(rounds, 1024)
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(functools.partial(compiled, trial), UNROLLS))
    times = {unroll: timed(run, PATIENCE / 6)[0] for unroll, run in zip(UNROLLS, runs, strict=True)}
    while (unroll := min(times, key=times.__getitem__)) == max(times) < MAX_UNROLL:
        if times[unroll] > 0.95 * times[unroll // 2]:
            break
        times[2 * unroll] = timed(compiled(trial, 2 * unroll), PATIENCE / 6)[0]
    return unroll, compiled(rounds, unroll)


def check_same_game(name: str, result: Any, finals: Array) -> None:
    """The draws differ, so agreement within sampling error shows that the games are the same."""
    mine, theirs = result["final"].to_numpy()[0], np.asarray(finals)
    error = np.sqrt((mine.var(ddof=1) + theirs.var(ddof=1)) / len(mine))
    if not abs(mine.mean() - theirs.mean()) <= 5 * error:
        raise RuntimeError(f"{name}: mean regret {mine.mean()}, but by hand {theirs.mean()}")


def measure(job: Job, engine: str) -> str:
    rounds = job.rounds
    domain = cv.sets.Ellipsoid(by_hand.semi_axes(job.dim))
    env = cv.envs.Coin(by_hand.DRIFT, dim=job.dim)
    ours = functools.partial(
        cv.simulate, job.learner(), env, domain, rounds=rounds, seeds=job.seeds, engine=engine
    )
    first_call, _ = timed(ours)
    unroll, baseline = best_baseline(job, rounds)
    our_time, result = timed(ours, PATIENCE)
    their_time, theirs = timed(baseline, PATIENCE)
    check_same_game(job.name, result, theirs)
    ratio, total = their_time / our_time, job.seeds * rounds
    return (
        f"{job.name:38}{result.attrs['engine']:>8}{first_call:10.1f} s{total / our_time:10.2e}"
        f"{total / their_time:10.2e}{unroll:8}{ratio:8.1f}{job.target:8}"
        f"{'' if ratio >= job.target else '  missed'}"
        f"{'' if total / our_time >= job.rate else f'  below {job.rate:.0e} rounds/s'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only the jobs whose names contain one")
    parser.add_argument("--quick", action="store_true", help="play a tenth of the rounds")
    parser.add_argument("--engine", default="auto", help="the engine to time")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print(
        f"{'job':38}{'engine':>8}{'first call':>12}{'rounds/s':>10}{'by hand':>10}{'unroll':>8}"
        f"{'ratio':>8}{'target':>8}"
    )
    for job in CPU_JOBS if ON_CPU else GPU_JOBS:
        job = job._replace(rounds=job.rounds // 10) if options.quick else job
        if not options.words or any(word in job.name for word in options.words):
            print(measure(job, options.engine), flush=True)


if __name__ == "__main__":
    main()
