"""TFRecord files, which TensorBoard's logs and TensorFlow's datasets are.

A record is its length, a checksum of that, a protobuf message, and a checksum of the message.
"""

import struct
from collections.abc import Callable, Generator, Iterator
from functools import cache
from typing import Any

from expstore.convert.containers.protobuf import message_class
from expstore.convert.containers.text import Skip
from expstore.convert.sources.files import PIECE_BYTES, SourceFile
from expstore.errors import require

_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
HEADER_BYTES = _LENGTH.size + _CHECKSUM.size
# These are the first bytes of a message whose first field is a double, or another message.
EVENT, EXAMPLE = b"\x09", b"\x0a"
# A short pickle may have the same form.
_FRAMED_PICKLES = (b"\x80\x04\x95", b"\x80\x05\x95")


def first_message(file: SourceFile) -> bytes:
    """How the file's first message starts, or nothing if it is no file of events or examples.

    This needs no library, so it goes by the form of the first bytes and not by their checksum.
    """
    head = file.head
    message = head[HEADER_BYTES:]
    has_length = any(head[:4]) and not any(head[4 : _LENGTH.size])
    is_tfrecord = has_length and message.startswith((EVENT, EXAMPLE))
    return message if is_tfrecord and not head.startswith(_FRAMED_PICKLES) else b""


def require_libraries() -> None:
    """Raise `MissingExtraError` unless such files can be read."""
    _crc32c()
    require("google.protobuf", extra="convert")


def messages(file: SourceFile, kind: str, skip: Skip) -> Generator[tuple[int, Any]]:
    """Each record's number, from 1, and its message of this kind. Bad records go to `skip`."""
    parse = message_class(kind).FromString
    decode_error = require("google.protobuf.message", extra="convert").DecodeError
    for number, data in _records(file, skip):
        try:
            yield number, parse(data)
        except decode_error:
            skip(place_of(file, number), f"it is no protobuf message of the kind {kind}")


def place_of(file: SourceFile, number: int) -> str:
    """What a warning or an error calls a record."""
    return f"{file.location}, record {number}"


def as_record(message: Any) -> bytes:
    """The bytes that stand for a message in a file."""
    data = message.SerializeToString()
    length = _LENGTH.pack(len(data))
    return b"".join([length, _checksum(length), data, _checksum(data)])


def _records(file: SourceFile, skip: Skip) -> Iterator[tuple[int, bytes]]:
    number = position = reported = 0
    with file.open() as stream:
        while header := stream.read(HEADER_BYTES):
            number += 1
            if len(header) < HEADER_BYTES:
                skip(place_of(file, number), "it is cut short")
                return
            if _checksum(header[: _LENGTH.size]) != header[_LENGTH.size :]:
                reason = f"its length is damaged, so all from byte {position:,} on is lost"
                skip(place_of(file, number), reason)
                return
            (length,) = _LENGTH.unpack_from(header)
            file.limit.check(length)
            data = stream.read(length)
            checksum = stream.read(_CHECKSUM.size)
            if len(data) < length or len(checksum) < _CHECKSUM.size:
                skip(place_of(file, number), "it is cut short")
                return
            if _checksum(data) == checksum:
                yield number, data
            else:
                skip(place_of(file, number), "it does not match its checksum")
            position += HEADER_BYTES + length + _CHECKSUM.size
            if position - reported >= PIECE_BYTES:
                file.reached(position)
                reported = position


def _checksum(data: bytes) -> bytes:
    """A CRC-32C, rotated and offset as the format demands."""
    crc = _crc32c()(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _crc32c() -> Callable[[bytes], int]:
    function: Callable[[bytes], int] = require("google_crc32c", extra="convert").value
    return function
