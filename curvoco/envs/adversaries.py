"""Losses that are chosen: in advance, in answer to the learner, or by way of a distribution."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import checks
from curvoco.base.numerics import Sum, dot, norm
from curvoco.base.pytrees import STATIC, pytree, store
from curvoco.envs.protocol import Linear, check_shape, linear_loss
from curvoco.sets import ConvexSet


def zigzag(t: Array, like: Array) -> Array:
    """`1/2, -1, +1, -1, ...` in the first coordinate, and 0 in the others."""
    swing = jnp.where(t == 1, 0.5, 2 * (t & 1) - 1).astype(like.dtype)
    return jnp.where(np.arange(like.size).reshape(like.shape) == 0, swing, 0)


@pytree
class Zigzag(Linear):
    """The gradients `(c_t, 0, ..., 0, -drift)` with `c = 1/2, -1, +1, -1, ...`, which fool FTL."""

    drift: Any = 0.0
    dim: int = field(default=2, metadata=STATIC)

    def __post_init__(self) -> None:
        store(self, drift=checks.reals("drift", self.drift, ndim=0))
        store(self, dim=checks.whole("dim", self.dim, 2, checks.MAX_DIM))

    def init(self, key: Array, domain: ConvexSet) -> tuple[()]:
        return ()

    def step(self, state: tuple[()], key: Array, t: Array, decision: Array) -> tuple[Any, Array]:
        return state, jnp.append(zigzag(t, jnp.zeros(self.dim - 1)), -self.drift)

    def gradient_bound(self, domain: ConvexSet) -> Array:
        return jnp.hypot(1, self.drift)


@pytree
class Contrarian(Linear):
    """Linear losses that point from the centre to the decision, with norm `lipschitz`.

    At the centre itself the gradient is along the first coordinate.
    """

    lipschitz: Any = 1.0

    def __post_init__(self) -> None:
        store(self, lipschitz=checks.positive("lipschitz", self.lipschitz))

    def init(self, key: Array, domain: ConvexSet) -> Array:
        return jnp.asarray(domain.center)

    def step(self, state: Array, key: Array, t: Array, decision: Array) -> tuple[Array, Array]:
        away = decision - state
        length, first = norm(away), np.arange(away.size).reshape(away.shape) == 0
        way = jnp.where(length == 0, first, away / jnp.where(length == 0, 1, length))
        return state, self.lipschitz * way

    def gradient_bound(self, domain: ConvexSet) -> Any:
        return self.lipschitz


class _Choosing:
    """A user's function of whichever of `decision`, `t`, `key` and `memory` it names."""

    choose: Callable[..., Any]
    lipschitz: Any
    memory: Any

    def gradient_bound(self, domain: ConvexSet) -> Any:
        return self.lipschitz

    def _check_choice(self) -> None:
        checks.function("choose", self.choose)
        store(self, lipschitz=checks.positive("lipschitz", self.lipschitz))
        if ("memory" in self._named()) != (self.memory is not None):
            raise ValueError("choose must have a parameter memory if, and only if, memory is given")
        if isinstance(self.memory, list):  # of numbers, which would otherwise be so many leaves
            store(self, memory=checks.reals("memory", self.memory))
        store(self, memory=checks.convert_leaves("memory", self.memory))

    def _named(self) -> list[str]:
        offered, parameters = ("decision", "t", "key", "memory"), inspect.signature(self.choose)
        for name, parameter in parameters.parameters.items():
            if name not in offered and parameter.default is parameter.empty:
                raise TypeError(
                    f"choose has the parameter {name}. It may name: {', '.join(offered)}"
                )
        return [name for name in offered if name in parameters.parameters]

    def _chosen(self, **offered: Any) -> tuple[Any, Any]:
        """The choice, and the next memory."""
        answer = self.choose(**{name: offered[name] for name in self._named()})
        if self.memory is None:
            return answer, None
        if not isinstance(answer, tuple) or len(answer) != 2:
            raise TypeError("with a memory, choose must return its choice and the next memory")
        return answer


@pytree
class Adversary(_Choosing):
    """Your own adversary: each round's loss is `loss(x, z)`, by default `<z, x>`, for its `z`.

    `choose` gives `z`. Its parameters are any of `decision` (this round's), `t`, `key` and
    `memory`. With `memory`, which starts as given here, it returns `z` and the next memory.

    >>> env = Adversary(lambda decision: jnp.sign(decision), lipschitz=2**0.5)
    """

    choose: Callable[..., Any] = field(metadata=STATIC)
    loss: Any = field(default=None, metadata=STATIC)
    _: KW_ONLY
    lipschitz: Any
    memory: Any = None

    def __post_init__(self) -> None:
        self._check_choice()
        store(self, loss=linear_loss if self.loss is None else checks.function("loss", self.loss))

    def init(self, key: Array, domain: ConvexSet) -> Any:
        return self.memory

    def step(self, state: Any, key: Array, t: Array, decision: Array) -> tuple[Any, Any]:
        z, memory = self._chosen(decision=decision, t=t, key=key, memory=state)
        return memory, jnp.asarray(z) if self.loss is linear_loss else z


class SEAState(NamedTuple):
    memory: Any
    mean: Array  # of the last round's gradient
    variance: Sum
    drift: Sum


@pytree
class SEA(_Choosing, Linear):
    """The stochastically extended adversary, who chooses each round's distribution of gradients.

    `choose` is as for `Adversary`, but gives a `Gaussian`, a `Sphere` or `IndependentCoins`, or
    anything with `mean`, `variance` and `sample(key)`. A result has the sum of the variances
    `E |g_t - mean_t|^2` as `variance`, and that of `|mean_t - mean_{t-1}|^2` as `drift`.
    """

    choose: Callable[..., Any] = field(metadata=STATIC)
    _: KW_ONLY
    lipschitz: Any
    memory: Any = None

    def __post_init__(self) -> None:
        self._check_choice()

    def init(self, key: Array, domain: ConvexSet) -> SEAState:
        zero = Sum.zeros_like(jnp.zeros(()))
        return SEAState(self.memory, jnp.zeros(np.shape(domain.center)), zero, zero)

    def step(self, state: SEAState, key: Array, t: Array, decision: Array) -> tuple[Any, Array]:
        own, drawn = (jax.random.fold_in(key, i) for i in range(2))
        law, memory = self._chosen(decision=decision, t=t, key=own, memory=state.memory)
        members = ["mean", "variance", "sample"]
        checks.has_members("the choice of an SEA", law, members, "envs.Sphere([0.0, 1.0])")
        mean = jnp.asarray(law.mean, decision.dtype)
        check_shape("the mean", mean, decision)
        moved = jnp.where(t > 1, dot(mean - state.mean, mean - state.mean), 0)
        later = SEAState(memory, mean, state.variance.add(law.variance), state.drift.add(moved))
        return later, law.sample(drawn)

    def expected_loss(self, state: SEAState) -> Callable[[Array], Array]:
        return lambda x: jnp.zeros((), x.dtype)

    def departure(self, state: SEAState, notion: str) -> Callable[[Array], Array]:
        return lambda x: dot(state.mean, x)

    def measures(self, state: SEAState) -> dict[str, Array]:
        return {"variance": state.variance.total, "drift": state.drift.total}
