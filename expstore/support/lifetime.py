"""Keeping buffered rows safe through exit, fork and the termination of a worker."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import logging
import os
import threading
from typing import Protocol

from expstore.errors import ExpstoreWarning
from expstore.support.termination import TerminationWatch


class _Buffer(Protocol):
    """A writer or a run. `disown` tells it that it is in a forked child, and must not save."""

    uri: str

    def save(self) -> object: ...
    def close(self) -> None: ...
    def disown(self) -> None: ...


_open_buffers: set[_Buffer] = set()
_termination = TerminationWatch(lambda: _at_exit(closing=False))


def track(buffer: _Buffer) -> None:
    """Save this buffer when the process ends, unless it is forgotten first."""
    _open_buffers.add(buffer)
    _watch_while_any_is_open()


def forget(buffer: _Buffer) -> None:
    """Leave a closed buffer alone when the process ends."""
    _open_buffers.discard(buffer)
    _watch_while_any_is_open()


def _watch_while_any_is_open() -> None:
    if not _open_buffers:
        _termination.turn_off()
    # Another thread may have opened one just now.
    if _open_buffers:
        _termination.turn_on()


def _at_exit(*, closing: bool) -> None:
    for buffer in list(_open_buffers):
        try:
            buffer.save()
            if closing:
                buffer.close()
        except ExpstoreWarning as warning:
            # The program has made warnings errors, but its rows are stored.
            logging.getLogger("expstore").warning("%s", warning)
        except Exception:
            forget(buffer)
            logging.getLogger("expstore").exception(
                "rows for %s were NOT stored at exit", buffer.uri
            )


def _disown_all() -> None:
    _termination.disown()
    while _open_buffers:
        _open_buffers.pop().disown()


# `atexit` alone is not enough. It does not run in multiprocessing's forked workers, and by then
# thread pools refuse work, so that S3 clients can no longer resolve a host name. It is still
# needed for rows from other threads, which may write on after the first hook.
if threading.main_thread().is_alive() and not getattr(threading, "_SHUTTING_DOWN", False):
    threading._register_atexit(_at_exit, closing=False)  # type: ignore[attr-defined]
atexit.register(_at_exit, closing=True)
# The watch is off during a fork, or a signal for the child could end its parent.
os.register_at_fork(
    before=_termination.turn_off,
    after_in_parent=_watch_while_any_is_open,
    after_in_child=_disown_all,
)
