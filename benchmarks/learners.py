"""Time every learner through `cv.simulate`, each in a process of its own.

    python benchmarks/learners.py [NAME ...] [--dims D ...]

At d = 2 the baseline is the `vmap` engine. At
d = 16 Maler and MetaGrad have one too, their textbook form.
"""

import argparse
import functools
import resource
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import by_hand
import jax
import textbook
from engines import PATIENCE, check_same_game, timed

import curvoco as cv
from curvoco import learners

TARGET = 5
ROUNDS = {2: 10_000, 16: 2000, 64: 1000}
SEEDS = {2: (4096, 256), 16: (1024, 32), 64: (256, 4)}  # for a cheap learner, and for a costly one

CHEAP = {
    "OGD": learners.OGD(),
    "OGD, strongly convex": learners.OGD(strong_convexity=0.5),
    "AdaGrad": learners.AdaGrad(),
    "AdaGrad, diagonal": learners.AdaGrad(diagonal=True),
    "OptimisticOMD": learners.OptimisticOMD(),
    "FTL": learners.FTL(),
    "FTRL": learners.FTRL(),
    "FTSL": learners.FTSL(),
    "ABProd": learners.ABProd(),
    "OFW": learners.OFW(),
    "OFW, line search": learners.OFW(line_search=True),
    "Hints": learners.Hints(),
    "Bayes": learners.Bayes(),
    "FromOptax, Adam": learners.FromOptax("adam", {"learning_rate": 0.01}),
}
COSTLY = {
    "ONS": learners.ONS(),
    "Maler": learners.Maler(),
    "MetaGrad": learners.MetaGrad(),
    "MetaGrad, sketch 2": learners.MetaGrad(sketch=2),
    "MetaGrad, coordinatewise": learners.MetaGrad(coordinatewise=True),
    "MetaGrad2016": learners.MetaGrad2016(),
    "Reference": learners.Reference(),
    "Reference, plus": learners.Reference(plus=True),
    "USC": learners.USC(),
    "USC, surrogate": learners.USC(surrogate=True),
    "OneProjection": learners.OneProjection(),
    "GradientVariation": learners.GradientVariation(),
}
TEXTBOOK = {("Maler", 16): textbook.maler, ("MetaGrad", 16): textbook.metagrad}


def measure(name: str, dim: int) -> str:
    rounds, seeds = ROUNDS[dim], SEEDS[dim][name in COSTLY] * (16 if name == "ONS" else 1)
    env: Any = cv.envs.Coin(by_hand.DRIFT, dim=dim)
    if name == "Hints":
        env = cv.envs.Hinted(env, bad_share=0.1)
    elif name == "Bayes":
        env = cv.envs.BetaCoin(by_hand.DRIFT, 16, dim=dim)
    game = (CHEAP | COSTLY)[name], env, cv.sets.Ellipsoid(by_hand.semi_axes(dim))
    ours = functools.partial(cv.simulate, *game, rounds=rounds, seeds=seeds)
    fastest = functools.partial(ours, engine="scalar" if dim == 2 else "auto")
    first_call, _ = timed(fastest)
    our_time, result = timed(fastest, PATIENCE / 3)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    row = (
        f"{name:26}{dim:4}{result.attrs['engine']:>8}{max(first_call - our_time, 0):8.1f} s"
        f"{megabytes:7.0f} MB{seeds * rounds / our_time:10.2e}"
    )
    if dim == 2:
        baseline = functools.partial(ours, engine="vmap")
        timed(baseline)
        their_time, _ = timed(baseline, PATIENCE / 3)
    elif (name, dim) in TEXTBOOK:
        keys = jax.random.split(jax.random.key(0), seeds)
        run = by_hand.final_regrets(TEXTBOOK[name, dim](dim, rounds), dim, rounds, 1)
        their_time, theirs = timed(functools.partial(run.lower(keys).compile(), keys), PATIENCE)
        check_same_game(name, result, theirs)
    else:
        return row
    ratio = their_time / our_time
    return f"{row}{seeds * rounds / their_time:10.2e}{ratio:7.1f}{'  missed' * (ratio < TARGET)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="run only these learners")
    parser.add_argument("--dims", nargs="+", type=int, choices=list(ROUNDS), default=list(ROUNDS))
    options = parser.parse_args()
    names = options.names or list(CHEAP | COSTLY)
    print(f"JAX {jax.__version__}; the target is {TARGET} times the baseline")
    print(
        f"{'learner':26}{'d':>4}{'engine':>8}{'compile':>10}{'memory':>10}{'rounds/s':>10}"
        f"{'baseline':>10}{'ratio':>7}"
    )
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for dim in options.dims:
            for name in names:
                print(pool.submit(measure, name, dim).result(), flush=True)


if __name__ == "__main__":
    main()
