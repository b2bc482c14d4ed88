"""Replacing a local file whole, and clearing up after processes that were killed while doing so.

The new bytes go to a *partial* file beside it, on which its writer holds a claim (see `claims`).
"""

from __future__ import annotations

import fcntl
import logging
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from expstore.support.claims import claim
from expstore.support.disk import sync_file

# Where no lock can tell, a partial file that was not written to for this long has no writer.
_ABANDONED_SECONDS = 3600


@contextmanager
def replacing(
    path: str, *, is_disposable: bool = False
) -> Iterator[tuple[BinaryIO, Callable[[], None]]]:
    """Give a new file, and a function that syncs it and moves it to `path`.

    The file is removed if that function is not called. Syncing the folder is up to the caller.
    With `is_disposable`, as for a cache's many files, the file is not synced, and the folder is not
    searched for what killed processes left behind.
    """
    if not is_disposable:
        remove_leftovers(path)
    partial = f"{path}.{_this_machine()}-{uuid.uuid4().hex[:8]}.partial"
    try:
        with claim(partial, create=True) as (file, is_locked):

            def replace() -> None:
                file.flush()
                if not is_disposable:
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
            with _logging_errors(partial), suppress(BlockingIOError):
                with claim(partial, create=False) as leftover:
                    is_abandoned = leftover.is_abandoned(
                        is_from_here=match[1] == _this_machine(), idle_seconds=_ABANDONED_SECONDS
                    )
                if is_abandoned:
                    os.remove(partial)


def _this_machine() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


@contextmanager
def _logging_errors(path: str) -> Iterator[None]:
    """A ring must still open where leftovers cannot be removed, as in a read-only folder."""
    try:
        yield
    except OSError as error:
        logging.getLogger("expstore").info("did not clear up %s: %s", path, error.strerror)
