"""A recorder's steps, on their way to its writer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from expstore.rollout.recorders.step_columns import StepColumns
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.streams import Key, NewIds, Streams
from expstore.schema.successors import without_implied_finals
from expstore.support.interrupts import uninterrupted
from expstore.writer.pipeline.live import LivePipeline

# Adds to a block what the recorder's notes say, and returns it with each row's stream.
Finish = Callable[[Block, list[Any]], tuple[Block, Key | Array]]

# A step is this many items of the tape: obs, action, reward, next_obs, and the recorder's note.
_WIDTH = 5
_HELD_BYTES = 4 * 2**20
_HELD_ROWS = 2**15


class Tape:
    """A flat list of packed steps, which is the cheapest thing to append to.

    The recorder hands it over once it has `limit` items. The writer's timer drains it too, while
    the recorder goes on appending. Episode ids are the writer's, unless `new_ids` gives them.
    """

    def __init__(
        self, pipeline: LivePipeline, columns: StepColumns, finish: Finish, new_ids: NewIds | None
    ) -> None:
        self._pipeline, self._columns, self._finish = pipeline, columns, finish
        self._needs_ids = new_ids is None
        self._streams = Streams(new_ids or pipeline.policy.ids.take)
        self._drained = 0
        self.items: list[Any] = []
        self.limit = _WIDTH
        pipeline.drains.append(self._drain)

    def hand_over(self) -> None:
        """Drain, once there is room. Raises what failed in the background."""
        with self._pipeline.lock:
            self._pipeline.admit()
            self._drain()

    def leave_unfinished(self, streams: Iterable[Key]) -> None:
        with self._pipeline.lock:
            self.hand_over()
            self._pipeline.leave_unfinished(self._streams.end(streams))

    def _drain(self) -> None:
        drained, items = self._drained, self.items[:]
        if not items:
            return
        *packed, notes = (items[part::_WIDTH] for part in range(_WIDTH))
        unpacked = self._columns.unpack(*packed)
        block, stream = self._finish(unpacked, notes)
        self._set_limit(unpacked, len(notes))
        if self._needs_ids:
            self._pipeline.policy.ids.reserve(block.rows)
        with uninterrupted():
            if self._drained != drained:
                return  # A signal handler has flushed these steps in the meantime.
            self._drained += 1
            if block.rows:
                episode, t = self._streams.assign(stream, block.done)
                block.values |= {"episode": episode, "t": t}
                # One stream's successors are all here, so half of its observations can go now.
                self._pipeline.append(
                    without_implied_finals(block) if isinstance(stream, int) else block
                )
            del self.items[: len(items)]

    def _set_limit(self, block: Block, steps: int) -> None:
        """Going by these steps. It at most doubles, since text may grow as an episode goes on."""
        rows = min(
            _HELD_ROWS, block.rows * _HELD_BYTES // block.nbytes, self._pipeline.options.max_rows
        )
        self.limit = min(_WIDTH * max(1, steps * rows // block.rows), 2 * self.limit)
