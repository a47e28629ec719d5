"""Surrogate losses: the linearised loss, plus a curvature that grows with the expert's rate.

For an expert at `x`, `gap` is `<g_t, x - x_t>` and `square` is `|x - x_t|^2`.
"""

from jax import Array


def convex(rate: Array, gap: Array, square: Array) -> Array:
    return gap + rate


def exp_concave(rate: Array, gap: Array, square: Array) -> Array:
    return gap + rate * gap * gap


def strongly_convex(rate: Array, gap: Array, square: Array) -> Array:
    return gap + rate * square
