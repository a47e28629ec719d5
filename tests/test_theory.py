"""Bounds and exact values, against reference values, enumeration and runs."""

import itertools

import bounds
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from roster import FULL_MATRIX
from scipy import special, stats
from support import COIN, ELLIPSE, Fixed, reference, slow, zigzag

import curvoco as cv
from curvoco import envs, learners, sets, theory
from curvoco.envs import BetaCoin, Coin, Corrupted, FlipAttack, HiddenSign, ZigzagAttack
from curvoco.theory import Inapplicable, bayes_floor, certificate, ftl_regret, pathwise, tables

FILES = "curvature", "exact_regret", "exact_environments", "exact_constants"
CASES = {name: cases for file in FILES for name, cases in reference(file).items()}
DISC, L4, SQUARE = sets.Ball(2), sets.LpBall(2, 4), sets.Box([-1, -1], [1, 1])
TILTED = sets.Ellipsoid([1.0, 0.4], [0.3, -2.0], [[0.6, -0.8], [0.8, 0.6]])
TWO_COINS, DECADES = envs.IndependentCoins([0.2, -0.5]), [1e4, 1e5, 1e6]
BOWL = envs.StronglyConvex(Coin(1 / 128), 0.5, [0.0, 1.0])
SQUARES = envs.ExpConcave([0, 33 / 32])
UNIVERSAL = {
    "u": learners.Reference(),
    "u_plus": learners.Reference(plus=True),
    "maler": learners.Maler(),
    "metagrad_2016": learners.MetaGrad2016(),
    "metagrad_full": learners.MetaGrad(),
}


def close(value, expected, tolerance=1e-9):
    np.testing.assert_allclose(value, expected, rtol=tolerance, atol=tolerance)


def groups(name, *keys):
    """The cases that share these settings, as those settings and the columns of all the others."""
    for _, same in itertools.groupby(CASES[name], lambda case: [case.get(key) for key in keys]):
        first, *rest = same
        columns = {key: np.array([case[key] for case in (first, *rest)]) for key in first}
        yield columns | {key: first[key] for key in keys if key in first}


def plane(case):
    return sets.Ellipsoid([1, case["lam"]]) if "lam" in case else sets.LpBall(2, case["p_norm"])


def mean_of(g):
    return envs.Sphere(g, 0.1)


@pytest.mark.parametrize(
    ("group", "make"),
    [
        ("rho_ball", lambda c: sets.Ball(len(c["g"]), c["radius"], c["centre"])),
        ("rho_ellipsoid", lambda c: sets.Ellipsoid(c["semi_axes"])),
        ("rho_box", lambda c: sets.Box(-np.array(c["half_widths"]), c["half_widths"])),
        slow("rho_simplex", lambda c: sets.Simplex(len(c["g"]))),
        slow("rho_lp", lambda c: sets.LpBall(len(c["g"]), c["p"])),
        slow("rho_polytope", lambda c: hull(c["vertices"])),
    ],
)
def test_the_curvature_at_the_optimum(group, make):
    for case in CASES[group]:
        known = theory.constants(make(case), mean_of(case["g"]))
        close([known.rho, known.gamma], [case["rho"] or np.inf, case["gamma_star"]], 1e-6)
        if case["x_star"]:
            close(known.optimum, case["x_star"])


def hull(vertices):
    from scipy.spatial import ConvexHull

    rows = ConvexHull(vertices).equations
    return sets.Polytope(rows[:, :-1], -rows[:, -1])


def test_the_pairs_that_limit_uniform_convexity():
    for case in CASES["lp_uniform_convexity"]:
        ball = sets.LpBall(2, case["p"])
        close(ball.uniform_convexity[:2], [case["kappa"], case["q"]])
        close(theory.chord_kappa(ball, case["x"], case["y"]), case["kappa_at_pair"], 1e-6)
    for case in CASES["lemma16"]:
        most = theory.lemma16_kappa(sets.LpBall(2, case["p"]), case["lemma16_g"], case["lemma16_y"])
        close(most, case["lemma16_kappa_at_pair"], 1e-6)
        assert (case["printed_kappa"] <= most) == case["printed_kappa_valid"]


@pytest.mark.parametrize("group", ["coin", "ftl_lp"])
def test_ftl_on_a_coin(group):
    for case in groups(group, "lam", "p_norm", "L", "p"):
        for notion in "pseudo", "hindsight":
            found = ftl_regret(plane(case), Coin(case["L"], case["p"]), case["T"], regret=notion)
            close(found, case[f"{notion}_regret"])


