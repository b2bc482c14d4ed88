"""A source's files as a store that the zarr library can read. Importing this needs that library."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from expstore.convert.sources.files import PIECE_BYTES, Limit, SourceFile


class FilesStore(Store):
    """Gives out an array's files by key. `codec` is the first that will decode them, if any."""

    supports_writes = False
    supports_deletes = False
    supports_listing = False

    def __init__(self, files: Mapping[str, SourceFile], codec: str | None) -> None:
        super().__init__(read_only=True)
        self._files = files
        self._codec = codec

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        file = self._files.get(key)
        if file is None:
            return None
        if byte_range is None:
            wanted = slice(None)
        elif isinstance(byte_range, RangeByteRequest):
            wanted = slice(byte_range.start, byte_range.end)
        elif isinstance(byte_range, OffsetByteRequest):
            wanted = slice(byte_range.offset, None)
        else:
            wanted = slice(-byte_range.suffix, None)
        positions = range(file.size)[wanted]
        file.limit.check(len(positions))
        with file.open() as stream:
            stream.seek(positions.start)
            data = stream.read(len(positions))
        _check_chunk(data, self._codec, file.limit)
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self._files

    def _refuse(self, *arguments: Any) -> Any:
        raise NotImplementedError("a source is neither written nor listed")

    set = delete = list = list_prefix = list_dir = _refuse  # type: ignore[assignment]


def _check_chunk(data: bytes, codec: str | None, limit: Limit) -> None:
    """The codecs unpack a chunk of any size, and Blosc reads on past the end of a short one."""
    if codec == "blosc":
        if len(data) < 16 or int.from_bytes(data[12:16], "little") > len(data):
            raise ValueError("it is cut short")
        limit.check(int.from_bytes(data[4:8], "little"))
    elif codec == "lz4":
        limit.check(int.from_bytes(data[:4], "little"))
    elif codec in ("zstd", "gzip", "zlib", "bz2"):
        # Arrow's gzip takes the header of zlib too.
        stream = pa.CompressedInputStream(pa.BufferReader(data), codec.replace("zlib", "gzip"))
        size = 0
        while piece := stream.read(PIECE_BYTES):
            size += len(piece)
            limit.check(size)
