"""Stretches of the log, each read from one entry or from the checkpoint that folds it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import pyarrow as pa

from expstore.errors import DamageError, ExpstoreWarning
from expstore.schema.limits import MAX_DOCUMENT_BYTES
from expstore.storage.folders.parallel import fetch_ahead
from expstore.storage.log.log import Log
from expstore.storage.paths import CHECKPOINTS
from expstore.storage.records import checkouts
from expstore.storage.records.documents import checksum
from expstore.storage.records.entry import Change, Entry, Manifest
from expstore.storage.tables import episode_files, eval_files

_NAME = re.compile(r"([0-9]{12})-([0-9]{12})-([0-9a-f]{16})\.json")
_Part = TypeVar("_Part")


class Extent(NamedTuple):
    """Versions `first` to `last`, and the name of their checkpoint if they have one."""

    first: int
    last: int
    checkpoint: str = ""

    @property
    def path(self) -> str:
        return f"{CHECKPOINTS}/{self.checkpoint}"


def checkpoint_name(first: int, last: int, data: bytes) -> str:
    # No entry refers to a checkpoint, so its name carries its checksum.
    return f"{first:012}-{last:012}-{checksum(data)[:16]}.json"


def list_checkpoints(log: Log, first: int = 0) -> list[Extent]:
    if not log.folder.can_list:
        return []  # The log is whole without them.
    names = log.folder.names(CHECKPOINTS, after=f"{first:012}")
    found = (Extent(int(m[1]), int(m[2]), m[0]) for m in map(_NAME.fullmatch, names) if m)
    return [extent for extent in found if extent.first < extent.last]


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
        self._log, self.extent, self.entry = log, extent, entry
        self._changes: list[Change] | None = None
        self._episodes: tuple[frozenset[str], list[pa.Table]] | None = None
        self._evals: tuple[frozenset[str], list[pa.Table]] | None = None

    def changes(self) -> list[Change]:
        if self._changes is None:
            self._changes = self._read(Span._read_changes)
        return self._changes

    def episodes(self, dropped: frozenset[str]) -> list[pa.Table]:
        if self._episodes is None or self._episodes[0] != dropped:
            self._episodes = dropped, self._read(lambda span: span._read_episodes(dropped))
        return self._episodes[1]

    def evals(self, dropped: frozenset[str]) -> list[pa.Table]:
        if self._evals is None or self._evals[0] != dropped:
            self._evals = dropped, self._read(lambda span: span._read_evals(dropped))
        return self._evals[1]

    def _read_changes(self) -> list[Change]:
        entry = self.entry
        if entry.manifest:
            data = entry.manifest.read(self._log.folder)
            return Manifest.parse(data, self._log.folder.locate(entry.manifest.path)).changes
        if not (entry.steps or entry.removed):
            return []
        return [Change(version=self.extent.last, steps=entry.steps, removed=entry.removed)]

    def _read_episodes(self, dropped: frozenset[str]) -> list[pa.Table]:
        files = [file for file in self.entry.episodes if file.path not in dropped]
        return [episode_files.read(self._log.folder, file) for file in files]

    def _read_evals(self, dropped: frozenset[str]) -> list[pa.Table]:
        files = [file for file in self.entry.evals if file.path not in dropped]
        return [eval_files.read(self._log.folder, file) for file in files]

    def _read(self, read: Callable[[Span], list[_Part]]) -> list[_Part]:
        try:
            return read(self)
        except DamageError as error:
            if not self.extent.checkpoint:
                raise
            return gather(self._log, _fall_back(self._log, self.extent, error), read)


def load(log: Log, extents: Iterable[Extent], held: Sequence[Span] = ()) -> list[Span]:
    """The spans of these extents, reusing those already `held`."""
    known = {span.extent: span for span in held}

    def read(extent: Extent) -> list[Span]:
        if extent in known:
            return [known[extent]]
        if not extent.checkpoint:
            return [Span(log, extent, log.entry(extent.first))]
        try:
            return [Span(log, extent, read_checkpoint(log, extent))]
        except DamageError as error:
            return _fall_back(log, extent, error)

    found = fetch_ahead(read, extents, overlap=log.folder.is_remote)
    return [span for spans in found for span in spans]


def gather(log: Log, spans: Iterable[Span], read: Callable[[Span], list[_Part]]) -> list[_Part]:
    found = fetch_ahead(read, spans, overlap=log.folder.is_remote)
    return [part for parts in found for part in parts]


def read_checkpoint(log: Log, extent: Extent) -> Entry:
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
