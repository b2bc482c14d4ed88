"""Everything that a ring holds, in a form that can be written to a file or sent to a process."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from expstore.errors import UnsupportedError, UsageError
from expstore.replay.ingest.intake import Intake
from expstore.replay.memory.mapped import Extent
from expstore.replay.memory.reaches import Reaches
from expstore.replay.memory.rows import Rows, Tails
from expstore.replay.persistence.action_bounds import ActionBounds
from expstore.replay.persistence.unsaved import Unsaved
from expstore.schema.arrays import Array
from expstore.support.locks import reentrant_lock

# This is the version of the tables' bytes and of their descriptions. Users keep ring files and
# pickles, so a release that raises it must convert every earlier layout in `Contents.restore`.
LAYOUT_VERSION = 2


class Contents:
    """A ring's rows, and what it knows about them. Whoever reads or changes any part holds `lock`.

    A signal handler may take it again, say to write a checkpoint. So between any two of Python's
    instructions the rows are whole, and the handler must not change them.
    """

    def __init__(
        self, capacity: int | None, dtypes: Mapping[str, Any] | None, directory: str | None
    ) -> None:
        self.capacity = capacity
        self.lock = reentrant_lock()
        self.rows = Rows(capacity, directory)
        self.reaches = Reaches(self.rows)
        self.intake = Intake(self.rows, dtypes)
        self.unsaved = Unsaved()
        # These are the tails of the episodes in the store that the ring follows.
        self.followed = Tails()
        # With these the ring's actions are scaled, and are converted on the way to and from stores.
        self.action_bounds: ActionBounds | None = None

    def to_change(self) -> AbstractContextManager[object]:
        """The lock, for a caller that will change the rows. Its thread must not hold it already."""
        if self.lock._is_owned():  # type: ignore[attr-defined]
            raise UsageError("a signal handler may read or save a ring in use, but not change it")
        return self.lock

    def describe(self) -> dict[str, Any]:
        """Plain data, which with the bytes of `rows.filled()` is all that `restore` needs."""
        return {
            "version": LAYOUT_VERSION,
            "capacity": self.capacity,
            "rows": self.rows.describe(),
            "reaches": self.reaches.describe(),
            "intake": self.intake.describe(),
            "unsaved": self.unsaved.describe(),
            "saving": self.unsaved.progress(),
            "followed": list(self.followed.items()),
            "action_bounds": self.action_bounds and self.action_bounds.describe(),
        }

    def restore(self, description: dict[str, Any], tables: Sequence[Extent | Array | None]) -> None:
        """Fill empty contents from a description, and from the bytes of each table."""
        if description["version"] > LAYOUT_VERSION:
            raise UnsupportedError(
                "this ring was written by a newer expstore, which lays rings out differently; "
                "upgrade expstore, or move its steps from there with save_latest() and load()"
            )
        self.rows.restore(description["rows"], tables)
        self.intake.restore(description["intake"])
        self.reaches.restore(description.get("reaches"), self.intake.streams.open_episodes)
        self.followed = dict(description["followed"])
        self.unsaved = Unsaved(*description["unsaved"])
        # The first release kept neither of these.
        if bounds := description.get("action_bounds"):
            self.action_bounds = ActionBounds.described(bounds)
        if "saving" in description:
            self.unsaved.resume(description["saving"], self.rows.stop)
