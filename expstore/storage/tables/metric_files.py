"""Parquet files of metrics. A run's are merged as they pile up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expstore.schema.episodes import TIMESTAMP
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.parallel import fetch_ahead
from expstore.storage.log.state import State
from expstore.storage.records.files import File, Upload
from expstore.storage.runs.run_log import RunLog, RunState
from expstore.storage.shards.decoding import decoding
from expstore.storage.shards.parquet import check_names, encode_table, open_whole

METRICS = pa.schema(
    {
        "run": pa.string(),
        "group": pa.string(),
        "name": pa.string(),
        "step": pa.int64(),
        "time": TIMESTAMP,
        "value": pa.float64(),
        "values": pa.list_(pa.float64()),
    }
)
# A file is full with this many scalars and elements of arrays.
_MOST_NUMBERS = 2**20
_FEWEST_MERGED = 4


def encode(table: pa.Table, directory: str) -> Iterator[Upload]:
    numbers = 1 + pc.list_value_length(table["values"]).fill_null(0).to_numpy()
    _, starts = np.unique((np.cumsum(numbers) - numbers) // _MOST_NUMBERS, return_index=True)
    for start, part in zip(starts, np.split(numbers, starts[1:]), strict=False):
        data = encode_table(table.slice(start, len(part)))
        yield Upload.of(data, directory, "parquet", len(part), numbers=int(part.sum()))


def read(folder: Folder, files: Sequence[File]) -> pa.Table:
    tables = fetch_ahead(partial(_read, folder), files, overlap=folder.is_remote)
    return pa.concat_tables([METRICS.empty_table(), *tables])


def _read(folder: Folder, file: File) -> pa.Table:
    data = file.read(folder)
    with decoding(folder.locate(file.path)):
        table = open_whole(data, file.rows).read(METRICS.names, use_threads=False)
        check_names(table.column_names, METRICS.names)
        table = table.cast(METRICS)
        table.validate(full=True)
    return table


def read_since(folder: Folder, first: int, state: RunState) -> tuple[pa.Table, int]:
    """A run's rows from number `first` on, and the number of the next."""
    files = [file for file in state.metrics if file.document["first"] + file.rows > first]
    skipped = max(0, first - files[0].document["first"]) if files else 0
    return read(folder, files).slice(skipped), state.logged


def read_all(state: State) -> pa.Table:
    """What was imported up to this version, and what runs have published up to now."""
    folder = state.log.folder

    def of_run(log: RunLog) -> pa.Table:
        return log.read(lambda run: read(folder, run.metrics))

    tables = fetch_ahead(of_run, RunLog.all(folder, state.log.timeout), overlap=folder.is_remote)
    return pa.concat_tables([read(folder, state.imported_metrics), *tables])


def due_to_merge(files: Sequence[File]) -> Sequence[File]:
    """The newest files, from the oldest one that those after it have outgrown.

    Sizes then fall off geometrically, so files are few, and a row is rewritten only a few times.
    """
    due, later = len(files), 0
    for position in reversed(range(len(files))):
        record = files[position].document
        ends_at = record["first"] + record["rows"]
        follows = position + 1 == len(files) or ends_at == files[position + 1].document["first"]
        if not follows or later + record["numbers"] > _MOST_NUMBERS:
            break
        if record["numbers"] <= later and len(files) - position >= _FEWEST_MERGED:
            due = position
        later += record["numbers"]
    return files[due:]
