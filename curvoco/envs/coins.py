"""The paper's standard instance: coin flips across, and a steady drift along the last axis."""

from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base import checks
from curvoco.base.calculus import without_derivative
from curvoco.base.numerics import norm
from curvoco.base.pytrees import STATIC, pytree, store
from curvoco.envs.protocol import AroundMean, Linear, linear_loss, positive_bound
from curvoco.sets import ConvexSet

_FLIPS_PER_WORD = 32


class CoinState(NamedTuple):
    p: Array
    words: Array  # uint32 [dim - 1]: each coin's flips for 32 rounds, one to a bit
    used: Array  # how many bits have been played, of these words and of earlier ones


class _Coins(Linear):
    """What both coin environments do once `p` is fixed."""

    drift: Any
    dim: int

    def step(
        self, state: CoinState, key: Array, t: Array, decision: Array
    ) -> tuple[CoinState, Array]:
        words, used, signs = _deal(state, key)
        return CoinState(state.p, words, used), self._gradient(signs)

    def expected_loss(self, state: CoinState) -> Callable[[Array], Array]:
        return lambda x: linear_loss(x, self._gradient(jnp.full(self.dim - 1, 2 * state.p - 1)))

    def gradient_bound(self, domain: ConvexSet) -> Array:
        return positive_bound(norm(self._gradient(jnp.ones(self.dim - 1))))

    def flipped(self, z: Array) -> Array:
        return jnp.append(z[:-1], -z[-1])

    def _start(self, p: Array) -> CoinState:
        return CoinState(p, jnp.zeros(self.dim - 1, jnp.uint32), jnp.zeros((), jnp.uint32))

    def _gradient(self, signs: Array) -> Array:
        return jnp.append(signs, -jnp.asarray(self.drift, signs.dtype))

    def _check_drift_and_dim(self) -> None:
        store(self, drift=checks.reals("drift", self.drift, ndim=0))
        store(self, dim=checks.whole("dim", self.dim, 1, checks.MAX_DIM))


@pytree
class Coin(_Coins):
    """Linear losses with gradients `(+-1, ..., +-1, -drift)`: each sign is + with probability `p`.

    The signs are independent over coordinates and rounds.
    """

    drift: Any
    p: Any = 0.5
    dim: int = field(default=2, metadata=STATIC)

    def __post_init__(self) -> None:
        self._check_drift_and_dim()
        store(self, p=checks.probability("p", self.p))

    def init(self, key: Array, domain: ConvexSet) -> CoinState:
        return self._start(without_derivative(jnp.asarray(self.p), "Coin.p"))

    def posterior_mean(self, total: Array, seen: Array, domain: ConvexSet) -> Array:
        return self._gradient(jnp.full(self.dim - 1, 2 * self.p - 1, total.dtype))


@pytree
class BetaCoin(_Coins):
    """`Coin` with `p` drawn once per trajectory from Beta(k, k): the paper's lower bound.

    Pseudo-regret is taken given `p`, against the best point for that `p`.
    """

    drift: Any
    k: Any
    dim: int = field(default=2, metadata=STATIC)

    def __post_init__(self) -> None:
        self._check_drift_and_dim()
        store(self, k=checks.positive("k", self.k))

    def init(self, key: Array, domain: ConvexSet) -> CoinState:
        k = without_derivative(jnp.asarray(self.k), "BetaCoin.k")
        return self._start(jax.random.beta(key, k, k, dtype=k.dtype))

    def posterior_mean(self, total: Array, seen: Array, domain: ConvexSet) -> Array:
        """Each round shows `dim - 1` flips of the one coin."""
        flips = seen * (self.dim - 1) + 2 * self.k
        return self._gradient(jnp.full(self.dim - 1, jnp.sum(total[:-1]) / flips))


