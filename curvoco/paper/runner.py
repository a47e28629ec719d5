"""Run some experiments, and keep the report up to date."""

import functools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

import pandas as pd

from curvoco.base import checks
from curvoco.paper import report
from curvoco.paper.claims import Finding
from curvoco.paper.experiments import EXPERIMENTS
from curvoco.paper.lab import RESULTS, Lab
from curvoco.paper.names import select
from curvoco.paper.verdicts import FAILED, judge
from curvoco.results.files import writable
from curvoco.results.locks import hold_lock


def run(
    names: str | Iterable[str] = (),
    *,
    quick: bool = False,
    out: str | os.PathLike[str],
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Test the paper's claims, and write the report to `index.html` in the folder `out`.

    Results that the folder already has are reused, so the same call resumes an interrupted one.

    Args:
        names: some of `EXPERIMENTS`, spelled freely, as in "thm9" or "Table 1"; by default all.
        quick: use fewer rounds and seeds, which may leave a claim undecided.
        seed: chooses the draws.
        overwrite: also replace files in `out` that were edited or are not from an earlier report.

    Returns:
        A row for each claim: its `name`, `title` and `verdict`, its first `test` and `control` in
        words, and the `reason`. An experiment that crashes has the verdict "failed".
    """
    chosen = select(names, EXPERIMENTS)
    quick, overwrite = checks.flag("quick", quick), checks.flag("overwrite", overwrite)
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise TypeError(f"out must be the path of a folder, got {checks.shown(out)}")
    lab = Lab(Path(out).expanduser(), quick, checks.seed(seed), overwrite)
    report.check_outputs(lab, [part for name in chosen for part in EXPERIMENTS[name].parts])
    writable(lab.out / RESULTS, make=True)
    with hold_lock(lab.out / ".curvoco.lock", f"the directory {lab.out}"):
        return _run_experiments(lab, chosen)


def _run_experiments(lab: Lab, chosen: list[str]) -> pd.DataFrame:
    entries: list[report.Entry] = []
    verdicts = report.write(lab, [], chosen)  # so that no earlier run's verdict outlives this start
    gather = functools.cache(functools.partial(_gather, lab))
    for done, name in enumerate(chosen, 1):
        print(f"[{done}/{len(chosen)}] {name}", file=sys.stderr, flush=True)
        began = time.monotonic()
        entries.append(entry := _judged(name, gather))
        verdicts = report.write(lab, entries, chosen[done:])
        print(f"    {entry.verdict}, in {time.monotonic() - began:.0f} s", file=sys.stderr)
    return verdicts


def _judged(name: str, gather: Callable[..., report.Evidence]) -> report.Entry:
    experiment = EXPERIMENTS[name]
    try:
        entry = report.Entry(name, experiment, "", "", [gather(part) for part in experiment.parts])
        verdict, reason = judge(*entry.checks.values(), erratum=experiment.erratum)
    except Exception as error:  # the other experiments are still worth having
        reason = f"The experiment crashed. {''.join(traceback.format_exception_only(error))}"
        print(f"    {reason.strip()}", file=sys.stderr)
        return report.Entry(name, experiment, FAILED, reason.strip())
    return entry._replace(verdict=verdict, reason=reason)


def _gather(lab: Lab, measure: Callable[[Lab], Finding]) -> report.Evidence:
    lab.used.clear()
    tests, controls, figure, caption, notes = measure(lab)
    stem = report.save_figure(figure, lab, measure)
    return report.Evidence(tests, controls, stem, caption, notes, list(dict.fromkeys(lab.used)))
