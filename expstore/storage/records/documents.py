"""Strict JSON, and typed access to documents that may come from anywhere."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from expstore.errors import DamageError, SchemaError, StorageError, TooLargeError
from expstore.schema.limits import MAX_DOCUMENT_BYTES

Document = dict[str, Any]
_Kind = TypeVar("_Kind")

_TRAILER = re.compile(rb',"sha256":"(.{64})"}\n', re.DOTALL)
_TRAILER_BYTES = 78


class MalformedError(ValueError):
    """A parser has looked at a file's bytes, and they are not what the format allows.

    Parsers raise this on purpose and `as_damage` adds the file's name. Any other exception in a
    parser says something about the machine or about our code, and nothing about the file.
    """


def encode(document: Document) -> bytes:
    """With a last member that is the checksum of the bytes before it."""
    body = json.dumps(document, allow_nan=False, separators=(",", ":")).encode()[:-1]
    data = b'%s,"sha256":"%s"}\n' % (body, checksum(body).encode())
    if len(data) > MAX_DOCUMENT_BYTES:
        raise SchemaError(f"a log entry holds at most {MAX_DOCUMENT_BYTES:,} bytes")
    return data


def decode(data: bytes) -> Document:
    if len(data) > MAX_DOCUMENT_BYTES:
        raise MalformedError(f"it is larger than {MAX_DOCUMENT_BYTES:,} bytes")
    # Git may have changed the line's end, which the checksum does not cover.
    if data.endswith(b"\r\n"):
        data = data[:-2] + b"\n"
    trailer = _TRAILER.fullmatch(data[-_TRAILER_BYTES:])
    if trailer and trailer[1] != checksum(data[:-_TRAILER_BYTES]).encode():
        raise MalformedError("its checksum differs from its contents'")
    return typed(parse_json(data), dict, "the document")


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError as error:
        raise MalformedError(str(error)) from error


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def typed(value: object, kind: type[_Kind], name: str) -> _Kind:
    if type(value) is not kind:
        raise MalformedError(f"{name} is not of type {kind.__name__}")
    return value


def member(document: Document, key: str, kind: type[_Kind], default: _Kind | None = None) -> _Kind:
    """A member of this type, which must be there unless it has a default."""
    return typed(document.get(key, default), kind, repr(key))


def required(document: Document, key: str) -> Any:
    """A member that must be there, but may be null."""
    if key not in document:
        raise MalformedError(f"{key!r} is missing")
    return document[key]


def strings(document: Document, key: str) -> list[str]:
    return [typed(item, str, f"an item of {key!r}") for item in member(document, key, list, [])]


def count(value: object, name: str) -> int:
    integer = typed(value, int, name)
    if not 0 <= integer < 2**63:
        raise MalformedError(f"{name} is out of range")
    return integer


def real(value: object, name: str) -> float:
    """A float. JSON has no infinities, so those are written as text."""
    if not isinstance(value, int | float | str):
        raise MalformedError(f"{name} is not a number")
    try:
        return float(value)
    except (ValueError, OverflowError) as error:
        raise MalformedError(f"{name} is not a number") from error


@contextmanager
def as_damage(location: str) -> Iterator[None]:
    """Report a parser's refusal of bad bytes as damage to this file.

    `repair` gives up what is damaged, so no other exception may be taken for that.
    """
    try:
        yield
    except (MalformedError, SchemaError) as error:
        raise DamageError(f"{location} is damaged: {error}") from error
    except TooLargeError:
        raise
    except MemoryError as error:
        raise TooLargeError(
            f"there is not enough memory to decode {location} ({str(error) or 'none is left'}); "
            "raise the limits on this process's memory and threads, and try again"
        ) from error
    except RecursionError as error:
        # The file may be nested absurdly, but so may the calls that led here.
        raise StorageError(f"cannot decode {location}: {error}") from error
