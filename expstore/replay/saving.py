"""Saving a ring's new rows to a store, each exactly once."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from expstore.errors import UsageError
from expstore.interrupts import uninterrupted
from expstore.replay.source import Sink
from expstore.schema.columns import Array
from expstore.schema.nesting import Batch


class Unsaved:
    """The rows from `first` on, except those that came from a store."""

    def __init__(self, first: int = 0, stored: list[list[int]] | None = None) -> None:
        self.first, self._stored = first, stored or []

    def exclude(self, start: int, stop: int) -> None:
        if self._stored and self._stored[-1][1] == start:
            self._stored[-1][1] = stop
        else:
            self._stored.append([start, stop])

    def spans(self, start: int, stop: int) -> Iterator[range]:
        for first, end in [*self._stored, [stop, stop]]:
            if span := range(start, min(first, stop)):
                yield span
            start = max(start, end)

    def settle(self, stop: int) -> None:
        self.first, self._stored = stop, [span for span in self._stored if span[1] > stop]

    def describe(self) -> list[Any]:
        return [self.first, [list(span) for span in self._stored]]


class Saver:
    """One writer, kept from save to save so that episodes go on.

    It remembers how far the writer has accepted rows: after a failed flush those are still in its
    buffer, and must not be written again.
    """

    def __init__(self, uri: str, sink: Sink, unsaved: Unsaved) -> None:
        self._owner, self._sink, self._unsaved = (uri, os.getpid()), sink, unsaved
        self._accepted, self._unflushed = unsaved.first, 0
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
                self._end(self._interrupted(batch["episode"], batch["t"]))
                self._write(batch, wanted.stop)
        self._end(self._next_t.keys() - open_episodes)
        self._sink.flush()
        self._unsaved.settle(held.stop)
        saved, self._accepted, self._unflushed = self._unflushed, held.stop, 0
        return saved

    def _write(self, batch: Batch, stop: int) -> None:
        episode, t = batch["episode"].tolist(), (batch["t"] + 1).tolist()
        with uninterrupted():
            self._sink.write(batch)
            self._accepted, self._unflushed = stop, self._unflushed + len(t)
            self._next_t.update(zip(episode, t, strict=True))

    def _interrupted(self, episode: Array, t: Array) -> set[int]:
        """The episodes that have lost rows to eviction, and must not go on across the gap."""
        ids, firsts = np.unique(episode, return_index=True)
        pairs = zip(ids.tolist(), t[firsts].tolist(), strict=True)
        return {id for id, first in pairs if self._next_t.get(id, first) != first}

    def _end(self, episodes: set[int]) -> None:
        if episodes:
            self._sink.end(list(episodes))
        for episode in episodes:
            del self._next_t[episode]


def _refuse_gap(evicted: int) -> None:
    if evicted:
        raise UsageError(
            f"{evicted:,} rows were evicted before they were saved; save more often, or pass "
            "allow_gaps=True to save the rest"
        )
