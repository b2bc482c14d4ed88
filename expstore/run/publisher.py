"""Publishing a process's changes to a run, and polling for the others', about once a second."""

from __future__ import annotations

import threading
import time
import uuid
from functools import partial

from expstore.errors import DamageError, StaleUploadError, UsageError
from expstore.interrupts import uninterrupted
from expstore.run.changes import Changes
from expstore.storage import metric_files
from expstore.storage.commit import persist
from expstore.storage.documents import Document
from expstore.storage.run_log import RunLog, RunState
from expstore.writer import lifetime

_PAUSE = 1.0


class Publisher:
    """Callers change `buffer` while they hold `lock`, which is never held across a request."""

    def __init__(self, log: RunLog) -> None:
        self.log, self.uri = log, log.folder.locate(log.directory)
        self.is_closed = False
        self.disown()

    def disown(self) -> None:
        """Start afresh, as a forked child must: what was buffered is its parent's to publish."""
        self.lock, self._publishing = threading.RLock(), threading.RLock()
        self.buffer, self._id, self._turn = Changes(), uuid.uuid4().hex[:16], 0
        # These have `_turn`, and may or may not have landed.
        self._sent: Changes | None = None
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()

    def admit(self, *, flushing: bool = False) -> None:
        """Call this with the lock held, before each use. A flush finds its own errors."""
        if self.is_closed:
            raise UsageError(f"run {self.log.name!r} is closed; get it again with store.run()")
        if self._thread is None:
            lifetime.track(self)
            self._thread = threading.Thread(target=self._work, name="expstore-run", daemon=True)
            self._thread.start()
        if self._error and not flushing:
            error, self._error = self._error, None
            raise error

    def view(self) -> tuple[RunState, list[Changes]]:
        """The last poll, and the changes that it lacks. Call this with the lock held."""
        state, sent = self.log.state, self._sent
        is_missing = not state.includes(self._id, self._turn)
        return state, [sent, self.buffer] if sent and is_missing else [self.buffer]

    def save(self) -> bool:
        """Publish all that is buffered, and say whether there was anything."""
        with self._publishing:
            was_sent = self._send()
            with uninterrupted(), self.lock:
                if self.buffer:
                    self._sent, self.buffer, self._turn = self.buffer, Changes(), self._turn + 1
            was_sent |= self._send()
            self._error = None
            if was_sent:
                self._merge()
            return was_sent

    def sync(self) -> None:
        if not self.save():
            persist(self.log.poll, time.monotonic() + self.log.timeout)

    def close(self) -> None:
        if not self.is_closed:
            self.save()
            with self.lock:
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

    def _send(self) -> bool:
        sent, log = self._sent, self.log
        if sent is None:
            return False
        if sent.uploaded_at is None:
            persist(partial(sent.upload, log), time.monotonic() + log.timeout)
        try:
            log.publish(self._id, self._turn, sent.applied_to, sent.uploaded, sent.uploaded_at)
        except StaleUploadError:
            persist(partial(sent.upload, log), time.monotonic() + log.timeout)
            log.publish(self._id, self._turn, sent.applied_to, sent.uploaded, sent.uploaded_at)
        with self.lock:
            self._sent = None
        return True

    def _merge(self) -> None:
        log, started = self.log, time.time()
        due = metric_files.due_to_merge(log.state.metrics)
        if not due:
            return
        paths, deadline = [file.path for file in due], time.monotonic() + log.timeout
        try:
            table = persist(partial(metric_files.read, log.folder, due), deadline)
        except DamageError:
            if set(paths) <= {file.path for file in log.poll().metrics}:
                raise
            return  # Another process has merged them.
        [upload] = metric_files.encode(table, log.directory)
        record = persist(partial(upload.store, log.folder), deadline)

        def replace(state: RunState) -> Document:
            records, held = state.document["metrics"], [file.path for file in state.metrics]
            first = held.index(paths[0]) if paths[0] in held else len(held)
            if held[first : first + len(paths)] != paths:
                return {}
            merged = record | {"first": records[first]["first"]}
            return {"metrics": [*records[:first], merged, *records[first + len(paths) :]]}

        self._turn += 1
        log.publish(self._id, self._turn, replace, [record], started)
