"""The progress bar that all long calls share."""

import threading

import jax
from tqdm import tqdm


class _ProgressBar(tqdm):
    """A subclass, so that its lock does not replace that of the caller's own bars."""

    monitor_interval = 0  # with miniters=1, tqdm's monitor thread has nothing to adjust


# tqdm's default lock is a multiprocessing semaphore. Under the spawn and forkserver start methods
# it starts a resource tracker, which reports a leak if the process exits on a signal.
_ProgressBar.set_lock(threading.RLock())


def create_progress_bar(total: int, unit: str, initial: int = 0) -> tqdm:
    """A bar that appears after one second, on a terminal, in process 0 of a cluster."""
    return _ProgressBar(
        total=total,
        initial=initial,
        unit=f" {unit}",
        unit_scale=total >= 1000,
        leave=False,
        delay=1,
        disable=jax.process_index() > 0 or None,
        smoothing=0.1,
        miniters=1,
    )
