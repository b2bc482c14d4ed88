"""The Parquet files of a dataset's frames, which hold every feature but the videos."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from expstore.convert.containers import chunks
from expstore.convert.containers.cells import DescribedCells
from expstore.convert.formats.lerobot.features import COUNTERS, TIMESTAMP
from expstore.convert.formats.lerobot.metadata import parquet_table
from expstore.convert.sources.files import SourceFile
from expstore.schema.arrays import CELLS, Array
from expstore.schema.codecs.codec import Codec
from expstore.schema.codecs.coder import BadPacketError
from expstore.schema.codecs.table import CODERS
from expstore.schema.columns import Column
from expstore.schema.nesting import Path


class Run(NamedTuple):
    """The rows of a table that are one episode's."""

    number: int
    timestamps: Array
    # This is false if `frame_index` skips or repeats.
    is_unbroken: bool
    has_one_task: bool


def runs_in(file: SourceFile, fps: float) -> list[Run]:
    """The table's episodes, in order. Raises `ValueError` if their rows are mixed."""
    table = parquet_table(file, lambda name: name in (*COUNTERS, TIMESTAMP))
    columns = {name: numbers(name, table[name]) for name in table.column_names}
    episodes = columns["episode_index"]
    starts = np.flatnonzero(np.diff(episodes, prepend=np.nan))
    if len(starts) > len(np.unique(episodes)):
        raise ValueError("its episodes' rows are mixed; sort it by episode_index and frame_index")
    runs = []
    for start, stop in pairwise([*starts, len(episodes)]):
        counted = np.arange(stop - start)
        frames = columns["frame_index"][start:stop] if "frame_index" in columns else counted
        timestamps = columns[TIMESTAMP][start:stop] if TIMESTAMP in columns else frames / fps
        is_unbroken = bool((np.diff(frames) == 1).all())
        tasks = np.unique(columns.get("task_index", episodes)[start:stop])
        runs.append(Run(int(episodes[start]), timestamps, is_unbroken, len(tasks) == 1))
    return runs


def numbers(name: str, cells: pa.ChunkedArray) -> Array:
    """A feature with one number a frame, which some tools put in a list."""
    flat = cells.combine_chunks()
    if hasattr(flat.type, "value_type"):
        flat = flat.flatten()
    values: Array = flat.to_numpy(zero_copy_only=False)
    if len(flat) != len(cells) or flat.null_count or values.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} must have one number a frame")
    return values


class Rows:
    """Hands out a table's rows in order, any number at a time."""

    def __init__(self, file: SourceFile) -> None:
        self._chunks = chunks.parquet_chunks(file)
        self._held: list[pa.Table] = []

    def take(self, count: int) -> pa.Table:
        while sum(map(len, self._held)) < count:
            self._held.append(pa.table(next(self._chunks).columns))
        table = pa.concat_tables(self._held)
        self._held = [table.slice(count)]
        return table.slice(0, count)


def is_image(arrow_type: pa.DataType) -> bool:
    """Whether a column has picture files, as Hugging Face's `datasets` embeds them."""
    return pa.types.is_struct(arrow_type) and set(arrow_type.names) == {"bytes", "path"}


def image_cells(path: Path, cells: pa.ChunkedArray, exported: Column | None) -> DescribedCells:
    """The files of an image feature. Those that are no PNG or JPEG are kept as bytes."""
    files = [image and image["bytes"] for image in cells.to_pylist()]
    first = next(filter(None, files), b"")
    return DescribedCells(exported or next(_columns_for(path, first)), files)


def _columns_for(path: Path, file: bytes) -> Iterator[Column]:
    for name in ("png", "jpeg"):
        with suppress(BadPacketError):
            yield Column(path, *CODERS[name].declared_by(file), Codec(name).with_defaults())
    yield Column(path, CELLS)
