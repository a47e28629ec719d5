"""A call reads today's variables and JAX settings, whatever earlier calls have cached."""

import contextlib
import gc
import os
import runpy
import subprocess
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BUILT_IN, COIN, ELLIPSE, slow

import curvoco as cv
from curvoco.base import jaxprs
from curvoco.base.retracing import keep_traces, retrace_user_code
from curvoco.engine import Tracer, caches, cluster, hardware, in_order
from curvoco.game import Game

FTL = BUILT_IN["FTL"]


def wrap_body(make_body, run_body):
    def wrap(function):
        body = make_body(function)  # one object for all calls, as a module-level function is
        return lambda x: run_body(body, x)

    return wrap


def is_one(x):
    return x == 1


WRAPPERS = {
    "jit": jax.jit,
    "inlined jit": lambda f: jax.jit(f, inline=True),
    "nested jit": lambda f: jax.jit(jax.checkpoint(jax.jit(f))),
    "jit of vectorize": lambda f: jax.jit(jnp.vectorize(f)),
    "jit of grad": lambda f: jax.jit(jax.grad(f)),
    "static argument": wrap_body(lambda f: f, jax.jit(lambda f, x: f(x), static_argnums=0)),
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.sin, x),
    "switch": lambda f: lambda x: lax.switch(jnp.int32(x), [jnp.sin, f], x),
    "while_loop": lambda f: lambda x: lax.while_loop(is_one, f, x),
    "map": lambda f: lambda x: lax.map(f, jnp.stack([x, x]))[0],
    "fori_loop": wrap_body(
        lambda f: lambda i, x: f(x), lambda body, x: lax.fori_loop(0, 1, body, x)
    ),
    "scan": wrap_body(
        lambda f: lambda x, _: (f(x), None), lambda body, x: lax.scan(body, x, length=1)[0]
    ),
    "reduce": wrap_body(
        lambda f: lambda a, b: f(a), lambda body, x: lax.reduce(jnp.ones(2), x, body, [0])
    ),
    "piecewise": lambda f: lambda x: jnp.piecewise(x, [x > 0], [f, 0.0]),
    "frompyfunc": lambda f: jnp.frompyfunc(f, 1, 1),
    "closure_convert": lambda f: lambda x: jax.closure_convert(f, x)[0](x),
    "composite": lambda f: lax.composite(f, "user.scale"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_changed_variable_is_retraced_under_every_wrapper(wrapper, is_in_place):
    factor = np.array([2.0])
    function = WRAPPERS[wrapper](lambda x: (x * factor).sum())

    def trace_constants():
        with retrace_user_code():
            jaxpr = jax.make_jaxpr(lambda x: function(x))(np.float32(1))
        return {float(x) for value in jaxprs.collect_constants(jaxpr) for x in np.ravel(value)}

    users_own_trace = jax.make_jaxpr(function)(np.float32(1))
    assert 2 in trace_constants()
    if is_in_place:
        factor[0] = 7
    else:
        factor = np.array([7.0])
    assert 7 in trace_constants() and users_own_trace


def test_a_changed_variable_is_seen_by_an_eager_call():
    factor = 2.0
    scale = jax.jit(lambda x: factor * x)
    for factor in 2.0, 3.0:
        with retrace_user_code():
            assert scale(np.float32(1)) == scale(np.float32(1)) == factor


def test_jax_numpy_and_unrelated_or_exempt_functions_are_not_retraced():
    trace_counts = []
    unrelated = jax.jit(lambda x: trace_counts.append(1) or x)
    exempt = jax.jit(keep_traces(lambda x: trace_counts.append(1) or x))

    def trace_sort():
        jax.eval_shape(lambda x: unrelated(x), 1.0)
        with retrace_user_code():
            jax.eval_shape(lambda x: exempt(x), 1.0)
            return jax.make_jaxpr(lambda x: jnp.sort(x))(np.ones(3)).eqns[0].params["jaxpr"]

    assert trace_sort() is trace_sort() and len(trace_counts) == 2


def test_an_array_has_the_dtype_of_each_mode_whatever_the_user_has_traced():
    table = np.array([0.1])
    scale = jax.jit(lambda x: x * table)
    assert scale(1.0).dtype == np.float32
    with jax.enable_x64(True), retrace_user_code():
        assert scale(1.0).item() == 0.1
    assert jax.jit(lambda x: x + table)(0.0).item() == np.float32(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["jit", slow("cond"), slow("checkpoint"), slow("fori_loop")])
def test_simulate_sees_a_changed_variable_under_a_wrapper(wrapper, compilations):
    drift = 0.1
    scale = WRAPPERS[wrapper](lambda x: drift * x)
    env = cv.envs.Stochastic(lambda key: jnp.array([0, -1]) * scale(jnp.ones(())), lipschitz=1)

    def compute_regret():
        return cv.simulate(FTL, env, ELLIPSE, rounds=2, seeds=1, engine="vmap")["final"].item()

    assert compute_regret() == pytest.approx(0.05)  # the first round's drift * 0.5
    drift = 0.4
    assert compute_regret() == pytest.approx(0.2)
    with compilations() as seen:
        assert compute_regret() == pytest.approx(0.2)
    assert not seen


def trace_game(env):
    return Tracer(np.dtype(np.float32))(Game(FTL, env, ELLIPSE, None, 9, None, ()))[0]


def test_a_changed_key_of_measures_is_seen():
    class Measured(cv.envs.Coin):
        def measures(self, state):
            return {name: jnp.ones(())}

    env = Measured(0.5)
    for name in "first", "second":
        assert list(trace_game(env).report_type.measures) == [name]


def test_a_numpy_draw_under_jit_is_refused():
    generator = np.random.default_rng(0)
    draw = jax.jit(lambda key: jnp.asarray(generator.random(2)))
    with pytest.raises(ValueError, match="new numbers each time it is traced"):
        trace_game(cv.envs.Stochastic(draw, lipschitz=2))


SETTINGS = [("jax_threefry_partitionable", False), slow("jax_random_normal_mode", "high")]


@contextlib.contextmanager
def update_setting(name, value):
    if name not in jax.config.values:
        pytest.skip(f"JAX {jax.__version__} has no {name}")
    previous = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, previous)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), SETTINGS)
