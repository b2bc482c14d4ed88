"""The commit log: entry N is version N, and no entry is ever changed or deleted."""

import time
from collections.abc import Iterator
from itertools import compress

from expstore.errors import DamageError, StorageError
from expstore.schema.limits import MAX_DOCUMENT_BYTES
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.prefetch import fetch_ahead
from expstore.storage.paths import LOG, entry_path, numbers_in
from expstore.storage.records.entry import Entry

_MOST_VERSIONS = 10**12
_BYTES_UP_TO_ID = 128
# Where no listing can be trusted, these are tried beyond the first entry that is missing.
_DISTANCES_PAST_A_GAP = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128, 256, 1024)


class Log:
    """A store's entries, and what this process has learnt of them. Threads share one."""

    def __init__(self, folder: Folder, timeout: float) -> None:
        self.folder = folder
        self.timeout = timeout
        # This is the highest version that is known to exist, and commits start from it.
        self.newest = -1
        # This is the highest version committed through this object, so its store must show it.
        self.newest_committed = -1
        # The landmark is the version and id of the newest entry that this process has built on.
        self._landmark = (-1, "")
        # Files that were uploaded before this time may have gone to a store that is now replaced.
        self.found_replaced_at = 0.0
        # The checkpoints at these paths fold entries that the log lacks, as in a hasty copy.
        self.stray_checkpoints: list[str] = []

    @property
    def timeout(self) -> float:
        """The seconds for which a request, or a commit that keeps losing its turn, is retried."""
        return self.folder.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self.folder.timeout = seconds

    def saw(self, version: int) -> None:
        """Note that this version exists."""
        # Threads may switch during a call such as `max`, but not during a comparison.
        if version > self.newest:
            self.newest = version

    def committed(self, version: int, id: str) -> None:
        """Note that this process has committed the entry."""
        self.built_on(version, id)
        if version > self.newest_committed:
            self.newest_committed = version

    def built_on(self, version: int, id: str) -> None:
        """Note that this process relies on the entry, for `check_not_replaced` to look for."""
        if version > self._landmark[0]:
            self._landmark = (version, id)

    def check_not_replaced(self) -> None:
        """Raise if the stored log is no longer the one that we have read, as after a restore.

        A commit would then leave a gap, or refer to files and episodes of another history.
        """
        version, id = self._landmark
        newest = self.newest
        if version >= 0 and not self._has_id(version, id):
            raise self._replaced(version)
        if newest > version and not self._exists(newest):
            raise self._replaced(newest)

    def remove_stray_checkpoints(self) -> None:
        """Remove them before the log grows, or they would pass for folds of the new entries."""
        for path in self.stray_checkpoints:
            self.folder.remove(path)
        self.stray_checkpoints = []

    def _has_id(self, version: int, id: str) -> bool:
        start = self.folder.read(entry_path(version), 0, _BYTES_UP_TO_ID)
        if start is None:
            return False
        # Another program may have written the members in another order.
        return f'"id":"{id}"'.encode() in start or self.entry(version).id == id

    def _replaced(self, version: int) -> StorageError:
        self.found_replaced_at = time.time()
        return StorageError(
            f"{self.folder.uri} no longer has the version {version} that this process saw: it has "
            "been removed, or replaced by a backup; put the newer files back and try again, or "
            "open the store anew and give up what was written since"
        )

    def read_bytes(self, version: int) -> bytes | None:
        return self.folder.read(entry_path(version), 0, MAX_DOCUMENT_BYTES + 1)

    def find(self, version: int) -> Entry | None:
        """The entry of a version, or None if it has not been committed."""
        data = self.read_bytes(version)
        if data is None:
            return None
        entry = Entry.parse(data, self.folder.locate(entry_path(version)))
        self.saw(version)
        return entry

    def entry(self, version: int) -> Entry:
        """An entry that must exist, because a later one does."""
        entry = self.find(version)
        if entry is None:
            raise DamageError(f"{self.folder.locate(entry_path(version))} is missing")
        return entry

    def entries(self, versions: range) -> Iterator[Entry]:
        return fetch_ahead(self.entry, versions, overlap=self.folder.is_remote)

    def highest(self, known: int) -> int:
        """The highest version from `known` on. Unlike `head`, it sees past a missing entry."""
        if self.folder.can_list:
            names = self.folder.names(LOG, after=entry_path(known).removeprefix(f"{LOG}/"))
            known = max(numbers_in(names), default=known)
        while not self.folder.lists_everything:
            known = self.head(known)
            later = [known + distance for distance in _DISTANCES_PAST_A_GAP]
            existing = list(compress(later, fetch_ahead(self._exists, later, overlap=True)))
            if not existing:
                break
            known = max(existing)
        return known

    def head(self, known: int) -> int:
        """A recent version from `known` on, at a cost that does not grow with the log."""
        if self.folder.lists_from_a_name:
            return self.highest(known)
        stride = 1
        while stride:
            if self._exists(known + stride):
                known += stride
                stride *= 2
            else:
                stride //= 2
            if stride > _MOST_VERSIONS:
                raise StorageError(
                    f"{self.folder.uri} answers for files that cannot exist, so the end of its "
                    "log cannot be found; have the server answer 404 for a missing file"
                )
        return known

    def _exists(self, version: int) -> bool:
        return self.folder.read(entry_path(version), 0, 1) is not None
