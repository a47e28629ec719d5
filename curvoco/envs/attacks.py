"""Ways to spend a budget of corruption."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import checks
from curvoco.base.calculus import is_affine
from curvoco.base.numerics import norm
from curvoco.base.pytrees import cast, either, pytree, store
from curvoco.envs.adversaries import zigzag
from curvoco.envs.coins import BetaCoin, Coin, HiddenSign
from curvoco.envs.protocol import Linear, any_draw, linear_loss
from curvoco.envs.wrapper import layers
from curvoco.sets import ConvexSet, Ellipsoid


class Setting(NamedTuple):
    """What an attack knows from the start."""

    env: Any
    domain: Any
    budget: Array


class Attack(abc.ABC):
    @abc.abstractmethod
    def propose(self, z: Any, t: Array, key: Array, state: Any, setting: Setting) -> Any:
        """What to put in place of the clean `z`, given the clean environment's state."""

    def check(self, env: Any, domain: ConvexSet) -> None:
        return

    def gradient_bound(self, setting: Setting) -> Any:
        return setting.env.gradient_bound(setting.domain)


class _Opening(Attack):
    """It lasts for the first `rounds` rounds, or else for as long as the budget does."""

    rounds: Any

    def __post_init__(self) -> None:
        if self.rounds is not None and not checks.is_traced(self.rounds):
            store(self, rounds=np.int32(checks.whole("rounds", self.rounds, 0, 2**31 - 1)))

    def _while_it_lasts(self, t: Array, attacked: Any, z: Any) -> Any:
        if self.rounds is None:
            return attacked
        return either(t <= self.rounds, attacked, z)


@pytree
class FlipAttack(_Opening):
    """Reverse the signal: a coin's drift, a model's target, or else all of `z`."""

    rounds: Any = None

    def propose(self, z: Any, t: Array, key: Array, state: Any, setting: Setting) -> Any:
        env = setting.env
        if not (hasattr(env, "flipped") or hasattr(z, "shape")):
            raise ValueError("z has several parts, so no plain sign to flip. Give your own attack")
        return self._while_it_lasts(t, env.flipped(z) if hasattr(env, "flipped") else -z, z)

    def gradient_bound(self, setting: Setting) -> Any:
        bound, (env, domain, _) = super().gradient_bound(setting), setting
        if hasattr(env, "mirrored"):
            return jnp.maximum(bound, env.mirrored().gradient_bound(domain))
        inner, center = layers(env)[-1], jnp.asarray(domain.center)
        if hasattr(env, "flipped") or _is_gradient_z(inner):
            return bound
        zero = any_draw(inner, domain)

        def compute_gradient(z: Any, x: Array) -> Array:
            return jax.grad(inner.loss)(x, z)

        if not (is_affine(inner.loss, center, zero) and is_affine(compute_gradient, zero, center)):
            raise ValueError("Corrupted needs lipschitz here: a flip may steepen a curved loss")
        return bound + 2 * norm(compute_gradient(zero, center))  # g(-z) = 2 g(0) - g(z)


@pytree
class ZigzagAttack(_Opening):
    """Put the gradients of `Zigzag(drift=0)` in place of the clean ones."""

    rounds: Any = None

    def propose(self, z: Any, t: Array, key: Array, state: Any, setting: Setting) -> Any:
        return self._while_it_lasts(t, _replace_by_zigzag(z, t, setting.domain), z)

    def gradient_bound(self, setting: Setting) -> Any:
        # A wrapper's bound is that of the gradients within it, plus what it adds to them.
        bound, inner = super().gradient_bound(setting), layers(setting.env)[-1]
        domain, inner_bound = setting.domain, inner.gradient_bound(setting.domain)
        if _is_gradient_z(inner):
            return bound + jnp.maximum(1 - inner_bound, 0)
        key, center, ts = jax.random.key(0), jnp.asarray(domain.center), jnp.arange(1, 4)
        z = cast(inner.step(inner.init(key, domain), key, ts[0], center)[1], float)
        attacked = jax.vmap(lambda t: _replace_by_zigzag(z, t, domain))(ts)
        gradients = jax.vmap(jax.grad(inner.loss), (None, 0))(center, attacked)
        if is_affine(inner.loss, center, z):
            return bound + jnp.maximum(jnp.max(jax.vmap(norm)(gradients)) - inner_bound, 0)
        if hasattr(inner, "loss_change"):
            raise ValueError("Corrupted needs lipschitz here: the zigzag may steepen a curved loss")
        # Corrupted accepts only an affine change here, which shifts the gradient equally at every
        # point. The bound holds for the clean draw z, so that shift is all that it must grow by.
        return bound + jnp.max(jax.vmap(norm)(gradients - jax.grad(inner.loss)(center, z)))


