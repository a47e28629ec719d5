"""The files that a command writes, which replace only files of the same experiment.

The first file of a set embeds a manifest: a tag for the experiment, and one for the content of each
other file. So a file is recognised without any extra file, and not once the user has edited it.
"""

import contextlib
import hashlib
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from curvoco.results.files import replace_files, writable
from curvoco.results.locks import create_lease

_TAG = re.compile(rb"curvoco:[0-9a-f]{16}")


class OutputConflict(ValueError):
    """An output file exists, and is not from this experiment."""


def create_tag(content: bytes) -> str:
    return f"curvoco:{hashlib.sha256(content).hexdigest()[:16]}"


class OutputSet:
    """Constructing one checks that the files `names` may be written in `directory`."""

    def __init__(
        self, directory: Path, names: Sequence[str], experiment: str, *, overwrite: bool
    ) -> None:
        """`experiment` is any text that identifies it. `overwrite` allows replacing any file."""
        self._directory, self._overwrite = directory.expanduser(), overwrite
        self._paths, self._tag = writable(directory, names), create_tag(experiment.encode())
        self._check_conflicts()

    @contextlib.contextmanager
    def write(self, obsolete: Sequence[Path] = ()) -> Iterator[list[Path]]:
        """Yield a temporary path for each name. All are renamed, and `obsolete` deleted, together.

        The caller writes the first file last, with the text of `create_manifest` in it.
        """
        self._directory.mkdir(parents=True, exist_ok=True)
        with create_lease(self._directory / ".curvoco.lease"):
            self._check_conflicts()  # another process may have written since the constructor
            with replace_files([*self._paths, *obsolete]) as drafts:
                yield drafts[: len(self._paths)]

    def create_manifest(self, drafts: Sequence[Path]) -> str:
        return " ".join([self._tag, *(create_tag(draft.read_bytes()) for draft in drafts[1:])])

    def _check_conflicts(self) -> None:
        if self._overwrite:
            return
        first, *others = self._paths
        tags = _read_tags(first)
        conflicts = [first] if first.exists() and self._tag not in tags else []
        for path in filter(Path.exists, others):
            if self._tag not in tags or create_tag(path.read_bytes()) not in tags:
                conflicts.append(path)
        if conflicts:
            raise OutputConflict(
                f"{self._directory} already has {', '.join(path.name for path in conflicts)}, "
                "edited or not written by this experiment. Choose another --out, or pass "
                "--overwrite"
            )


def _read_tags(path: Path) -> set[str]:
    if not path.is_file() or not path.stat().st_size:
        return set()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return {tag.decode() for tag in _TAG.findall(content)}
