"""What a ring's two files share. Each ends in a *footer*: JSON, then its size and its checksum."""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from expstore.errors import ExpstoreError, StorageError

_SIZE_AND_CHECKSUM = struct.Struct("<QI")
_READ_BYTES = 2**22


def write_footer(file: BinaryIO, footer: Any) -> None:
    text = json.dumps(footer).encode()
    file.write(text + _SIZE_AND_CHECKSUM.pack(len(text), zlib.crc32(text)))


def read_footer(file: BinaryIO) -> Any:
    """The parsed JSON, or None if it is damaged."""
    end = file.seek(-_SIZE_AND_CHECKSUM.size, os.SEEK_END)
    size, checksum = _SIZE_AND_CHECKSUM.unpack(file.read())
    if not 0 < size <= end or not is_sound(file, end - size, size, checksum):
        return None
    file.seek(end - size)
    return json.loads(file.read(size))


def is_sound(file: BinaryIO, offset: int, size: int, checksum: int) -> bool:
    """Whether this part of the file has this checksum."""
    file.seek(offset)
    actual = 0
    for done in range(0, size, _READ_BYTES):
        actual = zlib.crc32(file.read(min(_READ_BYTES, size - done)), actual)
    return actual == checksum


@contextmanager
def storage_errors(verb: str, path: str) -> Iterator[None]:
    """Turn the system's errors into a `StorageError` that names the file."""
    try:
        yield
    except ExpstoreError:
        raise
    except OSError as error:
        raise StorageError(f"cannot {verb} {path}: {error.strerror}") from error
