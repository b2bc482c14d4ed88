"""Checks for the numbers that users pass."""

from datetime import timedelta
from numbers import Integral, Real

from expstore.errors import ArgumentError


def whole_number(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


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
