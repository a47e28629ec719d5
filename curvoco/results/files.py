"""Replacing files atomically, so that no reader sees a partial write."""

import contextlib
import errno
import os
import re
import shutil
import socket
import stat
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from curvoco.base.signals import defer_signals

DRAFT_PREFIX = ".curvoco-"

_DRAFT_DIRECTORY = re.compile(re.escape(DRAFT_PREFIX) + r"([0-9a-f]{8})-([0-9]{1,9})-\w+")
_DRAFT_EXPIRY_SECONDS = 24 * 3600


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` when the block succeeds."""
    with replace_files([Path(path)]) as (draft,):
        yield draft


@contextlib.contextmanager
def replace_files(paths: Iterable[Path]) -> Iterator[list[Path]]:
    """Yield a temporary path for each of `paths`, and rename them all when the block succeeds.

    Of several `paths`, one whose temporary file is not written is deleted.
    """
    targets = [path.expanduser().resolve() for path in paths]
    for target in targets:
        _check_replaceable(target)
    with contextlib.ExitStack() as stack:
        drafts = {stack.enter_context(_create_draft(target)): target for target in targets}
        try:
            yield list(drafts)
            for draft in filter(Path.exists, drafts):
                with draft.open("rb+") as file:
                    _copy_permissions(drafts[draft], draft)
                    os.fsync(file.fileno())
            with defer_signals():
                _rename_drafts(drafts)
        except OSError as error:
            # The name of a temporary file means nothing to the caller, and a failed write has none.
            names = {str(draft): str(target) for draft, target in drafts.items()}
            if error.errno:
                error.filename = names.get(error.filename, error.filename or str(targets[0]))
            raise
        for directory in {target.parent for target in targets}:
            sync_directory(directory)


def sync_directory(directory: Path) -> None:
    """Make the renames and deletions in `directory` durable."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a directory, and some network file systems cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def writable(folder: Path, names: Iterable[str] = (), *, make: bool = False) -> list[Path]:
    """The paths of the files, having made sure before any work that they can be written."""
    folder = folder.expanduser()
    try:
        if make:
            folder.mkdir(parents=True, exist_ok=True)
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"cannot write to the folder {folder}: {error.strerror}") from None
    paths = [folder / name for name in names]
    for path in paths:
        _check_replaceable(path)
    return paths


def _check_replaceable(path: Path) -> None:
    """A rename needs no permission on its target, so it would replace any of these."""
    if not path.exists():
        return
    if not path.is_file():
        kind = "a directory" if path.is_dir() else "not a regular file"
        raise ValueError(f"cannot write {path}: it is {kind}")
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):  # root passes os.access
        raise ValueError(f"cannot write {path}: it is read-only")


@contextlib.contextmanager
def _create_draft(target: Path) -> Iterator[Path]:
    """A path in a private directory beside `target`, whose name has this host and process ID."""
    target.parent.mkdir(parents=True, exist_ok=True)
    host_id = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
    _delete_stale_drafts(target.parent, host_id)
    prefix = f"{DRAFT_PREFIX}{host_id}-{os.getpid()}-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as directory:
        yield Path(directory, target.name)


def _delete_stale_drafts(directory: Path, host_id: str) -> None:
    """Delete what killed processes left. A process on another host can be judged only by age."""
    for path in directory.glob(f"{DRAFT_PREFIX}*"):
        if match := _DRAFT_DIRECTORY.fullmatch(path.name):
            with contextlib.suppress(OSError):  # another user's, or deleted concurrently
                is_orphaned = match[1] == host_id and not psutil.pid_exists(int(match[2]))
                if is_orphaned or time.time() - path.stat().st_mtime > _DRAFT_EXPIRY_SECONDS:
                    shutil.rmtree(path)


def _copy_permissions(target: Path, draft: Path) -> None:
    """Give `draft` the mode, access control list, group and owner of an existing `target`."""
    if not target.exists():
        return
    status = target.stat()
    with contextlib.suppress(OSError):  # a file system without modes, such as FAT
        shutil.copystat(target, draft)
        os.utime(draft)
    if os.name == "posix":
        with contextlib.suppress(OSError):  # it needs membership of the group, and then root
            os.chown(draft, -1, status.st_gid)
            os.chown(draft, status.st_uid, -1)
        if draft.stat().st_gid != status.st_gid:
            draft.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def _rename_drafts(drafts: dict[Path, Path]) -> None:
    """Rename each draft to its target. A failure restores the old files.

    The old files of a group are all moved aside first, so even SIGKILL cannot leave old and new
    files together. The first file is moved last and replaced first, so no other exists without it.
    """
    renames = list(drafts.items())
    if len(renames) > 1:
        backups = [(target, draft.with_name(f"{draft.name}~")) for draft, target in renames[::-1]]
        renames = [(source, target) for source, target in backups + renames if source.exists()]
    with contextlib.ExitStack() as rollback:
        for source, target in renames:
            source.replace(target)
            rollback.callback(target.replace, source)
        rollback.pop_all()
