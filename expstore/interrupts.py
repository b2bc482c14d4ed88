"""Keeping signal handlers out of the few moments in which they would lose or repeat rows."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HELD = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, and handlers that may flush or exit, while rows change buffers."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[tuple[int, Any]] = []
    handlers = {number: signal.getsignal(number) for number in _HELD}
    held: dict[int, Any] = {number: h for number, h in handlers.items() if callable(h)}
    try:
        for number in held:
            signal.signal(number, lambda *arguments: caught.append(arguments))
        yield
    finally:
        for number, handler in held.items():
            signal.signal(number, handler)
        for number, frame in caught:
            held[number](number, frame)
