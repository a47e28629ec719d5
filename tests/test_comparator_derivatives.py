"""The derivative of the comparator's loss, where the best point is on a kink or a flat face."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from support import Fixed

import curvoco as cv
from curvoco import envs, sets
from curvoco.base.calculus import NoDerivative

ROWS, SHIFTS = np.random.default_rng(0).normal(size=(2, 20, 2))
LABELS = np.sign(ROWS @ [1, 0.3] + 0.3 * SHIFTS[:, 0])
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]


def compute_regret(env, domain, **options):
    options |= {"rounds": 20, "record": [20]}
    return cv.rollout(Fixed((0.0, 0.0)), env, domain, jax.random.key(0), **options).regret[0]


def compute_differences(function, point):
    steps = 1e-5 * np.eye(len(point))
    return [(function(point + step) - function(point - step)) / 2e-5 for step in steps]


def test_the_hinge_loss_has_the_derivative_of_its_linear_program():
    def solve_program(values):
        size, shift = values
        constraints = np.hstack([-LABELS[:, None] * (ROWS + shift * SHIFTS), -np.eye(20)])
        bounds = [(-size, size)] * 2 + [(0, None)] * 20
        return 20 - linprog([0, 0] + [1] * 20, constraints, -np.ones(20), bounds=bounds).fun

    @jax.jit
    @jax.grad
    def compute_derivative(values):
        size, shift = values
        env = envs.Data(ROWS + shift * SHIFTS, LABELS, "hinge")
        return compute_regret(env, sets.Box(-size * jnp.ones(2), size * jnp.ones(2)))

    for values in np.array([[1.0, 0.0], [2.0, 0.1], [50.0, 0.5]]):  # the last is in the interior
        expected = compute_differences(solve_program, values)
        assert_allclose(compute_derivative(values), expected, rtol=1e-3, atol=1e-3)


def test_a_face_that_tilts_moves_the_best_point_within_it():
    def evaluate_regret(normal):
        faces = jnp.vstack([normal, -np.eye(2)])
        env = envs.Data(np.tile(np.eye(2), (10, 1)), np.tile([2.0, 1.5], 10), "squared")
        return compute_regret(env, sets.Polytope(faces, np.ones(3)))

    def compute_exact_regret(normal):
        return 10 * (2**2 + 1.5**2 - (normal @ [2, 1.5] - 1) ** 2 / (normal @ normal))

    normal = np.array([1.0, 0.8])
    value, derivative = jax.jit(jax.value_and_grad(evaluate_regret))(normal)
    assert_allclose(value, compute_exact_regret(normal))
    assert_allclose(derivative, compute_differences(compute_exact_regret, normal), rtol=1e-5)


def test_a_users_kink_is_refused_only_if_the_comparator_moves():
    def trace_derivative(loss, **options):
        def evaluate_regret(radius):
            env = envs.Data(ROWS, LABELS, lambda prediction, target: loss(prediction - target))
            return compute_regret(env, sets.Ball(2, radius), **options)

        return jax.eval_shape(jax.grad(evaluate_regret), 0.5)

    for pathwise in False, True:
        with pytest.raises(NoDerivative, match="differentiate the comparator.*has a kink"):
            trace_derivative(jnp.abs, pathwise=pathwise)
    assert trace_derivative(jnp.abs, comparator=np.zeros(2)).shape == ()
    assert trace_derivative(optax.huber_loss).shape == ()
