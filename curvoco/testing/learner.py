"""What every learner must do."""

from typing import Any

import jax
import numpy as np
from jax import Array

from curvoco.base.x64 import switch_x64
from curvoco.game import rollout
from curvoco.game.states import UnsteadyState
from curvoco.sets import Ellipsoid
from curvoco.testing import trial
from curvoco.testing.trial import Trial, expect

_DOMAIN = Ellipsoid([1.0, 0.5], center=[0.5, -0.25], rotation=[[0.8, -0.6], [0.6, 0.8]])


def check_learner(learner: Any, domain: Any = _DOMAIN, env: Any = None) -> None:
    """Play a few games, and raise an `AssertionError` that says what is wrong.

    In float32 and float64 the state must keep its form, and every decision must be finite and
    feasible. The engines that can run the learner must agree. The regret's derivative in the
    learner's settings and in the losses must be finite.

    The default set is a tilted ellipse away from the origin. The default environment has rounds
    with no gradient and a long push one way, and offers hints, features and a posterior mean.
    """
    played, size = Trial.on(domain) if env is None else env, trial.size_of(domain)
    for dtype in trial.DTYPES:
        try:
            decisions = trial.decisions(learner, played, domain, dtype, "vmap")
        except UnsteadyState as error:
            raise AssertionError(f"the state is not steady in {dtype}: {error}") from error
        decisions = decisions.reshape(-1, *np.shape(domain.center))
        expect(np.isfinite(decisions), f"a decision is not finite in {dtype}")
        with switch_x64(dtype == "float64"):
            outside = np.abs(np.asarray(jax.vmap(domain.project)(decisions)) - decisions).max()
        expect(
            outside <= 256 * np.finfo(dtype).eps * size,
            f"a decision is not feasible in {dtype}: it is {outside:.3g} outside the set",
        )
    digits = np.any(decisions != decisions.astype(np.float32)) or len(np.unique(decisions)) < 32
    expect(digits, "in float64, the decisions have only the digits of float32")
    trial.check_engines(learner, played, domain)

    def regret(parts: tuple[Any, Any]) -> Array:
        game = parts[0], env or parts[1], domain, jax.random.key(0)
        rounds = trial.rounds_of(played, trial.NOISY_ROUNDS)
        return rollout(*game, rounds=rounds, comparator=domain.center, pathwise=True).regret[-1]

    trial.check_derivative(regret, (learner, None if env else played), "the regret")
