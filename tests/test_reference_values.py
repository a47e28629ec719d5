"""Each learner against the values of a separate implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from roster import ROSTER, Scripted
from support import reference

import curvoco as cv
from curvoco.base.pytrees import cast
from curvoco.game import Game

CASES = reference("learners")["cases"]
QUICK = [("ball_quadratic", name) for name in ("ogd", "adagrad_norm", "ons", "metagrad_full")]
pytestmark = pytest.mark.usefixtures("x64")


def wave(rounds, wave, a, b, w, p, ramp):
    t = np.arange(1, rounds + 1)[:, None]
    sines = np.sin(np.array(w) * t + p)
    swing = np.sign(sines) if wave == "sign_sin" else sines
    return (a + b * swing) * np.minimum(1, t / ramp) ** 2


@jax.jit
def decisions_of(game):
    """One more than the horizon, which a game itself does not play."""

    def play(state, t):
        state = game.step(state, t)
        return state, state.kept["decisions"]

    first, rounds = game.start(jax.random.key(0)), jnp.arange(1, game.rounds + 2, dtype=np.int32)
    return jax.lax.scan(play, first, rounds)[1]


@pytest.mark.parametrize(
    ("case", "name"),
    [
        pytest.param(
            case,
            name,
            id=f"{case['name']}-{name}",
            marks=[] if (case["name"], name) in QUICK else [pytest.mark.slow],
        )
        for case in CASES
        for name in case["learners"]
    ],
)
def test_reference_values(case, name):
    want, axes, center = case["learners"][name], case["set"]["semi_axes"], case["set"]["centre"]
    is_ball = case["set"]["kind"] == "ball"
    domain = (
        cv.sets.Ball(len(axes), axes[0], center) if is_ball else cv.sets.Ellipsoid(axes, center)
    )
    vectors, bend = wave(case["T"] + 1, **case["sequence"]), case["loss"].get("alpha", 0.0)
    table = -bend * vectors if bend else vectors
    env = Scripted(table, bend, case["G"])
    if "hint" in want["params"]:
        env = cv.envs.Hinted(env, hints=want["params"]["hint"])
    game = Game(
        ROSTER[name](**want["params"]), env, domain, center, case["T"], None, ("decisions",)
    )
    x = np.asarray(decisions_of(cast(game, float)))
    for n, regret, following in zip(
        case["rounds"], want["regret"], want["next_decision"], strict=True
    ):
        total = table[:n].sum(0)
        if bend:
            best = -total / (n * bend)
            best *= min(1, axes[0] / np.linalg.norm(best))
        else:
            best = center - np.square(axes) * total / np.linalg.norm(axes * total)
        paid = np.sum(table[:n] * (x[:n] - best) + bend * (x[:n] ** 2 - best**2) / 2)
        for got, value in (paid, regret), (x[n], following):
            if value is not None:
                np.testing.assert_allclose(got, value, rtol=1e-7, atol=1e-7, err_msg=f"round {n}")
