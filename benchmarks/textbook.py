"""Maler and MetaGrad as a textbook has them, with an eigendecomposition for each expert and round.

They are players for `by_hand.final_regrets`, and as lean as those: one decomposition serves both
the Newton step and the projection.
"""

from typing import Any

import by_hand
import jax
import jax.numpy as jnp
import numpy as np
from by_hand import Player
from jax import Array


def newton_move(x: Array, metric: Array, g: Array, gamma: float) -> tuple[Array, Array]:
    metric = metric + g[:, None] * g
    return projected_step(x, metric, g / gamma), metric


def projected_step(x: Array, metric: Array, g: Array) -> Array:
    axes = by_hand.semi_axes(len(x))
    values, vectors = jnp.linalg.eigh(metric * np.outer(axes, axes))
    pull = values * ((x / axes) @ vectors) - (axes * g) @ vectors
    return axes * (vectors @ by_hand.secular(lambda shift, b: b / (values + shift), pull))


def maler(dim: int, rounds: int) -> Player:
    return by_hand.maler(dim, rounds, newton_move)


def metagrad(dim: int, rounds: int) -> Player:
    slots, axes = (rounds - 1).bit_length() + 1, by_hand.semi_axes(dim)
    eye = jnp.eye(dim)

    def play(state: tuple[Array, ...], g: Array, t: Array) -> tuple[Array, Any]:
        points, metrics, weights, old_rates, largest, clipped, relative, at_restart = state
        top = jnp.floor(-jnp.log2(2 * largest + 1e-30))
        rates = jnp.exp2(top - (top - np.arange(slots)) % slots)
        rates = jnp.where(2 * rates * (clipped + largest) >= 1, rates, 0)
        fresh = rates != old_rates
        points = jnp.where(fresh[:, None], 0, points)
        metrics = jnp.where(fresh[:, None, None], eye, metrics)
        weights = jnp.where(fresh, rates > 0, weights)
        x = (weights * rates) @ points / (weights @ rates + 1e-30)
        b = jnp.abs(g @ x) + jnp.linalg.norm(axes * g)
        later, z = jnp.maximum(largest, b), rates * ((points - x) @ g)
        moved = weights * jnp.exp(-z * largest / later - (z * largest / later) ** 2)
        weights = moved * (weights.sum() / (moved.sum() + 1e-30))
        metrics += 2 * (rates * rates)[:, None, None] * (g[:, None] * g)
        points = jax.vmap(projected_step)(points, metrics, (rates * (1 + 2 * z))[:, None] * g)
        clipped, relative = clipped + jnp.minimum(b, largest), relative + b / later
        restart = later > at_restart * relative
        weights, at_restart = (
            jnp.where(restart, rates > 0, weights),
            jnp.where(restart, later, at_restart),
        )
        return x, (points, metrics, weights, rates, later, clipped, relative, at_restart)

    experts = jnp.zeros((slots, dim)), jnp.tile(eye, (slots, 1, 1)), *jnp.zeros((2, slots))
    return (*experts, *jnp.zeros(4)), play
