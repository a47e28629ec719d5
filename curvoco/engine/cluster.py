"""Several processes that make the same call, connected by `jax.distributed`.

They work on their own, and leave each other notes in the store of JAX's coordinator. A collective
would do for that too, but it stalls a GPU until all have joined, is deaf to Ctrl-C, and times out.
"""

import contextlib
import itertools
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from curvoco.base import checks

_SECONDS_BETWEEN_POLLS = 0.2
_SECONDS_TO_LEAVE = 1.2
_LOOPBACK = ("localhost", "127.")

_calls = itertools.count()


class PeerFailed(ValueError):
    """Another process has stopped the call."""


def join(coordinator: str | None, processes: int | None, index: int | None) -> int:
    """Join the cluster that these settings name, or else a SLURM step's. Give our index in it."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", os.environ.get("SLURM_NTASKS", "1"))
    in_step = "SLURM_STEP_NODELIST" in os.environ and tasks != "1"
    given = {"coordinator": coordinator, "number of processes": processes, "process index": index}
    missing = [name for name, value in given.items() if value is None]
    if processes == 1 or (len(missing) == len(given) and not in_step):
        return 0
    if missing and not in_step:
        raise ValueError(f"joining a cluster also needs the {' and the '.join(missing)}")
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"the coordinator must be HOST:PORT, got {coordinator!r}")
    if processes is not None:
        checks.whole("the number of processes", processes, 1, 2**20)
        checks.whole("the process index", index or 0, 0, processes - 1)
    options: dict[str, Any] = {"cluster_detection_method": "slurm" if in_step else "deactivate"}
    if in_step and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        options["local_device_ids"] = _choose_slurm_device_ids()
    if local := host.startswith(_LOOPBACK):  # JAX would listen on every interface
        options["coordinator_bind_address"] = coordinator
    if coordinator and index == 0:
        _check_free(host if local else "", int(port))
    jax.config.update("jax_enable_preemption_service", False)  # it swallows SIGTERM
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's is not run while JAX waits
    try:
        jax.distributed.initialize(coordinator, processes, index, **options)
        return jax.process_index()
    except RuntimeError as error:
        raise ValueError(f"cannot join the cluster: {error}") from None
    finally:
        signal.signal(signal.SIGINT, handler)


def _choose_slurm_device_ids() -> list[int] | None:
    """The indices of this task's GPUs among those that it sees, or None if it is given none.

    JAX's default is `SLURM_LOCALID`, which is out of range if SLURM hides the other tasks' GPUs.
    """
    requests = os.environ.get("SLURM_GPUS_PER_TASK", "").split(",")  # each is [type:]count
    requested_count = sum(int(request.rpartition(":")[2]) for request in requests if request)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    visible_count = len(visible.split(",")) if visible else requested_count
    if not visible_count:
        return None
    count = min(requested_count or 1, visible_count)
    first = int(os.environ.get("SLURM_LOCALID", 0)) * count
    return [index % visible_count for index in range(first, first + count)]


def _check_free(host: str, port: int) -> None:
    """JAX crashes on a port that is taken."""
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise ValueError(f"the coordinator cannot use port {port}: {error.strerror}") from None


def leave() -> None:
    """Give the others a moment to leave too: JAX aborts them if the coordinator goes first."""
    leaving = threading.Thread(target=jax.distributed.shutdown, daemon=True)
    leaving.start()
    leaving.join(_SECONDS_TO_LEAVE)


def shares(seeds: int) -> list[range]:
    """The trajectories that each process plays. The first has the most."""
    most = -(-seeds // jax.process_count())
    return [range(seeds)[i * most : (i + 1) * most] for i in range(jax.process_count())]


def gather(array: np.ndarray) -> np.ndarray:
    """Every process's array, stacked. It travels as bytes, which JAX does not round."""
    from jax.experimental import multihost_utils

    gathered = multihost_utils.process_allgather(array.ravel().view(np.uint8))
    return np.ascontiguousarray(gathered).view(array.dtype).reshape(-1, *array.shape)


class Peers:
    """The processes of one call, which may be just this one."""

    def __init__(self) -> None:
        self.count, self._polled = jax.process_count(), 0.0
        self._call, self._meetings = f"curvoco/{next(_calls)}", itertools.count()

    @property
    def _store(self) -> Any:
        from jax._src.distributed import global_state  # private, so only a cluster depends on it

        return global_state.client

    def poll(self) -> None:
        """Raise `PeerFailed` if another process has failed. It may be called often."""
        if self.count > 1 and time.monotonic() > self._polled + _SECONDS_BETWEEN_POLLS:
            self._polled = time.monotonic()
            for index, reason in self._notes("failed").items():
                raise PeerFailed(f"process {index} of the cluster stopped: {reason}")

    def meet(self, note: Any = None) -> list[Any]:
        """Wait until all have come this far, and give the note of each."""
        if self.count == 1:
            return [note]
        topic, pause = str(next(self._meetings)), 1e-3
        self.post(topic, note)
        while len(notes := self._notes(topic)) < self.count:
            self.poll()
            time.sleep(pause := min(1.2 * pause, _SECONDS_BETWEEN_POLLS))
        return [notes[index] for index in range(self.count)]

    def post(self, topic: str, note: Any) -> None:
        self._store.key_value_set(f"{self._call}/{topic}/{jax.process_index()}", json.dumps(note))

    def _notes(self, topic: str) -> dict[int, Any]:
        notes = self._store.key_value_dir_get(f"{self._call}/{topic}")
        return {int(key.rpartition("/")[2]): json.loads(note) for key, note in notes}


@contextlib.contextmanager
def together() -> Iterator[Peers]:
    """A block that every process enters. An error in one is raised in those that poll or meet."""
    peers = Peers()
    try:
        yield peers
    except BaseException as error:
        if peers.count > 1 and not isinstance(error, PeerFailed):
            interrupted = isinstance(error, KeyboardInterrupt)
            peers.post("failed", "it was interrupted" if interrupted else str(error)[:2000])
        raise
