"""The kernel engine, on a simulated card and, with `pytest -m gpu`, on a real one."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulated_gpu
from everyday import GROUPS, assert_engine_agrees, one_solve, rejection_draws, solves
from games import ENVIRONMENTS, GAMES, MALER, OGD, NoisyAdam
from jax import lax
from roster import ROSTER, hinted_coin
from support import BUILT_IN, COIN, ELLIPSE, Fixed, Rule, reports_of, slow_but, zigzag
from zoo import VECTORS, small

import curvoco as cv
from curvoco.engine import Hardware, Runner, Tracer, choice, local_hardware, runner, schedule
from curvoco.engine.kernel import KernelEngine, arithmetic
from curvoco.engine.kernel import engine as launching
from curvoco.engine.scalar import Written
from curvoco.game import Game

HOPPER = Hardware("gpu", True, 1, 2, 2**32)


def forget_kernels():
    choice._build_graph_engine.cache_clear()
    schedule.runner_for.cache_clear()


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    if request.param == "simulated":
        monkeypatch.setattr(launching.mosaic, "as_gpu_kernel", simulated_gpu.as_gpu_kernel)
        monkeypatch.setattr("curvoco.simulation.conduct.local_hardware", lambda: HOPPER)
    elif not local_hardware().runs_kernels:
        pytest.skip("needs Hopper or newer")
    yield request.param
    forget_kernels()


def in_teams_of(size):
    def make(written):
        engine = KernelEngine(written)
        engine.team_size = lambda trajectories: size
        return engine

    return make


def traced(learner, env=COIN, domain=ELLIPSE, dtype=np.float32):
    return Tracer(np.dtype(dtype))(Game(learner, env, domain, None, 10_000, None, ("decisions",)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*ROSTER, "user"])
def test_every_learner_lowers_for_cuda_as_one_kernel(name, dtype):
    learner = NoisyAdam() if name == "user" else ROSTER[name]()
    with jax.enable_x64(dtype == np.float64):
        assert_lowers_as_one_kernel(traced(learner, hinted_coin(), dtype=dtype)[0])


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_every_environment_lowers_as_one_kernel_and_so_runs_on_scalar(name):
    domain = cv.sets.Simplex(2) if name == "Portfolio" else ELLIPSE
    assert_lowers_as_one_kernel(traced(OGD, ENVIRONMENTS[name], domain)[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", VECTORS)
def test_both_projections_of_every_set_lower_as_one_kernel(kind):
    def both(x, g, problem):
        return problem.domain.project(problem.domain.project(x - g), jnp.eye(4) + jnp.outer(g, g))

    assert_lowers_as_one_kernel(traced(Rule(both), cv.envs.Coin(0.1, dim=4), small(kind))[0])


def assert_lowers_as_one_kernel(program):
    _, advance = Runner([runner.Part(KernelEngine(Written(program)), 1)], 4096, 1, HOPPER).traced()
    text = advance.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 1 and "stablehlo.while" not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", slow_but([*GROUPS, solves, rejection_draws], [GROUPS[0], GROUPS[5]])
)
def test_what_users_write_on_small_arrays(card, function):
    assert_engine_agrees(in_teams_of(1), function, 3)


@pytest.mark.parametrize("function", [*GROUPS, one_solve])
@pytest.mark.slow
def test_what_users_write_on_packs_that_threads_share(card, x64, function):
    assert_engine_agrees(in_teams_of(4), function, 5, np.float64)


def undefined_in_llvm(key, x, a, i):
    results = []
    for dtype in np.int8, np.int32, np.uint32:
        ends, width = np.iinfo(dtype), 8 * np.dtype(dtype).itemsize
        values = np.array([ends.min, ends.max, 0, 1, -1, 7, width, width + 1]).astype(dtype)
        left, right = jnp.roll(values, i)[:, None], jnp.roll(values, -i)[None]
        shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
        results += [op(left, right) for op in (*shifts, lax.div, lax.rem, lax.max, lax.lt)]
        results += [op(left) for op in (lax.clz, lax.population_count, lax.sign, lax.neg)]
        results.append(jnp.roll(jnp.array([np.nan, np.inf, -1e20, -1.5, 3e9]), i).astype(dtype))
    odd = jnp.roll(jnp.array([np.nan, np.inf, -0.0, 2.5, -0.5]), i)
    return results, jnp.maximum(odd, 0), jnp.sign(odd), lax.round(odd), odd != odd, odd.astype(bool)


@pytest.mark.slow
def test_what_llvm_leaves_undefined_has_the_answer_of_xla(card):
    assert_engine_agrees(in_teams_of(2), undefined_in_llvm, 3)


@pytest.mark.slow
@pytest.mark.parametrize("game", slow_but(GAMES, ["line", "users"]))
def test_it_agrees_with_vmap_trajectory_by_trajectory(card, game):
    rounds, seeds = (40, 9) if card == "simulated" else (300, 700)
    options = {
        "rounds": rounds,
        "seeds": seeds,
        "keep": ["curves", "decisions"],
        "dtype": "float64",
    }
    kernel, vmap = (cv.simulate(*GAMES[game], engine=e, **options) for e in ("kernel", "vmap"))
    assert kernel.attrs["engine"] == "kernel"
    for name in "curves", "decisions", "final", "max_gradient":
        np.testing.assert_allclose(kernel[name], vmap[name], rtol=1e-9, atol=1e-9)
    curves = kernel["curves"]
    np.testing.assert_allclose(kernel["regret"], curves.mean("seed"), atol=1e-13)
    np.testing.assert_allclose(
        kernel["stderr"], curves.std("seed", ddof=1) / seeds**0.5, atol=1e-13
    )


@pytest.mark.slow
def test_it_looks_gradients_up_in_a_table(card):
    game = BUILT_IN["FTL"], cv.envs.Sequence(zigzag(20_000, 0.1)), ELLIPSE
    result = cv.simulate(*game, rounds=90, seeds=2, engine="kernel")
    expected = cv.rollout(*game, jax.random.key(0), rounds=90).regret[-1]
    np.testing.assert_allclose(result["final"], expected, rtol=1e-5)


@pytest.mark.slow
def test_not_a_bit_depends_on_the_team_or_on_where_calls_end(card):
    program, numbers = traced(MALER, cv.envs.Coin(0.3, 0.6))
    written = Written(program)
    expected = reports_of(in_teams_of(1)(written), numbers, 0, 5, 8, [40])
    for size, stops in (2, [40]), (8, [1, 7, 33, 40]), (32, [39, 40]):
        reports = reports_of(in_teams_of(size)(written), numbers, 0, 5, 8, stops)
        np.testing.assert_array_equal(reports.regret[-1], expected.regret[-1])
        np.testing.assert_array_equal(reports.kept["decisions"][-1], expected.kept["decisions"][-1])


@pytest.mark.slow
def test_learners_and_sweep_points_with_few_seeds_share_one_launch(card, monkeypatch):
    launches, launch = [], launching._launch
    monkeypatch.setattr(launching, "_launch", lambda *args: launches.append(0) or launch(*args))
    learners, drifts, steps = [BUILT_IN["FTL"], OGD], [0.1, 0.3, 0.9], [0.2, 1.0]
    sweep = {"env.drift": drifts, "learners.OGD.step_size": steps}
    result = cv.simulate(learners, COIN, ELLIPSE, rounds=50, seeds=3, sweep=sweep)
    assert (result.attrs["engine"], len(launches)) == ("kernel", 1)
    key = jax.random.fold_in(jax.random.key(0), 2)

    @jax.jit
    def finals(drift, step):
        players, env = [BUILT_IN["FTL"], cv.learners.OGD(step)], cv.envs.Coin(drift)
        return [cv.rollout(one, env, ELLIPSE, key, rounds=50).regret[-1] for one in players]

    for (i, drift), (j, step) in itertools.product(enumerate(drifts), enumerate(steps)):
        np.testing.assert_allclose(result["final"][:, i, j, 2], finals(drift, step), rtol=1e-4)


@pytest.mark.slow
def test_batches_shrink_to_fit_the_memory(card, monkeypatch):
    def final():
        return cv.simulate(OGD, COIN, ELLIPSE, rounds=20, seeds=150, engine="kernel")["final"]

    expected, sizes, start = final(), [], Runner.start
    small = HOPPER._replace(memory=2**16)
    monkeypatch.setattr("curvoco.simulation.conduct.local_hardware", lambda: small)
    monkeypatch.setattr(Runner, "start", lambda r, *args: sizes.append(r.lanes) or start(r, *args))
    np.testing.assert_array_equal(final(), expected)
    assert set(sizes) == {64}


def shifted_too_far(x, by, **_):
    return x.like(0)


def does_not_compile(x, by, **_):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize(
    ("fault", "reason"), [(shifted_too_far, "differs from"), (does_not_compile, "no such instr")]
)
@pytest.mark.slow
def test_a_faulty_kernel_is_not_trusted(card, monkeypatch, fault, reason):
    options = {"rounds": 50, "seeds": 20}
    expected = cv.simulate(OGD, COIN, ELLIPSE, engine="vmap", **options)["final"]
    monkeypatch.setitem(arithmetic._UNSIGNED, "shift_right_logical", fault)
    with pytest.warns(RuntimeWarning, match=f"learner 'OGD' runs on the slower.*{reason}"):
        result = cv.simulate(OGD, COIN, ELLIPSE, **options)
    assert result.attrs["engine"] == "vmap"
    np.testing.assert_allclose(result["final"], expected, rtol=1e-4)
    with pytest.raises(ValueError, match=f"engine 'kernel' cannot run this.*{reason}"):
        cv.simulate(OGD, COIN, ELLIPSE, engine="kernel", **options)


@pytest.mark.slow
def test_only_the_learner_whose_kernel_is_wrong_falls_back(card, monkeypatch):
    monkeypatch.setitem(arithmetic._SINGLE, "tanh", arithmetic._SINGLE["sin"])
    learners = {"OGD": OGD, "tanh": Rule(lambda x, g, p: p.domain.project(x - jnp.tanh(g) / 3))}
    with pytest.warns(RuntimeWarning, match="learner 'tanh'"):
        result = cv.simulate(learners, COIN, ELLIPSE, rounds=20, seeds=4, dtype="float32")
    assert json.loads(result.attrs["engines"]) == {"OGD": "kernel", "tanh": "vmap"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_regret_of_mere_rounding_does_not_fail_the_comparison(card, dtype):
    env = cv.envs.Stochastic(lambda k: jnp.array([-0.3, -0.4]) * jax.random.uniform(k), lipschitz=1)
    game = Fixed((0.6, 0.8)), env, cv.sets.Ball(2)
    result = cv.simulate(*game, rounds=70, seeds=9, dtype=dtype, engine="kernel")
    assert abs(result["final"]).max() < 1e-4


@pytest.mark.slow
def test_what_it_has_no_instruction_for_goes_to_scalar(card):
    learner = Rule(lambda x, g, p: p.domain.project(x - g / jax.scipy.special.digamma(9 + g @ g)))
    assert cv.simulate(learner, COIN, ELLIPSE, rounds=9, seeds=4).attrs["engine"] == "scalar"
    with pytest.raises(ValueError, match="engine 'kernel' cannot run this.*digamma"):
        cv.simulate(learner, COIN, ELLIPSE, rounds=9, seeds=4, engine="kernel")


@pytest.mark.slow
def test_an_older_card_gets_unrolled_rounds(monkeypatch):
    game, options = (OGD, COIN, ELLIPSE), {"rounds": 90, "seeds": 5, "sweep": {"env.p": [0.5, 0.8]}}
    expected = cv.simulate(*game, **options)["final"]
    older = HOPPER._replace(runs_kernels=False)
    monkeypatch.setattr("curvoco.simulation.conduct.local_hardware", lambda: older)
    result = cv.simulate(*game, **options)
    assert result.attrs["engine"] == "scalar"
    np.testing.assert_allclose(result["final"], expected, rtol=1e-4)
    with pytest.raises(ValueError, match="engine 'kernel' cannot run this.*Hopper"):
        cv.simulate(*game, engine="kernel", **options)
