"""The things that a user may write, and a check that an engine gives what `jax.vmap` gives."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg as sla
import numpy as np
import optax
from jax import lax, random
from support import reports_of

from curvoco.engine import Tracer
from curvoco.engine.scalar import Written

TABLE = np.random.default_rng(0).normal(size=(20_000, 3)).astype(np.float32)
SEEDS = 37


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Evaluate:
    """A process whose one step evaluates a function of a key, a vector, a matrix and an index."""

    function: Callable = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})

    def arguments(self, key):
        own, *keys = random.split(key, 4)
        vector, matrix = (
            random.normal(keys[0], (self.size,)),
            random.normal(keys[1], (self.size,) * 2),
        )
        return own, vector, matrix, random.randint(keys[2], (), -self.size - 1, self.size + 2)

    def start(self, key):
        arguments = self.arguments(key)
        return arguments, jax.tree.map(jnp.zeros_like, jax.eval_shape(self.function, *arguments))

    def step(self, state, t):
        return state[0], self.function(*state[0])

    def report(self, state):
        return state[1]

    def probe(self, key):
        return self.function(*self.arguments(key))


def definite(a):
    return a @ a.T + jnp.eye(len(a))


@jax.custom_vjp
def halved(x):
    return x / 2


halved.defvjp(lambda x: (x / 2, None), lambda _, g: (g / 2,))


def arithmetic(key, x, a, i):
    size = jnp.abs(x) + 0.1
    return [
        [jnp.sin(x), jnp.cos(x), jnp.tanh(x), jnp.arctan2(x, size), jnp.expm1(x), jnp.log1p(size)],
        [size**x, x**3, 2**x, jnp.cbrt(x), jnp.log2(size), jnp.hypot(x, 1), jnp.logaddexp(x, 0)],
        [
            jnp.sign(x),
            jnp.round(x),
            x // 0.3,
            x % 0.3,
            i // 2,
            i % 3,
            jnp.clip(x, 0, 1),
            jnp.frexp(x),
        ],
        [
            jax.nn.softmax(x),
            jax.nn.sigmoid(x),
            jax.nn.relu(x),
            jax.nn.one_hot(i, 3),
            jax.nn.gelu(x),
        ],
        [jnp.where(x > 0, x, i), jnp.isfinite(x), jnp.nan_to_num(jnp.log(x)), x.astype(int)],
        [jax.scipy.special.erf(x), jax.scipy.special.gammaln(size), jax.nn.logsumexp(a, axis=0)],
    ]


def shapes(key, x, a, i):
    return [
        [a.T, a.ravel()[::-2], jnp.roll(x, 1), jnp.tile(x, (2, 2)), jnp.repeat(x, 2), jnp.triu(a)],
        [jnp.pad(a, ((1, 0), (0, 2))), lax.pad(x, 7.0, [(-1, 2, 1)]), jnp.split(a, [1], axis=1)],
        [jnp.diag(x), jnp.diag(a), jnp.stack([x, -x], 1), list(a), jnp.hstack([x, 1.0, x[:0]])],
        [jnp.diff(x), jnp.kron(x, x), a.reshape(-1, order="F"), jnp.broadcast_to(x, (6, len(x)))],
    ]


def reductions(key, x, a, i):
    tied = jnp.round(x).at[0].set(jnp.where(i > 0, jnp.nan, 0))
    return [
        *lax.reduce(
            (x, x * x), (0.0, -jnp.inf), lambda p, q: (p[0] + q[0], lax.max(p[1], q[1])), [0]
        ),
        [a.sum(), a.sum(0), a.prod(1), a.max(1), x.min(), a.std(), jnp.trace(a), x[:0].sum()],
        [(a > 0).any(0), (a > -1).all(1), jnp.full(8, x[0]).sum(), tied.argmax(), a.argmin(0)],
        [jnp.cumsum(a, 1), jnp.cumprod(x), lax.cummax(x, reverse=True), lax.cumlogsumexp(x)],
        [jnp.linalg.norm(x), jnp.linalg.norm(x, 1), jnp.linalg.norm(x, np.inf), jnp.linalg.norm(a)],
        [a @ x, x @ a, x @ x, a @ a, jnp.outer(x, x), jnp.einsum("ij,ij,j->ji", a, a, x)],
    ]


def sorting(key, x, a, i):
    tied = jnp.round(x).at[1].set(jnp.where(i > 0, jnp.nan, 0))
    return [
        [jnp.sort(x), jnp.argsort(tied), jnp.sort(a[:3], axis=0, descending=True), jnp.median(x)],
        [lax.top_k(jnp.round(x), 2), lax.top_k(x.astype(int), 1), jnp.lexsort((x, jnp.sign(a[0])))],
        [jnp.searchsorted(jnp.sort(x), 0.2), optax.projections.projection_simplex(x)],
    ]


def indexing(key, x, a, i):
    pair = jnp.stack([i, 1])
    return [
        [
            x[i],
            a[i],
            a[:, i],
            a[i, i - 1],
            x[pair],
            a[pair, pair],
            x[np.array([2, 0])],
            jnp.take(x, i),
        ],
        [x.at[i].get(mode="fill", fill_value=9), jnp.take_along_axis(a, a.argmax(1)[:, None], 1)],
        [x.at[i].set(5), a.at[i].add(x), x.at[pair].add(1), a.at[:, i].mul(2), x.at[i].max(0)],
        [x.at[i].set(5, mode="clip"), a.at[0, 1:].set(0), jax.vmap(lambda r: r.at[i].set(1))(a)],
        [lax.dynamic_slice(a, (i, 1), (2, 2)), lax.dynamic_update_slice(x, a[0, :2], (i,))],
        [jnp.asarray(TABLE)[i * 999], jnp.asarray(TABLE)[5, 1], jnp.roll(x, i), jnp.arange(4)[i]],
    ]


def solves(key, x, a, i):
    m, skew = definite(a), a - a.T + jnp.eye(len(a))
    factor = jnp.linalg.cholesky(m)
    return [
        [
            jnp.linalg.solve(skew, x),
            jnp.linalg.solve(skew[::-1], a[:, :2]),
            jnp.linalg.slogdet(skew),
        ],
        [factor, sla.solve(m, x, assume_a="pos"), jnp.isnan(jnp.linalg.cholesky(-m)[0, 0])],
        [sla.solve_triangular(m, x, trans=1), lax.linalg.triangular_solve(factor, a, lower=True)],
    ]


def one_solve(key, x, a, i):
    return jnp.linalg.solve(a - a.T + jnp.eye(len(a)), x)


def inverses(key, x, a, i):
    m = definite(a)
    return [
        jnp.linalg.inv(m),
        jnp.linalg.det(m),
        jax.vmap(jnp.linalg.solve)(jnp.stack([m, m.T]), a[:2]),
    ]


def control_flow(key, x, a, i):
    def shrink(x):
        return lax.while_loop(
            lambda s: jnp.abs(s[0]).max() > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x, 0)
        )

    return [
        [
            lax.cond(i > 0, jnp.sin, jnp.zeros_like, x),
            lax.switch(i, [jnp.sum, jnp.max, jnp.min], a),
        ],
        [shrink(x), jax.vmap(shrink)(a), lax.fori_loop(0, i, lambda j, y: y + a[j], x)],
        [lax.fori_loop(0, 3, lambda j, y: y.at[j].add(j), x), lax.map(jnp.sum, a)],
        [lax.fori_loop(0, 500, lambda j, y: lax.cond(j % 2 == 0, jnp.cos, jnp.sin, y), x)],
        [lax.scan(lambda c, row: (c / 2 + row, c.sum()), x, a, reverse=True)],
        [jax.grad(lambda y: jnp.sum(halved(jax.checkpoint(jnp.sin)(y[::2])) * y[i]))(x)],
    ]


def plain_draws(key, x, a, i):
    keys = random.split(key, 3)
    return [
        [random.normal(key, x.shape), random.uniform(keys[i]), random.bits(key, (2,), jnp.uint8)],
        [random.bernoulli(key, 0.3), random.rademacher(key, (2,)), random.randint(key, (), 0, 7)],
        [random.exponential(key), random.laplace(key), random.truncated_normal(key, -1, 1)],
        [random.choice(key, x, p=jax.nn.softmax(x)), random.categorical(key, x)],
        [random.permutation(key, x), random.multivariate_normal(key, x, definite(a))],
        [
            random.key_data(random.fold_in(jnp.where(i > 0, key, keys[0]), i)),
            random.uniform(random.key(i)),
        ],
    ]


def rejection_draws(key, x, a, i):
    return [random.beta(key, 0.5, 2.0), random.poisson(key, 20 * x[0] ** 2), random.ball(key, 2)]


GROUPS = [arithmetic, shapes, reductions, sorting, indexing, control_flow, plain_draws]


def assert_engine_agrees(make_engine, function, size, dtype=np.float32, lanes=64):
    process = Evaluate(function, size)
    program, numbers = Tracer(np.dtype(dtype))(process)
    count = min(SEEDS, lanes)
    reports = reports_of(make_engine(Written(program)), numbers, 5, count, lanes, [2])
    keys = jax.vmap(random.fold_in, (None, 0))(random.key(5), jnp.arange(count))
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.vmap(process.probe, out_axes=-1))(keys)
    tolerance = 1e-4 if dtype == np.float32 else 1e-11
    for (path, want), got in zip(
        jax.tree.leaves_with_path(expected), jax.tree.leaves(reports), strict=True
    ):
        assert got.dtype == want.dtype
        close = {"rtol": tolerance, "atol": tolerance} if want.dtype.kind == "f" else {"rtol": 0}
        np.testing.assert_allclose(got[0], want, err_msg=jax.tree_util.keystr(path), **close)
