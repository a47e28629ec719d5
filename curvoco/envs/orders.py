"""Which row of a table a round takes. Nothing here grows with the table."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FEISTEL_ROUNDS = 8
_SHORTEST_SIDE = 16  # smaller halves would need more rounds to mix


def uniform_row(key: Array, rows: int) -> Array:
    """A round's key is a fresh hash, so its words serve. The second replaces an unfair first."""
    words = jax.random.key_data(key)
    first, second = words[:2] if len(words) > 1 else jax.random.bits(key, (2,), np.uint32)
    fair = first <= np.uint32(2**32 - 1 - 2**32 % rows)
    return (jnp.where(fair, first, second) % np.uint32(rows)).astype(np.int32)


def shuffle(key: Array) -> tuple[Array, ...]:
    """The words that stand for a random order."""
    return tuple(jax.random.bits(key, (_FEISTEL_ROUNDS,), np.uint32))


def shuffled_row(words: tuple[Array, ...], place: Array, rows: int) -> Array:
    """A Feistel network permutes a square that holds the rows, until it lands on one of them."""
    side = np.uint32(max(_SHORTEST_SIDE, math.isqrt(rows - 1) + 1))

    def permute(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        high, low, _ = search
        for word in words:
            mixed = (low ^ word) * np.uint32(0x9E3779B1)
            mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA77)
            moved = high + (((mixed >> 16) * side) >> 16)
            high, low = low, jnp.where(moved >= side, moved - side, moved)
        return high, low, high * side + low >= rows

    place = place.astype(np.uint32) % np.uint32(rows)
    start = place // side, place % side, jnp.asarray(True)
    high, low, _ = lax.while_loop(lambda search: search[2], permute, start)
    return (high * side + low).astype(np.int32)
