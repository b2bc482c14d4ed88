"""Saving a ring's new rows to a store, each exactly once."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from expstore.errors import UsageError
from expstore.replay.persistence.contents import Contents
from expstore.replay.persistence.unsaved import Handover, Unsaved
from expstore.replay.sampling.plans import read
from expstore.schema.nesting import Batch, map_leaves
from expstore.support.interrupts import uninterrupted
from expstore.writer.resumable import Receipt, ResumableWriter

# The tag of an episode that lacks its first steps, so that its return is not the whole one.
FRAGMENT = "is_fragment"
# Less than a writer takes at once, so that each write is accepted whole or not at all.
_SAVED_BYTES = 8 * 2**20


def save(contents: Contents, saver: Saver, allow_gaps: bool) -> int:
    rows = contents.rows

    def read_held(span: range) -> Batch:
        with contents.lock:
            batch = read(rows, np.arange(max(span.start, rows.start), span.stop), None)
        if contents.action_bounds and "action" in batch:
            batch["action"] = contents.action_bounds.to_env(batch["action"])
        return batch

    with contents.lock:
        held, open_episodes = range(rows.start, rows.stop), set(contents.intake.tails)
        row_bytes = sum(column.row_bytes for column in rows.layout.columns.values())
    chunk = max(1, _SAVED_BYTES // max(row_bytes, 1))
    return saver.save(held, read_held, chunk, open_episodes, allow_gaps)


class Saver:
    """One writer, kept from save to save so that episodes go on.

    It remembers how far the writer has accepted rows: after a failed flush those are still in its
    buffer, and must not be written again. `record`, if there is one, makes the progress of
    `unsaved` durable. Every episode gets `tags`.
    """

    def __init__(
        self,
        uri: str,
        writer: ResumableWriter,
        unsaved: Unsaved,
        record: Callable[[], None] | None,
        tags: dict[str, bool],
    ) -> None:
        self._owner, self.writer, self._unsaved = (uri, os.getpid()), writer, unsaved
        self._record = record
        self._tags = tags
        self._receipt: Receipt | None = None
        unsaved.settle_committed(writer.steps_committed)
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
        self.writer.flush()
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
            self._receipt = self._receipt or self.writer.receipt()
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
                self.writer.write_tagged(batch, self._tags | tags)
                self._accepted = int(batch["ring_index"][-1]) + 1
                self._unflushed += rows
                following = (batch["t"] + 1).tolist()
                self._next_t.update(zip(batch["episode"].tolist(), following, strict=True))

    def _end(self, episodes: set[int]) -> None:
        if episodes:
            self.writer.end(list(episodes))
        for episode in episodes:
            del self._next_t[episode]


def _rows(batch: Any, rows: slice) -> Any:
    return map_leaves(lambda column: column[rows], batch)


def _refuse_gap(evicted: int) -> None:
    if evicted:
        raise UsageError(
            f"{evicted:,} rows were evicted before they were saved; save more often, or pass "
            "allow_gaps=True to save the rest"
        )
