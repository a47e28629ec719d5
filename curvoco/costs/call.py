"""`projection_costs`: from a request to a table."""

import functools
import itertools
import math
from typing import Any

import jax
import numpy as np
import pandas as pd

from curvoco.base import checks
from curvoco.base.progress_bar import create_progress_bar
from curvoco.base.x64 import switch_x64
from curvoco.costs import request
from curvoco.costs.families import FAMILIES
from curvoco.costs.inputs import Inputs
from curvoco.costs.operations import OPERATIONS, Operation
from curvoco.costs.reference import CHECKED, Reference
from curvoco.costs.timing import timed


def projection_costs(
    sets: Any = tuple(FAMILIES),
    *,
    dims: Any = (2, 16),
    batches: Any = 256,
    dtypes: Any = "float32",
    operations: Any = tuple(OPERATIONS),
    seed: int = 0,
) -> pd.DataFrame:
    """Time and check sets' operations under `jit(vmap(...))`, with a row for each combination.

    `sets` holds names of `FAMILIES`, sets (measured in their own dimension) or functions from a
    dimension to a set: one of these, a list, or a dict of names. `dims`, `batches`, `dtypes` and
    `operations` each take one value or several. The operations are `"project"`, `"metric"`
    (projection in a metric), `"linear"` (`minimize_linear`) and `"gradient"` (of a projection).

    `compile_seconds` includes tracing, `call_seconds` is the fastest call on the whole batch, and
    `point_seconds` is that over the batch size. `error` is the largest relative residual of the
    optimality conditions over the first 16 points, in float64; for the gradient, the distance
    from central differences. It is NaN if any answer is not finite.
    """
    dims = request.distinct("dims", dims, lambda n: checks.whole("dims", n, 1, request.MAX_DIM))
    batches = request.distinct(
        "batches", batches, lambda n: checks.whole("batches", n, 1, request.MAX_NUMBERS)
    )
    dtypes = request.distinct("dtypes", dtypes, checks.dtype_name)
    operations = request.distinct(
        "operations", operations, lambda name: checks.one_of("operation", name, OPERATIONS)
    )
    seed = checks.seed(seed)
    subjects = request.subjects(sets, dims, max(batches), operations)
    settings = list(itertools.product(batches, dtypes, operations))

    rows = []
    total = len(subjects) * len(settings)
    with create_progress_bar(total, "rows") as bar:
        for name, domain, shape in subjects:
            dim = math.prod(shape)
            bar.set_description(f"{name}, dim {dim}", refresh=False)
            with checks.naming(f"sets[{name!r}]"):
                reference = Reference(domain, shape)
                for batch, dtype, operation in settings:
                    inputs = Inputs(reference.middle.reshape(shape), reference.reach, batch, seed)
                    row = {"set": name, "dim": dim, "batch": batch, "dtype": dtype}
                    costs = _measure(OPERATIONS[operation], domain, inputs, dtype, reference)
                    rows.append(row | {"operation": operation} | costs)
                    bar.update()
    return pd.DataFrame(rows)


def _measure(
    operation: Operation, domain: Any, inputs: Inputs, dtype: str, reference: Reference
) -> dict[str, float]:
    with np.errstate(over="ignore"):  # a set beyond the dtype's range shows as a NaN error
        arrays = [draw(inputs).astype(dtype, copy=False) for draw in operation.inputs]
    function = functools.partial(operation.function, domain)
    with switch_x64(dtype == "float64" or jax.enable_x64.value):
        timing = timed(function, arrays)
    answers, error = np.asarray(timing.answers), math.nan
    if np.isfinite(answers).all():
        count = min(inputs.batch, CHECKED)
        rows = [array[:count].reshape(count, -1).astype(float) for array in (answers, *arrays)]
        with np.errstate(all="ignore"):
            error = float(operation.errors(reference, *rows).max())
    return {
        "compile_seconds": timing.compile_seconds,
        "call_seconds": timing.call_seconds,
        "point_seconds": timing.call_seconds / inputs.batch,
        "error": error,
    }
