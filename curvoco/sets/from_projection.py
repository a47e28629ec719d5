"""A user's own set, known only by its projection."""

import functools
from collections.abc import Callable
from dataclasses import field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from curvoco.base import checks
from curvoco.base.calculus import with_value
from curvoco.base.pytrees import STATIC, StoredApart, pytree, replaced, store
from curvoco.base.retracing import keep_traces
from curvoco.base.traced import TracedFunction, trace_function
from curvoco.sets.projection_validation import POINT_COUNT, validate_projection
from curvoco.sets.protocol import ConvexSet, call
from curvoco.sets.solvers import differences

_CENTER_TOLERANCE = 1e-4  # of the diameter: lets through a centre typed to a few digits


@pytree
class FromProjection(ConvexSet):
    """The set onto which `project(y)` is the Euclidean projection, written with `jax.numpy`.

    `center` is a point of it. `diameter` is an upper bound, and serves as `circumradius` too. All
    three are tested at seeded points. Projection in a metric, linear minimisation and their
    derivatives are worked out from the function. Its curvature cannot be.

    >>> square = FromProjection(lambda y: jnp.clip(y, -1, 1), [0.0, 0.0], 8**0.5)
    >>> square.minimize_linear([1.0, -2.0])
    Array([-1.,  1.], dtype=float32)
    """

    project: Any = StoredApart("project", ConvexSet.project)
    center: Any  # type: ignore[misc]
    diameter: Any  # type: ignore[misc]
    differenced: bool = field(default=False, init=False, repr=False, metadata=STATIC)

    def __post_init__(self) -> None:
        function = checks.function("project", self._function)
        center = checks.point("center", self.center)
        store(self, project=function if isinstance(function, Partial) else Partial(function))
        store(self, center=center, diameter=checks.positive("diameter", self.diameter))
        store(self, differenced=False)
        if not checks.is_traced(prepared := self._prepared(float)):
            with jax.core.eval_context():
                prepared._validate()
                wrong = call(FromProjection._has_wrong_derivative, self, jnp.asarray(center, float))
            store(self, differenced=bool(wrong))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.center.shape

    @property
    def circumradius(self) -> Any:
        return self.diameter

    @property
    def upper_bounds(self) -> tuple[str, ...]:
        return "circumradius", "diameter"

    @property
    def _function(self) -> Callable[[Array], Array]:
        return vars(self)["project"]

    def _prepared(self, dtype: Any) -> Self:
        """The function as it reads now, so that it compiles again only if that has changed."""

        def checked(y: Array) -> Array:
            try:
                x = jnp.asarray(self._function(y), y.dtype)
            except jax.errors.JAXTypeError as error:
                raise TypeError(
                    "project must be written with jax.numpy, and with jnp.where in place of `if`"
                ) from error
            if x.shape != y.shape:
                raise ValueError(f"project gave shape {x.shape} for a point of shape {y.shape}")
            return x

        point = jax.ShapeDtypeStruct(self.shape, jnp.result_type(dtype))
        return replaced(self, project=trace_function(checked, point))

    def _validate(self) -> None:
        """Test the function of a prepared set."""
        dtype, center = jnp.result_type(float), np.ravel(self.center)

        def project(rows: np.ndarray) -> np.ndarray:
            points = np.resize(rows, (POINT_COUNT, *self.shape)).astype(dtype)
            projected = np.asarray(_project_batch(self._function, points), float)
            return projected[: len(rows)].reshape(rows.shape)

        distance = np.abs(project(center[None]) - center).max()
        if not distance <= _CENTER_TOLERANCE * self.diameter + 1e-6 * np.abs(center).max():
            raise ValueError(f"center must be in the set, but project moves it by {distance:g}")
        validate_projection(project, center, self.diameter, float(np.finfo(dtype).eps))

    def _tilting(self) -> dict[str, Any]:
        return {"an array that project reads": jax.tree.leaves(self._prepared(float)._function)}

    def _project(self, y: Array) -> Array:
        # Runs start at the centre, where the derivative of a plain norm is NaN.
        central = jnp.all(y == self.center)
        nudge = jnp.finfo(y.dtype).eps ** 0.5 * jax.lax.stop_gradient(self.diameter)
        traced: Any = self._function
        function = traced.code.evaluate
        arrays = [*traced.constants, y + jnp.where(central, nudge, 0)]
        if self.differenced:
            function = functools.partial(differences.differenced, function, self.diameter)
        return jnp.where(central, with_value(y, x := function(*arrays)), x)

    def _has_wrong_derivative(self, center: Array) -> Array:
        return differences.disagree(self._project, center, self.diameter)


@jax.jit
@keep_traces
def _project_batch(function: TracedFunction, points: Array) -> Array:
    return jax.vmap(function)(points)
