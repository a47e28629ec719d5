"""The two ways in which the paper measures how curved a set is."""

from typing import Any, NamedTuple

from jax import Array


class EnclosingSphere(NamedTuple):
    """The smallest sphere around a set that touches it at `point`, the minimiser of `<g, x>`.

    Its centre lies on the ray from `point` along `g`, and `gamma = |g| / (2 radius)` is the largest
    number with `<g, x - point> >= gamma |x - point|^2` on the set (the paper's Definition 3).
    Where there is no such sphere, `radius` is infinite and `gamma` is 0.
    """

    center: Array
    radius: Array
    gamma: Array
    point: Array
    exact: Array  # if not, the sphere encloses the set, but a smaller one may too


class UniformConvexity(NamedTuple):
    """For any `x` and `y` in the set and `t` in [0, 1], it holds the ball of radius
    `t (1 - t) (kappa / 2) |x - y|^q` around `t x + (1 - t) y` (the paper's Definition 14).
    """

    kappa: Any
    q: Any
    norm: Any  # the `p` of the l_p norm, or for matrices of the Schatten norm, that is meant
