"""Refuse the derivative of a random run that jumps as a differentiated value changes.

The mean of such derivatives omits the jumps, and so is biased. The check runs while a derivative
is traced, and adds no operation to the run. It follows the differentiated values through one round
to the decision and the gradient. Built-in learners declare their jumps; all other discrete
operations on that path are candidates for the numerical search of `jump_search`.

The same search finds kinks in the comparator's objective. The derivative of its minimum would need
the Lagrange multipliers of the kinks, which the solver has only for a loss that it can smooth.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvoco.base import calculus, checks, jaxprs
from curvoco.base.dataflow import Operation, build_graph, is_float
from curvoco.base.pytrees import cast, copied, either, is_built_in, is_real, replaced
from curvoco.game.jump_search import RoundGraph, locate_jump
from curvoco.game.protocol import Game

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SETS_DIRECTORY, _ENVS_DIRECTORY = (_PACKAGE_DIRECTORY + name + os.sep for name in ("sets", "envs"))
_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep

_STEP_PRIMITIVES = ("ceil", "floor", "rem", "round", "sign")
_MAX_CACHED_CAUSES = 256

_cached_causes: dict[Hashable, str | None] = {}


class _TracedRound(NamedTuple):
    """`(traced leaves of the game, distance, key, is_first, t, state) -> (state, kept, objective)`.

    `objective` is empty unless a kink would spoil the comparator's derivative. It has the gradient
    and the value of a loss at about `distance` from the centre, and the numbers of the set.
    """

    jaxpr: Any
    state_leaf_count: int
    rounds: int


@contextlib.contextmanager
def guard_derivatives(game: Game, pathwise: Any) -> Iterator[None]:
    """The context in which `game` is played. The check follows the play and its own refusals."""
    with calculus.PATHWISE(pathwise := checks.flag("pathwise", pathwise)):
        yield
    if jaxprs.is_transformed() and not (pathwise and game.comparator is not None):
        _register_check(copied(game), pathwise)


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _register_check(game: Game, pathwise: bool) -> None:
    leaves, structure = jax.tree.flatten(game)
    tracers = [*filter(_is_tracer, leaves)]
    leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype) if _is_tracer(x) else x for x in leaves]

    # A user's code may close over tracers, which are valid only now.
    traced = None if is_built_in(game) else _trace_round(structure, leaves)
    tracers = [*filter(_is_tracer, traced.jaxpr.consts if traced else []), *tracers]

    def find_cause(is_differentiated: tuple[bool, ...]) -> str | None:
        if traced:
            return _find_cause(traced, is_differentiated, pathwise)
        digests = (leaf if _is_abstract(leaf) else jaxprs.digest(leaf) for leaf in leaves)
        key = structure, *digests, is_differentiated, pathwise, jax.enable_x64.value
        if key not in _cached_causes:
            if len(_cached_causes) >= _MAX_CACHED_CAUSES:
                _cached_causes.clear()
            built_in = _trace_round_in_thread(structure, leaves)
            _cached_causes[key] = _find_cause(built_in, is_differentiated, pathwise)
        return _cached_causes[key]

    if tracers:
        _call_when_differentiated(find_cause, tracers)


def _is_abstract(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _call_when_differentiated(find_cause: Callable[..., str | None], tracers: list[Any]) -> None:
    @jax.custom_jvp
    def pass_through(values: list[Any]) -> list[Any]:
        return values

    def check_tangents(primals: Any, tangents: Any) -> Any:
        if cause := find_cause(tuple(map(calculus.is_nonzero_tangent, tangents[0]))):
            raise calculus.NoDerivative(cause)
        return pass_through(*primals), tangents[0]

    pass_through.defjvp(check_tangents, symbolic_zeros=True)
    pass_through([*map(jnp.copy, tracers)])  # as in `long_scan`, a custom rule needs the copies


def _trace_round(structure: Any, leaves: list[Any]) -> _TracedRound:
    abstract_game = structure.unflatten(leaves)

    def build_game(parameters: list[Any]) -> Game:
        remaining = iter(parameters)
        game = structure.unflatten(next(remaining) if _is_abstract(x) else x for x in leaves)
        # The comparator does not affect the play, and naming one avoids tracing its solver.
        options = {"comparator": game.domain.center, "keep": ("decisions", "gradients")}
        return cast(replaced(game, **options), float)

    def start_game(parameters: list[Any], key: Any) -> Any:
        return build_game(parameters).start(key)

    def play_round(
        parameters: Any, distance: Any, key: Any, is_first: Any, t: Any, state: Any
    ) -> Any:
        game = build_game(parameters)
        state = either(is_first, game.start(key), state)
        later = game.step(state, t)
        if abstract_game.comparator is not None:
            return later, later.kept, []
        return later, later.kept, _sample_objective(game, state, later, distance, t)

    parameters, key = [*filter(_is_abstract, leaves)], jax.eval_shape(lambda: jax.random.key(0))
    state = jax.eval_shape(start_game, parameters, key)
    inputs = parameters, state.lipschitz, key, np.True_, state.played, state
    jaxpr = jax.make_jaxpr(play_round)(*inputs)
    return _TracedRound(jaxpr, len(jax.tree.leaves(state)), abstract_game.rounds)


def _trace_round_in_thread(structure: Any, leaves: list[Any]) -> _TracedRound:
    """Within a derivative rule, JAX gives all new equations the thread's one source location."""
    trace_round = jax.enable_x64(jax.enable_x64.value)(_trace_round)
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(trace_round, structure, leaves).result()


