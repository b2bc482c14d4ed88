"""A pipeline that stays open while a program runs, as those of writers and recorders do."""

import threading
from collections.abc import Callable

from expstore.errors import UsageError
from expstore.support import lifetime
from expstore.support.locks import reentrant_lock
from expstore.support.notices import warn
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.pipeline import Pipeline
from expstore.writer.pipeline.policies import CommitPolicy

# With the copies that encoding makes, a writer holds up to four times this.
_CHUNK_BYTES = 64 * 2**20
# This many rows make a good row group. Starting on it early leaves less for a flush to wait for.
_CHUNK_ROWS = 2**18


class LivePipeline(Pipeline):
    """A pipeline that also seals a shard every `max_seconds`, and flushes when the process ends.

    If it `checks_names`, closing warns of the columns in `options` that the store lacks.
    """

    def __init__(
        self,
        policy: CommitPolicy,
        options: WriterOptions,
        *,
        keep_steps: bool = True,
        checks_names: bool = True,
    ) -> None:
        chunk_bytes = min(_CHUNK_BYTES, 8 * options.max_bytes)
        super().__init__(policy, options, chunk_bytes=chunk_bytes, keep_steps=keep_steps)
        self.uri = policy.state.log.folder.uri
        # Each of these appends rows that are held elsewhere, as a recorder's latest steps are.
        self.drains: list[Callable[[], None]] = []
        self._closed = threading.Event()
        self._is_inherited = False
        self._checks_names = checks_names and keep_steps
        threading.Thread(target=self._seal_on_time, name="expstore-timer", daemon=True).start()
        lifetime.track(self)

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def seal(self) -> None:
        for drain in self.drains:
            drain()
        super().seal()

    def save(self) -> BaseException | None:
        """Flush when there may be no later chance. Returns a failure that this has overcome."""
        with self.lock:
            if self.is_closed or self._is_inherited:
                return None
            earlier_failure = self.background.take_failure()
            self.flush()
            return earlier_failure

    def close(self) -> None:
        """Flush, and refuse further rows. If the flush fails, the pipeline stays open."""
        with self.lock:
            was_open = not (self.is_closed or self._is_inherited)
            earlier_failure = self.save()
            # This comes first, or an interrupted close would leave `save` to flush, and to fail.
            self._closed.set()
            self.background.stop(UsageError("this writer is closed; make a new one to write more"))
            # The threads may outlive this call a little, and must not keep an env alive.
            self.drains.clear()
            lifetime.forget(self)
        if earlier_failure:
            warn(f"every row is stored, but only after a failure: {earlier_failure}")
        if was_open:
            self.advice.give()
        if was_open and self._checks_names and self.has_had_rows:
            self.options.warn_of_unknown_columns(self.policy.schema)

    def disown(self) -> None:
        """Give the rows up in a forked child, since they are the parent's to write."""
        self.lock = reentrant_lock()
        self._closed = threading.Event()
        self._is_inherited = True
        self.background.disown()

    def _is_chunk_due(self, last_block_bytes: int) -> bool:
        # A large block makes a good row group as it is, and joining it to others is a copy.
        is_full = max(self._chunk.nbytes, 3 * last_block_bytes) >= self.chunk_bytes
        fills_shard = self._rows_since_seal >= self.options.max_rows
        return is_full or fills_shard or self._chunk.rows >= _CHUNK_ROWS

    def _seal_on_time(self) -> None:
        while not self._closed.wait(min(self.options.max_seconds, threading.TIMEOUT_MAX)):
            self.background.resume()
            self.background.wait_for_room()
            with self.lock:
                try:
                    if not self.is_closed and self.background.has_room:
                        self.seal()
                except Exception as error:  # noqa: BLE001 (the user's next call raises it)
                    self.background.failure = error
