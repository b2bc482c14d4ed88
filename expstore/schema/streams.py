"""Which episode each incoming row belongs to."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import compress, repeat
from typing import Any

import numpy as np

from expstore.errors import ArgumentError
from expstore.schema.arrays import Array
from expstore.schema.block import stable_order
from expstore.schema.casting import as_value

Key = int | str
# Gives the ids of the next so many episodes.
NewIds = Callable[[int], Array]
_NO_EPISODE = (-1, 0)


def checked_stream(stream: Any, rows: int | None = None) -> Key | Array:
    """One key, or an array of them; with `rows`, one for each row."""
    if type(stream) in (int, str):
        key: Key = stream
        return key
    keys = as_value("stream", stream).array
    if (keys.size and keys.dtype.kind not in "iuT") or keys.ndim > 1:
        raise ArgumentError(
            f"a stream is an integer or a string, or one for each row; got {stream!r}"
        )
    if keys.ndim == 0:
        return checked_stream(keys.item())
    if rows is not None and len(keys) != rows:
        raise ArgumentError(f"the batch has {rows} rows, but stream has {len(keys)}")
    return keys


def checked_streams(streams: Any) -> list[Key]:
    """One stream or several, as a list."""
    keys = checked_stream(streams)
    listed: list[Key] = keys.tolist() if isinstance(keys, np.ndarray) else [keys]
    return listed


class Streams:
    """The open episode of each stream."""

    def __init__(self, new_ids: NewIds) -> None:
        self._new_ids = new_ids
        self.open: dict[Key, tuple[int, int]] = {}  # The episode, and its next t.

    def assign(self, stream: Key | Array, done: Array) -> tuple[Array, Array]:
        """`episode` and `t` for each row. New episodes are numbered in order of arrival."""
        rows = len(done)
        if not isinstance(stream, np.ndarray):
            if not done[:-1].any():
                only, start = self.advance(stream, rows, bool(done[-1]))
                return np.full(rows, only), np.arange(start, start + rows)
            grouped, order = np.zeros(rows, bool), np.arange(rows)
        else:
            order = stable_order(stream)
            grouped, done = stream[order], done[order]

        # From here on rows are grouped by stream, and a run is one episode's rows.
        opens_stream = np.append(True, grouped[1:] != grouped[:-1])
        keys = grouped[opens_stream].tolist() if isinstance(stream, np.ndarray) else [stream]
        opens_run = opens_stream | np.append(False, done[:-1])
        run, run_starts = np.cumsum(opens_run) - 1, np.flatnonzero(opens_run)
        runs = np.tile(_NO_EPISODE, (len(run_starts), 1))
        runs[run[opens_stream]] = list(map(self.open.pop, keys, repeat(_NO_EPISODE)))
        new = np.flatnonzero(runs[:, 0] < 0)
        runs[new[np.argsort(order[run_starts[new]])], 0] = self._new_ids(len(new))
        episode, t = runs[run, 0], np.arange(rows) + (runs[:, 1] - run_starts)[run]

        is_last = np.append(opens_stream[1:], True)
        left_open = is_last & ~done
        self.open.update(
            zip(
                compress(keys, (~done[is_last]).tolist()),
                zip(episode[left_open].tolist(), (t[left_open] + 1).tolist(), strict=True),
                strict=True,
            )
        )
        as_given = np.empty((2, rows), np.int64)
        as_given[0, order], as_given[1, order] = episode, t
        return as_given[0], as_given[1]

    def advance(self, stream: Key, rows: int, ends: bool) -> tuple[int, int]:
        """The episode and first `t` of rows of which at most the last is done."""
        episode, start = self.open.pop(stream, _NO_EPISODE)
        if episode < 0:
            episode = int(self._new_ids(1)[0])
        if not ends:
            self.open[stream] = episode, start + rows
        return episode, start

    def end(self, streams: Iterable[Key] | None = None) -> list[int]:
        """Leave these streams' episodes, or all, unfinished. Returns the episodes."""
        keys = list(self.open) if streams is None else streams
        return [self.open.pop(key)[0] for key in keys if key in self.open]
