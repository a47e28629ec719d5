"""A run that is stopped at any moment resumes, and gives the result of an unbroken run."""

import contextlib
import dataclasses
import errno
import itertools
import os
import random
import shutil
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from games import OGD, Chaser, NoisyAdam
from processes import CURVOCO, latest_save, read_files, started, wait_until
from support import BUILT_IN, COIN, DATA, ELLIPSE, Rule

import curvoco as cv
from curvoco.engine import Runner, local_hardware
from curvoco.results import checkpoint as saves
from curvoco.results import locks
from curvoco.simulation import execute, saving

FTL = BUILT_IN["FTL"]
SWEEP = {"rounds": 300, "seeds": 2100, "keep": ["curves", "decisions"]}
SWEEP["sweep"] = {"learners.OGD.step_size": [0.3, 1.0]}
posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


class Crash(Exception):
    pass


@pytest.fixture
def often(monkeypatch):
    """Save at every chance, keep every save with new seeds, and make calls and batches small."""
    monkeypatch.setattr(saving, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(saving, "_SHARE_OF_CORES", np.inf)
    monkeypatch.setattr(saving, "_SHARE_OF_TIME", np.inf)
    monkeypatch.setattr(saves, "_BYTES_WORTH_KEEPING", 0)
    monkeypatch.setattr("curvoco.engine.sizing._ACCELERATOR_LANES", (32, 512))


@contextlib.contextmanager
def crashing_at_call(number):
    """Fail in that call of an engine, once the calling thread has had time for a save."""
    calls, take = itertools.count(1), execute.take

    def failing(*args):
        if next(calls) >= number:
            time.sleep(0.3)
            raise Crash
        take(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(execute, "take", failing)
        patch.setattr(Runner, "_pace", lambda self, *_: setattr(self, "_rounds_per_call", 100))
        yield


def sweep(**options):
    return cv.simulate([FTL, OGD], COIN, ELLIPSE, **SWEEP | options)


@pytest.mark.slow
def test_a_sweep_resumes_again_and_again_and_its_finished_part_opens(tmp_path, often):
    expected, finished = sweep(), 0
    for _ in range(3):
        with crashing_at_call(4):
            sweep(checkpoint=tmp_path)
        part = cv.load(tmp_path)
        assert part["finished"].sum() >= finished
        finished = part["finished"].sum()
    assert 0 < finished < 2100 * part["finished"].size
    done = part["final"].notnull()
    xr.testing.assert_equal(part["final"].where(done), expected["final"].where(done))
    np.testing.assert_allclose(part["regret"][0, 0, -1], part["final"][0, 0].mean(), rtol=1e-5)
    assert len(cv.summary(part)) == 4
    xr.testing.assert_identical(sweep(checkpoint=tmp_path), expected)
    xr.testing.assert_identical(cv.load(tmp_path).drop_vars("finished"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "vmap"])
def test_one_trajectory_resumes_where_it_was(tmp_path, often, monkeypatch, engine):
    def run(**options):
        options |= {"rounds": 600, "seeds": 1, "keep": "curves", "record": range(1, 601)}
        return cv.simulate(NoisyAdam(), Chaser(), cv.sets.Ball(2), engine=engine, **options)

    expected = run()
    with crashing_at_call(3):
        run(checkpoint=tmp_path)
    reached = int(cv.load(tmp_path)["finished"].sum())
    played, take = [], execute.take
    monkeypatch.setattr(execute, "take", lambda c, *args: played.append(c.rounds) or take(c, *args))
    xr.testing.assert_identical(run(checkpoint=tmp_path), expected)
    assert 0 < reached == 600 - sum(played)
    xr.testing.assert_identical(run(checkpoint=tmp_path), expected)
    assert 0 < reached == 600 - sum(played)


@pytest.mark.slow
def test_it_resumes_on_a_machine_with_other_cores(tmp_path, often, monkeypatch):
    options = {"seeds": 100, "rounds": 10**5}
    expected = sweep(**options)
    with crashing_at_call(5):
        sweep(checkpoint=tmp_path, **options)
    monkeypatch.setattr("curvoco.engine.hardware.core_count", lambda: 64)
    workers, run = [], execute.in_order
    monkeypatch.setattr(execute, "in_order", lambda *args: workers.append(args[2]) or run(*args))
    xr.testing.assert_identical(sweep(checkpoint=tmp_path, **options), expected)
    assert workers == [local_hardware().workers]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"env": cv.envs.Coin(0.25)}, r"env\.drift is 0\.5 there and 0\.25 here"),
        ({"env": cv.envs.BetaCoin(0.5, 2)}, "env.kind is 'Coin' there and 'BetaCoin' here"),
        ({"domain": cv.sets.Ellipsoid([1, 0.6])}, r"domain\.semi_axes is \[1\.0, 0\.5\] there"),
        ({"learners": [cv.learners.OGD(2), OGD]}, r"learners\.OGD\.step_size is not set there"),
        ({"learners": {"OGD 2": OGD, "OGD": OGD}}, "the order of the learners"),
        ({"seeds": 5}, "seeds is 4 there and 5 here"),
        ({"seed": 1}, "seed is 0 there"),
        ({"rounds": 21}, "rounds is 20 there"),
        ({"record": [7]}, "record is not set there"),
        ({"keep": "curves"}, "keep is"),
        ({"regret": "hindsight"}, "regret is"),
        ({"dtype": "float64"}, "dtype is 'float32' there"),
        ({"sweep": {"env.p": [0.5]}}, "sweep is not set there"),
        ({"engine": "vmap"}, "run another way: engine"),
    ],
)
def test_another_experiment_is_refused_by_name_and_left_intact(tmp_path, change, named):
    call = {"learners": [OGD, OGD], "env": COIN, "domain": ELLIPSE, "rounds": 20, "seeds": 4}
    cv.simulate(**call, checkpoint=tmp_path)
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match=named):
        cv.simulate(**call | change, checkpoint=tmp_path)
    assert read_files(tmp_path) == before


