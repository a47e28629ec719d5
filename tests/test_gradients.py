"""Derivatives of a run: against finite differences, refused where they would mislead, and cheap."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from roster import ROSTER, hinted_coin, sample_pairs
from support import COIN, ELLIPSE, slow

import curvoco as cv
from curvoco import envs, learners, sets
from curvoco.base.calculus import NoDerivative, long_scan
from curvoco.base.pytrees import is_real

KEY = jax.random.key(0)
TURN = np.linalg.qr(np.random.default_rng(1).normal(size=(3, 3)))[0]
SETS = {
    "disc": sets.Ball(2, 0.7, [0.1, -0.2]),
    "ball": sets.Ball(10, 0.7),
    "ellipsoid": sets.Ellipsoid([0.9, 0.4, 0.6], rotation=TURN),
    "lp": sets.LpBall(3, 1.5, 0.7),
    "box": sets.Box([-0.5, -0.2, 0.1], [0.6, 0.3, 0.5]),
    "l1": sets.LpBall(3, 1, 0.9),
    "polytope": sets.Polytope([[1, 0.2], [-1, 0.4], [0.1, -1], [0.3, 1]], [0.5, 0.6, 0.4, 0.7]),
}
GIVEN = {
    "ogd": learners.OGD(0.4),
    "adagrad_norm": learners.AdaGrad(0.6, epsilon=0.1),
    "ons": learners.ONS(gamma=0.3, initial_matrix=0.8),
    "metagrad_full": learners.MetaGrad(1.5),
    "metagrad_sketch": learners.MetaGrad(1.5, sketch=2),
    "optimistic_omd": learners.OptimisticOMD(0.2),
    "bayes": learners.Bayes(),
}
PLAYERS = {
    "disc": ROSTER,
    "ball": ["ons", "maler", "metagrad_full", "metagrad_sketch"],
    "ellipsoid": ROSTER,
    "lp": ["ogd", "ftl", "ons"],
    "box": ["ogd", "adagrad_diag", "ons", "metagrad_coord"],
    "l1": ["ogd"],
    "polytope": ["ogd"],
}
DISCONTINUOUS = (
    "adagrad_diag",
    "metagrad_coord",
    "metagrad_full",
    "metagrad_sketch",
    "one_projection",
)


def agrees_with_differences(function, *parts, rtol=2e-5):
    """Along a random direction in the real numbers of each part in turn."""
    leaves, structure = jax.tree.flatten(parts)
    owners = [i for i, part in enumerate(parts) for _ in jax.tree.leaves(part)]
    rng = np.random.default_rng(2)
    ways = [rng.normal(size=np.shape(leaf)) if is_real(leaf) else None for leaf in leaves]

    def moved(steps):
        triples = zip(leaves, owners, ways, strict=True)
        changed = [leaf if way is None else leaf + steps[i] * way for leaf, i, way in triples]
        return function(*jax.tree.unflatten(structure, changed))

    both, step = jax.jit(jax.value_and_grad(moved)), 1e-6
    expected = [(both(h)[0] - both(-h)[0]) / (2 * step) for h in step * np.eye(len(parts))]
    assert_allclose(both(np.zeros(len(parts)))[1], expected, rtol=rtol, atol=1e-6)


def list_cases():
    pairs = [(name, kind) for kind, names in PLAYERS.items() for name in names]
    quick = [("ons", "disc")]
    required = [*quick, ("ogd", "lp"), ("ogd", "l1"), ("ogd", "polytope"), ("ons", "ball")]
    return [pair if pair in quick else slow(*pair) for pair in sample_pairs(pairs, required)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "place"), list_cases())
def test_each_learner_on_each_set(x64, name, place):
    """In the settings, the set and the losses. Drawn losses have pseudo-regret."""
    domain, rounds = SETS[place], 25
    dim, rng = len(domain.center), np.random.default_rng(0)
    table = rng.uniform(-0.5, 0.9, (rounds, dim)) / dim**0.5
    is_drawn = place in ("disc", "lp", "l1")
    losses = envs.Gaussian(table[0], 0.3, 1.5) if is_drawn else envs.Sequence(table, 1.1)
    options = {"rounds": rounds, "pathwise": is_drawn and name in DISCONTINUOUS}

    def regret(learner, domain, env):
        if name == "bayes":
            learner = learners.Bayes(hinted_coin(dim).env)
        env = envs.Hinted(env, 0.2) if name == "hints" else env
        if isinstance(domain, sets.Ellipsoid):  # which must stay a rotation
            domain = dataclasses.replace(domain, rotation=TURN)
        runs = jax.vmap(lambda key: cv.rollout(learner, env, domain, key, **options))
        return runs(jax.random.split(KEY, 3)).regret[:, -1] @ np.array([1.0, 0.7, 0.2])

    learner = GIVEN.get(name) or ROSTER[name]()
    if name == "optax":
        learner = learners.FromOptax("adam", {"learning_rate": 0.1, "b1": 0.8, "eps_root": 0.01})
    agrees_with_differences(regret, learner, domain, losses)


def final(learner, env, domain, rounds=20, key=KEY):
    return cv.rollout(learner, env, domain, key, rounds=rounds, record=[rounds]).regret[0]


@pytest.mark.parametrize("learner", [slow(learners.ONS()), slow(learners.Maler())], ids=repr)
def test_equal_eigenvalues_on_a_ball_in_float32(learner):
    """Two of the four directions see no gradient, so their eigenvalues never part."""
    table = np.random.default_rng(0).uniform(0, 0.7, (60, 4)) * [1, 1, 0, 0]

    def regret(shift):
        losses = envs.Sequence(table + shift * np.array([0.3, -0.5, 0.2, 0.1]), 1.0)
        return final(learner, losses, sets.Ball(4, 0.5 + shift), rounds=60)

    slope = jax.grad(regret)(0.0)
    with jax.enable_x64(True):
        expected = float(regret(1e-6) - regret(-1e-6)) / 2e-6
    assert_allclose(slope, expected, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("record", [None, [7, 300, 1031]])
def test_a_run_of_many_blocks(x64, record):
    """1031 is prime, so the last block is short."""
    table = np.random.default_rng(0).uniform(-0.5, 0.7, (1031, 2))

    def regret(learner, domain, env):
        run = cv.rollout(learner, env, domain, KEY, rounds=1031, record=record)
        return run.regret.mean() + run.decisions.mean()

    agrees_with_differences(regret, learners.OGD(0.4), SETS["disc"], envs.Sequence(table, 1.1))


@pytest.mark.slow
def test_through_a_comparator_that_is_solved_for(x64):
    env = envs.LeastSquares([0.9, -0.8], features=np.random.default_rng(0).normal(size=(5, 2)))
    agrees_with_differences(final, learners.OGD(0.2), env, SETS["disc"], rtol=1e-4)


@pytest.mark.parametrize("length", [slow(1), slow(144), 131, slow(1100 * 1024 + 1)])
def test_a_long_scan_is_a_scan(x64, length):
    def plain(step, first, length):
        return lax.scan(lambda carry, _: step(carry), first, length=length)

    def total(scan, rate, start):
        def step(carry):
            x, t = carry
            return (jnp.sin(rate * x + t), t + 1), x * jnp.cos(t)

        (last, _), seen = scan(step, (start, 0), length)
        return last + seen @ jnp.linspace(0, 1, length)

    def answers(scan):
        def batch(rate):
            return jax.vmap(lambda start: total(scan, rate, start))(jnp.array([0.1, 0.4])).sum()

        return jax.jit(lambda rate: (batch(rate), jax.value_and_grad(batch)(rate)))(0.7)

    assert_allclose(*(jax.tree.leaves(answers(scan)) for scan in (long_scan, plain)), rtol=1e-9)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives(x64):
    def regret(step_size):
        return final(learners.OGD(step_size), envs.Gaussian([0.1, 0.3]), ELLIPSE, rounds=150)

    slope = jax.jit(jax.grad(regret))
    assert_allclose(jax.jacfwd(regret)(0.3), slope(0.3), rtol=1e-9)
    expected = (slope(0.3 + 1e-7) - slope(0.3 - 1e-7)) / 2e-7
    assert_allclose(jax.jit(jax.hessian(regret))(0.3), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("record", [[10**5], None])
def test_the_memory_for_a_derivative_is_bounded(record):
    """One copy of the decisions would take 1638 MB."""

    def regret(step_size):
        game = learners.OGD(step_size), envs.Coin(0.1, dim=16), sets.Ball(16)
        runs = jax.vmap(lambda key: cv.rollout(*game, key, rounds=10**5, record=record))
        return runs(jax.random.split(KEY, 256)).regret[:, -1].mean()

    compiled = jax.jit(jax.grad(regret)).lower(0.5).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256e6


FTL, BOX, NOISE = learners.FTL(), sets.Box([-1, -1], [1, 1]), envs.Gaussian([0.1, 0.3])
SIDES = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])


def noisy(mean, dim=2):
    return envs.Gaussian(jnp.full(dim, mean))


REFUSED = {
    "Coin.p": lambda v: (learners.OGD(), envs.Coin(0.1, v), ELLIPSE),
    "FTL's losses": lambda v: (FTL, noisy(v), BOX),
    "FTL's losses on a set": lambda v: (FTL, noisy(v, 1), sets.Ball(1)),
    "FTL's losses on a set that": lambda v: (learners.ABProd(), noisy(v), sets.Simplex(2)),
    "OFW's losses": lambda v: (learners.OFW(), noisy(v), sets.LpBall(2, 1)),
    "Bayes's losses": lambda v: (learners.Bayes(envs.BetaCoin(v, 4)), COIN, BOX),
    "Polytope.A": lambda v: (FTL, NOISE, sets.Polytope(SIDES + v / 9, np.ones(4))),
    "Truncated.normal": lambda v: (FTL, NOISE, sets.Truncated(BOX, jnp.array([v, 1]), 0.5)),
}


@pytest.mark.parametrize(
    "name", [n if n in ("Coin.p", "FTL's losses", "Polytope.A") else slow(n) for n in REFUSED]
)
def test_a_derivative_that_is_not_that_of_the_expectation_is_refused(name):
    with pytest.raises(NoDerivative, match=name):
        jax.eval_shape(jax.grad(lambda v: final(*REFUSED[name](v), rounds=200)), 0.3)


def test_the_leader_has_a_derivative_in_the_size_of_a_box():
    """Its regret is in proportion to the size, in every run."""

    def regret(size):
        return final(FTL, NOISE, sets.Box(-size * jnp.ones(2), size * jnp.ones(2)), rounds=200)

    value, slope = jax.jit(jax.value_and_grad(regret))(0.5)
    assert value > 0
    assert_allclose(slope, value / 0.5, rtol=1e-4)


@pytest.mark.slow
def test_the_mean_derivative_is_that_of_the_exact_expectation(x64):
    """On the disc, after one draw `g ~ N((m, 0), I)`, FTL's expected direction is known."""
    from scipy.special import ive

    def exact(m):
        along = (np.pi / 8) ** 0.5 * m * (ive(0, m * m / 4) + ive(1, m * m / 4))
        return m + m * (1 - along)

    def regret(m, key):
        return final(FTL, envs.Gaussian(jnp.array([m, 0])), sets.Ball(2), rounds=2, key=key)

    slopes = jax.jit(jax.vmap(jax.grad(regret), (None, 0)))(1.0, jax.random.split(KEY, 10**5))
    assert_allclose(slopes.mean(), (exact(1 + 1e-6) - exact(1 - 1e-6)) / 2e-6, atol=0.02)
