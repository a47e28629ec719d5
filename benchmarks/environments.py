"""Time OGD in every environment, against the same game written by hand as `jit(vmap(scan))`.

    python benchmarks/environments.py [NAME ...]

The baseline is timed on the same seeds, and on a quarter of them, where its rate is higher. The
name `table` times a large data set instead, with its comparators, each job in its own process.
"""

import argparse
import functools
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import by_hand
import jax
import jax.numpy as jnp
import numpy as np
from engines import timed
from jax import Array, lax, random

import curvoco as cv
from curvoco import envs

ROUNDS, SEEDS, PATIENCE = 4000, 4096, 0.7
LONG, WITHOUT_DRAWS = 10**6, ("Zigzag", "Contrarian", "Data, given")  # these play one long run
TARGET, CORRUPTION_TARGET = 5, 1.5
MEAN, WEIGHTS = np.float32([0, -0.1]), np.float32([0.5, 1])
ROWS = np.random.default_rng(0).uniform(-0.7, 0.7, (ROUNDS, 2)).astype(np.float32)
LABELS, FEW = np.where(ROWS @ WEIGHTS > 0.1, 1, -1).astype(np.float32), ROWS[:16]
RETURNS = 1 + ROWS / 4
ELLIPSE = cv.sets.Ellipsoid(by_hand.semi_axes(2))
COIN = envs.Coin(by_hand.DRIFT)


class Game(NamedTuple):
    env: Any
    loss: Callable[..., Array]  # by hand, of the point, the round's key, the round and the decision


def sign(key: Array, shape: tuple[int, ...] = ()) -> Array:
    return jnp.where(random.uniform(key, shape) < 0.5, 1.0, -1.0)


def unit(v: Array) -> Array:
    return v * lax.rsqrt(jnp.sum(v * v) + 1e-30)


def coin(x: Array, key: Array, *_: Array) -> Array:
    return sign(key) * x[0] - by_hand.DRIFT * x[1]


def drawn(table: np.ndarray, key: Array) -> Array:
    return jnp.asarray(table)[(random.uniform(key) * len(table)).astype(int)]


def labelled(link: Callable[[Array, Array, Array], Array]) -> Callable[..., Array]:
    def loss(x: Array, key: Array, *_: Array) -> Array:
        row = drawn(FEW, key)
        return link(
            jnp.sum(row * x), jnp.sum(row * WEIGHTS), random.uniform(random.fold_in(key, 1))
        )

    return loss


