"""How a command ends on Ctrl-C or SIGTERM."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class Stopped(BaseException):
    """A signal arrived. It is raised as an exception, so that writers flush on the way out."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.advice: str | None = None

    def __str__(self) -> str:
        cause = f"by {signal.Signals(self.number).name}"
        return f"{cause}; {self.advice}" if self.advice else cause


def stop_on_signals() -> None:
    """From now on, Ctrl-C and SIGTERM raise `Stopped`."""
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """If the command is stopped within this block, its last line also says this."""
    try:
        yield
    except Stopped as stopped:
        stopped.advice = advice
        raise


def _stop(number: int, frame: object) -> NoReturn:
    raise Stopped(number)
