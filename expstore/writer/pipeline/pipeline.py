"""The pipeline that every step passes through on its way into a store."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import Schema
from expstore.schema.declarations import check_codec
from expstore.support.interrupts import uninterrupted
from expstore.support.locks import reentrant_lock
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.background import Background, Chunk
from expstore.writer.pipeline.policies import CommitPolicy, Envs, NeededColumns
from expstore.writer.pipeline.rotation import Rotation
from expstore.writer.pipeline.verdicts import Verdict

_Result = TypeVar("_Result")

# Each array of a block has about this many bytes of overhead.
_BYTES_PER_ARRAY = 200


class Pipeline:
    """Gathers blocks of steps into chunks, which a background thread encodes and publishes.

    Rows come in through `accept`, which does all that can fail before any is appended.

    Args:
        policy: Decides when columns and shards are committed.
        options: The format and the size of shards.
        chunk_bytes: Rows are handed to the background once they take this much. At most two
            chunks are held, and the one that is being encoded is copied twice.
        keep_steps: If false, only the episodes table is written.
    """

    def __init__(
        self,
        policy: CommitPolicy,
        options: WriterOptions,
        *,
        chunk_bytes: int,
        keep_steps: bool = True,
    ) -> None:
        for column in policy.schema.values():
            check_codec(column, options.codecs)
        self.policy = policy
        self.options = options
        self.keep_steps = keep_steps
        self.chunk_bytes = chunk_bytes
        self.lock = reentrant_lock()
        self.has_had_rows = False
        # Each recorder keeps an array here, with the episode of each of its lanes' last steps.
        self.latest_episodes: list[Array] = []
        rotation = Rotation(options, keep_steps)
        self.advice = rotation.advice
        self.background = Background(rotation, policy.publish)
        self._chunk = Chunk(policy.schema)
        self._rows_since_seal = 0

    @property
    def schema(self) -> Schema:
        """The columns that rows may have."""
        return self.policy.schema

    def accept(
        self,
        append_rows: Callable[[], _Result],
        needed: NeededColumns | None = None,
        episodes: int = 0,
    ) -> _Result:
        """Wait for room, define the needed columns, reserve ids, and then call `append_rows`.

        `episodes` is the most episodes that the rows can start. If any of the first three steps
        fails, nothing is appended. This takes a function and is not a context manager, since Ctrl-C
        at the wrong moment in one would leave the lock held.
        """
        with self.lock:
            self.raise_failure()
            self.background.wait_for_room()
            self.raise_failure()
            if self.advice.unsaid:
                self.advice.give()
            if needed:
                self.policy.define(needed)
            self.policy.ids.reserve(episodes)
            return append_rows()

    def define(self, needed: NeededColumns, envs: Envs | None = None) -> Schema:
        """Add columns and envs as the policy does, and return the schema that results."""
        with self.lock:
            self.policy.define(needed, envs)
            return self.schema

    def new_ids(self, episodes: int) -> Array:
        """Ids for so many episodes, which no other writer has."""
        return self.policy.ids.take(episodes)

    def append(self, block: Block, nbytes: int | None = None) -> None:
        """Buffer steps that have their `episode` and `t`. It fails only if the pipeline is stopped.

        The block's arrays now belong to the pipeline. A caller that knows `block.nbytes` can save
        the time of counting by passing it.
        """
        if self.background.is_stopped:
            self.raise_failure()
        if not block.rows:
            return
        size = (nbytes or block.nbytes) + _BYTES_PER_ARRAY * len(block.values)
        # A signal handler may flush between any two lines, and so replace the chunk. Rows that
        # went to one held in a local variable would be lost.
        self._chunk.blocks.append(block)
        self._chunk.nbytes += size
        self._chunk.rows += block.rows
        self._rows_since_seal += block.rows
        if self._is_chunk_due(size):
            self._submit(seals=False)

    def leave_unfinished(self, episodes: Iterable[int]) -> None:
        """Note that these episodes will get no more steps."""
        self._chunk.unfinished.extend(episodes)

    def judge(self, verdict: Verdict) -> None:
        """Tag or discard one of the `latest_episodes`, as of the next seal. Hold `lock` for it."""
        self._chunk.verdicts.append(verdict)
        if verdict.tags is None:
            self.leave_unfinished([verdict.episode])

    def flush(self) -> None:
        """Seal the open shard, and wait until the policy has published every row so far."""
        with self.lock:
            self.raise_failure()
            self.seal()
            self.background.wait_until_empty()
            self.raise_failure()

    def seal(self) -> None:
        """Have the background end the open shard after the rows so far. Hold `lock` to call it."""
        self._submit(seals=True)

    def raise_failure(self) -> None:
        """Raise if stopped, or if something has failed in the background since the last call."""
        if self.background.failure is not None and (failure := self.background.take_failure()):
            raise failure

    def _is_chunk_due(self, last_block_bytes: int) -> bool:
        return self._chunk.nbytes >= self.chunk_bytes

    def _submit(self, *, seals: bool) -> None:
        with uninterrupted():
            chunk = replace(self._chunk, schema=self.policy.schema, seals=seals)
            chunk.latest = np.concatenate([chunk.latest, *self.latest_episodes])
            self._chunk = Chunk(chunk.schema)
            self.has_had_rows |= chunk.rows > 0
            self.background.submit(chunk)
        self._rows_since_seal = 0 if seals else self._rows_since_seal % self.options.max_rows
