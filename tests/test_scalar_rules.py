"""Each thing that a user may write gives the same under the scalar engine as under `jax.vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from everyday import (
    GROUPS,
    TABLE,
    Evaluate,
    assert_engine_agrees,
    control_flow,
    indexing,
    inverses,
    one_solve,
    rejection_draws,
    solves,
)
from support import slow_but

from curvoco.engine import Tracer
from curvoco.engine.scalar import ScalarEngine, Unsupported, Written

SCALAR = functools.partial(ScalarEngine, on_cpu=jax.default_backend() == "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("function", slow_but([*GROUPS, solves, inverses, rejection_draws], GROUPS))
def test_on_small_arrays(function):
    assert_engine_agrees(SCALAR, function, 3)


@pytest.mark.parametrize("function", [*GROUPS, one_solve])
@pytest.mark.slow
def test_on_packed_arrays_in_float64(x64, function):
    assert_engine_agrees(SCALAR, function, 5, np.float64)


@pytest.mark.slow
@pytest.mark.parametrize("function", [indexing, control_flow])
def test_on_a_single_lane(function):
    assert_engine_agrees(SCALAR, function, 3, lanes=1)


@pytest.mark.slow
def test_in_the_form_for_accelerators():
    assert_engine_agrees(functools.partial(ScalarEngine, on_cpu=False), control_flow, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda key, x, a, i: jnp.linalg.eigh(a)[0], "eigh"),
        (lambda key, x, a, i: jnp.abs(jnp.fft.fft(x)), "complex|fft"),
        (lambda key, x, a, i: jnp.sum(TABLE * x), "more than 8192 entries"),
        (lambda key, x, a, i: jnp.sort(jnp.tile(x, 20)), "a sort only up to size 32"),
    ],
)
def test_what_it_cannot_do_it_names(function, reason):
    program, _ = Tracer(np.dtype(np.float32))(Evaluate(function, 3))
    with pytest.raises(Unsupported, match=reason):
        Written(program)