def _sample_objective(game: Game, state: Any, later: Any, distance: Any, t: Any) -> list[Any]:
    env: Any = game.env
    is_hindsight, key = state.ledger.notion == "hindsight", jax.random.fold_in(state.rounds_key, t)
    if is_hindsight and hasattr(env, "smoothed") and env.smoothed(distance) is not None:
        return []
    z = env.step(state.env, key, t, later.kept["decisions"])[1]
    loss = (
        (lambda x: env.loss(x, z)) if is_hindsight else env.expected_loss(state.ledger.first_state)
    )
    direction = jax.random.normal(jax.random.fold_in(key, 1), game.shape)
    value, gradient = jax.value_and_grad(loss)(game.domain.center + distance * direction)
    return [gradient, value, *filter(is_real, jax.tree.leaves(game.domain))]


def _build_round_graph(traced: _TracedRound) -> tuple[RoundGraph, list[int]]:
    """With the objective's outputs. The first parameters are the tracers that it closes over."""
    jaxpr = traced.jaxpr
    avals = [*(jax.typeof(value) for value in jaxpr.consts if _is_tracer(value)), *jaxpr.in_avals]
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]

    def play_round(*inputs: Any) -> list[Any]:
        remaining = iter(inputs)
        constants = [next(remaining) if _is_tracer(value) else value for value in jaxpr.consts]
        return jax.core.eval_jaxpr(jaxpr, constants, *remaining)

    with jax.core.eval_context():
        graph = build_graph(jaxprs.trace(play_round, *types)[0])
    count = traced.state_leaf_count
    *parameters, key, is_first, t = graph.inputs[:-count]
    next_state = dict(zip(graph.inputs[-count:], graph.outputs[:count], strict=True))
    decision, gradient, *objective = graph.outputs[count:]
    dimension = jaxpr.out_avals[count].size
    types_by_index = dict(zip(graph.inputs, types, strict=True))
    indices = parameters, key, is_first, t, next_state, [decision, gradient]
    return RoundGraph(graph, types_by_index, *indices, traced.rounds, dimension), objective


def _find_cause(
    traced: _TracedRound, is_differentiated: Sequence[bool], pathwise: bool
) -> str | None:
    """The message of the refusal, or None if there is no known reason for one."""
    round_graph, objective = _build_round_graph(traced)
    *parameters, distance = round_graph.parameters
    sources = [*itertools.compress(parameters, is_differentiated)]
    # A deterministic run is its own expectation.
    is_random = not _find_dependents(round_graph, [round_graph.key]).isdisjoint(
        round_graph.observed
    )
    if is_random and not pathwise and (jump := _find_jump(round_graph, sources)):
        return calculus.describe_bias(f"cannot differentiate this random run: {jump}")
    if not _find_dependents(round_graph, sources).isdisjoint(objective) and (
        kink := _find_jump(round_graph._replace(observed=objective[:1]), [distance])
    ):
        return (
            f"cannot differentiate the comparator with respect to the losses or the set: {kink}, "
            "and the best point may lie on it. Name a comparator, or use a smooth loss"
        )
    return None


def _find_dependents(round_graph: RoundGraph, sources: list[int]) -> set[int]:
    links = [(output, index) for index, output in round_graph.next_state.items()]
    return _close_over_rounds(round_graph.graph.find_dependents, sources, links)


