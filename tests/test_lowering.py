"""Edge cases in which an engine could differ from plain JAX, or fail to terminate."""

import dataclasses
import gc

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import optax
import pytest
from differential import (
    ENGINES,
    GPU,
    Process,
    abort_after,
    assert_matches_jax,
    build_engine,
    choose_per_seed,
    make_reporting_process,
    trace_process,
)
from jax import lax
from jax.extend import core
from jax.scipy import special
from support import COIN, ELLIPSE, Rule, slow, slow_but

import curvoco as cv
from curvoco.base import jaxprs
from curvoco.engine.scalar import Unsupported, interpret
from curvoco.engine.scalar.cells import Cells
from curvoco.engine.scalar.graph import Graph
from curvoco.engine.scalar.parameters import PARAMETERS

NAN, INF = np.nan, np.inf


def draw_vector(key, dtype=np.float32):
    return choose_per_seed(key, np.array([[1, -2, 3], [0.5, 4, -1], [2, 2, 0]]).astype(dtype))


def reduce_empty_arrays(key):
    results = []
    for dtype in np.float32, np.int8, np.uint32, bool:
        initial, empty = draw_vector(key, dtype)[0], jnp.zeros((0, 5), dtype)
        results += [reduce(empty, initial=initial) for reduce in (jnp.min, jnp.max)]
        results += [lax.reduce_min(empty, [0]), lax.reduce_max(empty, [0]), empty.prod(1)]
        if dtype != np.float32:
            results += [lax.reduce_and(empty, [0]), lax.reduce_xor(empty, [0, 1])]
    return results


def rank_nans(key):
    x = choose_per_seed(
        key, np.float32([[1, -NAN, 0, -0.0], [NAN, INF, -NAN, -INF], [2, 1, 2, NAN]])
    )
    return lax.top_k(x, 4), jnp.argsort(x), jnp.argmax(x), jnp.argmin(x)


def factor_edge_cases(key):
    empty, singular = jnp.zeros((0, 0)), jnp.diag(draw_vector(key).at[1].set(0))
    return [
        [lax.linalg.lu(x) for x in (empty, jnp.zeros((3, 0)))],
        [jnp.linalg.cholesky(empty), jnp.linalg.solve(empty, empty), jnp.linalg.slogdet(empty)],
        jax.scipy.linalg.solve_triangular(singular[:2, :2], jnp.ones(2), lower=True),
    ]


def index_out_of_range(key):
    keys, index, x = jax.random.split(key, 3), draw_vector(key, np.int32), draw_vector(key)
    return [
        [keys.at[index].get(mode="fill"), keys.at[index[0]].set(key)],
        [lax.select_n(which, x, 2 * x, 3 * x) for which in (np.int32(-1), np.int32(7), index)],
    ]


def multiply_into_wider_dtype(key):
    factors = np.int8(100), 30 * draw_vector(key, np.int8)
    return [lax.mul(factor, np.int8(100), out_dtype=np.int32) for factor in factors]


def convert_constants(key):
    values = np.float32([NAN, INF, -INF, 3e9, -2.5, 2**31, 255.5])
    dtypes = np.int8, np.uint8, np.int32, np.uint32, bool
    return [jnp.asarray(values)[:count].astype(dtype) for dtype in dtypes for count in (4, 7)]


def scan_zero_rows(key):
    x, rows = draw_vector(key), jnp.zeros((0, 3))
    return [
        lax.scan(lambda carry, row: (carry + row, None), x, rows),
        lax.scan(lambda carry, row: (carry + row, carry), x, rows),
    ]


def call_special_functions(key):
    x = draw_vector(key) / 5
    matrix = jnp.eye(3)[::-1] + jnp.outer(x, x) / 4
    return [
        [special.ndtr(x), special.ndtri(x / 2 + 0.5), special.betaln(x + 1, 2.0), jnp.sinc(x)],
        [jnp.polyval(x, x), jax.device_put(x), jax.grad(lambda y: jnp.sinc(y).sum())(x)],
        jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(matrix), x),
        [lax.fma(x, x, x)] if hasattr(lax, "fma") else [],  # since JAX 0.12
    ]


def round_behind_barrier(key):
    return lax.optimization_barrier(draw_vector(key) / 3 + 1.5 * 2**23) - 1.5 * 2**23


