"""Time a random sample of learners, sets, environments and sizes through every interface.

    python benchmarks/surface.py [--seed N] [--samples N] [--longest SECONDS] [--growth] [JOB ...]

A JOB is a line that it printed, such as "OGD ball Coin 2 4096 10000 float32". Each contender has
a process of its own, in which the imports are done and nothing is compiled. `--growth` times ten
times the seeds, rounds and sweep points instead. It reads peak memory as Linux reports it.
"""

import argparse
import functools
import io
import itertools
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from samples import Sample, draw

import curvoco as cv
from curvoco.cli import commands
from curvoco.engine import CannotRun

NEAR_BEST, NEVER, SHARE_NEAR_BEST = 1.3, 3, 0.95
OVER_ROLLOUT, GRACE_SECONDS = 1.2, 0.5
TENFOLD = 11
GIVE_UP_SECONDS = 120
PRELOADED = ["curvoco.experiment", "curvoco.plot", "curvoco.cli", "curvoco.results.storage"]
PRELOADED += ["curvoco.results.table", "scipy.sparse", "h5netcdf", "h5py"]


class Timing(NamedTuple):
    first: float
    steady: float = np.nan
    megabytes: float = np.nan
    engine: str = ""


def rollout(*, learners: Any, seeds: int, dtype: str, **game: Any) -> Callable[[], Any]:
    """The baseline. It keeps only the last round, and takes no mean."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    play = functools.partial(cv.rollout, learners, record=[game["rounds"]], **game)
    run = jax.jit(jax.vmap(lambda key: play(key=key).regret))
    return lambda: run(jax.random.split(jax.random.key(0), seeds)).block_until_ready()


def estimate(*, seeds: int, **game: Any) -> Callable[[], Any]:
    """With a goal that it cannot meet, so that it plays as many seeds as the others."""
    return functools.partial(cv.estimate, **game, rtol=1e-9, max_seeds=max(seeds, 2))


def contend(name: str, file: Path, again: bool) -> Timing:
    if name == "command":
        run = functools.partial(commands.run, str(file), file.parent, overwrite=True)
    elif name in ("rollout", "estimate"):
        run = globals()[name](**cv.experiment.read(file))
    else:
        run = functools.partial(cv.simulate, **cv.experiment.read(file), engine=name)
    try:
        (first, result), *later = (timed(run) for _ in range(1 + again))
    except CannotRun:
        return Timing(np.inf)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    engine = getattr(result, "attrs", {}).get("engine", "")
    return Timing(first, later[0][0] if later else np.nan, megabytes, engine)


def tenfold(file: Path) -> dict[str, float]:
    """By what factor the steady time grows. Both sides of the sweep have one, over equal values."""
    job = cv.experiment.read(file)

    def steady(**changes: Any) -> float:
        run = functools.partial(cv.simulate, **job | changes)
        return min(timed(run)[0] for _ in range(3))

    def experts(rounds: int) -> float:
        learner = job["learners"]
        problem = cv.learners.Problem(job["domain"], rounds, 1.0, jax.random.key(0))
        return sum(x.size for x in jax.tree.leaves(jax.eval_shape(lambda: learner.init(problem))))

    base, rounds = steady(), job["rounds"]
    points = {"comparator": [np.asarray(job["domain"].center) * 1.0 + i * 1e-9 for i in range(10)]}
    one = {"comparator": points["comparator"][:1]}
    return {
        "seeds": steady(seeds=10 * job["seeds"]) / base,
        "rounds": steady(rounds=10 * rounds) / base * experts(rounds) / experts(10 * rounds),
        "sweep points": steady(sweep=points) / steady(sweep=one),
    }


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    answer = run()
    return time.perf_counter() - began, answer


def _quietly(function: Callable[..., Any], *args: Any) -> Any:
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr = io.StringIO()
    return function(*args)


def apart(function: Callable[..., Any], *args: Any, seconds: float, late: Any) -> Any:
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        try:
            answer = pool.apply_async(_quietly, (function, *args)).get(seconds)
        except multiprocessing.TimeoutError:
            return late
        pool.close()
        pool.join()
    return answer


def compare(file: Path, second: str) -> tuple[dict[str, float], str]:
    """The ratios that have targets, and a line of figures. After a miss, both sides go again."""
    best: dict[str, Timing] = {}

    def timing(name: str, seconds: float = GIVE_UP_SECONDS) -> Timing:
        found = apart(contend, name, file, name == "auto", seconds=seconds, late=Timing(np.inf))
        best[name] = min(found, best.get(name, found))
        return best[name]

    for _ in range(2):
        auto = timing("auto")
        fast = "kernel" if jax.default_backend() == "gpu" else "scalar"
        # A rival that takes longer has lost, and is shown as inf.
        rival = timing(fast if auto.engine == "vmap" else "vmap", auto.first + 0.2)
        base = timing("rollout", 2 * auto.first)
        other = best.get(second) or timing(second)
        allowed = OVER_ROLLOUT * min(base.first, 2 * auto.first) + GRACE_SECONDS
        ratios = {"best": max(1, auto.first / rival.first), "simulate": auto.first / allowed}
        if ratios["best"] <= NEAR_BEST and ratios["simulate"] <= 1:
            break
    ratios[second] = other.first / allowed
    line = (
        f"{auto.engine:>7}{auto.first:7.2f}{auto.steady:7.2f}{auto.megabytes:6.0f}"
        f"{rival.first:7.2f}{base.first:8.2f}{base.megabytes:6.0f}"
        f"{second:>10}{other.first:7.2f}{other.megabytes:6.0f}"
    )
    limits = dict.fromkeys(ratios, 1) | {"best": NEAR_BEST}
    return ratios | {"steady": auto.steady}, line + _missed(ratios, limits)


def _missed(ratios: dict[str, float], limits: dict[str, float]) -> str:
    return "".join(f"  {name}!" for name, ratio in ratios.items() if not ratio <= limits[name])


def report(found: list[dict[str, float]]) -> None:
    def line(name: str, limit: float, target: str) -> None:
        if ratios := np.array([row[name] for row in found if name in row]).tolist():
            met = sum(ratio <= limit for ratio in ratios)
            spread = f"median {np.median(ratios):.2f}, worst {max(ratios):.2f}"
            print(f"{name}: {met} of {len(ratios)} within {limit}; {spread}. Target: {target}")

    line("best", NEAR_BEST, f"{SHARE_NEAR_BEST:.0%}, and none over {NEVER}")
    for name in "simulate", "estimate", "command":
        line(name, 1, f"all, of {OVER_ROLLOUT} times the rollout plus {GRACE_SECONDS} s")
    for name in "seeds", "rounds", "sweep points":
        line(name, TENFOLD, "all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--longest", type=float, default=10, help="a rough guess, in seconds")
    parser.add_argument("--growth", action="store_true")
    options = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    multiprocessing.set_forkserver_preload(PRELOADED)
    named = [Sample(*(int(w) if w.isdigit() else w for w in job.split())) for job in options.jobs]
    samples = named or itertools.islice(draw(options.seed, options.longest), options.samples)
    print(f"JAX {jax.__version__}, seed {options.seed}")
    if not options.growth:
        print(
            f"{'seconds of the first call, and peak MB':<62}{'rounds/s':>9}{'auto':>7}{'first':>7}"
            f"{'steady':>7}{'MB':>6}{'rival':>7}{'rollout':>8}{'MB':>6}{'also':>10}{'first':>7}"
            f"{'MB':>6}"
        )
    found = []
    for sample, second in zip(samples, itertools.cycle(["estimate", "command"])):
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "sample.toml")).write_text(sample.toml())
            if options.growth:
                ratios = apart(tenfold, file, seconds=4 * GIVE_UP_SECONDS, late={"seeds": np.inf})
                line = "".join(f"{name:>14}{ratio:6.1f}" for name, ratio in ratios.items())
                line += _missed(ratios, dict.fromkeys(ratios, TENFOLD))
            else:
                ratios, line = compare(file, second)
                line = f"{sample.seeds * sample.rounds / ratios['steady']:9.1e}{line}"
        found.append(ratios)
        print(f"{sample!s:<62}{line}", flush=True)
    report(found)


if __name__ == "__main__":
    main()