def _find_jump(round_graph: RoundGraph, sources: list[int]) -> str | None:
    """A description of a jump of the observed values as `sources` change, if one is found."""
    graph, links = round_graph.graph, round_graph.next_state.items()
    relevant = _close_over_rounds(graph.find_dependencies, round_graph.observed, links)
    varying = _find_dependents(round_graph, sources) & relevant
    varying_in_round_1 = graph.find_dependents(sources)
    signs = _find_sign_candidates(round_graph, varying)
    candidates, frames = {}, {}
    for operation in graph.operations:
        if varying.isdisjoint(operation.inputs) or relevant.isdisjoint(operation.outputs):
            continue
        prefixes = [calculus.JUMP_SCOPE]
        if not varying_in_round_1.isdisjoint(operation.inputs):
            prefixes.append(calculus.FIRST_ROUND_JUMP_SCOPE)
        is_sign = operation.outputs[0] in signs
        for nested in operation.list_nested():
            if description := _get_declared_jump(nested, prefixes):
                return description
            if (is_sign or _is_discrete(nested.equation)) and (frame := _find_source(nested)):
                candidates[operation.outputs[0]], frames[operation.outputs[0]] = operation, frame

    if not candidates or not graph.can_widen():
        return None
    found = locate_jump(round_graph, [*candidates.values()], varying)
    return found and _describe_jump(found, frames[found.outputs[0]])


def _find_sign_candidates(round_graph: RoundGraph, varying: set[int]) -> set[int]:
    """Results such as `x / abs(x)`, or `x / norm(x)` in one dimension, which jump at 0."""
    graph = round_graph.graph

    def select_varying(*names: str) -> list[Operation]:
        named = (item for item in graph.operations if item.equation.primitive.name in names)
        return [item for item in named if item.outputs[0] in varying]

    moduli = {item.outputs[0] for item in select_varying("abs")}
    signs = {item.outputs[0] for item in select_varying("div") if item.inputs[1] in moduli}
    # In any dimension, a loss may take the norm of one residual.
    roots = [
        item.outputs[0]
        for item in select_varying("sqrt", "rsqrt", "pow")
        if (round_graph.dimension == 1 or "jvp" in _list_scopes(item)) and _find_source(item)
    ]
    products = {item.outputs[0] for item in select_varying("mul", "div")}
    return signs | (products & graph.find_dependents(roots))


def _close_over_rounds(expand: Callable[..., set[int]], indices: Any, links: Any) -> set[int]:
    """The fixed point of `expand`, where each pair of `links` connects two consecutive rounds."""
    reached = expand(indices)
    while added := {target for source, target in links if source in reached} - reached:
        reached = expand(reached | added)
    return reached


def _list_scopes(operation: Operation) -> Iterator[str]:
    for equation in operation.equation, *operation.callers:
        yield from (scope.name for scope in equation.source_info.name_stack.stack)


def _get_declared_jump(operation: Operation, prefixes: list[str]) -> str | None:
    for scope, prefix in itertools.product(_list_scopes(operation), prefixes):
        if scope.startswith(prefix):
            return scope.removeprefix(prefix)
    return None


def _is_discrete(equation: Any) -> bool:
    """Whether the equation may map a continuous change of a float to a jump."""
    name, operands = equation.primitive.name, equation.invars
    if name == "is_finite" or not any(is_float(operand.aval) for operand in operands):
        return False
    if name in ("eq", "ne"):  # tests for NaN and infinity, as in `softplus`, do not count
        literals = [value for value in map(jaxprs.constant_of, operands) if value is not None]
        return operands[0] is not operands[1] and all(map(np.isfinite, literals))
    if name in _STEP_PRIMITIVES or (name == "sort" and len(operands) > 1):
        return True
    has_body = bool(jaxprs.list_bodies(equation))
    return not has_body and not all(is_float(output.aval) for output in equation.outvars)


def _find_source(operation: Operation) -> Any:
    """The stack frame that made the operation, or None if its result is known to be continuous."""
    tracebacks = (e.source_info.traceback for e in (operation.equation, *operation.callers))
    frames = [frame for traceback in tracebacks if traceback for frame in traceback.frames]
    frames = [frame for frame in frames if not frame.file_name.startswith(_JAX_DIRECTORY)]
    if in_sets := [
        i for i, frame in enumerate(frames) if frame.file_name.startswith(_SETS_DIRECTORY)
    ]:
        # Of the methods of a set, only the linear minimizer can jump.
        if not frames[in_sets[-1]].function_name.endswith("minimize_linear"):
            return None
        frames = frames[in_sets[-1] + 1 :]
    filename = frames[0].file_name
    is_checked = filename.startswith(_ENVS_DIRECTORY) or not filename.startswith(_PACKAGE_DIRECTORY)
    return frames[0] if is_checked else None


def _describe_jump(operation: Operation, frame: Any) -> str:
    location = f"{frame.function_name} ({frame.file_name}:{frame.line_num})"
    if "jvp" in _list_scopes(operation):
        return f"the loss has a kink in {location}, at which the gradient jumps"
    return f"a decision or a gradient jumps at a comparison or another discrete step in {location}"