@pytest.mark.parametrize("engine", ["vmap", slow("scalar")])
def test_a_changed_setting_gives_its_own_draws(name, value, engine):
    game = FTL, cv.envs.Gaussian([0.0, 1.0]), ELLIPSE
    options = {"rounds": 3, "seeds": 2, "keep": ["gradients"], "dtype": "float32", "engine": engine}
    before = cv.simulate(*game, **options)["gradients"][0, 1].to_numpy()
    with update_setting(name, value):
        after = cv.simulate(*game, **options)["gradients"][0, 1].to_numpy()
        expected = cv.rollout(*game, jax.random.fold_in(jax.random.key(0), 1), rounds=3).gradients
    np.testing.assert_allclose(after, expected, rtol=1e-5, atol=1e-6)
    assert not np.allclose(before, after, rtol=1e-3)
    np.testing.assert_array_equal(cv.simulate(*game, **options)["gradients"][0, 1], before)


def test_a_setting_inside_a_users_function_changes_the_program():
    def sample(key):
        with jax.threefry_partitionable(is_partitionable):
            return jax.random.uniform(key, (2,))

    env, programs = cv.envs.Stochastic(sample, lipschitz=2), set()
    for is_partitionable in True, False, True:  # noqa: B007
        programs.add(trace_game(env))
    assert len(programs) == 2


@pytest.mark.slow
def test_a_checkpoint_is_refused_under_a_setting_that_changes_results(tmp_path):
    options = {"rounds": 9, "seeds": 2, "engine": "vmap", "checkpoint": tmp_path}
    expected = cv.simulate(FTL, COIN, ELLIPSE, **options)["final"]
    message = "jax_random_seed_offset is 0 there and 1 here"
    with update_setting("jax_random_seed_offset", 1), pytest.raises(ValueError, match=message):
        cv.simulate(FTL, COIN, ELLIPSE, **options)
    with jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(cv.simulate(FTL, COIN, ELLIPSE, **options)["final"], expected)


def test_workers_have_the_calling_threads_settings():
    def read_settings(task, is_abandoned):
        is_worker = threading.current_thread() is not threading.main_thread()
        config = jax.config
        return is_worker, config.jax_enable_x64, config.jax_threefry_partitionable

    with (
        jax.enable_x64(True),
        jax.threefry_partitionable(False),
        in_order(read_settings, range(3), 2, lambda: None) as settings,
    ):
        assert list(settings) == [(True, True, False)] * 3


