import contextlib
import copy
import os
import signal
import time
from pathlib import Path

import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings

from curvoco.engine import schedule
from curvoco.engine.caches import cache_by_program

# Most tests compile much and run little, and LLVM's optimizer would take half of their time. It
# runs for long jobs, in child processes, under `optimized_compiles`, or if this variable is set.
jax.config.update("jax_disable_most_optimizations", "CURVOCO_OPTIMIZE_TESTS" not in os.environ)
LONG_JOB_EQUATIONS = 3e8  # about a second without the optimizer

matplotlib.use("agg")
os.environ["MPLBACKEND"] = "agg"
# Several test processes share a GPU, and JAX would give the first of them most of its memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # commands would fill the user's own
# A shell has its background jobs ignore Ctrl-C, and the commands that tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@cache_by_program
def enable_optimizer(engine):
    optimized = copy.copy(engine)
    optimized.compiler_options = engine.compiler_options | {"xla_backend_optimization_level": 3}
    return optimized


def choose_engine(name, program, trajectories, rounds, hardware, *args, choose=schedule.choose):
    engine = choose(name, program, trajectories, rounds, hardware, *args)
    equation_count = max(trajectories, 8) * rounds * program.extent.equations
    is_long = hardware.on_cpu and equation_count > LONG_JOB_EQUATIONS
    return enable_optimizer(engine) if is_long else engine


schedule.choose = choose_engine


START = pytest.StashKey[float]()


def pytest_runtest_setup(item):
    item.stash[START] = time.monotonic()
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


def pytest_runtest_teardown(item):
    """Compiled code takes memory maps, and Linux ends a process that has 65,530 of them."""
    maps, may_have_compiled = (
        Path("/proc/self/maps"),
        time.monotonic() > item.stash.get(START, 0) + 0.1,
    )
    if may_have_compiled and maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def optimized_compiles():
    """Compile as users do: for tests of rounding, or of the bits that a child process computes."""
    earlier = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()  # the setting is not in their keys
    yield
    jax.config.update("jax_disable_most_optimizations", earlier)
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A context manager that gives a list with an entry for each compilation inside it."""

    @contextlib.contextmanager
    def watch():
        seen = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                seen.append(details)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch
