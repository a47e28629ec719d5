"""Every engine gives what plain JAX gives on generated programs.

`CURVOCO_RANDOM_PROGRAMS=100:400` replaces the seeds of the slow test with that range.
"""

import functools
import os

import jax
import pytest
from differential import ENGINES, Comparison
from random_programs import NARROW_DTYPES, WIDE_DTYPES, generate_process

from curvoco.engine.kernel import arithmetic

_SEEDS = range(*map(int, os.environ.get("CURVOCO_RANDOM_PROGRAMS", "6:8").split(":")))
_OPERATION_COUNT = 10


def find_mismatches(seed, engines):
    """The seed also selects the dtypes, and how many threads of a kernel share a trajectory."""
    is_64_bit, has_float16 = seed % 2 == 1, seed % 8 >= 6
    dtypes = NARROW_DTYPES + WIDE_DTYPES * is_64_bit + ["float16"] * has_float16
    if has_float16:  # a kernel does not support it
        engines = [engine for engine in engines if engine not in ("gpu", "kernel")]
    with jax.enable_x64(is_64_bit):
        comparison = Comparison(generate_process(seed, dtypes, _OPERATION_COUNT))
        compare = functools.partial(comparison.find_mismatches, team_size=2 ** (seed % 3))
        return [mismatch for engine in engines for mismatch in compare(engine)]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "engines"), [(0, ["vmap", "kernel"]), (1, ["scalar", "kernel"])])
def test_engines_match_jax(seed, engines):
    assert find_mismatches(seed, engines) == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", _SEEDS)
def test_every_engine_matches_jax(seed):
    assert find_mismatches(seed, ENGINES) == []


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [seed for seed in range(24) if seed % 8 < 6])
def test_real_kernel_matches_jax(seed):
    assert find_mismatches(seed, ["gpu"]) == []


@pytest.mark.slow
def test_a_wrong_instruction_is_detected(monkeypatch):
    monkeypatch.setitem(arithmetic._SINGLE, "max", arithmetic._SINGLE["min"])
    assert any(find_mismatches(seed, ["kernel"]) for seed in range(4))
