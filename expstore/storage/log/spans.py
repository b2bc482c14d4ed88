"""Stretches of the log, each read from one entry or from the checkpoint that folds it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

import pyarrow as pa

from expstore.errors import DamageError, ExpstoreWarning
from expstore.schema.limits import MAX_DOCUMENT_BYTES
from expstore.storage.folders.prefetch import fetch_ahead
from expstore.storage.log.log import Log
from expstore.storage.paths import CHECKPOINTS
from expstore.storage.records import checkouts
from expstore.storage.records.documents import checksum
from expstore.storage.records.entry import Change, Entry, Manifest
from expstore.storage.records.files import File
from expstore.storage.tables import episode_files, eval_files, label_files

_NAME = re.compile(r"([0-9]{12})-([0-9]{12})-([0-9a-f]{16})\.json")
_Item = TypeVar("_Item")
_Part = TypeVar("_Part")
_TABLE_READERS = {"episodes": episode_files.read, "evals": eval_files.read}


class Extent(NamedTuple):
    """Versions `first` to `last`, and the name of their checkpoint if they have one."""

    first: int
    last: int
    checkpoint: str = ""

    @property
    def path(self) -> str:
        return f"{CHECKPOINTS}/{self.checkpoint}"


def checkpoint_name(first: int, last: int, data: bytes) -> str:
    """The file name of a checkpoint, which carries its checksum because no entry does."""
    return f"{first:012}-{last:012}-{checksum(data)[:16]}.json"


def list_checkpoints(log: Log, first: int = 0) -> list[Extent]:
    """The extents of the stored checkpoints that start at version `first` or later."""
    if not log.folder.can_list:
        return []  # The log is whole without them.
    names = log.folder.names(CHECKPOINTS, after=f"{first:012}")
    extents = (Extent(int(m[1]), int(m[2]), m[0]) for m in map(_NAME.fullmatch, names) if m)
    return [extent for extent in extents if extent.first < extent.last]


def cover(first: int, last: int, checkpoints: Iterable[Extent] = ()) -> Iterator[Extent]:
    """The fewest extents that hold each of these versions once."""
    longest = {extent.first: extent for extent in sorted(checkpoints) if extent.last <= last}
    while first <= last:
        extent = longest.get(first, Extent(first, first))
        yield extent
        first = extent.last + 1


class Span:
    """An extent's entry, with its changes, episodes and evals read on first use."""

    def __init__(self, log: Log, extent: Extent, entry: Entry) -> None:
        self._log = log
        self.extent = extent
        self.entry = entry
        self._changes: list[Change] | None = None
        # Each key's tables are kept with the dropped paths that were left out of them.
        self._tables: dict[str, tuple[frozenset[str], list[pa.Table]]] = {}

    def changes(self) -> list[Change]:
        """What each version in the span did to the list of shards, if it did anything."""
        if self._changes is None:
            self._changes = self._read(Span._read_changes)
        return self._changes

    def episodes(self, dropped: frozenset[str]) -> list[pa.Table]:
        """The span's episodes files, less those whose paths a repair has `dropped`."""
        return self.tables("episodes", dropped)

    def tables(self, key: str, dropped: frozenset[str]) -> list[pa.Table]:
        """The files that the entry lists under "episodes" or "evals", less the `dropped` ones."""

        def read(span: Span) -> list[pa.Table]:
            files: list[File] = getattr(span.entry, key)
            kept = (file for file in files if file.path not in dropped)
            return [_TABLE_READERS[key](self._log.folder, file) for file in kept]

        cached = self._tables.get(key)
        if cached is None or cached[0] != dropped:
            cached = self._tables[key] = dropped, self._read(read)
        return cached[1]

    def labels(self, dropped: Collection[str]) -> list[pa.Table]:
        """The span's labels files, less the `dropped` ones. The span keeps none of them."""

        def read(span: Span) -> list[pa.Table]:
            kept = (file for file in span.entry.labels if file.path not in dropped)
            return [label_files.read(self._log.folder, file, span.extent.last) for file in kept]

        return self._read(read)

    def _read_changes(self) -> list[Change]:
        entry = self.entry
        if entry.manifest:
            data = entry.manifest.read(self._log.folder)
            return Manifest.parse(data, self._log.folder.locate(entry.manifest.path)).changes
        if not (entry.steps or entry.removed):
            return []
        return [Change(version=self.extent.last, steps=entry.steps, removed=entry.removed)]

    def _read(self, read: Callable[[Span], list[_Part]]) -> list[_Part]:
        """Read this span or, if its checkpoint proves damaged, each entry that it folds."""
        try:
            return read(self)
        except DamageError as error:
            if not self.extent.checkpoint:
                raise
            return gather(self._log, _fall_back(self._log, self.extent, error), read)


