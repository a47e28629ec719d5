"""How a command behaves as a process: its messages and its exit."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator

import typer

from curvoco.base.signals import Terminated

FAILED, _MISTAKE, _INTERRUPTED, _TERMINATED = 1, 2, 130, 143  # exit statuses


def print_text(text: str, *, err: bool = False) -> None:
    """Print a line. Neither the stream's encoding nor a closed pipe stops the command."""
    stream = sys.stderr if err else sys.stdout
    if isinstance(stream, io.TextIOWrapper) and stream.errors != "backslashreplace":
        stream.reconfigure(errors="backslashreplace")
    try:
        typer.echo(text, err=err)
    except BrokenPipeError:
        with open(os.devnull, "wb") as null:  # Python flushes the stream again when it exits
            os.dup2(null.fileno(), stream.fileno())


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Show warnings and a user's mistakes as single messages, without tracebacks."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_text(f"warning: {message}", err=True)  # type: ignore[assignment]
        try:
            yield
        except (ValueError, TypeError, OSError, MemoryError) as error:
            message = getattr(error, "strerror", None) or error
            if path := getattr(error, "filename", None):
                message = f"{path}: {message}"
            print_text(f"error: {message}", err=True)
            raise typer.Exit(_MISTAKE) from None


@contextlib.contextmanager
def ending_at_once(advice: str) -> Iterator[None]:
    """An ordinary exit would wait for XLA to finish compiling, and for a cluster that is gone."""
    try:
        yield
        return
    except KeyboardInterrupt as interrupt:
        print_text(f"interrupted: {str(interrupt) or advice}", err=True)
        status = _TERMINATED if isinstance(interrupt, Terminated) else _INTERRUPTED
    except typer.Exit as ending:
        if "jax" not in sys.modules or not sys.modules["jax"].distributed.is_initialized():
            raise
        status = ending.exit_code
    if cluster := sys.modules.get("curvoco.engine.cluster"):
        cluster.leave()
    sys.stdout.flush()
    os._exit(status)
