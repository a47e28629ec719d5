"""The baseline: the benchmark's games as a JAX user writes them, with `jit(vmap(scan))`.

It is as lean as such a loop can be. Every constant is known to the compiler, a projection is four
Newton steps whatever their error, sums are plain float32, and only the final regret is returned.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

DRIFT, SHORT_AXIS, DIAMETER, MOMENTUM = 0.1, 0.5, 2.0, 0.9

# A first state, and a function from (state, gradient, t) to (decision, next state).
Player = tuple[Any, Callable[[Any, Array, Array], tuple[Array, Any]]]


def semi_axes(dim: int) -> np.ndarray:
    return np.append(np.ones(dim - 1), SHORT_AXIS).astype(np.float32)


def lipschitz(dim: int) -> float:
    return math.hypot(math.sqrt(dim - 1), DRIFT)


def secular(solve: Callable[[Any, Array], Array], pull: Array) -> Array:
    shift = 0.0
    for _ in range(4):
        u = solve(shift, pull)
        square = jnp.sum(u * u)
        rise = (jnp.sqrt(square) - 1) * square / (jnp.sum(u * solve(shift, u)) + 1e-30)
        shift = jnp.maximum(shift + rise, 0.0)
    return solve(shift, pull)


def project(y: Array) -> Array:
    axes = semi_axes(len(y))
    return axes * secular(lambda shift, b: b * (1 / (axes * axes + shift)), axes * y)


def solve_2x2(matrix: Array, shift: Any, b: Array) -> Array:
    top, side, bottom = matrix[0, 0] + shift, matrix[0, 1], matrix[1, 1] + shift
    scale = 1 / (top * bottom - side * side)
    return scale * jnp.stack([bottom * b[0] - side * b[1], top * b[1] - side * b[0]])


def ftl(dim: int, rounds: int) -> Player:
    def play(total: Array, g: Array, t: Array) -> tuple[Array, Array]:
        stretched = semi_axes(dim) * total
        length = lax.rsqrt(jnp.sum(stretched * stretched) + 1e-30)
        return -semi_axes(dim) * stretched * length, total + g

    return jnp.zeros(dim), play


def ogd(dim: int, rounds: int) -> Player:
    step = DIAMETER / lipschitz(dim)
    return jnp.zeros(dim), lambda x, g, t: (x, project(x - step * lax.rsqrt(t) * g))


def momentum(dim: int, rounds: int) -> Player:
    descend = ogd(dim, rounds)[1]

    def play(state: tuple[Array, Array], g: Array, t: Array) -> tuple[Array, Any]:
        x, velocity = state[0], MOMENTUM * state[1] + (1 - MOMENTUM) * g
        return x, (descend(x, velocity, t)[1], velocity)

    return (jnp.zeros(dim), jnp.zeros(dim)), play


def ons(dim: int, rounds: int) -> Player:
    gamma = 0.5 * min(1 / (4 * lipschitz(dim) * DIAMETER), 1.0)

    def play(state: tuple[Array, Array], g: Array, t: Array) -> tuple[Array, Any]:
        return state[0], newton_move(*state, g, gamma)

    return (jnp.zeros(2), jnp.eye(2) / (gamma * DIAMETER) ** 2), play


def newton_move(x: Array, metric: Array, g: Array, gamma: float) -> tuple[Array, Array]:
    axes, metric = semi_axes(2), metric + g[:, None] * g
    y, stretched = x - solve_2x2(metric, 0.0, g) / gamma, metric * np.outer(axes, axes)
    pull = jnp.sum(stretched * (y / axes), axis=1)
    return axes * secular(lambda shift, b: solve_2x2(stretched, shift, b), pull), metric


def maler(dim: int, rounds: int, move: Callable[..., Any] = newton_move) -> Player:
    bound, beta, count = lipschitz(dim), 25 / 56, math.ceil(math.log2(rounds) / 2) + 1
    i = np.arange(count, dtype=np.float32)
    eta, convex_eta = 2**-i / (5 * bound * DIAMETER), 0.5 / (bound * DIAMETER * math.sqrt(rounds))
    rates = np.hstack([np.float32(convex_eta), eta, eta])
    prior = (1 + 1 / count) / (3 * (i + 1) * (i + 2))
    descend = ogd(dim, rounds)[1]

    def play(state: tuple[Array, ...], g: Array, t: Array) -> tuple[Array, Any]:
        log_weights, convex, newton, metrics, strong = state
        points = jnp.concatenate([convex[None], newton, strong])
        weights = rates * jnp.exp(log_weights - log_weights.max())
        x = jnp.sum(weights[:, None] * points, axis=0) * (1 / weights.sum())
        z = rates * jnp.sum((points - x) * g, axis=1)
        newton_z, spread = z[1 : count + 1], jnp.sum((strong - x) ** 2, axis=1)
        penalties = [jnp.full(1, 0.25 / rounds), newton_z**2, (eta * bound) ** 2 * spread]
        slopes = (eta * (1 + 2 * newton_z))[:, None] * g
        newton, metrics = jax.vmap(move, (0, 0, 0, None))(newton, metrics, slopes, beta)
        strong = jax.vmap(project)(
            strong - (g / (2 * bound**2 * eta[:, None]) + strong - x) * (1 / t)
        )
        log_weights -= z + jnp.concatenate(penalties)
        return x, (log_weights, descend(convex, g, t)[1], newton, metrics, strong)

    metrics = jnp.tile(jnp.eye(dim) / (beta * DIAMETER) ** 2, (count, 1, 1))
    log_prior, experts = jnp.log(jnp.hstack([1 / 3, prior, prior])), jnp.zeros((count, dim))
    return (log_prior, jnp.zeros(dim), experts, metrics, experts), play


def final_regrets(player: Player, dim: int, rounds: int, unroll: int) -> Callable[[Array], Array]:
    """A compiled function from a batch of keys to the pseudo-regret of each."""
    first, play = player

    def trajectory(key: Array) -> Array:
        def one_round(carry: tuple[Array, Any], t: Array) -> tuple[Any, None]:
            heads = jax.random.uniform(jax.random.fold_in(key, t), (dim - 1,)) < 0.5
            g = jnp.concatenate([jnp.where(heads, 1.0, -1.0), jnp.full(1, -DRIFT)])
            x, state = play(carry[1], g, t.astype(jnp.float32))
            return (carry[0] + DRIFT * (SHORT_AXIS - x[-1]), state), None

        start = (jnp.float32(0), first)
        return lax.scan(one_round, start, jnp.arange(1, rounds + 1), unroll=unroll)[0][0]

    return jax.jit(jax.vmap(trajectory))
