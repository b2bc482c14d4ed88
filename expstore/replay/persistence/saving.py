"""Saving a ring's new rows to a store, each exactly once.

A process may be killed after the store has committed some rows, and before the ring's file knows.
So a ring with a file notes each *handover* of rows to a writer before it makes it. A writer commits
rows in the order in which it got them, so the number that it committed says where to go on.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from expstore.errors import UsageError
from expstore.replay.persistence.source import Receipt, Sink
from expstore.schema.nesting import Batch
from expstore.support.interrupts import uninterrupted

# The tag of an episode that lacks its first steps, so that its return is not the whole one.
FRAGMENT = "is_fragment"
_SPANS_BETWEEN_MERGES = 256


class Handover(NamedTuple):
    """The rows `start` to `stop` went to a writer that had been given `earlier` rows before."""

    receipt: Receipt
    earlier: int
    start: int
    stop: int


class Unsaved:
    """The rows from `first` on, except those that came from a store.

    Those in `handovers` may be in a store already.
    """

    def __init__(self, first: int = 0, stored: list[list[int]] | None = None) -> None:
        self.first, self._stored = first, stored or []
        self.handovers: list[Handover] = []

    def exclude(self, start: int, stop: int, held_from: int) -> None:
        """The rows `start` to `stop` came from a store. Those before `held_from` are evicted."""
        if self._stored and self._stored[-1][1] == start:
            self._stored[-1][1] = stop
        else:
            self._stored.append([start, stop])
            if len(self._stored) % _SPANS_BETWEEN_MERGES == 0:
                self._merge_evicted(held_from)

    def _merge_evicted(self, held_from: int) -> None:
        """Only the number of evicted rows matters, so a ring that never saves keeps no list."""
        evicted = [span for span in self._stored if span[1] <= held_from]
        if evicted:
            first = evicted[0][0]
            rows = sum(stop - start for start, stop in evicted)
            self._stored[: len(evicted)] = [[first, first + rows]]

    def spans(self, start: int, stop: int) -> Iterator[range]:
        for first, end in [*self._stored, [stop, stop]]:
            if span := range(start, min(first, stop)):
                yield span
            start = max(start, end)

    def settle(self, stop: int) -> None:
        """The rows before `stop` need no saving."""
        self.first = max(self.first, stop)
        self._stored = [span for span in self._stored if span[1] > stop]
        self.handovers = [handover for handover in self.handovers if handover.stop > stop]

    def settle_committed(self, sink: Sink) -> None:
        """Ask the sink's store how far the handovers got."""
        receipts = {handover.receipt for handover in self.handovers}
        committed = {receipt: sink.steps_committed(receipt) for receipt in receipts}
        for receipt, earlier, start, stop in self.handovers:
            if committed[receipt] > earlier:
                self.settle(min(start + committed[receipt] - earlier, stop))

    def progress(self) -> dict[str, Any]:
        """How far saving has got, as plain data."""
        # These are read first, since a save in another thread drops them after it moves `first`.
        handovers = list(self.handovers)
        return {"first": self.first, "handovers": handovers}

    def resume(self, progress: dict[str, Any], held_until: int) -> None:
        """Take up that progress. It may be about later rows too, which this ring never had."""
        self.handovers = [
            Handover((version, id), earlier, start, min(stop, held_until))
            for (version, id), earlier, start, stop in progress["handovers"]
            if start < held_until
        ]
        self.settle(min(progress["first"], held_until))

    def describe(self) -> list[Any]:
        return [self.first, [list(span) for span in self._stored]]


class Saver:
    """One writer, kept from save to save so that episodes go on.

    It remembers how far the writer has accepted rows: after a failed flush those are still in its
    buffer, and must not be written again. `record`, if there is one, makes the progress of
    `unsaved` durable. Every episode gets `tags`.
    """

    def __init__(
        self,
        uri: str,
        sink: Sink,
        unsaved: Unsaved,
        record: Callable[[], None] | None,
        tags: dict[str, bool],
    ) -> None:
        self._owner, self.sink, self._unsaved = (uri, os.getpid()), sink, unsaved
        self._record = record
        self._tags = tags
        self._receipt: Receipt | None = None
        unsaved.settle_committed(sink)
        self._accepted = unsaved.first
        self._flushed = self._unflushed = 0
        self._next_t: dict[int, int] = {}

    def serves(self, uri: str) -> bool:
        return self._owner == (uri, os.getpid())

    def save(
        self,
        held: range,
        read: Callable[[range], Batch],
        chunk: int,
        open_episodes: set[int],
        allow_gaps: bool,
    ) -> int:
        """`read` gives those of the rows that are still held, which may be fewer by now."""
        if not allow_gaps:
            _refuse_gap(sum(map(len, self._unsaved.spans(self._accepted, held.start))))
        for span in self._unsaved.spans(max(self._accepted, held.start), held.stop):
            for first in span[::chunk]:
                wanted = range(first, min(first + chunk, span.stop))
                batch = read(wanted)
                if not allow_gaps:
                    _refuse_gap(len(wanted) - len(batch["t"]))
                self._note(range(wanted.stop - len(batch["t"]), wanted.stop))
                self._write(batch)
        self._end(self._next_t.keys() - open_episodes)
        self.sink.flush()
        self._unsaved.settle(held.stop)
        self._accepted = held.stop
        with uninterrupted():
            saved = self._unflushed
            self._flushed += saved
            self._unflushed = 0
        if self._record:
            self._record()
        return saved

    def _note(self, rows: range) -> None:
        if self._record and rows:
            self._receipt = self._receipt or self.sink.receipt()
            earlier = self._flushed + self._unflushed
            self._unsaved.handovers.append(Handover(self._receipt, earlier, rows.start, rows.stop))
            self._record()

    def _write(self, batch: Batch) -> None:
        episode, t, done = batch["episode"].tolist(), batch["t"].tolist(), 0
        for row in np.sort(np.unique(episode, return_index=True)[1]).tolist():
            # Its earlier rows are evicted, or are in the hands of another writer.
            if self._next_t.get(episode[row], 0) != t[row]:
                self._end(self._next_t.keys() & {episode[row]})
                self._hand_over(_rows(batch, slice(done, row)), {})
                self._hand_over(_rows(batch, slice(row, done := row + 1)), {FRAGMENT: True})
        self._hand_over(_rows(batch, slice(done, None)), {})

    def _hand_over(self, batch: Batch, tags: dict[str, bool]) -> None:
        if rows := len(batch["t"]):
            with uninterrupted():
                self.sink.write_tagged(batch, self._tags | tags)
                self._accepted = int(batch["ring_index"][-1]) + 1
                self._unflushed += rows
                following = (batch["t"] + 1).tolist()
                self._next_t.update(zip(batch["episode"].tolist(), following, strict=True))

    def _end(self, episodes: set[int]) -> None:
        if episodes:
            self.sink.end(list(episodes))
        for episode in episodes:
            del self._next_t[episode]


def _rows(batch: Any, rows: slice) -> Any:
    if isinstance(batch, dict):
        return {key: _rows(part, rows) for key, part in batch.items()}
    return tuple(_rows(part, rows) for part in batch) if isinstance(batch, tuple) else batch[rows]


def _refuse_gap(evicted: int) -> None:
    if evicted:
        raise UsageError(
            f"{evicted:,} rows were evicted before they were saved; save more often, or pass "
            "allow_gaps=True to save the rest"
        )
