"""Several devices and several processes give the trajectories that one gives."""

import contextlib
import signal
import socket
import sys

import jax
import numpy as np
import pytest
import xarray as xr
from processes import CURVOCO, free_port, latest_save, started, wait_until
from support import slow
from typer.testing import CliRunner

import curvoco as cv
from curvoco.cli import app
from curvoco.engine.cluster import join

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="JAX has no gloo there"),
    pytest.mark.usefixtures("optimized_compiles"),
]

EXPERIMENT = """\
rounds = {rounds}
seeds = {seeds}
dtype = "float64"
keep = ["curves", "decisions"]
domain = {{ kind = "Ellipsoid", semi_axes = [1.0, 0.5] }}
env = {{ kind = "Coin", drift = 0.5 }}
learners = [{{ kind = "FTL" }}, {{ kind = "OGD" }}]
sweep = {{ "learners.OGD.step_size" = [0.5, 2.0] }}
"""
CPU = {"JAX_PLATFORMS": "cpu"}


def experiment(folder, seeds, rounds=200):
    path = folder / f"{seeds}.toml"
    path.write_text(EXPERIMENT.format(seeds=seeds, rounds=rounds))
    return path


def assert_as_in_one_process(result, file, **options):
    expected = cv.simulate(**cv.experiment.read(file), **options)
    xr.testing.assert_allclose(result, expected, rtol=1e-9)
    if jax.default_backend() == "cpu" and not options:
        for name in "final", "curves", "decisions":
            xr.testing.assert_equal(result[name], expected[name])


@contextlib.contextmanager
def cluster(commands, settings):
    with contextlib.ExitStack() as running:
        yield [
            running.enter_context(started(command, **CPU, **settings(i)))
            for i, command in enumerate(commands)
        ]


def by_address(count=2):
    address = f"127.0.0.1:{free_port()}"
    shared = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    return lambda i: shared | {"JAX_NUM_PROCESSES": str(count), "JAX_PROCESS_ID": str(i)}


