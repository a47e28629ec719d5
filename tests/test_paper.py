"""The paper's experiments: how they are judged, reported and resumed, and what they find."""

import math
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from processes import read_files
from support import COIN, ELLIPSE, Rule
from typer.testing import CliRunner

import curvoco as cv
from curvoco.cli import app
from curvoco.paper import figures, runner
from curvoco.paper.claims import Finding, claim
from curvoco.paper.criteria import as_computed, logarithmic, power
from curvoco.paper.lab import Lab
from curvoco.paper.names import select
from curvoco.paper.runs import Run, mean
from curvoco.paper.verdicts import at_least, at_most, exactly, judge, matches, near
from curvoco.results.intervals import Interval

NAMES = list(cv.paper.EXPERIMENTS)
HORIZONS = np.array([100, 1000, 10_000])


def between(lower, upper):
    return Interval((lower + upper) / 2, (upper - lower) / 8, lower, upper)


CHECKS = {
    "holds": at_most("low", between(0, 1), 2),
    "violated": at_most("high", between(3, 4), 2),
    "unclear": at_most("vague", between(1, 3), 2),
}


@pytest.mark.parametrize(
    ("check", "outcome"),
    [
        *((check, outcome) for outcome, check in CHECKS.items()),
        (at_least("", between(3, 4), 2), "holds"),
        (at_least("", between(0, 1), 2), "violated"),
        (at_least("", exactly(math.inf), math.inf), "holds"),
        (at_most("", Interval(1, 1, -math.inf, math.inf), 2), "unclear"),
        (near("", between(0.9, 1.1), 1, 0.2), "holds"),
        (near("", between(0.9, 1.3), 1, 0.2), "unclear"),
        (near("", between(1.3, 1.4), 1, 0.2), "violated"),
        (matches("", between(9.9, 10.2), 10), "holds"),
        (matches("", between(10.1, 10.2), 10), "violated"),
        (matches("", between(0, 20), 10), "unclear"),
    ],
)
def test_only_the_whole_interval_decides(check, outcome):
    assert check.outcome == outcome


@pytest.mark.parametrize(
    ("tests", "controls", "verdict", "as_an_erratum"),
    [
        ("holds", "violated", "passed", "failed"),
        ("holds", "holds", "undecided", "failed"),
        ("holds", "unclear", "undecided", "failed"),
        ("holds", "violated holds", "undecided", "failed"),
        ("unclear", "violated", "undecided", "undecided"),
        ("violated", "holds", "failed", "erratum confirmed"),
        ("violated", "violated", "failed", "undecided"),
        ("holds unclear violated", "violated", "failed", "failed"),
    ],
)
def test_a_claim_passes_only_if_its_controls_fail(tests, controls, verdict, as_an_erratum):
    checks = [[CHECKS[word] for word in words.split()] for words in (tests, controls)]
    assert judge(*checks)[0] == verdict
    assert judge(*checks, erratum=True)[0] == as_an_erratum


def test_a_missing_number_or_control_is_no_pass():
    assert judge([CHECKS["holds"]], [at_most("", exactly(math.nan), 1)])[0] == "failed"
    with pytest.raises(ValueError, match="a test and a control"):
        judge([CHECKS["holds"]], [])


def test_an_interval_is_about_four_standard_errors():
    samples = np.random.default_rng(0).normal(size=10**5)
    found, stderr = mean(samples), samples.std(ddof=1) / len(samples) ** 0.5
    assert (found.upper - found.lower) / stderr == pytest.approx(8, rel=0.02)


def growing(curve, seeds):
    """A run whose regret is the curve, plus a constant and noise."""
    finals = 7 + curve[:, None] + np.random.default_rng(1).normal(size=(len(curve), seeds))
    result = xr.Dataset({"final": (("rounds", "seed"), finals)}, {"rounds": HORIZONS})
    return Run("mine", None, None, None, result)


