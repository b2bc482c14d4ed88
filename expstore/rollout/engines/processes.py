"""Running jobs in local worker processes.

Workers are fresh interpreters. A forked one would hang in Polars, and multiprocessing's spawned
ones run the user's script again and cannot be sent a lambda.
"""

from __future__ import annotations

import pickle
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, Literal

import cloudpickle

from expstore.errors import ArgumentError, ExpstoreError, StorageError, WorkerError, require
from expstore.support.notices import did_you_mean

# A job reports its work as counts, or as lists: reports that come close together are added up.
Job = Callable[[Callable[[Any], bool]], object]

_REPORT_SECONDS = 0.1
_START = (
    "import sys, signal; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[2:]; "
    "from expstore.rollout.engines.processes import serve; serve(int(sys.argv[1]))"
)
Engine = Literal["local", "ray"]


def check_engine(engine: str) -> None:
    if engine not in ("local", "ray"):
        hint = did_you_mean(str(engine), ("local", "ray"))
        raise ArgumentError(f"unknown engine {engine!r}; use 'local' or 'ray'{hint}")
    if engine == "ray":
        require("ray", extra="ray")


def pickled(job: Job) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))
    except (pickle.PicklingError, TypeError) as error:
        raise ArgumentError(
            f"the env and the policy must pickle to reach other workers: {error}"
        ) from error


class Reporter:
    """Adds up a job's reports, and sends them on now and then."""

    def __init__(self, send: Callable[[Any], object], seconds: float) -> None:
        self._send, self._seconds = send, seconds
        self._unreported: Any = None
        self._due = 0.0

    def add(self, done: Any) -> bool:
        """True if it was time to send."""
        if self._unreported is None:
            self._unreported = done
        else:
            self._unreported += done
        if is_due := time.monotonic() >= self._due:
            self.send()
        return is_due

    def send(self) -> None:
        unreported, self._unreported = self._unreported, None
        if unreported:
            self._send(unreported)
        self._due = time.monotonic() + self._seconds


def run_jobs(jobs: Sequence[Job], progress: Callable[[Any], object]) -> None:
    """However this ends, every worker has been told to stop, has flushed, and has exited."""
    payloads = list(map(pickled, jobs))
    workers: list[_Worker] = []
    warned: set[str] = set()
    try:
        workers.extend(_Worker(number) for number in range(len(jobs)))
        for worker, payload in zip(workers, payloads, strict=True):
            worker.send(payload)
        running = {worker.connection: worker for worker in workers}
        while running:
            for connection in wait(list(running)):
                if not running[connection].receive(progress, warned):  # type: ignore[index]
                    del running[connection]  # type: ignore[arg-type]
    finally:
        _stop(workers)


def _stop(workers: Sequence[_Worker]) -> None:
    for worker in workers:
        worker.connection.close()
    try:
        for worker in workers:
            worker.process.wait()
    finally:
        # A second Ctrl-C means that the user will not wait for the flush.
        for worker in workers:
            worker.process.kill()
            worker.process.wait()


class _Worker:
    def __init__(self, number: int) -> None:
        self._number = number
        self.connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )

    def send(self, payload: bytes) -> None:
        try:
            self.connection.send_bytes(payload)
        except OSError:
            raise self._died() from None

    def receive(self, progress: Callable[[Any], object], warned: set[str]) -> bool:
        """Handle one message. False once the job is done.

        `warned` holds what any worker has warned of, since they all tend to say the same.
        """
        try:
            kind, content = self.connection.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if kind == "progress":
            progress(content)
        elif kind == "warning" and content[0] not in warned:
            warned.add(content[0])
            warnings.warn(content[0], content[1], stacklevel=1)
        elif kind == "failed":
            error, summary, trace = content
            error = error or WorkerError(f"worker {self._number} failed: {summary}")
            error.add_note(trace)
            raise error
        return bool(kind != "done")

    def _died(self) -> WorkerError:
        return WorkerError(
            f"worker {self._number} ended early, with exit code {self.process.wait()}; "
            "what was committed before that is in the store"
        )


def serve(descriptor: int) -> None:
    """A worker's main function. It flushes and exits when its parent hangs up, or on SIGTERM."""
    connection = Connection(descriptor)
    is_terminated = False

    def send(kind: str, content: Any = None) -> None:
        with suppress(BrokenPipeError, ConnectionResetError):  # `report` sees that it hung up.
            connection.send((kind, content))

    reporter = Reporter(partial(send, "progress"), _REPORT_SECONDS)

    def report(done: Any) -> bool:
        return not (reporter.add(done) and (is_terminated or connection.poll()))

    def terminate(*_: object) -> None:
        nonlocal is_terminated
        is_terminated = True

    def forward(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        is_importable = category.__module__ in ("builtins", "expstore.errors")
        send("warning", (str(message), category if is_importable else UserWarning))

    signal.signal(signal.SIGTERM, terminate)
    warnings.showwarning = forward
    try:
        payload = connection.recv_bytes()
    except (EOFError, OSError):
        return  # Stopped before it began.
    try:
        pickle.loads(payload)(report)
    except Exception as error:  # noqa: BLE001 (the parent raises it)
        if connection.poll() and isinstance(error, StorageError):
            # The parent has its own error to raise, and would not hear that steps were lost.
            sys.exit(f"error: a worker could not store its last steps: {error}")
        reporter.send()
        own = error if isinstance(error, ExpstoreError) else None
        send("failed", (own, f"{type(error).__name__}: {error}", traceback.format_exc()))
    else:
        reporter.send()
        if is_terminated:
            sys.exit(128 + signal.SIGTERM)
        send("done")
