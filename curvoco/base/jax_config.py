"""JAX's configuration: as a cache key, in a checkpoint, in worker threads, and during a call."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from curvoco.base import jaxprs
from curvoco.base.fallback import warn_of_changed_interface

# JAX traces by these settings, but they change no result. The dtype stands for `jax_enable_x64`.
_RESULT_NEUTRAL = frozenset(
    [
        "jax_allowed_constants_max_bytes",
        "jax_check_static_indices",
        "jax_debug_key_reuse",
        "jax_default_device",
        "jax_default_matmul_precision",
        "jax_enable_pgle",
        "jax_enable_x64",
        "jax_hlo_source_file_canonicalization_regex",
        "jax_mutable_array_checks",
        "jax_numpy_dtype_promotion",
        "jax_numpy_rank_promotion",
        "jax_pgle_profiling_runs",
    ]
)


def get_platform() -> str:
    """The platform that will run a computation: that of `jax.default_device`, if it is set."""
    return jaxprs.get_default_device().platform


def get_local_devices() -> list[jax.Device]:
    """This process's devices on the platform that will run."""
    return jax.local_devices(backend=get_platform())


def get_trace_settings() -> tuple[tuple[str, Hashable], ...]:
    """The names and values of all the settings that JAX traces or lowers by, as a cache key."""
    try:
        from jax._src.config import trace_context, trace_context_names
    except ImportError as error:
        warn_of_changed_interface(error)
        return tuple((name, repr(value)) for name, value in jax.config.values.items())
    settings = zip(trace_context_names(), trace_context(), strict=True)
    return *settings, ("jax_default_prng_impl", jax.default_prng_impl.value)


def describe_trace_settings() -> dict[str, Any]:
    """The settings that can change a result, by name, as JSON values."""
    return {
        name: value if isinstance(value, int | str | None) else str(value)
        for name, value in get_trace_settings()
        if name.startswith("jax_") and name not in _RESULT_NEUTRAL
    }


def bind_thread_settings[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` so that any thread runs it with the calling thread's JAX settings."""
    states = [value for value in vars(jax).values() if isinstance(value, type(jax.enable_x64))]
    settings = [(state, state.value) for state in states]

    def run_with_settings(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for state, value in settings:
                stack.enter_context(state(value))
            return function(*args, **kwargs)

    return run_with_settings


@contextlib.contextmanager
def isolate_execution() -> Iterator[None]:
    """Suspend the caller's `jax.disable_jit`, `jax.set_mesh` and `jax.transfer_guard`.

    The engines compile ahead of time, shard over their own mesh and pass NumPy arrays.
    """
    with jax.disable_jit(False), jax.set_mesh(None), jax.transfer_guard("allow"):
        yield


def get_optimization_options(level: int) -> dict[str, Any]:
    """XLA's options for an LLVM optimization `level`, unless the process has turned it off."""
    if jax.config.read("jax_disable_most_optimizations"):
        return {}
    return {"xla_backend_optimization_level": level}
