"""The thread that encodes and uploads, behind a bounded queue."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from expstore.errors import UsageError
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.cells.clips import with_picture_cells
from expstore.schema.columns import Schema, encoded_columns
from expstore.writer.pipeline.rotation import Rotation, Sealed
from expstore.writer.pipeline.verdicts import Verdict

_QUEUE_LENGTH = 2


@dataclass
class Chunk:
    """Rows that are encoded together."""

    schema: Schema
    blocks: list[Block] = field(default_factory=list)
    unfinished: list[int] = field(default_factory=list)  # These episodes get no further rows.
    verdicts: list[Verdict] = field(default_factory=list)
    # Of the episodes so far, later chunks can have verdicts only on these.
    latest: Array = field(default_factory=lambda: np.empty(0, np.int64))
    rows: int = 0
    nbytes: int = 0
    seals: bool = False  # Whether the open shard ends after these rows.


class Background:
    """A thread that gives each chunk to `rotation`, and the shards that result to `publish`.

    If publishing fails, the thread keeps its chunks and is paused until `resume`. If encoding
    fails, it is broken: it never goes on, and `failure` stays for good.
    """

    def __init__(self, rotation: Rotation, publish: Callable[[list[Sealed]], None]) -> None:
        self._rotation = rotation
        self._publish = publish
        self._chunks: deque[Chunk] = deque()
        self._changed = threading.Condition()
        self._is_paused = self._is_broken = self.is_stopped = False
        self.failure: BaseException | None = None  # The user has not seen this yet.
        self._thread = threading.Thread(target=self._run, name="expstore-writer", daemon=True)
        self._thread.start()

    def submit(self, chunk: Chunk) -> None:
        with self._changed:
            self._chunks.append(chunk)
            self._changed.notify_all()

    def resume(self) -> None:
        """Try again after a failure, unless the thread is broken."""
        with self._changed:
            self._is_paused = self._is_broken
            self._changed.notify_all()

    @property
    def has_room(self) -> bool:
        return len(self._chunks) < _QUEUE_LENGTH

    def wait_for_room(self) -> None:
        self._wait_until_shorter(_QUEUE_LENGTH)

    def wait_until_empty(self) -> None:
        self._wait_until_shorter(1)

    def _wait_until_shorter(self, length: int) -> None:
        """Wait for the queue to shrink, or for a failure.

        A thread that is paused by a failure that the user has already seen is resumed first.
        """
        if len(self._chunks) >= length:
            with self._changed:
                if self.failure is None:
                    self.resume()
                self._changed.wait_for(
                    lambda: len(self._chunks) < length or self._is_paused or self.failure
                )

    def take_failure(self) -> BaseException | None:
        """Return `failure`, and clear it unless the thread is broken."""
        with self._changed:
            failure = self.failure
            if not self._is_broken:
                self.failure = None
            return failure

    def stop(self, reason: Exception) -> None:
        """End the thread after its present chunk, and make `reason` the failure for good."""
        with self._changed:
            self._is_broken = True
            self.failure = reason
            self.is_stopped = True
            self._changed.notify_all()

    def join(self) -> None:
        """Wait until the thread, which has been told to `stop`, has ended."""
        self._thread.join()

    def disown(self) -> None:
        """Refuse all work in a forked child, which has no such thread."""
        self._changed = threading.Condition()
        self._is_paused = self._is_broken = True
        self.failure = UsageError(
            "this writer belongs to the process that made it; make a new one after forking"
        )

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self.is_stopped or (self._chunks and not self._is_paused)
                )
                if self.is_stopped:
                    return
            is_encoded = False
            try:
                self._encode(self._chunks[0])
                is_encoded = True
                self._publish(self._rotation.sealed)
            except BaseException as error:  # noqa: BLE001 (the user's next call raises it)
                with self._changed:
                    # Uploads can be repeated, but a half-encoded shard cannot be trusted.
                    self._is_broken = not is_encoded
                    self._is_paused = True
                    self.failure = error
                    self._changed.notify_all()
            else:
                with self._changed:
                    self._chunks.popleft()
                    self._changed.notify_all()

    def _encode(self, chunk: Chunk) -> None:
        self._rotation.verdicts.add(chunk.verdicts, chunk.latest)
        chunk.verdicts = []
        if chunk.blocks:
            if encoded_columns(chunk.schema):
                # As cells, pictures that came as arrays can join those that came as files.
                chunk.blocks = [with_picture_cells(rows, chunk.schema) for rows in chunk.blocks]
            block = Block.concat(chunk.blocks)
            chunk.blocks = []  # This frees them, and a retry does not encode them again.
            self._rotation.add(block, chunk.schema)
        self._rotation.leave_unfinished(chunk.unfinished)
        if chunk.seals:
            self._rotation.seal()
