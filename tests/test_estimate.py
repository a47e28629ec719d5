"""`estimate`: its precision, its intervals, its control variates and its limits."""

import dataclasses
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from roster import FULL_MATRIX, sample_pairs
from scipy import stats
from support import COIN, ELLIPSE, Fixed, slow
from typer.testing import CliRunner

import curvoco as cv
from curvoco.cli import app
from curvoco.estimation.controls import Controls, stretch_ends
from curvoco.estimation.sample import Sample
from curvoco.results.intervals import mean_interval, ratio_interval

FTL, OGD = cv.learners.FTL(), cv.learners.OGD()
SQUARE = cv.sets.Box([-1.0, -1.0], [1.0, 1.0])
# Each with its exact regret at 1000 rounds.
EXACT = {
    "ellipse": (FTL, COIN, ELLIPSE, 7.865760834702),
    "mixture": (FTL, cv.envs.BetaCoin(0.5, 16), ELLIPSE, 6.576187604625),
    "bayes": (cv.learners.Bayes(), cv.envs.BetaCoin(0.5, 16), ELLIPSE, 4.861264769565),
    "box": (FTL, cv.envs.IndependentCoins([0.2, -0.5]), SQUARE, 6.999999998385),
}


def last(result):
    return cv.summary(result).iloc[0]


def coverage(game, exact, repetitions, rounds=1000, **options):
    runs = [
        cv.estimate(*game, rounds=rounds, record=[rounds], seed=seed, **options)
        for seed in range(repetitions)
    ]
    lower, upper = (np.array([run[end].item() for run in runs]) for end in ("lower", "upper"))
    return np.mean((lower <= exact) & (exact <= upper))


@pytest.mark.slow
@pytest.mark.parametrize("controlled", [True, False])
def test_it_stops_soon_after_the_tolerance_is_met(controlled):
    result = cv.estimate(FTL, COIN, ELLIPSE, rounds=1000, rtol=0.003, control_variates=controlled)
    row = last(result)
    margin = max(row["upper"] - row["regret"], row["regret"] - row["lower"])
    assert row["converged"] and 0.75 * 0.003 < margin / row["regret"] <= 0.003
    assert (result["variance_cut"].item() > 50) == controlled == (row["seeds"] < 5000)
    curve = result.sel(learner="FTL", round=[10, 100, 1000])
    assert (
        abs(curve["regret"] - [1.151916739, 3.748389729, 7.865760835]) < 4 * curve["stderr"]
    ).all()


@pytest.mark.slow
def test_without_controls_it_is_the_mean_of_the_same_trajectories():
    sweep = {"learners.OGD.step_size": [0.3, 3.0], "rounds": [100, 1000]}
    game, options = ([FTL, OGD], COIN, ELLIPSE), {"sweep": sweep, "record": [7, 100]}
    result = cv.estimate(*game, rtol=0.02, control_variates=False, **options)
    finals = cv.simulate(*game, seeds=int(result["seeds"].max()), **options)["final"]
    used = finals.where(finals["seed"] < result["seeds"])
    table = cv.summary(result)
    assert len(np.unique(result["seeds"])) > 2 and result["round"].values.tolist() == [7, 100, 1000]
    assert np.allclose(table["regret"], used.mean("seed").values.ravel(), rtol=1e-5)
    stderr = used.std("seed", ddof=1) / np.sqrt(result["seeds"])
    assert np.allclose(table["stderr"], stderr.values.ravel(), rtol=1e-4)


def test_intervals_cover_as_often_as_they_say():
    *game, exact = EXACT["ellipse"]
    assert coverage(game, exact, 60) >= 0.9
    assert coverage(game, exact, 30, confidence=0.3) < 0.7


COVERAGE_CASES = list(itertools.product(EXACT, itertools.product([0.02, 0.1], [False, True])))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "goal"), sample_pairs(COVERAGE_CASES, []), ids=str)
def test_intervals_cover_the_exact_values(case, goal):
    (*game, exact), (rtol, controlled) = EXACT[case], goal
    print(covered := coverage(game, exact, 400, rtol=rtol, control_variates=controlled))
    assert covered >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize("learner", [OGD, cv.learners.Maler()], ids=["OGD", "Maler"])
