"""The verdicts as files: a page for a browser, and two tables."""

from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jax
import jinja2
import pandas as pd
from matplotlib.figure import Figure

import curvoco as cv
from curvoco.paper.claims import Experiment
from curvoco.paper.figures import finish
from curvoco.paper.lab import Lab
from curvoco.paper.verdicts import CONFIDENCE, Check, number
from curvoco.results.output_set import OutputSet
from curvoco.results.table import write_csv

PAGE, VERDICTS, CHECKS, FIGURES = "index.html", "verdicts.csv", "checks.csv", "figures"

_SUMMARY = ["name", "title", "verdict", "test", "control", "reason"]
_DETAIL = ["name", "role", "what", "value", "stderr", "lower", "upper", "bound", "outcome"]


class Evidence(NamedTuple):
    """A finding whose figure has been saved. The paths are within the report's folder."""

    tests: Sequence[Check]
    controls: Sequence[Check]
    figure: str  # without its suffix
    caption: str
    notes: Sequence[str]
    results: Sequence[str]


class Entry(NamedTuple):
    name: str
    experiment: Experiment
    verdict: str
    reason: str
    evidence: Sequence[Evidence] = ()  # none, if the experiment crashed

    @property
    def checks(self) -> dict[str, list[Check]]:
        return {
            "test": [check for part in self.evidence for check in part.tests],
            "control": [check for part in self.evidence for check in part.controls],
        }


def check_outputs(lab: Lab, parts: Iterable[Callable[..., Any]]) -> None:
    """Raise `ValueError` if the report, or the figure of one of `parts`, cannot be written."""
    _create_page_outputs(lab)
    for part in parts:
        _create_figure_outputs(lab, part)


def _create_page_outputs(lab: Lab) -> OutputSet:
    """Any earlier report may be replaced, since the results behind it stay."""
    return OutputSet(lab.out, [PAGE, VERDICTS, CHECKS], "paper", overwrite=lab.overwrite)


def _create_figure_outputs(lab: Lab, part: Callable[..., Any]) -> OutputSet:
    names = [f"{_get_figure_name(part)}.{suffix}" for suffix in ("png", "pdf")]
    return OutputSet(lab.out / FIGURES, names, "paper", overwrite=lab.overwrite)


def _get_figure_name(part: Callable[..., Any]) -> str:
    return part.__name__.replace("_", "-")


def save_figure(figure: Figure, lab: Lab, part: Callable[..., Any]) -> str:
    finish(figure)
    outputs = _create_figure_outputs(lab, part)
    with outputs.write() as drafts:
        png, pdf = drafts
        figure.savefig(pdf, dpi=160)
        figure.savefig(png, dpi=160, metadata={"Keywords": outputs.create_manifest(drafts)})
    return f"{FIGURES}/{_get_figure_name(part)}"


def write(lab: Lab, entries: Sequence[Entry], pending: Sequence[str]) -> pd.DataFrame:
    """Replace the page and the tables by those of these entries. Gives the verdicts."""
    summary, detail = [], []
    for entry in entries:
        firsts = [str(checks[0]) if checks else "" for checks in entry.checks.values()]
        summary.append([entry.name, entry.experiment.title, entry.verdict, *firsts, entry.reason])
        for role, checks in entry.checks.items():
            for check in checks:
                measured = map(float, check.measured)
                detail.append([entry.name, role, check.what, *measured, check.bound, check.outcome])
    verdicts = pd.DataFrame(summary, columns=_SUMMARY)

    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    templates.filters["number"] = number
    source = resources.files("curvoco.paper").joinpath("report.html").read_text(encoding="utf-8")
    outputs = _create_page_outputs(lab)
    with outputs.write() as drafts:
        page_path, verdicts_path, checks_path = drafts
        write_csv(verdicts.set_index("name"), verdicts_path)
        write_csv(pd.DataFrame(detail, columns=_DETAIL).set_index("name"), checks_path)
        page = templates.from_string(source).render(
            lab=lab,
            entries=entries,
            pending=pending,
            counts=verdicts["verdict"].value_counts().to_dict(),
            confidence=CONFIDENCE,
            releases=f"curvoco {cv.__version__} and JAX {jax.__version__}",
            manifest=outputs.create_manifest(drafts),
        )
        page_path.write_text(page, encoding="utf-8")
    return verdicts
