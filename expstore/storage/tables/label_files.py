"""Parquet files of labels. `labels.py` says what they add up to."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from expstore.schema.episodes import WIDENING, is_reserved
from expstore.storage.folders.folder import Folder
from expstore.storage.paths import LABELS
from expstore.storage.records.documents import MalformedError
from expstore.storage.records.files import LabelFile, Upload, new_upload
from expstore.storage.shards.decoding import decoding
from expstore.storage.shards.parquet.files import check_names, encode_table, open_whole
from expstore.storage.tables.labels import KEYS, VERSION, tags_of

_MOST_BYTES = 64 * 2**20


def encode(tables: Iterable[pa.Table], directory: str = LABELS) -> Iterator[Upload[LabelFile]]:
    """A file for each table, or several for a large one.

    New labels lack `_version`, since their files are uploaded before the commit has a number.
    """
    for table in tables:
        # Parquet takes a byte for each bool once it is decoded, and Arrow only a bit.
        size = table.nbytes + len(table) * table.num_columns
        if size > _MOST_BYTES and len(table) > 1:
            middle = len(table) // 2
            yield from encode([table[:middle], table[middle:]], directory)
        else:
            content = [encode_table(table)]
            tags = tags_of(table)
            yield new_upload(LabelFile, content, directory, "parquet", rows=len(table), tags=tags)


def read(folder: Folder, file: LabelFile, version: int) -> pa.Table:
    """The labels in a file that the entry of this version lists.

    Raises `DamageError` unless they are what the format allows.
    """
    data = file.read(folder)
    with decoding(folder.locate(file.path)):
        table = open_whole(data, file.rows).read(use_threads=False)
        table.validate(full=True)
        if VERSION not in table.column_names:
            table = table.append_column(VERSION, pa.repeat(version, len(table)))
        tags = tags_of(table)
        check_names(table.column_names, [*KEYS, *tags])
        for key in KEYS:
            if table[key].type != pa.int64() or table[key].null_count:
                raise MalformedError(f"column {key!r} has nulls or a wrong type")
        for tag in tags:
            if is_reserved(tag) or table[tag].type not in WIDENING.values():
                raise MalformedError(f"column {tag!r} has a name or a type that no tag may have")
        if not len(table) or table["episode"].to_numpy().min() < 0:
            raise MalformedError("it has no rows, or a negative id")
    return pa.table({name: table[name] for name in [*KEYS, *tags]})
