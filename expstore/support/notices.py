"""Telling the user what was left out, or what looks like a mistake."""

import sys
import warnings
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from types import FrameType

from expstore.errors import ExpstoreWarning

# The last three may come between the user's frame and ours, as in `with record(...)`.
_LIBRARY_PACKAGES = ("expstore", "contextlib", "functools", "gymnasium")
_MOST_NAMES = 8


def warn(message: str) -> None:
    """Issue an `ExpstoreWarning` that points at the user's line, however deep this call is.

    Python shows the same message from the same line once. What is called in a loop should still
    remember that it has warned, since a program may ask to see every warning.
    """
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARY_PACKAGES:
        level += 1
        frame = frame.f_back
    warnings.warn(message, ExpstoreWarning, stacklevel=level)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The words " (did you mean 'x'?)" to follow a misspelt name, or none if nothing is close."""
    close = get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f" (did you mean {close[0]!r}?)" if close else ""


def listed(names: Iterable[str | int]) -> str:
    """The names in quotes, for a message. Of a long list only the first few are given."""
    quoted = [repr(name) for name in names]
    more = len(quoted) - _MOST_NAMES
    return ", ".join(quoted[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


class Advice(str):
    """A note on an exception that says what to do. Unlike other notes, commands print it too."""


def advice_on(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", ()) if isinstance(note, Advice)]


def first_few(items: Sequence[object], most: int) -> str:
    """The first items, without quotes and between commas. Dots stand for any others."""
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")
