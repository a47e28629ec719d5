"""What several learners ask of a set."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from curvoco.base.calculus import declare_jump, without_derivative
from curvoco.base.metrics import Metric
from curvoco.base.numerics import norm
from curvoco.base.pytrees import pytree, replaced
from curvoco.sets import Ball, Box, ConvexSet, Ellipsoid, LpBall
from curvoco.sets.ellipsoids import Ellipsoidal
from curvoco.sets.lp_ball import NormBall
from curvoco.sets.protocol import span, tilting


def length_unit(domain: Any) -> Array:
    """The diameter, or 1 for a set of one point."""
    return jnp.where(domain.diameter > 0, domain.diameter, 1)


def project_in(domain: Any, y: Array, metric: Metric) -> Array:
    return domain.project(y, metric if isinstance(domain, ConvexSet | _Shrunk) else metric.dense())


def leader(domain: Any, gradient: Array, learner: Any) -> Array:
    """`minimize_linear`, which refuses a derivative that would miss its jumps."""
    # In one dimension the ends of even a ball are flat faces.
    if getattr(domain, "uniform_convexity", None) is None or gradient.size == 1:
        kind = type(learner).__name__
        name = f"{kind}'s losses on a set that may have a flat face"
        gradient = without_derivative(gradient, name, "its decisions")
        for name, value in tilting(getattr(domain, "whole", domain)).items():
            without_derivative(value, f"{name}, which may tilt a face", f"{kind}'s decisions")
    return domain.minimize_linear(gradient)


def outward(domain: Any, y: Array) -> tuple[Array, Array]:
    """The projection of `y`, and the unit normal there, or 0 where that would be mere rounding."""
    x, unit = domain.project(y), length_unit(domain)
    distance, size = norm(y - x), unit + norm(jnp.asarray(domain.center))
    with declare_jump("the learner's surrogate gradient jumps as its inner point leaves the set"):
        outside = distance > jnp.maximum(1e-12 * unit, 64 * jnp.finfo(y.dtype).eps * size)
    return x, jnp.where(outside, (y - x) / jnp.where(outside, distance, 1), 0)


def simplest(domain: Any) -> Any:
    return domain.simplest() if isinstance(domain, NormBall) else domain


def ellipsoid(domain: Any, learner: Any) -> Ellipsoidal:
    """The set, for a learner that has no form for other kinds. Its points are vectors."""
    if isinstance(found := simplest(domain), Ellipsoidal):
        return found
    raise ValueError(
        f"{type(learner).__name__} is defined only on balls and ellipsoids, and this "
        f"{type(getattr(domain, 'whole', domain)).__name__} is not given as one"
    )


def unit_set(domain: Any) -> Any:
    """The set of `(x - center) / diameter`, in a form of its own where it has a cheap one."""
    center, unit = jnp.asarray(domain.center), length_unit(domain)
    plain = simplest(domain) if isinstance(domain, LpBall) else domain
    if type(plain) is Ball:
        return replaced(plain, radius=jnp.full_like(unit, 0.5), center=None)
    if type(plain) is Ellipsoid:
        return replaced(plain, semi_axes=plain.semi_axes / unit, center=None)
    if type(plain) is Box:
        half = (plain.upper - center) / unit
        return replaced(plain, lower=-half, upper=half)
    return _Shrunk(domain, center, unit)


@pytree
class _Shrunk:
    whole: Any
    origin: Array
    unit: Array

    @property
    def center(self) -> Array:
        return jnp.zeros_like(self.origin)

    @property
    def diameter(self) -> Array:
        return jnp.ones_like(self.unit)

    @property
    def circumradius(self) -> Array:
        return self.whole.circumradius / self.unit

    @property
    def uniform_convexity(self) -> Any:
        own = getattr(self.whole, "uniform_convexity", None)
        return own and own._replace(kappa=own.kappa * self.unit ** (own.q - 1))

    def project(self, y: Array, metric: Any = None) -> Array:
        y = self.origin + self.unit * y
        if isinstance(metric, Metric):
            return self._shrunk(project_in(self.whole, y, metric))
        return self._shrunk(
            self.whole.project(y) if metric is None else self.whole.project(y, metric)
        )

    def minimize_linear(self, g: Array) -> Array:
        return self._shrunk(self.whole.minimize_linear(g))

    def support(self, g: Array) -> Array:
        return span(self, g)[1]

    def contains(self, x: Array) -> Array:
        return self.whole.contains(self.origin + self.unit * x)

    def bounding_box(self) -> tuple[Array, ...]:
        return tuple(map(self._shrunk, self.whole.bounding_box()))

    def _shrunk(self, x: Array) -> Array:
        # Times a rounded reciprocal, as XLA would have it, a point would creep round after round.
        return (x - self.origin) / lax.optimization_barrier(jnp.full_like(x, self.unit))
