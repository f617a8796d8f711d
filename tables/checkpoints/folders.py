"""A directory of checkpoints: numbered folders, which appear and vanish by one rename each.

A saver locks the directory, and a reader shares a lock on each folder that it needs, which keeps that from being
pruned. Neither makes a file, so a read-only copy loads, and the kernel drops both at a death.
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ringtable.shm.errors import CheckpointError
from ringtable.shm.waiting import poll
from ringtable.tables.checkpoints import manifest
from ringtable.tables.checkpoints.manifest import Manifest, damaged, read_manifest

PathLike = str | os.PathLike[str]
UNFINISHED = ".unfinished"  # the ending of a folder that is being written or removed
_NAME = re.compile(r"ringtable-([0-9]+)")
_locked: set[int] = set()


def as_path(directory: PathLike) -> Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"The directory of a checkpoint must be a path, not {directory!r:.60}.")
    if not os.fspath(directory):
        raise ValueError("The directory of a checkpoint is an empty string. Pass '.' for the current one.")
    return Path(directory).expanduser().absolute()


def numbered(directory: Path) -> list[Path]:
    """The checkpoints in a directory, oldest first."""
    return sorted((path for path in directory.iterdir() if _NAME.fullmatch(path.name)), key=_number)


def _number(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def next_folder(directory: Path) -> Path:
    return directory / f"ringtable-{max(map(_number, numbered(directory)), default=0) + 1:06}"


def newest(path: Path) -> Path:
    """The folder that a user's path stands for: the newest in a directory, or the checkpoint that it is itself."""
    if not path.is_dir():
        raise CheckpointError(f"There is no checkpoint at {path}: it is not a directory.")
    if folders := numbered(path):
        return folders[-1]
    if (path / manifest.FILE_NAME).exists() or _NAME.fullmatch(path.name):
        return path.resolve()  # its parents lie beside it, not beside a link to it
    raise CheckpointError(f"There is no checkpoint in {path}. Pass the directory that was given to `save`.")


@contextlib.contextmanager
def locked(folder: Path, *, shared: bool, timeout: float) -> Iterator[bool]:
    """Yield whether the lock was taken in time."""

    def attempt() -> bool:
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    _locked.add(fd)
    try:
        yield any(attempt() for _ in poll(timeout))
    finally:
        _locked.discard(fd)
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def _close_in_child() -> None:
    """A child's copy of a descriptor would keep the lock after its parent's death."""
    while _locked:
        os.close(_locked.pop())


os.register_at_fork(after_in_child=_close_in_child)


def chain(folder: Path) -> list[tuple[Path, Manifest]]:
    """A checkpoint and those that it builds on, newest first."""
    links = [(folder, read_manifest(folder))]
    while parent := links[-1][1].parent:
        child, folder = folder, folder.parent / parent.folder
        if not folder.is_dir():
            raise CheckpointError(f"{child} is a delta on {folder}, which is missing. Copy the whole directory.")
        links.append((folder, read_manifest(folder)))
        if links[-1][1].checksum != parent.checksum:
            raise damaged(folder / manifest.FILE_NAME, f"it is not the one that the delta {child.name} builds on")
    return links


def sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def make_directory(directory: Path) -> None:
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)


def remove_unfinished(directory: Path) -> None:
    """The caller has locked the directory, so their savers are gone."""
    for path in directory.iterdir():
        if path.suffix == UNFINISHED and _NAME.fullmatch(path.stem):
            shutil.rmtree(path, ignore_errors=True)


def prune(directory: Path, keep: int) -> None:
    """Remove all but the newest `keep` checkpoints, those being read, and the ones that these build on.

    A folder whose manifest cannot be read is not counted and not touched. Children go before their parents, so every
    checkpoint that a kill leaves is whole.
    """
    needed: set[str] = set()
    for folder in reversed(numbered(directory)):
        with contextlib.suppress(CheckpointError), locked(folder, shared=False, timeout=0) as unread:
            parent = read_manifest(folder).parent
            keep -= 1
            if keep < 0 and unread and folder.name not in needed:
                folder.rename(folder.with_suffix(UNFINISHED))
            elif parent:
                needed.add(parent.folder)
    remove_unfinished(directory)
