"""Checks for the numbers that users pass."""

import math
from datetime import timedelta
from numbers import Integral, Real

from expstore.errors import ArgumentError


def whole_number(name: str, value: object, *, least: int = 1) -> int:
    if type(value) is int and value >= least:
        return value  # Far quicker than asking an abstract class, and samplers ask on every call.
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def fraction(name: str, value: object) -> float:
    if type(value) is float and 0 <= value <= 1:
        return value
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} must be a number from 0 to 1, got {value!r}")
    return float(value)


def magnitude(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{name} must be a finite number of at least 0, got {value!r}")
    return float(value)


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ArgumentError(f"{name} must be a positive number of seconds, got {value!r}")
    return float(value)


def duration(name: str, value: object) -> float:
    """In seconds. It may be zero."""
    value = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise ArgumentError(
            f"{name} must be a timedelta or seconds, and not negative; got {value!r}"
        )
    return float(value)
