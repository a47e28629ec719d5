"""Everything that touches JAX's extension interface, which changes between releases."""

import hashlib
import weakref
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.backend import get_default_device as get_default_device
from jax.extend.backend import register_backend_cache as register_backend_cache
from jax.extend.core import primitives
from jax.extend.random import threefry_prng_impl as threefry_prng_impl

# Primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "remat2": "jaxpr",
    "remat_opt": "fwd_jaxpr",
}


def trace(function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """The closed jaxpr of a function in basic primitives, and the types of what it returns."""
    # JAX remembers traces by function, so a new one makes it read the code and its variables anew.
    traced = jax.jit(lambda *args: function(*args)).trace(*args)
    jaxpr, values = opened(traced.lojax.jaxpr)
    # JAX also remembers a NumPy array's values, edited or not, while its own copy is in use.
    copies = [np.array(value) if isinstance(value, np.ndarray) else value for value in values]
    return jaxpr.with_consts(copies), traced.out_info


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr, and a new list of the values of its constants."""
    return jaxpr, list(jaxpr.consts)


def as_function(closed: Any) -> Callable[..., list[Any]]:
    return core.jaxpr_as_fun(closed)


def primitive(name: str) -> Any:
    return getattr(primitives, f"{name}_p")


def constant_of(variable: Any) -> Any:
    """The value of a literal, or None for a variable."""
    if not isinstance(variable, core.Literal):
        return None
    aval: Any = variable.aval
    return variable.val if is_key(aval) else np.asarray(variable.val, aval.dtype)


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def words(value: Any) -> Any:
    """A random key as its words; anything else as it is."""
    return jax.random.key_data(value) if is_key(value) else value


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def random_sampler(name: str) -> Callable[..., Any]:
    """The private function that implements the primitive `random_{name}`."""
    from jax._src.random import core as samplers  # private, so only its callers may fail

    suffix = "_local" if jax.__version_info__ >= (0, 12) else ""
    return getattr(samplers, f"_{name}_impl{suffix}")


def depends(closed: Any, marked: Sequence[bool]) -> list[bool]:
    """Which outputs may depend on the marked inputs. It errs only towards yes."""
    return _marks(closed.outvars, _reached(closed, marked))


def dependents(closed: Any, marked: Sequence[bool]) -> Iterator[tuple[Any, list[bool]]]:
    """The equations, at any depth, that may depend on the marked inputs, with their own marks."""
    reached = _reached(closed, marked)
    for equation in closed.eqns:
        if any(inputs := _marks(equation.invars, reached)):
            yield equation, inputs
            for inner in core.jaxprs_in_params(equation.params):
                yield from dependents(inner, _passed_on(equation, inputs, inner))


def _passed_on(equation: Any, inputs: list[bool], inner: Any) -> list[bool]:
    """The marks of an inner jaxpr's arguments, which are mostly the equation's last ones."""
    is_loop = equation.primitive.name in ("scan", "while")
    carried = [variable.aval for variable in equation.outvars] if is_loop else []
    given = zip(equation.invars[::-1], inputs[::-1], inner.invars[::-1], strict=False)
    marks = [mark or own.aval != outer.aval or own.aval in carried for outer, mark, own in given]
    return [True] * (len(inner.invars) - len(marks)) + marks[::-1]


def plain_equations(closed: Any) -> Iterator[Any]:
    """The equations, at any depth, that hold no jaxpr."""
    for equation in closed.eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        yield from (e for part in inner for e in plain_equations(part)) if inner else [equation]


def uses(closed: Any, names: Container[str]) -> bool:
    """Whether any of these primitives occurs, at any depth."""
    return any(
        equation.primitive.name in names
        or any(uses(inner, names) for inner in core.jaxprs_in_params(equation.params))
        for equation in closed.eqns
    )


def rewritten(value: Any, rule: Callable[[Any], Callable[..., Any] | None]) -> Any:
    """A jaxpr in which each equation, at any depth, calls the function that `rule` gives it."""
    if isinstance(value, tuple):  # of branches, or the jaxprs of a linear solve
        parts = [rewritten(part, rule) for part in value]
        same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if same else getattr(value, "_make", tuple)(parts)
    if not isinstance(value, core.Jaxpr):
        return value

    def changed(equation: Any) -> Any:
        if function := rule(equation):
            types = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars)
            (call,) = jax.make_jaxpr(jax.jit(function))(*types).eqns
            return call.replace(invars=equation.invars, outvars=equation.outvars)
        params = {name: rewritten(param, rule) for name, param in equation.params.items()}
        same = all(params[name] is param for name, param in equation.params.items())
        return equation if same else equation.replace(params=params)

    equations = [*map(changed, value.eqns)]
    same = all(new is old for new, old in zip(equations, value.eqns, strict=True))
    return value if same else value.replace(eqns=equations)


def list_bodies(equation: Any) -> list[Any]:
    """The jaxprs in the parameters of an equation."""
    return list(core.jaxprs_in_params(equation.params))


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr)


def is_transformed() -> bool:
    """Whether a transformation such as `jit`, `vmap` or `grad` is active."""
    with jax.core.eval_context():
        untransformed = core.get_opaque_trace_state()
    return core.get_opaque_trace_state() != untransformed


def call_rewritten[T](function: Callable[[], T], rule: Callable[[Any], Any]) -> T:
    """The arrays that `function` returns, once its trace is `rewritten` by `rule`."""
    jaxpr, types = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(types), as_function(rewritten(jaxpr, rule))())


def size_in_bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def _reached(jaxpr: Any, marked: Sequence[bool]) -> set[Any]:
    reached = {variable for variable, mark in zip(jaxpr.invars, marked, strict=True) if mark}
    for equation in jaxpr.eqns:
        inputs = _marks(equation.invars, reached)
        if equation.primitive.name == "jit":
            outputs = depends(equation.params["jaxpr"], inputs)
        else:
            outputs = [any(inputs) or bool(equation.effects)] * len(equation.outvars)
        reached.update(v for v, mark in zip(equation.outvars, outputs, strict=True) if mark)
    return reached


def _marks(variables: Sequence[Any], reached: set[Any]) -> list[bool]:
    return [not isinstance(v, core.Literal) and v in reached for v in variables]


_fingerprints: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def fingerprint(closed: Any) -> Hashable:
    """A value that is equal for two jaxprs only if they compute the same, constants included."""
    if closed not in _fingerprints:
        _fingerprints[closed] = _fingerprint(closed)
    return _fingerprints[closed]


def _fingerprint(closed: Any) -> Hashable:
    jaxpr, values = opened(closed)
    numbers: dict[Any, Hashable] = {
        variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])
    }

    def named(variable: Any) -> Hashable:
        return (
            digest(constant_of(variable))
            if isinstance(variable, core.Literal)
            else numbers[variable]
        )

    parts: list[Hashable] = [*map(digest, values), *(v.aval for v in jaxpr.invars)]
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:  # the rest is derivative rules and hints, which no engine runs
            params = {name: params[CALLS[name]]}
        described = tuple((key, _described(value)) for key, value in params.items())
        # `ctx` holds the settings that the equation is lowered by, such as the Threefry variant.
        parts.append((name, tuple(map(named, equation.invars)), described, equation.ctx))
        numbers.update((variable, (len(parts), i)) for i, variable in enumerate(equation.outvars))
    return (*parts, *map(named, jaxpr.outvars))


def collect_constants(jaxpr: Any) -> list[Any]:
    """The values of all the constants and literals in a jaxpr, at any depth."""
    atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
    literals = [constant_of(atom) for atom in atoms if isinstance(atom, core.Literal)]
    inner = [value for part in core.subjaxprs(jaxpr) for value in collect_constants(part)]
    return [*jaxpr.consts, *literals, *inner]


def _described(param: Any) -> Hashable:
    if isinstance(param, core.Jaxpr):
        return fingerprint(param)
    if isinstance(param, tuple | list):
        return tuple(map(_described, param))
    return param


def digest(constant: Any) -> Hashable:
    array = np.asarray(words(constant))
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
