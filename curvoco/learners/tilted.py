"""The universal learners that mix by tilted exponential weights.

Their proofs need `|eta <g_t, x - x_t>| <= 1/5`, so a `G` that is too small voids them.
"""

from dataclasses import field

from jax import Array

from curvoco.base import checks
from curvoco.base.pytrees import STATIC, pytree, store
from curvoco.learners import parts
from curvoco.learners.descent import OGD
from curvoco.learners.newton import ONS
from curvoco.learners.parts import Family, Grid, Pool, Universal

_MALER_GAMMA = 25 / 56


def strongly_convex_experts(grid: Grid) -> Family:
    return Family(grid, parts.strongly_convex, lambda rate: OGD(strong_convexity=2 * rate))


def _metagrad_experts(grid: Grid) -> Family:
    def base(rate: Array) -> parts.OnTrueGradients:
        return parts.OnTrueGradients(ONS(gamma=2 * rate, initial_matrix=0.5 / (rate * rate)))

    return Family(grid, parts.exp_concave, base)


@pytree
class Maler(Universal):
    """Maler (Wang, Lu and Zhang, 2019): fast on curved losses and curved sets, safe on the rest.

    It mixes one `OGD` expert with two for each rate `eta = 2^-i / (5 G D)`,
    `i = 0, ..., ceil(log2(T) / 2)`, by exponential weights on their surrogate losses, each weight
    tilted by its rate. With `z = eta <g_t, x - x_t>`, one runs `ONS` on `z + z^2`, and the other
    strongly convex `OGD` on `z + (eta G)^2 |x - x_t|^2`. Let `C = 2 ln(sqrt(3) (log2(T) / 2 + 3))`,
    `A = C + 1 + ln T` and `B = C + 10 d ln T`. On any convex losses, `Lin` is at most each of

        2 (1 + ln 3) G D sqrt(T),    3 G sqrt(W A) + 10 G D A,    3 sqrt(V B) + 10 G D B.

    Source: the three surrogate losses are as Yang, Wang, Zhao and Zhang (2024) restate them; the
    other constants were checked against these bounds, not against the authors' text.
    """

    def pool(self, rounds: int) -> Pool:
        grid = parts.halving_grid(rounds)
        families = [
            Family(parts.one_rate(0.5 / rounds**0.5), parts.convex, lambda rate: OGD()),
            Family(grid, parts.exp_concave, lambda rate: ONS(gamma=_MALER_GAMMA * rate)),
            strongly_convex_experts(grid),
        ]
        return Pool(families, parts.TiltedWeights())


@pytree
class MetaGrad2016(Universal):
    """The first, full-matrix MetaGrad (van Erven and Koolen, 2016), which needs `G` and `T`.

    Each rate `eta_i = 2^-i / (5 G D)`, `i = 0, ..., k = ceil(log2(T) / 2)`, has an expert with the
    prior `pi_i = (1 + 1 / (k + 1)) / ((i + 1) (i + 2))` and the loss `z + z^2`, for
    `z = eta_i <g_t, x - x_t>`. It takes Newton steps in `A = I / D^2 + 2 eta_i^2 sum g_s g_s'`, and
    they are mixed as in `Maler`. On any convex losses, for every `i`,

        Lin <= eta_i V + (ln(1 / pi_i) + |u - c|^2 / (2 D^2) + ln det(D^2 A) / 2) / eta_i.

    Source: recalled and checked against the bound, without the authors' text.
    """

    def pool(self, rounds: int) -> Pool:
        return Pool([_metagrad_experts(parts.halving_grid(rounds))], parts.TiltedWeights())


@pytree
class Reference(Universal):
    """The reference learner U, or with `plus` U+: the least that has the paper's bound (3).

    U is the `N` strongly convex experts of `Maler`, with equal priors. On any convex losses, for
    every rate `eta` of its grid, `Lin <= eta G^2 W + (ln N + 0.49 (1 + ln T)) / eta`.

    U+ adds the experts of `MetaGrad2016`. It keeps that bound with `2 N` for `N`, and gains
    `Lin <= eta V + (ln(2 N) + 1/2 + 0.49 d ln(1 + 2 (eta D G)^2 T / d)) / eta`.

    Source: both are our own, made so that the paper's theorems have explicit constants.
    """

    plus: bool = field(default=False, metadata=STATIC)

    def __post_init__(self) -> None:
        store(self, plus=checks.flag("plus", self.plus))

    def pool(self, rounds: int) -> Pool:
        grid = parts.halving_grid(rounds).uniform()
        newton = [_metagrad_experts(grid)] if self.plus else []
        return Pool([strongly_convex_experts(grid), *newton], parts.TiltedWeights())
