"""Committing an evaluation's rows, so that its name always means one whole attempt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from expstore.errors import ArgumentError, EvalExistsError, SchemaError, UsageError
from expstore.schema.episode_rows import Row, tables_of
from expstore.schema.episodes import Scalar, checked_tags
from expstore.storage.log.commit import Committer
from expstore.storage.log.staging import Staged
from expstore.storage.log.state import State
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import AttemptRecord, Entry, EvaluationRecord, new_id
from expstore.storage.tables import episode_files, eval_files
from expstore.storage.tables.eval_files import EVALS, KEYS
from expstore.writer.pipeline.episode_ids import EpisodeIds


def checked_eval_tags(tags: Mapping[str, Any] | None) -> dict[str, Scalar | None]:
    checked = checked_tags(tags)
    if taken := checked.keys() & KEYS.names:
        raise SchemaError(f"tag {taken.pop()!r} is reserved: the evals table has such a column")
    return checked


class Attempt:
    """A first attempt at a name is shown as it goes. One that overwrites is pending until `finish`.

    `settings` are what a resumed attempt must have in common with its start.
    """

    def __init__(
        self, state: State, name: str, settings: Document, *, overwrite: bool, resume: bool
    ) -> None:
        self._name, self._overwrite, self._resume = checked_eval_name(name), overwrite, resume
        self._own = AttemptRecord(id=new_id(), settings=settings, is_complete=False)
        self._committer = Committer(state.log)
        self._state = self._committer.transact(state, self._begin)
        self._ids = iter(EpisodeIds(state.log).claim())

    def rows(self) -> pa.Table:
        """Its own, as of its start or finish."""
        return self._rows_of(self._state, self._own)

    def add(self, rows: Sequence[Row]) -> None:
        """Commit rows that have `index`, and any built-in columns, tags and infos."""
        self._committer.append(self._staged(rows).upload(self._state.log))

    def finish(self, rows: Sequence[Row] = ()) -> None:
        """Commit the last rows, and show this attempt in place of any other, in one step."""
        entry = self._staged(rows).upload(self._state.log)

        def prepare(state: State) -> Entry:
            shown, pending = self._attempts_in(state)
            if not (self._is_own(shown) or self._is_own(pending)):
                raise UsageError(f"another process has taken over the evaluation {self._name!r}")
            own = replace(self._own, is_complete=True)
            record = EvaluationRecord(shown=own, pending=pending if self._is_own(shown) else None)
            return replace(entry, evaluations={self._name: record})

        self._state = self._committer.transact(self._state, prepare)

    def _attempts_in(self, state: State) -> tuple[AttemptRecord | None, AttemptRecord | None]:
        """The shown and the pending attempt at this name."""
        known = state.evaluations.get(self._name)
        return (known.shown, known.pending) if known else (None, None)

    def _is_own(self, attempt: AttemptRecord | None) -> bool:
        return attempt is not None and attempt.id == self._own.id

    def _begin(self, state: State) -> Entry:
        shown, pending = (self._if_begun(state, attempt) for attempt in self._attempts_in(state))
        unfinished = shown if shown and not shown.is_complete else None
        earlier = (pending or unfinished) if self._overwrite else shown
        if self._resume and earlier:
            self._continue(earlier)
        elif shown and not self._overwrite:
            raise EvalExistsError(
                f"there is already an evaluation {self._name!r}; choose another name, or pass "
                "overwrite or resume (--overwrite or --resume)"
            )
        if shown and not self._is_own(shown):
            record = EvaluationRecord(shown=shown, pending=self._own)
        else:
            record = EvaluationRecord(
                shown=self._own, pending=pending if self._is_own(shown) else None
            )
        return Entry(operation="evaluate", evaluations={self._name: record})

    def _continue(self, earlier: AttemptRecord) -> None:
        before, now = earlier.settings, self._own.settings
        for key in {*before, *now}:
            if before.get(key) != now.get(key):
                raise ArgumentError(
                    f"cannot resume {self._name!r}: its {key} was {before.get(key)}, and is now "
                    f"{now.get(key)}; start it afresh with overwrite alone, or choose another name"
                )
        self._own = replace(earlier, is_complete=False)

    def _if_begun(self, state: State, attempt: AttemptRecord | None) -> AttemptRecord | None:
        """An attempt that failed before its first row holds no name."""
        return attempt if attempt and len(self._rows_of(state, attempt)) else None

    def _rows_of(self, state: State, attempt: AttemptRecord) -> pa.Table:
        return eval_files.resolve(state.eval_tables(), [attempt.id])

    def _staged(self, rows: Sequence[Row]) -> Staged:
        keys = {"name": self._name, "_attempt": self._own.id}
        tables = tables_of([row | keys for row in rows], self._ids, KEYS)
        return Staged(Entry(operation="evaluate"), evals=episode_files.encode(tables, EVALS))


def checked_eval_name(name: object) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= 256):
        raise ArgumentError(f"an evaluation's name is short printable text, got {name!r}")
    return name
