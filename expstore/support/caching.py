"""A cached property that takes no lock."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

Value = TypeVar("Value")


class cached_property(Generic[Value]):  # noqa: N801 (it stands in for the one in functools)
    """A property whose value is computed on first use, and then kept in the instance.

    Before Python 3.12, `functools.cached_property` holds one lock for all instances of a class.
    A signal handler that flushes under that lock waits forever for the writer's thread, and one
    slow store holds up every other. Here, threads that ask at once may each compute the value,
    and all of them get the result of the thread that finished first.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Value: ...

    def __get__(self, instance: object, owner: type | None = None) -> Self | Value:
        if instance is None:
            return self
        # The instance's entry hides this descriptor, so later reads are plain attribute reads.
        value: Value = vars(instance).setdefault(self._name, self._compute(instance))
        return value
