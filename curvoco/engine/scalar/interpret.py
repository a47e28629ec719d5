"""Evaluate a jaxpr on arrays of graph nodes."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import lax

from curvoco.base import jaxprs
from curvoco.base.jax_config import get_platform
from curvoco.engine.scalar.cells import Cells, Table, Value, array_of, check_size, stored_type
from curvoco.engine.scalar.expansions import EXPANSIONS
from curvoco.engine.scalar.graph import Loop, Node, Unsupported, get_identity
from curvoco.engine.scalar.indexing import Windows, gather, scatter
from curvoco.engine.scalar.moves import MOVES
from curvoco.engine.scalar.parameters import check_parameters

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bitcast_convert_type cbrt ceil clamp clz cos cosh cospi digamma div eq eq_to erf erf_inv erfc
    exp exp2 exp2m1 expm1 floor fma fmuladd ge gt integer_pow is_finite le le_to lgamma log log1p
    log2 log2p1 logistic lt lt_to max min mulhi ne neg nextafter not one_minus_square or
    population_count pow reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi
    xor
"""
_UNCHANGED = "copy device_put name random_clone random_unwrap random_wrap stage stop_gradient"
ELEMENTWISE, UNCHANGED = frozenset(_ELEMENTWISE.split()), frozenset(_UNCHANGED.split())
COMBINERS = {
    "reduce_and": "and",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "or",
    "reduce_prod": "mul",
    "reduce_sum": "add",
    "reduce_xor": "xor",
    "scatter-add": "add",
    "scatter-max": "max",
    "scatter-min": "min",
    "scatter-mul": "mul",
    "scatter-sub": "sub",
}


