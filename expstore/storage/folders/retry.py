"""Trying again while storage fails in a way that may pass, or after losing to another writer."""

import logging
import math
import random
import time
from collections.abc import Callable
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

from expstore.errors import UnreachableError

_Result = TypeVar("_Result")
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
# A slower request than this does not make writers wait any longer for each other.
LONGEST_ROUND_TRIP = 0.25
# An outage is logged once it has lasted this long, so that a waiting user knows why.
_SECONDS_BEFORE_NOTICE = 5.0
# Many threads meet the same outage, and one line a minute is enough for all of them.
_SECONDS_BETWEEN_NOTICES = 60.0
_last_notice = -math.inf
# The `random` module's shared generator belongs to the user's experiment, so it is left alone.
jitter = random.SystemRandom()
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
_unwanted: ContextVar[Event | None] = ContextVar("unwanted", default=None)


def retrying(action: Callable[[], _Result], timeout: float) -> _Result:
    """Repeat an action for up to `timeout` seconds while it raises `UnreachableError`.

    The action must be harmless to repeat, since a try that failed may still have had its effect.
    A call inside another one ends no later than the outer one.
    """
    started = time.monotonic()
    token = _deadline.set(min(started + timeout, _deadline.get()))
    pause = _FIRST_PAUSE
    first_error = None
    try:
        while True:
            try:
                return action()
            except UnreachableError as error:
                # The last try is often cut short, and would only say that no answer came.
                first_error = first_error or error
                if seconds_left() <= 0:
                    raise first_error from first_error.__cause__
                if time.monotonic() - started >= _SECONDS_BEFORE_NOTICE:
                    _give_notice(error)
            time.sleep(max(0.0, min(pause * jitter.uniform(0.5, 1), seconds_left())))
            pause = min(pause * 2, _LONGEST_PAUSE)
    finally:
        _deadline.reset(token)


def pause_after_loss(round_trip: float, losses: int) -> None:
    """Wait after a lost race. Each loss shortens the pause, so the longest waiter goes first."""
    time.sleep(jitter.uniform(0, 8 * min(round_trip, LONGEST_ROUND_TRIP) / losses))


def seconds_left() -> float:
    """How long the action that `retrying` is now running may still take."""
    unwanted = _unwanted.get()
    return 0.0 if unwanted and unwanted.is_set() else _deadline.get() - time.monotonic()


def give_up_when(unwanted: Event) -> None:
    """End this thread's retries once the event is set."""
    _unwanted.set(unwanted)


def _give_notice(error: UnreachableError) -> None:
    global _last_notice
    if time.monotonic() - _last_notice >= _SECONDS_BETWEEN_NOTICES:
        _last_notice = time.monotonic()
        logger = logging.getLogger("expstore")
        logger.warning("%s; trying again for up to %.0f s", error, seconds_left())
