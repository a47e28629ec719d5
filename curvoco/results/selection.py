"""Check that a dataset derived from results still holds statistics that belong together."""

import json
from typing import Any

import numpy as np
import xarray as xr

from curvoco.results import schema
from curvoco.results.layout import LastRound, check_result, get_run_values, swept
from curvoco.results.provenance import CHECKSUM_INPUTS, compute_checksum, compute_notion_id

_CHECKSUM_RTOL = 1e-11
_SAMPLE_RTOL = 1e-4  # each seed's regret may be stored in float32
_ADVICE = "Select learners, sweep points and rounds with sel or isel, and join them with xr.concat"

# The dimensions of each variable, after those of the learner and the sweep.
_DIMENSIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys([*schema.BY_RUN, *schema.BY_ESTIMATED_RUN, *schema.PROVENANCE], ()),
    **dict.fromkeys([*schema.BY_ROUND, *schema.COMPARATOR_ERRORS], ("round",)),
    **dict.fromkeys([schema.CHECKSUM, "finished"], ("round",)),
    **dict.fromkeys(schema.DIFFERENCE, ("versus",)),
    "infeasible": (),
    "final": ("seed",),
    "curves": ("seed", "round"),
}


def validate_selection(result: Any) -> xr.Dataset:
    """The statistics of a result or of a selection from results, in a fixed layout.

    Rounds are increasing, and every variable starts with the learner and sweep dimensions. Raises
    ValueError if an operation has left statistics that describe different runs or seeds.
    """
    check_result(result)
    result = _normalize_layout(result)
    _validate_horizons(result)
    _validate_checksum(result)
    _validate_notion(result)
    _validate_seeds(result)
    return result


def matches_statistics(samples: np.ndarray, regret: float, stderr: float) -> bool:
    """Whether `regret` and `stderr` are those of the entries of `samples` that are not NaN."""
    samples = samples[~np.isnan(samples)].astype(float)
    if not samples.size:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        tolerance = _SAMPLE_RTOL * np.abs(samples).mean()
        spread_error = abs(samples.std() - stderr * np.sqrt(samples.size - 1))
        return abs(samples.mean() - regret) <= tolerance and not spread_error > tolerance


def _normalize_layout(result: xr.Dataset) -> xr.Dataset:
    for name in "round", "learner":
        if name not in result.dims:
            if result[name].ndim:
                raise ValueError(f"the {name} in result varies along {result[name].dims[0]!r}")
            result = result.expand_dims(name)
    grid = {name: result.sizes[name] for name in ("learner", *swept(result))}
    if empty := [name for name in (*grid, "round") if not result.sizes[name]]:
        raise ValueError(f"result is empty: its dimension {empty[0]!r} has length 0")
    for name in "round", "seed":
        if name in result.indexes and not result.indexes[name].is_unique:
            raise ValueError(
                f"result has a {name} more than once, as after xr.concat along {name!r}. {_ADVICE}"
            )
    # Outside an estimate, these names may be an environment's measures.
    skipped = set() if "converged" in result else {*schema.BY_ESTIMATED_RUN} - {"seeds"}
    skipped |= set() if "versus" in result.dims else {*schema.DIFFERENCE}
    variables = {
        name: _conform_variable(name, result.variables[name], grid, dimensions)
        for name, dimensions in _DIMENSIONS.items()
        if name in result and name not in skipped
    }
    result = xr.Dataset(variables, result.coords, result.attrs)
    return result if result.indexes["round"].is_monotonic_increasing else result.sortby("round")


def _conform_variable(
    name: str, variable: xr.Variable, grid: dict[str, int], dimensions: tuple[str, ...]
) -> xr.Variable:
    """Undo the broadcasting of `where` and `xr.concat`, which repeats values or fills in NaN."""
    if variable.dtype == object:  # a boolean with missing values
        variable = variable.astype(float)
    if missing := [dimension for dimension in dimensions if dimension not in variable.dims]:
        raise ValueError(
            f"result[{name!r}] has lost its dimension {missing[0]!r}, so it no longer matches the "
            f"other statistics. {_ADVICE}"
        )
    for dimension in [d for d in variable.dims if d not in grid and d not in dimensions]:
        least, greatest = (variable.reduce(f.reduce, [dimension]) for f in (np.fmin, np.fmax))
        if not least.equals(greatest):
            raise ValueError(
                f"result[{name!r}] varies along {dimension!r}, so result combines different runs "
                f"along that dimension. {_ADVICE}"
            )
        variable = least
    return variable.set_dims(grid | {d: variable.sizes[d] for d in dimensions})


