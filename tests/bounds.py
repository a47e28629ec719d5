"""The proved bounds on `Lin`, in NumPy. Each takes a run and gives its bound for a comparator."""

from typing import Any, NamedTuple

import numpy as np
from numpy import log, sqrt
from numpy.linalg import norm


class Run(NamedTuple):
    x: np.ndarray  # [T, d]
    g: np.ndarray
    u: np.ndarray
    G: float
    domain: Any
    extremes: Any  # for each round, the minimiser of <g, x> and its maximiser
    sides: np.ndarray  # of the smallest box around the set

    T = property(lambda self: len(self.x))
    d = property(lambda self: self.x.shape[1])
    c = property(lambda self: np.ravel(self.domain.center))
    D = property(lambda self: float(self.domain.diameter))
    R = property(lambda self: float(self.domain.circumradius))
    gaps = property(lambda self: np.sum(self.g * (self.x - self.u), axis=1))
    V = property(lambda self: np.sum(self.gaps**2))
    W = property(lambda self: np.sum((self.x - self.u) ** 2))


def halving(r):
    i = np.arange(np.ceil(np.log2(r.T) / 2) + 1)
    return 2**-i / (5 * r.G * r.D), (1 + 1 / len(i)) / ((i + 1) * (i + 2))


def curvature(domain):
    """kappa and q in the Euclidean norm, which for p <= 2 is at most the set's own."""
    own = domain.uniform_convexity
    if own is None:
        return None
    loss = max(1, np.size(domain.center) ** (0.5 - 1 / own.norm))
    gain = min(1, np.size(domain.center) ** (0.5 - 1 / own.norm))
    return float(own.kappa) * gain / loss**own.q, float(own.q)


def ons(r):
    gamma = min(1 / (4 * r.G * r.D), 1) / 2
    return gamma * r.V / 2 + (1 + r.d * log(1 + (gamma * r.G * r.D) ** 2 * r.T / r.d)) / (2 * gamma)


def compute_leader_bound(r):
    """On any set, the learner that is one round ahead of the leader has no regret."""
    return min(ftl(r), np.sum(r.g[:-1] * (r.x[:-1] - r.x[1:])) + norm(r.g[-1]) * r.D)


def ftl(r):
    """From the curvature alone, so it is infinite on a flat set."""
    if curvature(r.domain) is None:
        return np.inf
    (kappa, q), sums, sizes = curvature(r.domain), norm(r.g.cumsum(0), axis=1), norm(r.g, axis=1)
    both = sums + np.append(0, sums[:-1])
    return np.sum(sizes * (2 * sizes / (kappa * np.where(both > 0, both, 1))) ** (1 / (q - 1)))


def ftrl(r):
    return r.R * r.G * sqrt(2 * r.T)


def ftsl(r):
    turned = r.g if r.domain.rotation is None else r.g @ r.domain.rotation
    z = norm(turned.cumsum(0) * r.domain.semi_axes, axis=1) / (r.G * r.R)
    return r.G * r.R * (sqrt(3) + np.sum(1 / sqrt(z[:-1] ** 2 + np.arange(2, r.T + 1))))


def ab_prod(r):
    range_ = r.G * r.D
    return min(ftl(r) + 2 * log(2) * range_, ftrl(r) + 2 * range_ * sqrt(r.T * log(r.T)))


def metagrad_2016(r):
    (eta, prior), values = halving(r), np.linalg.eigvalsh(r.g.T @ r.g)
    volume = np.log1p(2 * (eta[:, None] * r.D) ** 2 * values).sum(1) / 2
    return min(eta * r.V + (-log(prior) + norm(r.u - r.c) ** 2 / (2 * r.D**2) + volume) / eta)


def moving_grid(r, largest, sigma, distance, squares, v, d):
    if largest == 0:
        return 0
    z = distance**2 / (2 * sigma**2) + d * log(1 + sigma**2 * squares / (2 * largest**2 * d))
    z += 2 * log(np.ceil(2 * np.log2(r.T))) + 0.5
    return 2.5 * sqrt(v * z) + 5 * largest * z + 2 * largest


