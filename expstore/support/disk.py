"""Making writes to a local disk durable, on the file systems that people really have."""

import errno
import fcntl
import os

# The ways in which file systems say that they lack an operation. The last two differ on macOS.
UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP})
NO_SPACE = frozenset({errno.ENOSPC, errno.EDQUOT})


def sync_file(descriptor: int) -> None:
    """Return once what was written to this open file would survive a power cut."""
    # On macOS `fsync` stops at the drive's own cache, and only this call empties that.
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in UNSUPPORTED | {errno.ENOTTY}:
                raise
    os.fsync(descriptor)


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Return once the names in this folder would survive a power cut.

    Some network and FUSE file systems cannot sync a folder, and keep its names in their own way.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
