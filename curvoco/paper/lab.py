"""Where experiments run: it knows their size and seed, and does no work twice."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import shutil
import timeit
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import xarray as xr

import curvoco as cv
from curvoco.base.jax_config import get_platform
from curvoco.paper.runs import Run
from curvoco.results.netcdf import read_netcdf, write_netcdf
from curvoco.simulation.describe import describe
from curvoco.simulation.execute import prepare
from curvoco.simulation.identity import identify
from curvoco.simulation.plan import make_plan

RESULTS = "results"
_PLAN_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(cv.simulate).parameters.items()
    if name != "checkpoint"
}


@functools.cache
def _hash_source() -> str:
    """Of the package's source, without the layers that only display results."""
    root, checksum = Path(cv.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        if path.relative_to(root).parts[0] not in ("cli", "plot"):
            checksum.update(path.read_bytes())
    return checksum.hexdigest()


def identify_programs(**call: Any) -> dict[str, Any]:
    """The identity of a float64 `simulate` call's traced programs, as a checkpoint stores it.

    It also changes with code that is outside the package, or was replaced at run time.
    """
    plan = make_plan(**_PLAN_DEFAULTS | call | {"dtype": "float64"})
    with jax.enable_x64(True):
        return identify(plan, prepare(plan))


@dataclasses.dataclass
class Lab:
    out: Path
    quick: bool = False
    seed: int = 0
    overwrite: bool = False
    used: list[str] = dataclasses.field(default_factory=list)  # the results' files, within `out`

    def size[T](self, quick: T, full: T) -> T:
        return quick if self.quick else full

    def simulate(
        self,
        learners: Mapping[str, Any],
        env: Any,
        domain: Any,
        *,
        rounds: int | Sequence[int],
        seeds: int,
        timed: bool = False,
        **options: Any,
    ) -> dict[str, Run]:
        """`cv.simulate` in float64, for one horizon or several. Gives each learner's run.

        If `timed`, the call is repeated once it has compiled, and the result has its `seconds`.
        """
        horizons = [rounds] if isinstance(rounds, int) else list(rounds)
        call: dict[str, Any] = {"learners": learners, "env": env, "domain": domain, "seeds": seeds}
        call |= {"sweep": {"rounds": horizons}, "dtype": "float64", "seed": self.seed, **options}

        def work(folder: Path) -> xr.Dataset:
            result = cv.simulate(**call, checkpoint=folder)
            if timed:
                result["seconds"] = timeit.timeit(lambda: cv.simulate(**call), number=1)
            return result

        label = f"{type(env).__name__}-{type(domain).__name__}".lower()
        result = self.stored(label, [identify_programs(**call), timed], work)
        return {
            name: Run(name, learner, env, domain, result.sel(learner=name))
            for name, learner in learners.items()
        }

    def stored(self, label: str, settings: Any, work: Callable[[Path], xr.Dataset]) -> xr.Dataset:
        """What `work` gives, from a file if it was done before with these settings and this code.

        `work` is given a folder for its checkpoint, which is removed once the result is safe.
        """
        releases = _hash_source(), jax.__version__, get_platform()
        identity = json.dumps(describe([settings, self.seed, releases]))
        name = f"{label}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        path, folder = self.out / RESULTS / f"{name}.nc", self.out / RESULTS / f"{name}.unfinished"
        self.used.append(path.relative_to(self.out).as_posix())
        with contextlib.suppress(FileNotFoundError, ValueError):  # absent or damaged
            return read_netcdf(path)
        result = work(folder)
        write_netcdf(result, path)
        shutil.rmtree(folder, ignore_errors=True)
        return result
