"""Stochastic losses that an adversary may change, within a budget."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from curvoco.base import checks
from curvoco.base.calculus import has_jumps, is_affine, without_derivative
from curvoco.base.numerics import Sum, dot
from curvoco.base.pytrees import either, is_real, pytree, store
from curvoco.envs.attacks import NAMED, Attack, FlipAttack, Setting
from curvoco.envs.protocol import Linear, any_draw, check_environment, expected_loss, linear_loss
from curvoco.envs.wrapper import Wrapped, Wrapper, layers
from curvoco.sets import ConvexSet
from curvoco.sets.protocol import is_changing, span


class _Account(NamedTuple):
    domain: Any
    key: Array
    spent: Sum
    change: Any  # the last round's: its slope if it is affine, and else the two `z`
    control: "_Control | None"


class _Control(NamedTuple):
    """The part of a change that only undoes the clean draw's noise, and so has mean zero."""

    mean_gradient: Array  # of the clean losses, at the centre
    weight: Array  # 1 if the last round was attacked, which is known before the draw, else 0
    noise: Array


@pytree
class Corrupted(Wrapper):
    """A stochastic environment, with an adversary who may spend `budget` on changing its losses.

    The learner sees and pays the changed loss. A round costs the largest change of the loss over
    the set. That is exact where the change is affine, as for linear losses, and a certified upper
    bound for linear models; other losses are refused. A change that costs more than is left is not
    made.

    `attack` is "flip", "zigzag", "printed", "repaired", an instance of their classes, or a function
    `attack(z, decision, t, remaining) -> z`. `lipschitz` must cover the changed gradients too. For
    the named attacks its default does, and for yours it is that of `env`.
    """

    env: Any
    budget: Any
    attack: Any = "flip"
    lipschitz: Any = None

    _withheld = ("posterior_mean",)

    def __post_init__(self) -> None:
        check_environment(self.env)
        if hasattr(self.env, "departure"):
            raise ValueError("env must be stochastic, but its losses are already being chosen")
        store(self, budget=checks.nonnegative("budget", self.budget))
        store(self, **checks.positive_or_none(self, "lipschitz"))
        if isinstance(self.attack, str):
            store(self, attack=NAMED[checks.one_of("attack", self.attack, NAMED)]())
        elif not isinstance(self.attack, Attack | Partial):
            store(self, attack=Partial(checks.function("attack", self.attack)))

    def __getattr__(self, name: str) -> Any:
        if name == "posterior_mean" and hasattr(self.attack, name):
            believed = self.attack.posterior_mean
            return lambda total, seen, domain: believed(total, seen, self._setting(domain))
        return super().__getattr__(name)

    def check_game(self, domain: ConvexSet, rounds: int) -> None:
        super().check_game(domain, rounds)
        if is_changing(domain) and not isinstance(self.attack, FlipAttack):
            raise ValueError("on a set made from the clean features, the only attack is the flip")
        if isinstance(self.attack, Attack):
            self.attack.check(self.env, domain)

    def init(self, key: Array, domain: ConvexSet) -> Wrapped:
        inner, center = self.env.init(key, domain), jnp.asarray(domain.center)
        z = any_draw(self.env, domain)
        if self._changes_affinely(center, z):
            change: Any = jnp.zeros_like(center)
        elif hasattr(self.env, "loss_change"):
            change = z, z
        else:
            raise ValueError(
                "the cost of corrupting this loss cannot be certified: a change of z does not "
                "change it by an affine function. Use Data with a named loss, or give env a "
                "loss_change"
            )
        spent = Sum.zeros_like(jnp.zeros((), center.dtype))
        account = _Account(domain, self._own_key(key), spent, change, None)
        return Wrapped(inner, account._replace(control=self._make_control(inner, account, z)))

    def step(self, state: Wrapped, key: Array, t: Array, decision: Array) -> tuple[Wrapped, Any]:
        (inner, clean), account = self.env.step(state.inner, key, t, decision), state.own
        clean, setting = jax.tree.map(jnp.asarray, clean), self._setting(account.domain)
        remaining = setting.budget - account.spent.total
        propose = functools.partial(self._propose, inner, account, t, decision)
        z = propose(clean)
        affine = not isinstance(account.change, tuple)
        cost, slope = self._cost(z, clean, account.domain, affine)
        # A budget that is meant to be spent exactly must not fall short by its rounding.
        refused = cost > remaining + 4 * jnp.finfo(decision.dtype).eps * setting.budget
        if control := account.control:
            center = jnp.asarray(account.domain.center)
            mean = clean - (jax.grad(self.loss)(center, clean) - control.mean_gradient)
            noise = control.weight * (slope - (propose(mean) - mean))
            control = control._replace(weight=(~refused).astype(center.dtype), noise=noise)
            account = account._replace(control=control)
        z = either(refused, clean, z)
        spent = account.spent.add(jnp.where(refused, 0, cost))
        change = jnp.where(refused, 0, slope) if affine else (z, clean)
        return Wrapped(inner, account._replace(spent=spent, change=change)), z

    def gradient_bound(self, domain: ConvexSet) -> Any:
        if self.lipschitz is not None:
            return self.lipschitz
        if isinstance(self.attack, Attack):
            return self.attack.gradient_bound(self._setting(domain))
        return self.env.gradient_bound(domain)

    def departure(self, state: Wrapped, notion: str) -> Callable[[Array], Array] | None:
        change = state.own.change
        if notion == "clean":
            return None
        if isinstance(change, tuple):
            return lambda x: self.loss(x, change[0]) - self.loss(x, change[1])
        return lambda x: dot(change, x)

    def departure_noise(self, state: Wrapped) -> Array | None:
        """A part of the last `departure`'s gradient whose mean, given the past, is zero."""
        return state.own.control and state.own.control.noise

    def measures(self, state: Wrapped) -> dict[str, Array]:
        inner = self.env.measures(state.inner) if hasattr(self.env, "measures") else {}
        return inner | {"corruption": jnp.minimum(state.own.spent.total, self.budget)}

    def _setting(self, domain: ConvexSet) -> Setting:
        budget = without_derivative(jnp.asarray(self.budget), "Corrupted.budget", "the losses")
        return Setting(self.env, domain, budget)

    def _propose(self, inner: Any, account: _Account, t: Array, decision: Array, z: Any) -> Any:
        setting = self._setting(account.domain)
        if isinstance(self.attack, Attack):
            return self.attack.propose(z, t, jax.random.fold_in(account.key, t), inner, setting)
        remaining = jnp.maximum(setting.budget - account.spent.total, 0)
        return _in_form_of(z, self.attack(z, decision, t, remaining))

    def _make_control(self, inner: Any, account: _Account, z: Any) -> _Control | None:
        """Only where `z` is a gradient and the attack is affine in it is its mean effect known."""
        center, mean = jnp.asarray(account.domain.center), expected_loss(self.env, inner)
        loss = layers(self.env)[-1].loss
        is_gradient = getattr(loss, "__func__", loss) in (Linear.loss, linear_loss)
        keeps_noise = isinstance(self.attack, FlipAttack) and hasattr(self.env, "flipped")
        if mean is None or keeps_noise or not is_gradient:
            return None
        propose = functools.partial(self._propose, inner, account, jnp.ones((), int), center)
        with contextlib.suppress(ValueError, TypeError):  # an attack need not have a derivative
            if is_affine(propose, z):
                return _Control(
                    jax.grad(mean)(center), jnp.ones((), center.dtype), jnp.zeros_like(center)
                )
        return None

    def _changes_affinely(self, x: Array, z: Any) -> bool:
        if is_affine(self.loss, x, z):
            return True
        if not all(map(is_real, jax.tree.leaves(z))) or has_jumps(lambda z: self.loss(x, z), z):
            return False
        return is_affine(jax.grad(self.loss, 1), x, z)

    def _cost(self, z: Any, clean: Any, domain: ConvexSet, affine: bool) -> tuple[Array, Any]:
        if not affine:
            return self.env.loss_change(z, clean, domain), None
        center = jnp.asarray(domain.center)
        (new, new_slope), (old, old_slope) = (
            jax.value_and_grad(self.loss)(center, one) for one in (z, clean)
        )
        low, high = span(domain, slope := new_slope - old_slope)
        return jnp.maximum(high + (new - old), (old - new) - low), slope


def _in_form_of(clean: Any, z: Any) -> Any:
    try:
        z = jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), clean, z)
    except ValueError as error:
        raise ValueError(f"attack must return a z of the same structure: {error}") from None
    if (shapes := jax.tree.map(jnp.shape, z)) != (expected := jax.tree.map(jnp.shape, clean)):
        raise ValueError(f"attack must return a z of shape {expected}, got {shapes}")
    return z
