"""`summary`, `compare` and the plot on datasets that are derived from results."""

import json

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from support import COIN, DATA, ELLIPSE, Fixed

import curvoco as cv
from curvoco.results.schema import CHECKSUM, PROVENANCE, VIOLATIONS, validate_measure_names
from curvoco.simulation.game_id import compute_game_id

STEP = "learners.a.step_size"
LEARNERS = {"a": cv.learners.OGD(0.5), "b": cv.learners.OGD(2.0)}
READERS = [cv.summary, cv.compare, cv.plot.regret]


def simulate(learners=LEARNERS, env=COIN, **options):
    defaults = {"rounds": 1000, "seeds": 64, "record": [1, 10, 100, 1000]}
    return cv.simulate(learners, env, ELLIPSE, **defaults | options)


def concat_by_learner(*results):
    return xr.concat(results, "learner", join="outer", data_vars="all")


def drop_provenance(result):
    """The variables of a result that was stored before provenance was added."""
    return result.drop_vars([*PROVENANCE, *VIOLATIONS, CHECKSUM])


@pytest.fixture(scope="module")
def result():
    return simulate(sweep={STEP: [0.1, 0.5, 4.0]}, keep="curves")


@pytest.fixture(scope="module")
def estimated():
    return cv.estimate(LEARNERS, COIN, ELLIPSE, rounds=1000, rtol=0.05, sweep={STEP: [0.1, 0.5]})


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("last_round", [10, 100, 1000])
def test_compare_uses_the_last_selected_round(result, last_round):
    selection = result.sel({STEP: 0.5, "round": slice(last_round)})
    first, second = selection["curves"].sel(round=last_round).to_numpy().astype(float)
    student = stats.ttest_rel(first, second).confidence_interval()
    paired, unpaired = (cv.compare(x).iloc[0] for x in (selection, selection.drop_dims("seed")))
    for row in paired, unpaired:
        assert row["difference"] == pytest.approx(first.mean() - second.mean())
        assert row["lower"] <= student.low and student.high <= row["upper"]
    assert paired["upper"] - paired["lower"] < 1.5 * (student.high - student.low)


@pytest.mark.slow
@pytest.mark.parametrize("selected_round", [100, 1000])
def test_scalar_round_equals_a_list_of_one_round(result, estimated, selected_round):
    for dataset in result, estimated:
        for tabulate in cv.summary, cv.compare:
            expected = tabulate(dataset.sel(round=[selected_round]))
            pd.testing.assert_frame_equal(tabulate(dataset.sel(round=selected_round)), expected)


def test_compare_uses_the_last_recorded_round(result):
    curves = result["curves"].sel({STEP: 0.5, "round": 100}).astype(float).mean("seed")
    row = cv.compare(simulate(record=[10, 100])).iloc[0]
    assert row["difference"] == pytest.approx(float(curves[0] - curves[1]), rel=1e-5)


