"""What a user waits for and needs, each in a new process: time, peak memory and float32's error.

    python benchmarks/footprint.py

It reads peak memory as Linux reports it.
"""

import os
import subprocess
import sys
import tempfile
import time

SIMULATE = """
import curvoco as cv
def regret(p=0.5, **options):
    game = cv.learners.FTL(), cv.envs.Coin(0.5, p), cv.sets.Ellipsoid([1, 0.5])
    return cv.simulate(*game, **options)["regret"][0, -1].item()
def error(**options):
    single, double = (regret(dtype=dtype, **options) for dtype in ("float32", "float64"))
    print(f"{abs(single / double - 1):.3%}")
"""

JOBS = {
    "curvoco --help": ["-m", "curvoco", "--help"],
    "curvoco run": ["-m", "curvoco", "run"],
    "curvoco run, again": ["-m", "curvoco", "run"],
    "FTL, 256 seeds by 1000 rounds": ["-c", SIMULATE + "regret(seeds=256, rounds=1000)"],
    "FTL, 1e6 seeds by 1e4 rounds": ["-c", SIMULATE + "regret(seeds=1e6, rounds=1e4)"],
    "FTL, 1 seed by 1e8 rounds": ["-c", SIMULATE + "regret(seeds=1, rounds=1e8)"],
    **{
        f"float32's error, p = 0.95, {rounds} rounds": [
            "-c",
            SIMULATE + f"error(p=0.95, seeds=16, rounds={rounds})",
        ]
        for rounds in ("2.5e4", "1e6", "1e7")
    },
}


def measure(name: str, arguments: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, *arguments]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} failed")
    seconds, error = time.perf_counter() - began, output.strip() if "error" in name else ""
    return f"{name:42}{seconds:6.1f} s{usage.ru_maxrss / 1024:6.0f} MB  {error}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["JAX_COMPILATION_CACHE_DIR"]:
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"  # as in the default cache
        for name, arguments in JOBS.items():
            os.environ["JAX_ENABLE_COMPILATION_CACHE"] = str(name.startswith("curvoco"))
            print(measure(name, arguments), flush=True)
