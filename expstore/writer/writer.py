"""The public writer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from expstore.errors import SchemaError
from expstore.schema.arrays import Array
from expstore.schema.batch import Incoming
from expstore.schema.block import Block
from expstore.schema.containers import MAPPINGS, BatchLike, as_dicts
from expstore.schema.episodes import START_FACTS, checked_tags
from expstore.schema.flags import warn_of_ignored_flag
from expstore.schema.rollout_advice import RolloutAdvice
from expstore.schema.rollouts import Rollout
from expstore.schema.streams import Key, Streams, checked_streams, stream_of_each_row
from expstore.writer.lane_tags import tags_of_lanes
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.row_forms import RowForms, SingleRow

_Result = TypeVar("_Result")


class Writer:
    """Appends steps to a store. `Store.writer` makes one, and threads may share it.

    Rows are durable once `flush()` or `close()` returns. A writer also flushes when its `with`
    block ends, however it ends, when the interpreter exits normally, and when the multiprocessing
    worker that it is in is terminated.

    Encoding and upload run in the background. If they fail, the next call raises that error and
    accepts nothing; the rows accepted so far stay buffered for another `flush()`.
    """

    def __init__(self, pipeline: LivePipeline) -> None:
        self._pipeline = pipeline
        self._streams = Streams(pipeline.new_ids)
        self._forms = RowForms(pipeline.options.dtypes)
        self._has_warned_of_flag = False
        self._rollout_advice = RolloutAdvice()

    def write(self, batch: BatchLike, *, stream: ArrayLike = 0) -> None:
        """Append a copy of some steps. This blocks while the background is behind.

        A *stream* is one source of consecutive steps, such as one env. A row continues its
        stream's episode, which lasts until a row has `terminated` or `truncated` set.
        A column such as `done` ends no episode, and the writer warns once if a batch has that in
        place of a flag.

        Args:
            batch: Arrays of NumPy, JAX or PyTorch, each of shape `[rows, ...]`, in a dict that may
                be nested. A NamedTuple, a dataclass or a TensorDict can stand for the dict.
            stream: The stream of the rows, such as an env's number. It is an integer or a string,
                or one for each row. If the batch has an `episode` column, that is the stream.

        Raises:
            SchemaError: A column is ragged or does not fit the store's. Nothing is written, and
                the writer stays usable.
            StorageError: An upload failed in the background. This batch is not written.
            UsageError: The writer is closed, or was inherited through a fork.
        """
        self._write(batch, stream, self._pipeline.options.tags)

    def _write(self, batch: BatchLike, stream: Any, tags: Mapping[str, Any]) -> None:
        if not isinstance(batch, MAPPINGS):
            batch = as_dicts(batch)
        if row := self._forms.copy_of(batch):
            (key,) = stream_of_each_row(stream, 1)
            self._pipeline.accept(partial(self._append_row, row, key, tags), episodes=1)
            return
        incoming = Incoming(batch)
        keys = incoming.streams(stream)
        self._accept(incoming, partial(self._append_to_streams, incoming, keys, tags))
        if incoming.rows == 1:
            self._forms.learn(batch, self._pipeline.schema)

    def write_episode(self, batch: BatchLike, *, tags: Mapping[str, Any] | None = None) -> int:
        """Append one whole episode of T steps.

        Args:
            batch: As in `write`, but `obs` may have T+1 rows in place of `next_obs`. Only the last
                row may be terminated or truncated; if it is neither, the episode is unfinished.
            tags: Tags for this episode, which add to the writer's.

        Returns:
            The episode's id.

        Raises:
            SchemaError: As in `write`, or the batch is not exactly one episode.
        """
        incoming = Incoming(batch, whole_episode=True)
        facts = {**self._pipeline.options.tags, **checked_tags(tags)}
        if not incoming.rows:
            raise SchemaError("an episode needs at least one step")
        done = incoming.done()
        has_several_ids = incoming.episode is not None and len(np.unique(incoming.episode)) > 1
        if done[:-1].any() or has_several_ids:
            raise SchemaError(
                "the batch holds more than one episode, or one that ends before its last row; "
                "use write() for several"
            )
        return self._accept(incoming, partial(self._append_episode, incoming, facts, done[-1]))

    def write_rollout(self, batch: BatchLike, *, tags: Mapping[str, Any] | None = None) -> None:
        """Append T steps of each of N envs, as T calls of `write` with `stream=range(N)` would.

        It warns once if the observations show that the two axes are swapped, or that `next_obs`
        is from after a reset.

        Args:
            batch: As in `write`, but each array has the shape `[T, N, ...]`. Each of the N envs is
                a *lane*. Lane n is stream n, so its episode goes on from one rollout to the next
                until a row is terminated or truncated.
            tags: Tags for the episodes that start in this rollout, which add to the writer's. Each
                is one value, or a list or an array with a value for each lane.

        Raises:
            SchemaError: As in `write`, or the arrays do not share their first two axes, or a tag
                does not have N values. Nothing is written, and the writer stays usable.
            StorageError: As in `write`.
            UsageError: As in `write`.
        """
        rollout = Rollout(batch)
        lane_tags = tags_of_lanes(self._pipeline.options.tags, tags, rollout.lanes)
        incoming = Incoming(rollout.rows)
        self._rollout_advice.look_at(rollout)
        self._accept(incoming, partial(self._append_rollout, incoming, lane_tags))

    def end(self, stream: ArrayLike = 0) -> None:
        """Leave a stream's open episode unfinished, so that its next row starts a new one.

        Args:
            stream: One stream, or a list of them. Their last rows are not marked as truncated.
        """
        keys = checked_streams(stream)
        with self._pipeline.lock:
            self._pipeline.raise_failure()
            self._pipeline.leave_unfinished(self._streams.end(keys))

    def flush(self) -> None:
        """Commit every row so far. When this returns they survive any crash. Episodes go on.

        Raises:
            StorageError: The commit failed. The rows are kept, and calling again stores each
                exactly once, even after a `CommitUnknownError`.
        """
        self._pipeline.flush()

    def close(self) -> None:
        """Flush, and leave open episodes unfinished. If the flush fails the writer stays open.

        It warns of a name in `dtypes`, `codecs` or `compress` that no column turned out to have.
        """
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Writer {self._pipeline.uri}{', closed' if self._pipeline.is_closed else ''}>"

    def _accept(self, incoming: Incoming, append_rows: Callable[[], _Result]) -> _Result:
        pipeline = self._pipeline
        if not incoming.rows:
            return pipeline.accept(append_rows)
        if not self._has_warned_of_flag and (name := incoming.ignored_flag):
            self._has_warned_of_flag = True
            warn_of_ignored_flag(name)
        options = pipeline.options
        needed = partial(incoming.new_columns, declared=options.dtypes, codecs=options.codecs)
        return pipeline.accept(append_rows, needed, episodes=incoming.rows)

    def _append_row(self, row: SingleRow, key: Key, tags: Mapping[str, Any]) -> None:
        values, is_done, nbytes = row
        try:
            episode, t = self._streams.advance(key, 1, is_done)
            values["episode"] = np.array([episode])
            values["t"] = np.array([t])
            if tags and t == 0:
                values[START_FACTS] = np.full(1, tags, object)
                nbytes = None
            self._pipeline.append(Block(1, values), nbytes)
        except BaseException:
            # The row may be missing, and later ones must not continue across the gap.
            self._pipeline.leave_unfinished(self._streams.end())
            raise

    def _append_to_streams(
        self, incoming: Incoming, keys: Key | Array, tags: Mapping[str, Any]
    ) -> None:
        if not incoming.rows:
            return
        try:
            episode, t = self._streams.assign(keys, incoming.done())
            self._append(incoming, episode, t, _for_each_start(tags, t))
        except BaseException:
            # Some rows may be missing, and later ones must not continue across the gap.
            self._pipeline.leave_unfinished(self._streams.end())
            raise

    def _append_rollout(self, incoming: Incoming, lane_tags: Sequence[Mapping[str, Any]]) -> None:
        if not incoming.rows:
            return
        lanes = len(lane_tags)
        try:
            order, episode, t = self._streams.assign_lanes(incoming.done().reshape(-1, lanes))
            tags = None
            if any(lane_tags):
                lane_of_each_start = order[t == 0] % lanes
                tags = np.fromiter(lane_tags, object, lanes)[lane_of_each_start]
            self._append(incoming, episode, t, tags, order)
        except BaseException:
            # Some rows may be missing, and later ones must not continue across the gap.
            self._pipeline.leave_unfinished(self._streams.end())
            raise

    def _append_episode(self, incoming: Incoming, tags: Mapping[str, Any], has_ended: bool) -> int:
        episode = int(self._pipeline.new_ids(1)[0])
        t = np.arange(incoming.rows)
        self._append(incoming, np.full(incoming.rows, episode), t, _for_each_start(tags, t))
        if not has_ended:
            self._pipeline.leave_unfinished([episode])
        return episode

    def _append(
        self,
        incoming: Incoming,
        episode: Array,
        t: Array,
        tags: Array | None,
        order: Array | None = None,
    ) -> None:
        """`tags` has a dict for each episode that starts. The rest is as in `Incoming.blocks`."""
        pipeline = self._pipeline
        for block in incoming.blocks(pipeline.schema, episode, t, pipeline.chunk_bytes, order):
            if tags is not None:
                starts = block["t"] == 0
                count = np.count_nonzero(starts)
                block.put(START_FACTS, tags[:count], starts)
                tags = tags[count:]
            pipeline.background.wait_for_room()
            pipeline.append(block)


def _for_each_start(tags: Mapping[str, Any], t: Array) -> Array | None:
    """The same tags for each episode that starts in these rows, or None if there are no tags."""
    return np.full(np.count_nonzero(t == 0), tags, object) if tags else None
