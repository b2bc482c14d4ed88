"""A run's shared state: a numbered document, of which only the newest counts.

Runs change every second, so unlike the commit log they forget their past. A number that was
deleted can be created again by someone who slept. So a create alone proves nothing: a change has
landed only once the newest document lists it in `applied`.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar
from urllib.parse import quote, unquote

from msgspec.structs import replace

from expstore.errors import (
    ArgumentError,
    DamageError,
    StaleUploadError,
    StorageError,
    UnreachableError,
    UnsupportedError,
)
from expstore.schema.limits import MAX_DOCUMENT_BYTES
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.retry import pause_after_loss
from expstore.storage.paths import numbers_in
from expstore.storage.records.files import ORPHAN_SECONDS, UPLOAD_SECONDS, File
from expstore.storage.records.record import FORMAT_VERSION
from expstore.storage.runs.run_state import RunState

RUNS = "runs"
_OUR_UPLOAD = re.compile(r"[0-9a-f]{32}\.(parquet|safetensors)|\.[0-9a-f]{32}\.tmp")
_LONGEST_NAME = 200
_KEPT_STATES = 4
_KEPT_PUBLISHERS = 1000
_SWEEP_EVERY = 500
_Result = TypeVar("_Result")


class RunLog:
    """Reads and publishes the states of one run. `state` is the newest that it has seen."""

    def __init__(self, folder: Folder, name: str, timeout: float) -> None:
        if not _is_name(name) or len(_escaped(name)) > _LONGEST_NAME:
            raise ArgumentError(f"a run's name is short printable text, got {name!r}")
        self.folder = folder
        self.name = name
        self.timeout = timeout
        # A run's pickle may hold a folder that has no timeout of its own.
        folder.timeout = timeout
        self.directory = f"{RUNS}/{_escaped(name)}"
        self.state = RunState()
        self._listed: list[int] = []
        # Files that were uploaded before this time may have gone to a run that is now replaced.
        self._found_replaced_at = 0.0

    @staticmethod
    def all(folder: Folder, timeout: float) -> list[RunLog]:
        """The logs of a store's runs. A folder that no run's name would give is passed over."""
        names = [unquote(part) for part in folder.names(RUNS) if _escaped(unquote(part)) == part]
        return [RunLog(folder, name, timeout) for name in names if _is_name(name)]

    def poll(self) -> RunState:
        """The newest state. With nothing new this is one request."""
        vanished = None
        while True:
            known = self.state.number
            listed = self._list()
            if max(listed, default=-1) < known:
                # One listing can miss the files that are created and removed while it runs.
                listed = self._list()
            if max(listed, default=-1) < known:
                self._found_replaced_at = time.time()
                raise StorageError(
                    f"run {self.name!r} in {self.folder.uri} is older than when this process last "
                    "saw it: it has been removed, or replaced by a backup; open the store anew"
                )
            if not listed or listed[-1] <= self.state.number:
                return self.state
            data = self.folder.read(self._path(listed[-1]), 0, MAX_DOCUMENT_BYTES + 1)
            if data is not None:
                return self._advance_to(listed[-1], data)
            if vanished == listed[-1]:
                raise DamageError(f"{self.folder.locate(self._path(vanished))} is missing")
            vanished = listed[-1]

    def read(self, read: Callable[[RunState], _Result]) -> _Result:
        """Read files of the newest state, starting again if they are replaced meanwhile."""
        state = self.poll()
        while True:
            try:
                return read(state)
            except DamageError:
                tried = state
                state = self.poll()
                if _paths(tried.files) <= _paths(state.files):
                    raise

    def publish(
        self,
        publisher: str,
        turn: int,
        change: Callable[[RunState], RunState],
        uploaded: Sequence[File] = (),
        uploaded_at: float | None = None,
    ) -> None:
        """Apply `change`, which makes the next state from the newest, exactly once for this turn.

        After an error, call again with the same turn. After a `StaleUploadError`, upload the files
        again first. Files that end up unused are removed.
        """
        deadline = time.monotonic() + self.timeout
        unused = _paths(uploaded)
        tries = 0
        started = 0.0
        while not (state := self.poll()).includes(publisher, turn):
            if tries and time.monotonic() >= deadline:
                raise UnreachableError(
                    f"other processes took every turn to publish to run {self.name!r} for "
                    f"{self.timeout:g} s; try again"
                )
            if tries:
                pause_after_loss(time.monotonic() - started, tries)
                state = self.poll()
                if state.includes(publisher, turn):
                    break
            if uploaded_at and uploaded_at <= self._found_replaced_at:
                raise StaleUploadError("the run was replaced while files were uploaded; try again")
            if uploaded_at and time.time() - uploaded_at > UPLOAD_SECONDS:
                raise StaleUploadError("a run's files waited too long to be published; try again")
            started = time.monotonic()
            tries += 1
            unused |= _paths(state.files)
            self._create_next(state, change(state), publisher, turn)
        self._tidy(unused, sweep=state.number % _SWEEP_EVERY == 0 and tries > 0)

    def _list(self) -> list[int]:
        """The numbers of the states that are stored, in order."""
        listed = self._listed = numbers_in(self.folder.names(self.directory))
        return listed

    def _create_next(self, state: RunState, changed: RunState, publisher: str, turn: int) -> None:
        if state.min_writer > FORMAT_VERSION:
            raise UnsupportedError(f"run {self.name!r} needs a newer writer; upgrade expstore")
        others = [item for item in state.applied.items() if item[0] != publisher]
        applied = dict([*others[-_KEPT_PUBLISHERS:], (publisher, turn)])
        data = replace(changed, applied=applied).encoded()
        self.folder.create(self._path(state.number + 1), data)

    def _tidy(self, unused: set[str], *, sweep: bool) -> None:
        """Remove old states, and those of the `unused` paths that the newest one does not list."""
        state = self.state
        unused |= {self._path(n) for n in self._listed if n <= state.number - _KEPT_STATES}
        if sweep:
            # Publishers that were killed leave files behind. No live one will use a file this old.
            stored = self.folder.details(self.directory)
            cutoff = time.time() - ORPHAN_SECONDS
            old = (name for name, details in stored.items() if details.modified < cutoff)
            unused |= {f"{self.directory}/{name}" for name in old if _OUR_UPLOAD.fullmatch(name)}
            state = self.poll()
        for path in unused - _paths(state.files):
            self.folder.remove(path)

    def _advance_to(self, number: int, data: bytes) -> RunState:
        location = self.folder.locate(self._path(number))
        state = replace(RunState.parse(data, self.directory, location), number=number)
        # Threads share a log, and may switch during a call but not during a comparison.
        if number > self.state.number:
            self.state = state
        return self.state

    def _path(self, number: int) -> str:
        return f"{self.directory}/{number:012}.json"


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(name.strip())


def _escaped(name: str) -> str:
    """A run's folder name, which has no dot and is unique even on a disk that ignores case."""
    return "".join(
        f"%{ord(c):02X}" if c == "." or "A" <= c <= "Z" else quote(c, safe="") for c in name
    )


def _paths(files: Iterable[File]) -> set[str]:
    return {file.path for file in files}