def test_the_beta_mixture():
    for case in groups("beta_coin", "lam", "L", "k"):
        game = plane(case), BetaCoin(case["L"], case["k"]), case["T"]
        close([ftl_regret(*game), bayes_floor(*game)], [case["ftl_regret"], case["bayes_floor"]])


def test_the_slopes_and_theorem_4():
    for case in CASES["coin_slopes"] + CASES["beta_coin_slopes"]:
        env = BetaCoin(case["L"], case["k"]) if "k" in case else Coin(case["L"], case["p"])
        close(theory.log_slope(plane(case), env), case["log_slope"])
    for case in CASES["thm4_constants"]:
        found = theory.theorem4(plane(case), Coin(case["L"]))
        close(found[2:], [case[name] for name in found._fields[2:]])
        close(found.bound([1, 1], printed=True), -case["delta_printed"])


def test_ftl_on_boxes_and_zigzags():
    for case in groups("ftl_box", "half_widths", "means"):
        box = sets.Box(-np.array(case["half_widths"]), case["half_widths"])
        env = envs.IndependentCoins(case["means"])
        close(ftl_regret(box, env, case["T"]), case["pseudo_regret"])
        close(theory.ftl_limit(box, env), case["limit"])
    for case in groups("ftl_zigzag", "lam", "p_norm", "L"):
        for env in envs.Zigzag(case["L"]), envs.Sequence(zigzag(10**4, case["L"])):
            close(ftl_regret(plane(case), env, case["T"]), case["hindsight_regret"])


@pytest.mark.slow
def test_ftl_under_corruption():
    for case in CASES["ftl_corrupted"]:
        attack = {"flip": FlipAttack, "zigzag": ZigzagAttack}[case["attack"]](case["tau"])
        clean = Coin(case["L"], case["p"])
        game = plane(case), Corrupted(clean, 3 * case["tau"], attack), case["T"]
        found = {
            "corruption": theory.corruption(*game),
            "regret": ftl_regret(*game),
            "clean_regret": ftl_regret(*game, regret="clean"),
            "regret_vs_clean_optimum": ftl_regret(*game, comparator=leader(game[0], case)),
        }
        close(list(found.values()), [case[name] for name in found])


def leader(domain, case):
    with jax.enable_x64(True):
        return np.array(domain.minimize_linear([2 * case["p"] - 1, -case["L"]]))


@pytest.mark.slow
def test_theorem_7_as_printed_and_as_repaired():
    for case in CASES["thm7_printed"]:
        game = plane(case), Corrupted(BetaCoin(case["L"], case["k"]), case["C"], "printed")
        _, tau, drift, _, spent, claimed = theory.theorem7(*game)
        names = "tau", "L_hat", "corruption", "claimed_leading_term", "bayes_regret"
        close([tau, drift, spent, claimed, bayes_floor(*game, case["T"])], [case[n] for n in names])
    for case in CASES["thm7_repaired"]:
        clean = HiddenSign(case["L"], case["lam"] * case["L"])
        game = plane(case), Corrupted(clean, case["C"], "repaired")
        _, tau, _, share, spent, _ = theory.theorem7(*game)
        floor, later = bayes_floor(*game, [tau, 10 * tau])
        found = tau, share, spent, floor, bayes_floor(*game, tau, regret="clean"), later / tau**0.5
        names = "tau", "s", "corruption", "floor", "clean_floor", "floor_over_sqrt_tau"
        close(found, [case[name] for name in names])


def zigzagged(tau):
    return Corrupted(COIN, 3 * tau, ZigzagAttack(tau))


@pytest.mark.parametrize(
    ("name", "domain", "env", "rounds", "expected"),
    [
        ("C1", ELLIPSE, COIN, DECADES, [286, 341, 391]),
        ("C1", ELLIPSE, BetaCoin(0.5, 16), DECADES, [286, 341, 391]),
        ("C1", SQUARE, TWO_COINS, DECADES, [567, 675, 773]),
        ("C2", ELLIPSE, zigzagged(100), 1e5, 1049),
        ("C2", ELLIPSE, zigzagged(30_000), 1e5, 10117),
        ("C3", DISC, BOWL, 1e6, 193),
        slow("C3", DISC, envs.StronglyConvex(Coin(1 / 128), 0.0, [0.0, 1.0]), 1e6, 10302),
        slow("C4", DISC, SQUARES, DECADES, [655, 902, 1140]),
        ("C5", L4, COIN, DECADES, [1262, 2745, 6111]),  # its diameter is 2^(5/4)
        ("F", ELLIPSE, envs.Zigzag(0.5), 1e4, 56),
        ("F", L4, envs.Zigzag(0.5), 1e4, 2450),
        ("F17", SQUARE, TWO_COINS, DECADES, 168),
    ],
)
def test_the_certificates_figures(name, domain, env, rounds, expected):
    found = certificate(name, domain, env, rounds)
    assert found.dtype == np.float64 and found.shape == np.shape(rounds)
    np.testing.assert_allclose(found, expected, atol=0.5)