def test_the_decade_ratio_tells_a_logarithm_from_a_root_given_enough_seeds():
    assert logarithmic(growing(np.log(HORIZONS), 1000)).outcome == "holds"
    assert logarithmic(growing(np.log(HORIZONS), 4)).outcome == "unclear"
    assert logarithmic(growing(np.sqrt(HORIZONS), 1000)).outcome == "violated"
    ratio = growing(HORIZONS**0.6, 1000).decade_ratio()
    assert [power("", ratio, e).outcome for e in (0.6, 0.5)] == ["holds", "violated"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ([], NAMES),
        ("thm9", ["theorem-9"]),
        ("Theorem 7", ["theorem-7-printed", "theorem-7-repaired"]),
        ("Theorem 7, as printed", ["theorem-7-printed"]),
        ("row 1", ["table-1-row-1"]),
        ("table1", [f"table-1-row-{row}" for row in range(1, 11)]),
        (["sea", "lemma_5", "Lemma 5"], ["lemma-5", "sea"]),
    ],
)
def test_names_are_spelled_freely(typed, meant):
    assert select(typed, NAMES) == meant


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"names": "theorem-1"}, ValueError, "unknown experiment 'theorem-1'"),
        ({"names": ""}, ValueError, "unknown experiment"),
        ({"names": 9}, TypeError, "names"),
        ({"names": [9]}, TypeError, "names"),
        ({"seed": -1}, ValueError, "seed"),
        ({"quick": "yes"}, TypeError, "quick"),
        ({"out": None}, TypeError, "out"),
        ({"out": __file__}, ValueError, "cannot write"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        cv.paper.run(**{"out": tmp_path / "report"} | arguments)
    assert not list(tmp_path.iterdir())


def test_the_docs_have_a_row_for_each_claim():
    page = (Path(__file__).parents[1] / "docs" / "paper.md").read_text(encoding="utf-8")
    table = page.split("## Verdicts")[1].split("\n## ")[0]
    assert re.findall(r"^\| `([\w-]+)` \|", table, re.M) == NAMES


def made_up(test, control, name, erratum=False):
    def measure(lab):
        """A <claim> & its statement."""
        return Finding([CHECKS[test]], [CHECKS[control]], figures.panels("")[0], "A caption.")

    measure.__name__ = name
    return claim(name.title(), erratum=erratum)(measure)


@claim("A crash")
def crash(lab):
    raise FloatingPointError("out of digits")


@pytest.fixture
def catalogue(monkeypatch):
    """Experiments in place of the paper's."""
    experiments = {
        "sound": made_up("holds", "violated", "sound"),
        "vague": made_up("unclear", "violated", "vague"),
        "misprint": made_up("violated", "holds", "misprint", erratum=True),
        "crash": crash,
        "wrong": made_up("violated", "violated", "wrong"),
    }
    monkeypatch.setattr(runner, "EXPERIMENTS", experiments)
    return experiments


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [
        ({"sound": "passed", "vague": "undecided", "misprint": "erratum confirmed"}, 0),
        ({"wrong": "failed"}, 1),
        ({"crash": "failed", "wrong": "failed"}, 1),
    ],
)
def test_only_a_failed_claim_sets_the_exit_status(verdicts, status, catalogue, tmp_path):
    done = CliRunner().invoke(app, ["paper", *verdicts, "--quick", "--out", str(tmp_path)])
    assert done.exit_code == status, done.output
    assert pd.read_csv(tmp_path / "verdicts.csv", index_col="name")["verdict"].to_dict() == verdicts
    page = Page(tmp_path)
    assert "A <claim> & its statement." in page.text
    assert ("out of digits" in page.text) == ("crash" in verdicts)


class Page(HTMLParser):
    """A report's page, all of whose links must lead somewhere."""

    def __init__(self, folder):
        super().__init__()
        self.text, self.links, self.anchors = "", [], set()
        self.feed((folder / "index.html").read_text(encoding="utf-8"))
        for link in self.links:
            assert link in self.anchors or (folder / link).stat().st_size

    def handle_starttag(self, tag, attrs):
        self.links += [value for name, value in attrs if name in ("href", "src")]
        self.anchors |= {f"#{value}" for name, value in attrs if name == "id"}

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_an_interrupted_run_resumes_without_playing_again(catalogue, tmp_path, monkeypatch):
    played, simulate, stop_after = [], cv.simulate, [1]

    def counted(**call):
        if len(played) == stop_after[0]:
            raise KeyboardInterrupt
        played.append(call["env"].drift)
        return simulate(**call)

    def on_coins(drift):
        def measure(lab):
            env, leader = cv.envs.Coin(drift), {"FTL": cv.learners.FTL()}
            run = lab.simulate(leader, env, ELLIPSE, rounds=100, seeds=1024)["FTL"]
            return Finding([as_computed(run)], [CHECKS["violated"]], figures.panels("")[0], "")

        return claim("Coins")(measure)

    catalogue |= {"coins-1": on_coins(0.5), "coins-2": on_coins(0.25)}
    monkeypatch.setattr(cv, "simulate", counted, raising=False)
    with pytest.raises(KeyboardInterrupt):
        cv.paper.run("coins", out=tmp_path)
    assert pd.read_csv(tmp_path / "verdicts.csv")["name"].tolist() == ["coins-1"]
    assert "unfinished" in Page(tmp_path).text

    stop_after[0] = None
    resumed = cv.paper.run("coins", out=tmp_path)
    assert played == [0.5, 0.25] and "unfinished" not in Page(tmp_path).text
    assert resumed["verdict"].tolist() == ["passed", "passed"]

    for path in (tmp_path / "results").iterdir():
        assert cv.load(path).sizes["seed"] == 1024
        path.write_bytes(path.read_bytes()[:500])
    pd.testing.assert_frame_equal(cv.paper.run("coins", out=tmp_path), resumed)
    assert len(played) == 4


