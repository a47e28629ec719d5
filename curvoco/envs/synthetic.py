"""Ready-made curved losses, whose means are known exactly."""

import abc
from collections.abc import Callable
from dataclasses import field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import checks
from curvoco.base.calculus import without_derivative
from curvoco.base.numerics import dot, matvec, norm
from curvoco.base.pytrees import pytree, replaced, store
from curvoco.envs import models
from curvoco.envs.gradients import direction
from curvoco.envs.models import Example, LinearModel
from curvoco.envs.orders import uniform_row
from curvoco.envs.protocol import check_shape, positive_bound
from curvoco.sets import ConvexSet

_MAX_DEFAULT_DIM = 2048


@pytree
class ExpConcave(LinearModel):
    """The losses `(<v, x - weights> +- noise)^2 / 2`, with a fair sign.

    `v` is a uniform unit vector. They are `1 / G^2`-exp-concave, and none is strongly convex beyond
    one dimension.
    """

    weights: Any
    noise: Any = 0.5

    def __post_init__(self) -> None:
        store(self, weights=checks.reals("weights", self.weights, ndim=1))
        store(self, noise=checks.nonnegative("noise", self.noise))

    def link(self, prediction: Array, target: Array) -> Array:
        return models.squared(prediction, target) / 2

    def example(self, state: Any, key: Array, t: Array) -> Example:
        v, heads = direction(key, np.shape(self.weights)), uniform_row(key, 2) == 0
        return v, dot(v, self.weights) + jnp.where(heads, self.noise, -self.noise)

    def expected_loss(self, state: Any) -> Callable[[Array], Array]:
        return lambda x: (dot(x - self.weights, x - self.weights) / x.size + self.noise**2) / 2

    def gradient_bound(self, domain: ConvexSet) -> Array:
        check_shape("weights", self.weights, domain.center)
        farthest = norm(jnp.asarray(domain.center - self.weights)) + domain.circumradius
        return positive_bound(farthest + self.noise)

    def mirrored(self) -> Self:
        return replaced(self, weights=-self.weights)


def _default_rows(dim: int) -> np.ndarray:
    # The legacy generator's stream is frozen, so these rows are the same in every release.
    rows = np.random.RandomState(0).normal(size=(max(16, 4 * dim), dim))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


class _TwoTargets(LinearModel):
    """The features are uniform on some rows, and each row has two possible targets."""

    weights: Any
    features: Any

    @abc.abstractmethod
    def outcomes(self, truth: Array) -> tuple[Any, Any, Any]:
        """Given `<weights, features>`: the two targets, and the chance of the first."""

    def example(self, state: Any, key: Array, t: Array) -> Example:
        features = self._rows[uniform_row(key, len(self._rows))]
        first, second, chance = self.outcomes(dot(features, self.weights))
        heads = jax.random.bernoulli(jax.random.fold_in(key, 0), chance)
        return features, jnp.where(heads, first, second).astype(features.dtype)

    def expected_loss(self, state: Any) -> Callable[[Array], Array]:
        first, second, chance = self.outcomes(matvec(self._rows, self.weights))

        def mean(x: Array) -> Array:
            predictions = matvec(self._rows, x)
            losses = self.link(predictions, first), self.link(predictions, second)
            return jnp.mean(chance * losses[0] + (1 - chance) * losses[1])

        return mean

    def gradient_bound(self, domain: ConvexSet) -> Array:
        truth = matvec(self._rows, self.weights)
        targets = [target + jnp.zeros_like(truth) for target in self.outcomes(truth)[:2]]
        return self._bound_over(jnp.tile(self._rows, (2, 1)), jnp.concatenate(targets), domain)

    def mirrored(self) -> Self:
        return replaced(self, weights=-self.weights)

    @property
    def _rows(self) -> Array:
        if self.features is not None:
            return jnp.asarray(self.features)
        return jnp.asarray(_default_rows(len(self.weights)), float)

    def _check_model(self) -> None:
        columns = self.features.T if hasattr(self.features, "iloc") else None
        checks.require_same_index(**{"weights": self.weights, "features.columns": columns})
        store(self, weights=checks.reals("weights", self.weights, ndim=1))
        if self.features is None:
            checks.whole(
                "without features, the length of weights", len(self.weights), 1, _MAX_DEFAULT_DIM
            )
        else:
            store(self, features=checks.reals("features", self.features, ndim=2))
            if self.features.shape[1] != len(self.weights):
                raise ValueError(
                    f"features has {self.features.shape[1]} columns, but weights has "
                    f"{len(self.weights)} entries"
                )


@pytree
class LeastSquares(_TwoTargets):
    """The losses `(<x, v> - y)^2`, for `y = <weights, v> +- noise` with a fair sign.

    `v` is uniform on the rows of `features`, by default `max(16, 4 d)` fixed unit vectors.
    """

    weights: Any
    noise: Any = 0.5
    features: Any = None

    def __post_init__(self) -> None:
        self._check_model()
        store(self, noise=checks.nonnegative("noise", self.noise))

    def link(self, prediction: Array, target: Array) -> Array:
        return models.squared(prediction, target)

    def outcomes(self, truth: Array) -> tuple[Any, Any, Any]:
        return truth + self.noise, truth - self.noise, 0.5

    def expected_loss(self, state: Any) -> Callable[[Array], Array]:
        if self.features is None:  # XLA would multiply these constants a thousand times more slowly
            rows = _default_rows(len(self.weights))
            moments = jnp.asarray(rows.T @ rows / len(rows), float)
        else:
            moments = matvec(self._rows.T, self._rows) / len(self._rows)
        return lambda x: dot(x - self.weights, matvec(moments, x - self.weights)) + self.noise**2


@pytree
class Logistic(_TwoTargets):
    """The losses `ln(1 + exp(-y <x, v>))`, where `y` is +1 with chance `sigmoid(<weights, v>)`.

    Otherwise it is -1. `v` is as in `LeastSquares`.
    """

    weights: Any
    features: Any = None

    def __post_init__(self) -> None:
        self._check_model()

    def link(self, prediction: Array, target: Any) -> Array:
        return models.logistic(prediction, target)

    def outcomes(self, truth: Array) -> tuple[Any, Any, Any]:
        return 1.0, -1.0, jax.nn.sigmoid(without_derivative(truth, "Logistic's settings"))

    def expected_loss(self, state: Any) -> Callable[[Array], Array]:
        """The two labels' losses differ by the prediction, which saves half of the logarithms."""
        chance = self.outcomes(matvec(self._rows, self.weights))[2]
        lean = matvec(1 - chance, self._rows) / len(chance)
        return lambda x: jnp.mean(self.link(matvec(self._rows, x), 1.0)) + dot(lean, x)


@pytree
class Hinge(_TwoTargets):
    """The losses `max(0, 1 - y <x, v>)`, where `y` is the sign of `<weights, v>`, or the other.

    It is the other with chance `noise`. `v` is as in `LeastSquares`.
    """

    weights: Any
    noise: Any = 0.1
    features: Any = None
    width: Any = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self._check_model()
        store(self, noise=checks.probability("noise", self.noise), width=None)

    def link(self, prediction: Array, target: Array) -> Array:
        return models.hinge(prediction, target, self.width)

    def outcomes(self, truth: Array) -> tuple[Any, Any, Any]:
        noise = without_derivative(jnp.asarray(self.noise), "Hinge.noise")
        return 1.0, -1.0, 0.5 + jnp.sign(truth) * (0.5 - noise)

    def smoothed(self, width: Array) -> Self:
        return replaced(self, width=width)
