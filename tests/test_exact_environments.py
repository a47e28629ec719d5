"""Adversaries and corruption, against values known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from support import COIN, ELLIPSE, Fixed, reference

import curvoco as cv
from curvoco import envs

EXACT = reference("exact_environments")
FTL, BAYES, KEY = cv.learners.FTL(), cv.learners.Bayes(), jax.random.key(0)


def final(learner, env, domain, rounds, seeds=4096, **options):
    result = cv.simulate(
        learner, env, domain, rounds=rounds, seeds=seeds, record=[rounds], **options
    )
    return result.isel(learner=0, round=0)


def z_score(result, exact):
    return abs(result["regret"].item() - exact) / (result["stderr"].item() + 1e-5)


@pytest.mark.slow
def test_ftl_on_boxes():
    for case in EXACT["ftl_box"]:
        half = np.array(case["half_widths"])
        game = FTL, envs.IndependentCoins(case["means"]), cv.sets.Box(-half, half), case["T"]
        assert z_score(result := final(*game), case["pseudo_regret"]) < 4
        assert case["T"] > 100 or z_score(result, case["limit"]) > 2.5


@pytest.mark.slow
@pytest.mark.parametrize("notion", ["pseudo", pytest.param("hindsight", marks=pytest.mark.slow)])
def test_ftl_on_lp_balls(notion):
    for case in EXACT["ftl_lp"]:
        game = FTL, envs.Coin(case["L"], case["p"]), cv.sets.LpBall(2, case["p_norm"]), case["T"]
        assert z_score(final(*game, 2048, regret=notion), case[f"{notion}_regret"]) < 4


@pytest.mark.slow
def test_ftl_on_the_zigzag():
    for case in EXACT["ftl_zigzag"]:
        is_lp = case["set"] == "lp"
        domain = cv.sets.LpBall(2, case["p_norm"]) if is_lp else cv.sets.Ellipsoid([1, case["lam"]])
        result = final(FTL, envs.Zigzag(case["L"]), domain, case["T"], 1, dtype="float64")
        assert result["regret"].item() == pytest.approx(case["hindsight_regret"], rel=1e-9)


@pytest.mark.slow
def test_fair_signs_on_a_line_tell_the_notions_apart():
    game = FTL, envs.IndependentCoins([0.0]), cv.sets.Box(-1, 1), 10_000
    assert final(*game)["regret"] == 0
    assert z_score(final(*game, regret="hindsight"), 79.79) < 4


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["flip", "zigzag"])
def test_ftl_under_corruption(attack):
    for case in (case for case in EXACT["ftl_corrupted"] if case["attack"] == attack):
        # The flip costs the same in every round, so its budget alone can end it.
        env = envs.Corrupted(envs.Coin(case["L"], case["p"]), case["corruption"])
        if attack == "zigzag":
            env = envs.Corrupted(env.env, 1e4, envs.ZigzagAttack(case["tau"]))
        pseudo, clean = (final(FTL, env, ELLIPSE, case["T"], regret=r) for r in (None, "clean"))
        assert pseudo.attrs["regret"] == "pseudo"
        assert z_score(pseudo, case["regret"]) < 4 < z_score(pseudo, case["clean_regret"])
        assert z_score(clean, case["clean_regret"]) < 4
        assert pseudo["corruption"] == pytest.approx(case["corruption"], rel=3e-3)
        assert pseudo["final"].mean() == pytest.approx(pseudo["regret"].item(), rel=1e-5)
        if case["p"] != 0.5 and attack == "flip":
            assert (
                z_score(pseudo, case["regret_vs_clean_optimum"])
                > z_score(pseudo, case["regret"]) + 1
            )


@pytest.mark.slow
def test_theorem_7_as_printed():
    for case in EXACT["thm7_printed"]:
        env = envs.Corrupted(envs.BetaCoin(case["L"], case["k"]), case["C"], "printed")
        result = final(BAYES, env, ELLIPSE, case["T"], 2048, dtype="float32")
        assert z_score(result, case["bayes_regret"]) < 4
        assert result["corruption"] == pytest.approx(case["corruption"], rel=1e-4)


@pytest.mark.slow
def test_theorem_7_repaired():
    for case in EXACT["thm7_repaired"]:
        env = envs.Corrupted(envs.HiddenSign(case["L"], case["L"] / 2), case["C"], "repaired")
        pseudo = final(BAYES, env, ELLIPSE, case["tau"], 2048)
        assert z_score(pseudo, case["floor"]) < 4 < z_score(pseudo, case["clean_floor"])
        assert pseudo["corruption"] == pytest.approx(case["corruption"], rel=0.03)
    assert z_score(final(BAYES, env, ELLIPSE, case["tau"], regret="clean"), case["clean_floor"]) < 4


@pytest.mark.slow
def test_a_users_attack_never_exceeds_its_budget(x64):
    def attack(z, decision, t, remaining):
        return jnp.where(t % 3 == 0, decision, z)

    box = cv.sets.Box([-0.2, -0.1], [1.2, 0.6])
    corners = np.array([[-0.2, -0.1], [1.2, -0.1], [-0.2, 0.6], [1.2, 0.6]])
    clean, run = (
        cv.rollout(cv.learners.OGD(), env, box, KEY, rounds=90)
        for env in (COIN, envs.Corrupted(COIN, 7.0, attack))
    )
    remaining, expected = 7.0, np.array(clean.gradients)
    for t in range(2, 90, 3):
        cost = np.abs(corners @ (run.decisions[t] - expected[t])).max()
        if cost <= remaining:
            remaining, expected[t] = remaining - cost, run.decisions[t]
    assert_allclose(run.gradients, expected, atol=1e-12)
    assert 0 <= remaining < 1
    with pytest.raises(ValueError, match="depends on all the seeds"):
        cv.rollout(FTL, envs.Corrupted(COIN, 7.0), ELLIPSE, KEY, rounds=3, regret="pseudo")


@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge", "portfolio"])
def test_the_cost_of_changing_a_model_is_certified(x64, loss):
    rng, domain = np.random.default_rng(0), cv.sets.Box([0.1, 0.2], [2.0, 1.0])
    rows, labels = rng.uniform(0.1, 2, (20, 2)), rng.choice([-1.0, 1.0], 20)
    env = envs.Portfolio(rows) if loss == "portfolio" else envs.Data(rows, labels, loss)
    grid = np.stack(np.meshgrid(np.linspace(0.1, 2, 30), np.linspace(0.2, 1, 30)), -1).reshape(
        -1, 2
    )

    @jax.jit
    @jax.vmap
    def costs(new, old):
        seen = jax.vmap(lambda x: jnp.abs(env.loss(x, new) - env.loss(x, old)))(grid).max()
        return env.loss_change(new, old, domain), seen

    for changed in (rows[::-1], labels[::-1]), (rows, labels / 2), (rows, labels * 3):
        bound, seen = costs(changed, (rows, labels))
        assert np.all(bound >= seen - 1e-12)
    assert_allclose(*costs((rows, -labels), (rows, labels)), atol=1e-12)


@pytest.mark.slow
def test_corruption_of_a_curved_loss_moves_the_shared_comparator():
    """The mean loss is `|x|^2 / 2 - x_2 / 2`, and the drift is reversed for 20 rounds."""
    env = envs.Corrupted(envs.StronglyConvex(COIN, 1.0), 20.0)
    result = cv.simulate(
        Fixed((0.0, 0.0)), env, cv.sets.Ball(2), rounds=100, seeds=3, record=[10, 60]
    )
    assert_allclose(result["regret"][0], [10 / 8, 60 / 6**2 / 2], atol=1e-3)
    assert_allclose(result["final"][0], 100 * 0.3**2 / 2, atol=1e-3)


@pytest.mark.slow
def test_an_sea_reports_its_variance_and_drift_and_shares_its_comparator():
    def choose(t, key):
        return envs.Sphere(jnp.array([jax.random.rademacher(key, ()), -0.25]), 0.5)

    env = envs.SEA(choose, lipschitz=1.6)
    result = final(Fixed((0.0, 0.0)), env, cv.sets.Ball(2), 16)
    assert result["variance"] == pytest.approx(16 * 0.25)
    assert result["drift"] == pytest.approx(15 * 2, rel=0.02)
    assert result["regret"] == pytest.approx(4, abs=0.01)  # each seed's own best point gives 5.3


@pytest.mark.slow
@pytest.mark.parametrize("coin", [envs.Coin(0.0), envs.BetaCoin(0.0, 1e4)])
def test_the_interval_allows_for_a_comparator_that_was_fitted_to_noise(coin):
    """The changed losses have mean zero, whatever is hidden, and so has the regret."""
    env = envs.Corrupted(coin, 1e4, lambda z, x, t, _: jnp.sign(z) * (-1) ** t)
    result = final(Fixed((0.0, 0.0)), env, cv.sets.Ball(2), 100, 256)
    assert result["lower"] < 0 < result["regret"] < 2  # each seed's own best point gives 8


def test_a_checkpoint_keeps_the_measures_and_the_shared_comparator(tmp_path):
    game = FTL, envs.Corrupted(envs.Coin(0.5, 0.6), 5.0), ELLIPSE
    options = {"rounds": 30, "seeds": 8, "keep": "curves", "checkpoint": tmp_path}
    first, again = (cv.simulate(*game, **options) for _ in range(2))
    xr.testing.assert_identical(first, again)
    assert_allclose(first["curves"].mean("seed"), first["regret"], atol=1e-5)
    xr.testing.assert_equal(cv.load(tmp_path)[list(first)], first)


@pytest.mark.slow
def test_an_adversary_sees_the_decision_and_its_memory():
    env = envs.Adversary(lambda decision, memory: (memory, decision), lipschitz=1, memory=[1, 0])
    run = cv.rollout(cv.learners.OGD(), env, ELLIPSE, KEY, rounds=6)
    assert_allclose(run.gradients, np.vstack([[1, 0], run.decisions[:-1]]))
    assert cv.rollout(FTL, envs.Contrarian(), ELLIPSE, KEY, rounds=50).regret[-1] >= 25


@pytest.mark.slow
def test_a_learner_that_foresees_its_round_pays_the_drawn_loss():
    env, ball = envs.Hinted(COIN), cv.sets.Ball(2)
    result = cv.simulate(
        cv.learners.Hints(),
        env,
        ball,
        rounds=40,
        seeds=2,
        record=range(1, 41),
        keep=["decisions", "gradients"],
    )
    paid = (result["gradients"] * (result["decisions"] - np.array([0, 1]))).sum(
        ["round", "coordinate"]
    )
    assert_allclose(result["final"], paid, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: envs.Corrupted(COIN, -1), "budget must be at least 0"),
        (lambda: envs.Corrupted(COIN, 1, "flop"), "Did you mean 'flip'"),
        (lambda: envs.Corrupted(envs.Corrupted(COIN, 1), 1), "must be stochastic"),
        (lambda: envs.Corrupted(COIN, 1, "repaired"), "corrupts a HiddenSign, not a Coin"),
        (lambda: envs.Corrupted(COIN, 1, lambda z, *_: z[0]), r"z of shape \(2,\)"),
        (lambda: envs.Corrupted(envs.Logistic([1, 1]), 1, "zigzag"), "whose z is a gradient"),
        (lambda: envs.Corrupted(envs.Logistic([1, 1]), 1), "is not affine"),
        (
            lambda: envs.Corrupted(
                envs.Data([[1, 1]], [1], lambda p, y: (p - y) ** 4, "resampled"), 1
            ),
            "cannot be certified",
        ),
        (lambda: envs.Adversary(lambda x: x, lipschitz=1), "choose has the parameter x"),
        (lambda: envs.SEA(lambda t: jnp.ones(2), lipschitz=2), "the choice of an SEA must be like"),
        (
            lambda: envs.Corrupted(
                envs.Stochastic(
                    lambda key: jnp.ones(2),
                    lambda x, z: (x - z) @ (x - z),
                    lipschitz=5,
                    mean=[1, 1],
                ),
                1,
            ),
            "needs lipschitz",
        ),
        (lambda: envs.Zigzag(), "needs the mean loss"),
        (lambda: envs.Gaussian([0, 0, 1]), "dimension mismatch"),
        (lambda: envs.Portfolio([[1, 2]]), "over the set must be positive"),
    ],
)
def test_what_is_not_defined_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cv.simulate(FTL, make(), ELLIPSE, rounds=3, seeds=2, regret="pseudo")
