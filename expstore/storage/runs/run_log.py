"""A run's shared state: a numbered document, of which only the newest counts.

Runs change every second, so unlike the commit log they forget their past. A number that was
deleted can be created again by someone who slept. So a create alone proves nothing: a change has
landed only once the newest document lists it in `applied`.
"""

from __future__ import annotations

import random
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
from expstore.storage.records.files import ORPHAN_SECONDS, UPLOAD_SECONDS, File
from expstore.storage.records.record import FORMAT_VERSION
from expstore.storage.runs.run_state import RunState

RUNS = "runs"
_STATE = re.compile(r"([0-9]{12})\.json")
_OUR_UPLOAD = re.compile(r"[0-9a-f]{32}\.(parquet|safetensors)|\.[0-9a-f]{32}\.tmp")
_LONGEST_NAME = 200
_KEPT_STATES = 4
_KEPT_PUBLISHERS = 1000
_SWEEP_EVERY = 500
_Result = TypeVar("_Result")
_jitter = random.SystemRandom()


class RunLog:
    def __init__(self, folder: Folder, name: str, timeout: float) -> None:
        is_name = isinstance(name, str) and name.isprintable() and name.strip()
        if not is_name or len(_escaped(name)) > _LONGEST_NAME:
            raise ArgumentError(f"a run's name is short printable text, got {name!r}")
        self.folder, self.name, self.timeout = folder, name, timeout
        # A run's pickle may hold a folder that has no timeout of its own.
        folder.timeout = timeout
        self.directory = f"{RUNS}/{_escaped(name)}"
        self.state = RunState()
        self._listed: list[int] = []
        # When the run was last found replaced. Uploads until then may have gone to the other one.
        self._found_replaced_at = 0.0

    @staticmethod
    def all(folder: Folder, timeout: float) -> list[RunLog]:
        names = {name: unquote(name) for name in folder.names(RUNS)}
        ours = [n for found, n in names.items() if _escaped(n) == found and n.isprintable()]
        return [RunLog(folder, name, timeout) for name in ours if name.strip()]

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
                return self._saw(self._parse(listed[-1], data))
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
                tried, state = state, self.poll()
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
        deadline, tries = time.monotonic() + self.timeout, 0
        unused, started = _paths(uploaded), 0.0
        while not (state := self.poll()).includes(publisher, turn):
            if tries and time.monotonic() >= deadline:
                raise UnreachableError(
                    f"other processes took every turn to publish to run {self.name!r} for "
                    f"{self.timeout:g} s; try again"
                )
            if tries:
                # As with commits, whoever has waited longest pauses least.
                time.sleep(_jitter.uniform(0, 8 * min(time.monotonic() - started, 0.25) / tries))
                state = self.poll()
                if state.includes(publisher, turn):
                    break
            if uploaded_at and uploaded_at <= self._found_replaced_at:
                raise StaleUploadError("the run was replaced while files were uploaded; try again")
            if uploaded_at and time.time() - uploaded_at > UPLOAD_SECONDS:
                raise StaleUploadError("a run's files waited too long to be published; try again")
            started, tries = time.monotonic(), tries + 1
            unused |= _paths(state.files)
            self._try(state, change(state), publisher, turn)
        self._tidy(unused, is_due=state.number % _SWEEP_EVERY == 0 and tries > 0)

    def _list(self) -> list[int]:
        """The numbers of the states that are stored, in order."""
        names = self.folder.names(self.directory)
        listed = self._listed = [int(m[1]) for m in map(_STATE.fullmatch, names) if m]
        return listed

    def _try(self, state: RunState, changed: RunState, publisher: str, turn: int) -> None:
        if state.min_writer > FORMAT_VERSION:
            raise UnsupportedError(f"run {self.name!r} needs a newer writer; upgrade expstore")
        others = [item for item in state.applied.items() if item[0] != publisher]
        applied = dict([*others[-_KEPT_PUBLISHERS:], (publisher, turn)])
        data = replace(changed, applied=applied).encoded()
        self.folder.create(self._path(state.number + 1), data)

    def _tidy(self, unused: set[str], *, is_due: bool) -> None:
        state = self.state
        unused |= {self._path(n) for n in self._listed if n <= state.number - _KEPT_STATES}
        if is_due:
            # Left by publishers that were killed. No live one will use a file this old.
            found, cutoff = self.folder.details(self.directory), time.time() - ORPHAN_SECONDS
            old = (n for n, details in found.items() if details.modified < cutoff)
            unused |= {f"{self.directory}/{name}" for name in old if _OUR_UPLOAD.fullmatch(name)}
            state = self.poll()
        for path in unused - _paths(state.files):
            self.folder.remove(path)

    def _saw(self, state: RunState) -> RunState:
        # Threads share a log, and may switch during a call but not a comparison.
        if state.number > self.state.number:
            self.state = state
        return self.state

    def _parse(self, number: int, data: bytes) -> RunState:
        location = self.folder.locate(self._path(number))
        return replace(RunState.parse(data, self.directory, location), number=number)

    def _path(self, number: int) -> str:
        return f"{self.directory}/{number:012}.json"


def _escaped(name: str) -> str:
    """One part of a path, with no leading dot, that differs even where case does not count."""
    return "".join(
        f"%{ord(c):02X}" if c == "." or "A" <= c <= "Z" else quote(c, safe="") for c in name
    )


def _paths(files: Iterable[File]) -> set[str]:
    return {file.path for file in files}
