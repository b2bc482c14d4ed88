"""Which episode each incoming row belongs to.

A *stream* is one source of consecutive steps, such as one env of a vector env. The user names it by
a key. Its rows go to its *open* episode until one of them is terminated or truncated, and its next
row then starts a new episode.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from typing import Any

import numpy as np

from expstore.errors import ArgumentError
from expstore.schema.arrays import Array
from expstore.schema.block import stable_order
from expstore.schema.casting import as_value

Key = int | str
# This is a function that gives out the ids of so many new episodes.
NewIds = Callable[[int], Array]
_NO_EPISODE = (-1, 0)


def checked_stream(stream: Any, rows: int | None = None) -> Key | Array:
    """A user's `stream`, as one key or an array of keys. An array must have `rows`, if given."""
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


def stream_of_each_row(stream: Any, rows: int) -> Sequence[Key]:
    """A user's `stream`, checked, as a key for each of so many rows."""
    # The usual sorts come first, since `checked_stream` would take several times as long over them.
    keys: Sequence[Key]
    stream_type = type(stream)
    if stream_type is int:
        keys = [stream] * rows
    elif stream_type is np.ndarray and stream.shape == (rows,) and stream.dtype.kind == "i":
        keys = stream.tolist()
    elif stream_type in (list, range) and len(stream) == rows and _are_small_integers(stream):
        keys = stream
    else:
        checked = checked_stream(stream, rows)
        keys = checked.tolist() if isinstance(checked, np.ndarray) else [checked] * rows
    return keys


def _are_small_integers(values: Sequence[Any]) -> bool:
    return set(map(type, values)) == {int} and max(map(abs, values)) < 2**63


def checked_streams(streams: Any) -> list[Key]:
    """A user's stream, or several, as a list of keys."""
    keys = checked_stream(streams)
    return keys.tolist() if isinstance(keys, np.ndarray) else [keys]


class Streams:
    """Numbers rows. `open` has each stream's open episode and next `t`, longest idle first."""

    def __init__(self, new_ids: NewIds) -> None:
        self._new_ids = new_ids
        self.open: dict[Key, tuple[int, int]] = {}

    def assign(self, stream: Key | Array, done: Array) -> tuple[Array, Array]:
        """`episode` and `t` for each row. New episodes are numbered in order of arrival."""
        rows = len(done)
        if isinstance(stream, np.ndarray):
            order = stable_order(stream)
            grouped = stream[order]
            done = done[order]
        elif done[:-1].any():
            order = np.arange(rows)
            grouped = np.zeros(rows, bool)
        else:
            only, start = self.advance(stream, rows, bool(done[-1]))
            return np.full(rows, only), np.arange(start, start + rows)

        # From here on rows are grouped by stream, and a run is one episode's rows.
        opens_stream = np.append(True, grouped[1:] != grouped[:-1])
        keys = grouped[opens_stream].tolist() if isinstance(stream, np.ndarray) else [stream]
        opens_run = opens_stream | np.append(False, done[:-1])
        run = np.cumsum(opens_run) - 1
        run_starts = np.flatnonzero(opens_run)
        # Each run has an episode and a first `t`. A stream's first run goes on from its open one.
        runs = np.tile(_NO_EPISODE, (len(run_starts), 1))
        runs[run[opens_stream]] = list(map(self.open.pop, keys, repeat(_NO_EPISODE)))
        new = np.flatnonzero(runs[:, 0] < 0)
        runs[new[np.argsort(order[run_starts[new]])], 0] = self._new_ids(len(new))
        episode = runs[run, 0]
        t = np.arange(rows) + (runs[:, 1] - run_starts)[run]

        is_last = np.append(opens_stream[1:], True)
        left_open = is_last & ~done
        open_keys = compress(keys, (~done[is_last]).tolist())
        places = zip(episode[left_open].tolist(), (t[left_open] + 1).tolist(), strict=True)
        self.open.update(zip(open_keys, places, strict=True))
        as_given = np.empty((2, rows), np.int64)
        as_given[0, order] = episode
        as_given[1, order] = t
        return as_given[0], as_given[1]

    def assign_lanes(self, done: Array) -> tuple[Array, Array, Array]:
        """As `assign` for a rollout, whose `done` is (steps, lanes), with its rows put in runs.

        Returns the positions that order the rows by (episode, t), and their `episode` and `t` in
        that order. It works on whole runs, so it is several times as quick as sorting the rows.
        """
        lanes = done.shape[1]
        is_edge = np.ones((1, lanes), bool)
        firsts = np.flatnonzero(np.concatenate([is_edge, done[:-1]]))
        lasts = np.flatnonzero(np.concatenate([done[:-1], is_edge]))
        # Within a lane, first and last rows pair up in order.
        paired_lasts = np.empty_like(lasts)
        paired_lasts[stable_order(firsts % lanes)] = lasts[stable_order(lasts % lanes)]
        lengths = (paired_lasts - firsts) // lanes + 1

        # Each run has an episode and a first `t`. The first runs are those of the first step.
        runs = np.tile(_NO_EPISODE, (len(firsts), 1))
        runs[:lanes] = list(map(self.open.pop, range(lanes), repeat(_NO_EPISODE)))
        new = np.flatnonzero(runs[:, 0] < 0)
        runs[new, 0] = self._new_ids(len(new))
        episode, first_t = runs.T

        is_open = ~done.ravel()[paired_lasts]
        places = zip(episode[is_open].tolist(), (first_t + lengths)[is_open].tolist(), strict=True)
        self.open.update(zip((firsts[is_open] % lanes).tolist(), places, strict=True))

        by_episode = stable_order(episode)
        lengths = lengths[by_episode]
        return (
            _counted(firsts[by_episode], lengths, lanes),
            np.repeat(episode[by_episode], lengths),
            _counted(first_t[by_episode], lengths, 1),
        )

    def advance(self, stream: Key, rows: int, ends: bool) -> tuple[int, int]:
        """The episode and first `t` for rows of one episode. The last of them `ends` it, or not."""
        episode, start = self.open.pop(stream, _NO_EPISODE)
        if episode < 0:
            episode = int(self._new_ids(1)[0])
        if not ends:
            self.open[stream] = episode, start + rows
        return episode, start

    def end(self, streams: Iterable[Key] | None = None) -> list[int]:
        """Leave the open episodes of these streams, or of all, unfinished. Returns their ids."""
        keys = list(self.open) if streams is None else streams
        return [self.open.pop(key)[0] for key in keys if key in self.open]


def _counted(firsts: Array, lengths: Array, stride: int) -> Array:
    """Counts from each of `firsts`, of these lengths and with this stride, one after another."""
    before = np.cumsum(lengths) - lengths
    counts: Array = np.repeat(firsts - before * stride, lengths)
    counts += np.arange(0, len(counts) * stride, stride)
    return counts
