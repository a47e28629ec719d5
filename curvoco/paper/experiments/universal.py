"""What one learner guarantees on any losses: Lemma 5, and all the regimes at once."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import curvoco as cv
from curvoco.paper import figures
from curvoco.paper.claims import Finding, claim
from curvoco.paper.criteria import certified, logarithmic, under
from curvoco.paper.experiments.instances import (
    COINS,
    ELLIPSE,
    FTL,
    OGD,
    SQUARE,
    TILTED_COINS,
    UNIVERSAL,
    attacked,
    budgets,
    standard,
    usual_rounds,
)
from curvoco.paper.lab import Lab, identify_programs
from curvoco.paper.verdicts import Check, at_most, exactly


@claim("Lemma 5")
def lemma_5(lab: Lab) -> Finding:
    """Some efficient learners obey the paper's bound (3) on every single run: the sum of
    ⟨g, x − u⟩ over the rounds is at most about √(ln T) times the root of the sum of |x − u|², which
    is P, or of the sum of ⟨g, x − u⟩², which is P+.

    With u the best point in hindsight, the left side over the learner's own right side must be at
    most 1, for every seed and recorded round. The control is OGD on the square.
    """
    games: dict[str, Any] = {"coins on the square": (TILTED_COINS, SQUARE, 32)}
    if not lab.quick:
        games["coins on the ellipse"] = COINS, ELLIPSE, 32
        games["zigzag on the ellipse"] = cv.envs.Zigzag(), ELLIPSE, 1
    figure, axes = figures.panels(*map(str.capitalize, games), sharey=True)
    rounds, tests, controls = 10**4, list[Check](), list[Check]()
    for ax, (where, (env, domain, seeds)) in zip(axes, games.items(), strict=True):
        for name, learner in (UNIVERSAL | (OGD if domain is SQUARE else {})).items():
            game = learner, env, domain, rounds, seeds, lab.seed
            programs = identify_programs(
                learners=learner, env=env, domain=domain, rounds=rounds, seeds=seeds
            )
            sums = lab.stored("sums", programs, functools.partial(_sums, *game))
            held_as = learner if name in UNIVERSAL else None
            for form in ["P"] if name in ("U", "OGD") else ["P", "P+"]:
                stops, total = sums["round"].to_numpy(), sums[form].to_numpy()
                limits = cv.theory.pathwise(
                    form, domain, env, stops, total, learner=held_as, horizon=rounds
                )
                shares = (sums["linear"].to_numpy() / limits).max(axis=0)
                what = f"{name}, {where}, T = {rounds:,}: largest share of {form}"
                (tests if held_as else controls).append(at_most(what, exactly(shares.max()), 1))
                if form == "P":
                    ax.plot(stops, shares, **figures.look(name), markevery=[-1])
        figures.bound(ax, stops, np.ones(len(stops)), "bound P")
        ax.set(xscale="log", xlabel="round $t$")
    axes[0].set_ylabel("left side over right side")
    return Finding(tests, controls, figure, "The largest share of the bound P, over the seeds.")


def _sums(
    learner: Any, env: Any, domain: Any, rounds: int, seeds: int, seed: int, _checkpoint: Path
) -> xr.Dataset:
    """The left side of (3), and the sums in its right sides, for each seed."""
    stops = np.unique(np.geomspace(10, rounds, 50).round().astype(int))

    def of_one(index: jax.Array) -> dict[str, jax.Array]:
        key = jax.random.fold_in(jax.random.key(seed), index)
        run = cv.rollout(learner, env, domain, key, rounds=rounds)
        away = run.decisions - domain.minimize_linear(run.gradients.sum(axis=0))
        linear = jnp.vecdot(run.gradients, away)
        terms = {"linear": linear, "P": jnp.vecdot(away, away), "P+": linear**2}
        return {name: term.cumsum()[stops - 1] for name, term in terms.items()}

    with jax.enable_x64(True):
        sums = jax.device_get(jax.jit(jax.vmap(of_one))(np.arange(seeds)))
    return xr.Dataset({name: (("seed", "round"), x) for name, x in sums.items()}, {"round": stops})


@claim("One learner for all regimes")
def all_regimes(lab: Lab) -> Finding:
    """One learner, with no retuning, has regret of order ln T on stochastic losses, ln T + √(C
    ln T) under corruption, and about √T against any adversary.

    With the same settings, each universal learner must be under C1 with a decade ratio below 2,
    under C2, and under C6. The controls are specialists: OGD is slow on the coins, and FTL is
    fooled by the zigzag.
    """
    rounds, stochastic = usual_rounds(lab), standard(lab)
    corrupted = attacked(lab, UNIVERSAL | FTL, COINS, ELLIPSE)
    for runs, descent in zip(corrupted, attacked(lab, OGD, COINS, ELLIPSE), strict=True):
        runs |= descent
    zigzag = lab.simulate(UNIVERSAL | OGD | FTL, cv.envs.Zigzag(), ELLIPSE, rounds=rounds, seeds=1)
    tests = [under("C6", zigzag[name], "adversarial") for name in UNIVERSAL]
    tests += [under("C2", corrupted[-1][name], f"C = {budgets(lab)[-1]:,}") for name in UNIVERSAL]
    tests += [under("C1", stochastic[name], "stochastic") for name in UNIVERSAL]
    tests += [logarithmic(stochastic[name], "stochastic") for name in UNIVERSAL]
    controls = [under("C6", zigzag["FTL"], "adversarial")]
    controls.append(logarithmic(stochastic["OGD"], "stochastic"))

    titles = "Stochastic", f"Corrupted, $T$ = {rounds:,}", "Adversarial"
    figure, (left, middle, right) = figures.panels(*titles, sharey=True)
    for ax, certificate, runs in (left, "C1", stochastic), (right, "C6", zigzag):
        stops = figures.over_rounds(ax, runs.values())
        limits = certified(certificate, runs["U"], stops, horizon=rounds)
        figures.bound(ax, stops, limits, "bound for U")
    figures.over_setting(middle, "budget of corruption $C$", budgets(lab), corrupted)
    limits = [certified("C2", runs["U"], rounds) for runs in corrupted]
    figures.bound(middle, budgets(lab), limits, "bound for U")
    caption = "On one ellipse: coins with a drift, the same after a zigzag, and the zigzag alone."
    return Finding(tests, controls, figure, caption)