@pytest.mark.slow
def test_a_changed_constant_in_a_users_function_makes_another_experiment(tmp_path):
    def run(scale=1.0, shift=0.0, big=1.0, wave=jnp.sin):
        table = np.ones(5000, np.float32)
        table[4321] = big

        def sample(key):
            draw = jax.random.uniform(key, (2,))
            draw = jax.lax.cond(draw[0] > 2, lambda: draw + shift, lambda: draw)
            return wave(scale * draw) * jnp.asarray(table)[jax.random.randint(key, (), 0, 5000)]

        env = cv.envs.Stochastic(sample, lipschitz=9)
        return cv.simulate(OGD, env, ELLIPSE, rounds=9, seeds=2, checkpoint=tmp_path)

    xr.testing.assert_identical(run(), run())
    for change in {"scale": 1.0000001}, {"shift": 1.0}, {"big": 2.0}, {"wave": jnp.cos}:
        with pytest.raises(ValueError, match="another experiment: the code of learner 'OGD'"):
            run(**change)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Keyed(Rule):
    key: jax.Array
    labels: np.ndarray

    def update(self, state, gradient, problem):
        return problem.domain.project(state - jax.random.uniform(self.key) * gradient)


@pytest.mark.slow
def test_keys_and_arrays_of_objects_are_identified_by_their_values(tmp_path):
    def run(labels):
        sweep = {"learners.Keyed.key": jax.random.split(jax.random.key(1))}
        learner = Keyed(None, jax.random.key(0), labels)
        return cv.simulate(
            learner, COIN, ELLIPSE, rounds=9, seeds=1, sweep=sweep, checkpoint=tmp_path
        )

    first, second = (np.array([f"label {n}", None]) for n in (1, 1))
    xr.testing.assert_identical(run(first), run(second))
    assert len(np.unique(run(first)["final"])) == 2


def test_what_cannot_be_checkpointed_is_refused(tmp_path, monkeypatch):
    def run(folder, learner=OGD):
        return cv.simulate(learner, COIN, ELLIPSE, rounds=20, seeds=4, checkpoint=folder)

    with pytest.raises(ValueError, match="calls back into Python"):
        run(tmp_path, Rule(lambda x, g, p: jax.pure_callback(np.negative, x, x)))
    with pytest.raises(TypeError, match="checkpoint must be the path of a folder, got True"):
        run(True)
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file"):
        run(tmp_path / "file")
    with pytest.raises(ValueError, match="holds no checkpoint"):
        cv.load(tmp_path)
    run(tmp_path)
    with (
        jax.threefry_partitionable(False),
        pytest.raises(ValueError, match="partitionable is True"),
    ):
        run(tmp_path)
    other = local_hardware()._replace(backend="tpu")
    monkeypatch.setattr("curvoco.simulation.conduct.local_hardware", lambda: other)
    with pytest.raises(ValueError, match="other hardware: 1 .pu device there, and . tpu"):
        run(tmp_path)
    with (
        jax.threefry_partitionable(False),
        pytest.raises(ValueError, match="partitionable is True"),
    ):
        run(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["truncated", "emptied", "altered"])
