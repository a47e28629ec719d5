"""Batches fit the memory, and a result that cannot is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from games import OGD
from hypothesis import given
from hypothesis import strategies as st
from support import COIN, ELLIPSE

import curvoco as cv
from curvoco.engine import Hardware, Job, Tracer, hardware
from curvoco.engine.schedule import schedule
from curvoco.game import Game


def job(env):
    return Job(
        "OGD", *Tracer(np.dtype(np.float32))(Game(OGD, env, ELLIPSE, None, 99, None, ())), 99
    )


@given(
    seeds=st.integers(1, 5000),
    first=st.integers(0, 99),
    drifts=st.lists(st.floats(0.1, 1), min_size=1, max_size=9),
    backend=st.sampled_from(["cpu", "gpu"]),
    memory=st.sampled_from([2**15, 2**19, 2**33]),
)
def test_every_seed_is_played_once_in_order_with_its_own_numbers(
    seeds, first, drifts, backend, memory
):
    jobs, share = [job(cv.envs.Coin(drift)) for drift in drifts], range(first, first + seeds)
    played = [[] for _ in jobs]
    for shift in schedule(jobs, "vmap", seeds, seeds, Hardware(backend, False, 1, 2, memory), {}):
        (part,), batches = shift.runner.parts, list(shift.batches(jobs, share))
        assert shift.is_one_batch(share) == (len(batches) == 1)
        assert 8 * part.blocks * shift.runner.lanes * part.engine.program.bytes_per_seed <= memory
        for batch in batches:
            for i, block in enumerate(batch.blocks):
                played[block.job] += range(block.first, block.first + block.seeds)
                own = dict(zip(part.engine.program.carried, batch.own[0], strict=True))
                for n, number in enumerate(jobs[block.job].numbers):
                    assert (number == (own[n][i] if n in own else batch.numbers[0][n])).all()
    assert played == [list(share)] * len(jobs)


def test_a_large_temporary_array_counts_only_if_each_seed_makes_its_own():
    table = np.ones((10**6, 2), np.float32)

    def minibatch(key):
        return jax.lax.cond(
            True, lambda k: jax.random.normal(k, table.shape).mean(0), lambda k: jnp.ones(2), key
        )

    def one_row(key):
        return jax.jit(lambda t, k: (2 * t)[jax.random.randint(k, (), 0, 9)])(table, key)

    sizes = [
        job(cv.envs.Stochastic(f, lipschitz=9)).program.bytes_per_seed for f in (minibatch, one_row)
    ]
    assert sizes[0] >= table.nbytes > 1000 > sizes[1]


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x, c: jax.jit(f)(x, c),
        lambda f, x, c: jax.lax.cond(c[0] > 0, f, jnp.add, x, c),
        lambda f, x, c: jax.lax.fori_loop(0, 3, lambda i, y: f(y, c) + x, c),
        lambda f, x, c: jax.lax.while_loop(lambda y: y[0] > c[0], lambda y: f(y, c) + x, c),
    ],
)
def test_it_is_found_beside_shared_arguments_of_the_same_shape(call):
    def sample(key):
        x, center = jax.random.normal(key, (1000,)), jnp.zeros(1000)
        return call(lambda x, c: jnp.outer(x - c, x - c).mean(0), x, center)[:2]

    assert job(cv.envs.Stochastic(sample, lipschitz=9)).program.bytes_per_seed > 4 * 10**6


def test_a_result_too_large_for_this_machine_is_refused_with_its_size(monkeypatch, compilations):
    monkeypatch.setattr("curvoco.simulation.plan.host_memory", lambda: 4 * 2**30)
    message = r"3\.7 GiB, and the limit on this machine is 3\.0 GiB\. Lower seeds"
    with compilations() as seen, pytest.raises(ValueError, match=message):
        cv.simulate(OGD, COIN, ELLIPSE, rounds=10, seeds=10**9)
    assert not seen


def test_the_limits_of_a_container_or_a_slurm_job_are_found(tmp_path):
    assert not list(hardware._group_limits(tmp_path))
    files = {
        "proc/self/cgroup": "4:memory:/old\n2:cpu:/other\n0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "2000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(hardware._group_limits(tmp_path)) == [2000, 1000]
