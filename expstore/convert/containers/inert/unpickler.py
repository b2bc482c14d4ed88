"""Following a pickle's opcodes, with a record in place of each class and each call."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from expstore.convert.sources.files import Limit, Stream

# Bytes of this size or more stay in the file until they are needed.
LARGE_BYTES = 2**14
_LONGEST_NAME = 100
_KEY_TYPES = (str, int, float, bool, bytes, type(None))
_SIGNS_OF_DAMAGE = (
    *(pickle.UnpicklingError, LookupError, TypeError, AttributeError),
    *(OverflowError, UnicodeError),
)


class UnreadablePickleError(ValueError):
    """The pickle may be sound, but only the library that wrote it can follow it."""


@dataclass(eq=False)
class Extent:
    """Bytes that were left in a file. `read` takes an offset into them and a size."""

    size: int
    read: Callable[[int, int], bytes]


def read_at(stream: Stream, start: int, offset: int, size: int) -> bytes:
    stream.seek(start + offset)
    data = stream.read(size)
    if len(data) < size:
        raise ValueError("it is cut short")
    return data


class Record:
    """A class or function that a pickle names, or a call of it, and what the result was given."""

    __slots__ = ("arguments", "is_new", "items", "name", "pairs", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name = name
        # These are None unless it was called.
        self.arguments = arguments
        # This is true if it was made without its `__init__`, as a named tuple is.
        self.is_new = False
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: dict[Any, Any] | None = None

    def extend(self, items: Iterable[Any]) -> None:
        self.items = self.items or []
        self.items += items

    def append(self, item: Any) -> None:
        self.extend([item])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs = self.pairs or {}
        self.pairs[key] = value


class Allowance:
    """Counts the bytes that a pickle takes into memory."""

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self._held = 0

    def take(self, size: int) -> None:
        self._held += size
        if self._held > self.limit.most:
            self.limit.check(self._held)


class _CountedStream:
    def __init__(self, stream: Stream, allowance: Allowance) -> None:
        self._stream = stream
        self._allowance = allowance
        start = stream.tell()
        self.end = stream.seek(0, io.SEEK_END)
        stream.seek(start)

    def read(self, size: int) -> bytes:
        if size > self.end:
            raise EOFError
        self._allowance.take(size)
        data = self._stream.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def readline(self) -> bytes:
        line = self._stream.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        self._allowance.take(len(line))
        return line


# Unlike the unpickler in C, the one in Python lets a subclass replace what an opcode does.
class _Unpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, stream: Stream, allowance: Allowance) -> None:
        self._stream = stream
        self._counted = _CountedStream(stream, allowance)
        super().__init__(self._counted, encoding="latin1")
        self.references: list[Record] = []

    def find_class(self, module: str, name: str) -> Record:
        if module.startswith("joblib.numpy_pickle"):
            # joblib puts the bytes of its arrays between the opcodes.
            raise UnreadablePickleError(
                "it is a joblib file; load it with joblib, and save it with pickle.dump"
            )
        # One long name could otherwise be copied any number of times.
        home = (
            module[:_LONGEST_NAME]
            .replace("numpy._core", "numpy.core")
            .replace("__builtin__", "builtins")
        )
        return Record(f"{home}.{name[:_LONGEST_NAME]}")

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError(f"it names a class by the number {code}")

    def persistent_load(self, id: Any) -> Record:
        self.references.append(Record("persistent id", (id,)))
        return self.references[-1]

    def _instantiate(self, callee: Any, arguments: Any, *, is_new: bool = False) -> None:
        if type(callee) is not Record or type(arguments) not in (tuple, list):
            raise pickle.UnpicklingError("it calls what is no class or function")
        record = Record(callee.name, tuple(arguments))
        record.is_new = is_new
        self.stack.append(record)

    def _call(self, *, is_new: bool = False, has_keywords: bool = False) -> None:
        if has_keywords:
            self.stack.pop()
        arguments = self.stack.pop()
        if type(arguments) is not tuple:
            raise pickle.UnpicklingError("a call has no arguments")
        self._instantiate(self.stack.pop(), arguments, is_new=is_new)

    def _build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state

    def _bytes(self, *, width: int) -> None:
        size = int.from_bytes(self.read(width), "little")
        if size < LARGE_BYTES:
            self.stack.append(self.read(size))
            return
        start = self._stream.tell()
        if start + size > self._counted.end:
            raise EOFError
        self._stream.seek(start + size)
        self.stack.append(Extent(size, partial(read_at, self._stream, start)))

    def _set_items(self, *, is_marked: bool = True, is_new: bool = False) -> None:
        items = self.pop_mark() if is_marked else [self.stack.pop(-2), self.stack.pop()]
        if is_new:
            self.stack.append({})
        for key, value in zip(items[::2], items[1::2], strict=True):
            # Hashing nested tuples could take for ever, or overflow the stack.
            is_safe = type(key) in _KEY_TYPES or type(key) is Record
            self.stack[-1][key if is_safe else Record("builtins.tuple", (key,))] = value

    def _add_items(self) -> None:
        items = self.pop_mark()
        self.stack[-1].extend(items)

    dispatch: ClassVar[dict[int, Callable[[Any], Any]]] = {
        **pickle._Unpickler.dispatch,
        # Frames only help to read ahead, and would hide the stream's position.
        pickle.FRAME[0]: lambda self: self.read(8),
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: partial(_call, is_new=True),
        pickle.NEWOBJ_EX[0]: partial(_call, is_new=True, has_keywords=True),
        pickle.BUILD[0]: _build,
        pickle.BINBYTES[0]: partial(_bytes, width=4),
        pickle.BINBYTES8[0]: partial(_bytes, width=8),
        pickle.BYTEARRAY8[0]: partial(_bytes, width=8),
        pickle.SETITEM[0]: partial(_set_items, is_marked=False),
        pickle.SETITEMS[0]: _set_items,
        pickle.DICT[0]: partial(_set_items, is_new=True),
        # Sets become lists, so that nothing in them is hashed.
        pickle.EMPTY_SET[0]: pickle._Unpickler.dispatch[pickle.EMPTY_LIST[0]],
        pickle.ADDITEMS[0]: _add_items,
        pickle.FROZENSET[0]: pickle._Unpickler.dispatch[pickle.LIST[0]],
    }


def unpickle(stream: Stream, allowance: Allowance) -> tuple[Any, list[Record]]:
    """The next pickle of a seekable stream, and its references to what lies outside it.

    Raises `ValueError` if it is damaged, or takes more than is allowed.
    """
    unpickler = _Unpickler(stream, allowance)
    with reporting_damage():
        return unpickler.load(), unpickler.references


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Raise `ValueError` for what follows from a pickle that has one thing in place of another."""
    try:
        yield
    except EOFError as error:
        raise ValueError("its pickle is cut short") from error
    except _SIGNS_OF_DAMAGE as error:
        raise ValueError(
            f"its pickle is damaged: {type(error).__name__}: {error!s:.200}"
        ) from error
