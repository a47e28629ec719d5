import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import BUILT_IN, COIN, ELLIPSE, Fixed, Rule

import curvoco as cv
from curvoco.game import checked_record

FTL, OGD = BUILT_IN["FTL"], cv.learners.OGD(1.0)
USUAL = {"learners": [FTL, OGD], "env": COIN, "domain": ELLIPSE, "rounds": 200, "seeds": 20}


def simulate(**changes):
    return cv.simulate(**(USUAL | changes))


@pytest.mark.slow
def test_the_statistics_are_those_of_the_curves():
    result = simulate(seeds=1000, keep="curves", record=range(1, 201))
    curves = result["curves"].to_numpy().astype(float)
    assert result["curves"].dims == ("learner", "seed", "round")
    np.testing.assert_array_equal(result["final"], curves[..., -1])
    np.testing.assert_allclose(result["regret"], curves.mean(axis=1), rtol=1e-12)
    np.testing.assert_allclose(result["stderr"], curves.std(axis=1, ddof=1) / 1000**0.5, atol=1e-12)
    interval = stats.ttest_1samp(curves[0, :, -1], 0).confidence_interval()
    assert (result["lower"][0, -1], result["upper"][0, -1]) == pytest.approx(interval)


def test_one_seed_has_no_interval():
    result = simulate(seeds=1)
    assert result["regret"].notnull().all() and result["stderr"].isnull().all()


def test_the_default_record():
    rounds = simulate(rounds=12_345, learners=FTL)["round"].to_numpy()
    assert {1, 10, 100, 1000, 10_000, 123, 1234, 12_345} <= set(rounds)
    assert 80 <= len(rounds) <= 130 and np.all(np.diff(rounds) > 0)


def test_final_is_at_the_horizon_whatever_is_recorded():
    result = simulate(record=[50, 5, 5], keep=["curves"])
    assert list(result["round"]) == [5, 50]
    np.testing.assert_array_equal(result["final"], simulate()["final"])


def test_learners_get_names_and_the_experiment_is_recorded():
    result = simulate(learners=[OGD, FTL, cv.learners.OGD(0.5)], seed=3)
    assert list(result["learner"]) == ["OGD", "FTL", "OGD 2"]
    experiment = json.loads(result.attrs["experiment"])
    assert experiment["learners"]["OGD 2"] == {"kind": "OGD", "step_size": 0.5}
    assert experiment["domain"] == {"kind": "Ellipsoid", "semi_axes": [1, 0.5]}
    assert (experiment["seed"], result.attrs["regret"], result.attrs["format"]) == (3, "pseudo", 1)


def test_each_point_of_a_sweep_is_its_own_run():
    axes = [[1, 0.5], [1, 0.25]]
    sweep = {"env.drift": [0.2, 1], "domain.semi_axes": axes, "learners.OGD.step_size": [0.1, 3]}
    result = simulate(sweep=sweep, keep=["curves"])
    assert result["regret"].dims == ("learner", *sweep, "round")
    point = {"env.drift": 0.2, "domain.semi_axes": "[1.0, 0.25]", "learners.OGD.step_size": 3}
    alone = simulate(
        learners=[FTL, cv.learners.OGD(3)],
        env=cv.envs.Coin(0.2),
        domain=cv.sets.Ellipsoid(axes[1]),
        keep=["curves"],
    )
    for name in "regret", "stderr", "final", "curves", "lipschitz":
        np.testing.assert_array_equal(result[name].sel(point), alone[name])


@pytest.mark.slow
def test_paths_can_move_together_and_change_the_dimension():
    result = simulate(
        learners=FTL, domain=cv.sets.Ball(2), sweep={("env.dim", "domain.dim"): [(2, 2), (3, 3)]}
    )
    alone = simulate(learners=FTL, domain=cv.sets.Ball(3), env=cv.envs.Coin(0.5, dim=3))
    assert list(result["env.dim"]) == [2, 3]
    np.testing.assert_array_equal(
        result["final"].sel({"env.dim, domain.dim": "3, 3"}), alone["final"]
    )