def _read_experiment(result: xr.Dataset) -> dict[str, Any]:
    return json.loads(result.attrs.get("experiment", "{}"))


def _validate_horizons(result: xr.Dataset) -> None:
    horizons = result["horizon"]
    is_invalid = (horizons < 1) | (horizons % 1 > 0)
    if schema.CHECKSUM not in result:  # then the attributes are the only evidence of arithmetic
        experiment = _read_experiment(result)
        if "rounds" in result.coords:
            is_invalid |= horizons.notnull() & (horizons != result["rounds"])
        elif "rounds" in experiment and "rounds" not in "".join(experiment.get("sweep", ())):
            is_invalid |= horizons.notnull() & (horizons != experiment["rounds"])
    if is_invalid.any():
        horizon = horizons.to_numpy()[is_invalid.to_numpy()][0]
        raise ValueError(
            f"result['horizon'] has the value {horizon}, which is not the experiment's rounds: "
            f"result was changed by arithmetic or a reduction. {_ADVICE}"
        )


def _validate_checksum(result: xr.Dataset) -> None:
    if any(name not in result.variables for name in (schema.CHECKSUM, *CHECKSUM_INPUTS)):
        return
    stored, computed = result[schema.CHECKSUM].to_numpy(), compute_checksum(result.variables)
    is_masked = np.isnan(result["regret"].to_numpy())
    # A run from a stored result without provenance has NaN on both sides.
    if not (is_masked | np.isclose(stored, computed, _CHECKSUM_RTOL, 0, equal_nan=True)).all():
        raise ValueError(
            f"regret, stderr, lower and upper in result do not match its {schema.CHECKSUM}: they "
            "were changed by arithmetic, fillna, or a reduction such as min or mean over a "
            f"dimension, and no longer describe one run. {_ADVICE}"
        )


def _validate_notion(result: xr.Dataset) -> None:
    identifiers = get_run_values(result, "notion_id")
    distinct = set(identifiers[~np.isnan(identifiers)])
    if {"regret", "confidence"} <= result.attrs.keys():
        distinct.add(compute_notion_id(result.attrs))
    if len(distinct) > 1:
        raise ValueError(
            "result combines different notions of regret or confidence levels; its attributes say "
            f"regret={result.attrs.get('regret')!r} and confidence={result.attrs.get('confidence')}"
            ". Pass each result separately"
        )


def _validate_seeds(result: xr.Dataset) -> None:
    if "seed" not in result.dims:
        return
    advice = (
        "regret, stderr and the interval are computed over all seeds, and do not follow a "
        "selection or reduction of seeds. Call simulate with the seeds that you need"
    )
    is_simulated = np.isnan(get_run_values(result, "converged"))
    seed_counts = np.where(is_simulated, get_run_values(result, "seeds"), np.nan)
    if is_partial := "finished" in result:
        required_count = np.nanmax(result["finished"], initial=0)
    elif "seeds" in result:
        required_count = np.nanmax(seed_counts, initial=0)
    else:
        required_count = _read_experiment(result).get("seeds", 0)
    if result.sizes["seed"] < required_count:
        raise ValueError(
            f"result has {result.sizes['seed']} of {required_count:.0f} seeds: {advice}"
        )
    if is_partial or "final" not in result:  # a save may fall between a block's tally and entries
        return
    finals, last = get_run_values(result, "final"), LastRound(result)
    regret, stderr = last.get_values("regret"), last.get_values("stderr")
    missing_counts = seed_counts - np.count_nonzero(~np.isnan(finals), axis=1)
    is_miscounted = (missing_counts < 0) | (missing_counts > get_run_values(result, "non_finite"))
    checked = np.flatnonzero(is_simulated & last.is_horizon & np.isfinite(regret))
    if is_miscounted.any() or not all(
        matches_statistics(finals[run], regret[run], stderr[run]) for run in checked
    ):
        raise ValueError(f"result['final'] does not match regret and stderr: {advice}")
