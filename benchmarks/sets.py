"""Time OGD on each set of vectors on the `scalar` engine, against the same job on `vmap`.

python benchmarks/sets.py [FAMILY ...]
"""

import functools
import sys

import jax
from engines import timed

import curvoco as cv

SEEDS, ROUNDS, TARGET = 1024, 10_000, 5
FAMILIES = [name for name, make in cv.costs.FAMILIES.items() if len(make(2).shape) == 1]


def main() -> None:
    print(f"JAX {jax.__version__}, {SEEDS} seeds by {ROUNDS} rounds")
    print(f"{'set':10}{'dim':>4}{'first call':>12}{'rounds/s':>10}{'vmap':>10}{'ratio':>7}")
    for family in sys.argv[1:] or FAMILIES:
        for dim in 2, 4:
            game = cv.learners.OGD(), cv.envs.Coin(0.1, dim=dim), cv.costs.FAMILIES[family](dim)
            run = functools.partial(cv.simulate, *game, rounds=ROUNDS, seeds=SEEDS)
            scalar, plain = (functools.partial(run, engine=name) for name in ("scalar", "vmap"))
            first_call, _ = timed(scalar)
            plain()
            ours, theirs = (SEEDS * ROUNDS / timed(job, 0.5)[0] for job in (scalar, plain))
            print(
                f"{family:10}{dim:4}{first_call:10.1f} s{ours:10.2e}{theirs:10.2e}"
                f"{ours / theirs:7.1f}{'' if ours >= TARGET * theirs else '  missed'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
