"""A first look at a file: which container it is, and the names in it.

A *container* is how bytes hold named values, such as HDF5 or JSON. A *format* is what the names
mean. Every format recognises its files by one `Probe`, so a file is opened only once for that.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from expstore.convert import own_exports, unread
from expstore.convert.containers import chunks, hdf5, npz, text, tfrecord
from expstore.convert.containers.inert import files as pickled
from expstore.convert.containers.text_tables.delimited import Delimited
from expstore.convert.sources.files import ZIP, SourceFile

# "folder" is a dataset of many files. Its readers see every file first, before any is looked into.
# "other" is none of the rest, and its readers have only `Probe.file` to go by.
Container = Literal[
    "folder", "parquet", "hdf5", "npz", "pickle", "tfrecord", "json", "delimited", "other"
]


@dataclass(frozen=True)
class Probe:
    """What is known of a file before its format is."""

    file: SourceFile
    # Whether it is the only file of the source.
    is_alone: bool
    container: Container
    # Its columns, its arrays and their groups, or the keys of its first record.
    names: Sequence[str] = ()
    first_record: Mapping[str, Any] = field(default_factory=dict)
    # The first characters of a delimited file.
    start: str = ""
    is_own_export: bool = False
    # A pickle's names lie at any depth, so its readers look for them, under the user's names.
    rename: Mapping[str, str] = field(default_factory=dict)
    # Why it cannot be imported, if its container has no general reader and no format recognises it.
    refusal: str = "it is of no format that can be imported"


class UnknownFormatError(ValueError):
    """The file may be sound, but it is nothing that we import."""


def probe_file(file: SourceFile, rename: Mapping[str, str], *, is_alone: bool) -> Probe:
    """Tell the container from the file's content. `rename` helps to find a CSV file's header."""
    head = file.head
    unknown = Probe(file, is_alone, "other")
    # Such a file starts with a length, whose first bytes may look like another container's.
    if tfrecord.first_message(file):
        refusal = "it is a TFRecord file, but neither TensorBoard's events nor RLDS's episodes"
        return Probe(file, is_alone, "tfrecord", refusal=refusal)
    if head.startswith(b"PAR1"):
        names, described = chunks.parquet_columns(file)
        has_own_steps = "episode" in own_exports.parquet_paths(names, described)
        is_own = has_own_steps or bool(own_exports.table_of(names))
        return Probe(file, is_alone, "parquet", names, is_own_export=is_own)
    is_hdf5 = hdf5.MAGIC in (head[:8], head[512:520])
    if is_hdf5 or (head.startswith(ZIP) and not pickled.is_pickle(file)):
        with hdf5.opened(file) if is_hdf5 else npz.opened(file) as arrays:
            is_own = bool(own_exports.d4rl_paths(list(arrays)))
            paths = hdf5.names_within(arrays) if is_hdf5 else arrays
            names = list(dict.fromkeys(name for path in paths for name in path.split("/")))
        return Probe(file, is_alone, "hdf5" if is_hdf5 else "npz", names, is_own_export=is_own)
    if known := unread.recognised([file]):
        return replace(unknown, refusal=known[1])
    if pickled.is_pickle(file):
        return Probe(file, is_alone, "pickle", rename=rename)
    start = head.decode(text.encoding_of(file), "replace").lstrip()
    if not start:
        return replace(unknown, refusal="it is empty")
    # A cell may have any character, but a header has no control codes.
    if re.match("[^\r\n]*[\0-\x08]", start) or start.count("\ufffd") > len(start) / 10:
        return unknown
    if start.startswith(("{", "[")) or '}\n{"' in start:
        record = _first_record(file)
        return Probe(file, is_alone, "json", list(record), record)
    try:
        names = Delimited(file, rename).header
    except UnicodeError:
        if is_alone or file.base.lower().endswith((".csv", ".tsv")):
            raise
        return unknown
    is_own = bool(own_exports.table_of(names))
    return Probe(file, is_alone, "delimited", names, start=start, is_own_export=is_own)


def _first_record(file: SourceFile) -> dict[str, Any]:
    faults: list[str] = []
    with closing(text.records(file, lambda where, why: faults.append(why))) as records:
        first = next((record for _, _, record in records), None)
    if first is None and faults:
        raise ValueError(f"{faults[0]}; it may have been cut short")
    if not isinstance(first, dict):
        raise UnknownFormatError("it is JSON, but has no records")
    return first
