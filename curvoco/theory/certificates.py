"""Upper bounds on regret that hold at a finite horizon, with every constant."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import exprel

from curvoco.base import checks
from curvoco.envs import SEA, BetaCoin, IndependentCoins
from curvoco.learners import FTL, Reference
from curvoco.theory.guarantees import Guarantee, check_learner, guarantee
from curvoco.theory.instance import Inapplicable, checked_notion, checked_rounds, in_float64
from curvoco.theory.reading import Reading

CERTIFICATES = ("C1", "C2", "C3", "C4", "C5", "C6", "F", "F17")

_PATHWISE = ("P", "P+")
_TERMS_ADDED = 10**6
_ROUNDS_AT_ONCE = 2**13

# From a guarantee, the rounds and a number for each, to the bound: all in units of `G` and `D`.
type Rule = Callable[[Guarantee, np.ndarray, np.ndarray], np.ndarray]


@in_float64
def certificate(
    name: str,
    domain: Any,
    env: Any,
    rounds: Any,
    *,
    learner: Any = None,
    regret: str | None = None,
    horizon: Any = None,
    **given: Any,
) -> Any:
    """An upper bound on a learner's regret after `rounds` rounds.

    C1 is Theorem 9, C2 Theorem 12, C3 and C4 Theorem 13 for strongly convex and exp-concave losses,
    C5 Theorem 15, and F17 Theorem 17: these bound the mean. C6, for any losses, and F, for FTL
    under the growth condition, hold on every run. C2 to C6 allow for corruption. The bound is
    infinite at a horizon so short that no rate of the learner's grid is small enough.

    Args:
        learner: `Reference`, `Maler`, `MetaGrad2016` or `MetaGrad`; `FTL` for F and F17. The
            default is `Reference()`, or `Reference(plus=True)` for C4.
        regret: the notion to be bounded; by default pseudo-regret.
        horizon: what the learner was told, if `rounds` are stops within one run. By default each
            of `rounds` is a run of its own.
        given: `gamma`, `alpha`, `beta`, `kappa`, `q`, `norm`, `corruption`, `growth` or `margin`,
            in place of what is read from `domain` and `env`. They are taken on trust.
    """
    if isinstance(name, str) and name.upper() in _PATHWISE:
        raise ValueError(
            f"{name} depends on a sum over the run: use pathwise({name!r}, domain, env, rounds, "
            "total). C6 is its worst case"
        )
    name = checks.one_of("certificate", name, CERTIFICATES)
    reading = Reading(domain, env, rounds, given)
    with checks.naming(name):
        return certify(name, reading, learner, checked_notion(regret), horizon)


@in_float64
def pathwise(
    name: str,
    domain: Any,
    env: Any,
    rounds: Any,
    total: Any,
    *,
    learner: Any = None,
    horizon: Any = None,
) -> Any:
    """The bound (3) on `sum <g_t, x_t - u>`, which holds on every run and for every `u` of the set.

    For "P", `total` is `sum |x_t - u|^2`, and for "P+" it is `sum <g_t, x_t - u>^2`. It broadcasts
    with `rounds`. `learner` and `horizon` are as for `certificate`.
    """
    plus = checks.one_of("pathwise bound", name, _PATHWISE) == "P+"
    reading, total = Reading(domain, env, rounds, {}), checks.reals("total", total)
    checks.require("total", total, total >= 0, "at least 0")
    learner = Reference(plus=plus) if learner is None else learner
    check_learner(learner, reading.center.size)
    unit = reading.diameter * (reading.lipschitz if plus else 1)

    def rule(own: Guarantee, t: np.ndarray, total: np.ndarray) -> np.ndarray:
        return np.min(own.rates * total[:, None] + _costs(own, plus), axis=1)

    return _applied(rule, learner, reading, horizon, total / unit**2)


def certify(name: str, reading: Reading, learner: Any, notion: str, horizon: Any = None) -> Any:
    if notion == "hindsight" and name not in ("C6", "F"):
        raise Inapplicable("it does not bound hindsight regret, as C6 and F do")
    if name.startswith("F"):
        if learner is not None and type(learner) is not FTL:
            raise Inapplicable(f"the learner must be FTL, not {type(learner).__name__}")
        if not reading.is_linear:
            raise Inapplicable("the losses must be linear")
        bound = _growing(reading) if name == "F" else _at_a_vertex(reading)
    else:
        learner = Reference(plus=name == "C4") if learner is None else learner
        check_learner(learner, reading.center.size)
        rule = _any_losses if name == "C6" else _stochastic(name, reading)
        spent = reading.corruption / (reading.lipschitz * reading.diameter)
        bound = _applied(rule, learner, reading, horizon, spent)
    if notion != "clean":
        return bound
    unknown = hasattr(reading.inner, "departure") and not isinstance(reading.inner, SEA)
    if unknown and "corruption" not in reading.given:
        raise Inapplicable("for clean regret, give the corruption of this environment")
    return bound + 2 * reading.corruption


def _applied(rule: Rule, learner: Any, reading: Reading, horizon: Any, values: Any) -> Any:
    told = reading.rounds if horizon is None else checked_rounds(horizon, "horizon")
    try:
        seen, told, values = np.broadcast_arrays(reading.rounds, told, values)
    except ValueError:
        shapes = " and ".join(str(np.shape(one)) for one in (reading.rounds, told, values))
        raise ValueError(f"rounds, horizon and total must broadcast, got {shapes}") from None
    checks.require("horizon", told, told >= seen, "at least rounds")
    bounds, seen, told, values = np.empty(seen.shape), seen.ravel(), told.ravel(), values.ravel()
    groups = np.frexp(told - 1)[1]  # horizons of one power of two share a grid
    order = np.argsort(groups, kind="stable")
    cuts = np.union1d(
        np.flatnonzero(np.diff(groups[order])) + 1, range(0, order.size, _ROUNDS_AT_ONCE)
    )
    for at in np.split(order, cuts[1:]):
        own = guarantee(learner, reading, seen[at], told[at])
        bounds.flat[at] = rule(own, seen[at], values[at])
    return (reading.lipschitz * reading.diameter * bounds)[()]


def _costs(own: Guarantee, plus: bool) -> np.ndarray:
    if not plus:
        return own.w_costs
    if own.v_costs is None:
        raise Inapplicable("the learner needs Newton experts, as Reference(plus=True) has")
    return own.v_costs


def _any_losses(own: Guarantee, t: np.ndarray, spent: np.ndarray) -> np.ndarray:
    return np.minimum(np.min(own.rates * t[:, None] + own.w_costs, axis=1), own.always)


def _stochastic(name: str, reading: Reading) -> Rule:
    _ = reading.clean
    if name == "C1" and reading.corrupted is not None:
        raise Inapplicable("the losses must not be corrupted. C2 allows for that")
    if name == "C5":
        return _uniformly_convex(reading)
    scale = reading.diameter / reading.lipschitz
    shared = name == "C2" or reading.corrupted is not None or "corruption" in reading.given
    if name == "C3":
        relief = bowl = reading.alpha / 2 * scale
    elif name == "C4":
        relief, bowl = min(0.25, reading.beta * reading.lipschitz * reading.diameter) / 4, 0
    else:
        relief = bowl = 0
    try:
        _check_enclosed(reading)
        curvature = reading.gamma * scale + bowl
    except Inapplicable:
        if not relief:
            raise
        curvature = bowl  # the losses' own curvature is enough

    def rule(own: Guarantee, t: np.ndarray, spent: np.ndarray) -> np.ndarray:
        """`R <= (rate - relief) W + cost`, and `curvature W` is at most `R`, or `2 R + 8 C`."""
        excess = np.maximum(own.rates - relief, 0)
        theta = np.minimum(excess / curvature, 1) if curvature else np.sign(excess)
        left = 1 - theta * (2 if shared else 1)
        bounds = (8 * theta * spent[:, None] + _costs(own, name == "C4"))[:, left > 0]
        return np.min(bounds / left[left > 0], axis=1, initial=np.inf)

    return rule


def _check_enclosed(reading: Reading) -> None:
    if reading.gamma > 0:
        return
    _check_pressed(reading)
    raise Inapplicable(
        "the set must be sphere-enclosed at the optimum, but rho is infinite: the set is flat "
        "there" + ", or may be, for some bias of the coin" * isinstance(reading.inner, BetaCoin)
    )


def _check_pressed(reading: Reading) -> None:
    if not all(optimum.gradient.any() for optimum in reading.optima):
        raise Inapplicable(
            "the mean loss must have a gradient g* other than 0 at the optimum, and it has a kink "
            "or a gradient of 0 there: the set gives no help"
        )


def _uniformly_convex(reading: Reading) -> Rule:
    q = reading.convexity.q
    _check_pressed(reading)
    h = reading.steepness / reading.lipschitz

    def rule(own: Guarantee, t: np.ndarray, spent: np.ndarray) -> np.ndarray:
        """`R <= A ((R + 2 C)^(1/q) + (2 C)^(1/q)) + b`, solved by Young's inequality."""
        big_a = own.a * t ** (0.5 - 1 / q) / h ** (1 / q)
        return big_a ** (q / (q - 1)) + (own.b + 2 * big_a * (2 * spent) ** (1 / q)) * q / (q - 1)

    return rule


