"""Publishing a process's changes to a run, and polling for the others', about once a second."""

from __future__ import annotations

import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from expstore.errors import DamageError, ExpstoreWarning, StaleUploadError, UsageError
from expstore.run.changes import Changes
from expstore.storage.runs import metrics as run_metrics
from expstore.storage.runs.run_log import RunLog
from expstore.storage.runs.run_state import RunMetricFile, RunState
from expstore.storage.tables import metric_files
from expstore.support import lifetime
from expstore.support.interrupts import uninterrupted

_PAUSE = 1.0
_LONGEST_QUEUE = 10_000


class Publisher:
    """Changes arrive in a queue, and so take no lock.

    `_lock` is never held across a request, or while a signal handler can run: a handler that
    flushes would wait for the background thread, which would be waiting for the lock.
    """

    def __init__(self, log: RunLog) -> None:
        self.log, self.uri = log, log.folder.locate(log.directory)
        self.is_closed = False
        self._unmergeable: set[str] = set()
        self.disown()

    def disown(self) -> None:
        """Start afresh, as a forked child must: what was buffered is its parent's to publish."""
        self._lock, self.publishing = threading.Lock(), threading.RLock()
        self._queue: deque[tuple[Any, ...]] = deque()
        self._buffer, self._id, self._turn = Changes(), "", 0
        # These may or may not have landed.
        self._sent: Changes | None = None
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()

    def admit(self, *, flushing: bool = False) -> None:
        """Call this before each use. A flush finds its own errors."""
        if self.is_closed:
            raise UsageError(f"run {self.log.name!r} is closed; get it again with store.run()")
        if self._thread is None:
            self._start()
        if self._error and not flushing:
            error, self._error = self._error, None
            raise error

    def add(self, *change: Any) -> None:
        """A method of `Changes`, and its arguments."""
        self.admit()
        self._queue.append(change)
        if self.is_closed:
            self.save()  # It was closed just now, by another thread or a signal handler.
        elif len(self._queue) > _LONGEST_QUEUE:
            with self._holding():
                pass

    @contextmanager
    def view(self) -> Iterator[tuple[RunState, list[Changes]]]:
        """The last poll, and the changes that it lacks."""
        self.admit()
        with self._holding():
            state, sent = self.log.state, self._sent
            is_missing = sent and not state.includes(self._id, sent.turn)
            yield state, [sent, self._buffer] if sent and is_missing else [self._buffer]

    def save(self) -> bool:
        """Publish all that is buffered, and say whether there was anything."""
        with self.publishing:
            was_sent = self._send()
            with self._holding():
                if self._buffer and not self._sent:
                    self._buffer.turn = self._turn = self._turn + 1
                    self._sent, self._buffer = self._buffer, Changes()
            was_sent |= self._send()
            self._error = None
            if was_sent:
                self._merge()
            return was_sent

    def sync(self) -> None:
        if not self.save():
            self.log.poll()

    def close(self) -> None:
        if not self.is_closed:
            self.save()
            self.is_closed = True
            self.save()  # What other threads have added meanwhile.
            self._stopping.set()
            if self._thread and self._thread is not threading.current_thread():
                self._thread.join()
            lifetime.forget(self)

    def abandon(self) -> None:
        """Nobody can add to it any more, so its thread may publish the rest and end."""
        self._stopping.set()

    def _work(self) -> None:
        while not self.is_closed:
            is_last = self._stopping.wait(_PAUSE)
            try:
                self.close() if is_last else self.sync()
            except Exception as error:  # noqa: BLE001 (the next call raises it, or the exit logs it)
                self._error = error
                if is_last:
                    return

    def _start(self) -> None:
        with self._holding():
            if self._thread is None:
                # Only now: until a publisher is tracked, a fork copies it without disowning it.
                self._id = uuid.uuid4().hex[:16]
                lifetime.track(self)
                self._thread = threading.Thread(target=self._work, name="expstore-run", daemon=True)
                self._thread.start()

    @contextmanager
    def _holding(self) -> Iterator[None]:
        """The lock, with the queue moved into the buffer."""
        with uninterrupted(), self._lock:
            for _ in range(len(self._queue)):
                method, *arguments = self._queue.popleft()
                method(self._buffer, *arguments)
            yield

    def _send(self) -> bool:
        sent, log = self._sent, self.log
        if sent is None:
            return False
        if sent.uploaded_at is None:
            sent.upload(log)
        try:
            log.publish(self._id, sent.turn, sent.applied_to, sent.uploaded, sent.uploaded_at)
        except StaleUploadError:
            sent.upload(log)
            log.publish(self._id, sent.turn, sent.applied_to, sent.uploaded, sent.uploaded_at)
        with self._holding():
            self._sent = None if self._sent is sent else self._sent
        return True

    def _merge(self) -> None:
        log, started = self.log, time.time()
        due = run_metrics.due_to_merge(
            [f for f in log.state.metrics if f.path not in self._unmergeable]
        )
        if not due:
            return
        paths = [file.path for file in due]
        try:
            table = metric_files.read(log.folder, due)
        except DamageError as error:
            # Unless another process has just merged them. Training need not stop for an old file.
            if set(paths) <= {file.path for file in log.poll().metrics}:
                self._unmergeable |= set(paths)
                warnings.warn(f"{error}; 'expstore repair' drops it", ExpstoreWarning, stacklevel=1)
            return
        [upload] = metric_files.encode(table, log.directory)
        record = upload.store(log.folder)

        def with_merged_file(state: RunState) -> RunState:
            files = list(state.metrics)
            held = [file.path for file in files]
            start = held.index(paths[0]) if paths[0] in held else len(held)
            stop = start + len(paths)
            if held[start:stop] == paths:
                files[start:stop] = [RunMetricFile.of(record, first=files[start].first)]
            return replace(state, metrics=files)

        self._turn += 1
        log.publish(self._id, self._turn, with_merged_file, [record], started)
