"""How RLlib packs values: LZ4 frames of pickles in base64, and msgpack with NumPy arrays."""

from __future__ import annotations

import binascii
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from expstore.convert.containers.inert.arrays import plain_dtype
from expstore.convert.formats.rllib import pickles
from expstore.convert.sources.files import PIECE_BYTES, Limit
from expstore.errors import require

# How the magic number of an LZ4 frame begins in base64.
_FRAME_START = "BCJNG"
# The flag in a frame's header that says that its unpacked size follows.
_HAS_SIZE = 0x08


def is_packed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_FRAME_START)


def unpack(text: str, limit: Limit) -> Any:
    """The array or the nested arrays in a packed cell. No code in it is run."""
    data = _decompress(binascii.a2b_base64(text), limit)
    return pickles.load(data, limit) if data.startswith(b"\x80") else _old_tensor(data)


def _decompress(frame: bytes, limit: Limit) -> bytes:
    if frame[4] & _HAS_SIZE:
        size = int.from_bytes(frame[6:14], "little")
        limit.check(size)
        return bytes(pa.decompress(frame, size, "lz4", asbytes=True))
    data = bytearray()
    stream = pa.CompressedInputStream(pa.BufferReader(frame), "lz4")
    while piece := stream.read(PIECE_BYTES):
        data += piece
        limit.check(len(data))
    return bytes(data)


def _old_tensor(data: bytes) -> Any:
    """Until 2020 Ray used `pyarrow.serialize`: counts, an Arrow stream, then aligned tensors."""
    if sum(np.frombuffer(data, "<i4", 3)) == 1:
        buffer = pa.py_buffer(data)
        for offset in range(16, min(len(data), 2**14), 8):
            with suppress(pa.ArrowException, OSError, EOFError):
                if pa.ipc.read_message(buffer[offset:]).type == "tensor":
                    tensor = pa.ipc.read_tensor(pa.BufferReader(buffer[offset:]))
                    return _tensor_values(tensor, len(data))
    raise ValueError("a packed column is neither a pickle nor one array from pyarrow.serialize")


def _tensor_values(tensor: pa.Tensor, most_bytes: int) -> Any:
    array = tensor.to_numpy()
    if not tensor.is_contiguous or array.nbytes > most_bytes:
        raise ValueError("a packed array is larger than its data")
    return array


def unpack_state(data: bytes) -> Any:
    """The state of an episode, as RLlib's new API stack saves it."""
    msgpack = require("msgpack", extra="convert")
    try:
        return msgpack.unpackb(data, object_hook=_as_array, strict_map_key=False)
    except msgpack.UnpackException as error:
        raise ValueError(f"an episode is not valid msgpack: {error!r}") from error


def _as_array(value: dict[Any, Any]) -> Any:
    if b"nd" not in value:
        return value
    if value.get(b"kind") in (b"O", b"V"):
        raise ValueError("an episode holds an array of objects or records, which is not loaded")
    array = np.frombuffer(value[b"data"], plain_dtype(value[b"type"]))
    return array.reshape(value[b"shape"]) if value[b"nd"] else array[0]
