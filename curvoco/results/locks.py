"""Locks between processes, which a killed process does not keep."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

_LEASE_SECONDS = 10.0
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


def create_lease(path: Path) -> filelock.SoftFileLease:
    """A lock that exists as the file `path` only while it is held, and needs no `flock`.

    It expires when a process that waits for it sees no heartbeat for `_LEASE_SECONDS`.
    """
    return filelock.SoftFileLease(path, lease_duration=_LEASE_SECONDS)


@contextlib.contextmanager
def hold_lock(path: Path, resource: str) -> Iterator[Callable[[], None]]:
    """Hold the lock file `path`, or raise `ValueError` that `resource` is in use.

    Yields a function to call before each write. It raises the same error if the lock is a lease
    that another process took over while this one was suspended.
    """
    in_use = ValueError(f"{resource} is in use by another run")
    lease = create_lease(path.with_name(f"{path.name}.lease"))

    def check_lock() -> None:
        if lease.compromise:
            raise in_use

    with contextlib.ExitStack() as stack:
        try:
            try:
                # filelock's own fallback never expires for a process on another host.
                stack.enter_context(filelock.FileLock(path, blocking=False, fallback_to_soft=False))
            except OSError as error:
                if error.errno not in _FLOCK_UNSUPPORTED:
                    raise
                stack.enter_context(lease.acquire(timeout=1.5 * _LEASE_SECONDS))
        except filelock.Timeout:
            raise in_use from None
        yield check_lock