def test_a_damaged_save_is_named_and_the_state_before_it_opens(tmp_path, often, damage):
    expected = sweep(checkpoint=tmp_path / "whole")
    names = sorted(path.name for path in (tmp_path / "whole" / "process-0").glob("*.npz"))
    assert len(names) > 2
    for name in names[1], names[-1]:
        folder = shutil.copytree(tmp_path / "whole", tmp_path / name)
        path = folder / "process-0" / name
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data[: {"truncated": -9, "emptied": 0, "altered": None}[damage]])
        before = read_files(folder)
        with pytest.raises(ValueError, match=f"{name} is truncated or damaged. Delete it"):
            sweep(checkpoint=folder)
        assert read_files(folder) == before
        with pytest.warns(RuntimeWarning, match=name):
            final = cv.load(folder)["final"]
        xr.testing.assert_equal(final, expected["final"].where(final.notnull()))
        assert final.notnull().any()
        path.unlink()
        xr.testing.assert_identical(sweep(checkpoint=folder), expected)


def test_no_flipped_bit_gives_a_wrong_result_or_an_unclear_error(tmp_path):
    expected = cv.simulate(OGD, COIN, ELLIPSE, rounds=20, seeds=4, checkpoint=tmp_path)["final"]
    path, choices, noticed = max(tmp_path.glob("*/*.npz")), random.Random(0), 0
    whole = path.read_bytes()
    for at in [*range(len(whole) - 200, len(whole)), *choices.sample(range(len(whole)), 100)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        with warnings.catch_warnings(record=True, action="always") as warned:
            final = cv.load(tmp_path)["final"]
        assert final.isnull().all() if warned else final.equals(expected)
        noticed += bool(warned)
    assert noticed > 100


def test_a_backup_or_a_strangers_folder_is_not_pooled(tmp_path):
    for seed in 0, 1:
        cv.simulate(
            OGD, COIN, ELLIPSE, rounds=20, seeds=4, seed=seed, checkpoint=tmp_path / f"{seed}"
        )
    shutil.copytree(tmp_path / "0" / "process-0", tmp_path / "0" / "process-0.bak")
    assert (cv.load(tmp_path / "0")["finished"] == 4).all()
    shutil.copytree(tmp_path / "1" / "process-0", tmp_path / "0" / "process-1")
    with pytest.raises(ValueError, match="from different experiments"):
        cv.load(tmp_path / "0")


def test_a_full_disk_is_named_and_costs_only_the_last_save(tmp_path, often, monkeypatch):
    written, savez = itertools.count(), np.savez

    def filling(path, **arrays):
        if next(written) < 4:
            return savez(path, **arrays)
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match="cannot save.*No space.*intact"),
    ):
        patch.setattr(np, "savez", filling)
        sweep(checkpoint=tmp_path)
    assert cv.load(tmp_path)["finished"].any()
    xr.testing.assert_identical(sweep(checkpoint=tmp_path), sweep())


def test_saves_do_not_pile_up(tmp_path, often, monkeypatch):
    monkeypatch.setattr(saves, "_BYTES_WORTH_KEEPING", 2**20)
    result = sweep(checkpoint=tmp_path)
    sizes = [len(data) for path, data in read_files(tmp_path).items() if path.suffix == ".npz"]
    assert len(sizes) <= result.nbytes / 2**20 + 2 < latest_save(tmp_path)
    assert sum(sizes) < 4 * result.nbytes


HASTY = """
import sys
import curvoco as cv
from curvoco.simulation import saving
saving._SECONDS_BETWEEN_SAVES, saving._SHARE_OF_CORES, saving._SHARE_OF_TIME = 0, 1e9, 1e9
game = cv.learners.OGD(), cv.envs.Coin(0.5), cv.sets.Ellipsoid([1.0, 0.5])
rounds, seeds, folder = sys.argv[1:]
cv.simulate(*game, rounds=int(rounds), seeds=int(seeds), keep="curves", checkpoint=folder)
"""