def enumerated(domain, env, rounds, attacked=lambda t, g: g):
    """FTL's pseudo, hindsight and clean regret and the floor, from every sequence of flips."""
    signs = np.array(list(itertools.product([1.0, -1.0], repeat=rounds)))
    if isinstance(env, BetaCoin):
        # Each side of 0 has its own nodes, as the least loss has a kink there if the drifts cancel.
        nodes, weights = special.roots_jacobi(100, env.k - 1, 0)
        biases = np.append(1 + nodes, -1 - nodes) / 2
        weights = np.tile(weights * (3 + nodes) ** (env.k - 1), 2)
    else:
        biases = np.array([-env.bias, env.bias] if hasattr(env, "bias") else [2 * env.p - 1])
        weights = np.ones(len(biases))
    chances = np.prod((1 + biases[:, None, None] * signs) / 2, axis=2)  # [bias, sequence]
    weights = weights / weights.sum()
    clean = np.stack([signs, np.full_like(signs, -env.drift)], axis=-1)
    g = np.stack([attacked(t + 1, clean[:, t]) for t in range(rounds)], axis=1)

    def best(sums):
        with jax.enable_x64(True):
            padded = np.resize(sums, (2048, 2))
            found = np.array(jax.vmap(domain.minimize_linear)(padded))
        return found[: sums.size // 2].reshape(sums.shape)

    def least(sums):
        return np.sum(sums * best(sums), axis=-1)

    x, total, joint = best(g.cumsum(1) - g), g.sum(1), weights @ chances
    paid, on_average = joint @ np.sum(g * x, axis=(1, 2)), weights @ least(chances @ total)
    clean_best = weights @ least(chances @ clean.sum(1))
    # Sequences that begin alike are neighbours, so these are the means given each beginning.
    floor = sum(
        least((joint[:, None] * g[:, t]).reshape(2**t, -1, 2).sum(1)).sum() for t in range(rounds)
    )
    clean_regret = joint @ np.sum(clean * x, axis=(1, 2)) - clean_best
    return paid - on_average, paid - joint @ least(total), clean_regret, floor - on_average


@pytest.mark.slow
@settings(max_examples=8, phases=[Phase.generate])
@given(
    drift=st.integers(-8, 8).filter(bool).map(lambda n: n / 8),
    chance=st.sampled_from([0, 0.1, 0.5, 0.7, 1]),
    kind=st.sampled_from([Coin, HiddenSign, lambda drift, k: BetaCoin(drift, 0.3 + 4 * k)]),
    rounds=st.integers(1, 7),
    tau=st.integers(0, 4),
)
def test_the_sums_are_those_over_every_sequence(drift, chance, kind, rounds, tau):
    clean = kind(drift, chance)
    env = Corrupted(clean, 100, FlipAttack(tau))
    found = [ftl_regret(TILTED, env, rounds, regret=r) for r in ("pseudo", "hindsight", "clean")]
    expected = enumerated(TILTED, clean, rounds, lambda t, g: g * [1, -1 if t <= tau else 1])
    close([*found, bayes_floor(TILTED, env, rounds)], expected, 1e-8)


@pytest.mark.parametrize("clean", [Coin(0.25, 0.7), HiddenSign(0.25, 0.5)])
def test_a_zigzag_attack_by_enumeration(clean):
    env, swings = Corrupted(clean, 100, ZigzagAttack(3)), zigzag(3, 0)
    found = [ftl_regret(TILTED, env, 7, regret=r) for r in ("pseudo", "hindsight", "clean")]
    close(
        found, enumerated(TILTED, clean, 7, lambda t, g: 0 * g + swings[t - 1] if t <= 3 else g)[:3]
    )


@pytest.mark.parametrize("env", [Coin(0.25), Coin(-0.5, 0.3), Coin(0.0, 1.0)])
def test_the_closed_form_on_a_box(env):
    box = sets.Box([-1, 2], [3, 2.5])
    for rounds in 1, 2, 7:
        found = [ftl_regret(box, env, rounds, regret=r) for r in ("pseudo", "hindsight")]
        close(found, enumerated(box, env, rounds)[:2])


def test_a_flip_lasts_as_long_as_its_budget():
    env, rounds = Corrupted(COIN, 12.7), [10, 25, 26, 400]
    close(theory.corruption(ELLIPSE, env, rounds), [5, 12.5, 12.5, 12.5])
    same = Corrupted(COIN, 100, FlipAttack(25))
    close(ftl_regret(ELLIPSE, env, rounds), ftl_regret(ELLIPSE, same, rounds))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("domain", "env", "last"),
    [
        (L4, COIN, 10_000),
        (ELLIPSE, Corrupted(Coin(0.5, 0.6), 1500), 20_000),
        (sets.LpBall(2, 1), Coin(0.21, 0.6), 10_000),
        (ELLIPSE, BetaCoin(0.5, 0.5), 8000),
    ],
)
def test_interpolation_loses_nothing(domain, env, last, monkeypatch):
    rounds, notions = np.arange(1, last + 1), ("pseudo", "hindsight")
    quick = [ftl_regret(domain, env, rounds, regret=notion) for notion in notions]
    monkeypatch.setattr(tables, "_DIRECT", np.inf)
    close(quick, [ftl_regret(domain, env, rounds, regret=notion) for notion in notions])


