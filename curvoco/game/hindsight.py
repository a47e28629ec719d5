"""What is kept of the past losses, to find their best point later. It is as little as will do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvoco.base.calculus import depends_on, is_affine
from curvoco.base.loop_guards import guard_function
from curvoco.base.numerics import Sum, dot, matvec
from curvoco.base.pytrees import is_built_in
from curvoco.game.solver import Objective, Solution, Term, minimize

_SQUARED_UP_TO = 128  # dimensions: past this, drawing the losses again is cheaper than a matrix
_ONE_BY_ONE_UP_TO = 4  # dimensions: the fast engines then go through the rounds themselves
_CHUNK, _ROUNDS_FOR_A_HESSIAN = 256, 4096


class Played(NamedTuple):
    """A trajectory so far."""

    env: Any
    domain: Any
    lipschitz: Array
    rounds: Array
    horizon: int
    alone: bool  # not one of many, and open to derivatives


class Slopes(NamedTuple):
    """Of linear losses, the sum of the gradients."""

    gradients: Sum

    def add(self, loss: Callable[[Array], Array], anchor: Array, z: Any, t: Array) -> "Slopes":
        return Slopes(self.gradients.add(jax.grad(loss)(anchor)))

    def least(self, played: Played, anchor: Array) -> Solution:
        """Its value is the least total loss, less that of `anchor`."""
        total, domain = self.gradients.total, played.domain
        # The leader's own motion does not count in a derivative (Danskin).
        point = domain.minimize_linear(lax.stop_gradient(total))
        return Solution(point, dot(total, point - anchor), None)


class Bowl(NamedTuple):
    """Of quadratic losses, the sums of the gradients at the anchor and of the Hessians."""

    gradients: Sum
    hessians: Sum

    def add(self, loss: Callable[[Array], Array], anchor: Array, z: Any, t: Array) -> "Bowl":
        hessian = jax.hessian(loss)(anchor).reshape(anchor.size, -1)
        return Bowl(self.gradients.add(jax.grad(loss)(anchor)), self.hessians.add(hessian))

    def least(self, played: Played, anchor: Array) -> Solution:
        def total(_: Any, x: Array) -> Array:
            away = (x - anchor).ravel()
            return dot(away, self.gradients.total.ravel() + matvec(self.hessians.total, away) / 2)

        terms = played.rounds.astype(played.lipschitz.dtype)
        objective = Objective(
            lambda measure, _: measure(total), None, terms, played.lipschitz, played.alone, True
        )
        found = minimize(objective, played.domain)
        return found._replace(value=total(None, found.point))


class Replay(NamedTuple):
    """Of draws that depend on neither the learner nor each other, only how to make them again."""

    first_state: Any
    key: Array

    def add(self, loss: Any, anchor: Array, z: Any, t: Array) -> "Replay":
        return self

    def least(self, played: Played, anchor: Array) -> Solution:
        def draw(t: Array) -> Any:
            key = jax.random.fold_in(self.key, t)
            return played.env.step(self.first_state, key, t.astype(int), anchor)[1]

        return _least(draw, 1 if anchor.size <= _ONE_BY_ONE_UP_TO else _CHUNK, played, anchor)


class Record(NamedTuple):
    """Of any others, every `z`."""

    draws: Any

    def add(self, loss: Any, anchor: Array, z: Any, t: Array) -> "Record":
        return Record(jax.tree.map(lambda kept, new: kept.at[t - 1].set(new), self.draws, z))

    def least(self, played: Played, anchor: Array) -> Solution:
        def draw(t: Array) -> Any:
            return jax.tree.map(lambda kept: kept[t - 1], self.draws)

        return _least(draw, _CHUNK, played, anchor)


type Past = Slopes | Bowl | Replay | Record


def no_past(env: Any, state: Any, key: Array, z: Any, center: Array, horizon: int) -> Past:
    """Before round 1. `key` is that of the rounds, and `z` is any draw."""
    none = Sum.zeros_like(center)
    if is_affine(env.loss, center, z):
        return Slopes(none)
    replayable = _is_replayable(env, state, key, center)
    largest = _SQUARED_UP_TO if replayable else max(_SQUARED_UP_TO, horizon)
    if center.size <= largest and is_affine(jax.grad(env.loss), center, z):
        return Bowl(none, Sum.zeros_like(jnp.eye(center.size, dtype=center.dtype)))
    if replayable:
        return Replay(state, key)
    return Record(jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (horizon, *jnp.shape(leaf))), z))


def _is_replayable(env: Any, state: Any, key: Array, center: Array) -> bool:
    unchanged = []

    def draw(decision: Array, state: Any, t: Array) -> Any:
        later, z = env.step(state, key, t, decision)
        leaves = map(jax.tree.leaves, (state, later))
        unchanged.append(all(old is new for old, new in zip(*leaves, strict=False)))
        return z

    return not depends_on(draw, center, state, jnp.ones((), int)) and all(unchanged)


def _least(draw: Callable[[Array], Any], chunk: int, played: Played, anchor: Array) -> Solution:
    rounds = jnp.maximum(played.rounds, 1)
    batchable_draw = draw if played.alone or is_built_in(played.env) else guard_function(draw)

    def term_of(ts: Array) -> Term:
        def one(env: Any, x: Array, z: Any) -> Array:
            return env.loss(x, z) - played.env.loss(anchor, z)

        if not ts.shape:
            z = draw(ts)
            return lambda env, x: one(env, x, z)
        zs, counted = jax.vmap(batchable_draw)(jnp.minimum(ts, rounds)), ts <= rounds
        return lambda env, x: jnp.sum(jax.vmap(lambda z: one(env, x, z))(zs), where=counted)

    def summed(measure: Callable[[Term], Any], thinly: Any) -> Any:
        offsets = np.arange(chunk, dtype=np.int32) if chunk > 1 else np.int32(0)
        stride = jnp.where(thinly, jnp.maximum(rounds // _ROUNDS_FOR_A_HESSIAN, 1), 1)
        types, structure = jax.tree.flatten(
            jax.eval_shape(lambda: measure(term_of(rounds + offsets)))
        )

        def add(loop: tuple[Array, list[Sum]]) -> tuple[Array, list[Sum]]:
            t, sums = loop
            parts = jax.tree.leaves(measure(term_of(t + stride * offsets)))
            return t + stride * chunk, [old.add(new) for old, new in zip(sums, parts, strict=True)]

        none = [Sum.zeros_like(jnp.zeros(kind.shape, kind.dtype)) for kind in types]
        _, sums = lax.while_loop(lambda loop: loop[0] <= rounds, add, (jnp.int32(1), none))
        return jax.tree.unflatten(structure, [one.total * stride for one in sums])

    terms = rounds.astype(anchor.dtype)
    objective = Objective(summed, played.env, terms, played.lipschitz, played.alone)
    if not played.alone:
        return minimize(objective, played.domain)
    whole = term_of(jnp.arange(1, played.horizon + 1, dtype=np.int32))
    return minimize(objective, played.domain, whole)