def test_intervals_cover_a_far_longer_plain_run(learner):
    game = learner, cv.envs.Coin(0.1), ELLIPSE
    rounds = 1000 if FULL_MATRIX else 100
    long = cv.simulate(*game, rounds=rounds, seeds=1_000_000, seed=10**6, record=[rounds])
    print(covered := coverage(game, long["regret"].item(), 400, rounds, rtol=0.02))
    assert covered >= 0.93


def _noisy(key):
    return jnp.array([0.3, -0.5]) + jax.random.normal(key, (2,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (cv.envs.Stochastic(_noisy, lipschitz=9, mean=[0.3, -0.5]), {"regret": "hindsight"}),
        slow(cv.envs.Corrupted(COIN, 10.0), {}),
        slow(cv.envs.Corrupted(COIN, 10.0, "zigzag"), {"regret": "clean"}),
        slow(cv.envs.LeastSquares([0.5, 1.0]), {}),
        slow(cv.envs.Logistic([2.0, 1.0]), {"comparator": [0.0, 0.5]}),
        slow(cv.envs.SEA(lambda t: cv.envs.Sphere([0.1, 0.1 * (t % 3)]), lipschitz=2), {}),
    ],
)
def test_controls_leave_the_mean_alone(env, options):
    options = options | {"rounds": 100, "record": [30, 100]}
    result = cv.estimate(OGD, env, ELLIPSE, rtol=0.005, **options)
    plain = cv.simulate(OGD, env, ELLIPSE, seeds=100_000, seed=1, **options)
    assert result["converged"] and result["variance_cut"] >= 1
    error = np.hypot(result["stderr"], plain["stderr"])
    assert (abs(result["regret"] - plain["regret"]) < 4 * error).all()


@pytest.mark.slow
def test_a_learner_that_foresees_the_draw_gets_no_controls():
    result = cv.estimate(cv.learners.Hints(), cv.envs.Hinted(COIN), cv.sets.Ball(2), rounds=50)
    assert result["variance_cut"] == 1


@pytest.mark.slow
def test_a_wrong_mean_is_noticed_and_does_not_bias_hindsight_regret():
    env = cv.envs.Stochastic(_noisy, lipschitz=9, mean=[0.6, -0.5])
    options = {"rounds": 100, "record": [30, 100], "regret": "hindsight"}
    with pytest.warns(RuntimeWarning, match="do not average to the mean"):
        result = cv.estimate(OGD, env, ELLIPSE, **options)
    plain = cv.simulate(OGD, env, ELLIPSE, seeds=result["seeds"].item(), **options)
    assert np.allclose(result["regret"], plain["regret"], rtol=1e-5)


def test_rounding_noise_in_a_stretch_gets_no_weight():
    stops, random = stretch_ends(1000), np.random.default_rng(0)
    luck = np.zeros((2, 512, len(stops), 2))
    luck[0, 0, -1, 0], luck[1, 0, -1, 0] = 1e-7, 20
    controls, regrets = Controls(stops), random.normal(size=(512, len(stops)))
    controls.explained(regrets, luck[0])
    assert abs(controls.explained(regrets, luck[1])).max() < 1e-2


def test_the_cap_stops_it_and_the_result_says_so(tmp_path):
    with pytest.warns(RuntimeWarning, match="'FTL' did not converge: after max_seeds = 9,000"):
        result = cv.estimate([FTL, OGD], COIN, ELLIPSE, rounds=1000, rtol=6e-4, max_seeds=9000)
    assert result["converged"].values.tolist() == [False, True]
    assert result["seeds"][0] == 9000 > result["seeds"][1]
    assert json.loads(result.attrs["experiment"])["max_seeds"] == 9000
    cv.save(result, tmp_path / "result.nc")
    assert cv.load(tmp_path / "result.nc").identical(result)


@pytest.mark.slow
def test_a_regret_of_zero_needs_atol():
    game = Fixed((0.5, 0.0)), COIN, ELLIPSE
    options = {"rounds": 100, "regret": "hindsight", "comparator": [0.0, 0.0]}
    with pytest.warns(RuntimeWarning, match="give atol"):
        assert not cv.estimate(*game, max_seeds=9000, control_variates=False, **options).converged
    row = last(cv.estimate(*game, atol=0.1, **options))
    assert row["converged"] and -0.2 < row["lower"] < 0 < row["upper"] < 0.2


