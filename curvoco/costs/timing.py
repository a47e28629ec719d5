"""Timing one function on one batch."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_BUDGET_SECONDS = 0.05  # for all the repeats of a call
_MAX_REPEATS = 200
_SLOW_SECONDS = 1.0  # beside a first call this long, warming up is nothing


class Timing(NamedTuple):
    compile_seconds: float
    call_seconds: float
    answers: Any


def timed(function: Callable[..., Any], inputs: Sequence[np.ndarray]) -> Timing:
    """Compile `jit(vmap(function))`, and take the fastest of its calls on inputs on the device."""
    arrays = jax.block_until_ready(jax.device_put(list(inputs)))
    start = time.perf_counter()
    compiled = jax.jit(jax.vmap(function)).lower(*arrays).compile()
    compile_seconds = time.perf_counter() - start

    def call() -> tuple[float, Any]:
        start = time.perf_counter()
        answers = compiled(*arrays).block_until_ready()
        return time.perf_counter() - start, answers

    best, answers = call()
    deadline = time.perf_counter() + _BUDGET_SECONDS
    for _ in range(_MAX_REPEATS if best < _SLOW_SECONDS else 0):
        best = min(best, call()[0])
        if time.perf_counter() > deadline:
            break
    return Timing(compile_seconds, best, answers)
