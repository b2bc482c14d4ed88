"""Pictures that arrive as the bytes of PNG or JPEG files, which are checked and kept untouched."""

from typing import Any

from expstore.errors import SchemaError
from expstore.schema.arrays import Array, DType, as_cells
from expstore.schema.casting import convert
from expstore.schema.codecs.codec import Codec
from expstore.schema.codecs.coder import BadPacketError
from expstore.schema.codecs.packets import Clip, Packet
from expstore.schema.codecs.table import CODERS
from expstore.schema.columns import Column, coder_of
from expstore.schema.limits import MAX_CELL_BYTES


def declared_by(name: str, codec: Codec, data: bytes) -> tuple[DType, tuple[int, ...]]:
    """The dtype and shape of a new column whose first picture is this file."""
    _check_takes_files(name, codec)
    try:
        return CODERS[codec.name].declared_by(data)
    except BadPacketError as error:
        raise SchemaError(f"column {name!r}: expected a {codec.name} file; {error}") from error


def as_packets(column: Column, cells: Array, rounding: bool) -> Array:
    """Cells for a column with a codec, from files, packets of its own codec, or single pictures."""
    return as_cells([_as_cell(column, cell, rounding) for cell in cells])


def _as_cell(column: Column, given: Any, rounding: bool) -> Packet | Array:
    coder = coder_of(column)
    if isinstance(given, Packet) and coder.is_video:
        return given
    if isinstance(given, Packet):
        given = bytes(given)
    if not isinstance(given, bytes | bytearray | memoryview):
        return convert(column, given, rounding=rounding, leading=0).copy()
    _check_takes_files(column.name, coder.codec)
    data = bytes(given)
    # Metadata, or noise that does not compress, can make a file larger than its pixels.
    most_bytes = MAX_CELL_BYTES + column.row_bytes
    if len(data) > most_bytes:
        raise SchemaError(f"column {column.name!r} has a file of more than {most_bytes:,} bytes")
    # Only decoding all of it shows that it can be read back.
    coder.require()
    try:
        (frame,) = coder.decode([data])
        coder.paint(frame, column.empty(1)[0])
    except BadPacketError as error:
        raise SchemaError(
            f"column {column.name!r}: expected {column}, received other bytes; {error}"
        ) from error
    return Packet(Clip(coder, [data]), 0)


def _check_takes_files(name: str, codec: Codec) -> None:
    if CODERS[codec.name].is_video:
        raise SchemaError(
            f"column {name!r}: {codec.name} takes pictures as arrays, and received bytes; decode "
            "them first, or keep picture files as they are with the codec 'jpeg' or 'png'"
        )
