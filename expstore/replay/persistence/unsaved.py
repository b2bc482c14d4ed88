"""Keeping track of which of a ring's rows have not been saved to a store yet.

A process may be killed after the store has committed some rows, and before the ring's file knows.
So a ring with a file notes each *handover* of rows to a writer before it makes it. A writer commits
rows in the order in which it got them, so the number that it committed says where to go on.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_SPANS_BETWEEN_MERGES = 256
# A receipt is the version and the id of a commit, which name one writer of one store.
Receipt = tuple[int, str]


class Handover(NamedTuple):
    """The rows `start` to `stop` went to a writer that had been given `earlier` rows before."""

    receipt: Receipt
    earlier: int
    start: int
    stop: int


class Unsaved:
    """The rows from `first` on that came from no store. Those in `handovers` may be in one now."""

    def __init__(self, first: int = 0, stored: list[list[int]] | None = None) -> None:
        self.first = first
        self._stored = stored or []  # Each span of rows from a store is a [start, stop].
        self.handovers: list[Handover] = []

    def exclude(self, start: int, stop: int, held_from: int) -> None:
        """Note that these rows came from a store. The rows before `held_from` are evicted."""
        if self._stored and self._stored[-1][1] == start:
            self._stored[-1][1] = stop
        else:
            self._stored.append([start, stop])
            if len(self._stored) % _SPANS_BETWEEN_MERGES == 0:
                self._merge_evicted(held_from)

    def _merge_evicted(self, held_from: int) -> None:
        """Make the evicted spans one, as only their size matters, so that the list stays short."""
        evicted = [span for span in self._stored if span[1] <= held_from]
        if evicted:
            first = evicted[0][0]
            rows = sum(stop - start for start, stop in evicted)
            self._stored[: len(evicted)] = [[first, first + rows]]

    def spans(self, start: int, stop: int) -> Iterator[range]:
        """The stretches of rows from `start` to `stop` that came from no store."""
        for first, end in [*self._stored, [stop, stop]]:
            if span := range(start, min(first, stop)):
                yield span
            start = max(start, end)

    def settle(self, stop: int) -> None:
        """Note that the rows before `stop` need no saving."""
        self.first = max(self.first, stop)
        self._stored = [span for span in self._stored if span[1] > stop]
        self.handovers = [handover for handover in self.handovers if handover.stop > stop]

    def settle_committed(self, steps_committed: Callable[[Receipt], int]) -> None:
        """Ask the store how far the handovers got."""
        receipts = {handover.receipt for handover in self.handovers}
        committed = {receipt: steps_committed(receipt) for receipt in receipts}
        for receipt, earlier, start, stop in self.handovers:
            if committed[receipt] > earlier:
                self.settle(min(start + committed[receipt] - earlier, stop))

    def progress(self) -> dict[str, Any]:
        """How far saving has got, as plain data."""
        # These are read first, since a save in another thread drops them after it moves `first`.
        handovers = list(self.handovers)
        return {"first": self.first, "handovers": handovers}

    def resume(self, progress: dict[str, Any], held_until: int) -> None:
        """Take up what `progress` gave about the rows before `held_until`. The rest are lost."""
        self.handovers = [
            Handover((version, id), earlier, start, min(stop, held_until))
            for (version, id), earlier, start, stop in progress["handovers"]
            if start < held_until
        ]
        self.settle(min(progress["first"], held_until))

    def describe(self) -> list[Any]:
        return [self.first, [list(span) for span in self._stored]]
