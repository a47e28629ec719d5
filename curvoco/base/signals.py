"""Handling SIGINT and SIGTERM. Python lets only the main thread set a signal handler."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


class Terminated(KeyboardInterrupt):
    """Raised for SIGTERM, so that whatever is saved on Ctrl-C is saved then too."""


@contextlib.contextmanager
def trap_sigterm() -> Iterator[bool]:
    """Raise `Terminated` on SIGTERM, unless it has a handler. Yields whether this call set one."""
    if not _is_main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield False
        return
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        yield True
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Deliver SIGINT and SIGTERM only when the block has ended."""
    received: list[int] = []
    try:
        with contextlib.ExitStack() as handlers:
            for number in (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ():
                # None is a handler set outside Python, which could not be restored.
                if (handler := signal.getsignal(number)) is not None:
                    handlers.callback(signal.signal, number, handler)
                    signal.signal(number, lambda delivered, _: received.append(delivered))
            yield
    finally:
        for pending in dict.fromkeys(received):
            signal.raise_signal(pending)


def _raise_terminated(*_: Any) -> None:
    # A repeated signal, as `timeout` sends, must not abort the save that the first one started.
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if error is None:
        raise Terminated


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
