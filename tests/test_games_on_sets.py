"""Every learner on the sets, and the sets on the fast engines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import BUILT_IN, slow_but
from zoo import DIM, VECTORS, small

import curvoco as cv
from curvoco import sets


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow_but(VECTORS, set(VECTORS) - {"polytope"}))
def test_the_scalar_engine_follows_a_plain_loop(kind):
    domain, rng = small(kind), np.random.default_rng(0)
    gradients = rng.normal(size=(30, DIM)) + 0.5
    env = cv.envs.Sequence(gradients, lipschitz=6.0)
    result = cv.simulate(BUILT_IN["OGD"], env, domain, rounds=30, seeds=1, engine="scalar")
    x, loss = domain.center, 0
    for t, g in enumerate(gradients, 1):
        x, loss = domain.project(x - domain.diameter / (6 * t**0.5) * g), loss + g @ x
    assert_allclose(result["final"].item(), loss + domain.support(-gradients.sum(0)), rtol=1e-4)


@pytest.mark.slow
def test_experts_project_in_their_metrics_on_the_scalar_engine():
    game = BUILT_IN["Maler"], cv.envs.Coin(0.1), sets.Box([-1, -0.5], [0.5, 1])
    scalar, plain = (
        cv.simulate(*game, rounds=16, seeds=8, engine=engine) for engine in ("scalar", "vmap")
    )
    assert_allclose(scalar["final"], plain["final"], rtol=1e-5)


@pytest.mark.slow
def test_matrices_run_through_every_learner():
    """The Frobenius ball is a Euclidean ball, though it is projected onto quite differently."""
    gradients = np.random.default_rng(0).normal(size=(40, 2, 2)) + 1
    games = [
        (cv.envs.Sequence(gradients.reshape(40, 4)), sets.Ball(4)),
        (cv.envs.Sequence(gradients), sets.SchattenBall((2, 2), 2)),
    ]
    plain, matrix = (
        cv.simulate(BUILT_IN, *game, rounds=40, seeds=1, keep="decisions", engine="vmap")
        for game in games
    )
    assert matrix["decisions"].dims[-2:] == ("row", "column")
    assert_allclose(matrix["regret"], plain["regret"], atol=1e-3)


@pytest.mark.slow
def test_a_set_of_one_point_has_no_regret():
    result = cv.rollout(
        BUILT_IN["Maler"], cv.envs.Coin(0.5, dim=1), sets.Simplex(1), jax.random.key(0), rounds=3
    )
    assert_allclose(result.regret, 0)


@pytest.mark.slow
def test_a_derivative_that_misses_the_leaders_jumps_is_refused():
    def regret(drift, upper):
        game = cv.envs.Coin(drift), sets.Box(-1.0, jnp.full(2, upper))
        return cv.rollout(BUILT_IN["FTL"], *game, jax.random.key(0), rounds=5).regret[-1]

    with pytest.raises(TypeError, match="its decisions jump"):
        jax.grad(regret)(0.5, 1.0)
    assert jax.grad(regret, 1)(0.5, 1.0) == pytest.approx(
        0.25
    )  # only round 1, at the centre, loses


@pytest.mark.slow
def test_sets_nest_in_an_experiment_file_and_sweep(tmp_path):
    (tmp_path / "cut.toml").write_text("""
        rounds = 20
        seeds = 2
        engine = "vmap"
        env = { kind = "Coin", drift = 0.5 }
        learners = { kind = "FTL" }
        sweep = { "domain.domain.radius" = [1, 2], "domain.offset" = [0.25, 0.5] }
        [domain]
        kind = "Truncated"
        domain = { kind = "LpBall", dim = 2, p = inf }
        normal = [0, 1]
        offset = 0
    """)
    result = cv.simulate(**cv.experiment.read(tmp_path / "cut.toml"))
    cv.save(result, tmp_path / "cut.nc")
    # FTL starts midway between the bottom and the plane, and is at the plane from round 2 on.
    first = cv.load(tmp_path / "cut.nc")["regret"].isel(learner=0, round=0)
    assert_allclose(first, np.add.outer([1, 2], [0.25, 0.5]) / 4, rtol=1e-5)
