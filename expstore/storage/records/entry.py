"""Log entries, and the records in them. `schemas/entry.schema.json` is their normative form."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterable
from dataclasses import asdict
from datetime import UTC, datetime

from msgspec import field
from msgspec.structs import force_setattr, replace

from expstore.errors import ArgumentError
from expstore.schema.arrays import VARIABLE
from expstore.schema.codecs.codec import Codec
from expstore.schema.columns import Column
from expstore.schema.kinds.table import DTYPES, dtype_name
from expstore.schema.nesting import name_of, split_key
from expstore.storage.paths import CHECKPOINTS, FILE_DIRECTORIES
from expstore.storage.records.checkouts import check_not_a_pointer
from expstore.storage.records.documents import Document, MalformedError, as_damage
from expstore.storage.records.files import File, LabelFile, MetricFile, Shard
from expstore.storage.records.record import FIRST_FORMAT, Count, Record
from expstore.support.caching import cached_property

_FORMAT_WITH_CELLS = 2
_FORMAT_WITH_LABELS = 2
_LISTED_DIRECTORIES = (*FILE_DIRECTORIES, CHECKPOINTS)
_IMPORTED_FILES = ("steps", "episodes", "evals", "metrics")
_ALWAYS_REQUIRED = ("min_reader", "min_writer", "id", "time")
# If these were optional, a key with a damaged name would pass for an unknown one and be ignored.
_REQUIRED_BY_OPERATION = {
    "define": ("columns", "envs"),
    "append": ("steps", "episodes"),
    "evaluate": ("evals", "evaluations"),
    "import": ("columns", "envs", *_IMPORTED_FILES, "evaluations", "imports"),
    "delete": ("episodes",),
    "snapshot": ("snapshots",),
    "describe": ("envs",),
    "tag": ("labels",),
    "compact": ("steps", "removed"),
    "repair": ("removed", "dropped", "episodes"),
    "vacuum": ("horizon",),
    "checkpoint": ("columns", "envs", "episodes", "dropped", "snapshots", "horizon", "manifest"),
}
# The card is kept under this key of `envs`, where the first release's checkpoints preserve it.
CARD = "card"
# That release's audit looks at the spaces of every env, so the card comes as an env without any.
_NO_ENV = {"spec": None, "observation_space": {"type": "None"}, "action_space": {"type": "None"}}


def card_as_envs(card: Document) -> dict[str, Document]:
    """The member of an entry's `envs` that replaces the store's whole card."""
    return {CARD: _NO_ENV | {CARD: card}}


def new_id() -> str:
    """A random id for a commit or an attempt."""
    return uuid.uuid4().hex


def _now() -> str:
    return datetime.now(UTC).isoformat()


class CodecRecord(Record, frozen=True, kw_only=True):
    """A column's codec, with every setting that it takes."""

    name: str
    quality: int | None = None
    crf: int | None = None
    gop: int | None = None

    @property
    def codec(self) -> Codec:
        try:
            return Codec(self.name, quality=self.quality, crf=self.crf, gop=self.gop)
        except ArgumentError as error:
            raise MalformedError(str(error)) from error


class ColumnRecord(Record, frozen=True, kw_only=True, dict=True):
    """The definition of a step column."""

    path: list[str | Count]
    dtype: str
    # None stands for an axis whose length varies.
    shape: list[Count | None]
    codec: CodecRecord | None = None

    @staticmethod
    def of(column: Column) -> ColumnRecord:
        codec = column.codec
        return ColumnRecord(
            path=list(column.path),
            dtype=dtype_name(column.dtype),
            shape=[None if size == VARIABLE else size for size in column.shape],
            codec=CodecRecord.from_document(asdict(codec)) if codec else None,
        )

    @cached_property
    def column(self) -> Column:
        """The column. Raises `MalformedError` or `SchemaError` if no store can have it."""
        path = tuple(self.path)
        if not path or type(path[0]) is not str or len(split_key(name_of(path))) != len(path):
            raise MalformedError(f"{path!r} is not a column's path")
        if self.dtype not in DTYPES:
            raise MalformedError(f"unknown dtype {self.dtype!r}")
        if None in self.shape[1:]:
            raise MalformedError("only the first axis of a column may vary in length")
        shape = tuple(VARIABLE if size is None else size for size in self.shape)
        column = Column(path, DTYPES[self.dtype], shape, self.codec.codec if self.codec else None)
        _ = column.kind  # This raises if no kind has such a dtype together with such a shape.
        return column


def format_for(columns: Iterable[ColumnRecord]) -> int:
    """The first format that has such columns."""
    has_cells = any(c.codec or None in c.shape or c.dtype == "bytes" for c in columns)
    return _FORMAT_WITH_CELLS if has_cells else FIRST_FORMAT


