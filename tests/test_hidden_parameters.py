"""Pseudo-regret under corruption, where each seed has a clean mean of its own."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import Fixed, zigzag

import curvoco as cv
from curvoco import envs
from curvoco.simulation.departure_regression import extract_parameters, regress_departures

BALL = cv.sets.Ball(2)


@pytest.mark.slow
def test_an_attack_that_replaces_every_draw_gives_the_regret_of_its_sequence():
    env = envs.Corrupted(envs.BetaCoin(0.5, 1000), 1e5, "zigzag")
    result = cv.simulate(cv.learners.OGD(), env, BALL, rounds=1000, seeds=32)
    fixed = cv.simulate(
        cv.learners.OGD(), envs.Sequence(zigzag(1000, 0), 1.25**0.5), BALL, rounds=1000, seeds=1
    )
    assert_allclose(result["final"], fixed["final"].item(), rtol=1e-4)


@pytest.mark.slow
def test_an_attack_that_depends_on_the_draw_is_pooled_over_the_hidden_parameter():
    """The mean of the attacked gradient is `(p - 1 / 2, 0)`."""

    def attack(z, decision, t, remaining):
        return jnp.array([jnp.minimum(z[0], 0) + 0.5, 0.0])

    env, rounds, seeds = envs.Corrupted(envs.BetaCoin(0.5, 200), 1e5, attack), 100, 4096
    result = cv.simulate(Fixed((0.0, 0.0)), env, BALL, rounds=rounds, seeds=seeds)
    alone = cv.simulate(
        Fixed((0.0, 0.0)), env, BALL, rounds=rounds, seeds=seeds, regret="hindsight"
    )
    expected = rounds * np.abs(np.random.default_rng(0).beta(200, 200, 10**6) - 0.5).mean()
    assert result["lower"][0, -1] < expected < result["upper"][0, -1] < 1.15 * expected
    assert alone["lower"][0, -1] > 2 * expected  # the control: a comparator for each seed


def test_regression_follows_a_step_and_removes_the_noise():
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=4096)
    clean = np.column_stack([np.sin(hidden), np.cos(hidden), hidden, 2 * hidden])
    truth = np.stack([np.sign(hidden), hidden**2], axis=1)[..., None]
    parameters = extract_parameters(clean, linear=True)
    assert parameters.shape == (4096, 1)
    for fitted in regress_departures(parameters, truth + rng.normal(size=truth.shape)):
        assert np.mean((fitted - truth) ** 2) < 0.05
    assert extract_parameters(rng.normal(size=(4096, 20)), linear=True) is None