@pytree
class HiddenSign(_Coins):
    """`Coin` in the plane, with mean `+bias` or `-bias`, by a fair sign drawn once per trajectory.

    It is the clean part of the repaired Theorem 7. Pseudo-regret is taken given that sign.
    """

    drift: Any
    bias: Any

    dim = 2

    def __post_init__(self) -> None:
        store(self, drift=checks.reals("drift", self.drift, ndim=0))
        store(self, bias=checks.probability("bias", self.bias))

    def init(self, key: Array, domain: ConvexSet) -> CoinState:
        bias = without_derivative(jnp.asarray(self.bias), "HiddenSign.bias")
        heads = jax.random.bits(key, (), np.uint32) & 1 == 1
        return self._start((1 + jnp.where(heads, bias, -bias)) / 2)

    def posterior_mean(self, total: Array, seen: Array, domain: ConvexSet) -> Array:
        return self.believed_mean(total, 1.0)

    def believed_mean(self, total: Array, share: Any) -> Array:
        """After flips that had this share of the bias."""
        evidence = jnp.where(total[:1] == 0, 0, total[:1] * jnp.arctanh(share * self.bias))
        return self._gradient(self.bias * jnp.tanh(evidence))


@pytree
class IndependentCoins(AroundMean):
    """Linear losses whose gradients have independent entries of -1 and +1, with this `mean`."""

    mean: Any

    def __post_init__(self) -> None:
        mean = checks.reals("mean", self.mean, ndim=1)
        checks.require("mean", mean, abs(mean) <= 1, "between -1 and 1")
        store(self, mean=mean)

    @property
    def variance(self) -> Any:
        return (1 - self.mean * self.mean).sum()

    def init(self, key: Array, domain: ConvexSet) -> CoinState:
        mean = without_derivative(jnp.asarray(self.mean), "IndependentCoins.mean")
        return CoinState(
            (1 + mean) / 2, jnp.zeros(len(mean), jnp.uint32), jnp.zeros((), jnp.uint32)
        )

    def step(self, state: CoinState, key: Array, t: Array, decision: Array) -> tuple[Any, Array]:
        words, used, signs = _deal(state, key)
        return CoinState(state.p, words, used), signs

    def sample(self, key: Array) -> Array:
        mean = without_derivative(jnp.asarray(self.mean), "IndependentCoins.mean")
        return jnp.where(jax.random.bernoulli(key, (1 + mean) / 2), 1, -1).astype(mean.dtype)

    def gradient_bound(self, domain: ConvexSet) -> float:
        return len(self.mean) ** 0.5


@jax.jit
def _deal(state: CoinState, key: Array) -> tuple[Array, Array, Array]:
    """Play the next bit of each word, after flipping new words if these are spent."""
    p, words, used = state
    bit = used % _FLIPS_PER_WORD
    words = lax.cond(bit == 0, lambda: _flip_words(key, p, words.size), lambda: words)
    heads = (words >> bit) & 1 == 1
    return words, used + 1, jnp.where(heads, 1.0, -1.0).astype(p.dtype)


def _flip_words(key: Array, p: Array, count: int) -> Array:
    """Words whose bits are independent, and each 1 with probability exactly `p`.

    Every bit position compares a uniform number of its own with `p`, one binary digit at a time,
    and is settled at the first digit where they differ. A fair coin needs one random bit a flip.
    """

    def unsettled(search: tuple[Array, ...]) -> Array:
        _, rest, _, tied = search
        return jnp.any((rest > 0) & (tied != 0))

    def compare_two_digits(search: tuple[Array, ...]) -> Any:
        index, rest, heads, tied = search
        # A folded key is a whole Threefry block: two random words for one hash.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, index + np.arange(count, dtype="u4"))
        for digits in jax.random.key_data(keys).T[:2]:
            one = rest >= 0.5
            heads = jnp.where(one, heads | (tied & ~digits), heads)
            tied = tied & jnp.where(one, digits, ~digits)
            rest = jnp.where(one, 2 * rest - 1, 2 * rest)
        return index + count, rest, heads, tied

    none = jnp.zeros(count, jnp.uint32)
    return lax.while_loop(unsettled, compare_two_digits, (jnp.uint32(0), p, none, ~none))[2]