@posix
@pytest.mark.parametrize(("rounds", "seeds"), [(4 * 10**7, 1), (20_000, 25_000)])
@pytest.mark.slow
def test_kill_9_at_any_moment_changes_not_a_bit(tmp_path, rounds, seeds):
    if jax.default_backend() != "cpu":
        rounds, seeds = (rounds // 4, 1) if seeds == 1 else (50 * rounds, seeds)
    moments, finished = random.Random(0), []
    for _ in range(2):
        enough = latest_save(tmp_path) + 3
        with started([sys.executable, "-c", HASTY, rounds, seeds, tmp_path]) as process:
            wait_until(lambda n=enough: latest_save(tmp_path) >= n, process)
            time.sleep(moments.uniform(0, 0.1))
        assert process.returncode == -signal.SIGKILL
        finished.append(int(cv.load(tmp_path)["finished"].sum()))
    options = {"rounds": rounds, "seeds": seeds, "keep": "curves"}
    resumed = cv.simulate(OGD, COIN, ELLIPSE, checkpoint=tmp_path, **options)
    xr.testing.assert_identical(resumed, cv.simulate(OGD, COIN, ELLIPSE, **options))
    assert finished == sorted(finished) and 0 < finished[-1] < seeds * resumed.sizes["round"]
    assert not list(tmp_path.glob("*/.curvoco-*"))


@posix
@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_says_how_to_resume_and_a_second_run_is_kept_out(
    tmp_path, signal_number
):
    file, folder = tmp_path / "long.toml", tmp_path / "saved"
    file.write_text(
        'rounds = 2e9\nseeds = 2\ncheckpoint = "saved"\nlearners = { kind = "OGD" }\n'
        'env = { kind = "Coin", drift = 0.5 }\ndomain = { kind = "Ball", dim = 2 }\n'
    )
    with started([*CURVOCO, "run", file, "--out", tmp_path / "out"]) as process:
        wait_until(lambda: latest_save(folder) > 1, process)
        with pytest.raises(ValueError, match="in use by another run"):
            cv.simulate(**cv.experiment.read(file))
        earlier = latest_save(folder)
        wait_until(lambda: latest_save(folder) > earlier, process)
        before = latest_save(folder)
        time.sleep(1.5)  # half of the interval between saves, so that there is unsaved progress
        process.send_signal(signal_number)
        _, message = process.communicate()
    assert process.returncode == 128 + signal_number and latest_save(folder) > before
    assert message.endswith(
        f"interrupted: progress is saved in {folder}. Run the same again to resume\n"
    )


@pytest.mark.parametrize("name", ["checkpoint_format_1", "checkpoint_format_2"])
def test_a_checkpoint_of_each_format_opens(name):
    part, whole = cv.load(DATA / name), cv.load(DATA / f"{name}.nc")
    xr.testing.assert_allclose(part, whole, rtol=1e-12)
    assert part.attrs == whole.attrs and 0 < part["final"].count() < part["final"].size


def test_opening_a_checkpoint_runs_no_code_and_a_later_format_is_named(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "process-0").mkdir()
    path = tmp_path / "process-0" / "000000001.npz"
    np.savez(path, format=1, header=np.array([Payload()]))
    with pytest.raises(ValueError, match="no save of the checkpoint .* opens"):
        cv.load(tmp_path)
    assert not (tmp_path / "ran").exists()
    np.savez(path, format=99)
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        cv.load(tmp_path)


def test_discarding_float32_saves_lets_a_float64_run_start(tmp_path, monkeypatch):
    def run(**options):
        return cv.simulate(OGD, COIN, ELLIPSE, rounds=20, seeds=4, **options)

    checkpoints, advising = [], saving.Checkpoint.advising
    monkeypatch.setattr(
        saving.Checkpoint, "advising", lambda self: checkpoints.append(self) or advising(self)
    )
    assert saving.read_stored_dtype(tmp_path / "missing") is None
    run(dtype="float32", checkpoint=tmp_path)
    assert saving.read_stored_dtype(tmp_path) == "float32"
    checkpoints[0].discard_saves()
    assert saving.read_stored_dtype(tmp_path) is None
    xr.testing.assert_identical(run(dtype="float64", checkpoint=tmp_path), run(dtype="float64"))
    with pytest.raises(ValueError, match="dtype is 'float64' there"):
        checkpoints[0].discard_saves()
    assert saving.read_stored_dtype(tmp_path) == "float64"


@posix
def test_sigterm_saves_and_then_takes_its_default_action(tmp_path, monkeypatch):
    def run(**options):
        return cv.simulate(OGD, COIN, ELLIPSE, rounds=20, seeds=4, **options)

    def execute_and_terminate(*args):
        execute.execute(*args)
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        os.kill(os.getpid(), signal.SIGTERM)

    def record_signal(number):
        delivered.append(
            (number, signal.getsignal(number), int(cv.load(tmp_path)["finished"][0, -1]))
        )

    delivered = []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="is saved"):
        patch.setattr("curvoco.simulation.conduct.execute", execute_and_terminate)
        patch.setattr(signal, "raise_signal", record_signal)
        run(checkpoint=tmp_path)
    assert delivered == [(signal.SIGTERM, signal.SIG_DFL, 4)]
    with ThreadPoolExecutor(1) as pool:  # only the main thread may set a handler
        xr.testing.assert_identical(pool.submit(run, checkpoint=tmp_path).result(), run())


