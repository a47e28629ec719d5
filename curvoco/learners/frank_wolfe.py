"""Learning without projections."""

from dataclasses import field

import jax.numpy as jnp
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.numerics import dot
from curvoco.base.pytrees import STATIC, pytree, store
from curvoco.learners.geometry import leader, length_unit
from curvoco.learners.leader import Follower
from curvoco.learners.protocol import Problem


@pytree
class OFW(Follower):
    """Online Frank-Wolfe (Hazan and Kale, 2012): one linear minimisation a round, no projection.

    With `q = eta S_t + 2 (x_t - c)`, it moves the share `s` of the way to the minimiser of
    `<q, x>`. `eta = D / (2 G T^(3/4))` and `s = min(1, 2 / sqrt(t))`, and `Lin <= 8 G D T^(3/4)`.

    With `line_search` (Wan and Zhang, 2021), `eta = D / (2 G (T + 2)^(2/3))`, and `s` minimises
    `eta <S_t, x> + |x - c|^2` on that segment. On a `kappa`-strongly convex set,
    `Lin <= 2.75 G sqrt(C) (T + 2)^(2/3)` for `C = max(4 D^2, 4096 / (3 kappa^2))`. This form
    amplifies rounding, so single runs may part between engines or dtypes while their means agree.

    Source: both were recalled and checked against these bounds, without the authors' text.
    """

    line_search: bool = field(default=False, metadata=STATIC)

    def __post_init__(self) -> None:
        store(self, line_search=checks.flag("line_search", self.line_search))

    def follow(self, point: Array, total: Array, t: Array, problem: Problem) -> Array:
        domain, rounds, shrink = problem.domain, problem.rounds, 1 / length_unit(problem.domain)
        rate = 0.5 / ((rounds + 2) ** (2 / 3) if self.line_search else rounds**0.75)
        slope = total * (rate / problem.lipschitz) + (point - domain.center) * (2 * shrink)
        way = leader(domain, slope, self) - point
        if not self.line_search:
            return point + jnp.minimum(1, 2 * lax.rsqrt(t)) * way
        square = dot(way * shrink, way * shrink)
        share = -dot(slope, way * shrink) / jnp.where(square > 0, 2 * square, 1)
        return point + jnp.clip(share, 0, 1) * way
