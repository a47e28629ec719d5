"""A float64 run draws the numbers of the float32 run, with more digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from numpy.testing import assert_allclose
from scipy import stats

import curvoco as cv
from curvoco.game.random_streams import align_draws


def draw_from_simple_samplers(key):
    keys = random.split(key, 3)
    return {
        "uniform": random.uniform(key, (8,)),
        "normal": random.normal(key, (8,)),
        "bernoulli": random.bernoulli(key, 0.3, (32,)),
        "randint": random.randint(key, (8,), -3, jnp.arange(8) + 100_000),
        "choice": random.choice(key, 50, (8,)),
        "batched randint": jax.vmap(lambda key: random.randint(key, (3,), 0, 99))(keys),
        "in a branch": jax.lax.cond(True, random.exponential, random.laplace, key),
    }


def draw_from_iterative_samplers(key):
    return {
        "gamma": random.gamma(key, jnp.array([0.3, 2.0, 50.0])),
        "beta": random.beta(key, 2.0, 3.0, (4,)),
        "poisson": random.poisson(key, 4.0, (8,)),
        "permutation": random.permutation(key, 9),
        "categorical": random.categorical(key, jnp.zeros(5), shape=(16,)),
        "weighted choice": random.choice(key, 3, (16,), p=jnp.array([0.2, 0.3, 0.5])),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw",
    [draw_from_simple_samplers, pytest.param(draw_from_iterative_samplers, marks=pytest.mark.slow)],
)
def test_samplers_draw_the_same_numbers_in_both_widths(draw):
    narrow = jax.jit(draw)(random.key(1))
    with jax.enable_x64(True):
        wide = jax.jit(align_draws(draw))(random.key(1))
    for name, values in narrow.items():
        assert_allclose(wide[name], values, rtol=1e-4, atol=1e-6, err_msg=name)


def test_the_extra_digits_are_uniform_and_wide_ranges_are_kept(x64):
    @jax.jit
    @align_draws
    def draw(key):
        return random.uniform(key, (4096,)), random.randint(key, (4096,), 0, 2**40)

    uniform, integers = map(np.asarray, draw(random.key(0)))
    assert stats.kstest(uniform * 2**32 % 1, "uniform").pvalue > 0.01
    assert stats.kstest(integers / 2**40, "uniform").pvalue > 0.01
    assert stats.kstest(uniform.astype(np.float32) * 2.0**32 % 1, "uniform").pvalue < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [random.gamma, random.loggamma])
def test_gamma_keeps_its_implicit_derivative(sampler):
    def draw(alpha):
        return sampler(random.key(0), alpha, (4,)).sum()

    expected = jax.grad(draw)(0.7)
    with jax.enable_x64(True):
        assert jax.grad(align_draws(draw))(0.7) == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.slow
def test_a_trajectory_does_not_depend_on_the_dtype_of_the_rest_of_the_call():
    game = cv.envs.Gaussian([0.1, -0.5]), cv.sets.Ball(2)
    alone = cv.simulate(cv.learners.OGD(), *game, rounds=100, seeds=8)
    both = cv.simulate([cv.learners.OGD(), cv.learners.OGD(1e-13)], *game, rounds=100, seeds=8)
    assert (alone.attrs["dtype"], both.attrs["dtype"]) == ("float32", "float64")
    assert_allclose(both["final"][0], alone["final"][0], rtol=1e-4)
