"""Telling a temporary that is in use from one that a killed process left behind.

Whatever replaces a local file or folder puts the new one together in a temporary beside it, and
holds a *claim* meanwhile: a lock on a file of that temporary. The system lets go of the lock when
the process ends, so a temporary whose claim is free will never be finished.
"""

from __future__ import annotations

import errno
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from expstore.support.disk import UNSUPPORTED


class Claim(NamedTuple):
    """An open file that we have locked, unless its file system has no locks."""

    file: BinaryIO
    is_locked: bool

    def is_abandoned(
        self, *, is_from_here: bool, idle_seconds: float, contents: Iterable[Path] = ()
    ) -> bool:
        """Whether the process that made this file has gone.

        A free lock proves that only if the file was made on this machine, since some clusters
        keep each machine's locks apart, and is not empty, since a new file is yet to be locked.
        Without proof, neither the file nor any of `contents` may have changed for `idle_seconds`.
        """
        status = os.fstat(self.file.fileno())
        if self.is_locked and is_from_here and status.st_size > 0:
            return True
        changed = max([status.st_mtime, *(path.lstat().st_mtime for path in contents)])
        return time.time() - changed > idle_seconds


@contextmanager
def claim(path: str | Path, *, create: bool) -> Iterator[Claim]:
    """Lock a new file, or one that another process made, until the block ends.

    Raises `BlockingIOError` if that other process still holds it.
    """
    with open(path, "x+b" if create else "r+b") as file:
        is_locked = True
        try:
            # A process that is tidying up may hold a new file's lock for a moment.
            fcntl.flock(file, fcntl.LOCK_EX | (0 if create else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in UNSUPPORTED | {errno.ENOLCK}:
                raise
            is_locked = False
        yield Claim(file, is_locked)
