"""Independent linear losses, with gradients from a named distribution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.numerics import dot, norm
from curvoco.base.pytrees import pytree, store
from curvoco.envs.protocol import AroundMean, Independent, positive_bound
from curvoco.sets import ConvexSet

_DEVIATIONS = 7  # a norm exceeds `sqrt(d)` by this many with a chance below `exp(-7^2 / 2)`


@pytree
class Gaussian(Independent, AroundMean):
    """Linear losses whose gradients are normal, with this `mean` and standard deviation `scale`.

    They have no bound. `lipschitz` defaults to `|mean| + scale (sqrt(d) + 7)`, which fewer than one
    draw in 4e10 exceeds.
    """

    mean: Any
    scale: Any = 1.0
    lipschitz: Any = None

    def __post_init__(self) -> None:
        store(self, mean=checks.point("mean", self.mean))
        store(self, scale=checks.nonnegative("scale", self.scale))
        store(self, **checks.positive_or_none(self, "lipschitz"))

    @property
    def variance(self) -> Any:
        return self.scale * self.scale * np.size(self.mean)

    def sample(self, key: Array) -> Array:
        return self.mean + self.scale * jax.random.normal(key, np.shape(self.mean))

    def gradient_bound(self, domain: ConvexSet) -> Any:
        if self.lipschitz is not None:
            return self.lipschitz
        noise = self.scale * (math.sqrt(np.size(self.mean)) + _DEVIATIONS)
        return positive_bound(norm(jnp.asarray(self.mean)) + noise)


@pytree
class Sphere(Independent, AroundMean):
    """Linear losses whose gradients are uniform on the sphere of this `radius` about `mean`."""

    mean: Any
    radius: Any = 1.0

    def __post_init__(self) -> None:
        store(self, mean=checks.point("mean", self.mean))
        store(self, radius=checks.nonnegative("radius", self.radius))

    @property
    def variance(self) -> Any:
        return self.radius * self.radius

    def sample(self, key: Array) -> Array:
        return self.mean + self.radius * direction(key, np.shape(self.mean))

    def gradient_bound(self, domain: ConvexSet) -> Any:
        return positive_bound(norm(jnp.asarray(self.mean)) + self.radius)


def direction(key: Array, shape: tuple[int, ...]) -> Array:
    """A uniform point of the unit sphere."""
    v = jax.random.normal(key, shape)
    return v * lax.rsqrt(jnp.maximum(dot(v, v), jnp.finfo(v.dtype).tiny))
