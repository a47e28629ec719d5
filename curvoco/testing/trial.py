"""A short game that offers all that a learner may ask for, and what must hold in it."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base.calculus import NoDerivative
from curvoco.base.numerics import dot
from curvoco.base.pytrees import is_real, pytree
from curvoco.engine import CannotRun
from curvoco.simulation import simulate

DTYPES = ("float32", "float64")
NOISY_ROUNDS, ROUNDS, SEEDS = 24, 2000, 3


@pytree
class Trial:
    """Noisy linear losses with a drift, and then a long push towards the boundary.

    Some rounds, the first among them, have no gradient.
    """

    drift: Any

    @classmethod
    def on(cls, domain: Any) -> "Trial":
        return cls(np.random.default_rng(0).uniform(-0.5, 0.5, np.shape(domain.center)))

    def init(self, key: Array, domain: Any) -> tuple[()]:
        return ()

    def next_features(self, state: tuple[()], key: Array, t: Array) -> Array:
        noise = jax.random.uniform(key, np.shape(self.drift), minval=-1)
        return self.drift + jnp.where(t <= NOISY_ROUNDS, noise, jnp.sign(self.drift))

    def next_hint(self, state: tuple[()], key: Array, t: Array) -> Array:
        return self.step(state, key, t, None)[1] * (1 / self.gradient_bound(None))

    def step(self, state: tuple[()], key: Array, t: Array, decision: Any) -> tuple[Any, Array]:
        return state, self.next_features(state, key, t) * (t % 8 != 1)

    def loss(self, x: Array, z: Array) -> Array:
        return dot(x, z)

    def gradient_bound(self, domain: Any) -> float:
        return 1.5 * np.size(self.drift) ** 0.5

    def posterior_mean(self, total: Array, seen: Array, domain: Any) -> Array:
        return self.drift


def expect(holds: Any, failure: str) -> None:
    if not np.all(holds):
        raise AssertionError(failure)


def rounds_of(env: Any, wanted: int) -> int:
    return min(wanted, getattr(env, "max_rounds", wanted))


def size_of(domain: Any) -> float:
    """The scale of a point's rounding."""
    if not np.isfinite(domain.diameter):
        raise ValueError(f"the checks need a bounded set, and this {type(domain).__name__} is not")
    return float(domain.diameter) + float(np.linalg.norm(domain.center))


def decisions(learner: Any, env: Any, domain: Any, dtype: str, engine: str) -> np.ndarray:
    """By seed and round: those of the first rounds, and of a few later ones."""
    rounds = rounds_of(env, ROUNDS)
    record = [*range(1, min(NOISY_ROUNDS, rounds) + 1), *np.geomspace(1, rounds, 16).round()]
    options: dict[str, Any] = {"rounds": rounds, "seeds": SEEDS, "record": record}
    options |= {"keep": "decisions", "comparator": domain.center, "dtype": dtype, "engine": engine}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # the checks say it better
        result = simulate(learner, env, domain, **options)
    return result["decisions"].to_numpy()[0]


def check_engines(learner: Any, env: Any, domain: Any) -> None:
    expected = decisions(learner, env, domain, "float64", "vmap")
    for engine in "scalar", "kernel":
        try:
            played = decisions(learner, env, domain, "float64", engine)
        except CannotRun:
            continue
        apart = np.abs(played - expected)[:, :NOISY_ROUNDS].max()  # later, rounding may decide
        expect(
            apart <= 1e-6 * size_of(domain),
            f"the engines {engine} and vmap play decisions up to {apart:.3g} apart",
        )


def check_derivative(function: Any, tree: Any, what: str) -> None:
    """In all the real numbers of the tree. A derivative that is refused for its jumps passes."""
    leaves, structure = jax.tree.flatten(tree)

    def of_reals(reals: list[Any]) -> Array:
        filled = [leaf if real is None else real for leaf, real in zip(leaves, reals, strict=True)]
        return function(jax.tree.unflatten(structure, filled))

    reals = [jnp.asarray(leaf, float) if is_real(leaf) else None for leaf in leaves]
    try:
        slopes = jax.jit(jax.grad(of_reals))(reals)
    except NoDerivative:
        return
    except ValueError as error:
        raise AssertionError(f"{what} has no reverse-mode derivative: {error}") from error
    advice = "Is a root or a norm taken of 0? Adam does that, unless it has an eps_root"
    for slope in jax.tree.leaves(slopes):
        expect(np.isfinite(slope), f"the derivative of {what} is not finite. {advice}")
