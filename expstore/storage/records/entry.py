"""Log entries. `schemas/entry.schema.json` is their normative form."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime

from expstore.errors import UnsupportedError
from expstore.schema.columns import DTYPES, Column, dtype_name
from expstore.schema.nesting import name_of, split_key
from expstore.storage.records.checkouts import check_not_a_pointer
from expstore.storage.records.documents import (
    Document,
    MalformedError,
    as_damage,
    count,
    decode,
    member,
    required,
    strings,
    typed,
)
from expstore.storage.records.files import File

FORMAT_VERSION = 1
SHARD_FORMATS = ("parquet", "jsonl")
FILE_LISTS = ("steps", "episodes", "evals", "metrics")
# Requiring these keeps one altered key from passing as an unknown one, which would be ignored.
_REQUIRED = {
    "define": ("columns", "envs"),
    "append": ("steps", "episodes"),
    "evaluate": ("evals", "evaluations"),
    "import": (
        "columns",
        "envs",
        "steps",
        "episodes",
        "evals",
        "evaluations",
        "metrics",
        "imports",
    ),
    "delete": ("episodes",),
    "snapshot": ("snapshots",),
    "compact": ("steps", "removed"),
    "repair": ("removed", "dropped", "episodes"),
    "vacuum": ("horizon",),
    "checkpoint": ("manifest",),
}


@dataclass(frozen=True)
class Shard:
    """A file of steps."""

    file: File
    format: str
    # Ranges (first, last) that include the id of each of its episodes.
    episodes: list[tuple[int, int]]
    # How many rows have a value, for each column in the file.
    counts: dict[str, int]
    compressed: frozenset[str]
    # The version that first committed its newest rows.
    commit: int

    @staticmethod
    def parse(document: object, version: int) -> Shard:
        file = File.parse(document)
        record = file.document
        format = member(record, "format", str)
        if format not in SHARD_FORMATS:
            raise MalformedError(f"unknown shard format {format!r}")
        ranges = member(record, "episodes", list)
        return Shard(
            file=file,
            format=format,
            episodes=[_parse_range(item) for item in ranges],
            counts={name: count(n, name) for name, n in member(record, "counts", dict).items()},
            compressed=frozenset(strings(record, "compressed")),
            commit=count(record.get("commit", version), "commit"),
        )

    def is_full(self, name: str) -> bool:
        return self.counts.get(name, 0) == self.file.rows


@dataclass(frozen=True)
class Change:
    """What a version does to the list of shards: `steps` replace `removed`, or else go last."""

    version: int
    steps: list[Shard]
    removed: list[str]

    @staticmethod
    def parse(document: Document, version: int) -> Change:
        steps = [Shard.parse(item, version) for item in member(document, "steps", list, [])]
        return Change(version, steps, strings(document, "removed"))

    @property
    def document(self) -> Document:
        steps = [shard.file.document for shard in self.steps]
        return {"version": self.version, "steps": steps, "removed": self.removed}


@dataclass(frozen=True)
class Entry:
    """One commit, or a checkpoint's fold of many."""

    document: Document
    id: str
    time: datetime
    operation: str
    min_writer: int
    columns: list[Column]
    envs: dict[str, Document]
    change: Change
    episodes: list[File]
    evals: list[File]
    # For each name, the attempts that are `shown` and `pending`.
    evaluations: dict[str, Document]
    metrics: list[File]
    # What is known of each imported source, by the digest of its content.
    imports: dict[str, Document]
    dropped: list[str]
    snapshots: dict[str, int | None]
    horizon: int
    manifest: File | None

    @property
    def files(self) -> list[File]:
        manifests = [self.manifest] if self.manifest else []
        shards = (shard.file for shard in self.change.steps)
        return [*shards, *self.episodes, *self.evals, *self.metrics, *manifests]

    @staticmethod
    def parse(data: bytes, version: int, location: str) -> Entry:
        check_not_a_pointer(data, location)
        with as_damage(location):
            document = decode(data)
            min_reader = member(document, "min_reader", int)
            if min_reader > FORMAT_VERSION:
                raise UnsupportedError(
                    f"{location} needs a reader of format {min_reader}, and this expstore reads "
                    f"format {FORMAT_VERSION}; upgrade expstore"
                )
            operation = member(document, "operation", str)
            for key in _REQUIRED.get(operation, ()):
                required(document, key)
            envs, snapshots = (member(document, key, dict, {}) for key in ("envs", "snapshots"))
            return Entry(
                document=document,
                id=member(document, "id", str),
                time=_parse_time(member(document, "time", str)),
                operation=operation,
                min_writer=member(document, "min_writer", int),
                columns=[parse_column(item) for item in member(document, "columns", list, [])],
                envs={key: typed(env, dict, "an env") for key, env in envs.items()},
                change=Change.parse(document, version),
                episodes=[File.parse(item) for item in member(document, "episodes", list, [])],
                evals=[File.parse(item) for item in member(document, "evals", list, [])],
                evaluations={
                    name: _parse_evaluation(record)
                    for name, record in member(document, "evaluations", dict, {}).items()
                },
                metrics=[File.parse(item) for item in member(document, "metrics", list, [])],
                imports={
                    key: typed(source, dict, "an import")
                    for key, source in member(document, "imports", dict, {}).items()
                },
                dropped=strings(document, "dropped"),
                snapshots={
                    name: None if v is None else count(v, name) for name, v in snapshots.items()
                },
                horizon=count(document.get("horizon", 0), "horizon"),
                manifest=File.parse(document["manifest"]) if "manifest" in document else None,
            )


def new_entry(operation: str, **content: object) -> Document:
    return {
        "min_reader": FORMAT_VERSION,
        "min_writer": FORMAT_VERSION,
        "id": uuid.uuid4().hex,
        "time": datetime.now(UTC).isoformat(),
        "operation": operation,
        **content,
    }


def column_document(column: Column) -> Document:
    return {
        "path": list(column.path),
        "dtype": dtype_name(column.dtype),
        "shape": list(column.shape),
    }


def _parse_range(document: object) -> tuple[int, int]:
    ends = typed(document, list, "a range of episodes")
    if len(ends) != 2:
        raise MalformedError("a range of episodes is not a first and a last id")
    return count(ends[0], "an id"), count(ends[1], "an id")


def _parse_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError) as error:
        raise MalformedError(f"{text!r} is not a time") from error


def _parse_evaluation(document: object) -> Document:
    record = typed(document, dict, "an evaluation")
    shown = required(record, "shown")
    pending = required(record, "pending")
    for attempt in (shown, pending or shown):
        typed(attempt, dict, "an attempt")
        member(attempt, "id", str)
        member(attempt, "settings", dict)
        member(attempt, "is_complete", bool)
    return record


def parse_column(document: object) -> Column:
    record = typed(document, dict, "a column")
    path = tuple(
        key if type(key) is str else count(key, "a position")
        for key in member(record, "path", list)
    )
    if not path or type(path[0]) is not str or len(split_key(name_of(path))) != len(path):
        raise MalformedError(f"{path!r} is not a column's path")
    shape = tuple(count(size, "a size") for size in member(record, "shape", list))
    dtype = member(record, "dtype", str)
    if dtype not in DTYPES:
        raise MalformedError(f"unknown dtype {dtype!r}")
    return Column(path, DTYPES[dtype], shape)
