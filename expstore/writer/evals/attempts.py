"""Committing an evaluation's rows, so that its name always means one whole attempt."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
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
from expstore.storage.records.files import File, Upload
from expstore.storage.tables import episode_files, eval_files
from expstore.storage.tables.eval_files import EVALS, KEYS
from expstore.support.arguments import consent
from expstore.writer.pipeline.episode_ids import EpisodeIds


def checked_eval_name(name: object) -> str:
    """The name, if an evaluation may have it. Raises `ArgumentError` otherwise."""
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= 256):
        raise ArgumentError(f"an evaluation's name is short printable text, got {name!r}")
    return name


def checked_eval_tags(tags: Mapping[str, Any] | None) -> dict[str, Scalar | None]:
    """The tags as `checked_tags` gives them, unless one is named as a key of the evals table."""
    checked = checked_tags(tags)
    if taken := checked.keys() & KEYS.names:
        raise SchemaError(f"tag {taken.pop()!r} is reserved: the evals table has such a column")
    return checked


def encode_evals(
    name: str, attempt: AttemptRecord, rows: Sequence[Row], ids: Iterator[int]
) -> Iterable[Upload[File]]:
    """Files of the evals table that hold these rows, as part of this attempt at `name`."""
    keys = {"name": name, "_attempt": attempt.id}
    return episode_files.encode(tables_of([row | keys for row in rows], ids, KEYS), EVALS)


class Attempt:
    """One try at the evaluation `name`. Making one commits its start.

    Readers see a name's shown attempt. The first attempt is shown as it goes, and one that
    overwrites is pending until `finish`. To `resume` an attempt, `settings` must equal its own.
    """

    def __init__(
        self, state: State, name: str, settings: Document, *, overwrite: bool, resume: bool
    ) -> None:
        self._name = checked_eval_name(name)
        overwrite = consent("overwrite", overwrite)
        self._record = AttemptRecord(id=new_id(), settings=settings, is_complete=False)
        self._committer = Committer(state.log)
        self._state = self._committer.transact(state, partial(self._begin, overwrite, resume))
        self._ids = iter(EpisodeIds(state.log).claim())

    def rows(self) -> pa.Table:
        """The rows that this attempt had when it began, or all of them after `finish`."""
        return _rows_of(self._state, self._record)

    def add(self, rows: Sequence[Row]) -> None:
        """Commit rows that have `index`, and any built-in columns, tags and infos."""
        self._committer.append(self._staged(rows).upload(self._state.log))

    def finish(self, rows: Sequence[Row] = ()) -> None:
        """Commit the last rows, and show this attempt in place of any other, in one step."""
        entry = self._staged(rows).upload(self._state.log)

        def prepare(state: State) -> Entry:
            shown, pending = self._attempts_in(state)
            if not (self._is_this(shown) or self._is_this(pending)):
                raise UsageError(f"another process has taken over the evaluation {self._name!r}")
            complete = replace(self._record, is_complete=True)
            still_pending = pending if self._is_this(shown) else None
            record = EvaluationRecord(shown=complete, pending=still_pending)
            return replace(entry, evaluations={self._name: record})

        self._state = self._committer.transact(self._state, prepare)

    def _attempts_in(self, state: State) -> tuple[AttemptRecord | None, AttemptRecord | None]:
        """The shown and the pending attempt at this name."""
        known = state.evaluations.get(self._name)
        return (known.shown, known.pending) if known else (None, None)

    def _is_this(self, attempt: AttemptRecord | None) -> bool:
        return attempt is not None and attempt.id == self._record.id

    def _begin(self, overwrite: bool, resume: bool, state: State) -> Entry:
        # An attempt that failed before its first row does not hold the name.
        shown, pending = (
            attempt if attempt and len(_rows_of(state, attempt)) else None
            for attempt in self._attempts_in(state)
        )
        unfinished = shown if shown and not shown.is_complete else None
        earlier = (pending or unfinished) if overwrite else shown
        if resume and earlier:
            self._resume(earlier)
        elif shown and not overwrite:
            raise EvalExistsError(
                f"there is already an evaluation {self._name!r}; choose another name, or pass "
                "overwrite or resume (--overwrite or --resume)"
            )
        if shown and not self._is_this(shown):
            record = EvaluationRecord(shown=shown, pending=self._record)
        else:
            record = EvaluationRecord(shown=self._record, pending=pending if shown else None)
        return Entry(operation="evaluate", evaluations={self._name: record})

    def _resume(self, earlier: AttemptRecord) -> None:
        before = earlier.settings
        now = self._record.settings
        for key in {*before, *now}:
            if before.get(key) != now.get(key):
                raise ArgumentError(
                    f"cannot resume {self._name!r}: its {key} was {before.get(key)}, and is now "
                    f"{now.get(key)}; start it afresh with overwrite alone, or choose another name"
                )
        self._record = replace(earlier, is_complete=False)

    def _staged(self, rows: Sequence[Row]) -> Staged:
        evals = encode_evals(self._name, self._record, rows, self._ids)
        return Staged(Entry(operation="evaluate"), evals=evals)


def _rows_of(state: State, attempt: AttemptRecord) -> pa.Table:
    return eval_files.resolve(state.eval_tables(), [attempt.id])