@pytest.mark.slow
def test_a_tolerance_below_the_rounding_takes_float64_or_ends_early():
    game, options = (FTL, cv.envs.Zigzag(0.5), ELLIPSE), {"rounds": 1000, "rtol": 1e-7}
    result = cv.estimate(*game, **options)
    assert result.converged and last(result)["regret"] == pytest.approx(13.95007978987, rel=1e-9)
    with pytest.warns(RuntimeWarning, match="More seeds cannot help"):
        assert cv.estimate(*game, dtype="float32", **options)["seeds"] == 512


@pytest.mark.slow
def test_a_last_installment_of_one_seed_keeps_the_interval():
    with pytest.warns(RuntimeWarning, match="Raise max_seeds"):
        env = cv.envs.Corrupted(COIN, 3.0)
        row = last(cv.estimate(OGD, env, ELLIPSE, rounds=50, max_seeds=513))
    assert row["lower"] < row["regret"] < row["upper"]


@pytest.mark.slow
def test_an_overfit_ends_a_run_only_if_it_cannot_fall():
    env = cv.envs.SEA(lambda decision: cv.envs.Sphere(0.3 * decision, 0.5), lipschitz=1)
    assert cv.estimate(OGD, env, cv.sets.Ball(8), rounds=50, record=[50]).converged
    env = cv.envs.Corrupted(cv.envs.BetaCoin(0.5, 4), 5.0, lambda z, *_: z.at[0].set(0))
    assert cv.estimate(OGD, env, ELLIPSE, rounds=50, record=[50]).converged

    @jax.tree_util.register_static
    class HiddenMean:
        """Its hidden parameter has too many dimensions for a regression."""

        def init(self, key, domain):
            return jax.random.uniform(key, (8,), minval=-0.1, maxval=0.1)

        def step(self, mean, key, t, decision):
            return mean, mean + jax.random.uniform(key, (8,), minval=-1)

        def loss(self, x, z):
            return z @ x

        def expected_loss(self, mean):
            return lambda x: mean @ x

        def gradient_bound(self, domain):
            return 4.0

    env = cv.envs.Corrupted(HiddenMean(), 1e4, lambda z, *_: jnp.sign(z))
    with pytest.warns(RuntimeWarning, match="More seeds cannot help|less regret") as caught:
        assert cv.estimate(OGD, env, cv.sets.Ball(8), rounds=50)["seeds"] < 10_000
    assert len(caught) == 2


@pytest.mark.slow
def test_a_run_that_is_not_finite_ends_at_once():
    with pytest.warns(RuntimeWarning, match="non-finite"):
        result = cv.estimate([Fixed((np.nan, 0.0)), FTL], COIN, ELLIPSE, rounds=1000)
    assert result["converged"].values.tolist() == [False, True] and result["seeds"][0] == 512
    assert cv.compare(result)["better"].item() == "undecided"


@pytest.mark.slow
@pytest.mark.parametrize("call", [cv.estimate, cv.simulate])
def test_shared_draws_tell_close_learners_apart(call):
    learners = {
        name: cv.learners.OGD(step) for name, step in [("a", 1.0), ("b", 1.001), ("c", 1.0)]
    }
    size = {"seeds": 512} if call is cv.simulate else {}
    result = call(learners, COIN, ELLIPSE, rounds=1000, sweep={"env.drift": [0.5, 0.6]}, **size)
    table, regrets = cv.compare(result), cv.summary(result)
    assert table["better"].tolist() == ["a", "a", "undecided", "undecided", "c", "c"]
    a, b = regrets.loc["a", 0.6], regrets.loc["b", 0.6]
    assert b["lower"] < a["upper"]
    assert table.loc["a", "b", 0.6]["difference"] == pytest.approx(a["regret"] - b["regret"], 1e-3)
    assert cv.compare(result.sel(learner=["c", "b"]))["better"].tolist() == ["c", "c"]


def test_differences_and_rates_hold_their_exact_values():
    early, middle, late = 1.151916739005, 3.748389728818, 7.865760834702
    learners = [FTL, Fixed((0.0, 0.49))]
    result = cv.estimate(learners, COIN, ELLIPSE, rounds=1000, rtol=0.002, confidence=0.999)
    row, pair = last(result), cv.compare(result).iloc[0]
    exact = {
        "slope": (late - middle) / np.log(10),
        "growth": np.log10(late / middle),
        "decade_ratio": (late - middle) / (middle - early),
    }
    for name, value in exact.items():
        assert 0.97 * value < row[f"{name}_lower"] < value < row[f"{name}_upper"] < 1.03 * value
    assert pair["lower"] < late - 5 < pair["upper"] < pair["lower"] + 0.04


