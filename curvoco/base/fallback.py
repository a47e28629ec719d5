"""How a fallback is reported: of an engine, or from a private interface of JAX to a public one."""

import textwrap
import warnings
from pathlib import Path

import jax

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}"


def warn_of_fallback(message: str) -> None:
    warnings.warn(message, RuntimeWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def warn_of_changed_interface(error: Exception) -> None:
    warn_of_fallback(
        f"a private interface differs in JAX {jax.__version__} ({format_error(error)}), so "
        "repeated calls will trace or compile again"
    )
