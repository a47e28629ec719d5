"""Every optimiser of optax as a learner, against a plain loop that passes what it documents."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib
from roster import Scripted

import curvoco as cv
from curvoco.learners import FromOptax, Problem
from curvoco.learners.from_optax import _named_optimizers

KEY, ROUNDS = jax.random.key(0), 6
LOWER, UPPER = np.array([-1.0, 0.0, -0.2]), np.array([2.0, 1.0, 0.6])
DOMAIN = cv.sets.Box(LOWER, UPPER)
ENV = Scripted(np.random.default_rng(0).normal(size=(ROUNDS, 3)), 2.0, 10.0)

SETTINGS = {
    "dpsgd": {"l2_norm_clip": 1.0, "noise_multiplier": 0.3, "key": 0, "momentum": 0.5},
    "noisy_sgd": {"key": 0},
    "schedule_free": {"base_optimizer": optax.sgd(0.1)},
}
LINE_SEARCH = ["value", "grad", "value_fn"]
EXTRA_ARGUMENTS = {
    "lbfgs": LINE_SEARCH,
    "backtracking": LINE_SEARCH,
    "zoom": LINE_SEARCH,
    "opaque sam": ["grad_fn"],
    "sophia": ["obj_fn"],
    **{name: ["value"] for name in ("polyak_sgd", "momo", "momo_adam", "reduce_on_plateau")},
}


def create_sam(**options):
    return contrib.sam(optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.05)), **options)


COMPOSED = {
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9)),
    "zoom": optax.chain(optax.sgd(1.0), optax.scale_by_zoom_linesearch(9)),
    "sam": create_sam(),
    "opaque sam": create_sam(opaque_mode=True),
    "chained sam": optax.chain(optax.clip(0.5), create_sam()),
    "mechanize": contrib.mechanize(optax.adam(1.0)),
    "reduce_on_plateau": optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(0.5, 1)),
    "MultiSteps": optax.MultiSteps(optax.adam(0.1), 2),
    "inject_hyperparams": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.3, 0, 9)),
    "apply_if_finite": optax.apply_if_finite(optax.adam(0.1), 2),
}
RANDOMIZED = ["dpsgd", "noisy_sgd", "sophia"]
DETERMINISTIC = sorted({*_named_optimizers(), *COMPOSED} - {*RANDOMIZED})


def create_learner(name):
    """With the optimiser that the plain loop uses."""
    if name in COMPOSED:
        return FromOptax(COMPOSED[name]), COMPOSED[name]
    settings = {"max_learning_rate" if name == "polyak_sgd" else "learning_rate": 0.1}
    settings |= SETTINGS.get(name, {})
    factory = getattr(contrib, name, None) or getattr(optax, name)
    return FromOptax(name, settings), factory(**settings)


def run_plain_loop(name, learner, optimizer):
    state = optimizer.init(first := jnp.asarray(DOMAIN.center))
    if name in RANDOMIZED:  # the trajectory chooses their keys
        state = learner.init(Problem(DOMAIN, ROUNDS, 10.0, jax.random.fold_in(KEY, 0))).optimizer

    def play_round(carry, z):
        x, state = carry

        def compute_loss(x):
            return ENV.loss(x, z)

        value, grad = jax.value_and_grad(compute_loss)(x)
        offered = {"value": value, "grad": grad, "value_fn": compute_loss, "obj_fn": compute_loss}
        offered["grad_fn"] = lambda x, _: jax.grad(compute_loss)(x)
        extras = {key: offered[key] for key in EXTRA_ARGUMENTS.get(name, [])}
        step, state = optimizer.update(grad[None] if name == "dpsgd" else grad, state, x, **extras)
        return (jnp.clip(x + step, LOWER, UPPER), state), x

    return jax.lax.scan(play_round, (first, state), ENV.table)[1]


def compare_with_plain_loops(names, tolerance):
    @jax.jit
    def play_all():
        played, expected = {}, {}
        for name in names:
            learner, optimizer = create_learner(name)
            options = {"rounds": ROUNDS, "comparator": DOMAIN.center, "pathwise": True}
            played[name] = cv.rollout(learner, ENV, DOMAIN, KEY, **options).decisions
            expected[name] = run_plain_loop(name, learner, optimizer)
        return played, expected

    played, expected = play_all()
    for name in names:
        assert np.ptp(expected[name], axis=0).max() > 0, name
        assert_allclose(played[name], expected[name], atol=tolerance, err_msg=name)


@pytest.mark.slow
def test_optimizers_with_unusual_arguments_match_a_plain_loop():
    compare_with_plain_loops(["backtracking", "chained sam", *RANDOMIZED], 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize("shard", range(4))
def test_every_other_optimizer_matches_a_plain_loop(x64, shard):
    compare_with_plain_loops(DETERMINISTIC[shard::4], 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["backtracking", "sam", "dpsgd"])
def test_simulate_plays_what_rollout_plays(x64, name):
    game = create_learner(name)[0], ENV, DOMAIN
    options = {"rounds": ROUNDS, "comparator": DOMAIN.center}
    finals = cv.simulate(*game, seeds=8, **options)["final"].to_numpy()[0]
    run = cv.rollout(*game, jax.random.fold_in(KEY, 1), **options)
    assert_allclose(finals[1], run.regret[-1], rtol=1e-4)
    assert (np.ptp(finals) > 0) == (name == "dpsgd")


def test_a_legacy_key_differs_between_trajectories():
    learner = create_learner("sophia")[0]
    states = (learner.init(Problem(DOMAIN, 9, 1.0, jax.random.key(seed))) for seed in (0, 1))
    assert not np.array_equal(*(optax.tree.get(state.optimizer, "key") for state in states))


def test_a_schedule_counts_in_int64_in_a_float64_run(x64):
    learner = FromOptax(optax.sgd(lambda count: 1e-10 * (count + 10**5) * ((count + 10**5) ** 2)))
    env = cv.envs.Sequence([[1e-6]] * 2)
    assert_allclose(cv.rollout(learner, env, cv.sets.Ball(1), KEY, rounds=2).decisions[1], -0.1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("scale_by_polyak", "optimizer"),
        ("scale_by_rprop", "optimizer"),
        ("scale_by_zoom_linesearch", "optimizer"),
        ("adadelta", "adadelta needs learning_rate"),
    ],
)
def test_a_name_that_would_ascend_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        FromOptax(name)


def test_an_update_that_would_be_broadcast_is_refused():
    learner = FromOptax(optax.stateless(lambda gradient, _: -gradient.sum()))
    with pytest.raises(ValueError, match=r"update of shape \(\) for a point of shape \(3,\)"):
        cv.rollout(learner, ENV, DOMAIN, KEY, rounds=2)


def test_the_settings_of_a_ready_made_optimizer_are_described():
    moments, scaling = FromOptax(optax.adam(0.25, 0.5)).describe_settings()["optimizer"][
        "update_fns"
    ]
    assert (moments["kind"], moments["b1"]) == ("scale_by_adam", 0.5)
    assert scaling == {"kind": "scale", "step_size": -0.25}
    texts = {
        json.dumps(FromOptax(one).describe_settings(), default=str) for one in COMPOSED.values()
    }
    assert len(texts) == len(COMPOSED)
