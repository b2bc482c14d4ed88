"""Checks for the numbers and options that users pass."""

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import timedelta
from numbers import Integral, Real
from typing import ParamSpec, TypeVar

from expstore.errors import ArgumentError
from expstore.support.notices import did_you_mean, warn

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_WORDS_FOR_NO = ("false", "f", "no", "n", "none", "off", "0")


def check_options(taker: str, given: Iterable[str], known: Sequence[str]) -> None:
    """Raise `ArgumentError`, with the closest known name, for an option that `taker` lacks."""
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known)
            raise ArgumentError(f"unknown option {name!r}{hint}; {taker} takes {', '.join(known)}")


def naming_typos(
    *passed_on: str,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Make a decorator that first checks a function's keywords, with `check_options`.

    `passed_on` names the options that the function takes as `**options`.
    """

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        own = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if name != "self" and parameter.kind is not parameter.VAR_KEYWORD
        ]
        known = [*own, *passed_on]

        @functools.wraps(function)
        def checked(*args: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
            check_options(function.__name__, options, known)
            return function(*args, **options)

        return checked

    return decorate


def whole_number(name: str, value: object, *, least: int = 1) -> int:
    """The argument `name` as an int. Like the checks below, it raises `ArgumentError`."""
    # This is far quicker than asking an abstract class, and samplers come here on every call.
    if type(value) is int and value >= least:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def truth(name: str, value: object) -> bool:
    """The argument as a bool. Text such as "false" is refused, since it would count as true."""
    if not (isinstance(value, Hashable) and value in (True, False)):
        raise ArgumentError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def consent(name: str, value: object) -> bool:
    """Whether the caller has allowed something that may lose data.

    Any value serves, by its truth, as released programs expect. But text that says no is a no.
    """
    if isinstance(value, str) and value.strip().lower() in _WORDS_FOR_NO:
        warn(f"{name} should be True or False; the text {value!r} is taken as False")
        return False
    return bool(value)


def fraction(name: str, value: object) -> float:
    """The argument as a float from 0 to 1."""
    if type(value) is float and 0 <= value <= 1:
        return value
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} must be a number from 0 to 1, got {value!r}")
    return float(value)


def magnitude(name: str, value: object) -> float:
    """The argument as a finite float that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{name} must be a finite number of at least 0, got {value!r}")
    return float(value)


def seconds(name: str, value: object) -> float:
    """The argument as a number of seconds above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ArgumentError(f"{name} must be a positive number of seconds, got {value!r}")
    return float(value)


def duration(name: str, value: object) -> float:
    """The argument, a timedelta or a number, as seconds. It may be zero."""
    value = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise ArgumentError(
            f"{name} must be a timedelta or seconds, and not negative; got {value!r}"
        )
    return float(value)
