"""`cv.testing`: ours pass it, and each kind of fault fails it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from roster import FULL_MATRIX, ROSTER
from support import Rule, slow_but
from zoo import ZOO, drawn

import curvoco as cv


def test_the_roster_has_every_learner():
    assert {type(make()) for make in ROSTER.values()} == {*cv.experiment.KINDS["learners"].values()}


def sample_variants(names, make):
    """The first name of each class, or every name for the full matrix."""
    firsts = {type(make(name)): name for name in reversed(names)}
    return [name for name in names if FULL_MATRIX or name in firsts.values()]


LEARNER_NAMES = sample_variants(list(ROSTER), lambda name: ROSTER[name]())
SET_NAMES = sample_variants(list(ZOO), lambda kind: drawn(kind, np.random.default_rng(0)))


@pytest.mark.slow
@pytest.mark.parametrize("name", slow_but(LEARNER_NAMES, ["hints"]))
def test_our_learners_pass(name):
    cv.testing.check_learner(ROSTER[name]())


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow_but(SET_NAMES, ["box"]))
def test_our_sets_pass(kind):
    cv.testing.check_set(drawn(kind, np.random.default_rng(0)))


def descend(x, g, problem):
    return problem.domain.project(x - g)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda x, g, p: x - g / 500, "not feasible in float32"),
        (lambda x, g, p: descend(x, g / 9, p).astype("f4"), "only the digits of float32"),
        (lambda x, g, p: (x, g), "not steady in float32"),
        (lambda x, g, p: descend(x, g / jnp.linalg.norm(g), p), "not finite in float32"),
        (lambda x, g, p: descend(x, g * jnp.linalg.norm(g), p), "derivative of the regret is not"),
    ],
)
def test_a_faulty_learner_fails(move, message):
    with pytest.raises(AssertionError, match=message):
        cv.testing.check_learner(Rule(move), cv.sets.Box([-1, -1], 1))


@pytest.mark.parametrize(
    ("project", "diameter", "message"),
    [
        (lambda y: y / jnp.maximum(1, jnp.abs(y).max()), 3, "does not give the best point"),
        (lambda y: jnp.clip(y, -1, 1), 2, "diameter is 2"),
        (jax.nn.soft_sign, 3, "does not contain"),
    ],
)
def test_a_faulty_set_fails(project, diameter, message):
    class Faulty(cv.sets.ConvexSet):
        shape, center = (2,), np.zeros(2)

        def _project(self, y):
            return project(y)

    Faulty.diameter = Faulty.circumradius = float(diameter)
    with pytest.raises(AssertionError, match=message):
        cv.testing.check_set(Faulty())
