"""A trajectory is the same however it is run."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from games import GAMES, OGD, NoisyAdam
from support import BUILT_IN, COIN, ELLIPSE, FASTEST, Rule, reports_of, slow_but

import curvoco as cv
from curvoco.engine import Runner, Tracer, local_hardware, runner
from curvoco.engine.runner import Part
from curvoco.engine.scalar import ScalarEngine, Written
from curvoco.game import Game

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU's engines")


@pytest.mark.slow
@pytest.mark.parametrize("game", slow_but(GAMES, ["coin", "corrupted", "users", "wide"]))
def test_engines_agree_trajectory_by_trajectory(game):
    options = {"rounds": 300, "seeds": 70, "keep": ["curves", "decisions"], "dtype": "float64"}
    scalar, vmap = (
        cv.simulate(*GAMES[game], engine=name, **options) for name in ("scalar", "vmap")
    )
    assert (scalar.attrs["engine"], vmap.attrs["engine"]) == ("scalar", "vmap")
    for name in "curves", "decisions":
        np.testing.assert_allclose(scalar[name], vmap[name], rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_rollout_replays_a_trajectory_of_simulate():
    result = cv.simulate(
        OGD, COIN, ELLIPSE, rounds=99, seeds=5, seed=7, keep=["curves", "gradients"]
    )
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(7), jnp.arange(5))
    record = result["round"].to_numpy()
    for wanted, rows in (record, slice(None)), (None, record - 1):
        runs = jax.vmap(
            lambda key, w=wanted: cv.rollout(OGD, COIN, ELLIPSE, key, rounds=99, record=w)
        )(keys)
        np.testing.assert_array_equal(runs.gradients[:, rows], result["gradients"][0])
        np.testing.assert_allclose(runs.regret[:, rows], result["curves"][0], rtol=1e-5)


@pytest.mark.slow
def test_a_trajectory_does_not_depend_on_the_rest_of_the_call(monkeypatch):
    def final(learners=OGD, **options):
        result = cv.simulate(learners, COIN, ELLIPSE, rounds=5000, **({"seeds": 600} | options))
        return result["final"].sel(learner="OGD").to_numpy()

    expected = final()
    assert len(np.unique(expected)) > 590
    for seeds in 1, 7, 257:
        np.testing.assert_allclose(final(seeds=seeds), expected[:seeds], rtol=1e-5)
    np.testing.assert_array_equal(final(record=[33, 4000]), expected)
    np.testing.assert_array_equal(final([BUILT_IN["FTL"], OGD]), expected)
    monkeypatch.setattr(runner, "_SECONDS_PER_CALL", 2e-3)
    np.testing.assert_array_equal(final(), expected)
    monkeypatch.setattr("curvoco.engine.hardware.core_count", lambda: 5)
    np.testing.assert_allclose(final(), expected, rtol=1e-5)
    assert not np.allclose(final(seed=1), expected)


@pytest.mark.slow
@on_cpu
def test_the_form_for_accelerators_gives_the_same_trajectories():
    program, numbers = Tracer(np.dtype(np.float32))(
        Game(OGD, cv.envs.Coin(0.3, 0.6), ELLIPSE, None, 300, None, ())
    )
    stops = np.array([1, 2, 13, 32, 33, 300], np.int32)

    def curves(on_cpu):
        return reports_of(ScalarEngine(Written(program), on_cpu), numbers, 0, 16, 16, stops).regret

    np.testing.assert_allclose(curves(on_cpu=False), curves(on_cpu=True), rtol=1e-4)


def test_the_form_for_accelerators_lowers_for_cuda():
    program, _ = Tracer(np.dtype(np.float32))(Game(OGD, COIN, ELLIPSE, None, 300, None, ()))
    part = runner.Part(ScalarEngine(Written(program), on_cpu=False), 1)
    _, traced = Runner([part], 128, 1, local_hardware()).traced()
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.rsqrt") >= 8 and "custom_call" not in text


def by_eigenvalues(x, g, problem):
    return problem.domain.project(x - g / jnp.linalg.eigvalsh(jnp.outer(g, g) + jnp.eye(2))[-1])


@pytest.mark.slow
def test_what_scalar_cannot_run_goes_to_vmap():
    learners = {"OGD": OGD, "eigen": Rule(by_eigenvalues)}
    result = cv.simulate(learners, COIN, ELLIPSE, rounds=50, seeds=4)
    assert json.loads(result.attrs["engines"]) == {"OGD": FASTEST, "eigen": "vmap"}
    same = Rule(lambda x, g, problem: problem.domain.project(x - g / (1 + g @ g)))
    expected = cv.simulate(same, COIN, ELLIPSE, rounds=50, seeds=4)["final"][0]
    np.testing.assert_allclose(result["final"].sel(learner="eigen"), expected, rtol=1e-4)
    with pytest.raises(ValueError, match="learner 'eigen': engine 'scalar' cannot run this.*eigh"):
        cv.simulate(learners, COIN, ELLIPSE, rounds=50, seeds=4, engine="scalar")


@pytest.mark.slow
@on_cpu
def test_other_numbers_compile_nothing(compilations):
    def run(radius, drift, step, **options):
        learners = [cv.learners.OGD(step), NoisyAdam(step / 9)]
        env = cv.envs.Coin(drift, p=0.5 + drift / 9)
        return cv.simulate(learners, env, cv.sets.Ball(2, radius), rounds=64, **options)["regret"]

    with compilations() as first:
        before = run(1.0, 0.1, 1.0, seeds=50)
    with compilations() as later:
        after = run(2, 0.3, 3, seeds=90, seed=4, record=[5, 64])
        run(2, 0.3, 3, seeds=90, sweep={"env.drift": [0, 0.2], "learners.NoisyAdam.rate": [1, 0.2]})
    assert first and not later
    assert not np.allclose(before[:, -1], after[:, -1])


@pytest.mark.slow
def test_a_variable_that_a_users_function_reads_is_never_stale(compilations):
    scale, offset = 1.0, np.zeros(2)

    def sample(key):
        return offset + scale * jnp.array([0.0, -0.1])

    def move(x, g, problem):
        return jnp.array([0.0, scale / 8])

    def final(learner, env):
        return cv.simulate(learner, env, ELLIPSE, rounds=2, seeds=1)["final"].item()

    env, learner = cv.envs.Stochastic(sample, lipschitz=1), Rule(move)
    assert (final(BUILT_IN["FTL"], env), final(learner, COIN)) == pytest.approx((0.05, 0.4375))
    scale = 2.0
    assert (final(BUILT_IN["FTL"], env), final(learner, COIN)) == pytest.approx((0.1, 0.375))
    offset[1] = -0.2
    assert final(BUILT_IN["FTL"], env) == pytest.approx(0.2)
    with compilations() as seen:
        assert final(
            BUILT_IN["FTL"], cv.envs.Stochastic(lambda key: sample(key), lipschitz=1)
        ) == pytest.approx(0.2)
    assert not seen


@pytest.mark.slow
def test_a_switch_between_parts_of_a_state_that_start_equal_is_seen():
    class Pair(Rule):
        def init(self, problem):
            return problem.domain.center, problem.domain.center

        def predict(self, state):
            return state[which]

    learner = Pair(lambda state, g, problem: (state[0], problem.domain.minimize_linear(g)))
    env, finals = cv.envs.Sequence(np.tile([0.0, 1.0], (4, 1))), []
    for which in 0, 1:  # noqa: B007
        finals.append(cv.simulate(learner, env, ELLIPSE, rounds=4, seeds=1)["final"].item())
    assert finals == pytest.approx([2, 0.5])


@pytest.mark.slow
def test_subclasses_of_sets_and_environments_are_played_as_written():
    shrink = 1.0

    class Shrunk(cv.sets.Ball):
        def _minimize_linear(self, g):
            return shrink * super()._minimize_linear(g)

    class Doubled(cv.envs.Stochastic):
        def loss(self, x, z):
            return 2 * x @ z

    game = BUILT_IN["FTL"], Doubled(lambda key: jnp.array([0, 0.5]), lipschitz=1), Shrunk(2)
    assert cv.simulate(*game, rounds=5, seeds=1)["final"].item() == pytest.approx(1)
    shrink = 0.5
    assert cv.simulate(*game, rounds=5, seeds=1)["final"].item() == pytest.approx(0.5)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Halving(Rule):
    times: int = 3
    projected: bool = True

    def update(self, state, gradient, problem):
        point = state - 2**-self.times * gradient
        return problem.domain.project(point) if self.projected else point


@pytest.mark.slow
def test_integer_settings_keep_pythons_arithmetic():
    sweep = {"learners.Halving.times": [1, 3]}
    result = cv.simulate(Halving(None), COIN, ELLIPSE, rounds=30, seeds=1, sweep=sweep)
    key = jax.random.fold_in(jax.random.key(0), 0)
    runs = [cv.rollout(Halving(None, times), COIN, ELLIPSE, key, rounds=30) for times in (1, 3)]
    np.testing.assert_allclose(result["final"][0, :, 0], [run.regret[-1] for run in runs], 1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize(("seeds", "rounds"), [(10**6, 300), (1, 10**8)])
@pytest.mark.slow
def test_memory_stays_small(seeds, rounds):
    script = f"""
import curvoco as cv
game = cv.learners.FTL(), cv.envs.Coin(0.5), cv.sets.Ball(2)
result = cv.simulate(*game, rounds={rounds}, seeds={seeds})
assert (result["final"] > 0).all()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    peak = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    assert int(peak) < 2**20  # kB


def test_calls_that_are_slow_to_start_do_not_shrink_to_one_round_for_good():
    program, _ = Tracer(np.dtype("float32"))(
        Game(BUILT_IN["FTL"], COIN, ELLIPSE, None, 10, None, ())
    )
    engine = ScalarEngine(Written(program), on_cpu=True)
    paced = Runner([Part(engine, 1)], 1, 1, local_hardware())
    for _ in range(200):
        paced._pace(paced._rounds_per_call, 0.15 + 1e-7 * paced._rounds_per_call)
    assert paced._rounds_per_call > 10**6