def metagrad_full(r):
    largest = np.abs(np.sum(r.g * (r.x - r.extremes), axis=-1)).max()
    return moving_grid(r, largest, r.R, norm(r.u - r.c), np.sum(r.g**2), r.V, r.d)


def compute_sketch_bound(r, m=2):
    """The full bound in `2 m` dimensions, with the discarded eigenvalues added to `V`."""
    largest = np.abs(np.sum(r.g * (r.x - r.extremes), axis=-1)).max()
    eigenvalues = np.linalg.eigvalsh(r.g.T @ r.g).clip(0)[::-1]
    discarded = min(2 * r.R**2 * m * eigenvalues[q:].sum() / (m - q) for q in range(m))
    return moving_grid(r, largest, r.R, norm(r.u - r.c), np.sum(r.g**2), r.V + discarded, 2 * m)


def metagrad_coord(r):
    """Off a box it is in terms of points and gradients that are not seen, so those are bounded."""
    on_box, lengths, total = type(r.domain).__name__ == "Box", norm(r.g, axis=1), 0
    for g, x, u, c, side in zip(r.g.T, r.x.T, r.u, r.c, r.sides, strict=True):
        g, v = (
            (g, np.sum((g * (x - u)) ** 2)) if on_box else (lengths, np.sum(lengths**2) * side**2)
        )
        total += moving_grid(r, side * np.abs(g).max(), side / 2, u - c, np.sum(g**2), v, 1)
    return total * (1 if on_box else 2)


def maler(r):
    (eta, prior), range_ = halving(r), r.G * r.D
    c = 2 * log(sqrt(3) * (np.log2(r.T) / 2 + 3))
    a, b = c + 1 + log(r.T), c + 10 * r.d * log(r.T)
    return min(
        2 * (1 + log(3)) * range_ * sqrt(r.T),
        3 * r.G * sqrt(r.W * a) + 10 * range_ * a,
        3 * sqrt(r.V * b) + 10 * range_ * b,
        *(eta * r.G**2 * r.W + (log(3 / prior) + (1 + log(r.T)) / 2) / eta),
    )


def reference(r, families=1):
    eta, _ = halving(r)
    return min(eta * r.G**2 * r.W + (log(families * len(eta)) + 0.49 * (1 + log(r.T))) / eta)


def reference_plus(r):
    eta, _ = halving(r)
    cost = log(2 * len(eta)) + 0.5 + 0.49 * r.d * log(1 + 2 * (eta * r.D * r.G) ** 2 * r.T / r.d)
    return min(reference(r, 2), *(eta * r.V + cost / eta))


def compute_mixing_constants(r):
    """The number of experts of USC, and the constant of Adapt-ML-Prod for so many."""
    n = 2 * np.ceil(np.log2(r.T)) + 3
    return n, 3 * log(n) + log(1 + n * (1 + log(r.T + 1)) / (2 * np.e))


def compute_usc_bound(r):
    """On linear losses: the bound of its OGD expert, plus that of the mixing against it."""
    n, gamma = compute_mixing_constants(r)
    squares = np.sum(r.g**2) / (2 * r.G) ** 2
    return r.G * r.D * (1.5 * sqrt(r.T) + 2 * gamma * (2 + sqrt((1 + squares) / log(n))))


