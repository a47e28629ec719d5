"""JAX's own table of test cases for its primitives, on every engine.

With `CURVOCO_HARNESS_STRIDE=1`, each engine gets every case instead of a sample.
"""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differential import (
    GPU,
    Comparison,
    build_engine,
    choose_per_seed,
    make_reporting_process,
    trace_process,
)

from curvoco.engine.scalar import Unsupported

_BATCH_SIZE = 20
_STRIDES = {"gpu": 7, "kernel": 67, "scalar": 251, "vmap": 307}


def sample_harnesses(stride):
    """Every `stride`th case. The table is ordered by primitive, so all of it is sampled."""
    from jax._src.internal_test_util.test_harnesses import all_harnesses  # takes a second

    return [harness for harness in all_harnesses if harness.filter("cpu")][::stride]


def make_case(harness):
    """A function of a key, which evaluates the harness on one of two draws of its arguments."""
    draws = [harness.dyn_args_maker(np.random.RandomState(seed)) for seed in (0, 1)]

    def evaluate_harness(key):
        def choose_argument(*leaves):  # never a constant to the graph, even if the draws are equal
            chosen = choose_per_seed(key, leaves)
            return jnp.where(jax.random.key_data(key)[0] == 0, jnp.zeros_like(chosen), chosen)

        args = jax.tree.map(choose_argument, *draws)
        return jax.tree.map(jnp.asarray, harness.dyn_fun(*args))

    return evaluate_harness


def is_supported(case, engine):
    program, _ = trace_process(make_reporting_process(case))
    try:
        build_engine("scalar" if engine == "vmap" else engine, program)
    except Unsupported as reason:
        assert "parameter" not in str(reason)  # the table of parameters is out of date
        return False
    return True


def find_batch_mismatches(cases, engine):
    process = make_reporting_process(lambda key: {name: case(key) for name, case in cases})
    return Comparison(process).find_mismatches(engine)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vmap", "scalar", "kernel", GPU])
def test_engine_matches_jax_on_its_primitive_cases(x64, engine):
    harnesses = sample_harnesses(int(os.environ.get("CURVOCO_HARNESS_STRIDE", _STRIDES[engine])))
    cases = [(harness.fullname, make_case(harness)) for harness in harnesses]
    supported = [(name, case) for name, case in cases if is_supported(case, engine)]
    assert len(supported) > len(cases) / 2
    mismatches = []
    for batch in itertools.batched(supported, _BATCH_SIZE):
        mismatches += find_batch_mismatches(batch, engine)
        jax.clear_caches()  # compiled code takes memory maps, of which a process has 65,530
    assert not mismatches, "\n".join(mismatches)
