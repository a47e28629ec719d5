"""Follow the leader, and the learners that play some other function of the gradients' sum."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.numerics import Sum, dot
from curvoco.base.pytrees import pytree
from curvoco.learners.geometry import ellipsoid, leader
from curvoco.learners.protocol import Problem


class LeaderState(NamedTuple):
    point: Array
    gradients: Sum
    seen: Array


class Follower(abc.ABC):
    @abc.abstractmethod
    def follow(self, point: Array, total: Array, t: Array, problem: Problem) -> Array:
        """The next point, from the last and the sum of `t` gradients."""

    def init(self, problem: Problem) -> LeaderState:
        center = jnp.asarray(problem.domain.center)
        return LeaderState(center, Sum.zeros_like(center), jnp.zeros((), jnp.int32))

    def predict(self, state: LeaderState) -> Array:
        return state.point

    def update(self, state: LeaderState, gradient: Array, problem: Problem) -> LeaderState:
        gradients, t = state.gradients.add(gradient), state.seen + 1
        point = self.follow(state.point, gradients.total, t.astype(gradient.dtype), problem)
        return LeaderState(point, gradients, t)


@pytree
class FTL(Follower):
    """Follow the leader: play the best point for the sum of the gradients so far.

    `x_{t+1}` minimises `<S_t, x>`, and is the centre when that sum is zero. On a set that is
    `(kappa, q)`-uniformly convex in the Euclidean norm,

        Lin <= sum |g_t| (2 |g_t| / (kappa (|S_t| + |S_{t-1}|)))^(1 / (q - 1)).

    So if `q = 2` and `|S_t| >= L t` in every round, the regret is at most
    `2 G^2 (1 + ln T) / (kappa L)` (Huang, Lattimore, György and Szepesvári, 2017, up to the
    constant). Without such a condition it can be linear in `T`.

    Source: the bound was derived, and checked on runs.
    """

    def follow(self, point: Array, total: Array, t: Array, problem: Problem) -> Array:
        return leader(problem.domain, total, self)


@pytree
class FTRL(Follower):
    """Follow the regularised leader, with the squared distance from the centre as regulariser.

    `x_{t+1}` is the projection of `c - R S_t / (G sqrt(2 (t + 1)))`, and `Lin <= R G sqrt(2 T)` on
    any convex losses. It is no baseline for `sqrt(T)` regret on a curved set: once `S_t` grows
    linearly it plays as `FTL` does. `OGD` is that baseline.

    Source: derived and checked against the bound.
    """

    def follow(self, point: Array, total: Array, t: Array, problem: Problem) -> Array:
        domain = problem.domain
        size = domain.circumradius / problem.lipschitz * lax.rsqrt(2 * t + 2)
        return domain.project(domain.center - size * total)


@pytree
class FTSL(Follower):
    """Follow the shrunken leader (Huang, Lattimore, György and Szepesvári, 2017), on ellipsoids.

    With the semi-axes `a` and `z_t = a S_t / (G R)`, `x_{t+1} = c - a z_t / sqrt(|z_t|^2 + t + 3)`.
    On any convex losses `Lin <= G R (sqrt(3) + sum_{t>=2} 1 / sqrt(|z_{t-1}|^2 + t))`, which is at
    most `2 G R sqrt(T)`, and `O(ln T)` if `S_t` grows linearly.

    Source: recalled and checked against the bound. The published version shrinks differently in the
    last round; leaving that out is our choice.
    """

    def follow(self, point: Array, total: Array, t: Array, problem: Problem) -> Array:
        domain = ellipsoid(problem.domain, self)
        z = domain.unit_ball_gradient(total.ravel() * (1 / problem.lipschitz))
        return domain.from_unit_ball(-z * lax.rsqrt(dot(z, z) + t + 3)).reshape(point.shape)


@pytree
class Bayes:
    """The best point for the expected next gradient, given the prior and the gradients so far.

    It minimises `<posterior_mean(S_t, t), x>`. On linear losses drawn from the prior no learner has
    a lower expected pseudo-regret, so it attains the floors of the paper's lower bounds: for
    `BetaCoin(L, k)` that mean is `(S_t / (t + 2 k), -L)`. Elsewhere it has no guarantee.

    The prior is the environment that it plays, unless `prior` names another.

    Source: derived, and checked against the exact floors.
    """

    prior: Any = None

    def __post_init__(self) -> None:
        if self.prior is not None:
            checks.has_members("prior", self.prior, ["posterior_mean"], "envs.BetaCoin(0.5, 16)")

    def init(self, problem: Problem) -> tuple[Sum, Array]:
        return Sum.zeros_like(jnp.asarray(problem.domain.center)), jnp.zeros((), jnp.int32)

    def predict(
        self,
        state: tuple[Sum, Array],
        *,
        problem: Problem,
        posterior_mean: Callable[[Array, Array, Any], Array] | None = None,
    ) -> Array:
        believed = posterior_mean if self.prior is None else self.prior.posterior_mean
        if believed is None:
            raise ValueError(
                "Bayes needs a prior, and this environment has no posterior_mean. Name one, as in "
                "Bayes(prior=envs.BetaCoin(0.5, 16))"
            )
        total, domain = state[0].total, problem.domain
        mean = believed(total, state[1].astype(total.dtype), domain)
        if mean.shape != total.shape:
            raise ValueError(f"Bayes's prior has shape {mean.shape}, but points have {total.shape}")
        return leader(domain, mean, self)

    def update(self, state: Any, gradient: Array, problem: Problem) -> tuple[Sum, Array]:
        return state[0].add(gradient), state[1] + 1