@posix
def test_a_callers_own_sigterm_handler_stays_and_its_exit_saves(tmp_path, monkeypatch):
    def execute_and_terminate(*args):
        execute.execute(*args)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("curvoco.simulation.conduct.execute", execute_and_terminate)
    previous = signal.signal(signal.SIGTERM, handler := lambda *_: sys.exit(7))
    try:
        with pytest.raises(SystemExit, match="7"):
            cv.simulate(OGD, COIN, ELLIPSE, rounds=20, seeds=4, checkpoint=tmp_path)
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (cv.load(tmp_path)["finished"] == 4).all()


@pytest.mark.slow
def test_a_shared_comparator_loads_as_the_call_returned_it_or_not_as_regret(tmp_path):
    def run():
        env = cv.envs.Corrupted(COIN, 20.0, "zigzag")
        options = {"seeds": 8, "keep": "curves", "sweep": {"rounds": [30, 60]}}
        return cv.simulate(OGD, env, ELLIPSE, checkpoint=tmp_path, **options)

    expected, loaded = run(), cv.load(tmp_path)
    xr.testing.assert_identical(loaded.drop_vars("finished"), expected)

    (tmp_path / "process-0" / saves.FINAL_RESULT).unlink()  # as before the fit, or in version 0.5.0
    with pytest.warns(RuntimeWarning, match="regret is NaN.*repeat the call"):
        unfitted = cv.load(tmp_path)
    xr.testing.assert_identical(unfitted["finished"], loaded["finished"])
    for name in "regret", "stderr", "lower", "upper", "final", "curves":
        assert unfitted[name].isnull().all()
        xr.testing.assert_equal(unfitted[f"clean_{name}"].isnull(), expected[name].isnull())
    assert cv.summary(unfitted)["regret"].isna().all()
    assert (expected["final"] - unfitted["clean_final"]).mean() > 0.1
    run()
    xr.testing.assert_identical(cv.load(tmp_path), loaded)


def test_a_save_is_durable_before_older_ones_are_deleted(tmp_path, often, monkeypatch):
    def unlink(path, missing_ok=False):
        if path.suffix == ".npz":
            assert max(path.parent.glob("*.npz")) == synced[-1]
            refused.append(path)
            raise PermissionError(errno.EACCES, "open in another process")  # as on Windows

    def sync(descriptor):
        if os.path.samestat(os.fstat(descriptor), (tmp_path / "process-0").stat()):
            synced.append(max(tmp_path.glob("*/*.npz")))

    synced, refused = [], []
    monkeypatch.setattr(saves, "_BYTES_WORTH_KEEPING", np.inf)
    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(Path, "unlink", unlink)
    result = sweep(checkpoint=tmp_path)
    assert refused
    xr.testing.assert_identical(cv.load(tmp_path).drop_vars("finished"), result)


LEASE_HOLDER = """
import socket, sys, time
socket.gethostname = lambda: "another-host"
import filelock
with filelock.SoftFileLease(sys.argv[1], lease_duration=1.0):
    time.sleep(200)
"""


@posix
def test_without_flock_a_lock_from_another_host_expires_once_its_holder_is_killed(
    tmp_path, monkeypatch
):
    def run():
        return cv.simulate(OGD, COIN, ELLIPSE, rounds=20, seeds=4, checkpoint=tmp_path)

    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.0)
    expected, lease = run(), tmp_path / "process-0" / "lock.lease"
    with started([sys.executable, "-c", LEASE_HOLDER, lease]) as holder:
        wait_until(lambda: lease.exists() and b"another-host" in lease.read_bytes(), holder)
        with pytest.raises(ValueError, match="in use by another run"):
            run()
    assert lease.exists()
    xr.testing.assert_identical(run(), expected)
