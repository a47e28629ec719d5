"""A user's function as a pytree, so that `jax.jit` recompiles only when its trace changes."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from curvoco.base import jaxprs
from curvoco.base.pytrees import STATIC, copied, pytree
from curvoco.base.retracing import retrace_user_code


@dataclasses.dataclass(frozen=True)
class Code:
    """A jaxpr that compares and hashes by its fingerprint."""

    fingerprint: Hashable
    output_structure: Any
    jaxpr: Any = field(compare=False)

    def evaluate(self, *arrays: Array) -> Any:
        pairs = zip(arrays, self.jaxpr.in_avals, strict=True)
        outputs = jaxprs.as_function(self.jaxpr)(*(jnp.asarray(a, aval.dtype) for a, aval in pairs))
        return jax.tree.unflatten(self.output_structure, outputs)


@pytree
class TracedFunction:
    """The arrays that the function closes over are its leaves, so they can be differentiated."""

    code: Code = field(metadata=STATIC)
    constants: list[Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.code.evaluate(*self.constants, *jax.tree.leaves(arguments))

    @property
    def output_types(self) -> Any:
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.code.jaxpr.out_avals]
        return jax.tree.unflatten(self.code.output_structure, types)


def trace_function(function: Callable[..., Any], *arguments: Any) -> TracedFunction:
    """Trace `function` for the shapes and dtypes of `arguments`, reading its variables anew."""
    with jax.default_matmul_precision("highest"), retrace_user_code():
        closed, types = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
        jaxpr, constants = jaxprs.opened(closed)
        inputs = jax.tree.leaves(arguments)
        jaxpr, _ = jaxprs.trace(lambda *a: jax.core.eval_jaxpr(jaxpr, *a), constants, *inputs)
    code = Code(jaxprs.fingerprint(jaxpr), jax.tree.structure(types), jaxpr)
    return TracedFunction(code, copied(constants))