def _is_gradient_z(env: Any) -> bool:
    return getattr(env.loss, "__func__", env.loss) in (Linear.loss, linear_loss)


def _replace_by_zigzag(z: Any, t: Array, domain: ConvexSet) -> Array:
    if not hasattr(z, "shape") or z.shape != np.shape(domain.center):
        raise ValueError("the zigzag attack needs an environment whose z is a gradient")
    return zigzag(t, z)


class _Theorem7(Attack):
    """On the ellipse with semi-axes `(1, lambda)`, for a drift `L` and `epsilon = lambda L`."""

    _plays: tuple[type, ...]

    def check(self, env: Any, domain: ConvexSet) -> None:
        name, kinds = type(self).__name__, " or ".join(kind.__name__ for kind in self._plays)
        if not isinstance(env, self._plays):
            raise ValueError(f"{name} corrupts a {kinds}, not a {type(env).__name__}")
        if not (isinstance(domain, Ellipsoid) and domain.shape == (2,) and domain.rotation is None):
            raise ValueError(f"{name} is defined on an Ellipsoid([1, lambda])")
        first, drift = domain.semi_axes[0], vars(env)["drift"]
        checks.require(f"the first semi-axis, for {name},", first, first == 1, "1")
        checks.require(f"drift, for {name},", drift, drift > 0, "positive")

    def _epsilon(self, setting: Setting) -> Array:
        return setting.domain.semi_axes[1] * setting.env.drift


def _nearly(ratio: Array, side: int) -> Array:
    """Just to one side, so that rounding cannot move a whole number past itself."""
    return ratio * (1 + side * 4 * jnp.finfo(ratio.dtype).eps)


@pytree
class PrintedAttack(_Theorem7):
    """The construction that the paper prints for Theorem 7, on a `BetaCoin`.

    For the first `ceil(C / epsilon)` rounds the drift is `sqrt(epsilon / C) / lambda`. It does not
    force the regret that is claimed: the least possible regret falls as `C` grows.
    """

    _plays = (BetaCoin, Coin)

    def propose(self, z: Array, t: Array, key: Any, state: Any, setting: Setting) -> Array:
        lasting = t <= jnp.ceil(_nearly(setting.budget / self._epsilon(setting), -1))
        return jnp.stack([z[0], jnp.where(lasting, -self._drift(setting), z[1])])

    def posterior_mean(self, total: Array, seen: Array, setting: Setting) -> Array:
        clean = setting.env.posterior_mean(total, seen, setting.domain)
        return self.propose(clean, seen + 1, None, None, setting)

    def gradient_bound(self, setting: Setting) -> Any:
        return jnp.maximum(super().gradient_bound(setting), jnp.hypot(1, self._drift(setting)))

    def _drift(self, setting: Setting) -> Array:
        epsilon, budget = self._epsilon(setting), setting.budget
        return (
            jnp.sqrt(epsilon / jnp.where(budget > 0, budget, jnp.inf)) / setting.domain.semi_axes[1]
        )


@pytree
class RepairedAttack(_Theorem7):
    """A construction that does force regret `0.19 sqrt(C / epsilon)`, on `HiddenSign(L, epsilon)`.

    For the first `tau = floor(C / (2 epsilon))` rounds it shrinks the whole mean gradient by
    `s = min(1, 1 / (epsilon sqrt(tau)))`: it lowers the drift, and flips a few coins. The best
    point never moves. Its `posterior_mean` is exact for those rounds, and close after them.
    """

    _plays = (HiddenSign,)

    def propose(self, z: Array, t: Array, key: Array, state: Any, setting: Setting) -> Array:
        share, bias = self._share(t, setting), setting.env.bias
        favoured = z[0] * (state.p - 0.5) > 0
        turned = favoured & jax.random.bernoulli(key, (1 - share) * bias / (1 + bias))
        return jnp.stack([jnp.where(turned, -z[0], z[0]), share * z[1]])

    def posterior_mean(self, total: Array, seen: Array, setting: Setting) -> Array:
        # The mean share so far can be read off the drifts that were seen.
        env = setting.env
        earlier = jnp.where(seen > 0, -total[1] / (env.drift * jnp.maximum(seen, 1)), 1)
        return self._share(seen + 1, setting) * env.believed_mean(total, earlier)

    def _share(self, t: Array, setting: Setting) -> Array:
        epsilon = self._epsilon(setting)
        rounds = jnp.floor(_nearly(setting.budget / (2 * epsilon), 1))
        return jnp.where(t <= rounds, jnp.minimum(1, 1 / (epsilon * jnp.sqrt(rounds))), 1)


NAMED = {
    "flip": FlipAttack,
    "zigzag": ZigzagAttack,
    "printed": PrintedAttack,
    "repaired": RepairedAttack,
}