def draw_with_local_setting(key):
    with jax.threefry_partitionable(False):
        return jax.random.bits(key, (3,)), jax.random.split(key)


def multiply_with_algorithm(key):
    x, presets = draw_vector(key) / 3, lax.DotAlgorithmPreset
    algorithms = presets.BF16_BF16_F32, presets.F32_F32_F32, lax.Precision.HIGHEST
    return [jnp.dot(jnp.outer(x, x), x, precision=algorithm) for algorithm in algorithms]


EDGE_CASES = [
    reduce_empty_arrays,
    rank_nans,
    factor_edge_cases,
    index_out_of_range,
    multiply_into_wider_dtype,
    convert_constants,
    scan_zero_rows,
    round_behind_barrier,
    draw_with_local_setting,
]


@pytest.mark.parametrize("engine", ["kernel", slow("scalar"), GPU])
def test_edge_cases_match_jax(engine):
    process = make_reporting_process(lambda key: {f.__name__: f(key) for f in EDGE_CASES})
    assert_matches_jax(process, engine)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["kernel", "scalar", GPU])
def test_special_functions_run_on_the_fast_engines(engine):
    assert_matches_jax(make_reporting_process(call_special_functions), engine)


@pytest.mark.parametrize("engine", ["scalar", "kernel"])
def test_a_state_may_hold_python_scalars(engine):
    process = Process(lambda key: (False, 0, 0.5), lambda s, shared, t: (~s[0], s[1] + 1, s[2] * 2))
    assert_matches_jax(process, engine)


def test_vmap_clamps_a_constant_to_a_per_seed_bound():
    process = make_reporting_process(lambda key: lax.clamp(0.0, 1.5, draw_vector(key)[0]))
    assert_matches_jax(process, "vmap")


def test_a_program_without_operations_runs():
    assert_matches_jax(make_reporting_process(lambda key: jnp.ones(2)), "kernel")


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="jaxlib chose other pivots among NaN")
@pytest.mark.parametrize("size", [3, slow(8)])
def test_lu_with_nan_matches_jax(size):
    matrices = np.random.default_rng(0).normal(size=(3, size, size)).astype(np.float32)
    matrices[0, 1, 0] = matrices[1, 0, 1] = matrices[2, -1, -2] = NAN
    process = make_reporting_process(lambda key: lax.linalg.lu(choose_per_seed(key, matrices)))
    assert_matches_jax(process, "kernel")


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA ignored the algorithm on a CPU")
def test_dot_algorithms_match_jax():
    assert_matches_jax(make_reporting_process(multiply_with_algorithm), "scalar")


def count_down(count):
    """Twice `count`. It never returns if `count` is negative."""
    return lax.while_loop(lambda c: c[0] != 0, lambda c: (c[0] - 1, c[1] + 2), (count, 0.0))[1]


def run_guarded_loops(count, negative, t):
    def add_inner_loop(carry):
        return carry[0] - 1, carry[1] + count_down(carry[0])

    def draw_poisson(rate):
        return jax.random.poisson(jax.random.key(0), rate).astype(np.float32)

    rate = jnp.where(count > 0, count, INF)  # the sampler rejects for ever at an infinite rate
    return {
        "per-seed predicate": lax.cond(count >= 0, count_down, jnp.abs, count),
        "shared operand": lax.cond(count > 9, count_down, jnp.abs, negative),
        "invariant in the rounds": lax.cond(t > 9, count_down, jnp.abs, negative),
        "finished outer loop": lax.while_loop(lambda c: c[0] >= 0, add_inner_loop, (count, 0.0))[1],
        "sampler": lax.cond(count > 0, draw_poisson, jnp.zeros_like, rate),
    }


