"""A jaxpr as a flat list of operations, for dependency analysis and evaluation in float64."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvoco.base import jaxprs

_FOREIGN_CALLS = ("ffi_call", "io_callback", "pure_callback")


class Operation(NamedTuple):
    """An equation whose variables are replaced by value indices."""

    equation: Any
    inputs: list[int]
    outputs: list[int]
    callers: tuple[Any, ...]  # the enclosing equations, innermost first

    def list_nested(self) -> list["Operation"]:
        """This operation, and those in its loop bodies and branches at any depth."""
        graphs = (
            build_graph(body, (self.equation, *self.callers))
            for body in jaxprs.list_bodies(self.equation)
        )
        inner = (operation for graph in graphs for operation in graph.operations)
        return [self, *(nested for operation in inner for nested in operation.list_nested())]


@dataclasses.dataclass(frozen=True)
class Graph:
    """Calls are inlined. Each output of a loop or branch depends on all of its inputs."""

    operations: list[Operation]
    constants: dict[int, Any]
    inputs: list[int]
    outputs: list[int]

    def find_dependents(self, sources: Iterable[int]) -> set[int]:
        """The indices in `sources`, and those of the values that may depend on them."""
        dependents = set(sources)
        for operation in self.operations:
            if not dependents.isdisjoint(operation.inputs):
                dependents.update(operation.outputs)
        return dependents

    def find_dependencies(self, targets: Iterable[int]) -> set[int]:
        """The indices in `targets`, and those of the values that they may depend on."""
        dependencies = set(targets)
        for operation in reversed(self.operations):
            if not dependencies.isdisjoint(operation.outputs):
                dependencies.update(operation.inputs)
        return dependencies

    def select_operations(self, targets: Iterable[int]) -> list[Operation]:
        """The operations that compute `targets`, in execution order."""
        needed = self.find_dependencies(targets)
        return [item for item in self.operations if not needed.isdisjoint(item.outputs)]

    def can_widen(self) -> bool:
        """Whether every operation has a float64 form."""
        nested = (item for operation in self.operations for item in operation.list_nested())
        return all(item.equation.primitive.name not in _FOREIGN_CALLS for item in nested)

    def evaluate_in_float64(self, inputs: Mapping[int, Any], targets: Sequence[int]) -> list[Any]:
        """The values of `targets`, with all floats widened. It requires `jax.enable_x64`."""
        values = {**self.constants, **inputs}
        for equation, operands, outputs, _ in self.select_operations(targets):
            results = _bind_in_float64(equation, [values[index] for index in operands])
            values.update(zip(outputs, results, strict=True))
        return [_widen_array(values[index]) for index in targets]


def build_graph(jaxpr: Any, callers: tuple[Any, ...] = ()) -> Graph:
    operations: list[Operation] = []
    constants: dict[int, Any] = {}
    counter = itertools.count()

    def add_constant(value: Any) -> int:
        constants[index := next(counter)] = value
        return index

    def inline_jaxpr(jaxpr: Any, inputs: list[int], callers: tuple[Any, ...]) -> list[int]:
        indices = dict(zip(jaxpr.constvars, map(add_constant, jaxpr.consts), strict=True))
        indices.update(zip(jaxpr.invars, inputs, strict=True))

        def get_index(atom: Any) -> int:
            literal = jaxprs.constant_of(atom)
            return indices[atom] if literal is None else add_constant(literal)

        for equation in jaxpr.eqns:
            operands = [*map(get_index, equation.invars)]
            if parameter := jaxprs.CALLS.get(equation.primitive.name):
                outputs = inline_jaxpr(equation.params[parameter], operands, (equation, *callers))
            else:
                outputs = [next(counter) for _ in equation.outvars]
                operations.append(Operation(equation, operands, outputs, callers))
            indices.update(zip(equation.outvars, outputs, strict=True))
        return [*map(get_index, jaxpr.outvars)]

    inputs = [next(counter) for _ in jaxpr.invars]
    outputs = inline_jaxpr(jaxpr, inputs, callers)
    return Graph(operations, constants, inputs, outputs)


def is_float(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.floating)


def widen_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _widen_array(array: Any) -> Any:
    if jaxprs.is_key(array):
        return array
    return jnp.asarray(array, widen_dtype(jnp.result_type(array)))


def _bind_in_float64(equation: Any, operands: list[Any]) -> list[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name == "bitcast_convert_type":  # the bit layout fixes the dtypes
        operands = [jnp.asarray(operands[0], equation.invars[0].aval.dtype)]
    else:
        operands = [*map(_widen_array, operands)]
        params = {name: _widen_param(param) for name, param in params.items()}
    results = primitive.bind(*operands, **params)
    return results if primitive.multiple_results else [results]


def _widen_param(param: Any) -> Any:
    if isinstance(param, np.dtype):
        return widen_dtype(param)
    if isinstance(param, tuple):  # of branches, or of the jaxprs of a linear solve
        items = [*map(_widen_param, param)]
        is_unchanged = all(new is old for new, old in zip(items, param, strict=True))
        return param if is_unchanged else getattr(param, "_make", tuple)(items)
    if not jaxprs.is_jaxpr(param):
        return param
    graph = build_graph(param)

    def evaluate_body(*inputs: Any) -> list[Any]:
        return graph.evaluate_in_float64(
            dict(zip(graph.inputs, inputs, strict=True)), graph.outputs
        )

    types = (jax.ShapeDtypeStruct(aval.shape, widen_dtype(aval.dtype)) for aval in param.in_avals)
    return jax.make_jaxpr(evaluate_body)(*types)
