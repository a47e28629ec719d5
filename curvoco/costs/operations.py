"""The operations that are measured: each as a function of one point, its inputs and its error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.costs.inputs import Inputs
from curvoco.costs.reference import Reference


class Operation(NamedTuple):
    function: Callable[..., Array]  # of the set and one point's inputs
    inputs: tuple[Callable[[Inputs], np.ndarray], ...]
    errors: Callable[..., np.ndarray]  # of the reference, some answers and their inputs


def _gradient(domain: Any, y: Array, weights: Array) -> Array:
    return jax.grad(lambda y: jnp.sum(weights * domain.project(y)))(y)


OPERATIONS = {
    "project": Operation(
        lambda domain, y: domain.project(y), (Inputs.points,), Reference.projection_errors
    ),
    "metric": Operation(
        lambda domain, y, metric: domain.project(y, metric),
        (Inputs.points, Inputs.metrics),
        Reference.projection_errors,
    ),
    "linear": Operation(
        lambda domain, g: domain.minimize_linear(g), (Inputs.directions,), Reference.linear_errors
    ),
    "gradient": Operation(_gradient, (Inputs.points, Inputs.directions), Reference.gradient_errors),
}
