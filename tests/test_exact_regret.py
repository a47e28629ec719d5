"""Simulated regret against values known exactly."""

import itertools

import jax
import numpy as np
import pytest
from support import BUILT_IN, ELLIPSE, reference, zigzag

import curvoco as cv

EXACT = reference("exact_regret")
FTL = BUILT_IN["FTL"]


def z_scores(learner, cases, make_env, column, **options):
    scores = []
    for (lam, env), group in itertools.groupby(cases, lambda c: (c["lam"], make_env(c))):
        rounds, exact = zip(*((case["T"], case[column]) for case in group), strict=True)
        domain = cv.sets.Ellipsoid([1, lam])
        result = cv.simulate(
            learner,
            env[0](*env[1:]),
            domain,
            rounds=rounds[-1],
            record=rounds,
            seeds=8192,
            **options,
        )
        error = result["regret"].to_numpy()[0] - exact
        scores += list(error / (result["stderr"].to_numpy()[0] + 1e-6))  # round 1 has no noise
    return np.abs(scores)


def coin(case):
    return cv.envs.Coin, case["L"], case["p"]


def beta_coin(case):
    return cv.envs.BetaCoin, case["L"], case["k"]


@pytest.mark.slow
@pytest.mark.parametrize(("notion", "other"), [("pseudo", "hindsight"), ("hindsight", "pseudo")])
def test_ftl_on_coins(notion, other):
    assert z_scores(FTL, EXACT["coin"], coin, f"{notion}_regret", regret=notion).max() < 4
    assert z_scores(FTL, EXACT["coin"], coin, f"{other}_regret", regret=notion).min() > 4


@pytest.mark.slow
def test_ftl_on_the_beta_mixture():
    assert z_scores(FTL, EXACT["beta_coin"], beta_coin, "ftl_regret").max() < 4
    assert z_scores(FTL, EXACT["beta_coin"], beta_coin, "bayes_floor").min() > 4


@pytest.mark.slow
def test_the_bayes_learner_attains_the_floor():
    assert z_scores(cv.learners.Bayes(), EXACT["beta_coin"], beta_coin, "bayes_floor").max() < 4
    cases = [case for case in EXACT["beta_coin"] if case["k"] == 16 and case["T"] > 10]
    mistaken = cv.learners.Bayes(prior=cv.envs.BetaCoin(0.5, 1.0))
    assert z_scores(mistaken, cases, beta_coin, "bayes_floor").min() > 4


@pytest.mark.parametrize("engine", ["scalar", "vmap"])
def test_ftl_on_the_zigzag(engine):
    for case in EXACT["zigzag"]:
        env, domain = (
            cv.envs.Sequence(zigzag(10_000, case["L"])),
            cv.sets.Ellipsoid([1, case["lam"]]),
        )
        result = cv.simulate(
            FTL, env, domain, rounds=case["T"], seeds=1, dtype="float64", engine=engine
        )
        assert result.attrs["regret"] == "hindsight"
        assert result["final"].item() == pytest.approx(case["hindsight_regret"], rel=1e-9)


@pytest.mark.slow
def test_fair_signs_on_an_interval_separate_the_two_regrets():
    env = cv.envs.Stochastic(lambda key: jax.random.rademacher(key, (1,)), lipschitz=1, mean=[0])
    options = {"rounds": 10_000, "seeds": 2048}
    assert not cv.simulate(FTL, env, cv.sets.Ball(1), **options)["final"].any()
    last = cv.simulate(FTL, env, cv.sets.Ball(1), regret="hindsight", **options).isel(round=-1)
    assert abs(last["regret"].item() - 79.79) < 4 * last["stderr"].item() < 10


def test_a_comparator_replaces_the_best_point(x64):
    gradients, point = np.random.default_rng(0).normal(size=(20, 2)), np.array([0.2, -0.1])
    env = cv.envs.Sequence(gradients)
    run = cv.rollout(FTL, env, ELLIPSE, jax.random.key(0), rounds=20, comparator=point)
    np.testing.assert_allclose(run.regret, np.sum(gradients * (run.decisions - point), 1).cumsum())
