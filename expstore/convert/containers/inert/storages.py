"""Finding the bytes of tensors, which `torch.save` keeps outside its pickle.

The pickle refers to each *storage* by a persistent id. The functions here give the record of that
id the storage's `Extent` as its state.
"""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from expstore.convert.containers.inert.arrays import torch_dtype
from expstore.convert.containers.inert.unpickler import Allowance, Extent, Record, read_at, unpickle
from expstore.convert.sources.files import PIECE_BYTES, Stream
from expstore.schema.arrays import DType

# The old form begins with a pickle of this number.
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_BIG_ENDIAN = "its tensors are big-endian; load and save it with torch on this machine"


def dtype_of(storage: Any) -> DType:
    return torch_dtype(storage.arguments[0][1].name)


def from_zip(stream: Stream, allowance: Allowance) -> Any:
    """The pickle in a file of the zip form."""
    with zipfile.ZipFile(stream) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}

        def content(name: str) -> bytes:
            allowance.limit.check(members[name].file_size)
            return archive.read(members[name])

        def extent(name: str) -> Extent:
            member = members[name]
            if member.compress_type != zipfile.ZIP_STORED:
                allowance.take(member.file_size)
                return _in_memory(content(name))
            if member.CRC:
                # Only reading a member to its end checks it. PyTorch may leave the checksum 0.
                with archive.open(member) as checked:
                    while checked.read(PIECE_BYTES):
                        pass
            # A member's bytes follow its header, which ends with two texts of these lengths.
            lengths = struct.unpack("<HH", read_at(stream, member.header_offset, 26, 4))
            start = member.header_offset + 30 + sum(lengths)
            return Extent(member.file_size, partial(read_at, stream, start))

        if "byteorder" in members and content("byteorder") != b"little":
            raise ValueError(_BIG_ENDIAN)
        pickled, references = unpickle(io.BytesIO(content("data.pkl")), allowance)
        for key, storages in _by_key(references).items():
            _attach(storages, extent(f"data/{key}"))
    return pickled


def from_legacy(stream: Stream, whole: Extent, allowance: Allowance) -> Any:
    """The pickle in a file of the old form: the fourth of five, after which come the storages."""
    pickles = [unpickle(stream, allowance) for _ in range(5)]
    (system, _), (pickled, references), (keys, _) = pickles[2:]
    if not system["little_endian"]:
        raise ValueError(_BIG_ENDIAN)
    by_key = _by_key(references)
    start = stream.tell()
    for key in keys:
        storages = by_key[key if type(key) is str else ""]
        size = int.from_bytes(whole.read(start, 8), "little") * dtype_of(storages[0]).itemsize
        start += 8
        if start + size > whole.size:
            raise EOFError
        _attach(storages, Extent(size, partial(_read_from, whole.read, start)))
        start += size
    return pickled


def embedded(data: bytes | Extent, allowance: Allowance) -> Any:
    """A storage in a plain pickle, which holds it as a whole file of the old form."""
    whole = data if isinstance(data, Extent) else _in_memory(data)
    head = io.BytesIO(whole.read(0, min(whole.size, 1024)))
    return from_legacy(head, whole, Allowance(allowance.limit))


def _by_key(references: list[Record]) -> dict[str, list[Record]]:
    by_key: dict[str, list[Record]] = {}
    for reference in references:
        match reference.arguments:
            case (("storage", _, str(key), *_),):
                by_key.setdefault(key, []).append(reference)
    return by_key


def _attach(storages: Iterable[Record], extent: Extent) -> None:
    for storage in storages:
        storage.state = extent


def _in_memory(data: bytes) -> Extent:
    return Extent(len(data), partial(read_at, io.BytesIO(data), 0))


def _read_from(read: Callable[[int, int], bytes], start: int, offset: int, size: int) -> bytes:
    return read(start + offset, size)
