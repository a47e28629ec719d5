"""Make JAX read the current values of the variables and arrays that a user's code closes over.

JAX caches the trace of a function under `jit`, `checkpoint`, `cond` or a loop by the function's
identity. A new trace context for each call would also retrace `jax.numpy`, at about 100 ms and 1 MB
of cache a call, so only the entries of other functions are evicted. That takes private
interfaces; if they change, each scope gets a new trace context.
"""

import contextlib
import functools
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from curvoco.base.array_snapshots import drop_meshes, snapshot_arrays
from curvoco.base.fallback import warn_of_changed_interface

_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
_CALLBACK_PARAMETERS = frozenset(["f", "fn", "fun", "func", "funcs"])  # as in `jnp.piecewise`

# Its value separates the cache entries that are made in a scope from those of the user's own calls.
_trace_context = jax.make_user_context()
_MARKER = object()
_self_contained: set[Callable[..., Any]] = set()


def keep_traces[F: Callable[..., Any]](function: F) -> F:
    """Exempt from eviction a function that is never jitted on user code."""
    _self_contained.add(function)
    return function


@contextlib.contextmanager
def retrace_user_code() -> Iterator[None]:
    """A scope in which JAX uses no trace of a user's function, and no array, from before it.

    It works eagerly and under any transformation. A jitted function that is called in the scope
    is traced again in the next one, and compiled again unless it was called under another trace.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_evict_on_exit())
        except (ImportError, AttributeError, TypeError) as error:
            warn_of_changed_interface(error)
            stack.enter_context(_trace_context(object()))
        stack.enter_context(snapshot_arrays())
        if jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(drop_meshes())
        yield


@contextlib.contextmanager
def _evict_on_exit() -> Iterator[None]:
    from jax._src import ad_checkpoint, config, custom_derivatives, pjit
    from jax._src.interpreters import partial_eval
    from jax._src.lax import lax

    weak_caches: list[Any] = [
        partial_eval.trace_to_jaxpr,
        pjit._infer_params_cached,
        ad_checkpoint._trace_to_jaxpr,
        lax._trace_composite_to_jaxpr,
    ]
    strong_caches: list[Any] = [
        custom_derivatives._closure_convert_for_avals,
        lax._reduction_jaxpr,
        lax._variadic_reduction_jaxpr,
    ]
    with _trace_context(_MARKER), config.UserContext(_create_dispatch_key(), object()):
        index = [value is _MARKER for value in config.trace_context()].index(True)
        try:
            yield
        finally:
            _evict_user_traces(weak_caches, strong_caches, index)


@functools.cache
def _create_dispatch_key() -> Any:
    """A setting that keys only the dispatch cache of `jit`, which cannot evict one function."""
    from jax._src.config import config_ext

    return config_ext.Config("curvoco_scope", None, include_in_jit_key=True)


def _evict_user_traces(weak_caches: list[Any], strong_caches: list[Any], index: int) -> None:
    """Evict the functions that may run a user's code and have the marker at context `index`."""
    for cache in weak_caches:
        references = {key[0] for key in cache.cache_keys() if _is_marked(key[1], index)}
        for function in [reference() for reference in references]:
            if function is not None and not _is_self_contained(function):
                cache.evict_weakref(function)
    for cache in strong_caches:
        keys = [key for key in cache.cache_keys() if _is_marked(key[0], index)]
        if not all(_is_self_contained(args[0]) for _, args, _ in keys):
            cache.cache_clear()


def _is_marked(context: tuple[Any, ...], index: int) -> bool:
    return len(context) > index and context[index] is _MARKER  # an older context may be shorter


def _is_self_contained(function: Any) -> bool:
    """Whether `function` is exempt, or is JAX's, is no wrapper or method, and takes no callback."""
    if not isinstance(function, types.FunctionType):
        return False
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return function in _self_contained or (
        code.co_filename.startswith(_JAX_DIRECTORY)
        and "." not in code.co_qualname
        and _CALLBACK_PARAMETERS.isdisjoint(parameters)
    )
