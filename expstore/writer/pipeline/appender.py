"""What a `Writer` and a recorder have in common: buffering, timing, flushing and closing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace

from expstore.errors import UsageError
from expstore.schema.block import Block
from expstore.storage.log.state import State
from expstore.support import lifetime
from expstore.support.interrupts import uninterrupted
from expstore.support.notices import warn
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.background import Background, Chunk, Publish
from expstore.writer.pipeline.definitions import Definitions
from expstore.writer.pipeline.publisher import Publisher
from expstore.writer.pipeline.rotation import Rotation

# At most two chunks are held, and the one being encoded is copied twice: 256 MiB in all.
_CHUNK_BYTES = 64 * 2**20
# Enough for a good row group. Starting on it early leaves less for a flush to wait for.
_CHUNK_ROWS = 2**18
_BYTES_PER_ARRAY = 200


class Appender:
    """Takes blocks that already have their `episode` and `t`. Hold `lock` to add to it."""

    def __init__(
        self,
        state: State,
        options: WriterOptions,
        *,
        keep_steps: bool = True,
        publish: Publish | None = None,
        checks_names: bool = True,
    ) -> None:
        """If it `checks_names`, closing warns of columns in `options` that the store lacks."""
        self.options, self.keep_steps = options, keep_steps
        self.uri = state.log.folder.uri
        self.definitions = Definitions(state)
        self.lock = threading.RLock()
        # Called before each rotation, to append rows that are still held elsewhere.
        self.drains: list[Callable[[], None]] = []
        self.chunk_bytes = min(_CHUNK_BYTES, 8 * options.max_bytes)
        self._chunk = Chunk(state.schema)
        self._rows = 0  # Since the last rotation that we know of.
        self._closed = threading.Event()
        self._is_inherited = False
        self._checks_names = checks_names and keep_steps
        self._has_had_rows = False
        self.background = Background(
            Rotation(options, keep_steps), publish or Publisher(state.log).publish
        )
        threading.Thread(target=self._rotate_on_time, name="expstore-timer", daemon=True).start()
        lifetime.track(self)

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def check(self) -> None:
        """Raise if closed, or if something failed in the background since the last call."""
        if self.background.failure is not None and (failure := self.background.take_failure()):
            raise failure

    def admit(self) -> None:
        """Wait until there is room for more rows. If this raises, do not append them."""
        self.check()
        self.background.wait_for_room()
        self.check()

    def append(self, block: Block) -> None:
        """Never blocks, and fails only if closed, so that rows cannot be half accepted."""
        if self.is_closed:
            self.check()
        self._chunk.blocks.append(block)
        size = block.nbytes + _BYTES_PER_ARRAY * len(block.values)
        self._chunk.nbytes += size
        self._chunk.rows += block.rows
        self._rows += block.rows
        # A large block makes a good row group as it is, and joining it to others is a copy.
        is_full = max(self._chunk.nbytes, 3 * size) >= self.chunk_bytes
        if is_full or self._chunk.rows >= _CHUNK_ROWS or self._rows >= self.options.max_rows:
            self._submit(rotate=False)

    def leave_unfinished(self, episodes: Iterable[int]) -> None:
        self._chunk.unfinished.extend(episodes)

    def flush(self) -> None:
        with self.lock:
            self.check()
            self._rotate()
            self.background.wait_until_empty()
            self.check()

    def save(self) -> Exception | None:
        """Flush when there may be no later chance. Returns a failure that this has overcome."""
        with self.lock:
            if self.is_closed or self._is_inherited:
                return None
            earlier = self.background.take_failure()
            self.flush()
            return earlier

    def close(self) -> None:
        with self.lock:
            was_open = not (self.is_closed or self._is_inherited)
            earlier = self.save()
            self._closed.set()
            self.background.stop(UsageError("this writer is closed; make a new one to write more"))
            # The threads may outlive this call a little, and must not keep an env alive.
            self.drains.clear()
            lifetime.forget(self)
        if earlier:
            warn(f"every row is stored, but only after a failure: {earlier}")
        if was_open and self._checks_names and self._has_had_rows:
            self.options.warn_of_unknown_columns(self.definitions.schema)

    def disown(self) -> None:
        self.lock, self._closed, self._is_inherited = threading.RLock(), threading.Event(), True
        self.background.disown()

    def _rotate(self) -> None:
        for drain in self.drains:
            drain()
        self._submit(rotate=True)

    def _submit(self, *, rotate: bool) -> None:
        with uninterrupted():
            chunk = replace(self._chunk, schema=self.definitions.schema, rotate=rotate)
            self._chunk = Chunk(chunk.schema)
            self._has_had_rows |= chunk.rows > 0
            self.background.submit(chunk)
        self._rows = 0 if rotate else self._rows % self.options.max_rows

    def _rotate_on_time(self) -> None:
        while not self._closed.wait(min(self.options.max_seconds, threading.TIMEOUT_MAX)):
            self.background.resume()
            self.background.wait_for_room()
            with self.lock:
                try:
                    if not self.is_closed and self.background.has_room:
                        self._rotate()
                except Exception as error:  # noqa: BLE001 (the user's next call raises it)
                    self.background.failure = error
