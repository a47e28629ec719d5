"""The command line and experiment files."""

import os
import select
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from jax._src.compilation_cache import decompress_executable
from processes import CURVOCO
from support import BUILT_IN, COIN, ELLIPSE
from typer.testing import CliRunner

import curvoco as cv
from curvoco.cli import app, compilation_cache
from curvoco.simulation.describe import describe

CLEAN = """\
rounds = 100
seeds = 6
domain = { kind = "Ellipsoid", semi_axes = [1.0, 0.5] }
env = { kind = "Coin", drift = 0.5 }

[learners]
leader = { kind = "FTL" }

[sweep]
"env.drift" = [0.1, 0.2]
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(text, encoding="utf-8"):
    with open("experiment.toml", "wb") as file:
        file.write(text.encode(encoding))
    return "experiment.toml"


def serialize_file(text):
    return cv.experiment.serialize_arguments(cv.experiment.read(written(text)))


def curvoco(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_run_writes_what_simulate_gives_and_plot_redraws_it(tmp_path):
    done = curvoco("run", written(CLEAN), "--out", "a/b")
    learners, sweep = {"leader": BUILT_IN["FTL"]}, {"env.drift": [0.1, 0.2]}
    expected = cv.simulate(learners, COIN, ELLIPSE, rounds=100, seeds=6, sweep=sweep)
    assert (done.exit_code, done.stderr) == (0, "")
    assert f"{expected['regret'][0, 1, -1].item():.5g}" in done.stdout
    assert sorted(os.listdir("a/b")) == ["regret.png", "result.nc", "summary.csv"]
    xr.testing.assert_identical(cv.load("a/b/result.nc"), expected)
    np.testing.assert_allclose(pd.read_csv("a/b/summary.csv")["upper"], expected["upper"][0, :, -1])
    assert (
        curvoco("plot", "a/b/result.nc").exit_code
        == curvoco("plot", "a/b", "--out", "x.pdf").exit_code
        == 0
    )
    assert (tmp_path / "a/b/result.png").read_bytes() == (tmp_path / "a/b/regret.png").read_bytes()
    assert (tmp_path / "x.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# A title\n\n" + CLEAN.replace(" = ", "\t=  ").rstrip(),
        CLEAN.replace("rounds", "Rounds").replace('"Coin"', '"coin"').replace("kind", "KIND"),
        CLEAN.replace("[learners]", "[Learners]").replace('"env.drift"', "env.drift"),
        CLEAN.replace('leader = { kind = "FTL" }', "").replace(
            "[learners]", "[learners.leader]\nkind = 'FTL'"
        ),
        CLEAN.replace("100", "1e2"),
    ],
)
def test_files_as_people_save_them_mean_the_same(text):
    clean = describe(cv.experiment.read(written(CLEAN)))
    assert describe(cv.experiment.read(written(text))) == clean
    assert serialize_file(text) == serialize_file("seed = 0\nengine = 'vmap'\n" + CLEAN)


def test_tables_nest_and_paths_move_together():
    sweep = '"domain, env.p" = [[{ kind = "Ball", dim = 2 }, 0.5],'
    sweep += ' [{ kind = "Ball", dim = 2, radius = 3 }, 0.7]]'
    arguments = cv.experiment.read(written(CLEAN.replace('"env.drift" = [0.1, 0.2]', sweep)))
    result = cv.simulate(**arguments)
    assert list(result["domain"]) == ["Ball(dim=2, radius=1.0)", "Ball(dim=2, radius=3.0)"]
    assert list(result["env.p"]) == [0.5, 0.7]


MISTAKES = [
    ('"Ellipsoid"', '"Elipsoid"', "domain: unknown kind 'Elipsoid'. Did you mean 'Ellipsoid'?"),
    ('"FTL"', '"Coin"', "learners.leader: unknown kind 'Coin'"),
    ("drift = 0.5", "drfit = 0.5", "env: unknown key 'drfit'. Did you mean 'drift'?"),
    ("seeds", "seds", "Did you mean 'seeds'?"),
    ("seeds = 6", "", "missing key: seeds"),
    ("seeds = 6", "seeds = 6\nSeeds = 7", "the key seeds is given twice"),
    ("[sweep]", "[sweep]\nenv.drift = [1]", "the key env.drift is given twice"),
    (", drift = 0.5", "", "env: missing key: drift"),
    ("seeds = 6", "seeds = 1e12", "seeds must be at most"),
    ("seeds = 6", 'seeds = "6"', "seeds must be a whole number, got '6'"),
    (
        "seeds = 6",
        "seeds = 1,000",
        "not valid TOML: Expected newline or end of document after a statement (at line 2",
    ),
    ("seeds = 6", "seeds =\xa06", r"(at line 2, column 8): 'seeds =\xa06'"),
    ('"Coin"', "“Coin”", "kind = “Coin”"),
    ("[1.0, 0.5]", "[1.0, -0.5]", "domain: semi_axes must be positive"),
    ("[1.0, 0.5]", "[1, 1, 1]", "dimension mismatch"),
    ("[learners]", "[learners]\nseed = 1", "go above the first [table]"),
    ('{ kind = "FTL" }', '"FTL"', "learners.leader: expected a table"),
    ('"Coin", drift = 0.5', '"Sequence", gradients = [[nan, 1]]', "gradients must be finite"),
    ('"Coin", drift = 0.5', '"Stochastic", sample = "os.system", lipschitz = 1', "Python function"),
]


def assert_refused(done, message):
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES, ids=[m for *_, m in MISTAKES])
def test_a_mistake_in_a_file_gets_one_message(compilations, old, new, message):
    with compilations() as seen:
        assert_refused(curvoco("run", written(CLEAN.replace(old, new))), message)
    assert not seen and os.listdir() == ["experiment.toml"]


def test_a_mistake_in_a_path_gets_one_message(compilations):
    with compilations() as seen:
        assert_refused(curvoco("run", "missing.toml"), "missing.toml: No such file")
        assert_refused(curvoco("run", "elipse"), "Did you mean 'ellipse'?")
        assert_refused(curvoco("run", written(CLEAN, "utf-16")), "save the file as UTF-8")
        assert_refused(curvoco("run", "--out", "experiment.toml/out"), "cannot write to the folder")
        assert_refused(curvoco("plot", "experiment.toml"), "is not a NetCDF result")
    assert not seen


@pytest.mark.filterwarnings("default")
def test_a_non_finite_run_is_saved_and_fails():
    text = 'dtype = "float32"\n' + CLEAN.replace("[0.1, 0.2]", "[0.1, 1e39]")
    done = curvoco("run", written(text))
    assert done.exit_code == 1
    assert "warning: learner 'leader' at env.drift = 1e+39 turned non-finite" in done.stderr
    assert list(cv.load("curvoco-results/result.nc")["non_finite"][0]) == [0, 6]


def test_deep_nesting_is_refused():
    inner = '{ kind = "Coin", drift = 0.5 }'
    for depth in 40, 400:
        inline = '{ kind = "Hinted", env = ' * depth + inner + " }" * depth
        headers = "".join(f'[env{".env" * level}]\nkind = "Hinted"\n' for level in range(depth))
        lists = CLEAN.replace("[0.1, 0.2]", "[" * depth + "]" * depth)
        for text in CLEAN.replace(inner, inline), headers, lists:
            assert_refused(curvoco("run", written(text)), "nested at most")


def test_list_names_every_kind():
    listed = curvoco("list").stdout
    for entry in (
        "Ball(dim, radius=1.0, center=None)",
        "Coin(drift, p=0.5, dim=2)",
        "Maler()",
        "ellipse",
    ):
        assert f"\n  {entry}\n" in listed


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_long_run_shows_progress_on_a_terminal_and_stops_when_interrupted():
    import pty
    import signal
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [*CURVOCO, "run", written(CLEAN.replace("100", "1e9"))]
    with subprocess.Popen(command, stderr=theirs) as process:
        try:
            shown = b""
            while b"rounds/s" not in shown and select.select([ours], [], [], 120)[0]:
                shown += os.read(ours, 1000)
            process.send_signal(signal.SIGINT)
            assert b"%|" in shown and process.wait(60) != 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cache's place differs")
def test_a_repeated_run_compiles_only_truncated_entries_and_repairs_them(tmp_path):
    settings = {name: value for name, value in os.environ.items() if "_CACHE" not in name}
    settings |= {"MPLCONFIGDIR": matplotlib.get_cachedir(), "PYTHONIOENCODING": "cp1252"}
    settings |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    command = [*CURVOCO, "run", written(CLEAN.replace("leader", '"FTL η"'))]

    def run(stdout):
        return subprocess.run(
            command, env=settings, stdout=stdout, stderr=subprocess.PIPE, check=True
        )

    reader, writer = os.pipe()
    os.close(reader)  # as after `| head -1`
    first = run(writer)
    os.close(writer)
    assert b"cache hit" not in first.stderr and b"Broken pipe" not in first.stderr
    assert sorted(os.listdir("curvoco-results")) == ["regret.png", "result.nc", "summary.csv"]
    summary = (tmp_path / "curvoco-results" / "summary.csv").read_text("utf-8")

    entries = sorted(tmp_path.glob("curvoco/*-cache"))
    truncated = entries[0].read_bytes()[:100]
    entries[0].write_bytes(truncated)
    second = run(subprocess.PIPE)
    assert second.stderr.count(b"cache hit") == second.stderr.count(b"Finished XLA comp") - 1 > 0
    assert decompress_executable(entries[0].read_bytes()) and b"warning: " not in second.stderr
    assert b"FTL \\u03b7" in second.stdout and "FTL η" in summary
    assert (tmp_path / "curvoco-results" / "summary.csv").read_text("utf-8") == summary


@pytest.mark.parametrize("is_own_directory", [False, True])
def test_only_the_default_cache_is_configured_and_trimmed(tmp_path, monkeypatch, is_own_directory):
    environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)} if is_own_directory else {}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda *_: str(tmp_path))
    monkeypatch.setattr(compilation_cache, "_MAX_BYTES", 25)
    for index in range(4):
        (path := tmp_path / f"{index}-cache").write_bytes(bytes(10))
        os.utime(path, (100 if index == 0 else index, index))
    with compilation_cache.use_compilation_cache():
        remaining = sorted(path.name[0] for path in tmp_path.iterdir())
    assert "JAX_COMPILATION_CACHE_MAX_SIZE" not in environment
    assert (remaining, len(environment)) == (([*"0123"], 1) if is_own_directory else ([*"03"], 2))
