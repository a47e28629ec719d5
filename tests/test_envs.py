import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import BUILT_IN, COIN, ELLIPSE, Fixed, Rule

import curvoco as cv

KEY = jax.random.key(0)


def draws(env, dim, learner=BUILT_IN["FTL"], name="gradients", rounds=200, **options):
    """[seed, round, coordinate]"""
    options |= {"rounds": rounds, "record": range(1, rounds + 1), "keep": [name], "seeds": 500}
    return cv.simulate(learner, env, cv.sets.Ball(dim), **options)[name].to_numpy()[0]


def largest_z_score(flips, p):
    """Of the mean, and of the correlations across seeds, coordinates and rounds at many lags."""
    scores = (flips - p) / np.sqrt(p * (1 - p))
    products = [scores, scores[1:] * scores[:-1], scores[..., 1:] * scores[..., :-1]]
    products += [scores[:, lag:] * scores[:, :-lag] for lag in range(1, 66)]
    return max(abs(product.sum()) / np.sqrt(product.size) for product in products)


@pytest.mark.slow
@pytest.mark.parametrize("p", [0.5, 0.25, 0.7, 0.03])
def test_coins_are_independent_with_probability_p(p):
    gradients = draws(cv.envs.Coin(0.25, p, dim=4), 4)
    flips = gradients[..., :3] > 0
    assert np.all(gradients[..., 3] == -0.25) and np.all(np.abs(gradients[..., :3]) == 1)
    assert largest_z_score(flips, p) < 4
    assert largest_z_score(flips, p + 0.01) > 4
    assert largest_z_score(np.concatenate([flips[:, :32], flips], axis=1), p) > 4


def test_certain_coins():
    for p in 0, 1:
        assert np.all(draws(cv.envs.Coin(0.25, p, dim=4), 4)[..., :3] == 2 * p - 1)


@pytest.mark.slow
def test_coins_fall_the_same_way_in_both_dtypes():
    env = cv.envs.Coin(0.25, 0.7, dim=4)
    np.testing.assert_array_equal(draws(env, 4), draws(env, 4, dtype="float64"))


@pytest.mark.slow
def test_beta_coin_draws_its_bias_once():
    heads = np.sum(draws(cv.envs.BetaCoin(0.5, k=2), 2)[..., 0] > 0, axis=1)
    jittered = heads + np.random.default_rng(0).random(500)

    def fit(k):
        cdf = stats.betabinom(200, k, k).cdf(np.arange(-1, 201))
        return stats.kstest(np.interp(jittered, np.arange(202), cdf), "uniform").pvalue

    assert fit(2) > 1e-3 > fit(4)


@pytest.mark.slow
def test_no_draw_is_used_twice():
    """Not across seeds or rounds, nor by a learner that splits its key or folds a round into it."""

    def sample(key):
        return jnp.stack([jax.random.uniform(k) for k in (key, *jax.random.split(key))]) / 2

    def dither(x, g, problem):
        keys = [
            problem.key,
            jax.random.fold_in(problem.key, 1),
            jax.random.split(problem.key, 3)[2],
        ]
        return jnp.stack([jax.random.uniform(key) for key in keys]) / 2

    env = cv.envs.Stochastic(sample, lipschitz=1)
    options = {"learner": Rule(dither), "rounds": 8, "dtype": "float64"}
    numbers = [draws(env, 3, seed=seed, **options) for seed in (0, 1, 2**32)]
    numbers.append(draws(env, 3, name="decisions", **options)[:, 1])
    numbers = np.concatenate([array.ravel() for array in numbers])
    assert len(np.unique(numbers)) == len(numbers)


def test_sequence_finds_its_own_bound():
    assert cv.envs.Sequence([[3, 4], [1, 0]]).gradient_bound(ELLIPSE) == 5
    assert cv.envs.Sequence([[3, 4]], lipschitz=7).gradient_bound(ELLIPSE) == 7


