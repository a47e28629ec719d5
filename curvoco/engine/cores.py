"""Spreading work over the cores with threads, which needs no change to JAX's configuration."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from curvoco.base.jax_config import bind_thread_settings

_SECONDS_BETWEEN_CHORES = 0.1


@contextlib.contextmanager
def in_order[Task, Answer](
    work: Callable[[Task, Callable[[], bool | None]], Answer],
    tasks: Iterable[Task],
    workers: int,
    chores: Callable[[], None],
) -> Iterator[Iterator[Answer]]:
    """The answers to the tasks, in order, computed a bounded number ahead.

    While it waits for an answer, the calling thread keeps calling `chores`. `work` is given a
    function to call often, which says whether the block has been left, by an error or by Ctrl-C.
    Leaving does not wait for it. With no workers, the calling thread does the work too.
    """
    if not workers:
        yield (work(task, chores) for task in tasks)
        return
    abandoned, work = threading.Event(), bind_thread_settings(work)

    def awaited(future: Future[Answer]) -> Answer:
        while not wait([future], _SECONDS_BETWEEN_CHORES).done:
            chores()
        chores()
        return future.result()

    def answers() -> Iterator[Answer]:
        pending: collections.deque[Future[Answer]] = collections.deque()
        for task in tasks:
            pending.append(pool.submit(work, task, abandoned.is_set))
            if len(pending) >= 16 * workers:
                yield awaited(pending.popleft())
        while pending:
            yield awaited(pending.popleft())

    pool = ThreadPoolExecutor(workers, thread_name_prefix="curvoco")
    try:
        yield answers()
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)
