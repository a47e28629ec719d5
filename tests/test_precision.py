import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BUILT_IN, COIN, ELLIPSE, Fixed, slow

import curvoco as cv

FTL = BUILT_IN["FTL"]
pytestmark = pytest.mark.usefixtures("optimized_compiles")


@pytest.mark.parametrize("engine", ["scalar", "vmap"])
def test_a_million_tenths_add_up_in_float32(engine):
    env = cv.envs.Stochastic(lambda key: jnp.array([0.1]), lipschitz=1)
    options = {"rounds": 10**6, "seeds": 1, "dtype": "float32", "engine": engine}
    result = cv.simulate(Fixed((1.0,)), env, cv.sets.Ball(1), comparator=[0], **options)
    assert result["final"].item() == pytest.approx(100000.0015, abs=0.01)
    assert abs(np.full(10**6, 0.1, np.float32).cumsum()[-1] - 100000.0015) > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("notion", "learners"), [slow("pseudo", BUILT_IN), ("pseudo", FTL), ("hindsight", FTL)]
)
def test_float32_is_accurate_at_the_longest_horizon_where_it_is_the_default(notion, learners):
    options = {
        "rounds": 25_000,
        "seeds": 16,
        "regret": notion,
        "sweep": {"env.p": [0.5, 0.7, 0.95]},
    }
    single = cv.simulate(learners, COIN, ELLIPSE, **options)
    double = cv.simulate(learners, COIN, ELLIPSE, dtype="float64", **options)
    assert single.attrs["dtype"] == "float32"
    np.testing.assert_allclose(single["regret"], double["regret"], rtol=1e-3)
    longer = cv.simulate(FTL, COIN, ELLIPSE, **(options | {"rounds": 25_001}))
    assert longer.attrs["dtype"] == "float64"


@pytest.mark.slow
def test_the_default_is_accurate_at_ten_million_rounds():
    """Against NumPy in extended precision, on the same gradients."""
    rounds = 10**7
    signs = np.where(np.random.default_rng(0).random(rounds) < 0.7, 1, -1)
    gradients = np.column_stack([signs, np.full(rounds, -0.1)]).astype(np.float32)
    result = cv.simulate(FTL, cv.envs.Sequence(gradients), ELLIPSE, rounds=rounds, seeds=1)
    across = signs.cumsum().astype(np.longdouble)
    along = np.arange(1, rounds + 1) * np.longdouble(gradients[0, 1]) / 2
    length = np.hypot(across, along)
    paid = -np.sum((signs[1:] * across[:-1] + gradients[1:, 1] * along[:-1] / 2) / length[:-1])
    assert result["final"].item() == pytest.approx(float(paid + length[-1]), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "domain", [cv.sets.Ball(2, 1, [1e5, 0]), cv.sets.Ball(2, 1e-30), cv.sets.Ball(2, 1e40)]
)
def test_the_default_is_float64_where_float32_has_no_room(domain):
    options = {"rounds": 100, "seeds": 16, "regret": "hindsight"}
    result = cv.simulate(FTL, COIN, domain, **options)
    unit = cv.simulate(FTL, COIN, cv.sets.Ball(2), dtype="float64", **options)
    np.testing.assert_allclose(result["final"] / domain.radius, unit["final"], rtol=1e-7)


@pytest.mark.slow
def test_dtypes_do_not_depend_on_or_change_the_configuration():
    options = {"rounds": 100, "seeds": 16}
    double = cv.simulate(FTL, COIN, ELLIPSE, dtype=np.float64, **options)
    single = cv.simulate(FTL, COIN, ELLIPSE, **options)
    assert double["final"].dtype == np.float64 and jnp.zeros(1).dtype == np.float32
    with jax.enable_x64(True):
        assert cv.simulate(FTL, COIN, ELLIPSE, **options).identical(double)
        assert cv.simulate(FTL, COIN, ELLIPSE, dtype="float32", **options).identical(single)


@pytest.mark.slow
def test_with_little_noise_the_interval_allows_for_rounding():
    game = FTL, cv.envs.Coin(30, 0.7), cv.sets.Ball(2)
    single, double = (
        cv.summary(cv.simulate(*game, rounds=10_000, seeds=4096, dtype=dtype)).iloc[0]
        for dtype in ("float32", "float64")
    )
    assert single["lower"] < double["regret"] < single["upper"] < single["lower"] + 0.1
    assert np.isnan(single["decade_ratio"]) and double["decade_ratio"] == pytest.approx(1, 0.1)
