"""Removing the files that no readable version needs."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

from expstore.errors import DamageError, StorageError
from expstore.storage.folders.folder import Details
from expstore.storage.folders.prefetch import fetch_ahead
from expstore.storage.log import spans
from expstore.storage.log.commit import Committer
from expstore.storage.log.log import Log
from expstore.storage.log.state import State
from expstore.storage.paths import CHECKPOINTS, FILE_DIRECTORIES, LOG
from expstore.storage.records.checkouts import CheckoutError
from expstore.storage.records.entry import Entry
from expstore.storage.records.files import ORPHAN_SECONDS, File
from expstore.support.disk import NO_SPACE

_UPLOAD = r"[0-9a-f]{32}\.(parquet|jsonl|json)"
_TEMPORARY = r"\.[0-9a-f]{32}\.tmp"
# Only names like those that expstore gives are ever removed.
_OUR_NAMES = {
    **dict.fromkeys(FILE_DIRECTORIES, _UPLOAD),
    CHECKPOINTS: f"{_UPLOAD}|{_TEMPORARY}",
    LOG: _TEMPORARY,
}
# An entry takes one block, but some file systems want room for their own records as well.
_ROOM_FOR_AN_ENTRY = "1 MiB"


@dataclass(frozen=True)
class Vacuumed:
    """What `Store.vacuum` removed, or in a dry run would remove.

    Attributes:
        files: The location of each file.
        bytes: Their total size.
    """

    files: list[str]
    bytes: int


class Vacuum:
    """One call of `Store.vacuum`. Make it first, and then read the state to `run` it on.

    It lists the files as it is made. In that order, a listed file that has been committed meanwhile
    is not taken for an *orphan*, which is an upload that no entry names.
    """

    def __init__(self, log: Log, grace: float) -> None:
        if log.stray_checkpoints:
            # The files of the commits that are missing would pass for ones never committed.
            raise DamageError(
                f"a checkpoint shows that {log.folder.uri} had commits which its log lacks, and "
                "vacuum would remove their files; copy _log again from the original and reopen "
                "the store, or give those commits up with 'expstore repair'"
            )
        self._log = log
        now = time.time()
        self._cutoff = now - grace
        self._orphan_cutoff = now - max(grace, ORPHAN_SECONDS)
        self._listed = dict(self._our_files())
        self._checkpointed = set(self._files_of_checkpoints())
        # The log up to this version has been read into the three dicts below, whose keys are paths.
        self._read_through = -1
        # These shards hold the steps of those that compaction replaced.
        self._merged: dict[str, File] = {}
        # These have the version that added a file, and the version and time that removed it.
        self._added: dict[str, int] = {}
        self._removed: dict[str, tuple[int, float]] = {}

    def run(self, state: State, *, dry_run: bool) -> Vacuumed:
        doomed: list[str] = []

        def prepare(state: State) -> Entry | None:
            nonlocal doomed
            doomed = self._doomed(state)
            removals = (self._removed[path][0] for path in doomed if path in self._removed)
            return Entry(operation="vacuum", horizon=max(removals, default=0)) if doomed else None

        # The whole log is read here, so that little is left to do while racing for a slot.
        is_needed = prepare(state) is not None
        live = self._added.keys() - self._removed.keys()
        if unlogged := {shard.path for shard in state.shards} - live:
            location = self._log.folder.locate(min(unlogged))
            raise DamageError(f"the log and its checkpoints disagree about {location}")
        if any(path in self._removed for path in doomed):
            self._check_replacements(state)
        if is_needed and not dry_run:
            # The commit comes first. After it, no snapshot or append can come to need these files.
            try:
                Committer(self._log).transact(state, prepare)
            except StorageError as error:
                if error.errno in NO_SPACE:
                    raise self._lack_of_room(error, doomed) from error
                raise
            list(fetch_ahead(self._log.folder.remove, doomed, overlap=self._log.folder.is_remote))
        return Vacuumed(sorted(map(self._log.folder.locate, doomed)), self._size_of(doomed))

    def _size_of(self, paths: list[str]) -> int:
        return sum(self._listed[path].size for path in paths)

    def _lack_of_room(self, error: StorageError, doomed: list[str]) -> StorageError:
        failure = StorageError(
            f"{error}; vacuum must add an entry to the log before it can safely remove anything, "
            f"so free {_ROOM_FOR_AN_ENTRY} outside the store and run it again: it will then free "
            f"{self._size_of(doomed):,} bytes"
        )
        failure.errno = error.errno
        return failure

    def _check_replacements(self, state: State) -> None:
        """If a merged shard is not all there, those that it replaced are its steps' only copy."""
        for path, file in self._merged.items():
            is_whole = path in self._listed and self._listed[path].size == file.size
            if is_whole or path in self._removed:
                continue
            # The shard may be newer than the listing, so only a read can tell.
            try:
                file.read(self._log.folder)
            except DamageError as error:
                if any(shard.path == path for shard in state.latest().shards):
                    raise DamageError(
                        f"{error}, so vacuum keeps the shards that it replaced, and earlier "
                        "versions can still be read; restore it, or repair the store"
                    ) from error

    def _doomed(self, state: State) -> list[str]:
        """Read the log up to this state, and return the paths of the files to remove."""
        versions = range(self._read_through + 1, state.version + 1)
        for version, entry in zip(versions, self._entries(state, versions), strict=True):
            self._added |= {file.path: version for file in entry.files}
            if entry.removed:
                self._merged |= {shard.path: shard for shard in entry.steps}
            self._removed |= dict.fromkeys(entry.removed, (version, entry.made_at.timestamp()))
        self._read_through = state.version
        return [path for path in self._listed if self._is_doomed(path, state)]

    def _entries(self, state: State, versions: range) -> Iterator[Entry]:
        held = {span.extent.first: span.entry for span in state.spans if not span.extent.checkpoint}
        if all(version in held for version in versions):
            return map(held.__getitem__, versions)
        return self._log.entries(versions)

    def _is_doomed(self, path: str, state: State) -> bool:
        if path not in self._added:
            is_old = self._listed[path].modified < self._orphan_cutoff
            return is_old and path not in self._checkpointed
        removed_in, removed_at = self._removed.get(path, (0, math.inf))
        is_kept = any(self._added[path] <= v < removed_in for v in state.snapshots.values())
        return removed_at <= self._cutoff and not is_kept

    def _our_files(self) -> Iterator[tuple[str, Details]]:
        for directory, pattern in _OUR_NAMES.items():
            for name, details in self._log.folder.details(directory).items():
                if re.fullmatch(pattern, name):
                    yield f"{directory}/{name}", details

    def _files_of_checkpoints(self) -> Iterator[str]:
        def files(extent: spans.Extent) -> list[str]:
            try:
                return [file.path for file in spans.read_checkpoint(self._log, extent).files]
            except CheckoutError:
                raise
            except DamageError as error:
                raise DamageError(f"{error}; repair the store before vacuuming it") from error

        extents = spans.list_checkpoints(self._log)
        for paths in fetch_ahead(files, extents, overlap=self._log.folder.is_remote):
            yield from paths