def test_a_million_rounds():
    n = 10**6 - 1
    heads = np.arange(495_000, 505_000)
    last = stats.binom.pmf(heads, n, 0.5) @ (0.25 - 0.0625 / np.hypot(2 * heads / n - 1, 0.25))
    regret = ftl_regret(ELLIPSE, COIN, [10**5, n, n + 1])
    assert regret[2] - regret[1] == pytest.approx(last, rel=1e-7)
    assert (regret[2] - regret[0]) / np.log(10) == pytest.approx(2, rel=1e-3)


@pytest.mark.slow
def test_the_floor_takes_its_slope_by_a_million_rounds():
    env = BetaCoin(0.5, 16)
    slope = np.diff(bayes_floor(ELLIPSE, env, [10**5, 10**6]))[0] / np.log(10)
    assert slope == pytest.approx(theory.log_slope(ELLIPSE, env), rel=1e-3)
    with pytest.raises(Inapplicable, match="jumps about"):
        bayes_floor(sets.LpBall(2, 1), BetaCoin(0.2013, 4), 10**6)


@pytest.mark.parametrize("name", [n if n == "maler" else slow(n) for n in UNIVERSAL])
def test_the_pathwise_bounds_hold_on_runs(name, x64):
    learner, rounds, rng = UNIVERSAL[name], 400, np.random.default_rng(0)
    domain, t = sets.Ellipsoid([3.0, 1.0], [1.0, 1.0]), np.arange(1, rounds + 1)
    play = jax.jit(lambda env: cv.rollout(learner, env, domain, jax.random.key(0), rounds=rounds))
    signs = np.column_stack([rng.choice([-1, 1], rounds), np.full(rounds, -0.5)])
    for g in signs, zigzag(rounds, 0), signs * np.where(t < 200, 1e-3, -1)[:, None]:
        env = envs.Sequence(2 * g, 2.25)
        x, g = np.array(play(env).decisions), env.gradients
        for u in map(np.array, [domain.minimize_linear(g.sum(0)), [4.0, 1.0], x.mean(0)]):
            gaps, squares = np.sum(g * (x - u), axis=1), np.sum((x - u) ** 2, axis=1)
            found = {
                kind: pathwise(
                    kind, domain, env, t, terms.cumsum(), learner=learner, horizon=rounds
                )
                for kind, terms in [("P", squares), ("P+", gaps**2)][: 1 + (name != "u")]
            }
            assert all(np.all(gaps.cumsum() <= bound) for bound in found.values())
            ends = np.stack([jax.vmap(domain.minimize_linear)(side * g) for side in (1, -1)])
            own = bounds.BOUNDS[name](bounds.Run(x, g, u, 2.25, domain, ends, None))
            least = min(bound[-1] for bound in found.values())
            if name.startswith("u"):
                close(least, own)
            elif name != "maler":  # what only the run knows has been replaced by its worst case
                assert least >= own


