"""From a process to its program, with a cache that never returns an outdated trace."""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from curvoco.base import jaxprs
from curvoco.base.jax_config import get_trace_settings
from curvoco.base.pytrees import is_built_in, is_numeric, is_real
from curvoco.base.retracing import retrace_user_code
from curvoco.engine.caches import record_orphan
from curvoco.engine.program import INDEX, KEY_IMPL, KEY_WORDS, Program

_MAX_CACHED_TRACES = 256


class Process(Protocol):
    """A pytree with pure methods for one trajectory. Its numbers may change between runs."""

    def start(self, key: Array) -> Any: ...

    def step(self, state: Any, t: Array) -> Any: ...

    def report(self, state: Any) -> Any: ...

    def probe(self, key: Array) -> Any:
        """Call each function that a user wrote once, and return what they gave."""


class Tracer:
    """Traces the processes of one call, reusing earlier traces that are still true."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._get_program = functools.cache(_get_current_program)
        self._converted: dict[int, tuple[Any, Any]] = {}

    def __call__(self, process: Process) -> tuple[Program, list[np.ndarray]]:
        """The program, and the numbers to run it with."""
        leaves, structure = jax.tree.flatten(process)
        numbers = [self._number(leaf) for leaf in leaves if is_numeric(leaf)]
        slots = tuple(None if is_numeric(leaf) else _Fixed(leaf) for leaf in leaves)
        types = tuple(jax.ShapeDtypeStruct(number.shape, number.dtype) for number in numbers)
        signature = _Signature(structure, slots, types, self._dtype, get_trace_settings())
        return self._get_program(signature, is_built_in(process)), numbers

    def _number(self, leaf: Any) -> Any:
        """The points of a sweep share one copy. The leaf is kept so that its id is not reused."""
        if id(leaf) not in self._converted:
            self._converted[id(leaf)] = leaf, self._convert(leaf)
        return self._converted[id(leaf)][1]

    def _convert(self, leaf: Any) -> Any:
        if jaxprs.is_key(leaf):  # through the host, which drops its device and its mesh
            words = np.asarray(jaxprs.words(leaf))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
        dtype = (
            self._dtype if is_real(leaf) else jax.dtypes.canonicalize_dtype(np.result_type(leaf))
        )
        with np.errstate(over="ignore"):  # the run then reports that it is not finite
            return np.asarray(leaf, dtype)


class _Fixed:
    """A leaf that is not traced: a Python int, compared by value, or an object, by identity."""

    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf
        self.key = (type(leaf), leaf if isinstance(leaf, int) else id(leaf))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self.key == other.key


class _Signature(NamedTuple):
    """A process without its numbers."""

    structure: Any
    slots: tuple[_Fixed | None, ...]  # for each leaf, None if it is a number
    types: tuple[jax.ShapeDtypeStruct, ...]
    dtype: np.dtype  # what `jnp.zeros(2)` means while it is traced
    settings: Hashable

    def trace(self, method: str, *types: Any, keyed: bool = False) -> tuple[Any, Any]:
        def call(numbers: tuple[Array, ...], *args: Any) -> Any:
            rest = iter(numbers)
            leaves = [next(rest) if slot is None else slot.leaf for slot in self.slots]
            args = (jax.random.wrap_key_data(*args, impl=KEY_IMPL),) if keyed else args
            return getattr(jax.tree.unflatten(self.structure, leaves), method)(*args)

        with jax.default_matmul_precision("highest"):
            return jaxprs.trace(call, self.types, *([KEY_WORDS] if keyed else types))


class _WeakKey:
    """A signature that does not keep a user's functions and objects, or their arrays, alive."""

    def __init__(self, signature: _Signature) -> None:
        self._hash = hash(signature)
        self._references: list[Any] = []
        slots = [slot and slot.key for slot in signature.slots]
        self._value = self._weaken_structure(signature.structure), slots, signature[2:]
        # An id identifies a leaf only while that is alive, so one without weak references is held.
        self._leaves = [slot and self._weaken(slot.leaf) for slot in signature.slots]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WeakKey) and self._value == other._value

    def is_expired(self) -> bool:
        return any(reference() is None for reference in self._references)

    def _weaken_structure(self, structure: Any) -> Any:
        if structure.node_data() is None:
            return None
        node_type, static = structure.node_data()
        fields = static if type(static) is tuple else [static]
        weakened = [self._weaken(field) if callable(field) else field for field in fields]
        return node_type, weakened, [*map(self._weaken_structure, structure.children())]

    def _weaken(self, value: Any) -> Any:
        make_reference: Any = weakref.WeakMethod if inspect.ismethod(value) else weakref.ref
        with contextlib.suppress(TypeError):  # the type has no weak references
            self._references.append(value := make_reference(value, _evict_expired_traces))
        return value


@dataclasses.dataclass(frozen=True)
class _Trace:
    program: Program
    probe_fingerprint: Hashable

    def __post_init__(self) -> None:
        size = self.program.constant_bytes
        weakref.finalize(self, record_orphan, hash(self.program), size).atexit = False


class _TraceCache(dict[_WeakKey, _Trace]):
    """In order of last use."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    cache_clear = dict.clear


_traces = _TraceCache()
jaxprs.register_backend_cache(_traces, "curvoco's traces")


def _evict_expired_traces(_reference: Any) -> None:
    for key in list(_traces):
        if key.is_expired():
            _traces.pop(key, None)


def _get_current_program(signature: _Signature, built_in: bool) -> Program:
    """A user's code may read variables that have changed, so every call traces its probe."""
    key = _WeakKey(signature)
    trace = _traces.pop(key, None)
    if trace and not built_in and trace.probe_fingerprint != _trace_probe(signature)[1]:
        trace = None
    if trace is None:
        program = _trace_program(signature)  # before the probe, which has fewer input checks
        trace = _Trace(program, None if built_in else _fingerprint_repeatable_probe(signature))
    _traces[key] = trace
    for oldest in list(_traces)[:-_MAX_CACHED_TRACES]:
        _traces.pop(oldest, None)
    return trace.program


def _trace_probe(signature: _Signature) -> tuple[Any, Hashable]:
    """The probe's jaxpr, and a fingerprint of that and of the names of its outputs."""
    with retrace_user_code():
        jaxpr, outputs = signature.trace("probe", keyed=True)
    paths = tuple(path for path, _ in jax.tree.leaves_with_path(outputs))
    return jaxpr, (jaxprs.fingerprint(jaxpr), paths)


def _fingerprint_repeatable_probe(signature: _Signature) -> Hashable:
    probes, fingerprints = zip(_trace_probe(signature), _trace_probe(signature), strict=True)
    first, second = ([*map(jaxprs.digest, jaxprs.collect_constants(probe))] for probe in probes)
    if first != second:
        raise ValueError(
            "a function gives new numbers each time it is traced, and a run would freeze one "
            "of them. Draw from the key with jax.random, not from numpy.random or random"
        )
    return fingerprints[0]


def _trace_program(signature: _Signature) -> Program:
    with retrace_user_code():
        start, state = signature.trace("start", keyed=True)
        step, _ = signature.trace("step", state, INDEX)
        report, report_type = signature.trace("report", state)
    fingerprint = (*map(jaxprs.fingerprint, (start, step, report)), jax.tree.structure(report_type))
    return Program(fingerprint, signature.settings, start, step, report, report_type)
