"""What the folder `meta` says of a dataset, and which of the dataset's files are at hand.

Version 2 has a table and a video file for each episode, and metadata in JSON lines. Version 3 puts
many episodes in each file, and says in Parquet where each begins.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import pyarrow as pa
import pyarrow.parquet as pq

from expstore.convert.containers import text
from expstore.convert.probe import Probe
from expstore.convert.sources.files import SourceFile, natural_order, reading
from expstore.errors import SourceError
from expstore.schema.columns import Column
from expstore.schema.episodes import Scalar, as_scalar, is_reserved
from expstore.storage.records.checkouts import LFS_POINTER
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import ColumnRecord
from expstore.support.strict_json import to_json

INFO = "meta/info.json"
TASKS = "meta/tasks.parquet"
# Our exports have this file too, with the card and the column that each feature was.
OWN_FILE = "meta/expstore.json"

_KNOWN_METADATA = re.compile(
    r"meta/((info|stats|expstore)\.json|(tasks|episodes|episodes_stats)\.jsonl"
    r"|tasks\.parquet|episodes/.*)"
)
# These members of an episode's record become no tags.
_NOT_TAGS = re.compile(r"(stats|videos|data|meta)/.*|dataset_\w+_index|episode_index|length|tasks")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::0([1-9])d)?\}")
_EPISODE_FILE = re.compile(r".*episode_([0-9]+)\.parquet")
# A clone that was made without Git LFS has a text of less than this in place of each large file.
_MOST_POINTER_BYTES = 1024


class Span(NamedTuple):
    """The seconds of a video file that show an episode. With no `stop` it is the whole file."""

    path: str
    start: float = 0.0
    stop: float | None = None


@dataclass
class EpisodeRecord:
    """What the metadata says of an episode. `spans` is by camera."""

    data_path: str = ""
    spans: dict[str, Span] = field(default_factory=dict)
    tags: dict[str, Scalar] = field(default_factory=dict)


class Metadata:
    """A dataset's description. Paths are relative to the folder that holds `meta`."""

    def __init__(self, files: Mapping[str, SourceFile], info: Document) -> None:
        self.files = files
        self.info = info
        self.features: dict[str, Document] = info.get("features", {})
        self.video_features = [k for k, v in self.features.items() if v.get("dtype") == "video"]
        self.is_version_2 = str(info.get("codebase_version")).startswith("v2")
        self.data_paths = sorted(
            (path for path in files if re.fullmatch(r"data/.*\.parquet", path)), key=natural_order
        )
        self.episodes = dict(self._episodes_2() if self.is_version_2 else self._episodes_3())

    @staticmethod
    def of(info_file: SourceFile) -> "Metadata":
        """Read the metadata beside an `info.json`. Raises `SourceError` if it makes no sense."""
        with reading(info_file.location):
            info = text.document(info_file)
            version = str(info["codebase_version"])
            if not version.startswith(("v2", "v3")):
                raise ValueError(f"it is of LeRobot {version}, and only v2 and v3 can be imported")
            if not f"/{info_file.name}".endswith(f"/{INFO}"):
                raise ValueError("it only describes a dataset; import the folder that holds 'meta'")
            root = info_file.name.removesuffix(INFO)
            files = {
                name.removeprefix(root): file
                for name, file in info_file.others.items()
                if name.startswith(root) and not _is_pointer(file)
            }
            return Metadata(files, info)

    def number_in(self, data_path: str) -> int | None:
        """The episode in a table's name, which is also the one in the names of its videos."""
        match = _EPISODE_FILE.fullmatch(data_path)
        return int(match[1]) if match and self.is_version_2 else None

    def tasks(self) -> dict[int, str]:
        """The text of each `task_index`."""
        tasks = {}
        for row in (*self._rows("meta/tasks.jsonl"), *self._rows(TASKS)):
            # pandas gives the column of texts any of several names, as it is a table's index.
            texts = [value for value in (row.get("task"), *row.values()) if isinstance(value, str)]
            if texts:
                tasks[int(row["task_index"])] = texts[0]
        return tasks

    def own_export(self) -> tuple[dict[str, Column], Document]:
        """The column that each feature was, and the card. Both are empty unless we wrote it."""
        if OWN_FILE not in self.files:
            return {}, {}
        with reading(self.files[OWN_FILE].location):
            own = text.document(self.files[OWN_FILE])
            records = own["columns"].items()
            return {k: ColumnRecord.from_document(v).column for k, v in records}, dict(own["card"])

    def unread_paths(self) -> list[str]:
        """The files in `meta` that other tools have added."""
        return [p for p in self.files if p.startswith("meta/") and not _KNOWN_METADATA.fullmatch(p)]

    def _episodes_2(self) -> Iterator[tuple[int, EpisodeRecord]]:
        rows = {row["episode_index"]: row for row in self._rows("meta/episodes.jsonl")}
        for path in self.data_paths:
            if (number := self.number_in(path)) is None:
                continue
            chunk = number // self.info.get("chunks_size", 1000)
            record = EpisodeRecord(path, tags=self._tags(number, rows.get(number, {})))
            for camera in self.video_features:
                values = {"episode_chunk": chunk, "episode_index": number, "video_key": camera}
                record.spans[camera] = Span(self._path("video_path", values))
            yield number, record

    def _episodes_3(self) -> Iterator[tuple[int, EpisodeRecord]]:
        paths = [path for path in self.files if re.fullmatch(r"meta/episodes/.*\.parquet", path)]
        for row in (row for path in paths for row in self._rows(path)):
            number = row["episode_index"]
            data_path = self._path("data_path", _under("data/", row))
            record = EpisodeRecord(data_path, tags=self._tags(number, row))
            for camera in self.video_features:
                values = _under(f"videos/{camera}/", row)
                if values and None not in values.values():
                    path = self._path("video_path", values | {"video_key": camera})
                    seconds = values["from_timestamp"], values["to_timestamp"]
                    record.spans[camera] = Span(path, *seconds)
            yield number, record

    def _path(self, template: str, values: Mapping[str, Any]) -> str:
        """`str.format` would let a template reach into objects, or fill the memory."""

        def filled(match: re.Match[str]) -> str:
            value = values[match[1]]
            # pandas makes floats of the integers in a column that has had a gap.
            return str(int(value) if isinstance(value, float) else value).zfill(int(match[2] or 0))

        return _PLACEHOLDER.sub(filled, self.info[template])

    def _tags(self, number: int, row: Mapping[str, Any]) -> dict[str, Scalar]:
        tags: dict[str, Scalar] = {}
        splits = self.info.get("splits") or {}
        for split, bounds in splits.items() if len(splits) > 1 else ():
            match = re.fullmatch("([0-9]+):([0-9]+)", str(bounds))
            if match and int(match[1]) <= number < int(match[2]):
                tags["split"] = split
        for name, value in row.items():
            if value is not None and not _NOT_TAGS.fullmatch(name):
                scalar = as_scalar(value)
                tag = f"source_{name}" if is_reserved(name) or not name else name
                tags[tag] = to_json(value) if scalar is None else scalar
        return tags

    def _rows(self, path: str) -> Iterator[Document]:
        """The records of a table of metadata, if it is there, without their statistics."""
        if (file := self.files.get(path)) is None:
            return
        with reading(file.location):
            if path.endswith(".jsonl"):
                yield from (record for _, _, record in text.records(file, _refuse))
            else:
                table = parquet_table(file, lambda name: not name.startswith("stats/"))
                yield from (row for batch in table.to_batches(1000) for row in batch.to_pylist())


