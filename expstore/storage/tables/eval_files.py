"""The evals table. Its files are those of episodes, with three more columns."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expstore.schema.episodes import EPISODE_SCHEMA, HIDDEN
from expstore.storage.folders.folder import Folder
from expstore.storage.records.documents import MalformedError
from expstore.storage.records.files import File
from expstore.storage.shards.decoding import decoding
from expstore.storage.tables import episode_files

EVALS = "evals"
KEYS = pa.schema({"name": pa.string(), "index": pa.int64(), "_attempt": pa.string()})


def read(folder: Folder, file: File) -> pa.Table:
    """The rows of one file. Raises `DamageError` unless they are what the format allows."""
    table = episode_files.read(folder, file, never_null=["episode", *KEYS.names])
    with decoding(folder.locate(file.path)):
        if table.select(KEYS.names).schema.types != KEYS.types:
            raise MalformedError(f"one of {KEYS.names} has a wrong type")
    return table


def resolve(tables: Sequence[pa.Table], attempts: Collection[str]) -> pa.Table:
    """The rows of these attempts, one for each name and index, and in that order."""
    wanted = pa.array(attempts, pa.string())
    kept = [pa.schema([*EPISODE_SCHEMA, *KEYS]).empty_table()]
    for table in tables:
        table = table.filter(pc.is_in(table["_attempt"], wanted))
        # A merged file has the tags of other attempts as well.
        tags = [name for name in table.column_names if name not in kept[0].column_names]
        kept.append(table.drop_columns([n for n in tags if table[n].null_count == len(table)]))
    table = episode_files.resolve(kept).sort_by([("name", "ascending"), ("index", "ascending")])
    # Two processes may have resumed the same attempt at once.
    names = table["name"].to_numpy()
    is_first = np.ones(len(table), bool)
    is_first[1:] = (names[1:] != names[:-1]) | (np.diff(table["index"].to_numpy()) != 0)
    rest = [name for name in table.column_names if name not in (*KEYS.names, *HIDDEN)]
    return table.filter(is_first).select(["name", "index", *rest])
