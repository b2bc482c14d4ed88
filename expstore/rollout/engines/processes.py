"""Running jobs in local worker processes.

Workers are fresh interpreters. A forked one would hang in Polars, and multiprocessing's spawned
ones run the user's script again and cannot be sent a lambda.
"""

from __future__ import annotations

import pickle
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

from expstore.errors import ExpstoreError, StorageError, WorkerError
from expstore.rollout.engines.engine import Outbox, pickled
from expstore.rollout.jobs.job import Job, Report

_REPORT_SECONDS = 0.1
_WORKER_SCRIPT = (
    "import sys, signal; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[2:]; "
    "from expstore.rollout.engines.processes import serve; serve(int(sys.argv[1]))"
)


def run_in_processes(jobs: Sequence[Job], report: Report) -> None:
    """Run each job in a new process, and pass on what it reports.

    However this ends, every worker has been told to stop, has flushed, and has exited.
    """
    payloads = list(map(pickled, jobs))
    workers: list[_Worker] = []
    warned: set[str] = set()
    try:
        workers.extend(_Worker(number) for number in range(len(jobs)))
        for worker, payload in zip(workers, payloads, strict=True):
            worker.send(payload)
        running: dict[Any, _Worker] = {worker.connection: worker for worker in workers}
        while running:
            for connection in wait(list(running)):
                if not running[connection].receive(report, warned):
                    del running[connection]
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
        self.connection, workers_end = Pipe()
        with workers_end:
            command = [sys.executable, "-c", _WORKER_SCRIPT, str(workers_end.fileno()), *sys.path]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[workers_end.fileno()]
            )

    def send(self, payload: bytes) -> None:
        try:
            self.connection.send_bytes(payload)
        except OSError:
            raise self._died() from None

    def receive(self, report: Report, warned: set[str]) -> bool:
        """Handle one message, and say whether the job goes on.

        `warned` holds what any worker has warned of, since they all tend to say the same.
        """
        try:
            kind, content = self.connection.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if kind == "report":
            report(content)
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
    """Run a job in a worker. It flushes and exits when its parent hangs up, or on SIGTERM."""
    connection = Connection(descriptor)
    is_terminated = False

    def send(kind: str, content: Any = None) -> None:
        with suppress(BrokenPipeError, ConnectionResetError):  # The outbox sees the hang-up.
            connection.send((kind, content))

    def should_stop() -> bool:
        # The parent sends nothing after the job, so there is only something to read if it hung up.
        return is_terminated or connection.poll()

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
        return  # The parent hung up before it sent the job.
    outbox = Outbox(partial(send, "report"), _REPORT_SECONDS, should_stop)
    try:
        pickle.loads(payload)(outbox.report)
    except Exception as error:  # noqa: BLE001 (the parent raises it)
        if connection.poll() and isinstance(error, StorageError):
            # The parent has its own error to raise, and would not hear that steps were lost.
            sys.exit(f"error: a worker could not store its last steps: {error}")
        outbox.flush()
        # Other errors than expstore's may not survive pickling, and become a `WorkerError`.
        portable = error if isinstance(error, ExpstoreError) else None
        send("failed", (portable, f"{type(error).__name__}: {error}", traceback.format_exc()))
    else:
        outbox.flush()
        if is_terminated:
            sys.exit(128 + signal.SIGTERM)
        send("done")
