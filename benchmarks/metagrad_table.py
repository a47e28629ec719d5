"""Reproduce the regrets in the experiments of van Erven, Koolen and van der Hoeven (JMLR, 2021).

    python benchmarks/metagrad_table.py FOLDER

The folder holds `housing_scale`, `australian_scale` and `heart_scale` from the LIBSVM collection.
The expected values are from a separate implementation of the authors' protocol.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import optimize, special

import curvoco as cv
from curvoco.learners import OGD, AdaGrad, MetaGrad

TOLERANCE = 1e-4
AUTHORS_SEED = 841992
COLUMNS = ["AdaGrad", "OGDnorm", "OGDt", "Coordinate", "Sketch2", "Sketch11", "Full"]
LOSSES = {"housing": "squared", "australian": "hinge", "heart": "logistic"}
EXPECTED = {
    "housing": [154728.847, 52053.465, 55063.609, 20190.928, 16103.385, 15972.723, 15975.068],
    "australian": [279.195, 98.921, 68.178, 41.108, 40.238, 34.482, 33.781],
    "heart": [375.601, 246.511, 154.980, 30.297, 34.509, 31.565, 31.463],
}


def as_the_authors_have_it(path: Path, loss: str) -> cv.envs.Data:
    """Shuffled, with a constant in front, and less the last feature, which their loader loses."""
    data = cv.envs.Data.read(path, loss)
    order = np.random.RandomState(AUTHORS_SEED).permutation(len(data.targets))
    features = np.column_stack([np.ones(len(order)), data.features[order, :-1]])
    return cv.envs.Data(features, data.targets[order], loss)


def best_weights(data: cv.envs.Data, loss: str) -> np.ndarray:
    """With no constraint."""
    x, y = data.features, data.targets
    (rows, dim), signed = x.shape, x * y[:, None]
    if loss == "squared":
        return np.linalg.lstsq(x, y)[0]
    if loss == "logistic":
        return optimize.root(lambda w: special.expit(-signed @ w) @ signed, np.zeros(dim)).x
    costs, limits = np.r_[np.zeros(dim), np.ones(rows)], [(None, None)] * dim + [(0, None)] * rows
    program = optimize.linprog(
        costs, -np.hstack([signed, np.eye(rows)]), -np.ones(rows), bounds=limits
    )
    return program.x[:dim].round(9)  # the hinge's kink would notice the solver's last digits


def regrets(data: cv.envs.Data, best: np.ndarray) -> dict[str, float]:
    dim, length, widest = len(best), np.linalg.norm(best), np.abs(best).max()
    ball, box = cv.sets.Ball(dim, 3 * length), cv.sets.LpBall(dim, np.inf, 3 * widest)
    slab = cv.sets.PredictionSlab(dim, 3 * np.abs(data.features @ best).max())
    games = {
        box: {
            "AdaGrad": AdaGrad(8**0.5 * widest, diagonal=True, epsilon=1e-8),
            "Coordinate": MetaGrad(widest, coordinatewise=True),
        },
        ball: {
            "OGDnorm": AdaGrad(8**0.5 * length, epsilon=1e-8),
            "OGDt": OGD(8**0.5 * length, running_max=True),
        },
        slab: {
            "Sketch2": MetaGrad(length, sketch=2),
            "Sketch11": MetaGrad(length, sketch=11),
            "Full": MetaGrad(length),
        },
    }
    options = {"rounds": len(data.targets), "seeds": 1, "comparator": best, "dtype": "float64"}
    results = (cv.simulate(learners, data, domain, **options) for domain, learners in games.items())
    return {
        name: value for result in results for name, value in cv.summary(result)["regret"].items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the three data sets are")
    folder, worst = parser.parse_args().folder, 0.0
    print(f"{'':18}" + "".join(f"{name:>12}" for name in COLUMNS))
    for name, loss in LOSSES.items():
        data = as_the_authors_have_it(folder / f"{name}_scale", loss)
        found = regrets(data, best_weights(data, loss))
        row = np.array([found[column] for column in COLUMNS])
        print(f"{name:18}" + "".join(f"{value:12.3f}" for value in row), flush=True)
        worst = np.maximum(worst, np.abs(row / EXPECTED[name] - 1).max())
    print(f"The largest relative difference is {worst:.1e}, and the target is {TOLERANCE:.0e}")
    raise SystemExit(not worst <= TOLERANCE)


if __name__ == "__main__":
    main()
