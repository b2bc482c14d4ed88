"""JSONL shards: one step a line, strictly valid JSON, and as lossless as Parquet."""

from __future__ import annotations

import base64
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expstore.schema.block import Block
from expstore.schema.columns import STRING, Array, Column, Schema
from expstore.schema.limits import MAX_BLOCK_BYTES, MAX_ROW_BYTES
from expstore.storage.records.documents import MalformedError, parse_json
from expstore.storage.shards.arrow import spread

# Text takes many times the room of the arrays it spells, so it is handled in small pieces.
_PIECE_BYTES = 2 * 2**20
_READ_BYTES = 16 * 2**20
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float, str},
    "T": {str},
}
_NOT_FINITE = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}
_NAN_WITH_BITS = re.compile("NaN:[0-9a-fA-F]+")


class JsonlEncoder:
    def __init__(self, columns: Sequence[Column], compressed: Collection[str]) -> None:
        self._columns, self._compressed = columns, compressed
        self._sink = io.BytesIO()

    @property
    def size(self) -> int:
        return self._sink.tell()

    def add(self, block: Block) -> None:
        step = max(1, block.rows * _PIECE_BYTES // block.nbytes)
        for start in range(0, block.rows, step):
            piece = block.slice(start, start + step)
            members = [self._members(piece, c) for c in self._columns if c.name in piece.values]
            lines = _concat(
                "{", pc.binary_join_element_wise(*members, ",", null_handling="skip"), "}\n"
            )
            self._sink.write(_join(lines, len(lines), "")[0].as_buffer())

    def finish(self) -> bytes:
        return self._sink.getvalue()

    def _members(self, block: Block, column: Column) -> pa.Array:
        values = np.ascontiguousarray(block[column.name])
        if column.name in self._compressed:
            cells = _concat('"', pa.array(map(_compress, values[:, None]), pa.string()), '"')
        else:
            cells = _spell(values.reshape(-1))
            for size in reversed(column.shape):
                cells = _concat("[", _join(cells, size, ","), "]")
        members = _concat(json.dumps(column.name) + ":", cells)
        return members if block.is_full(column.name) else spread(members, block.mask(column.name))


def _concat(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _join(texts: pa.Array, size: int, separator: str) -> pa.Array:
    offsets = np.arange(0, len(texts) + 1, size, dtype=np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, texts), separator)


def _spell(values: Array) -> pa.Array:
    if values.dtype.kind == "T":
        return pa.array(map(json.dumps, values.tolist()), pa.string())
    if values.dtype.kind != "f":
        return pa.array(values).cast(pa.string())
    # Printed as float64, because JSON readers parse as float64 and must not round twice.
    finite = np.isfinite(values)
    wide = np.where(finite, values, 0).astype(np.float64)
    texts = pa.array(wide).cast(pa.string())
    # Arrow prints whole numbers as integers, which would lose the sign of -0.0.
    texts = pc.if_else(pc.match_substring_regex(texts, "[.e]"), texts, _concat(texts, ".0"))
    if finite.all():
        return texts
    patterns, which = np.unique(values[~finite].view(f"u{values.itemsize}"), return_inverse=True)
    tokens = pa.array([f'"{_token(bits, values.dtype)}"' for bits in patterns])
    return pc.replace_with_mask(texts, pa.array(~finite), tokens.take(which))


def _token(bits: Any, dtype: Any) -> str:
    for token, value in _NOT_FINITE.items():
        if bits == np.array(value, dtype).view(bits.dtype):
            return token
    return f"NaN:{int(bits):x}"


def _compress(row: Array) -> bytes:
    raw = (
        json.dumps(row.tolist()[0], ensure_ascii=False).encode()
        if row.dtype.kind == "T"
        else row.tobytes()
    )
    return base64.b64encode(pa.compress(raw, "zstd", asbytes=True))


class Lines:
    """Some lines of a shard, decoded only as far as they are asked for."""

    def __init__(self, steps: list[dict[str, Any]], compressed: Collection[str]) -> None:
        self._steps, self._compressed = steps, compressed
        self.rows = len(steps)

    def read(self, columns: Sequence[Column]) -> Block:
        block = Block(self.rows)
        for column in columns:
            name = column.name
            positions = [row for row, step in enumerate(self._steps) if step.get(name) is not None]
            if positions:
                cells = [self._steps[row][name] for row in positions]
                decode = _decompress if name in self._compressed else _parse
                block.put_at(name, decode(cells, column), positions)
        return block


def line_groups(data: bytes, schema: Schema, compressed: Collection[str]) -> Iterator[Lines]:
    columns = schema.stored.values()
    most = max(1, min(16_384, _READ_BYTES // sum(column.row_bytes for column in columns)))
    if any(column.is_string and column.name in compressed for column in columns):
        most = min(most, MAX_BLOCK_BYTES // MAX_ROW_BYTES)  # Any cell may be as large as a row.
    steps: list[dict[str, Any]] = []
    held = 0
    for line in io.BytesIO(data):
        if len(line) > MAX_BLOCK_BYTES:
            raise MalformedError(f"a line is longer than {MAX_BLOCK_BYTES:,} bytes")
        step = parse_json(line)
        if not isinstance(step, dict):
            raise MalformedError("a line is not a JSON object")
        steps.append(step)
        held += len(line)
        if len(steps) == most or held >= _READ_BYTES:
            yield Lines(steps, compressed)
            steps, held = [], 0
    if steps:
        yield Lines(steps, compressed)


def _parse(cells: list[Any], column: Column) -> Array:
    try:
        objects = np.array(cells, dtype=object)
    except ValueError as error:
        raise _misfit(column) from error
    if objects.shape != (len(cells), *column.shape):
        raise _misfit(column)
    types = set(map(type, objects.flat))
    if not types <= _JSON_TYPES[column.dtype.kind]:
        raise _misfit(column)
    if column.is_string or str not in types:
        return _cast(objects, column)

    flat = objects.reshape(-1)
    tokens = {position: cell for position, cell in enumerate(flat) if type(cell) is str}
    flat[list(tokens)] = 0.0
    values = _cast(flat, column)
    for position, token in tokens.items():
        if token in _NOT_FINITE:
            values[position] = _NOT_FINITE[token]
        elif _NAN_WITH_BITS.fullmatch(token) and int(token[4:], 16) < 256**values.itemsize:
            values.view(f"u{values.itemsize}")[position] = int(token[4:], 16)
        else:
            raise _misfit(column)
    return values.reshape(objects.shape)


def _cast(objects: Array, column: Column) -> Array:
    """Refuses numbers that are out of the dtype's range, and text that is not Unicode."""
    try:
        with np.errstate(over="raise"):
            return objects.astype(column.dtype)
    except (OverflowError, FloatingPointError, UnicodeEncodeError) as error:
        raise _misfit(column) from error


def _misfit(column: Column) -> MalformedError:
    return MalformedError(f"column {column.name!r} is not {column}")


def _decompress(cells: list[Any], column: Column) -> Array:
    limit = MAX_ROW_BYTES if column.is_string else column.row_bytes
    rows = [_inflate(_from_base64(cell), limit) for cell in cells]
    if column.is_string:
        return _parse([parse_json(row) for row in rows], column).astype(STRING, copy=False)
    if any(len(row) != limit for row in rows):
        raise _misfit(column)
    return np.frombuffer(b"".join(rows), column.dtype).reshape(len(rows), *column.shape)


def _from_base64(cell: object) -> bytes:
    if not isinstance(cell, str):
        raise MalformedError("a compressed cell is not text")
    try:
        return base64.b64decode(cell, validate=True)
    except ValueError as error:
        raise MalformedError("a compressed cell is not base64") from error


def _inflate(data: bytes, limit: int) -> bytes:
    raw = bytearray()
    with pa.CompressedInputStream(pa.BufferReader(data), "zstd") as stream:
        while part := stream.read(min(limit + 1, 2**20)):
            raw += part
            if len(raw) > limit:
                raise MalformedError(f"a cell holds more than {limit:,} bytes")
    return bytes(raw)