@pytest.mark.slow
def test_each_horizon_is_a_run_of_its_own():
    maler = BUILT_IN["Maler"]
    result = simulate(learners=maler, rounds=None, sweep={"rounds": [15, 2e2]}, keep=["curves"])
    short = result.sel(rounds=15)
    np.testing.assert_array_equal(short["final"], simulate(learners=maler, rounds=15)["final"])
    assert short["regret"].sel(round=15) != result["regret"].sel(rounds=200, round=15)
    for name in "regret", "curves":
        assert (short[name].notnull() == (result["round"] <= 15)).all()
    assert list(cv.summary(result)["round"]) == [15, 200]


def test_a_swept_sequence_gets_its_own_bound():
    sequences = [np.full((200, 2), size) for size in (0.5, 3.0)]
    result = simulate(
        learners=FTL, env=cv.envs.Sequence(sequences[0]), sweep={"env.gradients": sequences}
    )
    np.testing.assert_allclose(result["lipschitz"][0], np.sqrt(2) * np.array([0.5, 3]), rtol=1e-6)


@pytest.mark.slow
def test_a_run_that_turns_non_finite_has_no_mean():
    def fragile(x, g, problem):
        return jnp.where(jax.random.uniform(problem.key) < 0.1, jnp.nan, x)

    with pytest.warns(RuntimeWarning, match=r"learner 'fragile' turned non-finite in \d+ of 300"):
        result = simulate(learners={"FTL": FTL, "fragile": Rule(fragile)}, seeds=300)
    broken = result.sel(learner="fragile")
    assert 0 < broken["non_finite"] == broken["final"].isnull().sum() < 60
    assert broken["regret"][1:].isnull().all() and broken["upper"][1:].isnull().all()
    assert list(cv.summary(result)["regret"].notnull()) == [True, False]


@pytest.mark.slow
def test_a_non_finite_gradient_counts_even_if_the_learner_ignores_it():
    env = cv.envs.Stochastic(
        lambda key: jnp.log(jax.random.normal(key, (2,))), lipschitz=99, mean=[0, 1]
    )
    with pytest.warns(RuntimeWarning, match="'Fixed' turned non-finite in 20 of 20"):
        simulate(learners=Fixed((0.0, 0.0)), env=env)


def test_gradients_above_the_bound_are_reported_with_the_largest():
    gradients = np.full((200, 2), 0.1)
    gradients[77] = [3, 4]
    with pytest.warns(
        RuntimeWarning, match="'FTL' saw a gradient of norm 5, above .* lipschitz of 1,"
    ):
        result = simulate(learners=FTL, env=cv.envs.Sequence(gradients, lipschitz=1))
    assert result["max_gradient"].item() == 5


def test_a_learner_that_forgets_to_project_is_reported():
    with pytest.warns(RuntimeWarning, match="'Rule' chose points outside the domain"):
        simulate(learners=Rule(lambda x, g, problem: x - g))


def test_a_first_decision_outside_the_set_is_reported():
    class Stray(Rule):
        def init(self, problem):
            return jnp.array([0.0, 100.0])

    with pytest.warns(RuntimeWarning, match="'Stray' chose points outside the domain"):
        simulate(learners=Stray(lambda x, g, problem: 0 * x))


def test_values_with_the_same_label_are_numbered():
    envs = [cv.envs.Stochastic(lambda key, y=y: jnp.array([0, y]), lipschitz=2) for y in (1.0, 2.0)]
    result = simulate(learners=FTL, sweep={"env": envs})
    assert result["env"][1].item() == result["env"][0].item() + " 2"
    np.testing.assert_allclose(result["regret"][0, :, -1], [0.5, 1])


class Boundless(cv.envs.Coin):
    def gradient_bound(self, domain):
        return 0


