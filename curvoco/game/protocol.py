"""The rules of one round: the learner commits, the environment draws, the learner sees."""

from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from curvoco.base import checks
from curvoco.base.numerics import dot, norm
from curvoco.base.pytrees import STATIC, cast, is_built_in, pytree, replaced, store
from curvoco.envs import Environment
from curvoco.envs.protocol import check_environment, expected_loss
from curvoco.game import showing
from curvoco.game.hindsight import Bowl, Played, Slopes
from curvoco.game.random_streams import align_draws
from curvoco.game.regret import LUCK, NOTIONS, Ledger, best_on_average, open_ledger, with_luck
from curvoco.game.states import as_arrays, in_form_of, settled
from curvoco.learners import Learner, Problem
from curvoco.learners.protocol import call_with, check_rounding
from curvoco.sets import ConvexSet
from curvoco.sets.protocol import is_changing, rounding

MAX_ROUNDS = 2 * 10**9  # the round counter is a 32-bit integer

_FEASIBILITY_SLACK = float(np.finfo(np.float32).eps) ** 0.5
_SET_MEMBERS = ("project", "minimize_linear", "contains", "center", "diameter", "circumradius")


class GameState(NamedTuple):
    learner: Any
    env: Any
    ledger: Ledger
    played: Array  # rounds
    lipschitz: Array
    learner_key: Array
    rounds_key: Array
    feasible: Array  # whether every decision that was checked is in the set
    peak: Array  # the largest (|g| / lipschitz)^2 so far
    kept: dict[str, Array]  # the last round's decision and gradient, if they were asked for
    signs: dict[str, Any]  # its hint and features, with which a report can ask for a decision


@pytree
class Report:
    """Where a trajectory stands after a round."""

    notion: str = field(metadata=STATIC)
    regret: Array
    lipschitz: Array
    max_gradient: Array
    feasible: Array
    kept: dict[str, Array]
    measures: dict[str, Array]  # the environment's
    errors: dict[str, Array]  # of the regret: `rounding`, and `gap` if a solver ran
    # Where the comparator depends on all the seeds, what is needed to find it:
    linear: bool = field(default=True, metadata=STATIC)
    shifts: Array | None = None
    clean: Array | None = None  # the best point for the clean mean, and that mean's gradient there


