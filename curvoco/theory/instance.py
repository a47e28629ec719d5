"""A set, an environment and some horizons, checked, and what every computation asks of them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curvoco.base import checks
from curvoco.base.pytrees import copied, is_built_in, replaced
from curvoco.base.x64 import switch_x64
from curvoco.envs import BetaCoin, Corrupted, HiddenSign, Hinted
from curvoco.envs.protocol import any_draw
from curvoco.envs.wrapper import layers
from curvoco.game import MAX_ROUNDS, Game
from curvoco.game.regret import NOTIONS
from curvoco.game.validation import validate_game
from curvoco.learners import FTL
from curvoco.sets.protocol import is_changing

_BATCHES = (16, 2**9, 2**14)  # few sizes, since each compiles anew
_MAX_BATCH_ENTRIES = 2**20


class Inapplicable(ValueError):
    """An assumption of a result fails, or cannot be checked."""


def in_float64[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if checks.is_traced([list(args), kwargs]):
            raise TypeError(f"{function.__name__} needs concrete numbers: call it outside of jit")
        with switch_x64(True):
            return function(*args, **kwargs)

    return wrapped


def checked_rounds(rounds: Any, name: str = "rounds") -> np.ndarray:
    if np.ndim(rounds) == 0:
        return np.array(checks.whole(name, rounds, 1, MAX_ROUNDS))
    values = checks.reals(name, rounds)
    whole = (values % 1 == 0) & (values >= 1) & (values <= MAX_ROUNDS)
    checks.require(name, values, whole, f"whole numbers from 1 to {MAX_ROUNDS:,}")
    return values.astype(np.int64)


def checked_notion(regret: str | None, default: str = "pseudo") -> str:
    return default if regret is None else checks.one_of("regret", regret, NOTIONS)


class Instance:
    def __init__(self, domain: Any, env: Any, rounds: Any = 1) -> None:
        self.rounds = checked_rounds(rounds)
        self.last = int(self.rounds.max())
        if is_changing(domain):
            raise Inapplicable(f"the set must be fixed, and a {type(domain).__name__} changes")
        domain, env = copied((domain, env))
        game = Game(FTL(), env, domain, None, self.last, None, ())
        self.domain: Any = game.domain
        self.env, self.layers = env, layers(env)
        self.inner = self.layers[-1]
        self.corrupted: Any = next((one for one in self.layers if isinstance(one, Corrupted)), None)
        self.is_hidden = isinstance(self.inner, BetaCoin | HiddenSign)
        # Whether the losses are the inner ones, but for corruption. Hints do not change them.
        self.is_bare = all(isinstance(one, Corrupted | Hinted) for one in self.layers[:-1])
        self.is_plain = self.is_bare and self.corrupted is None
        self.center = np.array(self.domain.center, float)
        self.draw = any_draw(env, self.domain)
        jax.eval_shape(env.loss, jnp.asarray(self.center), self.draw)  # the dimensions must agree
        # With a comparator only the stated mean is tested. The certificates test convexity.
        validate_game(replaced(game, comparator=self.center), np.float64)

    def leaders(self, gradients: np.ndarray) -> np.ndarray:
        """The set's `minimize_linear` for each gradient along the first axis."""
        count, most = len(gradients), max(_MAX_BATCH_ENTRIES // self.center.size, 1)
        size = min(next((size for size in _BATCHES if size >= count), _BATCHES[-1]), most)
        padded = np.resize(gradients, (-(-count // size), size, *self.center.shape))
        return np.concatenate([self._batched(batch) for batch in padded])[:count]

    def least(self, gradients: np.ndarray) -> np.ndarray:
        """The minimum of `<g, x>` for each."""
        return dots(gradients, self.leaders(gradients))

    @functools.cached_property
    def _batched(self) -> Callable[[np.ndarray], Any]:
        return compiled(_leaders, self.domain)


def compiled(function: Callable[..., Any], *fixed: Any) -> Callable[..., Any]:
    """With its first arguments fixed. A user's code may change, so only ours stays compiled."""
    if is_built_in(fixed):
        return functools.partial(jax.jit(function), *fixed)
    return jax.jit(lambda *rest: function(*fixed, *rest))


def _leaders(domain: Any, gradients: jax.Array) -> jax.Array:
    return jax.vmap(domain.minimize_linear)(gradients)


def dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first.reshape(len(first), -1), second.reshape(len(first), -1))


def norms(points: Any, p: float) -> np.ndarray:
    """The l_p norm, or for matrices the Schatten norm, of each point along the first axis."""
    points = np.asarray(points, float)
    sizes = np.linalg.svd(points, compute_uv=False) if points.ndim == 3 else np.abs(points)
    top = sizes.max(axis=1)  # a high power would overflow
    return top * np.linalg.norm(sizes / np.where(top > 0, top, 1)[:, None], p, axis=1)


def dual_norms(gradients: Any, p: float) -> np.ndarray:
    return norms(gradients, 1 / (1 - 1 / p) if p > 1 else np.inf)


def running_sum(terms: np.ndarray) -> np.ndarray:
    """With spare digits where the platform has them, as rounding grows with the count."""
    return np.cumsum(terms, axis=0, dtype=np.longdouble).astype(float)