def test_a_result_is_reused_only_for_the_same_settings(tmp_path):
    def stored(value, settings, seed=0):
        result = Lab(tmp_path, seed=seed).stored("a", settings, lambda _: xr.Dataset({"x": value}))
        return result["x"].item()

    assert [stored(1, COIN), stored(2, cv.envs.Coin(0.5))] == [1, 1]
    assert [stored(3, cv.envs.Coin(0.5, p=0.6)), stored(4, COIN, seed=1)] == [3, 4]


@pytest.mark.slow
def test_a_result_is_not_reused_after_a_learners_code_has_changed(tmp_path, monkeypatch):
    def compute_regret(step_size):
        learner = Rule(lambda x, g, problem: problem.domain.project(x - step_size * g))
        runs = Lab(tmp_path).simulate({"mine": learner}, COIN, ELLIPSE, rounds=20, seeds=4)
        return runs["mine"].regret().value

    assert compute_regret(0.1) == compute_regret(0.1) != compute_regret(0.0)
    assert len(list(tmp_path.glob("results/*.nc"))) == 2
    monkeypatch.setattr("curvoco.paper.lab._hash_source", lambda: "another source")
    compute_regret(0.1)
    assert len(list(tmp_path.glob("results/*.nc"))) == 3


@pytest.mark.parametrize("name", ["index.html", "checks.csv", "figures/sound.pdf"])
def test_a_users_file_is_replaced_only_on_request(catalogue, tmp_path, name):
    (tmp_path / "figures").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"already has {Path(name).name}"):
        cv.paper.run("sound", out=tmp_path)
    assert read_files(tmp_path) == {tmp_path / name: b"mine"}
    cv.paper.run("sound", out=tmp_path, overwrite=True)
    assert (tmp_path / name).read_bytes() != b"mine"


def test_a_second_run_in_one_directory_is_refused(catalogue, tmp_path):
    catalogue["nested"] = claim("Nested")(lambda lab: cv.paper.run("sound", out=tmp_path))
    assert "in use by another run" in cv.paper.run("nested", out=tmp_path)["reason"].item()


def measured(folder):
    return pd.read_csv(folder / "checks.csv").groupby(["name", "role"])["value"].agg(list)


@pytest.mark.slow
def test_the_zigzag_and_the_spheres_have_their_known_values(tmp_path):
    verdicts = cv.paper.run(["prop10", "row 6"], quick=True, out=tmp_path)
    assert verdicts["verdict"].tolist() == ["passed", "passed"]
    values = measured(tmp_path)
    # Without a drift FTL is at the wrong end in every round but the first.
    assert values["table-1-row-6", "control"][0] == pytest.approx(10_000 - 0.5)
    assert values["table-1-row-6", "test"][0] == pytest.approx(18.56, abs=0.005)
    assert max(values["proposition-10", "test"]) < 1e-12
    links = Page(tmp_path).links
    assert {"figures/proposition-10.png", "figures/table-1-row-6.pdf"} <= set(links)
    assert (tmp_path / "figures" / "table-1-row-6.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_a_learner_without_the_fast_rate_fails_its_theorem(tmp_path, monkeypatch):
    simulate = cv.simulate

    def with_a_fault(learners, **call):
        return simulate(dict.fromkeys(learners, cv.learners.OGD()), **call)

    monkeypatch.setattr(cv, "simulate", with_a_fault, raising=False)
    assert cv.paper.run("theorem-9", quick=True, out=tmp_path)["verdict"].tolist() == ["failed"]


@pytest.mark.slow
def test_the_quick_run_decides_most_claims_and_fails_none(tmp_path):
    verdicts = cv.paper.run(quick=True, out=tmp_path, seed=1).set_index("name")["verdict"]
    assert verdicts.index.tolist() == NAMES and "failed" not in set(verdicts)
    assert (verdicts != "undecided").mean() >= 2 / 3
    assert verdicts["theorem-7-printed"] == "erratum confirmed"
    assert Page(tmp_path).anchors == {f"#{name}" for name in NAMES}