def compute_variation_bound(r):
    """Derived for the corrected gradients `h`, in units where `G = D = 1`.

    The convex expert has the bound of optimistic descent. The mixing's total weight grows only as
    its rates fall, and `v` bounds its squared errors. The correction adds at most 1/2.
    """
    h = r.g / r.G + np.diff(r.x, axis=0, prepend=r.x[:1]) / r.D
    changes = np.sum(np.diff(h, axis=0, prepend=0) ** 2, axis=1)
    inverse_steps = sqrt(1 + np.concatenate([[0, 0], changes[1:-1]]).cumsum())
    expert = inverse_steps[-1] / 2 + np.sum(changes / inverse_steps)
    n, lengths = compute_mixing_constants(r)[0], norm(h, axis=1)
    v = np.sum((lengths + np.append(0, lengths[:-1])) ** 2)
    growth = log(1 + n * log(1 + r.T) / np.e) * max(16, sqrt((16 + v) / log(n)))
    mixing = 16 * log(n) + min(v / 16, sqrt(8 * log(n) * (16 + v))) + growth
    return r.G * r.D * (expert + mixing + 0.5)


def usc_surrogate(r):
    theta = 2 ** np.arange(np.ceil(np.log2(r.T)) + 1) / r.T
    n, gamma = compute_mixing_constants(r)
    mixing = 4 * gamma * (2 + log(n) ** -0.5) + gamma**2 / (2 * np.minimum(theta, 0.5) * log(n))
    own = theta * r.W / r.D**2 / 2 + (1 + 2 * theta) ** 2 * (1 + log(r.T)) / (2 * theta)
    return r.G * r.D * min(mixing + own)


def compute_frank_wolfe_bound(r):
    """On any set: that of the regularised leader, plus the distances from it.

    A squared distance is at most the suboptimality, which a gradient raises and a step lowers.
    """
    rate, suboptimality, total = r.D / (2 * r.G * (r.T + 2) ** (2 / 3)), 0.0, 0.0
    for length in norm(r.g, axis=1):
        total += length * sqrt(suboptimality) + rate * length**2 / 2
        raised = (rate * length + sqrt((rate * length) ** 2 + 4 * suboptimality)) ** 2 / 4
        share = min(1, raised / (2 * r.D**2))
        suboptimality = (1 - share) * raised + (share * r.D) ** 2
    return total + norm(r.u - r.c) ** 2 / rate


def ofw_line_search(r):
    general, (kappa, q) = compute_frank_wolfe_bound(r), curvature(r.domain) or (None, None)
    if q != 2:
        return general
    constant = max(4 * r.D**2, 4096 / (3 * kappa**2))
    return min(general, 2.75 * r.G * sqrt(constant) * (r.T + 2) ** (2 / 3))


def optimistic_omd(r):
    return 2.5 * r.D * sqrt(4 * r.G**2 + np.sum(np.diff(r.g, axis=0, prepend=0) ** 2))


BOUNDS = {
    "ogd": lambda r: 1.5 * r.G * r.D * sqrt(r.T),
    "ogd_running_max": lambda r: 1.5 * norm(r.g, axis=1).max() * r.D * sqrt(r.T),
    "ogd_strong": lambda r: 0.5 * r.W / 2 + r.G**2 * (1 + log(r.T)) / (2 * 0.5),
    "adagrad_norm": lambda r: r.D * sqrt(2 * np.sum(r.g**2)),
    "adagrad_diag": lambda r: sqrt(2) * r.sides.max() * np.sum(sqrt(1e-16 + np.sum(r.g**2, 0))),
    "ons": ons,
    "ftl": compute_leader_bound,
    "ftrl": ftrl,
    "ftsl": ftsl,
    "ab_prod": ab_prod,
    "metagrad_2016": metagrad_2016,
    "metagrad_full": metagrad_full,
    "metagrad_coord": metagrad_coord,
    "metagrad_sketch": compute_sketch_bound,
    "maler": maler,
    "usc": compute_usc_bound,
    "gradient_variation": compute_variation_bound,
    "usc_surrogate": usc_surrogate,
    "one_projection": usc_surrogate,
    "hints": lambda r: r.G * r.R * (4.1 + 2.5 * (1 + log(r.T))),
    "ofw": lambda r: 8 * r.G * r.D * r.T**0.75,
    "ofw_line_search": ofw_line_search,
    "optimistic_omd": optimistic_omd,
    "u": reference,
    "u_plus": reference_plus,
}
