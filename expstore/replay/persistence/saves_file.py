"""A small file that says which rows of a ring's file were saved to a store since it was written.

The ring's file itself is too large to replace at each `save_latest`.
"""

import errno
import os
from typing import Any, NamedTuple

from expstore.errors import DamageError
from expstore.replay.persistence.footer import read_footer, storage_errors, write_footer
from expstore.support.disk import sync_folder
from expstore.support.replacing import remove_leftovers, replacing

_MAGIC = b"expstore record of the saves of a ring\n"


class SavesFile(NamedTuple):
    """It holds `Unsaved.progress`, for the version of the ring's file that has some `digest`."""

    path: str

    def exists(self) -> bool:
        """Whether there is such a file, and not some file of the user's with its name."""
        if not os.path.isfile(self.path):
            return False
        with open(self.path, "rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC

    def write(self, digest: str, progress: dict[str, Any]) -> None:
        """Replace the file, durably."""
        with storage_errors("write", self.path):
            if os.path.exists(self.path) and not self.exists():
                raise FileExistsError(errno.EEXIST, "another kind of file is there")
            with replacing(self.path) as (file, replace):
                file.write(_MAGIC)
                write_footer(file, {"file": digest, "progress": progress})
                replace()
            sync_folder(os.path.dirname(self.path))

    def read(self, digest: str) -> Any:
        """The progress, or None if there is none for this version of the ring's file."""
        remove_leftovers(self.path)
        with storage_errors("read", self.path):
            if not self.exists():
                return None
            with open(self.path, "rb") as file:
                footer = read_footer(file)
        if not footer:
            raise DamageError(
                f"{self.path} is damaged; remove it to open the ring, whose next "
                "save_latest() may then repeat rows that were saved after its last flush()"
            )
        return footer["progress"] if footer["file"] == digest else None