@pytest.mark.slow
@pytest.mark.parametrize("engine", [*slow_but(ENGINES, ["kernel"]), GPU])
def test_a_loop_that_jax_does_not_reach_does_not_run(engine):
    def initialize(key):
        count = choose_per_seed(key, np.float32([-1, 0, 3]))
        return count, run_guarded_loops(count, np.float32(-1), np.int32(1))

    def update(state, shared, t):
        return state[0], run_guarded_loops(state[0], *shared, t)

    assert_matches_jax(Process(initialize, update, shared=(np.float32(-1),)), engine, team_size=2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flagged:
    """Gradient descent that skips its first update, with a Python bool in its state."""

    def init(self, problem):
        return problem.domain.center, False

    def predict(self, state):
        return state[0]

    def update(self, state, gradient, problem):
        point, has_started = state
        return problem.domain.project(point - 0.1 * has_started * gradient), True


def descend_by_top_k(x, gradient, problem):
    means = jnp.append(gradient, 0.0) / jnp.append(jnp.ones(2), 0 * x[0] ** 2)  # the last is 0/0
    return problem.domain.project(x - 0.1 * gradient * (1 + lax.top_k(means, 1)[1]))


def descend_by_initial(x, gradient, problem):
    return problem.domain.project(x - jnp.min(jnp.zeros(0), initial=0.1) * gradient)


def descend_by_guarded_loop(x, gradient, problem):
    step_size = lax.cond(gradient[0] > 0, count_down, jnp.abs, jnp.sign(gradient[0])) / 10
    return problem.domain.project(x - step_size * gradient)


LEARNERS = {
    "flag": Flagged,
    "dog": lambda: cv.learners.FromOptax(optax.contrib.dog()),
    "optimistic": lambda: cv.learners.FromOptax(optax.optimistic_gradient_descent(0.1)),
    "top_k": lambda: Rule(descend_by_top_k),
    "initial": lambda: Rule(descend_by_initial),
    "guarded loop": lambda: Rule(descend_by_guarded_loop),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_simulate_on_the_scalar_engine_equals_rollout(name):
    game = LEARNERS[name](), COIN, ELLIPSE
    with abort_after(timeout=600):
        result = cv.simulate(*game, rounds=30, seeds=3, engine="scalar")
    expected = cv.rollout(*game, jax.random.fold_in(jax.random.key(0), 2), rounds=30).regret[-1]
    np.testing.assert_allclose(result["final"].squeeze()[2], expected, rtol=1e-4)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="some primitives are newer")
def test_every_listed_primitive_exists_and_has_a_rule():
    existing = {value.name for value in gc.get_objects() if issubclass(type(value), core.Primitive)}
    methods = [name for name in vars(interpret.Interpreter) if name.startswith("_primitive_")]
    tables = ["ELEMENTWISE", "UNCHANGED", "COMBINERS", "MOVES", "EXPANSIONS"]
    listed = {name.removeprefix("_primitive_") for name in methods}.union(
        jaxprs.CALLS, PARAMETERS, *(getattr(interpret, table) for table in tables)
    )
    assert listed - existing == set()
    interpreter = interpret.Interpreter(Cells(Graph()))
    assert all(map(interpreter.get_rule, listed))


@pytest.mark.parametrize("function", [jnp.sum, jnp.cumsum, jnp.flip, jnp.negative, jax.jit(abs)])
def test_an_unknown_parameter_is_unsupported(function):
    jaxpr, cells = jax.make_jaxpr(function)(jnp.zeros(3)), Cells(Graph())
    equations = [e.replace(params=e.params | {"novel_option": 1}) for e in jaxpr.eqns]
    operand = cells.constant(np.zeros(3), jaxpr.in_avals[0])
    with pytest.raises(Unsupported, match="does not know the parameter novel_option"):
        interpret.Interpreter(cells).evaluate(jaxpr.replace(eqns=equations), [operand])


@pytest.mark.parametrize(
    ("function", "engine", "reason"),
    [
        (lambda x: jnp.dot(x, x, precision="BF16_BF16_F32_X3"), "scalar", "precision=BF16"),
        (lambda x: lax.exp(x, accuracy=lax.Tolerance(ulps=1)), "kernel", "exp with accuracy"),
        (lambda x: lax.reduce(x, 0.0, lambda a, b: np.float32(1), [0]), "scalar", "reduces"),
        (lambda x: x[:0].astype(np.float16), "kernel", "float16"),
        (lambda x: x.astype(jnp.bfloat16).astype(np.float32), "scalar", "bfloat16"),
    ],
)
def test_an_option_without_a_rule_is_unsupported(function, engine, reason):
    program, _ = trace_process(make_reporting_process(lambda key: function(draw_vector(key))))
    with pytest.raises(Unsupported, match=reason):
        build_engine(engine, program)