@pytree
class Game:
    """One learner against one environment, as pure functions for a single trajectory."""

    learner: Learner
    env: Environment
    domain: ConvexSet
    comparator: Any
    rounds: int = field(metadata=STATIC)
    regret: str | None = field(metadata=STATIC)
    keep: tuple[str, ...] = field(metadata=STATIC)  # any of "decisions" and "gradients"
    alone: bool = field(default=False, metadata=STATIC)  # not one of many, and open to derivatives
    luck: bool = field(default=False, metadata=STATIC)  # whether to keep it, where it is known

    def __post_init__(self) -> None:
        checks.has_members("learner", self.learner, ["init", "predict", "update"], "learners.OGD()")
        check_environment(self.env)
        checks.has_members("domain", self.domain, _SET_MEMBERS, "sets.Ball(2)")
        for name in "learner", "env", "domain":
            if not is_built_in(part := getattr(self, name)):
                store(self, **{name: checks.convert_leaves(name, part)})
        showing.check_provided(self.learner, self.env, self.domain)
        if is_changing(self.domain) and self.comparator is None:
            raise ValueError(
                f"a {type(self.domain).__name__} changes each round: name a comparator"
            )
        if isinstance(self.domain, ConvexSet):
            store(self, domain=self.domain.measured())
        store(self, rounds=checks.whole("rounds", self.rounds, 1, MAX_ROUNDS))
        if self.rounds > (available := getattr(self.env, "max_rounds", MAX_ROUNDS)):
            raise ValueError(f"rounds is {self.rounds}, but env has only {available} rounds")
        if hasattr(self.env, "check_game"):
            self.env.check_game(self.domain, self.rounds)
        if self.regret is not None:
            store(self, regret=checks.one_of("regret", self.regret, NOTIONS))
        if self.comparator is not None:
            store(self, comparator=checks.reals("comparator", self.comparator))
            if np.shape(self.comparator) != self.shape:
                raise ValueError(
                    f"comparator has shape {np.shape(self.comparator)}, but the points of domain "
                    f"have shape {self.shape}"
                )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a decision."""
        return np.shape(self.domain.center)

    def check_rounding(self, eps: float) -> None:
        """Let the learner refuse a precision. It must be asked before its settings are traced."""

        def lipschitz() -> Any:
            if checks.is_traced((self.env, self.domain)):
                return self.env.gradient_bound(self.domain)
            with jax.core.eval_context():
                return self.env.gradient_bound(self.domain)

        check_rounding(self.learner, eps, lipschitz, self.rounds)

    @align_draws
    def start(self, key: Array) -> GameState:
        # Streams part by fold_in alone: split(key)[i] would repeat fold_in(key, i).
        learner_key, env_key, rounds_key = jax.vmap(jax.random.fold_in, (None, 0))(
            key, np.arange(3)
        )
        center = jnp.asarray(self.domain.center)
        bound = checks.positive("env.gradient_bound", self.env.gradient_bound(self.domain))
        lipschitz = jnp.asarray(bound, center.dtype)
        problem, first = (
            Problem(self.domain, self.rounds, lipschitz, learner_key),
            jnp.ones((), int),
        )

        def env_step(state: Any) -> tuple[Any, Any]:
            return self.env.step(state, rounds_key, first, center)

        env = settled(self.env.init(env_key, self.domain), lambda state: env_step(state)[0])
        signs, z = showing.signs(self, env, rounds_key, first), env_step(env)[1]
        learner = settled(
            self.learner.init(problem), lambda state: self._taught(state, center, problem, signs, z)
        )
        played = self._played(lipschitz, jnp.zeros((), jnp.int32))
        foreseen = showing.foresees(self.learner, self.domain, signs)
        ledger = open_ledger(played, env, rounds_key, z, self.regret, self.comparator, foreseen)
        decision, first_domain = self._predict_next(learner, problem, signs)
        if isinstance(ledger.past, Bowl) and not is_built_in(self.learner):
            # With large features, subtracting the centre's loss would cancel the regret's digits.
            ledger = replaced(ledger, anchor=lax.stop_gradient(decision))
        if self.luck and not foreseen:
            ledger = with_luck(ledger, played, env, z)
        peak, kept = jnp.zeros_like(lipschitz), dict.fromkeys(self.keep, center)
        inside = self._is_feasible(decision, first_domain)
        return GameState(
            learner,
            env,
            ledger,
            played.rounds,
            lipschitz,
            learner_key,
            rounds_key,
            inside,
            peak,
            kept,
            signs,
        )

    @align_draws
    def step(self, state: GameState, t: Array) -> GameState:
        """Play round `t`."""
        problem, key = self._problem(state), jax.random.fold_in(state.rounds_key, t)
        t = jnp.asarray(t, int)  # 64 bits in float64, since a user's powers of it may overflow
        signs = showing.signs(self, state.env, key, t)
        learner, problem = self._entered(state.learner, problem, signs)
        decision = self._decision(learner, problem, signs)
        env, z = self.env.step(state.env, key, t, decision)
        loss, gradient = jax.value_and_grad(self.env.loss)(decision, z)
        env = in_form_of(state.env, env, f"{type(self.env).__name__}.step")
        learner = self._taught(learner, gradient, problem, signs, z)
        relative = gradient * (1 / state.lipschitz)
        peak, feasible = jnp.maximum(state.peak, dot(relative, relative)), state.feasible
        if not is_built_in(self.env):  # the ledger may use only the gradient or the mean loss
            peak = jnp.where(jnp.isfinite(loss), peak, jnp.nan)
        # In float32, a user's learner is checked in each round of its float64 replay.
        if jax.enable_x64.value and not (self.alone or is_built_in(self.learner)):
            feasible &= self._is_feasible(decision, problem.domain)
        seen = {"decisions": decision, "gradients": gradient}
        return state._replace(
            learner=in_form_of(state.learner, learner, f"{type(self.learner).__name__}.update"),
            env=env,
            ledger=state.ledger.charge(self.env, env, decision, z, t),
            played=state.played + 1,
            feasible=feasible,
            peak=peak,
            kept={name: seen[name] for name in self.keep},
            signs=signs,
        )

    @align_draws
    def report(self, state: GameState) -> Report:
        ledger, lipschitz = state.ledger, state.lipschitz
        decision, domain = self._predict_next(state.learner, self._problem(state), state.signs)
        max_gradient = lipschitz * jnp.sqrt(state.peak)
        score = ledger.compute_score(self._played(lipschitz, state.played), decision, max_gradient)
        # A loss or gradient that was not finite spoils the run, even if the score did not notice.
        regret = jnp.where(jnp.isfinite(state.peak), score.regret, jnp.nan)
        feasible = state.feasible & self._is_feasible(decision, domain)
        measures = self.env.measures(state.env) if hasattr(self.env, "measures") else {}
        errors = {"rounding": score.rounding} | ({} if score.gap is None else {"gap": score.gap})
        kept = state.kept | ({LUCK: ledger.luck.sums} if ledger.luck else {})
        seen = max_gradient, feasible, kept, cast(as_arrays(measures), float), errors
        report = Report(ledger.notion, regret, lipschitz, *seen)
        if ledger.shifts is None:
            return report
        slope = jax.grad(self.env.expected_loss(ledger.first_state))(ledger.anchor)  # type: ignore[attr-defined]
        clean = jnp.stack([ledger.anchor, slope])
        return replaced(report, linear=ledger.linear, shifts=ledger.shifts.total, clean=clean)

    @align_draws
    def shifted_optima(self, key: Array, shifts: Array) -> tuple[Array, Array, Array]:
        """For each `<shift, x>` added to the mean: the best point's move, the rise, the gap."""
        state = self.start(key)
        ledger, played = state.ledger, self._played(state.lipschitz, state.played)
        mean = self.env.expected_loss(ledger.first_state)  # type: ignore[attr-defined]

        def optimum(shift: Array) -> tuple[Array, Array, Array]:
            found = best_on_average(played, ledger.first_state, shift)
            return found.point - ledger.anchor, mean(found.point) - mean(ledger.anchor), found.gap

        return lax.map(optimum, shifts)

    def solves_to_report(self, state: GameState) -> bool:
        return not isinstance(state.ledger.past, Slopes | None)

    def probe(self, key: Array) -> list[Any]:
        """What each function that a user wrote gives: far quicker to trace than the whole game."""
        learner, env, domain = self.learner, self.env, self.domain
        # Equal values must not pass for one variable, or a switch between two would go unseen.
        distinct, t = lax.optimization_barrier, jnp.ones((), int)
        if not is_built_in(domain) or showing.asked(learner, domain):
            return [self.report(distinct(self.step(distinct(self.start(key)), t)))]
        center = jnp.asarray(domain.center)
        point, lipschitz = distinct((center, center.ravel()[0]))
        given = []
        if not is_built_in(learner):
            problem = Problem(domain, self.rounds, lipschitz, key)
            state = distinct(as_arrays(learner.init(problem)))
            given += [learner.predict(state), learner.update(state, point, problem)]
        if not is_built_in(env):
            state = distinct(as_arrays(env.init(key, domain)))
            later, z = env.step(state, key, distinct(t), point)
            given += [later, z, env.gradient_bound(domain), jax.value_and_grad(env.loss)(point, z)]
            if mean_loss := expected_loss(env, state):
                given.append(jax.value_and_grad(mean_loss)(point))
            if hasattr(env, "measures"):
                given.append(env.measures(later))
            if hasattr(env, "departure"):
                departures = (
                    env.departure(distinct(later), notion) for notion in ("pseudo", "clean")
                )
                given += [jax.value_and_grad(one)(point) for one in departures if one]
        return given

    def _played(self, lipschitz: Array, rounds: Array) -> Played:
        return Played(self.env, self.domain, lipschitz, rounds, self.rounds, self.alone)

    def _entered(self, state: Any, problem: Problem, signs: dict[str, Any]) -> tuple[Any, Problem]:
        """The learner's state and problem on this round's set."""
        if not is_changing(self.domain):
            return state, problem
        problem = replaced(problem, domain=self.domain.at(signs["features"]))  # type: ignore[attr-defined]
        return self.learner.enter(state, problem), problem  # type: ignore[attr-defined]

    def _predict_next(self, state: Any, problem: Problem, signs: Any) -> tuple[Array, Any]:
        """The learner's next decision, and the set that it must be in."""
        state, problem = self._entered(state, problem, signs)
        return self._decision(state, problem, signs), problem.domain

    def _is_feasible(self, decision: Array, domain: Any) -> Array:
        """A decision that is not finite is reported as that instead."""
        # A mixture of feasible points is feasible only up to its own rounding. That is float32's
        # in either dtype, since a user's learner may hold float32 constants.
        nudge = _FEASIBILITY_SLACK * (self.domain.center - decision)
        point = lax.stop_gradient(decision + nudge)
        feasible = domain.contains(point) | ~jnp.all(jnp.isfinite(decision))
        if not jax.enable_x64.value or self.alone or is_built_in(self.learner):
            return feasible
        # The nudge cannot restore an equality, such as a simplex's sum. Unlike a branch, a loop
        # skips the projection under `vmap` too.
        projected, _ = lax.while_loop(
            lambda carry: ~carry[1],
            lambda carry: (domain.project(carry[0]).astype(point.dtype), jnp.asarray(True)),
            (point, feasible),
        )
        tolerance = rounding(point.astype(np.float32)) * norm(point)
        tolerance = jnp.minimum(tolerance, _FEASIBILITY_SLACK * self.domain.circumradius)
        return feasible | (norm(projected - point) <= tolerance)

    def _problem(self, state: GameState) -> Problem:
        return Problem(self.domain, self.rounds, state.lipschitz, state.learner_key)

    def _taught(self, state: Any, gradient: Array, problem: Problem, signs: Any, z: Any) -> Any:
        loss = Partial(lambda z, x: self.env.loss(x, z), z)
        offered = signs | showing.beliefs(self.env) | {"loss": loss}
        return call_with(offered, self.learner, "update", state, gradient, problem)

    def _decision(self, state: Any, problem: Problem, signs: dict[str, Any]) -> Array:
        offered = signs | showing.beliefs(self.env) | {"problem": problem}
        decision = jnp.asarray(call_with(offered, self.learner, "predict", state), float)
        if decision.shape != self.shape:
            raise ValueError(
                f"dimension mismatch: predict gave shape {decision.shape}, but the points of "
                f"domain have shape {self.shape}"
            )
        return decision
