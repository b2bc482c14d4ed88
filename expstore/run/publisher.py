"""Publishing a process's changes to a run, and polling for the others', about once a second."""

from __future__ import annotations

import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from expstore.errors import DamageError, ExpstoreWarning, StaleUploadError, UsageError
from expstore.run.changes import Changes
from expstore.storage.runs.metrics import due_to_merge
from expstore.storage.runs.run_log import RunLog
from expstore.storage.runs.run_state import RunMetricFile, RunState
from expstore.storage.tables import metric_files
from expstore.support import lifetime
from expstore.support.interrupts import uninterrupted
from expstore.support.locks import reentrant_lock

_PAUSE = 1.0
_LONGEST_QUEUE = 10_000


class Publisher:
    """Buffers one `Run` object's changes, and publishes them from a background thread.

    A change first goes into a queue, which takes no lock. Whoever takes `_lock` moves the queue
    into `_buffer`. To be published, the buffer becomes `_sent`, and stays so until it has landed.

    `_lock` is never held across a request, or while a signal handler can run: a handler that
    flushes would wait for the background thread, which would be waiting for the lock.
    """

    def __init__(self, log: RunLog) -> None:
        self.log = log
        self.uri = log.folder.locate(log.directory)
        self.is_closed = False
        self._unmergeable: set[str] = set()
        self._start_afresh()

    def disown(self) -> None:
        """Forget what was buffered, as a forked child must: that is its parent's to publish."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        # This is held for a whole publication, so that turns land in order.
        self.publishing = reentrant_lock()
        self._queue: deque[tuple[Any, ...]] = deque()
        self._buffer = Changes()
        self._id = ""
        self._turn = 0
        self._sent: Changes | None = None
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()

    def check_usable(self, *, flushing: bool = False) -> None:
        """Start the thread if need be. Raise if the run is closed, or if publishing has failed.

        A flush is spared that failure, since it is about to try again.
        """
        if self.is_closed:
            raise UsageError(f"run {self.log.name!r} is closed; get it again with store.run()")
        if self._thread is None:
            self._start()
        if self._error and not flushing:
            error, self._error = self._error, None
            raise error

    def add(self, *change: Any) -> None:
        """Queue a change, given as a method of `Changes` and its arguments."""
        self.check_usable()
        self._queue.append(change)
        if self.is_closed:
            self.save()  # It was closed just now, by another thread or a signal handler.
        elif len(self._queue) > _LONGEST_QUEUE:
            with self._holding():
                pass  # Taking the lock empties the queue.

    @contextmanager
    def known(self) -> Iterator[tuple[RunState, list[Changes]]]:
        """Yield the state as last polled, and this publisher's changes that it lacks, in order."""
        self.check_usable()
        with self._holding():
            state = self.log.state
            if self._sent and not state.includes(self._id, self._sent.turn):
                yield state, [self._sent, self._buffer]
            else:
                yield state, [self._buffer]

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
                self._merge_metric_files()
            return was_sent

    def sync(self) -> None:
        """Publish and poll. A publication polls by itself."""
        if not self.save():
            self.log.poll()

    def close(self) -> None:
        if not self.is_closed:
            self.save()
            self.is_closed = True
            self.save()  # Other threads may have added more meanwhile.
            self._stopping.set()
            if self._thread and self._thread is not threading.current_thread():
                self._thread.join()
            lifetime.forget(self)

    def abandon(self) -> None:
        """Let the thread publish the rest and end, once the `Run` has been garbage-collected."""
        self._stopping.set()

    def _work(self) -> None:
        while not self.is_closed:
            is_last = self._stopping.wait(_PAUSE)
            try:
                if is_last:
                    self.close()
                else:
                    self.sync()
            except Exception as error:  # noqa: BLE001 (the next call raises it, or the exit logs it)
                self._error = error
                if is_last:
                    return

    def _start(self) -> None:
        with self._holding():
            if self._thread is None:
                # The id is drawn only now, since a fork copies an untracked publisher as it is.
                self._id = uuid.uuid4().hex[:16]
                lifetime.track(self)
                self._thread = threading.Thread(target=self._work, name="expstore-run", daemon=True)
                self._thread.start()

    @contextmanager
    def _holding(self) -> Iterator[None]:
        """Hold the lock, with the queue moved into the buffer."""
        with uninterrupted(), self._lock:
            for _ in range(len(self._queue)):
                method, *arguments = self._queue.popleft()
                method(self._buffer, *arguments)
            yield

    def _send(self) -> bool:
        """Publish `_sent`, if there is one, and say whether there was."""
        sent = self._sent
        if sent is None:
            return False
        if sent.uploaded_at is None:
            sent.upload(self.log)
        publish = partial(self.log.publish, self._id, sent.turn, sent.applied_to)
        try:
            publish(sent.uploaded, sent.uploaded_at)
        except StaleUploadError:
            sent.upload(self.log)
            publish(sent.uploaded, sent.uploaded_at)
        with self._holding():
            # A signal handler may have flushed meanwhile, and left later changes there.
            if self._sent is sent:
                self._sent = None
        return True

    def _merge_metric_files(self) -> None:
        log = self.log
        started = time.time()
        mergeable = [file for file in log.state.metrics if file.path not in self._unmergeable]
        due = due_to_merge(mergeable)
        if not due:
            return
        paths = [file.path for file in due]
        try:
            table = metric_files.read(log.folder, due)
        except DamageError as error:
            # Another process may have just merged them. Even if not, training need not stop.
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