@pytest.mark.parametrize("name", UNIVERSAL)
@pytest.mark.parametrize(("size", "steepness", "budget"), [(0.013, 70.0, 9.5), slow(90.0, 0.3, 0)])
def test_certificates_scale_with_the_set_and_the_losses(name, size, steepness, budget):
    def bound(kind, size, steepness):
        env = Corrupted(envs.Sphere([0, steepness], steepness), budget * size * steepness)
        domain, rounds = sets.Ball(2, size), [1000, 1024, 1025, 10**9]
        return certificate(kind, domain, env, rounds, learner=UNIVERSAL[name])

    for kind in "C2", "C5", "C6":
        unit = bound(kind, 1.0, 1.0)
        close(bound(kind, size, steepness) / (size * steepness), unit)
        assert np.all(np.diff(unit) > 0)


@pytest.mark.parametrize("name", UNIVERSAL)
def test_a_certificate_solves_its_inequality(name):
    """At the bound `R`, the pathwise bound at the largest `W` that `R` allows is at most `R`."""
    rounds, spent, own = 10**5, 40.0, {"learner": UNIVERSAL[name]}
    env = Corrupted(COIN, spent)
    clean, corrupted = (
        certificate(c, ELLIPSE, e, rounds, **own) for c, e in [("C1", COIN), ("C2", env)]
    )
    close(
        pathwise("P", ELLIPSE, env, rounds, [8 * clean, 8 * (2 * corrupted + 8 * spent)], **own),
        [clean, corrupted],
    )
    flat, h = certificate("C5", L4, env, rounds, corruption=spent, **own), 0.125 * 0.5 / 4
    root = rounds**0.25 * (((flat + 2 * spent) / h) ** 0.25 + (2 * spent / h) ** 0.25)
    assert flat / 2 < pathwise("P", L4, env, rounds, root**2, **own) <= flat


def test_c4_and_c6_by_their_formulas():
    """With the constants of `SQUARES` on the disc given, since solving for them takes a while."""
    lipschitz, rounds = 81 / 32, 10**4
    env, known = envs.Sphere([0, 1], lipschitz - 1), {"gamma": 1 / 128, "beta": lipschitz**-2}
    assert certificate("C4", DISC, env, rounds, **known) == pytest.approx(655, abs=0.5)
    rates, cost = 2.0 ** -np.arange(8) / (10 * lipschitz), np.log(8) + 0.49 * (1 + np.log(rounds))
    close(
        certificate("C6", DISC, env, rounds), min(rates * 4 * lipschitz**2 * rounds + cost / rates)
    )


def test_a_stop_within_a_run_uses_the_grid_of_the_horizon():
    within = certificate("C1", ELLIPSE, COIN, [1, 100, 10**4], horizon=10**4)
    alone = certificate("C1", ELLIPSE, COIN, [1, 100, 10**4])
    assert within[1] > alone[1] and within[2] == alone[2]
    assert certificate("C1", ELLIPSE, Coin(0.1), 1) == np.inf  # its one rate is too large
    maler = certificate("C6", ELLIPSE, COIN, [9000, 10**4], learner=learners.Maler())
    close(maler, 2 * (1 + np.log(3)) * 1.25**0.5 * 2 * np.sqrt([9000, 10**4]))


def test_f_bounds_ftl_on_any_sequence_that_grows():
    rng, t = np.random.default_rng(1), np.arange(1, 301)
    for domain in TILTED, L4, sets.LpBall(2, 1.5, 3.0):
        env = envs.Sequence(rng.normal(size=(300, 2)) + [0.5, 1])
        assert np.all(ftl_regret(domain, env, t) <= certificate("F", domain, env, t))
    total = np.sum(np.arange(1, 6 * 10**6, 2) ** (-1 / 3))  # past the terms that are added up
    close(np.divide(*certificate("F", L4, COIN, [3 * 10**6, 1])), total)


def test_constants_come_from_wrappers_and_from_users_losses():
    own = envs.Stochastic(lambda key: jnp.array([0, -0.5]), lipschitz=1.25**0.5, mean=[0, -0.5])
    for env in own, envs.Hinted(COIN):
        close(certificate("C1", ELLIPSE, env, 10**4), certificate("C1", ELLIPSE, COIN, 10**4))
    assert theory.constants(ELLIPSE, HiddenSign(0.5, 0.25)).gamma == pytest.approx(0.125 * 2**0.5)
    assert certificate("C2", ELLIPSE, zigzagged(10), 1e4, regret="clean") == pytest.approx(
        certificate("C2", ELLIPSE, zigzagged(10), 1e4)
        + 2 * theory.corruption(ELLIPSE, zigzagged(10), 1e4)
    )


