"""JAX's persistent compilation cache, as the commands use it."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

_MAX_BYTES = 2**28
_DIRECTORY_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_ERROR = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)'")


@contextlib.contextmanager
def use_compilation_cache() -> Iterator[None]:
    """Enable the cache, unless the user has configured one. JAX must not be imported yet."""
    is_default = _DIRECTORY_VARIABLE not in os.environ
    if is_default:
        os.environ[_DIRECTORY_VARIABLE] = platformdirs.user_cache_dir("curvoco", False)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    directory, show_warning = Path(os.environ[_DIRECTORY_VARIABLE]), warnings.showwarning
    # With its own size limit, JAX lists the directory on every write.
    if is_default and "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
        _evict_entries(directory)

    def handle_warning(message: Warning | str, *details: Any) -> None:
        error = _ERROR.match(str(message))
        if error and error[1] == "reading":
            _delete_truncated_entries(directory, module_name=error[2])
        if not (error and is_default):  # a cache that cannot be used only costs compile time
            show_warning(message, *details)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _ERROR.pattern)
        warnings.showwarning = handle_warning  # type: ignore[assignment]
        yield


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries, until the rest fit in `_MAX_BYTES`."""
    entries, total_bytes = [], 0
    for path in directory.glob("*-cache"):
        with contextlib.suppress(OSError):  # another process has evicted it
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > _MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()


def _delete_truncated_entries(directory: Path, module_name: str) -> None:
    """JAX writes an entry in place, and never replaces one. Once deleted, it is written again."""
    from jax._src.compilation_cache import decompress_executable

    def is_complete(content: bytes) -> bool:
        try:
            return bool(decompress_executable(content))
        except Exception:  # zstd and zlib have no common exception class
            return False

    for path in directory.glob(f"{module_name}-*-cache"):
        with contextlib.suppress(OSError):
            if not is_complete(path.read_bytes()):
                path.unlink()