def _growing(reading: Reading) -> Any:
    (kappa, q, _), growth, bound = reading.convexity, reading.growth, reading.dual_lipschitz
    if not np.all(growth > 0):
        raise Inapplicable("the growth condition |g_1 + ... + g_t| >= t L holds for no L > 0")
    power, added = 1 / (q - 1), np.minimum(reading.rounds, _TERMS_ADDED)
    total = np.cumsum(np.arange(1, 2 * added.max(), 2) ** -power)[added - 1]
    # The terms are convex, so each later one is under its mean over the unit around it.
    span = np.log(reading.rounds / added)
    total += (2 * added) ** (1 - power) * span * exprel((1 - power) * span) / 2
    return (bound * (2 * bound / (kappa * growth)) ** power * total)[()]


def _at_a_vertex(reading: Reading) -> Any:
    """By Hoeffding, the mean so far soon stays within the `margin` that keeps the optimum."""
    _ = reading.clean
    if reading.corrupted is not None:
        raise Inapplicable("the losses must not be corrupted")
    if reading.is_hidden:
        raise Inapplicable("the losses must be independent, with no hidden parameter")
    if (margin := reading.margin) == 0:
        raise Inapplicable("the optimum must be a vertex, and the only one for all means nearby")
    g = reading.optima[0].gradient
    largest = 1.0 if isinstance(reading.inner, IndependentCoins) else reading.lipschitz
    spread = -reading.least(np.stack([g, -g])).sum()
    bound = spread * (1 + 2 * (largest / margin) ** 2 * (1 + np.log(2 * g.size)))
    return np.full(reading.rounds.shape, bound)[()]