class Interpreter:
    """Engines compute untaken branches and finished iterations too, and hoist invariant loops.

    So `active` is the condition under which JAX would run the current code, and it is part of the
    test of every `while` in that code. Such a loop ends at once where JAX would not have run it.
    """

    def __init__(self, cells: Cells) -> None:
        self.cells, self.graph = cells, cells.graph
        self.active = self.graph.constant(True)

    def evaluate(self, jaxpr: Any, args: Sequence[Value], counted: bool = False) -> list[Value]:
        """With `counted`, a top-level `while` has the same positive trip count for all seeds."""
        pairs = zip(jaxpr.consts, jaxpr.constvars, strict=True)
        constants = [self.cells.constant(value, variable.aval) for value, variable in pairs]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

        def read(variable: Any) -> Value:
            literal = jaxprs.constant_of(variable)
            if literal is None:
                return values[variable]
            return self.cells.constant(literal, variable.aval)

        for equation in jaxpr.eqns:
            outputs = self._evaluate_equation(equation, list(map(read, equation.invars)), counted)
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _evaluate_equation(
        self, equation: Any, args: Sequence[Value], counted: bool
    ) -> Sequence[Value]:
        name = equation.primitive.name
        rule = self._evaluate_counted_loop if counted and name == "while" else self.get_rule(name)
        check_parameters(equation)
        types = [stored_type(variable.aval) for variable in equation.outvars]
        if not equation.effects and not any(stored.size for stored in types):
            return [array_of([], stored.shape) for stored in types]
        outputs = rule(equation, *args)
        if not all(map(_has_type, outputs, types)):
            raise Unsupported(f"it has no rule for this use of {name}")
        return outputs

    def get_rule(self, name: str) -> Callable[..., Sequence[Value]]:
        families = [
            (jaxprs.CALLS, self._call),
            (UNCHANGED, lambda equation, *args: args),
            (ELEMENTWISE, self._elementwise),
            (MOVES, self._move),
            (EXPANSIONS, self._expand),
            (
                ["scatter", *COMBINERS],
                self._scatter if name.startswith("scatter") else self._reduce,
            ),
        ]
        rule = next((rule for names, rule in families if name in names), None)
        rule = rule or getattr(self, f"_primitive_{name}", None)
        if rule is None:
            raise Unsupported(f"it has no rule for the primitive {name}")
        return rule

    def _call(self, equation: Any, *args: Value) -> list[Value]:
        return self.evaluate(equation.params[jaxprs.CALLS[equation.primitive.name]], args)

    def _expand(self, equation: Any, *args: Value) -> list[Value]:
        name = equation.primitive.name
        rule = functools.partial(EXPANSIONS[name], **equation.params)
        types = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
        for variable in equation.outvars:
            check_size(variable.aval.shape)
        with equation.ctx.manager:  # it holds `jax_threefry_partitionable` as it was when traced
            expansion, _ = jaxprs.trace(rule, *types)
        return self.evaluate(expansion, args, counted=name == "scan")

    def _elementwise(self, equation: Any, *args: Value) -> list[Value]:
        name, out = equation.primitive.name, equation.outvars[0].aval
        arrays = list(map(self.cells.of, args))
        if name == "select_n" and jaxprs.is_key(out):
            arrays[0] = arrays[0][..., None]
        elif any(jaxprs.is_key(variable.aval) for variable in equation.invars):
            raise Unsupported(f"it has no rule for {name} on random keys")
        dtype = stored_type(out).dtype
        apply = functools.partial(self.graph.apply, equation.primitive, equation.params, dtype)
        return [self.cells.each(apply, *arrays)]

    def _primitive_convert_element_type(self, equation: Any, operand: Value) -> list[Value]:
        old, new = (v.aval.dtype for v in (*equation.invars, *equation.outvars))
        if old == new:
            return [operand]
        return [self.cells.each(lambda x: self.graph.convert(x, new), self.cells.of(operand))]

    def _primitive_mul(self, equation: Any, *factors: Value) -> list[Value]:
        dtype = equation.outvars[0].aval.dtype  # with `out_dtype`, JAX converts the factors first

        def multiply(*nodes: Node) -> Node:
            return self.graph.op("mul", *(self.graph.convert(node, dtype) for node in nodes))

        return [self.cells.each(multiply, *map(self.cells.of, factors))]

    def _primitive_optimization_barrier(self, equation: Any, *args: Value) -> list[Value]:
        """Keep a barrier where XLA could otherwise regroup constants, as in `(x + 1e8) - 1e8`."""

        def protect(node: Node) -> Node:
            has_constant = node.kind == "apply" and any(x.kind == "constant" for x in node.args)
            if has_constant and node.dtype.kind == "f":
                return self.graph.apply(equation.primitive, {}, node.dtype, node)
            return node

        return [arg if isinstance(arg, Table) else self.cells.each(protect, arg) for arg in args]

    def _move(self, equation: Any, *args: Value) -> list[Value]:
        """Move the entries' positions, then fetch the entries. A key's words travel together."""
        avals = [variable.aval for variable in equation.invars]
        for variable in equation.outvars:
            check_size(variable.aval.shape)
        ends = itertools.accumulate(aval.size for aval in avals)
        pairs = zip(avals, ends, strict=True)
        places = [np.arange(end - aval.size, end).reshape(aval.shape) for aval, end in pairs]
        moved = jax.tree.leaves(MOVES[equation.primitive.name](*places, **equation.params))
        words = (2,) if jaxprs.is_key(avals[0]) else ()
        if len(args) == 1 and isinstance(table := args[0], Table) and not words:
            pick = functools.partial(self.graph.pick, table.node)
            return [array_of(map(pick, np.ravel(at).tolist()), np.shape(at)) for at in moved]
        pool = np.concatenate([self.cells.of(arg).reshape(-1, *words) for arg in args])
        return [pool[np.ravel(at)].reshape((*np.shape(at), *words)) for at in moved]

    def _reduce(self, equation: Any, operand: Value) -> list[Value]:
        name, array = equation.primitive.name, self.cells.of(operand)
        if array.size == 0:
            aval = equation.outvars[0].aval
            identity = get_identity(COMBINERS[name], aval.dtype)
            return [self.cells.constant(np.full(aval.shape, identity), aval)]
        return [self._fold(name, array, equation.params["axes"])]

    def _fold(self, name: str, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        combine = functools.partial(
            self.cells.each, functools.partial(self.graph.op, COMBINERS[name])
        )
        for axis in sorted(axes, reverse=True):
            rest = (*array.shape[:axis], *array.shape[axis + 1 :])
            packs = self.cells.packs_along(array, axis)
            if packs and all(pack.size for pack in packs):
                array = array_of((self.graph.fold(name, pack) for pack in packs), rest)
            else:
                layers = np.moveaxis(array, axis, 0)
                array = functools.reduce(combine, (layers[i, ...] for i in range(len(layers))))
        return array

    def _primitive_iota(self, equation: Any) -> list[Value]:
        aval = equation.outvars[0].aval
        check_size(aval.shape)
        return [self.cells.constant(np.indices(aval.shape)[equation.params["dimension"]], aval)]

    def _primitive_platform_index(self, equation: Any) -> list[Value]:
        here = {"gpu": "cuda"}.get(get_platform(), get_platform())
        fits = [names is None or here in names for names in equation.params["platforms"]]
        return [self.cells.constant(fits.index(True), equation.outvars[0].aval)]

    def _primitive_custom_linear_solve(self, equation: Any, *args: Value) -> list[Value]:
        lengths = equation.params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        solve_args = [*args[first : first + lengths.solve], *args[sum(lengths) :]]
        return self.evaluate(equation.params["jaxprs"].solve, solve_args)

    def _primitive_gather(self, equation: Any, operand: Value, indices: Value) -> list[Value]:
        params, out = equation.params, equation.outvars[0].aval
        stored, fill = stored_type(out), None
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            fill = self.graph.constant(np.asarray(params["fill_value"]).astype(stored.dtype))
        windows = _get_windows(equation, out)
        return [gather(self.cells, operand, self.cells.of(indices), windows, stored.shape, fill)]

    def _primitive_dynamic_slice(
        self, equation: Any, operand: Value, *starts: Value
    ) -> list[Value]:
        shape = stored_type(equation.outvars[0].aval).shape
        return [gather(self.cells, operand, *self._one_window(shape, starts), shape, None)]

    def _primitive_dynamic_update_slice(
        self, equation: Any, operand: Value, update: Value, *starts: Value
    ) -> list[Value]:
        indices, windows = self._one_window(update.shape, starts)
        arrays = self.cells.of(operand), indices, self.cells.of(update)
        return [scatter(self.cells, *arrays, windows, lambda old, new: new, clip=True)]

    def _one_window(self, shape: Any, starts: Sequence[Value]) -> tuple[np.ndarray, Windows]:
        indices = array_of(map(self._number, starts), (len(starts),))
        return indices, Windows(range(len(shape)), (), range(len(starts)))

    def _scatter(self, equation: Any, *args: Value) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if params["update_consts"]:
            raise Unsupported(f"it has no rule for {name} with a function that closes over arrays")
        if params["update_jaxpr"] is not None and jaxprs.is_key(equation.outvars[0].aval):
            raise Unsupported(f"it has no rule for {name} that combines random keys")

        def combine(old: Node, new: Node) -> Node:
            if name in COMBINERS:
                return self.graph.op(COMBINERS[name], old, new)
            if params["update_jaxpr"] is None:
                return new
            pair = [array_of([node], ()) for node in (old, new)]
            return self._number(self.evaluate(params["update_jaxpr"], pair)[0])

        operand, indices, updates = map(self.cells.of, args)
        windows = _get_windows(equation, equation.invars[2].aval)
        clip = params["mode"] == lax.GatherScatterMode.CLIP
        return [scatter(self.cells, operand, indices, updates, windows, combine, clip)]

    def _primitive_cond(self, equation: Any, index: Value, *args: Value) -> list[Value]:
        which, branches = self._number(index), equation.params["branches"]
        if which.kind == "constant":
            return self.evaluate(branches[int(which.detail)], args)
        cases = []
        for number, branch in enumerate(branches):
            taken = self.graph.op("eq", which, self.graph.constant(which.dtype.type(number)))
            scope = self._enter_scope(self._and_active(taken))
            cases.append(self._flat(scope.evaluate(branch, args)))
        results = self.graph.branch(which, cases, self._inputs(equation.outvars))
        return self._shaped(results, equation.outvars)

    def _evaluate_counted_loop(self, equation: Any, *args: Value) -> list[Value]:
        return self._primitive_while(equation, *args, guarded=False)

    def _primitive_while(self, equation: Any, *args: Value, guarded: bool = True) -> list[Value]:
        params, variables = equation.params, equation.outvars
        test_end = params["cond_nconsts"]
        body_end = test_end + params["body_nconsts"]
        carried = self._inputs(variables)
        carry = self._shaped(carried, variables)
        (test,) = self.evaluate(params["cond_jaxpr"], [*args[:test_end], *carry])
        going = self.cells.of(test)
        if guarded:
            going = self.cells.each(self._and_active, going)
        any_going = self._fold("reduce_or", going, range(going.ndim)).item()
        scope = self._enter_scope(any_going) if guarded else self
        updates = scope.evaluate(params["body_jaxpr"], [*args[test_end:body_end], *carry])
        if going.ndim:  # a loop under the program's own vmap: each member stops on its own
            select = functools.partial(self.graph.op, "select_n")
            updates = [
                self.cells.each(
                    select,
                    going[(..., *[None] * (len(old.shape) - going.ndim))],
                    *map(self.cells.of, (old, new)),
                )
                for old, new in zip(carry, updates, strict=True)
            ]
        loop = Loop(tuple(carried), any_going, tuple(self._flat(updates)), going.ndim > 0)
        return self._shaped(self.graph.loop(loop, self._flat(args[body_end:])), variables)

    def _and_active(self, condition: Node) -> Node:
        if self.active is self.graph.constant(True):
            return condition
        return self.graph.op("and", self.active, condition)

    def _enter_scope(self, active: Node) -> Self:
        scope = copy.copy(self)
        scope.active = active
        return scope

    def _number(self, value: Value) -> Node:
        return self.cells.of(value).item()

    def _inputs(self, variables: Sequence[Any]) -> list[Node]:
        return [node for v in variables for node in self.cells.inputs(stored_type(v.aval))]

    def _flat(self, values: Sequence[Value]) -> list[Node]:
        return [node for value in values for node in self.cells.columns(self.cells.of(value))]

    def _shaped(self, nodes: Sequence[Node], variables: Sequence[Any]) -> list[Value]:
        """The inverse of `_flat`."""
        rest = iter(nodes)
        return [self.cells.from_columns(rest, stored_type(v.aval).shape) for v in variables]


def _has_type(value: Value, stored: jax.ShapeDtypeStruct) -> bool:
    nodes = [value.node] if isinstance(value, Table) else value.flat[:1]
    return value.shape == stored.shape and all(node.dtype == stored.dtype for node in nodes)


def _get_windows(equation: Any, aval: Any) -> Windows:
    """The dimension numbers for windows of type `aval`. Each spans the words of a random key."""
    windows = Windows(*equation.params["dimension_numbers"])
    if not jaxprs.is_key(aval):
        return windows
    return windows._replace(window_axes=(*windows.window_axes, aval.ndim))
