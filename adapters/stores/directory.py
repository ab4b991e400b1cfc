"""The data directory: its lock, and the files of its log."""

import errno
import fcntl
import logging
import os
import shutil
import sys
from itertools import count
from pathlib import Path
from typing import IO

from moorage.core.errors import MoorageError
from moorage.core.ports import LogError

log = logging.getLogger(__name__)

FILE_NAME = "log.sqlite"

_SIDE_FILES = ("-wal", "-shm", "-journal")
# An empty file that marks a log which was set aside only because the leader's lacked its records.
_DIVERGED = "diverged"
_WAL_MARGIN = 16 * 2**20
# These say that the disk is in trouble, not that the path is wrong.
_TRANSIENT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


class DataDirectory:
    """The folder of `--data-dir`. A file lock keeps a second controller out of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / FILE_NAME
        self._lock: IO[str] | None = None

    def lock(self) -> None:
        """Take the lock, unless it is held already. A LogError means that a later try may work."""
        if self._lock:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._check_access()
            lock = (self.path / "lock").open("w")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                lock.close()
                raise
        except BlockingIOError:
            raise MoorageError(f"another controller is using {self.path}") from None
        except OSError as error:
            kind = LogError if error.errno in _TRANSIENT_ERRORS else MoorageError
            raise kind(f"cannot use the log {self.log}: {error}") from error
        self._lock = lock

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def has_log(self) -> bool:
        return self.log.exists() and (_size(self.log) > 0 or _size(Path(f"{self.log}-wal")) > 0)

    def capacity(self) -> int:
        """Return the size to which the log could grow, less a margin: on a full disk SQLite cannot even delete."""
        disk = shutil.disk_usage(self.path)
        # Some file systems report no size.
        return sum(map(_size, _files(self.log))) + disk.free - _WAL_MARGIN if disk.total else sys.maxsize

    def draft(self) -> Path:
        """Return a free path at which to build a new log, so that a crash leaves no half of one."""
        draft = self.path / f"new-{FILE_NAME}"
        _remove(draft)
        return draft

    def adopt(self, draft: Path) -> None:
        """Make the finished draft the log."""
        # SQLite would take the WAL of a deleted log for the new one's.
        _remove(self.log)
        draft.rename(self.log)
        _sync(self.path)

    def set_aside(self, draft: Path | None = None) -> Path:
        """Move the log, or else a finished draft, into a new numbered folder, and return that."""
        folder = next(path for number in count(1) if not (path := aside_folder(self.path, number)).exists())
        folder.mkdir(mode=0o700)
        for file, kept in zip(_files(draft or self.log), _files(folder / FILE_NAME), strict=True):
            if file.exists():
                file.rename(kept)
        _sync(folder)
        _sync(self.path)
        return folder

    def limit_diverged(self, newest: Path, max_bytes: int) -> None:
        """Mark a set-aside log as diverged from the leader's, and keep all such within a size together.

        Each failover may add one. The smallest go first, since they have the least history, and the largest stays.
        """
        (newest / _DIVERGED).touch()
        sizes = {
            mark.parent: sum(map(_size, mark.parent.iterdir())) for mark in self.path.glob(f"set-aside-*/{_DIVERGED}")
        }
        for folder in sorted(sizes, key=sizes.__getitem__)[:-1]:
            if sum(sizes.values()) > max_bytes:
                log.warning("a log that was set aside is deleted to make space", extra={"folder": str(folder)})
                shutil.rmtree(folder)
                del sizes[folder]

    def _check_access(self) -> None:
        if self.log.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        for path in (self.path, *_files(self.log)):
            if path.exists() and not os.access(path, os.R_OK | os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def aside_folder(directory: Path, number: int) -> Path:
    return directory / f"set-aside-{number}"


def _files(database: Path) -> list[Path]:
    """List a database's files. It comes last itself: while it is there, nothing takes the others for leftovers."""
    return [*(Path(f"{database}{suffix}") for suffix in _SIDE_FILES), database]


def _remove(database: Path) -> None:
    for file in _files(database):
        file.unlink(missing_ok=True)


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
