"""The layers, a quiet import, and the examples in the docs."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from support import FASTEST

import curvoco as cv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BELOW = {
    "base": "",
    "sets": "base",
    "costs": "base sets",
    "learners": "base sets",
    "envs": "base sets",
    "game": "base sets learners envs",
    "engine": "base",
    "simulation": "base sets learners envs game engine results",
    "results": "base",
    "estimation": "base sets learners envs game engine results simulation",
    "tuning": "base sets learners envs game results simulation",
    "theory": "base sets learners envs game",
    "plot": "base sets learners envs costs results simulation theory experiment",
    "paper": "base sets learners envs costs results simulation theory plot",
    "cli": "base engine results",  # and the public names
    "testing": "base sets learners game engine simulation",
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", BELOW)
def test_imports_point_down(layer):
    for path in (ROOT / "curvoco" / layer).rglob("*.py"):
        names = list(imported(path))
        layers = {name.split(".")[1] for name in names if name.startswith("curvoco.")}
        assert layers <= {layer, *BELOW[layer].split()}, path
        assert path.name == "jaxprs.py" or not any(name.startswith("jax.extend") for name in names)


@pytest.mark.slow
def test_importing_leaves_jax_as_it_was():
    script = """
import sys
import curvoco.cli
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
from curvoco import simulate
assert not {"pandas", "scipy.special"} & {*sys.modules}  # those wait until XLA is busy
from curvoco import *
sets.Ellipsoid([1, 2]), envs.Coin(0.1), learners.Maler()
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end has started
print(jax.device_count("cpu"))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "3"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p, "(?:python|toml)")], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page, "python")), {"__name__": "__main__"})
    plt.close("all")
    for text in examples(page, "toml"):
        Path("example.toml").write_text(text, encoding="utf-8")
        arguments = cv.experiment.read("example.toml")
        assert cv.summary(cv.experiment.call_for(arguments)(**arguments))["regret"].notnull().all()


@pytest.mark.slow
def test_the_benchmark_plays_the_same_game_as_its_baseline():
    command = [sys.executable, ROOT / "benchmarks" / "engines.py", "--quick", "OGD, d = 2, 4096"]
    row = subprocess.check_output(command, text=True).splitlines()[-1]  # fails if regrets differ
    assert row.startswith("OGD, d = 2, 4096 seeds") and FASTEST in row


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "reference.md").read_text("utf-8")))
    members = [getattr(cv, name) for name in cv.__all__]
    names = {name for module in (cv, *members) for name in getattr(module, "__all__", ())}
    assert names - listed == {"__version__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    for file, anchor in re.findall(r"]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", prose):
        assert (target := page.parent / (file or page.name)).exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]
