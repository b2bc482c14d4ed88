"""A lock that Ctrl-C cannot leave held."""

import _thread
import sys
import threading


def reentrant_lock() -> threading.RLock:
    """Like `threading.RLock()`, for a lock that the user's thread takes in a `with` statement."""
    return _UndoingLock() if sys.version_info[:2] == (3, 14) else threading.RLock()


class _UndoingLock(_thread.RLock):  # type: ignore[misc]
    """A lock that is released again if a signal handler raises just as it is taken.

    Python 3.14 may run a handler after an `__enter__` that is written in C, but before the `with`
    statement guards its body. It runs none after one that is written in Python.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        depth = self._recursion_count()  # type: ignore[attr-defined]
        try:
            return self.acquire()
        except BaseException:
            if self._recursion_count() > depth:  # type: ignore[attr-defined]
                self.release()
            raise
