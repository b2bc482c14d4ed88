"""Writing folders of Parquet files that all have one schema: plain ones, and RLlib's."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from expstore.convert.export.outgoing import Outgoing
from expstore.convert.own_exports import RLLIB_NAMES
from expstore.errors import SchemaError
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.kinds.kind import STRING
from expstore.schema.nesting import nester
from expstore.storage.shards.arrow import to_arrow
from expstore.storage.shards.parquet import described

OWN_NAMES = r"part-[0-9]{5,}\.parquet"
_FILE_BYTES = 128 * 2**20


def write_tables(tables: Iterable[pa.Table], empty: pa.Table, folder: Path) -> None:
    """At least one file, so that a glob finds the columns."""
    remaining = iter(tables)
    table: pa.Table | None = next(remaining, empty)
    for number in count():
        with (
            pa.OSFile(str(folder / f"part-{number:05}.parquet"), "wb") as file,
            pq.ParquetWriter(
                file, empty.schema, compression="zstd", use_dictionary=False
            ) as writer,
        ):
            while table is not None and file.tell() < _FILE_BYTES:
                writer.write_table(table)
                table = next(remaining, None)
        if table is None:
            return


def write_plain(steps: Outgoing, folder: Path) -> None:
    columns = [column for column in steps.columns if column.name != "has_next"]
    stored = [column for column in columns if column.name in steps.selection.schema]
    full = {column.name for column in steps.selection.without_nulls(stored)}

    def table(block: Block) -> pa.Table:
        for name in block.names_under("next_obs"):
            block.nullify(name, ~block["has_next"])
        # Hugging Face's `datasets` has no type for bytes of a fixed size, which is the dense form.
        arrays = {
            column.name: to_arrow(
                block, column, sparse=column.kind.is_packed or column.name not in full
            )
            for column in columns
        }
        return pa.table(arrays, metadata=described(columns))

    steps.note_lost_tags()
    write_tables(map(table, steps.pieces(columns)), table(Block(0)), folder)


def write_rllib(steps: Outgoing, folder: Path) -> None:
    columns = steps.without_nulls()
    roots = {column.path[0] for column in columns}
    if missing := {"obs", "action", "reward"} - roots:
        raise SchemaError(f"RLlib needs {', '.join(sorted(missing))}, which these steps lack")
    if taken := roots & set(RLLIB_NAMES.values()):
        raise SchemaError(f"column {taken.pop()!r} has one of RLlib's own names")
    nest = nester(column.path for column in columns)

    def table(block: Block) -> pa.Table:
        steps.note_repeated_obs(block)
        nested = nest({c.name: block.values.get(c.name, c.empty(0)) for c in columns})
        nested["episode"] = nested["episode"].astype(STRING)
        fields, arrays = _members({RLLIB_NAMES.get(k, k): part for k, part in nested.items()})
        return pa.Table.from_arrays(arrays, schema=pa.schema(fields))

    steps.note_lost_tags()
    write_tables(map(table, steps.pieces(columns)), table(Block(0)), folder)


def _members(parts: Mapping[str, Any]) -> tuple[list[pa.Field], list[pa.Array]]:
    fields, arrays = [], []
    for name, part in parts.items():
        metadata = None
        if isinstance(part, dict | tuple):
            named = part if isinstance(part, dict) else {str(n): p for n, p in enumerate(part)}
            children, members = _members(named)
            array = pa.StructArray.from_arrays(members, fields=children)
        else:
            array, metadata = _tensor(part)
        fields.append(pa.field(name, array.type, metadata=metadata))
        arrays.append(array)
    return fields, arrays


def _tensor(values: Array) -> tuple[pa.Array, dict[str, str] | None]:
    """Ray Data gives back arrays of the right shape only for its own extension type."""
    is_text = values.dtype.kind == "T"
    flat = pa.array(values.ravel().tolist(), pa.string()) if is_text else pa.array(values.ravel())
    if values.ndim == 1:
        return flat, None
    offsets = np.arange(len(values) + 1) * math.prod(values.shape[1:])
    return pa.LargeListArray.from_arrays(offsets, flat), {
        "ARROW:extension:name": "ray.data.arrow_tensor_v2",
        "ARROW:extension:metadata": json.dumps(values.shape[1:]),
    }
