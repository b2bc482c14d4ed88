"""Waiting for a request's answer, but not for ever.

Clients have time limits and retries of their own, which together can take many minutes. So each
request runs apart from its caller, who gives it up when the time is over.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from expstore.storage.folders.retry import seconds_left

_Result = TypeVar("_Result")
# However little time is left, a request gets a fair chance.
_LEAST_SECONDS = 2.0
# With more time than this left, half of it is kept back for a try on another connection.
_AMPLE_SECONDS = 60.0
_MOST_SECONDS = 3600.0
_PING_SECONDS = 10.0
# A transfer that is slower than this is taken to be stuck, even if its server still answers.
_LEAST_BYTES_A_SECOND = 64 * 2**10


def seconds_for_an_answer() -> float:
    """How long a request that starts now may be silent."""
    left = seconds_left()
    return max(left, _LEAST_SECONDS) if left <= _AMPLE_SECONDS else min(left / 2, _MOST_SECONDS)


def seconds_to_move(size: int) -> float:
    """The longest that a transfer of `size` bytes may take."""
    return size / _LEAST_BYTES_A_SECOND


def answer_to(request: Future[_Result], size: int, ping: Callable[[], Future[Any]]) -> _Result:
    """The request's result, or `TimeoutError` once the time that `retrying` allows is over.

    To move `size` bytes over a slow link may rightly take longer. So a large transfer gets more
    time for as long as `ping`, which starts a tiny request to the same server, is answered.
    """
    started = time.monotonic()
    patience = seconds_for_an_answer()
    try:
        while not wait([request], patience).done:
            waited = time.monotonic() - started
            may_be_busy = waited < seconds_to_move(size)
            if not (may_be_busy and _is_answered(ping(), min(patience, _PING_SECONDS))):
                break
        if not request.done():
            raise TimeoutError(f"no answer came in {time.monotonic() - started:.0f} s")
        return request.result()
    finally:
        request.cancel()


def in_thread(action: Callable[[], _Result]) -> Future[_Result]:
    """Start a blocking call in a thread that does not keep the process from exiting."""
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:  # noqa: BLE001 (whoever waits for the future raises it)
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="expstore-request", daemon=True).start()
    except RuntimeError:
        # An interpreter that is exiting starts no more threads, and writers flush then.
        run()
    return future


def _is_answered(ping: Future[Any], seconds: float) -> bool:
    if not wait([ping], seconds).done:
        ping.cancel()
        return False
    # A file that is still being uploaded is not there yet, and to hear so is an answer.
    return isinstance(ping.exception(), FileNotFoundError | None)
