"""Taking turns on one machine, where the file system cannot keep writers apart.

`single_writer=True` is the user's promise that one job writes to the store. That job may still
commit from several threads and processes, as `collect(workers=3)` does.
"""

import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from expstore.errors import UnreachableError
from expstore.storage.folders.retry import seconds_left

_PAUSE = 0.002


@contextmanager
def turn(root: str, *, to_write: bool) -> Iterator[None]:
    """Hold this machine's lock for the store at `root`. Readers may share it.

    The system frees the lock of a process that dies, so a kill blocks nobody.
    """
    digest = hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
    path = os.path.join(tempfile.gettempdir(), f"expstore-{os.getuid()}-{digest}.lock")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        while not _try_to_lock(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH):
            if seconds_left() <= 0:
                raise UnreachableError(f"another writer on this machine is holding {path}")
            time.sleep(_PAUSE)
        yield
    finally:
        # Closing alone would leave it locked by a child that was forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_to_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