def tabled(place: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def loss(x: Array, key: Array, t: Array, _: Array) -> Array:
        row = place(key, t)
        return (jnp.sum(jnp.asarray(ROWS)[row] * x) - jnp.asarray(LABELS)[row]) ** 2

    return loss


ANY_ROW = tabled(lambda key, t: (random.uniform(key) * ROUNDS).astype(int))
GAMES = {
    "Coin": Game(COIN, coin),
    "IndependentCoins": Game(
        envs.IndependentCoins(MEAN),
        lambda x, k, *_: x @ jnp.where(random.uniform(k, (2,)) < (1 + MEAN) / 2, 1.0, -1.0),
    ),
    "Gaussian": Game(envs.Gaussian(MEAN), lambda x, k, *_: x @ (MEAN + random.normal(k, (2,)))),
    "Sphere": Game(envs.Sphere(MEAN), lambda x, k, *_: x @ (MEAN + unit(random.normal(k, (2,))))),
    "StronglyConvex": Game(envs.StronglyConvex(COIN, 0.5), lambda x, k, *_: coin(x, k) + x @ x / 4),
    "ExpConcave": Game(
        envs.ExpConcave(WEIGHTS),
        lambda x, k, *_: (unit(random.normal(k, (2,))) @ (x - WEIGHTS) + 0.5) ** 2 / 2,
    ),
    "LeastSquares": Game(
        envs.LeastSquares(WEIGHTS, features=FEW),
        labelled(lambda p, y, u: (p - y + jnp.where(u < 0.5, 0.5, -0.5)) ** 2),
    ),
    "Logistic": Game(
        envs.Logistic(WEIGHTS, FEW),
        labelled(lambda p, y, u: jax.nn.softplus(jnp.where(u < jax.nn.sigmoid(y), -p, p))),
    ),
    "Hinge": Game(
        envs.Hinge(WEIGHTS, features=FEW),
        labelled(lambda p, y, u: jax.nn.relu(1 - p * jnp.sign(y * (u - 0.1)))),
    ),
    "Portfolio": Game(
        envs.Portfolio(RETURNS[:16]), lambda x, k, *_: -jnp.log(x @ drawn(RETURNS[:16], k))
    ),
    "Zigzag": Game(
        envs.Zigzag(by_hand.DRIFT),
        lambda x, k, t, _: jnp.where(t == 1, 0.5, 2 * (t % 2) - 1) * x[0] + x @ MEAN,
    ),
    "Contrarian": Game(envs.Contrarian(), lambda x, k, t, played: x @ unit(played + 1e-9)),
    "Adversary": Game(
        envs.Adversary(lambda decision, key: unit(decision + sign(key, (2,))), lipschitz=1),
        lambda x, k, t, played: x @ unit(played + sign(k, (2,))),
    ),
    "SEA": Game(
        envs.SEA(lambda t: envs.IndependentCoins(MEAN * jnp.cos(t / 99)), lipschitz=1.5),
        lambda x, k, t, _: (
            x @ jnp.where(random.uniform(k, (2,)) < (1 + MEAN * jnp.cos(t / 99)) / 2, 1.0, -1.0)
        ),
    ),
    "Hinted": Game(envs.Hinted(COIN, 0.1), coin),
    "Corrupted, flip": Game(
        envs.Corrupted(COIN, 50),
        lambda x, k, t, _: coin(x, k) - jnp.where(t <= 500, 2 * x @ MEAN, 0),
    ),
    "Corrupted, zigzag": Game(
        envs.Corrupted(COIN, 50, "zigzag"),
        lambda x, k, t, _: jnp.where(t <= 50, (2 * (t % 2) - 1) * x[0], coin(x, k)),
    ),
    "Data, given": Game(
        envs.Data(np.resize(ROWS, (LONG, 2)), np.resize(LABELS, LONG), "squared"),
        tabled(lambda key, t: (t - 1) % ROUNDS),
    ),
    "Data, shuffled": Game(envs.Data(ROWS, LABELS, "squared", "shuffled"), ANY_ROW),
    "Data, resampled": Game(envs.Data(ROWS, LABELS, "squared", "resampled"), ANY_ROW),
}


def onto_simplex(y: Array) -> Array:
    first = jnp.clip((y[0] - y[1] + 1) / 2, 0, 1)
    return jnp.stack([first, 1 - first])


def baseline_rate(name: str, rounds: int, seeds: int, step: float) -> float:
    """It only adds up the losses paid: it has no comparator, no budget and no true shuffle."""
    project = onto_simplex if name == "Portfolio" else by_hand.project
    keys = random.split(random.key(0), seeds)

    def trajectory(unroll: int, key: Array) -> Array:
        def one_round(carry: tuple[Array, Array], t: Array) -> tuple[Any, None]:
            paid, x = carry
            loss, g = jax.value_and_grad(GAMES[name].loss)(x, random.fold_in(key, t), t, x)
            return (paid + loss, project(x - step * lax.rsqrt(t.astype(float)) * g)), None

        first = jnp.zeros(()), project(jnp.zeros(2))
        return lax.scan(one_round, first, jnp.arange(1, rounds + 1), unroll=unroll)[0][0]

    runs = (
        jax.jit(jax.vmap(functools.partial(trajectory, n))).lower(keys).compile() for n in (1, 8)
    )
    return (
        seeds * rounds / min(timed(functools.partial(run, keys), PATIENCE / 2)[0] for run in runs)
    )


def measure(name: str) -> str:
    rounds, seeds = (LONG, 1) if name in WITHOUT_DRAWS else (ROUNDS, SEEDS)

    def ours(env: Any) -> Callable[[], Any]:
        domain = cv.sets.Simplex(2) if name == "Portfolio" else ELLIPSE
        options = {"rounds": rounds, "seeds": seeds, "dtype": "float32"}
        return functools.partial(cv.simulate, cv.learners.OGD(), env, domain, **options)

    run = ours(GAMES[name].env)
    first_call, _ = timed(run)
    seconds, result = timed(run, PATIENCE)
    rate, step, remark = seeds * rounds / seconds, 2 / result["lipschitz"].item(), ""
    if name.startswith("Corrupted"):
        turns = [[timed(one)[0] for one in (run, ours(COIN))] for _ in range(12)]
        cost = np.divide(*np.min(turns, axis=0))
        remark = f"  {cost:.2f} times the clean run{', missed' * int(cost >= CORRUPTION_TARGET)}"
    same = rate / baseline_rate(name, rounds, seeds, step)
    small = rate / baseline_rate(name, rounds, seeds // 4, step) if seeds > 1 else same
    return (
        f"{name:20}{result.attrs['engine']:>8}{first_call:10.1f} s{rate:10.2e}{same:10.1f}"
        f"{small:12.1f}{'  missed' * (same < TARGET)}{remark}"
    )


def measure_table(loss: str, rows: int) -> str:
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, 50))
    labels = np.sign(features @ rng.normal(size=50) + 4 * rng.normal(size=rows))
    game = cv.learners.OGD(), envs.Data(features, labels, loss, "shuffled"), cv.sets.Ball(50, 5.0)
    seconds, result = timed(lambda: cv.simulate(*game, rounds=rows, seeds=256))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{loss:10}{rows:8} rows{seconds:8.1f} s{megabytes:7.0f} MB  gap {result['gap'].max():.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="run only these environments, or table")
    names = parser.parse_args().names or list(GAMES)
    if names == ["table"]:
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            for job in [
                (loss, rows) for loss in ("squared", "logistic") for rows in (10**4, 10**5)
            ]:
                print(pool.submit(measure_table, *job).result(), flush=True)
        return
    print(f"JAX {jax.__version__}; the target is {TARGET} times the baseline")
    print(f"{'':20}{'engine':>8}{'first call':>12}{'rounds/s':>10}{'ratio':>10}{'at 1024':>12}")
    for name in names:
        print(measure(name), flush=True)


if __name__ == "__main__":
    main()
