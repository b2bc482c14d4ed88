"""Saving buffered rows when a multiprocessing worker is terminated.

A parent ends its daemon workers with SIGTERM as it exits, and so does `with Pool()`. That is how
the workers of `SubprocVecEnv` and `AsyncVectorEnv` end if nobody closes them. No exit hook runs.

A handler written in Python would run only when the main thread next runs Python, so a worker that
waits in native code could not be terminated any more. `faulthandler` has a native handler, which
writes to a file. Here that file is a pipe, and a thread waits at its other end. The handler is
invisible to the `signal` module, so a handler of the program's own simply takes its place.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable

_PIPE_BYTES = 2**16


class TerminationWatch:
    """While it is on, SIGTERM first calls `save`, and then ends the process as it would have."""

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._pipe: int | None = None

    def turn_on(self) -> None:
        """Start watching, if this is a multiprocessing worker that does not handle SIGTERM."""
        if not _is_worker() or _is_handled_by_the_program():
            return
        if self._pipe is None:
            reading_end, self._pipe = os.pipe()
            os.set_blocking(self._pipe, False)
            threading.Thread(
                target=self._wait, args=[reading_end], name="expstore-sigterm", daemon=True
            ).start()
        faulthandler.register(signal.SIGTERM, self._pipe, all_threads=False)

    def turn_off(self) -> None:
        """Give SIGTERM back the effect that it had before."""
        if self._pipe is not None and not _is_handled_by_the_program():
            faulthandler.unregister(signal.SIGTERM)

    def disown(self) -> None:
        """Start afresh in a forked child, where the pipe leads to the parent's thread."""
        self._pipe = None

    def _wait(self, reading_end: int) -> None:
        while os.read(reading_end, _PIPE_BYTES):
            try:
                self._save()
            finally:
                self.turn_off()
                os.kill(os.getpid(), signal.SIGTERM)


def _is_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing.process")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def _is_handled_by_the_program() -> bool:
    return signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
