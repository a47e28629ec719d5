"""Every proved bound on single runs in float32, and the same runs in other units."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bounds import BOUNDS, Run
from roster import ROSTER, sample_pairs
from support import slow
from zoo import ZOO, drawn

import curvoco as cv
from curvoco import learners
from curvoco.base.numerics import norm
from curvoco.base.pytrees import pytree, replaced
from curvoco.learners import parts

# The weights of noise, a drift, a zigzag, a push against the last decision, and against this one.
MIXES = np.array(
    [
        [0, 0, 0, 0, 0],
        [1, 0, 0, 0, 0],
        [1, 0.3, 0, 0, 0],
        [0, 1, 0, 0, 0],
        [0, 0.01, 1, 0, 0],
        [0.01, 0.2, 0, 1, 0],
        [0.01, 0, 0, 0, 1],
        [0.01, 0.3, 0, 0, 1],
    ],
    np.float32,
)
SETS = {
    "ellipse": lambda unit: cv.sets.Ellipsoid(
        [unit, unit / 2], [unit / 4, -unit], [[0.8, -0.6], [0.6, 0.8]]
    ),
    "ball": lambda unit: cv.sets.Ball(10, 1.5 * unit),  # large enough to carry its inverses
    **{kind: lambda unit, k=kind: drawn(k, np.random.default_rng(0), unit) for kind in ZOO},
}
ELLIPSOIDS = ("ellipse", "ball", "ellipsoid")
# In every sample of the pairs, besides every learner on the ellipse.
REQUIRED = {
    "ball": ["ons"],
    "box": ["adagrad_diag", "metagrad_coord"],
    "simplex": ["ofw", "u"],
    "l4": ["ftl"],
    "nuclear": ["optimistic_omd"],
}
QUICK = [("ogd", "ellipse"), ("adagrad_diag", "box"), ("ftl", "l4")]


@pytree
class Mixed:
    weights: jax.Array
    lipschitz: float

    def init(self, key, domain):
        return domain.center, domain.center

    def step(self, state, key, t, decision):
        center, last = state

        def unit(v):
            return v / jnp.where(norm(v) > 0, norm(v), 1)

        drift, across = np.random.default_rng(1).normal(size=(2, *center.shape)).astype("f4")
        swing = jnp.where(t == 1, 0.5, 1 - 2 * ((t + 1) % 2))
        noise = jax.random.normal(key, center.shape) / center.size**0.5
        ways = (
            noise,
            unit(drift),
            swing * unit(across),
            unit(last - center),
            unit(decision - center),
        )
        g = sum(weight * way for weight, way in zip(self.weights, ways, strict=True))
        return (center, decision), self.lipschitz * (g / jnp.maximum(1, norm(g)))

    def loss(self, x, z):
        return jnp.vdot(x, z)

    def gradient_bound(self, domain):
        return self.lipschitz


@functools.partial(jax.jit, static_argnums=3)
def play(learner, domain, lipschitz, rounds):
    def one(weights):
        env, key = cv.envs.Hinted(Mixed(weights, lipschitz)), jax.random.key(0)
        run = cv.rollout(learner, env, domain, key, rounds=rounds, comparator=domain.center)
        return run.decisions, run.gradients

    return jax.vmap(one)(MIXES)


def worst_excess(name, learner, domain, rounds):
    """The most by which `Lin` exceeds its bound, over the mixes and several comparators."""
    decisions, gradients = (np.asarray(a) for a in play(learner, domain.measured(), 1.0, rounds))
    assert np.isfinite(decisions).all()
    shape, size = decisions.shape[2:], np.size(domain.center)

    def lowest(directions):
        found = jax.vmap(domain.minimize_linear)(directions.reshape(-1, *shape).astype("f4"))
        return np.asarray(found, float).reshape(directions.shape)

    xs, gs = (a.astype(float).reshape(len(MIXES), rounds, size) for a in (decisions, gradients))
    others = np.vstack([np.eye(size), -np.eye(size), gs.sum(1)])
    low, high, best = np.split(lowest(others), [size, 2 * size])
    needs_extremes = name in ("metagrad_full", "metagrad_sketch")
    extremes = lowest(np.stack([gs, -gs], 1)) if needs_extremes else [None] * len(gs)
    excess = []
    for mix, x, g, leader, ends in zip(MIXES, xs, gs, best, extremes, strict=True):
        if name == "hints" and mix[-1]:  # no hint can foresee a gradient that answers it
            continue
        for u in leader, x.mean(0), x[-1], np.ravel(domain.center), low[0], high[-1]:
            run = Run(x, g, u, 1.0, domain, ends, np.diagonal(high - low))
            excess.append(run.gaps.sum() - BOUNDS[name](run))
    assert np.isfinite(excess).all()
    return max(excess), decisions


def list_cases():
    pairs = [
        (name, kind)
        for kind in SETS
        for name in BOUNDS
        if kind in ELLIPSOIDS or name not in ("ftsl", "hints")
    ]
    required = [
        pair for pair in pairs if pair[1] == "ellipse" or pair[0] in REQUIRED.get(pair[1], ())
    ]
    return [pair if pair in QUICK else slow(*pair) for pair in sample_pairs(pairs, required)]


def test_every_learner_with_a_guarantee_has_a_bound():
    assert set(BOUNDS) == set(ROSTER) - {"bayes", "optax"}


@pytest.mark.parametrize(("name", "kind"), list_cases())
def test_the_bound_holds_and_units_do_not_matter(name, kind):
    def learner(loss_unit, unit):
        curvature = {"ogd_strong": [0.5 * loss_unit / unit], "ons": [1 / (loss_unit * unit)]}
        return ROSTER[name](*curvature.get(name, []))

    domain, rounds = SETS[kind](1.0), 500 if kind == "ellipse" else 100
    excess, decisions = worst_excess(name, learner(1.0, 1.0), domain, rounds)
    assert excess <= 1e-3
    assert np.abs(decisions[0] - domain.center).max() <= 1e-5  # with no gradients it stays put
    flat = decisions.reshape(-1, *decisions.shape[2:])
    np.testing.assert_allclose(jax.vmap(domain.project)(flat), flat, atol=2e-5)
    for loss_unit, unit in (2**-20, 1), (2**20, 1), (1, 2**-20), (1, 2**20), (2**20, 2**20):
        if unit != 1 and kind in ("simplex", "own"):  # one has no size, and the other compiles anew
            continue
        loss_unit, unit = float(loss_unit), float(unit)
        other = domain if unit == 1 else SETS[kind](unit)
        scaled, _ = play(learner(loss_unit, unit), other.measured(), loss_unit, rounds)
        # Early rounds of the oblivious mixes, before any chaos can amplify the rounding.
        np.testing.assert_allclose(scaled[:5, :12] / unit, decisions[:5, :12], atol=2e-3)


@pytree
class ConstantSteps(learners.OGD):
    def move(self, point, gradient, memory, t, problem):
        return super().move(point, gradient, memory, jnp.ones_like(t), problem)


@pytree
class NeverCurving(learners.ONS):
    def remember(self, memory, gradient, t, problem):
        return memory


@pytree
class Hesitant(learners.FTL):
    def follow(self, point, total, t, problem):
        return (problem.domain.center + super().follow(point, total, t, problem)) / 2


@pytree
class Restarting:
    """Forgets all every `period` rounds."""

    learner: object
    period: int

    def init(self, problem):
        return self.learner.init(problem), 0

    def predict(self, state):
        return self.learner.predict(state[0])

    def update(self, state, gradient, problem):
        states = self.learner.init(problem), self.learner.update(state[0], gradient, problem)
        over = (state[1] + 1) % self.period == 0
        return jax.tree.map(functools.partial(jnp.where, over), *states), state[1] + 1


def rewarding_losses(learner):
    class Perverse(type(learner.pool(2).mixer)):
        def update(self, record, score, count):
            return super().update(record, score._replace(loss=-score.loss, gap=-score.gap), count)

    @pytree
    class Broken(parts.Universal):
        def pool(self, rounds):
            return dataclasses.replace(learner.pool(rounds), mixer=Perverse())

    return Broken()


@pytree
class Deaf(learners.Hints):
    def predict(self, state, *, hint, problem):
        return super().predict(state, hint=0 * hint, problem=problem)


@pytree
class Climbing(learners.OFW):
    def follow(self, point, total, t, problem):
        return super().follow(point, -total, t, problem)


@pytest.mark.parametrize(
    ("name", "broken", "rounds"),
    [
        ("ogd", ConstantSteps(), 500),
        slow("ons", replaced(NeverCurving(), gamma=1.0), 500),
        slow("ftl", Hesitant(), 500),
        slow("ftrl", learners.FTL(), 500),
        slow("ab_prod", learners.ABProd(safe=learners.FTL()), 2000),
        slow("maler", rewarding_losses(learners.Maler()), 8000),
        slow("usc_surrogate", rewarding_losses(learners.USC(surrogate=True)), 4000),
        slow("metagrad_full", Restarting(learners.MetaGrad(), 4), 8000),
        slow("metagrad_sketch", Restarting(learners.MetaGrad(sketch=2), 4), 20_000),
        slow("usc", rewarding_losses(learners.USC(surrogate=True)), 4000),
        slow("gradient_variation", rewarding_losses(learners.GradientVariation()), 8000),
        slow("ofw_line_search", Climbing(line_search=True), 2000),
        slow("hints", Deaf(), 2000),
        slow("ofw", Climbing(), 50_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_variant_breaks_the_bound(name, broken, rounds):
    assert worst_excess(name, broken, cv.sets.Ball(2), rounds)[0] > 1