def test_intervals_allow_for_skew_where_students_do_not():
    samples = np.random.default_rng(0).lognormal(sigma=1.2, size=(128, 4000))
    found, mean = mean_interval(samples), np.exp(0.72)
    assert np.mean((found.lower < mean) & (mean < found.upper)) > 0.945
    assert np.mean(abs(found.value - mean) < stats.t.ppf(0.975, 127) * found.stderr) < 0.925


def test_a_ratio_is_unbounded_only_if_its_denominator_may_be_zero():
    top, bottom = np.random.default_rng(0).normal(size=(2, 200, 2000))
    found = ratio_interval(top + bottom + 3, bottom + 0.5)
    assert 0.95 < np.mean((found.lower < 6) & (found.upper > 6)) < 0.98
    assert np.isfinite(found.upper).all()
    assert np.isinf(ratio_interval(top + 3, bottom).upper).mean() > 0.9


@given(st.integers(0, 10**6), st.lists(st.integers(2, 1500), min_size=1, max_size=4))
def test_moments_do_not_depend_on_the_installments(seed, sizes):
    stops = np.array([1, 10, 100])
    regrets = 1e4 + np.random.default_rng(seed).exponential(size=(sum(sizes), 3))
    whole, pieces = Sample(stops), Sample(stops)
    whole.add(regrets[::-1], None)
    for piece in np.split(regrets, np.cumsum(sizes)[:-1]):
        pieces.add(piece, None)
    assert np.allclose(whole.interval(0.9), pieces.interval(0.9), rtol=1e-9)
    assert np.allclose(pieces.interval(0.9).stderr, stats.sem(regrets))


@dataclasses.dataclass(frozen=True)
class Measuring(cv.envs.Coin):
    def measures(self, state):
        return {"slope": state.p}


jax.tree_util.register_static(Measuring)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rtol": -1}, "rtol must be at least 0"),
        ({"rtol": 0}, "rtol or atol must be positive"),
        ({"atol": float("nan")}, "atol must be finite"),
        ({"rtol": "1%"}, "rtol must be a number"),
        ({"confidence": 95}, "confidence must be a share"),
        ({"max_seeds": 1}, "max_seeds must be at least 2"),
        ({"max_seeds": 10**8, "rounds": 10**9}, "max_seeds times rounds"),
        ({"control_variates": "no"}, "control_variates must be true or false"),
        ({"rounds": 10**6, "record": range(1, 10**6)}, "the length of record"),
        ({"env": Measuring(0.5)}, "env.measures gives 'slope'"),
    ],
)
def test_mistakes_are_named_before_anything_compiles(options, message, compilations):
    with compilations() as seen, pytest.raises((ValueError, TypeError), match=message):
        cv.estimate(FTL, **{"env": COIN, "domain": ELLIPSE, "rounds": 1000} | options)
    assert not seen


FILE = """
rounds = 1000
RTOL = 0.01
confidence = 0.9
domain = { kind = "Ellipsoid", semi_axes = [1.0, 0.5] }
env = { kind = "Coin", drift = 0.5 }
learners = { "=FTL" = { kind = "FTL" }, OGD = { kind = "OGD" } }
"""


def run(folder, text, *options):
    (folder / "e.toml").write_text(text)
    return CliRunner().invoke(app, ["run", str(folder / "e.toml"), "--out", str(folder), *options])


def test_a_file_asks_for_a_precision(tmp_path):
    done = run(tmp_path, FILE)
    assert done.exit_code == 0 and "90% intervals" in done.stdout and "converged" in done.stdout
    expected = cv.estimate({"=FTL": FTL, "OGD": OGD}, COIN, ELLIPSE, rounds=1000, confidence=0.9)
    assert cv.load(tmp_path / "result.nc").equals(expected)
    row = (tmp_path / "differences.csv").read_text().splitlines()[1]
    assert row.startswith("'=FTL,OGD,-") and row.endswith(",'=FTL")
    assert "decade_ratio_upper" in (tmp_path / "summary.csv").read_text()


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("seeds = 5", [], "takes no seeds. To cap the work, give max_seeds"),
        ("", ["--checkpoint", "unused"], "takes no checkpoint"),
        ("max_seed = 5", [], "Did you mean 'max_seeds'?"),
    ],
)
def test_a_file_is_for_one_call_or_the_other(tmp_path, line, options, message):
    done = run(tmp_path, FILE + line, *options)
    assert done.exit_code == 2 and message in done.stderr
