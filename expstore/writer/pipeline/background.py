"""The thread that encodes and uploads, behind a bounded queue."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from expstore.errors import UsageError
from expstore.schema.block import Block
from expstore.schema.columns import Schema
from expstore.writer.pipeline.rotation import Rotation, Sealed

# Empties the list. After an error, the next call goes on from there.
Publish = Callable[[list[Sealed]], None]
_QUEUE_LENGTH = 2


@dataclass
class Chunk:
    """Rows that are encoded together."""

    schema: Schema
    blocks: list[Block] = field(default_factory=list)
    unfinished: list[int] = field(default_factory=list)
    rows: int = 0
    nbytes: int = 0
    seals: bool = False


class Background:
    """After a failure the thread keeps its chunks and pauses, until `resume`."""

    def __init__(self, rotation: Rotation, publish: Publish) -> None:
        self._rotation, self._publish = rotation, publish
        self._chunks: deque[Chunk] = deque()
        self._changed = threading.Condition()
        self._is_paused = self._is_broken = self.is_stopped = False
        # Not yet raised to the user.
        self.failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="expstore-writer", daemon=True)
        self._thread.start()

    def submit(self, chunk: Chunk) -> None:
        with self._changed:
            self._chunks.append(chunk)
            self._changed.notify_all()

    def resume(self) -> None:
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
        """Returns early on a failure."""
        if len(self._chunks) >= length:
            with self._changed:
                if self.failure is None:
                    self.resume()
                self._changed.wait_for(
                    lambda: len(self._chunks) < length or self._is_paused or self.failure
                )

    def take_failure(self) -> BaseException | None:
        with self._changed:
            failure = self.failure
            if not self._is_broken:
                self.failure = None
            return failure

    def stop(self, reason: Exception) -> None:
        """From now on `reason` is the failure, for good."""
        with self._changed:
            self.failure, self.is_stopped, self._is_broken = reason, True, True
            self._changed.notify_all()

    def join(self) -> None:
        """Wait until the thread, which has been told to `stop`, has ended."""
        self._thread.join()

    def disown(self) -> None:
        """In a forked child, where the thread is gone and the rows are the parent's to write."""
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
                    self.failure, self._is_paused, self._is_broken = error, True, not is_encoded
                    self._changed.notify_all()
            else:
                with self._changed:
                    self._chunks.popleft()
                    self._changed.notify_all()

    def _encode(self, chunk: Chunk) -> None:
        if chunk.blocks:
            block, chunk.blocks = Block.concat(chunk.blocks), []
            self._rotation.add(block, chunk.schema)
        self._rotation.ledger.forget(chunk.unfinished)
        if chunk.seals:
            self._rotation.seal()
