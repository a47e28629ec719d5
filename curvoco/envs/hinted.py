"""Hints about the coming gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import checks
from curvoco.base.calculus import without_derivative
from curvoco.base.numerics import norm
from curvoco.base.pytrees import pytree, store
from curvoco.envs.protocol import check_environment
from curvoco.envs.wrapper import Wrapped, Wrapper
from curvoco.sets import ConvexSet


@pytree
class Hinted(Wrapper):
    """Any environment, with a hint before each round for the learners that take one.

    The hint is the direction of the coming gradient, as it would be if the centre were played.
    `hints` may replace it, by one vector for every round or by a row for each. In each round, with
    probability `bad_share`, it points the opposite way. The losses and their draws do not change.
    """

    env: Any
    bad_share: Any = 0.0
    hints: Any = None

    def __post_init__(self) -> None:
        check_environment(self.env)
        store(self, bad_share=checks.probability("bad_share", self.bad_share))
        if self.hints is not None:
            store(self, hints=checks.reals("hints", self.hints))

    def init(self, key: Array, domain: ConvexSet) -> Wrapped:
        return Wrapped(self.env.init(key, domain), (jnp.asarray(domain.center), self._own_key(key)))

    def next_hint(self, state: Wrapped, key: Array, t: Array) -> Array:
        share = without_derivative(jnp.asarray(self.bad_share), "Hinted.bad_share")
        bad = jax.random.bernoulli(jax.random.fold_in(state.own[1], t), share)
        return jnp.where(bad, -1, 1) * self._good_hint(state, key, t)

    def check_game(self, domain: ConvexSet, rounds: int) -> None:
        super().check_game(domain, rounds)
        if self.hints is None:
            return
        shape, given = np.shape(domain.center), np.shape(self.hints)
        if given != shape and not (given[1:] == shape and given[0] >= rounds):
            raise ValueError(
                f"hints must have the shape {shape} of a point, or such a row for each of the "
                f"{rounds} rounds, got shape {given}"
            )

    def _good_hint(self, state: Wrapped, key: Array, t: Array) -> Array:
        center = state.own[0]
        if self.hints is not None:
            hints = jnp.asarray(self.hints)
            return hints if hints.shape == center.shape else hints[t - 1]
        g = jax.grad(self.loss)(center, self.env.step(state.inner, key, t, center)[1])
        length = norm(g)
        return g / jnp.where(length > 0, length, 1)
