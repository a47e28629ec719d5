"""Environments that are built on another."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from curvoco.base.pytrees import replaced
from curvoco.sets import ConvexSet

_UNCHANGED = ("flipped", "is_data", "loss_change", "max_rounds", "mean_is_costly", "posterior_mean")
_OF_THE_STATE = (
    "departure",
    "departure_noise",
    "expected_loss",
    "measures",
    "next_features",
    "next_hint",
)
_REBUILDING = ("mirrored", "smoothed")


class Wrapped(NamedTuple):
    inner: Any
    own: Any = ()


class Wrapper:
    """It is `env`, but for what it overrides or withholds. Its state is `Wrapped`."""

    env: Any
    _withheld: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name in self._withheld or name not in (*_UNCHANGED, *_OF_THE_STATE, *_REBUILDING):
            raise AttributeError(f"{type(self).__name__} has no {name}")
        member = getattr(self.env, name)
        if name in _OF_THE_STATE:
            return lambda state, *args: member(state.inner, *args)
        if name in _REBUILDING:
            return lambda *args: (env := member(*args)) and replaced(self, env=env)
        return member

    def init(self, key: Array, domain: ConvexSet) -> Wrapped:
        return Wrapped(self.env.init(key, domain))

    def step(self, state: Wrapped, key: Array, t: Array, decision: Array) -> tuple[Wrapped, Any]:
        inner, z = self.env.step(state.inner, key, t, decision)
        return Wrapped(inner, state.own), z

    def loss(self, x: Array, z: Any) -> Array:
        return self.env.loss(x, z)

    def gradient_bound(self, domain: ConvexSet) -> Any:
        return self.env.gradient_bound(domain)

    def check_game(self, domain: ConvexSet, rounds: int) -> None:
        if hasattr(self.env, "check_game"):
            self.env.check_game(domain, rounds)

    def _own_key(self, key: Array) -> Array:
        """`split` and small indices leave the far end unused, so the inner draws do not change."""
        return jax.random.fold_in(key, np.uint32(2**32 - len(layers(self.env))))


def layers(env: Any) -> list[Any]:
    """An environment, and those within it."""
    return [env, *layers(env.env)] if isinstance(env, Wrapper) else [env]
