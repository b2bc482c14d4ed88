"""The commit policy for work that must land whole: files are uploaded, and one entry lists them."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from expstore.errors import DamageError, EvalExistsError, StaleUploadError
from expstore.schema.columns import Column, Schema
from expstore.storage.log.commit import Committer
from expstore.storage.log.state import State
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import (
    ColumnRecord,
    Entry,
    EvaluationRecord,
    ImportRecord,
    card_as_envs,
)
from expstore.storage.records.files import UPLOAD_SECONDS, File, MetricFile, Shard, Upload
from expstore.storage.tables import episode_files
from expstore.writer.pipeline.policies import CommitPolicy, Envs, NeededColumns, missing_columns
from expstore.writer.pipeline.rotation import Sealed


@dataclass
class Uploaded:
    """What has been stored and not committed. One commit may list that of several processes."""

    columns: list[Column] = field(default_factory=list)
    envs: dict[str, Document] = field(default_factory=dict)
    steps: list[Shard] = field(default_factory=list)
    episodes: list[File] = field(default_factory=list)
    evals: list[File] = field(default_factory=list)
    evaluations: dict[str, EvaluationRecord] = field(default_factory=dict)
    metrics: list[MetricFile] = field(default_factory=list)

    @property
    def file_lists(self) -> list[list[Any]]:
        return [self.steps, self.episodes, self.evals, self.metrics]


class CommitAtEnd(CommitPolicy):
    """Until `commit`, the store shows none of the rows.

    Use it in a `with` block, which removes the uploads unless they were committed or handed over.

    Args:
        state: The version that the work starts from.
        ids: Episode ids that have been claimed for it. It claims more if it needs them.
        shares_columns: Commit new columns at once, so that workers which write side by side agree
            on their dtypes. Otherwise the columns too wait for `commit`.
    """

    def __init__(
        self, state: State, ids: range = range(0), *, shares_columns: bool = False
    ) -> None:
        super().__init__(state, ids)
        self.uploaded = Uploaded()
        self._shares_columns = shares_columns
        self._uncommitted_schema = state.schema
        self._folder = state.log.folder
        self._started = time.time()
        self._keeps_uploads = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._keeps_uploads:
            for files in self.uploaded.file_lists:
                for file in files:
                    self._folder.remove(file.path)

    @property
    def schema(self) -> Schema:
        return self.state.schema if self._shares_columns else self._uncommitted_schema

    def define(self, needed: NeededColumns, envs: Envs | None = None) -> None:
        if self._shares_columns:
            super().define(needed, envs)
            return
        columns = missing_columns(self.schema, needed)
        self._uncommitted_schema = self.schema.extended(columns)
        self.uploaded.columns += columns
        self.uploaded.envs |= envs or {}

    def publish(self, sealed: list[Sealed]) -> None:
        while sealed:
            shard, tables = sealed[0]
            steps = [shard.store(self._folder)] if shard else []
            episodes = [upload.store(self._folder) for upload in episode_files.encode(tables)]
            self.uploaded.steps.extend(steps)
            self.uploaded.episodes.extend(episodes)
            del sealed[0]

    def hand_over(self) -> Uploaded:
        """Leave the uploads for another process to `adopt` and commit."""
        self._keeps_uploads = True
        return self.uploaded

    def adopt(self, uploaded: Uploaded) -> None:
        """Make another process's shards part of this commit."""
        self.define(lambda schema: uploaded.columns, uploaded.envs)
        for ours, theirs in zip(self.uploaded.file_lists, uploaded.file_lists, strict=True):
            ours += theirs

    def commit(
        self,
        imports: Mapping[str, ImportRecord] | None = None,
        check: Callable[[State], None] | None = None,
        card_for: Callable[[State], Document] | None = None,
    ) -> None:
        """Add one entry that lists all that was uploaded, and these records of imports.

        `check` sees the state just before the commit, and may raise to prevent it. `card_for` sees
        it too, and returns the card that the store is to have.
        """
        checked_until = self.state.version

        def prepare(newest: State) -> Entry:
            nonlocal checked_until
            self._keeps_uploads = False
            if check:
                check(newest)
            self._check_no_conflict(newest)
            if time.time() - self._started > UPLOAD_SECONDS:
                self._rename_if_vacuumed(range(checked_until + 1, newest.version + 1))
                checked_until = newest.version
            card = card_for(newest) if card_for else newest.card
            envs = self.uploaded.envs | (card_as_envs(card) if card != newest.card else {})
            # From here on the entry may land, whatever error we hear of.
            self._keeps_uploads = True
            return self._entry(newest.schema, dict(imports or {}), envs)

        Committer(self.state.log).transact(self.state, prepare)

    def _check_no_conflict(self, newest: State) -> None:
        newest.schema.extended(self.uploaded.columns)
        for name in self.uploaded.evaluations:
            if newest.evaluations.get(name) != self.state.evaluations.get(name):
                raise EvalExistsError(f"another process has just made the evaluation {name!r}")

    def _entry(
        self, known: Schema, imports: dict[str, ImportRecord], envs: dict[str, Document]
    ) -> Entry:
        uploaded = self.uploaded
        columns = [column for column in uploaded.columns if column.name not in known]
        is_import = imports or columns or envs or uploaded.evaluations or uploaded.metrics
        return Entry(
            operation="import" if is_import else "append",
            columns=list(map(ColumnRecord.of, columns)),
            envs=envs,
            steps=uploaded.steps,
            episodes=uploaded.episodes,
            evals=uploaded.evals,
            evaluations=uploaded.evaluations,
            metrics=uploaded.metrics,
            imports=imports,
        )

    def _rename_if_vacuumed(self, versions: range) -> None:
        """Store the files anew if one of these versions is a vacuum, which may yet remove them."""
        if not any(entry.operation == "vacuum" for entry in self.state.log.entries(versions)):
            return
        for files in self.uploaded.file_lists:
            for position, file in enumerate(files):
                try:
                    data = file.read(self._folder)
                except DamageError as error:
                    raise StaleUploadError(
                        "a vacuum removed files that were waiting for this commit; try again"
                    ) from error
                files[position] = Upload([data], file).renamed().store(self._folder)
                self._folder.remove(file.path)
