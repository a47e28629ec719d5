"""Sweep points and their labels, without simulating."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

from curvoco import envs, learners, sets
from curvoco.experiment import KINDS
from curvoco.simulation import sweep

COIN, OTHER_COIN = envs.Coin(0.5), envs.Coin(0.25, dim=3)
TABLE, OTHER_TABLE = [[1.0, 2.0], [3.0, 1.0], [2.0, 2.0]], [[1.0, 5.0, 1.0], [2.0, 1.0, 1.0]] * 2
VECTOR = [0.3, 0.1], [0.2, -0.4], [0.1, 0.2, 0.3]
SCALAR = 0.5, 0.25
FLAG = False, True
LOSS = None, lambda x, z: jnp.sum((x - z) ** 2)
FEATURES = None, envs.Sphere([0.0, 0.0], 2.0)
SAMPLE = lambda key: jax.random.uniform(key, (2,)), lambda key: jax.random.uniform(key, (3,))
CHOOSE = lambda memory: (memory, jnp.ones(2)), lambda memory: (memory, -jnp.ones(2))

# For each setting, its value in the base object and then the values that are swept.
SETTINGS = {
    envs.SEA: {"choose": CHOOSE, "lipschitz": SCALAR, "memory": SCALAR},
    envs.Adversary: {"choose": CHOOSE, "loss": LOSS, "lipschitz": SCALAR, "memory": SCALAR},
    envs.BetaCoin: {"drift": SCALAR, "k": (4, 16), "dim": (2, 3)},
    envs.Coin: {"drift": SCALAR, "p": SCALAR, "dim": (2, 3)},
    envs.Contrarian: {"lipschitz": SCALAR},
    envs.Corrupted: {
        "env": (COIN, OTHER_COIN),
        "budget": SCALAR,
        "attack": ("flip", "zigzag"),
        "lipschitz": (None, 5.0),
    },
    envs.Data: {
        "features": (TABLE, np.add(TABLE, 1)),
        "targets": ([0, 1, 1], [1, 0, 1]),
        "loss": ("logistic", "squared", "hinge"),
        "order": ("given", "resampled"),
    },
    envs.ExpConcave: {"weights": VECTOR, "noise": SCALAR},
    envs.FlipAttack: {"rounds": (None, 5)},
    envs.Gaussian: {"mean": VECTOR, "scale": SCALAR, "lipschitz": (None, 5.0)},
    envs.HiddenSign: {"drift": SCALAR, "bias": (0.1, 0.2)},
    envs.Hinge: {"weights": VECTOR, "noise": (0.1, 0.2), "features": FEATURES},
    envs.Hinted: {"env": (COIN, OTHER_COIN), "bad_share": SCALAR, "hints": (None, TABLE)},
    envs.IndependentCoins: {"mean": VECTOR},
    envs.LeastSquares: {"weights": VECTOR, "noise": SCALAR, "features": FEATURES},
    envs.Logistic: {"weights": VECTOR, "features": FEATURES},
    envs.Portfolio: {"returns": (TABLE, OTHER_TABLE), "order": ("resampled", "given")},
    envs.Sequence: {"gradients": (TABLE, OTHER_TABLE), "lipschitz": (None, 9.0)},
    envs.Sphere: {"mean": VECTOR, "radius": SCALAR},
    envs.Stochastic: {
        "sample": SAMPLE,
        "loss": LOSS,
        "lipschitz": (2.0, 3.0),
        "mean": (None, [0.5, 0.5]),
        "mean_loss": (None, jnp.sum),
    },
    envs.StronglyConvex: {"env": (COIN, OTHER_COIN), "alpha": SCALAR, "center": (None, VECTOR[0])},
    envs.Zigzag: {"drift": SCALAR, "dim": (2, 3)},
    envs.ZigzagAttack: {"rounds": (None, 5)},
    sets.Ball: {"dim": (2, 3), "radius": SCALAR, "center": (None, VECTOR[0])},
    sets.Box: {"lower": (-1.0, [-2.0, -3.0]), "upper": ([1.0, 1.0], [1.0, 2.0, 3.0], 2.0)},
    sets.Ellipsoid: {
        "semi_axes": ([1.0, 0.5], [1.0, 2.0, 3.0]),
        "center": (None, VECTOR[0]),
        "rotation": (None, [[0.6, 0.8], [-0.8, 0.6]]),
    },
    sets.FromProjection: {
        "project": (lambda y: jnp.clip(y, -1, 1), lambda y: jnp.clip(y, -0.5, 0.5)),
        "center": VECTOR,
        "diameter": (4.0, 5.0),
    },
    sets.LpBall: {"dim": (2, 3), "p": (1.5, 1, 2, np.inf), "radius": SCALAR},
    sets.Polytope: {
        "A": ([[1, 0], [0, 1], [-1, -1]], [[2, 0], [0, 3], [-1, -2]]),
        "b": ([1, 1, 1], [1, 2, 3]),
    },
    sets.PredictionSlab: {"dim": (2, 3), "bound": SCALAR},
    sets.SchattenBall: {"shape": ((2, 3), (3, 3)), "p": (1.5, 1, np.inf), "radius": SCALAR},
    sets.Simplex: {"dim": (2, 3)},
    sets.Truncated: {
        "domain": (sets.Ball(2), sets.Ellipsoid([2.0, 1.0])),
        "normal": ([3.0, 4.0], [0.0, 2.0]),
        "offset": SCALAR,
    },
    learners.ABProd: {
        "safe": (learners.FTRL(), learners.OGD()),
        "bold": (learners.FTL(), learners.OGD()),
    },
    learners.AdaGrad: {"step_size": (None, 0.5), "diagonal": FLAG, "epsilon": (None, 0.5)},
    learners.Bayes: {"prior": (None, envs.BetaCoin(0.5, 4))},
    learners.FromOptax: {
        "optimizer": ("adam", "sgd"),
        "settings": ({"learning_rate": 0.1}, {"learning_rate": 0.2}),
    },
    learners.MetaGrad: {"sigma": (None, 0.5), "sketch": (None, 2), "coordinatewise": FLAG},
    learners.OFW: {"line_search": FLAG},
    learners.OGD: {"step_size": (None, 0.5), "strong_convexity": (None, 0.5), "running_max": FLAG},
    learners.ONS: {"exp_concavity": SCALAR, "initial_matrix": (None, 0.5), "gamma": (None, 0.5)},
    learners.OptimisticOMD: {"smoothness": SCALAR},
    learners.Reference: {"plus": FLAG},
    learners.USC: {"surrogate": FLAG},
}


def construct_or_get_error(construct, *args, **kwargs):
    try:
        return construct(*args, **kwargs)
    except (ValueError, TypeError) as error:
        return type(error)


def assert_same_object(actual, expected):
    if dataclasses.is_dataclass(expected):
        assert type(actual) is type(expected)
        for field in dataclasses.fields(expected):
            assert_same_object(vars(actual).get(field.name), vars(expected).get(field.name))
    elif isinstance(expected, functools.partial):
        assert (actual.func, actual.args) == (expected.func, expected.args)
    else:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_equal(actual, expected)


def test_every_built_in_setting_is_listed():
    for cls in (cls for kinds in KINDS.values() for cls in kinds.values()):
        assert set(SETTINGS.get(cls, ())) == set(inspect.signature(cls).parameters), cls


@pytest.mark.parametrize("cls", SETTINGS, ids=lambda cls: cls.__name__)
def test_sweep_point_equals_fresh_construction(cls):
    arguments = {name: values[0] for name, values in SETTINGS[cls].items()}
    experiment = {"part": cls(**arguments)}
    for name, values in SETTINGS[cls].items():
        (axis,) = sweep.parse({f"part.{name}": values}, experiment)
        for value, (swept_value,) in zip(values, axis.rows, strict=True):
            changes = {(name,): swept_value}
            actual = construct_or_get_error(sweep.changed, experiment["part"], changes)
            assert_same_object(actual, construct_or_get_error(cls, **arguments | {name: value}))


@pytest.mark.parametrize("convert", [jnp.array, np.float32, np.float16, np.longdouble, list])
def test_sweep_point_is_selected_by_the_typed_value(convert):
    values = convert([0.1, 0.3, 0.7])
    (axis,) = sweep.parse({"env.drift": values}, {"env": COIN})
    indices = xr.DataArray(range(3), axis.coordinates())
    assert indices.sel({"env.drift": 0.3}) == 1 and axis.rows[1] == (0.3,)
    if convert is not np.float16:  # pandas has no float16 index
        assert indices.sel({"env.drift": float(values[2])}) == 2


def test_float32_values_have_short_labels():
    experiment = {"env": envs.Gaussian([0.0, 0.0])}
    values = jnp.array([[0.1, 0.3], [0.7, 0.9]])
    axes = [
        *sweep.parse({"env.mean": values}, experiment),
        *sweep.parse({("env.scale", "env.lipschitz"): values}, experiment),
    ]
    assert [axis.coordinates()[axis.name][0] for axis in axes] == ["[0.1, 0.3]", "0.1, 0.3"]


def test_masked_sweep_value_is_rejected():
    values = np.ma.masked_greater([0.1, 0.3, 99.0], 1)
    with pytest.raises(ValueError, match=r"env\.drift has masked entries"):
        sweep.parse({"env.drift": values}, {"env": COIN})


@dataclasses.dataclass
class DerivedStep:
    scale: float
    step: float | None = None
    weights: tuple = (1.0, 2.0, 7.0)
    decay: float = 0.9

    def __post_init__(self):
        self.step = 1 / self.scale if self.step is None else self.step
        self.weights = np.divide(self.weights, np.sum(self.weights))


@dataclasses.dataclass
class DerivedSchedule:
    scale: float
    schedule: object = None

    def __post_init__(self):
        self.schedule = self.schedule or (lambda t: self.scale / t)


@dataclasses.dataclass
class RescaledStep:
    scale: float
    step: float

    def __post_init__(self):
        self.step /= self.scale


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (DerivedStep(2.0), "derives the default of step"),
        (DerivedSchedule(2.0), "derives the default of schedule"),
        (RescaledStep(2.0, 1.0), "changes step each time"),
    ],
)
def test_setting_that_a_user_constructor_derived_is_not_reused(node, message):
    with pytest.raises(ValueError, match=message):
        sweep.changed(node, {("scale",): 4.0})


@pytest.mark.parametrize(
    ("node", "changes", "expected_step"),
    [
        (DerivedStep(2.0, 0.1), {"scale": 4.0}, 0.1),
        (DerivedStep(2.0), {"decay": 0.5}, 0.5),
        (DerivedStep(2.0), {"step": 0.3}, 0.3),
        (DerivedStep(2.0), {"scale": 4.0, "step": None}, 0.25),
        (RescaledStep(2.0, 1.0), {"step": 3.0}, 1.5),
    ],
)
def test_user_constructor_is_swept_if_its_arguments_are_known(node, changes, expected_step):
    swept = sweep.changed(node, {(name,): value for name, value in changes.items()})
    assert swept.step == expected_step
