"""Time each set's projection beside its peers', in float64, on the same points.

    pip install ".[peers]" && python benchmarks/projections.py [--dim D ...] [FAMILY ...]

The sets and points are those of `curvoco projections`, and so is the measure of error. A peer that
is not installed is left out.
"""

import argparse
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from engines import timed

import curvoco as cv
from curvoco.costs.inputs import Inputs
from curvoco.costs.reference import CHECKED, Reference

PATIENCE = 0.3  # seconds for which a call is repeated in each of the turns, to take its best time
TURNS = 3
NUMBERS = 2**18  # in a batch, unless that would be more than 4096 points
SLOW_SECONDS = 2.0  # a batch that would take longer is cut down, and rates are per point
ROUNDING = 1e-14  # errors below this count as equal

Batched = Callable[[Any], Any]


def batched(function: Callable[[Any], Any]) -> Batched:
    return jax.jit(jax.vmap(function))


def optax(family: str, domain: Any) -> Batched:
    from optax import projections

    def nuclear(y: jax.Array) -> jax.Array:
        left, sizes, right = jnp.linalg.svd(y, full_matrices=False)
        return (left * projections.projection_l1_ball(sizes, 1.0)) @ right

    return batched(
        {
            "ball": projections.projection_l2_ball,
            "box": lambda y: projections.projection_box(y, domain.lower, domain.upper),
            "simplex": projections.projection_simplex,
            "l1": projections.projection_l1_ball,
            "nuclear": nuclear,
        }[family]
    )


def jaxopt(family: str, domain: Any) -> Batched:
    from jaxopt import projection

    return batched(projection.projection_l2_ball)


def proxop(family: str, domain: Any) -> Batched:
    import proxop

    operator = (proxop.Simplex if family == "simplex" else proxop.L1Ball)(1.0, axis=1)
    return lambda points: operator.prox(np.asarray(points))


def qpax(family: str, domain: Any) -> Batched:
    import qpax

    eye, none = jnp.eye(domain.shape[0]), jnp.zeros((0, domain.shape[0]))
    return batched(lambda y: qpax.solve_qp(eye, -y, none, jnp.zeros(0), domain.A, domain.b)[0])


def cvxpylayers(family: str, domain: Any) -> Batched:
    import cvxpy as cp
    from cvxpylayers.jax import CvxpyLayer

    x, y = cp.Variable(domain.shape[0]), cp.Parameter(domain.shape[0])
    inside = {
        "ellipsoid": lambda: cp.norm(x / domain.semi_axes) <= 1,
        "lp": lambda: cp.pnorm(x, domain.p) <= 1,
        "polytope": lambda: domain.A @ x <= domain.b,
    }[family]()
    layer = CvxpyLayer(cp.Problem(cp.Minimize(cp.sum_squares(x - y)), [inside]), [y], [x])
    return jax.jit(lambda points: layer(points)[0])


class Peer(NamedTuple):
    make: Callable[[str, Any], Batched]
    target: float  # times its speed
    target_if_large: float = 0  # past 16 entries, if that differs


PEERS = {
    "ball": [Peer(jaxopt, 1 / 1.2), Peer(optax, 1 / 1.2)],
    "box": [Peer(optax, 1 / 1.2)],
    "simplex": [Peer(optax, 3), Peer(proxop, 2)],
    "l1": [Peer(optax, 3), Peer(proxop, 2)],
    "ellipsoid": [Peer(cvxpylayers, 100)],
    "lp": [Peer(cvxpylayers, 100)],
    "polytope": [Peer(qpax, 2), Peer(cvxpylayers, 2)],
    "nuclear": [Peer(optax, 2, 1)],
}


class Contender:
    def __init__(self, project: Batched, points: np.ndarray, reference: Reference) -> None:
        few = jnp.asarray(points[:CHECKED])
        self.first_call, answers = timed(lambda: project(few))
        flat = (np.reshape(array, (CHECKED, -1)) for array in (answers, few))
        self.error = reference.projection_errors(*flat).max()
        fitting = int(CHECKED * SLOW_SECONDS / timed(lambda: project(few))[0])
        self._points = jnp.asarray(points[: max(fitting, CHECKED)])
        self._project, self.rate = project, 0.0
        if len(self._points) > CHECKED:
            jax.block_until_ready(project(self._points))

    def take_turn(self) -> None:
        seconds, _ = timed(lambda: self._project(self._points), PATIENCE)
        self.rate = max(self.rate, len(self._points) / seconds)


def compare(family: str, dim: int) -> None:
    domain = cv.costs.FAMILIES[family](dim)
    reference = Reference(domain, domain.shape)
    middle = reference.middle.reshape(domain.shape)
    points = Inputs(middle, reference.reach, min(4096, NUMBERS // dim), 0).points()
    peers = [peer for peer in PEERS[family] if importlib.util.find_spec(peer.make.__name__)]
    functions = [batched(domain.project), *(peer.make(family, domain) for peer in peers)]
    ours, *others = contenders = [Contender(f, points, reference) for f in functions]
    for contender in contenders * TURNS:  # in turns, so that a busy moment spoils no ratio
        contender.take_turn()
    row = f"{family:10}{dim:4}{ours.first_call:9.1f} s{ours.rate:10.2e}{ours.error:8.0e}"
    for peer, other in zip(peers, others, strict=True):
        ratio = ours.rate / other.rate
        target = peer.target_if_large if dim > 16 and peer.target_if_large else peer.target
        print(
            f"{row}  {peer.make.__name__:12}{other.rate:9.2e}{other.error:8.0e}{ratio:9.2f}"
            f"{target:8.3g}{'' if ratio >= target else '  missed'}"
            f"{'  less accurate' if ours.error > max(other.error, ROUNDING) else ''}",
            flush=True,
        )
    if not peers:
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(PEERS)}")
    parser.add_argument("--dim", type=int, action="append", help="by default 2, 16 and 256")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")  # the peers' own
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print(
        f"{'set':10}{'dim':>4}{'first call':>11}{'points/s':>10}{'error':>8}  {'peer':12}"
        f"{'points/s':>9}{'error':>8}{'ratio':>9}{'target':>8}"
    )
    for family in options.families or PEERS:
        # Two entries make no matrix, so the smallest is 2 by 2.
        for dim in options.dim or (4 if family == "nuclear" else 2, 16, 256):
            compare(family, dim)


if __name__ == "__main__":
    main()