MISTAKES = [
    ({"seeds": 0}, "seeds must be at least 1"),
    ({"seeds": 1e12}, "seeds must be at most 1,000,000,000"),
    ({"seeds": True}, "seeds must be a whole number"),
    ({"rounds": 2.5}, "rounds must be a whole number"),
    ({"rounds": None}, "rounds must be a whole number"),
    ({"rounds": float("nan")}, "rounds must be a whole number"),
    ({"rounds": 1e10}, "rounds must be at most"),
    ({"rounds": 1e9, "seeds": 1e8}, "seeds times rounds"),
    ({"seeds": 1e9, "keep": ["curves", "decisions", "gradients"]}, r"would take [\d,.]+ GiB"),
    (
        {"learners": BUILT_IN, "env": cv.envs.Coin(0, dim=10**5), "domain": cv.sets.Ball(10**5)},
        "learner 'ONS': the state of one trajectory would take 111.8 GiB",
    ),
    ({"seed": -1}, "seed must be at least 0"),
    ({"engine": "scaler"}, "Did you mean 'scalar'"),
    ({"regret": "hindsite"}, "Did you mean 'hindsight'"),
    ({"dtype": "float16"}, "unknown dtype"),
    ({"keep": ["curve"]}, "Did you mean 'curves'"),
    ({"record": [0, 5]}, "record must be whole numbers from 1 to rounds = 200"),
    ({"record": [201]}, "record must be whole numbers"),
    ({"record": range(10**12)}, "length of record must be at most"),
    ({"record": [20], "sweep": {"rounds": [10, 30]}}, "no round within the swept horizon of 10"),
    ({"env": cv.envs.Stochastic(lambda key: np.random.rand(2), lipschitz=2)}, "numpy.random"),
    ({"env": Boundless(0.5)}, "env.gradient_bound must be positive"),
    ({"record": 10}, "record must be a list"),
    ({"learners": []}, "learners must not be empty"),
    ({"learners": cv.learners.FTL}, "not a class"),
    ({"learners": "FTL"}, "has no init, predict, update"),
    ({"learners": {1: FTL}}, "names in learners must be text"),
    ({"learners": Fixed((0.0, 0.0, 0.0))}, "dimension mismatch: predict"),
    ({"env": ELLIPSE, "domain": COIN}, "env must be like"),
    (
        {"domain": cv.sets.Ball(3)},
        r"dimension mismatch: the gradient that env gives has shape \(2,\)",
    ),
    ({"env": cv.envs.Sequence(np.ones((200, 1)))}, "dimension mismatch"),
    ({"env": cv.envs.Sequence(np.ones((9, 2)))}, "rounds is 200, but env has only 9"),
    ({"env": cv.envs.Sequence(np.ones((200, 2))), "regret": "pseudo"}, "needs the mean loss"),
    ({"comparator": [0, 0, 0]}, "comparator has shape"),
    ({"sweep": {"env.drfit": [1]}}, "Did you mean 'drift'"),
    ({"sweep": {"learners.ODG.step_size": [1]}}, "Did you mean 'OGD'"),
    ({"sweep": {"env.drift": 0.1}}, "needs a list of values"),
    ({"sweep": {"env.drift": []}}, "at least 1"),
    ({"sweep": {"env.drift": [1, 1.0]}}, "more than once"),
    ({"sweep": {"env.p": [0.5, 2]}}, "sweep at env.p = 2.0: p must be between"),
    ({"sweep": {"env.dim": [2, 3]}}, "at env.dim = 3: dimension mismatch"),
    ({"sweep": {("env.p", "env.drift"): [0.5]}}, "must have 2 entries"),
    ({"sweep": {"env": [COIN], "env.p": [0.5]}}, "sets env.p twice"),
    ({"sweep": {"env.p": np.linspace(0, 1, 999), "env.drift": range(999)}}, "points in sweep"),
]


@pytest.mark.parametrize(("changes", "message"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_mistakes_are_named_before_anything_compiles(compilations, changes, message):
    with compilations() as seen, pytest.raises((ValueError, TypeError), match=message):
        simulate(**changes)
    assert not seen


@pytest.mark.slow
def test_a_seed_above_32_bits_is_that_of_the_documented_key():
    seed = 2**32 + 5
    result = cv.simulate(cv.learners.OGD(), COIN, ELLIPSE, rounds=50, seeds=2, seed=seed)
    with jax.enable_x64(True):
        key = jax.random.fold_in(jax.random.key(seed), 1)
    regret, _, _ = cv.rollout(cv.learners.OGD(), COIN, ELLIPSE, key, rounds=50)
    assert result["final"][0, 1].item() == pytest.approx(float(regret[-1]), rel=1e-5)


def test_record_takes_rounded_whole_numbers_and_refuses_an_endless_iterator():
    for space in np.geomspace, jnp.geomspace:
        assert checked_record(space(1, 1024, 11), 1024).tolist() == [2**k for k in range(11)]
    with pytest.raises(ValueError, match="whole numbers"):
        checked_record([1000.1], 1024)
    with pytest.raises(ValueError, match="length of an iterator"):
        checked_record(itertools.count(1), 1024)
