"""The growth rates of `summary` and `estimate`."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from support import COIN, ELLIPSE

import curvoco as cv

HORIZONS = [10, 100, 1000]
RATES = ["growth", "decade_ratio"]
CONSTANT = cv.envs.Sequence(np.ones((1000, 1)))
INTERVAL = cv.sets.Box([0.0], [1.0])


@dataclasses.dataclass(frozen=True)
class HorizonTuned:
    """On `CONSTANT`, its regret is `t / sqrt(T)`: linear within a run, and `sqrt(T)` at the end."""

    def init(self, problem):
        return jnp.full(1, problem.rounds**-0.5)

    def predict(self, state):
        return state

    def update(self, state, gradient, problem):
        return state


@pytest.mark.slow
def test_growth_is_measured_across_swept_horizons():
    result = cv.simulate(HorizonTuned(), CONSTANT, INTERVAL, seeds=1, sweep={"rounds": HORIZONS})
    expected = np.array([[np.nan, np.nan], [0.5, np.nan], [0.5, 10**0.5]])
    np.testing.assert_allclose(cv.summary(result)[RATES], expected, rtol=1e-4)
    np.testing.assert_allclose(
        cv.summary(result.isel(rounds=[2, 1, 0]))[RATES], expected[::-1], 1e-4
    )
    assert cv.summary(result.sel(round=[1, 10]))["growth"].isna().all()


@pytest.mark.slow
def test_anytime_learner_has_the_rates_of_separate_calls():
    game = cv.learners.OGD(), COIN, ELLIPSE
    table = cv.summary(cv.simulate(*game, seeds=32, sweep={"rounds": [100, 1000]}))
    separate = [cv.summary(cv.simulate(*game, seeds=32, rounds=n))[RATES] for n in (100, 1000)]
    assert table[RATES].notna().all(axis=None)
    np.testing.assert_allclose(table[RATES], np.concatenate(separate), rtol=1e-4)


@pytest.mark.slow
def test_estimate_has_intervals_across_swept_horizons():
    game, sweep = (cv.learners.OFW(), COIN, ELLIPSE), {"rounds": HORIZONS}
    result = cv.estimate(*game, rtol=0.02, confidence=0.999, sweep=sweep)
    early, middle, late = (
        cv.simulate(*game, seeds=20_000, seed=1, sweep=sweep)["final"].mean("seed").data[0]
    )
    expected = {
        "growth": np.log10(late / middle),
        "decade_ratio": (late - middle) / (middle - early),
        "slope": (late - middle) / np.log(10),
    }
    row = cv.summary(result).iloc[-1]
    for name, value in expected.items():
        assert 0.8 * value < row[f"{name}_lower"] < value < row[f"{name}_upper"] < 1.2 * value
        assert row[name] == result[name][0, -1]
    within_run = np.log10(row["regret"] / result["regret"][0, -1].sel(round=100))
    assert not row["growth_lower"] < within_run < row["growth_upper"]
    assert np.isnan(result["growth"][0, 0])


@pytest.mark.parametrize("call", ["simulate", pytest.param("estimate", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("negative_rounds", "crosses_zero"), [(2, False), (45, True)])
def test_rates_are_nan_if_the_regret_changes_sign(call, negative_rounds, crosses_zero):
    # Against the comparator 0, the regret is proportional to the sum of the losses.
    losses = np.where(np.arange(1000) < negative_rounds, -1.0, 1.0)
    game = HorizonTuned(), cv.envs.Sequence(losses[:, None]), INTERVAL
    options = {"seeds": 1} if call == "simulate" else {}
    table = cv.summary(getattr(cv, call)(*game, rounds=1000, comparator=[0.0], **options))
    early, middle, late = losses.cumsum()[[9, 99, 999]]
    rates = np.log10(late / middle), (late - middle) / (middle - early)
    np.testing.assert_allclose(table[RATES].iloc[0], np.nan if crosses_zero else rates, rtol=1e-4)
