"""What several test files share."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvoco as cv
from curvoco.engine import Runner, local_hardware
from curvoco.engine.runner import Part

DATA = Path(__file__).with_name("data")
ELLIPSE = cv.sets.Ellipsoid([1.0, 0.5])
COIN = cv.envs.Coin(0.5)
BUILT_IN = {name: getattr(cv.learners, name)() for name in ("FTL", "OGD", "ONS", "Maler")}
FASTEST = "kernel" if local_hardware().runs_kernels else "scalar"


def reports_of(engine, numbers, seed, count, lanes, stops):
    """What an engine reports for one block, with leaves [stop, ..., seed]."""
    runner = Runner([Part(engine, 1)], lanes, 1, local_hardware())
    position = runner.start([numbers], [[]], seed, np.array([[0, count]]))
    chunks = [
        jax.tree.map(lambda x, c=c: np.asarray(x)[: c.stops.stop - c.stops.start], c.reports)
        for c in runner.run([numbers], position, np.array(stops, np.int32))
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[..., :count], *chunks)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(names, always):
    return [name if name in always else slow(name) for name in names]


def reference(name):
    return json.loads((DATA / f"{name}.json").read_text())


def zigzag(rounds, drift):
    across = (-1.0) ** np.arange(rounds)
    across[0] = 0.5
    return np.column_stack([across, np.full(rounds, -drift)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rule:
    """A user's learner whose state is its point, moved by `move(point, gradient, problem)`."""

    move: Callable = dataclasses.field(metadata={"static": True})

    def init(self, problem):
        return problem.domain.center

    def predict(self, state):
        return state

    def update(self, state, gradient, problem):
        return self.move(state, gradient, problem)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fixed:
    """Always plays the same point."""

    point: tuple

    def init(self, problem):
        return jnp.array(self.point)

    def predict(self, state):
        return state

    def update(self, state, gradient, problem):
        return state
