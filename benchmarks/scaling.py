"""What more cores, devices and processes gain, and what a checkpoint costs.

    python benchmarks/scaling.py [cores] [card] [checkpoints]

`cores` needs Linux and two cores, and `card` a GPU. By default all that can run do.
"""

import argparse
import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from engines import ON_CPU, timed

import curvoco as cv
from curvoco.simulation.saving import Saver

GAME = cv.envs.Coin(0.1), cv.sets.Ellipsoid([1.0, 0.5])

# The cores are fixed before JAX starts its threads.
PINNED = """
import os, sys, time
cores, index, address, learner, seeds = sys.argv[1:]
os.sched_setaffinity(0, map(int, cores.split(",")))
import jax
import curvoco as cv
if address:
    jax.distributed.initialize(
        address, 2, int(index), cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
game = getattr(cv.learners, learner)(), cv.envs.Coin(0.1), cv.sets.Ellipsoid([1.0, 0.5])
times = []
for _ in range(5):
    began = time.perf_counter()
    cv.simulate(*game, rounds=10_000, seeds=int(seeds))
    times.append(time.perf_counter() - began)
print(min(times))
"""


def pinned_time(learner: str, seeds: int, *cores: str, devices: int = 1) -> float:
    """The best time of a job with a process on each set of cores."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}" if len(cores) > 1 else ""
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    commands = [
        [sys.executable, "-c", PINNED, own, str(index), address, learner, str(seeds)]
        for index, own in enumerate(cores)
    ]
    running = [subprocess.Popen(c, env=settings, stdout=subprocess.PIPE) for c in commands]
    return max(float(process.communicate()[0].split()[-1]) for process in running)


def cores() -> None:
    one, other = map(str, sorted(os.sched_getaffinity(0))[:2])
    print(f"{'times one core':24}{'threads':>10}{'devices':>10}{'processes':>10}{'target':>8}")
    for learner, seeds in ("FTL", 131072), ("OGD", 65536), ("Maler", 2048):
        job = functools.partial(pinned_time, learner, seeds)
        alone, both = job(one), f"{one},{other}"
        ratios = (alone / two for two in (job(both), job(both, devices=2), job(one, other)))
        row = "".join(f"{ratio:10.2f}" for ratio in ratios)
        print(f"{f'{learner}, {seeds} seeds':24}{row}{1.8:8}", flush=True)


def card() -> None:
    learners = [getattr(cv.learners, name)() for name in ("FTL", "OGD", "ONS", "Maler")]
    drifts, size = np.linspace(0.1, 0.8, 8), {"rounds": 25_000, "seeds": 256}
    together = functools.partial(cv.simulate, learners, *GAME, sweep={"env.drift": drifts}, **size)
    apart = [
        functools.partial(cv.simulate, learner, cv.envs.Coin(drift), GAME[1], **size)
        for learner in learners
        for drift in drifts
    ]
    for run in together, *apart:
        run()
    once, each = timed(together, 0.5)[0], [timed(run, 0.01)[0] for run in apart]
    print(
        f"4 learners at 8 drifts, 256 seeds: one call is {sum(each) / once:.1f} times as fast as "
        f"32 calls, and takes {once / max(each):.2f} times the slowest of them"
    )


@contextlib.contextmanager
def watching_saves() -> Iterator[list[float]]:
    """The time that each save takes in its thread, beside the run."""
    times, save = [], Saver.save
    with mock.patch.object(Saver, "save", lambda self: times.append(timed(lambda: save(self))[0])):
        yield times


def checkpoints() -> None:
    ogd, maler, scale = cv.learners.OGD(), cv.learners.Maler(), 1 if ON_CPU else 250
    jobs = {
        "OGD, many seeds": (ogd, {"rounds": 10**5, "seeds": 2**14 * scale}),
        "Maler, many seeds": (
            maler,
            {"rounds": 10**5, "seeds": 2**10 * scale // (1 + (not ON_CPU))},
        ),
        "OGD, keeping curves": (
            ogd,
            {"rounds": 25_000, "seeds": 2**17 * min(scale, 16), "keep": "curves"},
        ),
        "OGD, one trajectory": (ogd, {"rounds": 3 * 10**8 if ON_CPU else 10**7, "seeds": 1}),
    }
    print(f"{'checkpoint':24}{'run':>10}{'slower by':>11}{'saves':>7}{'saving':>8}{'target':>8}")
    for name, (learner, size) in jobs.items():
        run = functools.partial(cv.simulate, learner, *GAME, **size)
        plain, saving = [], []
        for _ in range(3 if ON_CPU else 2):
            plain.append(timed(run)[0])
            with tempfile.TemporaryDirectory() as folder, watching_saves() as saves:
                saving.append(timed(functools.partial(run, checkpoint=folder))[0])
        print(
            f"{name:24}{min(plain):8.1f} s{min(saving) / min(plain) - 1:11.1%}{len(saves):7}"
            f"{sum(saves) / saving[-1]:8.1%}{'3%':>8}",
            flush=True,
        )
    for stage, pause in ("compiling", 0.5), ("running", 15):
        print(f"Ctrl-C while {stage}: {ctrl_c_time(pause):.2f} s; the target is 2 s")


def ctrl_c_time(pause: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "long.toml")
        file.write_text(
            'rounds = 1e9\nseeds = 4096\ncheckpoint = "saved"\nlearners = { kind = "Maler" }\n'
            'env = { kind = "Coin", drift = 0.1 }\ndomain = { kind = "Ball", dim = 2 }\n'
        )
        options: dict[str, Any] = {"cwd": folder, "stderr": subprocess.DEVNULL}
        options["env"] = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with subprocess.Popen([sys.executable, "-m", "curvoco", "run", file], **options) as process:
            while process.poll() is None and not Path(folder, "saved").exists():
                time.sleep(0.01)
            time.sleep(pause)
            process.send_signal(signal.SIGINT)
            seconds, status = timed(process.wait)
    if status != 130:
        raise SystemExit(f"the run ended with status {status}")
    return seconds


def main() -> None:
    parts = {"cores": cores, "card": card, "checkpoints": checkpoints}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    chosen = parser.parse_args().parts or ["cores" if ON_CPU else "card", "checkpoints"]
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
