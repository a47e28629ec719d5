"""What makes two calls the same experiment, in a form that can be stored and compared."""

import hashlib
import re
from typing import Any

import jax
import jaxlib

from curvoco.base import checks, jaxprs
from curvoco.base.jax_config import describe_trace_settings
from curvoco.base.version import __version__
from curvoco.engine import Job, Program
from curvoco.engine.caches import cache_by_program
from curvoco.simulation.plan import Plan

_ABSENT = object()
_CALLBACKS = frozenset(["buffer_callback", "io_callback", "pure_callback"])


def identify(plan: Plan, jobs: list[Job]) -> dict[str, Any]:
    """The settings by name, then digests of the traced programs and their numbers by learner."""
    code = {name: hashlib.sha256() for name in plan.learners}
    numbers = {id(number): number for job in jobs for number in job.numbers}
    digests = {place: repr(jaxprs.digest(number)) for place, number in numbers.items()}
    for run, job in zip(plan.runs, jobs, strict=True):
        parts = [_digest(job.program), *(digests[id(number)] for number in job.numbers)]
        code[run.learner].update("".join(parts).encode())
    circumstances = {
        "dtype": plan.dtype.name,
        "the order of the learners": plan.learners,
        "the order of the sweep": [axis.name for axis in plan.axes],
        "the number of processes": jax.process_count(),
        "the release of curvoco": __version__,
        "the release of JAX": f"{jax.__version__} with jaxlib {jaxlib.__version__}",
        **describe_trace_settings(),
    }
    return {
        "settings": plan.description,
        "circumstances": circumstances,
        "code": {name: sha.hexdigest() for name, sha in code.items()},
    }


def difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """The first way in which a stored identity differs from this call's, in words."""
    for kind in "settings", "circumstances":
        if found := first_difference(old[kind], new[kind]):
            return found
    for name, digest in new["code"].items():
        if old["code"][name] != digest:
            return (
                f"the code of learner {name!r}, the environment or the set has changed, or a "
                "constant or variable that it reads"
            )
    return None


def first_difference(old: Any, new: Any, path: str = "") -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        names = sorted(old | new, key=lambda name: name != "kind")
        pairs = [(f"{path}.{n}", old.get(n, _ABSENT), new.get(n, _ABSENT)) for n in names]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) > 8:
        pairs = [(f"{path}[{i}]", *pair) for i, pair in enumerate(zip(old, new, strict=True))]
    elif old == new or repr(old) == repr(new):  # a NaN is not equal to itself
        return None
    else:
        was, now = ("not set" if value is _ABSENT else checks.shown(value) for value in (old, new))
        return f"{path[1:]} is {was} there and {now} here"
    return next(filter(None, (first_difference(a, b, place) for place, a, b in pairs)), None)


def calls_back(program: Program) -> bool:
    """Whether the program runs Python code that a trace does not show."""
    parts = program.start, program.step, program.report
    return any(jaxprs.uses(jaxpr, _CALLBACKS) for jaxpr in parts)


@cache_by_program
def _digest(program: Program) -> str:
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(program.fingerprint))  # addresses vary by process
    return hashlib.sha256(text.encode()).hexdigest()
