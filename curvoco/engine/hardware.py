"""What this process has to run on. Together with the job, it decides how the work is cut."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from curvoco.base.jax_config import get_local_devices, get_platform

_FIRST_WITH_KERNELS = 9.0  # the compute capability of Hopper
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # in cgroups 2 and 1


class Hardware(NamedTuple):
    backend: str
    runs_kernels: bool
    devices: int
    workers: int  # the batches that run at once
    memory: int  # the bytes that each of them may fill on a device

    @property
    def on_cpu(self) -> bool:
        return self.backend == "cpu"


def local_hardware() -> Hardware:
    backend, devices = get_platform(), get_local_devices()
    if backend == "cpu":
        workers = core_count()
        return Hardware(
            backend, False, len(devices), workers, host_memory() // (4 * workers * len(devices))
        )
    # One batch keeps the device busy while the host deals with the other.
    return Hardware(
        backend, all(map(_runs_kernels, devices)), len(devices), 2, min(map(_memory, devices)) // 4
    )


def core_count() -> int:
    """The cores that this process may use, by its affinity and its control group's CPU quota."""
    import joblib  # 0.1 s, which a program that does not simulate is spared

    return joblib.cpu_count()


@functools.cache
def host_memory() -> int:
    """The machine's memory, or what a container or a SLURM job has of it."""
    return min([psutil.virtual_memory().total, *_group_limits(Path("/"))])


def _group_limits(root: Path) -> Iterator[int]:
    """The memory limits of this process's Linux control groups, and of those above them."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := _LIMIT_FILES.get(controller):
            own = Path(group.lstrip("/"))
            files = (root / "sys/fs/cgroup" / controller / g / name for g in (own, *own.parents))
            limits = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
            yield from (int(limit) for limit in limits if limit.isdecimal())


@functools.cache
def _memory(device: jax.Device) -> int:
    # An allocator that keeps no pool reports nothing, and every card in use has this much.
    return (device.memory_stats() or {}).get("bytes_limit", 2**32)


@functools.cache
def _runs_kernels(device: jax.Device) -> bool:
    is_cuda = "cuda" in device.client.platform_version
    return is_cuda and float(device.compute_capability) >= _FIRST_WITH_KERNELS