class AttemptRecord(Record, frozen=True, kw_only=True):
    """One attempt at an evaluation. It can be resumed only with the same `settings`."""

    id: str
    settings: Document
    is_complete: bool


class EvaluationRecord(Record, frozen=True, kw_only=True):
    """The attempt whose rows an evaluation's name shows, and one that may come to replace it."""

    shown: AttemptRecord
    pending: AttemptRecord | None


class ImportRecord(Record, frozen=True, kw_only=True):
    """What is remembered of an imported source, so that it is not imported twice."""

    name: str
    size: Count | None = field(default=None, name="bytes")
    # This digest of where the source was lets us recognise the source once it has grown.
    place: str = ""
    # The source held this much of each table, which is left out when it is read again.
    imported: Document = field(default_factory=dict, name="had")


class Entry(Record, frozen=True, kw_only=True):
    """One commit, or a checkpoint's fold of many."""

    # These two are raised to what the columns and the labels need.
    min_reader: int = FIRST_FORMAT
    min_writer: int = FIRST_FORMAT
    id: str = field(default_factory=new_id)
    time: str = field(default_factory=_now)
    operation: str
    columns: list[ColumnRecord] = []
    envs: dict[str, Document] = {}
    # The shards in `steps` take the place of those in `removed`, or else they go last.
    steps: list[Shard] = []
    removed: list[str] = []
    episodes: list[File] = []
    evals: list[File] = []
    evaluations: dict[str, EvaluationRecord] = {}
    metrics: list[MetricFile] = []
    labels: list[LabelFile] = []
    # The key of an import is the digest of its source's content.
    imports: dict[str, ImportRecord] = {}
    # The paths of the episodes, evals, metrics and labels files that a repair has given up.
    dropped: list[str] = []
    snapshots: dict[str, Count | None] = {}
    # Versions before this one have been vacuumed, unless a snapshot names them.
    horizon: Count = 0
    # Only a checkpoint has this file, which holds a `Manifest`.
    manifest: File | None = None

    def __post_init__(self) -> None:
        needed = max(format_for(self.columns), _FORMAT_WITH_LABELS if self.labels else FIRST_FORMAT)
        force_setattr(self, "min_reader", max(self.min_reader, needed))
        force_setattr(self, "min_writer", max(self.min_writer, needed))

    @staticmethod
    def parse(data: bytes, location: str) -> Entry:
        """The entry in a file's bytes. Its errors name the file by `location`.

        Raises:
            DamageError: The bytes are not a whole, valid entry.
            UnsupportedError: Only a later release can read the entry.
        """
        check_not_a_pointer(data, location)
        with as_damage(location):
            entry = Entry.from_bytes(data, location)
            entry._check()
        return entry

    @staticmethod
    def describing(card: Document) -> Entry:
        """An entry that replaces the store's whole card."""
        return Entry(operation="describe", envs=card_as_envs(card))

    def required_keys(self) -> Collection[str]:
        return (*_ALWAYS_REQUIRED, *_REQUIRED_BY_OPERATION.get(self.operation, ()))

    @property
    def made_at(self) -> datetime:
        try:
            return datetime.fromisoformat(self.time).astimezone(UTC)
        except (ValueError, OverflowError) as error:
            raise MalformedError(f"{self.time!r} is not a time") from error

    @property
    def defined_columns(self) -> list[Column]:
        return [record.column for record in self.columns]

    @property
    def files(self) -> list[File]:
        manifests = [self.manifest] if self.manifest else []
        return [*self.steps, *self.episodes, *self.evals, *self.metrics, *self.labels, *manifests]

    def renewed(self) -> Entry:
        """The same content as another commit, with an id and a time of its own."""
        return replace(self, id=new_id(), time=_now())

    def _check(self) -> None:
        """Check what the members' types cannot say."""
        # These two properties raise if they cannot be computed.
        _ = self.made_at, self.defined_columns
        if self.operation == "checkpoint" and self.manifest is None:
            raise MalformedError("the checkpoint has no manifest")
        if CARD in self.envs and not isinstance(self.envs[CARD].get(CARD), dict):
            raise MalformedError("the card is not a JSON object")
        for file in self.files:
            file.check_inside(_LISTED_DIRECTORIES)


class Change(Record, frozen=True, kw_only=True):
    """What the entry of one version did to the list of shards."""

    version: int
    steps: list[Shard]
    removed: list[str]


class Manifest(Record, frozen=True, kw_only=True):
    """The changes of all the entries that a checkpoint folds."""

    changes: list[Change]

    @staticmethod
    def parse(data: bytes, location: str) -> Manifest:
        """Raises `DamageError`, naming the file by `location`, unless the bytes are a manifest."""
        with as_damage(location):
            manifest = Manifest.from_bytes(data, location)
            for change in manifest.changes:
                for shard in change.steps:
                    shard.check_inside(_LISTED_DIRECTORIES)
        return manifest