@pytest.mark.slow
def test_constants_of_curved_losses_and_other_sets():
    def loss(x, z):
        return jnp.sum((x - z) ** 2) / 2

    def own(center):
        mean = {"mean_loss": lambda x: loss(x, jnp.array(center))}
        return envs.Stochastic(lambda key: jnp.array(center), loss, lipschitz=3.0, **mean)

    known = theory.constants(DISC, Corrupted(BOWL, 3.0))
    close([known.alpha, known.gamma, known.corruption], [0.5, 1 / 256, 3])
    close(known.optimum, [0, 1], 1e-6)
    close(theory.constants(DISC, own([0.0, 2.0])).gamma, 0.5)
    inside = own([0.0, 0.5])
    with pytest.raises(Inapplicable, match="other than 0"):
        certificate("C1", DISC, inside, 100)
    assert certificate("C3", DISC, inside, 10**4, alpha=1) < np.inf
    close(theory.constants(DISC, envs.Logistic([3.0, 2.0])).beta, np.exp(-1))
    close(theory.constants(ELLIPSE, envs.Data(np.eye(2), [1, 3], "squared")).beta, 0.5 / 3.5**2)
    square = sets.FromProjection(lambda y: jnp.clip(y, -1, 1), [0.0, 0.0], 8**0.5)
    with pytest.raises(Inapplicable, match="give gamma"):
        certificate("C1", square, TWO_COINS, 10**4)
    for name, given_ in ("C1", {"gamma": 0.1}), ("F17", {}):
        found = certificate(name, square, TWO_COINS, 10**4, **given_)
        close(found, certificate(name, SQUARE, TWO_COINS, 10**4), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "domain", "env"),
    [
        ("C1", ELLIPSE, BetaCoin(0.5, 4)),
        ("C2", SQUARE, Corrupted(TWO_COINS, 300)),
        ("C3", DISC, Corrupted(BOWL, 10)),
        ("C4", DISC, Corrupted(SQUARES, 10)),
        ("C5", L4, Corrupted(COIN, 300, "zigzag")),
    ],
)
def test_runs_stay_under_their_certificates(name, domain, env):
    own = {key: one for key, one in UNIVERSAL.items() if (name, key) != ("C4", "u")}
    if domain is L4:  # projecting onto it in a metric would take minutes
        own = {"u": UNIVERSAL["u"]}
    elif not FULL_MATRIX:  # each learner still meets one certificate
        own = dict(list(UNIVERSAL.items())[int(name[1]) - 1 :: 4])
    own["wrong"] = Fixed((0.0, -0.5))
    result = cv.simulate(own, env, domain, rounds=10**5, seeds=8, dtype="float64")
    for key, learner in own.items():
        run, judged = result.sel(learner=key), None if key == "wrong" else learner
        bound = certificate(name, domain, env, run["round"], learner=judged, horizon=10**5)
        assert np.all(run["regret"] + 4 * run["stderr"] < bound) == (key != "wrong"), key


def test_which_theorems_apply():
    table = theory.applicable(ELLIPSE, COIN)
    assert list(table.index[table["applies"]]) == ["C1", "C2", "C5", "C6", "F"]
    assert list(table.loc["C1", ["rate", "rho", "gamma"]]) == ["ln T", 2, 0.125]
    table = theory.applicable(L4, COIN)
    assert "rho is infinite" in table.loc["C1", "reason"] and table.loc["C1", "rho"] == np.inf
    assert list(table.loc[["C5", "F"], "rate"]) == ["T^(1/3) (ln T)^(2/3)", "T^(2/3)"]
    assert theory.applicable(ELLIPSE, zigzagged(5)).loc["C2", "rate"] == "ln T + sqrt(C ln T)"


REPAIRED = Corrupted(HiddenSign(0.5, 0.25), 100, "repaired")


