import csv
import sys
import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from support import BUILT_IN, COIN, DATA, ELLIPSE, Fixed

import curvoco as cv
from curvoco.results.outcome import Outline
from curvoco.results.table import write_csv

AWKWARD = ["=1+1", "a, b", r"$\oops$", "_hidden", "Ünïcode"]


@pytest.fixture(scope="module")
def result():
    learners = dict.fromkeys(AWKWARD, BUILT_IN["FTL"])
    sweep = {("env.drift", "domain.semi_axes"): [(-0.5, [1, 0.5]), (0.25, [1, 2])]}
    return cv.simulate(learners, COIN, ELLIPSE, rounds=100, seeds=6, sweep=sweep, keep="decisions")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.slow
def test_summary_tells_growth_rates_apart():
    learners = {"linear": Fixed((0.0, 0.0)), "root": BUILT_IN["OGD"], "log": BUILT_IN["FTL"]}
    result = cv.simulate(learners, COIN, ELLIPSE, rounds=100_000, seeds=512)
    table = cv.summary(result)
    assert list(table.index) == list(learners)
    np.testing.assert_array_equal(table["regret"], result["regret"][:, -1])
    np.testing.assert_array_equal(table["lower"], result["lower"][:, -1])
    np.testing.assert_allclose(table["decade_ratio"], [10, 10**0.5, 1], rtol=0.15)
    np.testing.assert_allclose(table["growth"][:2], [1, 0.5], atol=0.06)


def test_summary_of_a_sweep_and_of_a_selection(result):
    table, one = cv.summary(result), result.isel(learner=1)
    assert table.index.names == ["learner", "env.drift, domain.semi_axes"]
    np.testing.assert_array_equal(table.loc["a, b"]["regret"], one["regret"][:, -1])
    np.testing.assert_array_equal(cv.summary(one), table.loc["a, b"])
    assert cv.summary(result.sel(round=[100]))[["growth", "decade_ratio"]].isna().all(axis=None)


def test_names_stay_text_in_a_spreadsheet(result, tmp_path):
    write_csv(cv.summary(result), tmp_path / "table.csv")
    with open(tmp_path / "table.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["learner"] for row in rows[::2]] == ["'=1+1", *AWKWARD[1:]]
    assert float(rows[0]["regret"]) == result["regret"][0, 0, -1]


def test_the_picture_shows_the_result_and_names_stay_text(result):
    figure = cv.plot.regret(result)
    figure.canvas.draw()  # fails if a name is read as mathematics
    first, second = figure.axes
    assert [text.get_text() for text in first.get_legend().get_texts()] == AWKWARD
    np.testing.assert_array_equal(second.lines[2].get_ydata(), result["regret"][2, 1])
    assert len(second.collections) == len(AWKWARD) and "0.25, [1.0, 2.0]" in second.get_title()
    with pytest.raises(ValueError, match="ax holds one panel"):
        cv.plot.regret(result, ax=first)


def test_a_large_sweep_gets_a_panel_for_each_learner():
    sweep = {"env.drift": np.linspace(0.1, 1, 20)}
    result = cv.simulate(BUILT_IN["FTL"], COIN, ELLIPSE, rounds=100, seeds=6, sweep=sweep)
    (panel,) = cv.plot.regret(result).axes
    assert (panel.get_title(), len(panel.lines)) == ("FTL", 20)


def test_a_saved_result_comes_back_whole(result, tmp_path):
    path = tmp_path / "new folder" / "result.nc"
    cv.save(result, path)
    xr.testing.assert_identical(cv.load(path), result)
    xr.testing.assert_identical(xr.load_dataset(path), result)
    cv.save(cv.load(path).isel(learner=[0]), path)
    assert cv.load(path).sizes["learner"] == 1


def test_a_failed_save_leaves_the_old_file(result, tmp_path):
    path = tmp_path / "result.nc"
    cv.save(result, path)
    with pytest.raises(TypeError):
        cv.save(result.assign_attrs(note=object()), path)
    xr.testing.assert_identical(cv.load(path), result)
    assert list(tmp_path.iterdir()) == [path]


def test_other_files_are_refused(result, tmp_path):
    path = tmp_path / "result.nc"
    cv.save(result, path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match="damaged"):
        cv.load(path)
    xr.Dataset({"x": 1}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="not a curvoco result"):
        cv.load(path)
    result.assign_attrs(format=99).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="has format 99"):
        cv.load(path)


def test_a_result_of_format_1_opens_and_its_draws_are_reproduced():
    stored = cv.load(DATA / "result_format_1.nc")
    options = {"rounds": 100, "seeds": 4, "record": [1, 10, 100], "keep": ["curves", "decisions"]}
    fresh = cv.simulate(BUILT_IN["FTL"], COIN, ELLIPSE, sweep={"env.p": [0.5, 0.7]}, **options)
    measured = stored.drop_vars("rounding")  # a bound, whose formula is not part of the format
    xr.testing.assert_allclose(measured, fresh[list(measured)], rtol=1e-4, atol=1e-6)
    assert len(cv.summary(stored)) == len(cv.plot.regret(stored).axes) == 2


def test_an_estimate_of_format_1_opens():
    stored = cv.load(DATA / "estimate_format_1.nc")
    row, pair = cv.summary(stored).loc["FTL"], cv.compare(stored).loc["FTL", "OGD"]
    assert (
        row["converged"] and row["lower"] < cv.theory.ftl_regret(ELLIPSE, COIN, 1000) < row["upper"]
    )
    assert pair["better"] == "FTL" and pair["lower"] < pair["difference"] < pair["upper"]


@pytest.mark.skipif(sys.platform != "linux", reason="reserves space as Linux does")
def test_a_disk_without_room_for_a_result_is_named_and_the_old_file_stays(tmp_path):
    import resource

    path = tmp_path / "result.nc"
    path.write_bytes(b"old")
    result, limits = cv.load(DATA / "result_format_1.nc"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"File too large: '{path}'"):
            cv.save(result, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_counting_reached_rounds_does_not_copy_them():
    """It runs once per chunk of rounds, so a copy would make a long `record` quadratic."""
    recorded = np.arange(1, 10**6, dtype=np.int32)
    outline = Outline({}, {}, recorded, 1, "float32", {}, [], {})
    tracemalloc.start()
    try:
        assert outline.reached(1234) == 1234
        assert tracemalloc.get_traced_memory()[1] < recorded.nbytes / 10
    finally:
        tracemalloc.stop()
