"""Replacing a local file whole, and clearing up after processes that were killed while doing so.

The new bytes go to a *partial* file beside it, which its writer keeps locked. The system lets go
of the lock when that process ends, so a partial file with a free lock will never be finished.
"""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import re
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from expstore.support.disk import UNSUPPORTED, sync_file

# Where no lock can tell, a partial file that was not written to for this long has no writer.
_ABANDONED_SECONDS = 3600


@contextmanager
def replacing(path: str) -> Iterator[tuple[BinaryIO, Callable[[], None]]]:
    """Give a new file, and a function that syncs it and moves it to `path`.

    The file is removed if that function is not called. Syncing the folder is up to the caller.
    """
    remove_leftovers(path)
    partial = f"{path}.{_this_machine()}-{uuid.uuid4().hex[:8]}.partial"
    try:
        with open(partial, "x+b") as file:
            is_locked = _lock(file, fcntl.LOCK_EX)

            def replace() -> None:
                file.flush()
                sync_file(file.fileno())
                os.replace(partial, path)
                if is_locked:
                    # A mapping would keep the lock, which on SMB shuts out other readers.
                    fcntl.flock(file, fcntl.LOCK_UN)

            yield file, replace
    finally:
        with suppress(FileNotFoundError):
            os.remove(partial)


def remove_leftovers(path: str) -> None:
    """Remove the partial files of `path` whose writers are gone, as far as this user may."""
    directory, name = os.path.split(path)
    # The first release put no machine in the name.
    pattern = re.compile(re.escape(name) + r"\.(?:([0-9a-f]{8})-)?[0-9a-f]{8}\.partial")
    with _logging_errors(directory):
        for match in filter(None, map(pattern.fullmatch, os.listdir(directory))):
            partial = os.path.join(directory, match[0])
            with _logging_errors(partial):
                if _is_abandoned(partial, is_from_here=match[1] == _this_machine()):
                    os.remove(partial)


def _is_abandoned(partial: str, *, is_from_here: bool) -> bool:
    with open(partial, "r+b") as file:
        status = os.fstat(file.fileno())
        try:
            is_free = _lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    # Some clusters keep each machine's locks apart, and an empty file may be about to be locked.
    is_proven = is_free and is_from_here and status.st_size > 0
    return is_proven or time.time() - status.st_mtime > _ABANDONED_SECONDS


def _lock(file: BinaryIO, operation: int) -> bool:
    """False if the file system has no locks."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in UNSUPPORTED | {errno.ENOLCK}:
            raise
        return False
    return True


def _this_machine() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


@contextmanager
def _logging_errors(path: str) -> Iterator[None]:
    """A ring must still open where leftovers cannot be removed, as in a read-only folder."""
    try:
        yield
    except OSError as error:
        logging.getLogger("expstore").info("did not clear up %s: %s", path, error.strerror)
