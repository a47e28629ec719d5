"""Switching JAX's 64-bit mode around a user's code."""

import contextlib
import warnings
from collections.abc import Iterator

import jax

from curvoco.base.array_snapshots import snapshot_arrays


@contextlib.contextmanager
def switch_x64(enabled: bool) -> Iterator[None]:
    """`jax.enable_x64(enabled)`, in which NumPy arrays in closures take the dtypes of that mode."""
    with contextlib.ExitStack() as stack:
        if enabled != jax.enable_x64.value:
            stack.enter_context(jax.enable_x64(enabled))
            stack.enter_context(snapshot_arrays())
            # Code that is valid in 32-bit mode may assign a float64 to a float32 array here.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "scatter inputs have incompatible", FutureWarning)
        yield