@pytest.mark.slow
def test_a_stochastic_mean_gives_pseudo_regret():
    mean = np.array([0.0, -0.4])

    def sample(key):
        return mean + jax.random.uniform(key, (2,), minval=-0.5, maxval=0.5)

    ways = [{"mean": mean}, {"mean_loss": lambda x: x @ mean + 3}]
    ways.append({"mean": mean, "loss": lambda x, z: z @ x})
    for way in ways:
        env = cv.envs.Stochastic(sample, lipschitz=2, **way)
        run = cv.rollout(Fixed((0.3, 0.25)), env, ELLIPSE, KEY, rounds=10)
        np.testing.assert_allclose(run.regret, 0.1 * np.arange(1, 11), rtol=1e-6)


def test_a_curved_loss_may_have_a_named_comparator():
    def squared(x, z):
        return jnp.sum((x - z) ** 2)

    env = cv.envs.Stochastic(lambda key: jnp.array([0.1, 0.0]), squared, lipschitz=3)
    run = cv.rollout(Fixed((0.3, 0.0)), env, ELLIPSE, KEY, rounds=5, comparator=[0.1, 0])
    assert run.regret[-1] == pytest.approx(5 * 0.04)


def test_a_mean_is_refused_where_it_does_not_fix_the_expected_loss():
    env = cv.envs.Stochastic(
        lambda key: jax.random.normal(key, (2,)), lambda x, z: x @ z**2, lipschitz=9, mean=[0, 0]
    )
    with pytest.raises(ValueError, match="not linear in z"):
        cv.rollout(BUILT_IN["OGD"], env, ELLIPSE, KEY, rounds=5)


@pytest.mark.slow
def test_a_derivative_that_would_miss_the_jumps_is_refused():
    def regret(env):
        return cv.rollout(BUILT_IN["OGD"], env, ELLIPSE, KEY, rounds=40).regret[-1]

    with pytest.raises(TypeError, match="Coin.p"):
        jax.grad(lambda p: regret(cv.envs.Coin(0.5, p)))(0.6)
    with pytest.raises(TypeError, match="BetaCoin.k"):
        jax.grad(lambda k: regret(cv.envs.BetaCoin(0.5, k)))(2.0)
    slope = float(regret(cv.envs.Coin(0.51)) - regret(cv.envs.Coin(0.49))) / 0.02
    assert jax.grad(lambda d: regret(cv.envs.Coin(d)))(COIN.drift) == pytest.approx(slope, 0.01)


@pytest.mark.parametrize(
    ("attack", "loss", "lipschitz", "largest"),
    [
        ("zigzag", lambda x, z: (x - z) @ (x - z), 2.2, 4),
        ("zigzag", lambda x, z: 5 * z @ x, 0.5, 5),
        ("flip", lambda x, z: (z - jnp.array([0.1, 0])) @ x, 1e-3, 0.2),
    ],
)
def test_default_bound_of_an_attack_covers_a_users_loss(attack, loss, lipschitz, largest):
    """On the unit ball with the clean z = (0.1, 0), `largest` is the largest attacked gradient."""
    clean = cv.envs.Stochastic(lambda key: jnp.array([0.1, 0]), loss, lipschitz=lipschitz)
    bound = jax.jit(cv.envs.Corrupted(clean, 99, attack).gradient_bound)(cv.sets.Ball(2))
    assert largest <= bound <= 1.11 * largest


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cv.envs.Coin(0.1, p=1.5), "p must be between 0 and 1, got 1.5"),
        (lambda: cv.envs.Coin(np.inf), "drift must be finite"),
        (lambda: cv.envs.BetaCoin(0.1, k=0), "k must be positive"),
        (lambda: cv.envs.Sequence([[1, 2], [3, np.nan]]), r"finite, got nan at index \[1, 1\]"),
        (lambda: cv.envs.Sequence([[1, 2], [3]]), "rows differ in length"),
        (lambda: cv.envs.Sequence([1, 2]), r"gradients must have shape \[rounds, dim\]"),
        (lambda: cv.envs.Stochastic("normal", lipschitz=1), "sample must be a Python function"),
        (lambda: cv.envs.Stochastic(abs, lipschitz=0), "lipschitz must be positive"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