def load(log: Log, extents: Iterable[Extent], loaded: Sequence[Span] = ()) -> list[Span]:
    """The spans of these extents, reusing those that are already `loaded`."""
    known = {span.extent: span for span in loaded}

    def read(extent: Extent) -> list[Span]:
        if extent in known:
            return [known[extent]]
        if not extent.checkpoint:
            return [Span(log, extent, log.entry(extent.first))]
        try:
            return [Span(log, extent, read_checkpoint(log, extent))]
        except DamageError as error:
            return _fall_back(log, extent, error)

    return gather(log, extents, read)


def read_after(
    log: Log, spans: Iterable[Span], version: int, read: Callable[[list[Span]], _Part]
) -> _Part:
    """What `read` makes of spans that cover the versions after this one, and seldom any others.

    A checkpoint may fold the whole store. So one that begins earlier is read only if the files
    that it stands in for prove damaged.
    """
    later = [span for span in spans if span.extent.last > version]
    if later and later[0].extent.first <= version:
        extents = cover(version + 1, later[0].extent.last, list_checkpoints(log, version + 1))
        with suppress(DamageError):
            return read([*load(log, extents), *later[1:]])
    return read(later)


def episode_rows(log: Log, spans: Sequence[Span], dropped: frozenset[str]) -> Iterator[pa.Table]:
    """The rows of the spans' episodes files, less the `dropped` ones. The spans keep none of them.

    If a checkpoint proves damaged, rows that it has already given come again from its entries.
    """
    folder = log.folder
    files = [[file for file in span.entry.episodes if file.path not in dropped] for span in spans]
    contents = fetch_ahead(
        lambda file: file.read(folder),
        chain.from_iterable(files),
        overlap=folder.is_remote,
        size=lambda file: file.size,
    )
    for position, span in enumerate(spans):
        try:
            for file in files[position]:
                yield from episode_files.decode(folder, file, next(contents))
        except DamageError as error:
            if not span.extent.checkpoint:
                raise
            rest = [*_fall_back(log, span.extent, error), *spans[position + 1 :]]
            yield from episode_rows(log, rest, dropped)
            return


def label_rows(log: Log, spans: Iterable[Span], dropped: Collection[str]) -> Iterator[pa.Table]:
    """The spans' labels files, less the `dropped` ones."""
    labelling = [span for span in spans if span.entry.labels]
    read = partial(Span.labels, dropped=dropped)
    return chain.from_iterable(fetch_ahead(read, labelling, overlap=log.folder.is_remote))


def gather(log: Log, items: Iterable[_Item], read: Callable[[_Item], list[_Part]]) -> list[_Part]:
    """Join the lists that `read` makes of the items. Remote storage is asked for many at once."""
    return list(chain.from_iterable(fetch_ahead(read, items, overlap=log.folder.is_remote)))


def read_checkpoint(log: Log, extent: Extent) -> Entry:
    """The extent's checkpoint. Raises `DamageError` if it is not as it was written."""

    def is_original(data: bytes) -> bool:
        return checkpoint_name(extent.first, extent.last, data) == extent.checkpoint

    location = log.folder.locate(extent.path)
    data = log.folder.read(extent.path, 0, MAX_DOCUMENT_BYTES + 1) or b""
    if not is_original(data):
        checkouts.check_line_ends(data, is_original, location)
        raise DamageError(f"{location} is damaged: its checksum differs")
    return Entry.parse(data, location)


def _fall_back(log: Log, extent: Extent, error: DamageError) -> list[Span]:
    warnings.warn(
        f"{error}; reading the log instead of its checkpoint", ExpstoreWarning, stacklevel=1
    )
    return load(log, cover(extent.first, extent.last))
