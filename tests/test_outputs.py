"""The files of a command change together, and replace only those of the same experiment."""

import errno
import json
import os
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from processes import read_files
from support import DATA
from typer.testing import CliRunner

import curvoco as cv
from curvoco.cli import app

EXPERIMENT = """\
rounds = 100
seeds = 4
domain = { kind = "Ball", dim = 2 }
env = { kind = "Coin", drift = 0.5 }
learners = { kind = "FTL" }
"""
OUT, NAMES = Path("curvoco-results"), ["regret.png", "result.nc", "summary.csv"]


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    """Replace the simulation and the plots by stubs. Returns the seed of each simulation."""
    stored, seeds = cv.load(DATA / "result_format_1.nc"), []

    def simulate(seed=0, **_):
        seeds.append(seed)
        experiment = json.dumps(json.loads(stored.attrs["experiment"]) | {"seed": seed + 1})
        return stored.assign(upper=stored["upper"] + seed).assign_attrs(experiment=experiment)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cv.experiment, "simulate", simulate)
    monkeypatch.setattr(cv.experiment, "serialize_arguments", lambda given: str(given["seed"]))
    monkeypatch.setattr(cv.experiment, "_check_complete", lambda *_: None)
    for name in "regret", "projection_costs":
        monkeypatch.setattr(cv.plot, name, lambda _: Figure((1, 1)))
    return seeds


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_experiment(*options, seed=0):
    Path("experiment.toml").write_text(f"{EXPERIMENT}seed = {seed}")
    return invoke("run", "experiment.toml", *options)


def assert_refused(done, names):
    assert (done.exit_code, done.stdout) == (2, "")
    assert f"already has {names}," in done.stderr and "--overwrite" in done.stderr


def test_only_the_same_experiment_is_replaced_without_the_option(calls):
    assert run_experiment().exit_code == run_experiment().exit_code == 0
    (OUT / "summary.csv").chmod(0o600)
    before = read_files(OUT)
    assert_refused(run_experiment(seed=1), "result.nc, summary.csv, regret.png")
    assert read_files(OUT) == before and calls == [0, 0]
    assert run_experiment("--overwrite", seed=1).exit_code == 0
    assert all(content != before[path] for path, content in read_files(OUT).items())
    assert sorted(os.listdir(OUT)) == NAMES
    assert (OUT / "summary.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", NAMES)
def test_a_users_own_file_is_kept(calls, name):
    OUT.mkdir()
    (OUT / name).write_text("mine")
    assert_refused(run_experiment(), name)
    assert read_files(OUT) == {OUT / name: b"mine"} and not calls


def test_an_edited_file_is_kept_and_a_deleted_one_is_restored():
    run_experiment()
    with (OUT / "summary.csv").open("a") as file:
        file.write("a note\n")
    assert_refused(run_experiment(), "summary.csv")
    (OUT / "summary.csv").unlink()
    assert run_experiment().exit_code == 0 and sorted(os.listdir(OUT)) == NAMES
    xr.Dataset({"note": 1}).to_netcdf(OUT / "result.nc", mode="a")
    assert_refused(run_experiment(), "result.nc, summary.csv, regret.png")


@pytest.mark.parametrize(
    ("text", "options", "stays"),
    [
        ("learner,versus,difference", ["--overwrite"], False),
        ("learner,versus,difference", [], True),
        ("mine", ["--overwrite"], True),
    ],
)
def test_only_a_replaced_runs_differences_are_removed(text, options, stays):
    Path("differences.csv").write_text(text)
    assert run_experiment("--out", ".", *options).exit_code == 0
    assert Path("differences.csv").exists() == stays


def test_a_run_that_finishes_second_keeps_both_results(monkeypatch):
    simulate = cv.experiment.simulate

    def simulate_with_concurrent_run(seed, **arguments):
        assert seed == 1 or run_experiment(seed=1).exit_code == 0
        return simulate(seed, **arguments)

    monkeypatch.setattr(cv.experiment, "simulate", simulate_with_concurrent_run)
    done = run_experiment()
    (own_directory,) = OUT.glob("run-*")
    assert done.exit_code == 2 and own_directory.name in done.stderr and "FTL" in done.stdout
    for directory, seed in (OUT, 1), (own_directory, 0):
        xr.testing.assert_identical(cv.load(directory / "result.nc"), simulate(seed))
        assert set(NAMES) <= set(os.listdir(directory))


@pytest.mark.parametrize("failing", ["savefig", "first rename", "last rename"])
def test_a_failed_write_changes_no_file_and_the_table_is_printed(monkeypatch, failing):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def replace(source, target):
        name = "result.nc" if failing == "first rename" else "regret.png"
        if target == (OUT / name).resolve() and source.name == name:
            raise_disk_full()
        os.replace(source, target)

    run_experiment()
    before = read_files(OUT)
    if failing == "savefig":
        monkeypatch.setattr(Figure, "savefig", raise_disk_full)
    else:
        monkeypatch.setattr(Path, "replace", replace)
    done = run_experiment("--overwrite", seed=1)
    assert done.exit_code == 2 and "No space left" in done.stderr
    assert "FTL" in done.stdout and "Wrote" not in done.stdout
    assert read_files(OUT) == before and sorted(os.listdir(OUT)) == NAMES


def test_no_rename_leaves_files_of_two_experiments(monkeypatch):
    def replace(source, target):
        os.replace(source, target)
        present = [OUT / name for name in NAMES if (OUT / name).exists()]
        states.append({path.read_bytes() == before[path] for path in present})

    run_experiment()
    before, states = read_files(OUT), []
    monkeypatch.setattr(Path, "replace", replace)
    run_experiment("--overwrite", seed=1)
    assert (states[0], states[-1]) == ({True}, {False}) and {True, False} not in states


@pytest.mark.parametrize("name", ["figure.png", "figure.pdf", "figure.svg"])
def test_plot_replaces_only_a_figure_of_the_same_experiment(name):
    run_experiment()
    for path in name, name, OUT:
        assert invoke("plot", OUT, "--out", path).exit_code == 0
    assert run_experiment().exit_code == 0
    other = ("plot", DATA / "result_format_1.nc", "--out", name)
    assert_refused(invoke(*other), name)
    assert invoke(*other, "--overwrite").exit_code == 0


def test_projections_replaces_only_a_table_for_the_same_options(monkeypatch):
    table = pd.DataFrame({"set": ["box"], "error": [0.0]})
    monkeypatch.setattr(cv, "projection_costs", lambda **_: table, raising=False)
    for name in "box", "BOX":
        assert invoke("projections", "--set", name).exit_code == 0
    assert_refused(invoke("projections", "--set", "l1"), "projections.png, projections.csv")
    assert invoke("projections", "--set", "l1", "--overwrite").exit_code == 0
