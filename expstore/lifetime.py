"""Keeping buffered rows safe through exit and fork."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import logging
import os
import threading
from collections.abc import Callable
from typing import Protocol


class _Buffer(Protocol):
    uri: str

    def save(self) -> object: ...
    def close(self) -> None: ...
    def disown(self) -> None: ...


_open: set[_Buffer] = set()
track: Callable[[_Buffer], None] = _open.add
forget: Callable[[_Buffer], None] = _open.discard


def _at_exit(*, closing: bool) -> None:
    for buffer in list(_open):
        try:
            buffer.save()
            if closing:
                buffer.close()
        except Exception:
            forget(buffer)
            logging.getLogger("expstore").exception(
                "rows for %s were NOT stored at exit", buffer.uri
            )


def _disown_all() -> None:
    while _open:
        _open.pop().disown()


# `atexit` alone is not enough. It does not run in multiprocessing's forked workers, and by then
# thread pools refuse work, so that S3 clients can no longer resolve a host name. It is still
# needed for rows from other threads, which may write on after the first hook.
if threading.main_thread().is_alive() and not getattr(threading, "_SHUTTING_DOWN", False):
    threading._register_atexit(_at_exit, closing=False)  # type: ignore[attr-defined]
atexit.register(_at_exit, closing=True)
os.register_at_fork(after_in_child=_disown_all)