SELECTIONS = {
    "reversed rounds": lambda r: r.isel(round=slice(None, None, -1)),
    "reversed seeds": lambda r: r.isel(seed=slice(None, None, -1)),
    "transposed": lambda r: r.transpose(),
    "where on rounds": lambda r: r.where(r["round"] > 1, drop=True),
    "where on rounds, masked": lambda r: r.where(r["round"] > 1),
    "concat by learner": lambda r: concat_by_learner(r.sel(learner="a"), r.sel(learner=["b"])),
    "concat by round": lambda r: xr.concat(
        [r.isel(round=[0, 1]), r.isel(round=[2, 3])], "round", data_vars="all"
    ),
    "merge by learner": lambda r: xr.merge(
        [r.sel(learner=["a"]), r.sel(learner=["b"])], join="outer", compat="no_conflicts"
    ),
    "added variable": lambda r: r.assign(average=r["regret"] / r["round"]),
    "no attributes": lambda r: r.drop_attrs(),
    "no provenance": drop_provenance,
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selection_that_keeps_the_runs_gives_the_same_tables(result, name):
    for tabulate in cv.summary, cv.compare:
        pd.testing.assert_frame_equal(tabulate(SELECTIONS[name](result)), tabulate(result))


@pytest.mark.parametrize("drop", [False, True])
def test_one_sweep_point_gives_its_rows(result, drop):
    for tabulate in cv.summary, cv.compare:
        expected = tabulate(result).xs(4.0, level=STEP)
        pd.testing.assert_frame_equal(tabulate(result.sel({STEP: 4.0}, drop=drop)), expected)


CHANGES = {
    "seed subset": (lambda r: r.isel(seed=slice(8)), "8 of 64 seeds"),
    "seed subset before the horizon": (lambda r: r.isel(seed=[0, 1], round=[1]), "2 of 64 seeds"),
    "one seed": (lambda r: r.isel(seed=0), "lost its dimension 'seed'"),
    "resampled seeds": (lambda r: r.isel(seed=np.arange(64) // 2), "seed more than once"),
    "mean over seeds": (lambda r: r.mean("seed"), "lost its dimension 'seed'"),
    "where on seeds": (lambda r: r.where(r["seed"] < 8), "does not match"),
    "min over sweep": (lambda r: r.min(STEP), "match"),
    "max over sweep": (lambda r: r.max(STEP), "match"),
    "mean over sweep": (lambda r: r.mean(STEP), "match"),
    "median over sweep": (lambda r: r.median(STEP), "match"),
    "min over learners": (lambda r: r.min("learner"), "reduced over a dimension"),
    "best point by round": (lambda r: r.isel(r["regret"].argmin([STEP])), "varies along 'round'"),
    "product": (lambda r: 2 * r, "arithmetic"),
    "difference": (lambda r: r - r.sel(learner="b", drop=True), "arithmetic"),
    "division by round": (lambda r: r / r["round"], "varies along 'round'"),
    "assignment": (lambda r: r.assign(regret=r["regret"] + 1), "match"),
}


@pytest.mark.parametrize("has_provenance", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_changed_statistics_are_rejected(result, name, has_provenance):
    change, message = CHANGES[name]
    changed = change(result if has_provenance else drop_provenance(result))
    for read in READERS:
        with pytest.raises(ValueError, match=message):
            read(changed)


@pytest.mark.parametrize(
    "change",
    [
        lambda r: r.min(STEP),
        lambda r: r.mean(STEP),
        lambda r: r.shift(round=1),
        lambda r: r.assign_coords(round=r["round"] // 2 + r["round"]),
        lambda r: r.assign(stderr=2 * r["stderr"]),
    ],
)
def test_changes_are_rejected_without_per_seed_values(result, change):
    with pytest.raises(ValueError, match=CHECKSUM):
        cv.summary(change(result.drop_dims("seed")))


@pytest.mark.slow
def test_concat_of_separate_calls_equals_one_call(result):
    first, second = (simulate({name: learner}) for name, learner in LEARNERS.items())
    expected = cv.compare(result.sel({STEP: 0.5}))
    pd.testing.assert_frame_equal(cv.compare(concat_by_learner(first, second)), expected, rtol=1e-4)
    fewer = simulate({"b": LEARNERS["b"]}, seeds=48)
    row = cv.compare(concat_by_learner(first, fewer)).iloc[0]
    assert row["lower"] < expected["difference"].item() < row["upper"]


@pytest.mark.slow
def test_concat_of_different_calls_is_rejected_with_the_cause():
    first, learner = simulate({"a": LEARNERS["a"]}), {"b": LEARNERS["b"]}
    other_game = concat_by_learner(first, simulate(learner, cv.envs.Coin(0.25)))
    shorter = concat_by_learner(first, simulate(learner, rounds=100, record=[1, 10, 100]))
    for joined, message in (other_game, "different games"), (shorter, "1000 and 100"):
        with pytest.raises(ValueError, match=message):
            cv.compare(joined)
    assert cv.summary(shorter)["round"].tolist() == [1000, 100]
    with pytest.raises(ValueError, match="another game_id"):
        cv.plot.regret(other_game, bounds=True)
    with pytest.raises(ValueError, match="'a' more than once"):
        cv.compare(concat_by_learner(first, first))
    other_seed = simulate({"a": LEARNERS["a"]}, seed=1).assign_coords(seed=range(64, 128))
    for joined, message in [
        (concat_by_learner(first, simulate(learner, regret="hindsight")), "notions of regret"),
        (xr.concat([first, other_seed], "seed", data_vars="all"), "varies along 'seed'"),
    ]:
        for read in READERS:
            with pytest.raises(ValueError, match=message):
                read(joined)


@pytest.mark.slow
def test_selections_of_an_estimate(estimated):
    selection = estimated.where(estimated["converged"])
    pd.testing.assert_frame_equal(cv.compare(selection), cv.compare(estimated))
    per_learner = xr.DataArray([0, 1], dims="learner")
    for selection in (
        estimated.sel({STEP: 0.5, "round": [10, 100]}),
        estimated.isel({STEP: per_learner}),
        estimated.sel({STEP: 0.5}).assign_coords(learner=["b", "a"]),
        estimated.sel({STEP: 0.5}).assign_coords(learner=["c", "d"]),
    ):
        (first, second), row = selection["regret"][:, -1], cv.compare(selection).iloc[0]
        assert row["difference"] == pytest.approx(float(first - second))
        assert row["lower"] < row["difference"] < row["upper"]
    with pytest.raises(ValueError, match=CHECKSUM):
        cv.summary(estimated.min(STEP))


@pytest.mark.parametrize("name", ["checkpoint_format_1", "checkpoint_format_2"])
def test_partial_checkpoint_is_summarized(name):
    partial = cv.load(DATA / name)
    np.testing.assert_array_equal(
        cv.summary(partial)["regret"], partial["regret"][..., -1].data.flat
    )
    with pytest.raises(ValueError, match="seeds"):
        cv.summary(partial.isel(seed=[0]))


def test_game_id_depends_on_values_and_user_code():
    def make_env(scale, transform=jnp.sin):
        sample = jax.jit(lambda key: scale * transform(jax.random.uniform(key, (2,))))
        return cv.envs.Stochastic(sample, lipschitz=9)

    ball = cv.sets.Ball(2)
    assert compute_game_id(make_env(2), ball) == compute_game_id(make_env(2.0), cv.sets.Ball(2, 1))
    table = np.zeros((2000, 2))
    games = [
        (make_env(2), ball),
        (make_env(3), ball),
        (make_env(2, jnp.cos), ball),
        (make_env(2), cv.sets.Ball(2, 2.0)),
        (make_env(2), ball, [0.0, 0.5]),
        (cv.envs.Sequence(table + 1), ball),
        (cv.envs.Sequence(table + 2), ball),
    ]
    assert len({compute_game_id(*game) for game in games}) == len(games)


def test_game_id_accepts_user_code_that_keeps_a_tracer():
    keys = []

    def sample(key):
        keys.append(key)
        return jax.random.uniform(key, (2,))

    jax.eval_shape(sample, jax.random.key(0))
    env = cv.envs.Stochastic(sample, lipschitz=9)
    assert compute_game_id(env, ELLIPSE) != compute_game_id(COIN, ELLIPSE)


@pytest.mark.slow
def test_infeasible_learner_is_marked_after_load(tmp_path):
    with pytest.warns(RuntimeWarning, match="outside the domain"):
        result = simulate({"outside": Fixed((0.0, 5.0)), "a": LEARNERS["a"]})
    cv.save(result, tmp_path / "result.nc")
    loaded = cv.load(tmp_path / "result.nc")
    assert cv.summary(loaded)["infeasible"].tolist() == [True, False]
    row = cv.compare(loaded).iloc[0]
    assert row["upper"] < 0 and row["better"] == "not comparable (infeasible)"
    legend = cv.plot.regret(loaded).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["outside (infeasible)", "a"]


@pytest.mark.slow
def test_exceeded_bound_is_marked_after_load(tmp_path):
    env = cv.envs.Stochastic(lambda key: jax.random.uniform(key, (2,)) + 1, lipschitz=1.0)
    with pytest.warns(RuntimeWarning, match="above the stated lipschitz"):
        cv.save(simulate(env=env), tmp_path / "result.nc")
    loaded = cv.load(tmp_path / "result.nc")
    assert loaded["bound_exceeded"].all() and cv.summary(loaded)["bound_exceeded"].all()
    assert cv.compare(loaded)["better"].item().endswith(" (bound exceeded)")


def test_curves_of_nan_give_an_empty_panel():
    learners = dict.fromkeys("ab", Fixed((np.nan, 0.0)))
    with pytest.warns(RuntimeWarning):
        result = simulate(learners)
    figure = cv.plot.regret(result)
    figure.canvas.draw()
    low, high = figure.axes[0].get_xlim()
    assert 0 < low <= 1 and high >= 1000
    assert cv.summary(result)["regret"].isna().all()
    with pytest.raises(ValueError, match="fillna"):
        cv.summary(result.fillna(0))


@pytest.mark.slow
def test_experiment_attribute_is_strict_json():
    domain = cv.sets.LpBall(2, p=np.inf)
    result = cv.simulate(cv.learners.Reference(), COIN, domain, rounds=10, seeds=2)
    experiment = json.loads(result.attrs["experiment"], parse_constant=pytest.fail)
    assert experiment["domain"]["p"] == "inf"
    assert len(cv.plot.regret(result, bounds=True).axes[0].lines) > 1


@pytest.mark.parametrize(
    "name",
    ["gap", "overfit", "loss/round", "converged", "difference", "coordinate", "", ".", "a\0", STEP],
)
def test_invalid_measure_name_is_rejected(name):
    with pytest.raises(ValueError, match=r"env\.measures gives"):
        validate_measure_names(["variance", name], taken=[STEP])


@pytest.mark.parametrize("name", ["slope", "growth", "better", "|g| η", "1st"])
def test_valid_measure_name_is_saved_and_ignored_by_tables(result, name, tmp_path):
    validate_measure_names([name], taken=[])
    cv.save(result.assign({name: result["regret"] + 1}), tmp_path / "result.nc")
    for tabulate in cv.summary, cv.compare:
        pd.testing.assert_frame_equal(tabulate(cv.load(tmp_path / "result.nc")), tabulate(result))
