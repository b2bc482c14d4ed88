"""A recorder's latest steps, on their way to its pipeline."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from expstore.rollout.recorders.step_columns import StepColumns
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.episodes import Scalar
from expstore.schema.streams import Key, NewIds, Streams
from expstore.schema.successors import without_implied_finals
from expstore.support.interrupts import uninterrupted
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.pipeline.verdicts import Verdict

ApplyNotes = Callable[[Block, list[Any]], tuple[Block, Key | Array]]
# These are an operator's tags for an episode, or None to discard it.
Judgement = Mapping[str, Scalar | None] | None

# A step is this many items of the tape: obs, action, reward, next_obs, and the recorder's note.
_WIDTH = 5
_HELD_BYTES = 4 * 2**20
_HELD_ROWS = 2**15
_NO_EPISODE = -1


class Tape:
    """A flat list of packed steps, which is the cheapest thing to append to.

    The recorder hands it over once it has `limit` items. The pipeline's timer or a signal handler
    may drain it at any moment, so the recorder adds all of a step's items in one statement.
    Episode ids are the pipeline's, unless `new_ids` gives them.
    """

    def __init__(
        self,
        pipeline: LivePipeline,
        columns: StepColumns,
        apply_notes: ApplyNotes,
        new_ids: NewIds | None,
        lanes: int,
    ) -> None:
        self._pipeline = pipeline
        self._columns = columns
        self._apply_notes = apply_notes
        self._needs_ids = new_ids is None
        self._streams = Streams(new_ids or pipeline.new_ids)
        self._drain_count = 0
        self.items: list[Any] = []
        self.limit = _WIDTH
        self._latest_episodes = np.full(lanes, _NO_EPISODE)
        # A lane's first episode can be judged before its first step, and so before it has an id.
        self._early_judgements: list[tuple[int, Judgement]] = []
        pipeline.latest_episodes.append(self._latest_episodes)
        pipeline.drains.append(self._drain)

    def hand_over(self) -> None:
        """Give the steps to the pipeline once it has room. Raises what failed in the background."""
        self._pipeline.accept(self._drain)

    def leave_unfinished(self, streams: Iterable[Key]) -> None:
        """Hand the steps over, and leave the open episodes of these lanes unfinished."""
        with self._pipeline.lock:
            self.hand_over()
            self._pipeline.leave_unfinished(self._streams.end(streams))

    def has_stepped(self, lane: int) -> bool:
        """Hand the steps over, and say whether any so far was this lane's."""
        self.hand_over()
        return bool(self._latest_episodes[lane] != _NO_EPISODE)

    def judge(self, lane: int, judgement: Judgement) -> None:
        """Judge the episode of the lane's last step, or its first if it has taken none."""
        with self._pipeline.lock:
            if self.has_stepped(lane):
                self._pipeline.judge(Verdict(int(self._latest_episodes[lane]), judgement))
            else:
                self._early_judgements.append((lane, judgement))

    def _drain(self) -> None:
        drain_count = self._drain_count  # This is read first, so that it is no newer than `items`.
        items = self.items[:]
        if not items:
            return
        *packed, notes = (items[part::_WIDTH] for part in range(_WIDTH))
        unpacked = self._columns.unpack(*packed)
        block, stream = self._apply_notes(unpacked, notes)
        self._set_limit(unpacked, len(notes))
        if self._needs_ids:
            # Claiming ids waits for storage, which must not happen while signals are held back.
            self._pipeline.policy.ids.reserve(block.rows)
        with uninterrupted():
            if self._drain_count != drain_count:
                return  # A signal handler has flushed these steps in the meantime.
            self._drain_count += 1
            if block.rows:
                episode, t = self._streams.assign(stream, block.done)
                block.values |= {"episode": episode, "t": t}
                self._note_episodes(np.broadcast_to(stream, block.rows), episode)
                if isinstance(stream, int):
                    # One stream's successors are all here, so half of its observations can go now.
                    block = without_implied_finals(block)
                self._pipeline.append(block)
            del self.items[: len(items)]

    def _note_episodes(self, lanes: Array, episodes: Array) -> None:
        """Take note of the lane and the episode of each row that is about to be appended."""
        waiting = []
        for lane, judgement in self._early_judgements:
            if len(own := episodes[lanes == lane]):
                self._pipeline.judge(Verdict(int(own[0]), judgement))
            else:
                waiting.append((lane, judgement))
        self._early_judgements = waiting
        # Of the values for one index, NumPy keeps the last.
        self._latest_episodes[lanes] = episodes

    def _set_limit(self, block: Block, steps: int) -> None:
        """Set `limit` by the size of these steps. It at most doubles, since text may yet grow."""
        rows_that_fit = block.rows * _HELD_BYTES // block.nbytes
        rows = min(_HELD_ROWS, rows_that_fit, self._pipeline.options.max_rows)
        self.limit = min(_WIDTH * max(1, steps * rows // block.rows), 2 * self.limit)