def test_simulate_runs_under_disable_jit_and_a_transfer_guard():
    with jax.disable_jit(), jax.transfer_guard("disallow"):
        result = cv.simulate(FTL, cv.envs.Sequence([[0.0, 1.0]]), ELLIPSE, rounds=1, seeds=1)
    assert result["final"].item() == pytest.approx(0.5)


IN_A_MESH = """
import sys
import jax, jax.numpy as jnp, numpy as np
import curvoco as cv

def simulate(engine):
    table, key = jnp.array([[0, 1.0], [0, 0.5]]), jax.random.key(3)
    if not jax.sharding.get_abstract_mesh().empty:
        table = jax.device_put(table, jax.P("x"))
    sample = lambda k: table[jax.random.randint(k, (), 0, 2)] * jax.random.uniform(key)
    env = cv.envs.Stochastic(sample, lipschitz=1)
    game = cv.learners.FTL(), env, cv.sets.Ellipsoid(jnp.array([1.0, 0.5]))
    return cv.simulate(*game, rounds=3, seeds=600, engine=engine, dtype="float32")["final"]

with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType[sys.argv[1]],))):
    results = [simulate("scalar"), simulate("vmap")]
for result in results:
    np.testing.assert_allclose(result, simulate("vmap"), rtol=1e-5)
"""


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", ["Explicit", "Auto"])
def test_simulate_runs_inside_a_mesh_on_arrays_made_under_it(axis_type):
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", IN_A_MESH, axis_type], env=variables, check=True)


def test_the_default_device_decides_the_hardware(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device(jax.devices("cpu")[0]):
        assert hardware.local_hardware().on_cpu
        result = cv.simulate(FTL, cv.envs.Sequence([[0.0, 1.0]]), ELLIPSE, rounds=1, seeds=1)
    assert result["final"].item() == pytest.approx(0.5)


def test_the_core_count_respects_a_quota(monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda count: 1)
    assert hardware.core_count() == 1


def test_one_process_needs_no_private_interface_of_the_cluster(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.distributed", None)  # an import of it then fails
    with runpy.run_path(cluster.__file__)["together"]() as peers:
        peers.poll()
        assert peers.meet("note") == ["note"]


WITHOUT_PRIVATE_NAMES = """
import sys, warnings
import jax, numpy as np
del jax._src.lax.lax._trace_composite_to_jaxpr, jax._src.config.trace_context_names
sys.modules["jax._src.literals"] = None
import curvoco as cv
from curvoco.base.retracing import retrace_user_code

factor = np.array([2.0])
scale = jax.jit(lambda x: x * factor)
with warnings.catch_warnings(record=True, action="always") as caught:
    for factor[0] in 2, 3:
        with retrace_user_code():
            assert scale(1.0) == factor
    game = cv.learners.FTL(), cv.envs.Sequence([[0.0, 1.0]]), cv.sets.Ball(2)
    assert cv.simulate(*game, rounds=1, seeds=1, engine="vmap")["final"].item() == 1
for name in "_trace_composite_to_jaxpr", "trace_context_names", "jax._src.literals":
    assert any(name in str(warning.message) for warning in caught), name
"""


@pytest.mark.slow
def test_a_renamed_private_interface_costs_only_time():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True)


def make_table_env(table):
    return cv.envs.Stochastic(
        lambda key: jnp.asarray(table)[jax.random.randint(key, (), 0, len(table))], lipschitz=2
    )


@pytest.mark.slow
def test_a_users_arrays_are_released_with_their_function(monkeypatch):
    monkeypatch.setattr(caches, "_MAX_ORPHANED_BYTES", 10_000)
    table = np.random.default_rng(0).random((2000, 2))
    env = make_table_env(table)
    cv.simulate(FTL, env, ELLIPSE, rounds=9, seeds=2, dtype="float32", engine="vmap")
    references = [weakref.ref(table), weakref.ref(trace_game(env))]
    assert all(reference() is not None for reference in references)
    del table, env
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
def test_clearing_jaxs_caches_releases_the_programs():
    cv.simulate(FTL, COIN, ELLIPSE, rounds=9, seeds=2)
    reference = weakref.ref(trace_game(COIN))
    assert reference() is not None
    jax.clear_caches()
    gc.collect()
    assert reference() is None
