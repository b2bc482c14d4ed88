"""The last row of a text file that does not end its last line.

Its last cell may be 12 of what is to be 1250.5, and only the grown file can tell.
"""

from expstore.schema.episode_rows import Row
from expstore.storage.records.documents import Document, checksum


class LastRow:
    """Remembers one source's last episode or metric. `earlier` is an earlier import's `tally`."""

    def __init__(self, earlier: Document) -> None:
        self._earlier_digest = earlier.get("digest")
        self.earlier_id = earlier.get("id")
        # The reader sets this.
        self.may_be_cut = False
        # These are the last row that was added, and its id if it is an episode.
        self.row: Row | None = None
        self.id: int | None = None

    def was_cut(self, row: Row) -> bool:
        """Whether the earlier import had something else in the place of this row, its last."""
        return self._earlier_digest not in (None, _digest(row))

    def tally(self) -> Document:
        if not self.may_be_cut or self.row is None:
            return {}
        return {"digest": _digest(self.row), "id": self.id}


def _digest(row: Row) -> str:
    return checksum(repr(row).encode())[:16]
