"""Local disks. fsspec neither syncs nor creates atomically there, so writes are our own."""

import errno
import os
import uuid
from contextlib import suppress

from expstore.storage.folder import Folder

_NO_HARD_LINKS = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP}


class LocalFolder(Folder):
    is_remote = False

    def _list(self, path: str, after: str) -> list[str]:
        # fsspec's ls would stat every file.
        try:
            return os.listdir(self._full(path))
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            return [os.path.basename(self._full(path))]

    def _write(self, full: str, data: bytes) -> None:
        _write_synced(full, data)
        _sync_folder(os.path.dirname(full))

    def _create(self, full: str, data: bytes) -> None:
        folder = os.path.dirname(full)
        temporary = f"{folder}/.{uuid.uuid4().hex}.tmp"
        _write_synced(temporary, data)
        try:
            self._link(temporary, full)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)
            # Also when the name was taken: it may be ours, from a try whose sync failed.
            _sync_folder(folder)

    def _link(self, temporary: str, full: str) -> None:
        try:
            os.link(temporary, full)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            if not self._single_writer:
                raise self._cannot_create() from error
            if os.path.exists(full):
                raise FileExistsError(full) from error
            os.rename(temporary, full)


def _write_synced(full: str, data: bytes) -> None:
    _make_folder(os.path.dirname(full))
    try:
        with open(full, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        # On a full disk the part that was written is space we need back.
        with suppress(FileNotFoundError):
            os.unlink(full)
        raise


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(os.path.dirname(folder))
        try:
            os.mkdir(folder)
        except FileExistsError:
            if not os.path.isdir(folder):
                raise NotADirectoryError(errno.ENOTDIR, f"{folder} is a file") from None
        _sync_folder(os.path.dirname(folder))


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
