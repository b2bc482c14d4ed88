"""Strict JSON, and typed access to documents that may come from anywhere."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from expstore.errors import DamageError, ExpstoreError, SchemaError
from expstore.schema.limits import MAX_DOCUMENT_BYTES

Document = dict[str, Any]
_Kind = TypeVar("_Kind")

_TRAILER = re.compile(rb',"sha256":"(.{64})"}\n', re.DOTALL)
_TRAILER_BYTES = 78


def encode(document: Document) -> bytes:
    """With a last member that is the checksum of the bytes before it."""
    body = json.dumps(document, allow_nan=False, separators=(",", ":")).encode()[:-1]
    data = b'%s,"sha256":"%s"}\n' % (body, checksum(body).encode())
    if len(data) > MAX_DOCUMENT_BYTES:
        raise SchemaError(f"a log entry holds at most {MAX_DOCUMENT_BYTES:,} bytes")
    return data


def decode(data: bytes) -> Document:
    if len(data) > MAX_DOCUMENT_BYTES:
        raise ValueError(f"it is larger than {MAX_DOCUMENT_BYTES:,} bytes")
    trailer = _TRAILER.fullmatch(data[-_TRAILER_BYTES:])
    if trailer and trailer[1] != checksum(data[:-_TRAILER_BYTES]).encode():
        raise ValueError("its checksum differs from its contents'")
    return typed(json.loads(data), dict, "the document")


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def typed(value: object, kind: type[_Kind], name: str) -> _Kind:
    if type(value) is not kind:
        raise ValueError(f"{name} is not of type {kind.__name__}")
    return value


def member(document: Document, key: str, kind: type[_Kind], default: _Kind | None = None) -> _Kind:
    """A member of this type, which must be there unless it has a default."""
    return typed(document.get(key, default), kind, repr(key))


def strings(document: Document, key: str) -> list[str]:
    return [typed(item, str, f"an item of {key!r}") for item in member(document, key, list, [])]


def count(value: object, name: str) -> int:
    number = typed(value, int, name)
    if not 0 <= number < 2**63:
        raise ValueError(f"{name} is out of range")
    return number


@contextmanager
def as_damage(location: str) -> Iterator[None]:
    """Report whatever a parser makes of bad bytes as damage to this file."""
    try:
        yield
    except SchemaError as error:
        raise DamageError(f"{location} is damaged: {error}") from error
    except ExpstoreError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        RecursionError,
        MemoryError,
    ) as error:
        raise DamageError(f"{location} is damaged: {error}") from error