def by_slurm():
    port = str(free_port())
    shared = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    shared |= {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    return lambda i: shared | {"SLURM_PROCID": str(i), "SLURM_LOCALID": str(i)}


def ended(processes):
    return [(*process.communicate(timeout=200), process.returncode) for process in processes]


ON_THREE_DEVICES = """
import signal
import socket
import sys
import jax
import curvoco as cv
from curvoco.engine import Runner
from curvoco.simulation import conduct
file, out = sys.argv[1:]
used, start = set(), Runner.start

def watched(*args):
    position = start(*args)
    used.update(jax.tree.leaves(position.state)[0].sharding.device_set)
    return position

Runner.start = watched
cv.save(cv.simulate(**cv.experiment.read(file)), out + "/auto.nc")
assert len(used) == 3
cv.save(cv.simulate(**cv.experiment.read(file), engine="vmap"), out + "/vmap.nc")

import simulated_gpu
from jax.experimental.mosaic import gpu
gpu.as_gpu_kernel = simulated_gpu.as_gpu_kernel
cards = conduct.local_hardware()._replace(backend="gpu", runs_kernels=True)
conduct.local_hardware = lambda: cards
used.clear()
result = cv.simulate(**cv.experiment.read(file))
assert (len(used), result.attrs["engine"]) == (3, "kernel")
cv.save(result, out + "/kernel.nc")
"""


@pytest.mark.slow
def test_seeds_are_sharded_over_the_devices(tmp_path, request):
    file = experiment(tmp_path, 1237, rounds=40)
    settings = CPU | {
        "JAX_NUM_CPU_DEVICES": "3",
        "PYTHONPATH": f"{request.path.parent}:{request.path.parents[1]}",
    }
    with started([sys.executable, "-c", ON_THREE_DEVICES, file, tmp_path], **settings) as process:
        ((_, message, status),) = ended([process])
    assert status == 0, message
    assert_as_in_one_process(cv.load(tmp_path / "auto.nc"), file)
    for engine in "vmap", "kernel":
        assert_as_in_one_process(cv.load(tmp_path / f"{engine}.nc"), file, engine="auto")


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "seeds"), [(by_address, 1237), slow(by_slurm, 1)])
def test_two_processes_share_the_seeds_and_one_writes(tmp_path, settings, seeds):
    file = experiment(tmp_path, seeds)
    commands = [
        [*CURVOCO, "run", file, "--out", tmp_path / f"out{i}", "--checkpoint", tmp_path / "saved"]
        for i in range(2)
    ]
    with cluster(commands, settings()) as processes:
        first, second = ended(processes)
    assert first[2] == second[2] == 0, (first, second)
    assert "Wrote" in first[0] and "Wrote" not in second[0] and not (tmp_path / "out1").exists()
    result = cv.load(tmp_path / "out0" / "result.nc")
    assert_as_in_one_process(result, file)
    xr.testing.assert_equal(cv.load(tmp_path / "saved").drop_vars("finished"), result)
    with pytest.raises(ValueError, match="the number of processes is 2 there and 1 here"):
        cv.simulate(**cv.experiment.read(file), checkpoint=tmp_path / "saved")
    (tmp_path / "saved" / "process-1").rename(tmp_path / "elsewhere")
    assert (cv.load(tmp_path / "saved")["finished"] == (seeds + 1) // 2).all()


@pytest.mark.slow
def test_two_processes_estimate_what_one_does(tmp_path):
    file = experiment(tmp_path, 1)
    text = file.read_text().replace("seeds = 1", "rtol = 0.002")
    file.write_text(text.replace('keep = ["curves", "decisions"]', ""))
    with cluster([[*CURVOCO, "run", file, "--out", tmp_path]] * 2, by_address()) as processes:
        first, second = ended(processes)
    assert first[2] == second[2] == 0, (first, second)
    result, expected = cv.load(tmp_path / "result.nc"), cv.estimate(**cv.experiment.read(file))
    assert expected["seeds"].max() > 1000
    xr.testing.assert_allclose(result, expected, rtol=1e-7)


FROM_PYTHON = """
import os, sys
import jax
import curvoco as cv
from curvoco.simulation import saving
saving._SECONDS_BETWEEN_SAVES, saving._SHARE_OF_CORES = 0, 1e9
index = int(os.environ["JAX_PROCESS_ID"])
jax.distributed.initialize(None, 2, index, cluster_detection_method="deactivate")
call = cv.experiment.read(sys.argv[1])
for mistake in ({"seed": index}, {"seeds": 1 - index}) if sys.argv[3] == "mistakes" else ():
    try:
        cv.simulate(**call | mistake)
    except ValueError as error:
        print(error)
cv.save(cv.simulate(**call, checkpoint=sys.argv[2]), f"{sys.argv[2]}/{index}.nc")
"""


@pytest.mark.slow
def test_a_killed_cluster_resumes_and_a_mistake_in_one_process_stops_all(tmp_path):
    file, settings = experiment(tmp_path, 2051, rounds=60_000), by_address()
    command = [sys.executable, "-c", FROM_PYTHON, file, tmp_path]
    with cluster(
        [[*command, ""]] * 2, lambda i: settings(i) | {"JAX_NUM_CPU_DEVICES": "2"}
    ) as both:
        wait_until(
            lambda: latest_save(tmp_path) > 1 and cv.load(tmp_path)["finished"].any(), both[0]
        )
    assert np.isnan(cv.load(tmp_path)["final"]).any()
    settings = by_address()
    with cluster(
        [[*command, "mistakes"]] * 2, lambda i: settings(i) | {"JAX_NUM_CPU_DEVICES": "2"}
    ) as both:
        first, second = ended(both)
    assert first[2] == second[2] == 0, (first, second)
    assert "differ in their experiments" in first[0] and "differ in their experiments" in second[0]
    assert "process 1 of the cluster stopped: seeds must be at least 1" in first[0]
    xr.testing.assert_identical(cv.load(tmp_path / "0.nc"), cv.load(tmp_path / "1.nc"))
    assert_as_in_one_process(cv.load(tmp_path / "0.nc"), file)


@pytest.mark.parametrize("interrupted", [0, 1])
@pytest.mark.slow
def test_ctrl_c_in_a_busy_or_an_idle_process_stops_both(tmp_path, interrupted):
    file = experiment(tmp_path, 1, rounds=2 * 10**9)  # process 1 has no seed
    command = [*CURVOCO, "run", file, "--out", tmp_path, "--checkpoint", tmp_path]
    with cluster([command] * 2, by_address()) as both:
        wait_until(lambda: latest_save(tmp_path), both[0])
        both[interrupted].send_signal(signal.SIGINT)
        ends = ended(both)
    (_, own, status), (_, other, other_status) = ends[interrupted], ends[1 - interrupted]
    assert (status, other_status) == (130, 2) and "again to resume" in own
    assert f"error: process {interrupted} of the cluster stopped: it was interrupted" in other


@pytest.mark.slow
def test_a_missing_file_on_one_machine_stops_both(tmp_path):
    files = experiment(tmp_path, 1), tmp_path / "absent.toml"
    with cluster([[*CURVOCO, "run", f, "--out", tmp_path] for f in files], by_address()) as both:
        assert all("absent.toml" in message and status == 2 for _, message, status in ended(both))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--coordinator 127.0.0.1:9", "also needs the number of processes and the process index"),
        ("--num-processes 2 --process-id 0", "also needs the coordinator"),
        ("--coordinator node --num-processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:9 --num-processes 2 --process-id 2", "index must be at most 1"),
    ],
)
def test_incomplete_cluster_settings_are_named(options, message):
    done = CliRunner().invoke(app, ["run", *options.split()], catch_exceptions=False)
    assert done.exit_code == 2 and message in done.stderr


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = (
            f"--coordinator 127.0.0.1:{taken.getsockname()[1]} --num-processes 2 --process-id 0"
        )
        done = CliRunner().invoke(app, ["run", *options.split()], catch_exceptions=False)
    assert done.exit_code == 2 and "cannot use port" in done.stderr


@pytest.mark.parametrize(
    ("variables", "expected_ids"),
    [
        ({"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ({"SLURM_GPUS_PER_TASK": "h100:2", "CUDA_VISIBLE_DEVICES": "0,1"}, [0, 1]),
        ({"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [3]),  # --gpu-bind=none
        ({"SLURM_GPUS_PER_TASK": "1"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "0"}, [0]),  # --gpu-bind=single:1
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [3]),  # --gpus-per-node=4
        ({"CUDA_VISIBLE_DEVICES": "0", "JAX_LOCAL_DEVICE_IDS": "0"}, None),  # JAX reads it
        ({}, None),
    ],
)
def test_each_slurm_task_gets_its_own_gpus(monkeypatch, variables, expected_ids):
    step = {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "4", "SLURM_LOCALID": "3"}
    received = {}
    monkeypatch.setattr("os.environ", step | variables)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **kw: received.update(kw))
    join(None, None, None)
    assert received.get("local_device_ids") == expected_ids
