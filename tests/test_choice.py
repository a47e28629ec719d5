"""How a job is cut and which engine `auto` gives it, with nothing compiled or timed."""

import numpy as np
import pytest
from support import COIN, ELLIPSE

from curvoco import envs, learners, sets
from curvoco.engine import Hardware, Job, Tracer, choice
from curvoco.engine.schedule import schedule
from curvoco.game import Game

TWO_CORES = Hardware("cpu", False, 1, 2, 2**30)


def shift_of(learner, env, domain, seeds, rounds):
    traced = Tracer(np.dtype("float32"))(Game(learner, env, domain, None, rounds, None, ()))
    (shift,) = schedule([Job("", *traced, rounds)], "auto", seeds, seeds, TWO_CORES, {})
    return shift


def engine_of(*job):
    return shift_of(*job).runner.parts[0].engine.name


@pytest.mark.parametrize(("env", "is_one_block"), [(envs.Zigzag(), True), (COIN, False)])
def test_a_game_that_draws_nothing_is_played_once_for_all_seeds(env, is_one_block):
    shift = shift_of(learners.OGD(), env, ELLIPSE, 100_000, 1000)
    assert shift.is_one_batch(range(100_000)) == is_one_block


def test_a_long_program_is_written_out_only_for_a_long_job():
    game = learners.Maler(), envs.Coin(0.5, dim=3), sets.LpBall(3, 3)
    assert engine_of(*game, 16, 100) == "vmap"
    assert engine_of(*game, 10**6, 100) == "scalar"


def test_long_arrays_are_written_out_unless_that_alone_would_cost_too_much(monkeypatch):
    game = learners.OGD(), envs.Coin(0.5, dim=2000), sets.Ball(2000)
    with monkeypatch.context() as patch:
        patch.setattr(choice, "_build_engine", lambda *args: pytest.fail("it was written out"))
        assert engine_of(*game, 4, 100) == "vmap"
    game = learners.OGD(), envs.Coin(0.5, dim=512), sets.Ball(512)
    assert engine_of(*game, 1000, 1000) == "scalar"