def parquet_table(file: SourceFile, is_wanted: Callable[[str], bool]) -> pa.Table:
    """Some small columns of a Parquet file, whole."""
    with reading(file.location), file.seekable() as stream:
        parquet = pq.ParquetFile(stream)
        wanted = list(filter(is_wanted, parquet.schema_arrow.names))
        footer = parquet.metadata
        groups = map(footer.row_group, range(footer.num_row_groups))
        chunks = (group.column(at) for group in groups for at in range(group.num_columns))
        sizes = (
            max(chunk.total_uncompressed_size, 8 * chunk.num_values)
            for chunk in chunks
            if is_wanted(chunk.path_in_schema)
        )
        file.limit.check(sum(sizes))
        return parquet.read(wanted, use_threads=False)


def is_info(probe: Probe) -> bool:
    """Whether the file is the main description of a dataset."""
    file = probe.file
    key = b'"codebase_version"'
    return file.base == "info.json" and (key in file.head or key in file.read())


def is_accessory(probe: Probe) -> bool:
    """Whether a dataset has the file as metadata, or as pictures that no table at hand needs."""
    match = re.match(r"(|.*/)(meta|images|videos)/", probe.file.name)
    info_file = probe.file.others.get(match[1] + INFO) if match else None
    return info_file is not None and is_info(Probe(info_file, False, "folder"))


def files_of(info_file: SourceFile) -> list[SourceFile]:
    """The dataset's tables and videos, in an order in which one that grows only gets longer.

    Each table comes after all the videos that its episodes need. The metadata is left out, since
    it changes as the dataset grows. So a later import can tell which episodes it has had whole.
    """
    metadata = Metadata.of(info_file)
    ranks: dict[str, tuple[float, int]] = dict.fromkeys(metadata.data_paths, (math.inf, 1))
    for number, record in sorted(metadata.episodes.items()):
        for span in record.spans.values():
            ranks.setdefault(span.path, (number, 0))
        ranks[record.data_path] = (number, 1)
    return [metadata.files[p] for p in sorted(ranks, key=ranks.__getitem__) if p in metadata.files]


def _is_pointer(file: SourceFile) -> bool:
    return file.size < _MOST_POINTER_BYTES and file.head.startswith(LFS_POINTER)


def _under(prefix: str, row: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): v for name, v in row.items() if name.startswith(prefix)}


def _refuse(where: str, reason: str) -> NoReturn:
    raise SourceError(f"{where}: {reason}")