def chosen(loss, lipschitz):
    return envs.Adversary(lambda decision: decision, loss, lipschitz=lipschitz)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: certificate("C7", ELLIPSE, COIN, 9), "unknown certificate"),
        (lambda: certificate("P", ELLIPSE, COIN, 9), "use pathwise"),
        (lambda: certificate("C1", ELLIPSE, COIN, [9, 2.5]), "whole numbers.* at index"),
        (lambda: certificate("C1", ELLIPSE, COIN, 0), "at least 1"),
        (lambda: certificate("C1", ELLIPSE, COIN, 9, horizon=8), "at least rounds"),
        (lambda: certificate("C1", ELLIPSE, COIN, 9, gama=1), "Did you mean 'gamma'"),
        (lambda: certificate("C1", ELLIPSE, COIN, 9, gamma=-1), "gamma must be at least 0"),
        (lambda: certificate("C1", COIN, ELLIPSE, 9), "env must be like"),
        (lambda: certificate("C1", sets.Ball(3), COIN, 9), "dimension mismatch"),
        (lambda: certificate("C1", ELLIPSE, COIN, 9, regret="hindsight"), "not bound hindsight"),
        (lambda: certificate("C1", ELLIPSE, COIN, 9, learner=learners.USC()), "known for USC"),
        (lambda: certificate("C6", DISC, COIN, 9, learner=learners.MetaGrad(sketch=2)), "full"),
        (lambda: certificate("C6", DISC, COIN, 9, learner=learners.Maler), "not a class"),
        (lambda: certificate("C1", ELLIPSE, envs.Zigzag(), 9), "must be stochastic"),
        (lambda: certificate("C1", ELLIPSE, Coin(0.0), 9), "other than 0"),
        (lambda: certificate("C1", SQUARE, COIN, 9), "rho is infinite"),
        (lambda: certificate("C1", SQUARE, BetaCoin(0.5, 2), 9), "for some bias"),
        (lambda: certificate("C1", ELLIPSE, zigzagged(2), 9), "C2 allows"),
        (lambda: certificate("C3", ELLIPSE, COIN, 9), "strongly convex"),
        (lambda: certificate("C4", ELLIPSE, COIN, 9), "exp-concave"),
        (lambda: certificate("C5", SQUARE, TWO_COINS, 9), "uniformly convex"),
        (lambda: certificate("C6", DISC, envs.Gaussian([0, 1]), 9), "must be bounded"),
        (lambda: certificate("C6", DISC, envs.Sequence([[3, 4]], 2), 1), "may reach 5"),
        (lambda: certificate("C6", DISC, envs.Sequence([[3, 4]]), 2), "only 1 rounds"),
        (lambda: certificate("C6", DISC, chosen(None, 0.5), 9), "drawn with norm"),
        (lambda: certificate("C6", DISC, chosen(lambda x, z: -x @ x, 2), 9), "must be convex"),
        (lambda: certificate("C1", L4, BetaCoin(0.5, 2), 9, kappa=1, q=3), "rho is infinite"),
        (lambda: certificate("F", ELLIPSE, envs.Zigzag(), 9), "growth condition"),
        (lambda: certificate("F", ELLIPSE, COIN, 9, learner=learners.OGD()), "must be FTL"),
        (lambda: certificate("F17", SQUARE, COIN, 9), "only one"),
        (lambda: pathwise("P", ELLIPSE, COIN, 9, -1.0), "total must be at least 0"),
        (lambda: pathwise("P", ELLIPSE, COIN, [8, 9], [1, 2, 3]), "must broadcast"),
        (lambda: pathwise("P+", DISC, COIN, 9, 1, learner=UNIVERSAL["u"]), "Newton experts"),
        (lambda: ftl_regret(DISC, TWO_COINS, 9), "on a box"),
        (lambda: ftl_regret(DISC, COIN, 10**8), "at most 10,000,000"),
        (lambda: ftl_regret(DISC, Corrupted(COIN, 5, "zigzag"), 9), "worst case"),
        (lambda: ftl_regret(DISC, Corrupted(COIN, 5, lambda z, *_: z), 9), "the attack must"),
        (lambda: ftl_regret(ELLIPSE, REPAIRED, 201), "at most 200"),
        (lambda: bayes_floor(ELLIPSE, envs.Hinted(BetaCoin(0.5, 2)), 9), "no hints"),
        (
            lambda: bayes_floor(ELLIPSE, Corrupted(HiddenSign(0.5, 0.9), 100, "repaired"), 200),
            "run out",
        ),
        (lambda: theory.log_slope(L4, COIN), "strongly convex"),
        (lambda: theory.theorem4(DISC, COIN), "must be Ellipsoid"),
        (lambda: theory.theorem7(ELLIPSE, COIN), "must be Corrupted"),
        (lambda: jax.jit(lambda drift: ftl_regret(DISC, Coin(drift), 9))(0.5), "concrete"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def drawn(figure):
    """For each panel, the values of its bounds by kind."""
    plt.close(figure)
    lines = [[(line.get_label(), line.get_ydata()) for line in ax.lines] for ax in figure.axes]
    return [{name[1:]: values for name, values in own if name.startswith("_")} for own in lines]


def test_bounds_are_drawn_for_the_learners_that_they_hold_for():
    result = cv.simulate(learners.FTL(), envs.Zigzag(0.5), ELLIPSE, rounds=100, seeds=1)
    (curves,) = drawn(cv.plot.regret(result, bounds=True))
    assert list(curves) == ["F", "exact"] and np.all(curves["exact"] < curves["F"])
    close(curves["exact"], result["regret"].squeeze(), 1e-4)
    with pytest.raises(ValueError, match="none of the runs. C6: the learner must"):
        cv.plot.regret(result, bounds="C6")


@pytest.mark.slow
def test_bounds_are_drawn_over_the_runs_that_they_match():
    own = {"F.T.L.": learners.FTL(), "Bayes": learners.Bayes(), "mine": Fixed((0.0, -0.5))}
    sweep = {("env.drift", "rounds"): [(0.25, 50), (0.5, 200)]}
    result = cv.simulate(own, BetaCoin(0.1, 16), ELLIPSE, seeds=2048, sweep=sweep)
    backwards = result.isel({"env.drift, rounds": [1, 0]})
    for i, curves in enumerate(drawn(cv.plot.regret(backwards, bounds=True))):
        assert list(curves) == ["F", "exact", "floor"]
        runs = backwards.isel({"env.drift, rounds": i, "round": slice(len(curves["F"]))})
        assert runs["round"][-1] == [200, 50][i]
        ends = runs.isel(round=-1)
        for kind, matched in ("exact", "F.T.L."), ("floor", "Bayes"):
            near = abs(ends["regret"] - curves[kind][-1]) < 4 * ends["stderr"]
            assert list(ends["learner"][near]) == [matched]
    with pytest.raises(ValueError, match="none of the runs. C1: the learner must"):
        cv.plot.regret(result, bounds="C1")
    with pytest.raises(ValueError, match="not those of the result"):
        cv.plot.regret(result, bounds="exact", env=BetaCoin(0.1, 16, dim=3), domain=sets.Ball(3))
    with pytest.raises(ValueError, match="Did you mean 'floor'"):
        cv.plot.regret(result, bounds=["flor"])


@pytest.mark.slow
def test_bounds_for_a_users_environment_and_a_swept_learner(tmp_path):
    env = envs.Stochastic(TWO_COINS.sample, lipschitz=2**0.5, mean=TWO_COINS.mean)
    sweep = {"learners.U.plus": [False, True], "domain.upper": [[1, 1], [2, 1]]}
    result = cv.simulate(
        {"U": learners.Reference()}, env, SQUARE, rounds=3000, seeds=4, sweep=sweep
    )
    cv.save(result, tmp_path / "runs.nc")
    result = cv.load(tmp_path / "runs.nc")
    with pytest.raises(ValueError, match="pass it as env="):
        cv.plot.regret(result, bounds=True)
    panels = drawn(cv.plot.regret(result, bounds="C1", env=env))
    for curves, (plus, upper) in zip(panels, itertools.product(*sweep.values()), strict=True):
        game = sets.Box([-1, -1], upper), env, result["round"]
        close(
            curves["C1"], certificate("C1", *game, learner=learners.Reference(plus), horizon=3000)
        )
    hindsight = cv.simulate(
        learners.Reference(), COIN, ELLIPSE, rounds=99, seeds=4, regret="hindsight"
    )
    assert list(drawn(cv.plot.regret(hindsight, bounds=True))[0]) == ["C6"]
    low = envs.Stochastic(TWO_COINS.sample, lipschitz=1.0, mean=TWO_COINS.mean)
    with pytest.warns(match="lipschitz"):
        result = cv.simulate(learners.Reference(), low, SQUARE, rounds=99, seeds=4)
    with pytest.raises(ValueError, match="a run had a larger one"):
        cv.plot.regret(result, bounds=True, env=low)


@pytest.mark.slow
def test_a_mean_that_the_draws_contradict_is_refused():
    env = envs.Stochastic(lambda key: np.array([0.0, 0.5]), lipschitz=1, mean=[0.1, 0.5])
    with pytest.raises(ValueError, match="contradict its stated mean"):
        theory.constants(ELLIPSE, env)
