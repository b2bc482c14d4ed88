"""Parquet files of episode rows, and the one table that they add up to.

A commit holds a row for each episode that it continues, so the longest row is the current one.
Files keep tags in the types they were given; only the final table widens them. That makes the
result independent of how rows were grouped into files.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from expstore.schema.episodes import BUILT_IN, WIDENING
from expstore.storage.files import File, Upload
from expstore.storage.folder import Folder
from expstore.storage.parquet import open_parquet, parquet_damage

_WIDTH = {kind: width for width, kind in enumerate(WIDENING.values())}
_NEVER_NULL = ("episode", "episode_length", "outcome", "_has_steps")


def encode(tables: Sequence[pa.Table], directory: str = "episodes") -> list[Upload]:
    """As few files as the tags' types allow."""
    groups: list[tuple[dict[str, pa.DataType], list[pa.Table]]] = []
    for table in tables:
        types = _types(table)
        for known, group in groups:
            if all(known.get(name, kind) == kind for name, kind in types.items()):
                known.update(types)
                group.append(table)
                break
        else:
            groups.append((types, [table]))

    uploads = []
    for _, group in groups:
        merged, sink = _current(group), pa.BufferOutputStream()
        pq.write_table(merged, sink, compression="zstd", write_statistics=False, store_schema=False)
        uploads.append(Upload.of(sink.getvalue().to_pybytes(), directory, "parquet", len(merged)))
    return uploads


def read(folder: Folder, file: File) -> pa.Table:
    data = file.read(folder)
    with parquet_damage(folder.locate(file.path)):
        table = open_parquet(pa.BufferReader(data), file.rows).read(use_threads=False)
        table.validate(full=True)
        types = _types(table)
        if len(types) != table.num_columns or any(table[name].null_count for name in _NEVER_NULL):
            raise ValueError("a column is repeated, or has nulls that it may not")
        for name, kind in (_types(BUILT_IN.empty_table()) | types).items():
            allowed = [BUILT_IN.field(name).type] if name in BUILT_IN.names else _WIDTH
            if name not in types or (kind not in allowed and not _is_unknown(name)):
                raise ValueError(f"column {name!r} is missing or has a wrong type")
    return table


def resolve(tables: Sequence[pa.Table]) -> pa.Table:
    """The episodes table: built-in columns, then tags, then infos."""
    widest: dict[str, pa.DataType] = {}
    for table in tables:
        for name, kind in _types(table).items():
            if name not in BUILT_IN.names and not _is_unknown(name):
                widest[name] = max(kind, widest.get(name, kind), key=_WIDTH.__getitem__)

    def widened(table: pa.Table) -> pa.Table:
        for position, (name, kind) in enumerate(_types(table).items()):
            if widest.get(name, kind) != kind:
                table = table.set_column(position, name, table[name].cast(widest[name], safe=False))
        return table

    order = BUILT_IN.names + sorted(widest, key=lambda name: (name.startswith("info/"), name))
    return _current([BUILT_IN.empty_table(), *map(widened, tables)]).select(order)


def _current(tables: Sequence[pa.Table]) -> pa.Table:
    """The longest row of each episode, ordered by id."""
    table = pa.concat_tables(tables, promote_options="default")
    episode = table["episode"].to_numpy()
    if (episode[1:] > episode[:-1]).all():
        return table
    order = np.lexsort((table["episode_length"].to_numpy(), episode))
    return table.take(order[np.append(np.diff(episode[order]) != 0, True)])


def _types(table: pa.Table) -> dict[str, pa.DataType]:
    return dict(zip(table.schema.names, table.schema.types, strict=True))


def _is_unknown(name: str) -> bool:
    """Later formats may add columns whose names start with an underscore."""
    return name.startswith("_") and name not in BUILT_IN.names
