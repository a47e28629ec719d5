"""A bold learner, insured by a safe one."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from curvoco.base import checks
from curvoco.base.numerics import dot
from curvoco.base.pytrees import pytree
from curvoco.learners.geometry import length_unit
from curvoco.learners.leader import FTL, FTRL
from curvoco.learners.protocol import Problem, call_with, check_rounding, keywords


class ProdState(NamedTuple):
    safe: Any
    bold: Any
    log_odds: Array  # of the safe learner


@pytree
class ABProd:
    """(A, B)-prod (Sani, Neu and Lazaric, 2014): by default, `FTL` made safe by `FTRL`.

    Both learners see `g_t`; let them play `a_t` and `b_t`. With `eta = sqrt(ln T / T) / 2` and
    `w_1 = eta`, it plays `a_t` with the share `w_t / (w_t + 1 - eta)`, and
    `w_{t+1} = w_t (1 + eta <g_t, b_t - a_t> / (G D))`. For `T >= 6`, `Lin` exceeds that of `bold`
    by at most `2 ln 2 G D`, and that of `safe` by at most `2 G D sqrt(T ln T)`.

    Source: recalled and checked against the bounds. Playing the mixture, where the original draws
    one of the two at random, is our choice.
    """

    safe: Any = FTRL()
    bold: Any = FTL()

    def __post_init__(self) -> None:
        for name, learner in ("safe", self.safe), ("bold", self.bold):
            checks.has_members(name, learner, ["init", "predict", "update"], "learners.OGD()")
            if keywords(learner.predict) or set(keywords(learner.update)) - {"loss"}:
                raise ValueError(
                    f"ABProd shows its learners only the losses, and {type(learner).__name__} "
                    "needs more"
                )

    def check_rounding(self, *args: Any) -> None:
        for learner in self.safe, self.bold:
            check_rounding(learner, *args)

    def init(self, problem: Problem) -> ProdState:
        rate, dtype = _prod_rate(problem.rounds), jnp.asarray(problem.domain.center).dtype
        log_odds = jnp.asarray(math.log(rate / (1 - rate)), dtype)
        safe, bold = problem.part(0), problem.part(1)
        return ProdState(self.safe.init(safe), self.bold.init(bold), log_odds)

    def predict(self, state: ProdState) -> Array:
        safe, bold = self.safe.predict(state.safe), self.bold.predict(state.bold)
        return bold + jax.nn.sigmoid(state.log_odds) * (safe - bold)

    def update(
        self, state: ProdState, gradient: Array, problem: Problem, *, loss: Any = None
    ) -> ProdState:
        apart = self.bold.predict(state.bold) - self.safe.predict(state.safe)
        lead = dot(gradient * (1 / problem.lipschitz), apart * (1 / length_unit(problem.domain)))
        offered = {} if loss is None else {"loss": loss}
        return ProdState(
            call_with(offered, self.safe, "update", state.safe, gradient, problem.part(0)),
            call_with(offered, self.bold, "update", state.bold, gradient, problem.part(1)),
            state.log_odds + jnp.log1p(_prod_rate(problem.rounds) * lead),
        )


def _prod_rate(rounds: int) -> float:
    return math.sqrt(math.log(max(rounds, 2)) / rounds) / 2
