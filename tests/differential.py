"""Run a process on each engine, and compare its reports with those of plain JAX."""

import contextlib
import dataclasses
import faulthandler
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulated_gpu
from support import reports_of

from curvoco.base import jaxprs
from curvoco.engine import Tracer, local_hardware
from curvoco.engine.kernel import KernelEngine
from curvoco.engine.kernel import engine as kernel_engine
from curvoco.engine.reference import VmapEngine
from curvoco.engine.scalar import ScalarEngine, Written

SEED_COUNT, ROUND_COUNT = 6, 2
# "one lane" and "unrolled" are the scalar engine in its forms for a single seed and for
# accelerators. "kernel" runs on a simulated card.
ENGINES = ["vmap", "scalar", "one lane", "unrolled", "kernel"]
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 2e-5, "float64": 1e-11}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Process:
    """`initialize(key)` gives a state, `update(state, shared, t)` the next, `observe` a report."""

    initialize: Callable = dataclasses.field(metadata={"static": True})
    update: Callable = dataclasses.field(metadata={"static": True})
    observe: Callable = dataclasses.field(default=lambda state: state, metadata={"static": True})
    shared: tuple = ()

    def start(self, key):
        return self.initialize(key)

    def step(self, state, t):
        return self.update(state, self.shared, t)

    def report(self, state):
        return jax.tree.map(jaxprs.words, self.observe(state))

    def probe(self, key):
        return ()


def make_reporting_process(function):
    """A process that reports `function(key)`."""
    return Process(lambda key: key, lambda key, shared, t: key, function)


def choose_per_seed(key, candidates):
    """One of the arrays in `candidates`, selected by the key."""
    index = jax.random.key_data(key)[1] % np.uint32(len(candidates))
    return jax.lax.select_n(index.astype(np.int32), *map(jnp.asarray, candidates))


@contextlib.contextmanager
def abort_after(timeout):
    """End the test process after `timeout` seconds, since nothing interrupts a compiled loop."""
    faulthandler.dump_traceback_later(timeout, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def trace_process(process):
    """The program and its numbers, in the default float dtype."""
    return Tracer(jax.dtypes.canonicalize_dtype(float))(process)


def build_engine(name, program, team_size=1):
    """Raises `Unsupported` if the engine cannot run the program."""
    if name == "vmap":
        return VmapEngine(program)
    if name in ("scalar", "one lane", "unrolled"):
        return ScalarEngine(Written(program), on_cpu=name != "unrolled" and local_hardware().on_cpu)
    if name == "gpu" and not local_hardware().runs_kernels:
        pytest.skip("needs Hopper or newer")
    engine = KernelEngine(Written(program))
    engine.team_size = lambda trajectory_count: team_size
    return engine


class Comparison:
    """The traced program of a process, and its expected reports with leaves `[..., seed]`."""

    def __init__(self, process):
        self.program, self.numbers = trace_process(process)
        options = {"compiler_options": {"xla_backend_optimization_level": 0}}
        start, step, report = (
            jax.jit(method, **options) for method in (Process.start, Process.step, Process.report)
        )
        reports = []
        with jax.default_device(jax.devices("cpu")[0]):  # where scatters have a defined order
            for index in range(SEED_COUNT):
                state = start(process, jax.random.fold_in(jax.random.key(0), index))
                for t in range(1, ROUND_COUNT + 1):
                    state = step(process, state, np.int32(t))
                reports.append(report(process, state))
        self.expected = jax.tree.map(lambda *leaves: np.stack(leaves, axis=-1), *reports)

    def find_mismatches(self, engine, team_size=1):
        """A message for each leaf that differs from plain JAX. It may raise `Unsupported`."""
        with abort_after(timeout=600):
            actual = self._run_engine(engine, team_size)
        pairs = zip(jax.tree.leaves_with_path(self.expected), jax.tree.leaves(actual), strict=True)
        return [
            f"{engine} {jax.tree_util.keystr(path)}: {message}"
            for (path, expected), leaf in pairs
            if (message := _describe_difference(leaf, expected[..., : leaf.shape[-1]]))
        ]

    def _run_engine(self, name, team_size):
        engine, launch = build_engine(name, self.program, team_size), contextlib.nullcontext()
        if name == "kernel":
            mosaic = kernel_engine.mosaic
            launch = mock.patch.object(mosaic, "as_gpu_kernel", simulated_gpu.as_gpu_kernel)
        seed_count, lane_count = (1, 1) if name == "one lane" else (SEED_COUNT, 8)
        with launch:
            reports = reports_of(engine, self.numbers, 0, seed_count, lane_count, [ROUND_COUNT])
        return jax.tree.map(lambda leaf: leaf[0], reports)


def assert_matches_jax(process, engine, team_size=1):
    mismatches = Comparison(process).find_mismatches(engine, team_size)
    assert not mismatches, "\n".join(mismatches)


def _describe_difference(actual, expected):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}"
    if tolerance := _TOLERANCES.get(expected.real.dtype.name):
        with np.errstate(invalid="ignore"):  # a signalling NaN
            wide = [x.astype(np.complex128) for x in (actual, expected)]
            equal = np.isclose(*wide, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        equal = actual == expected
    if equal.all():
        return None
    return f"{expected.dtype} {actual[~equal][:4]}, expected {expected[~equal][:4]}"
