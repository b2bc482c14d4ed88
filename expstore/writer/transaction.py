"""Writing any amount of steps, episodes, evals and metrics in one commit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from expstore.errors import UsageError
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import Column, Schema
from expstore.schema.episode_rows import Row
from expstore.storage.log.state import State
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import AttemptRecord, EvaluationRecord, ImportRecord, new_id
from expstore.storage.tables import episode_files, metric_files
from expstore.writer.evals.attempts import checked_eval_name, encode_evals
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.commit_at_end import CommitAtEnd, Uploaded
from expstore.writer.pipeline.pipeline import Pipeline
from expstore.writer.pipeline.policies import Envs

# The reader of a source needs memory too, so these chunks are smaller than a writer's.
_CHUNK_BYTES = 16 * 2**20


class Transaction:
    """A pipeline that commits at the end, together with the small tables that go with its steps.

    Use it in a `with` block, which removes the uploads unless they were committed or handed over.
    """

    def __init__(self, policy: CommitAtEnd, options: WriterOptions) -> None:
        self.state = policy.state
        self._policy = policy
        self._uploaded = policy.uploaded
        self._folder = policy.state.log.folder
        self._pipeline = Pipeline(policy, options, chunk_bytes=_CHUNK_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pipeline.background.stop(UsageError("this transaction has ended"))
        # An upload that is under way must be known before the uploads can be removed.
        self._pipeline.background.join()
        self._policy.__exit__(*exception)

    @property
    def schema(self) -> Schema:
        """The store's columns, and those that this transaction adds."""
        return self._pipeline.schema

    def define(self, columns: Sequence[Column], envs: Envs | None = None) -> None:
        """Add columns and envs. Raises `SchemaError` if a column contradicts `schema`."""
        self._pipeline.define(lambda schema: columns, envs)

    def new_ids(self, episodes: int) -> Array:
        """Ids for so many episodes, which no other writer has."""
        return self._pipeline.new_ids(episodes)

    def add(self, block: Block, unfinished: Iterable[int] = ()) -> None:
        """Add steps that have their `episode` and `t`, and name episodes that will get no more."""
        try:
            self._pipeline.accept(lambda: self._pipeline.append(block))
        except Exception as error:
            # The block is missing, so a commit must fail even if the caller goes on.
            self._pipeline.background.stop(error)
            raise
        self._pipeline.leave_unfinished(unfinished)

    def add_episodes(self, tables: Iterable[pa.Table]) -> None:
        """Add rows of the episodes table that have no steps."""
        for upload in episode_files.encode(tables):
            self._uploaded.episodes.append(upload.store(self._folder))

    def add_evals(self, name: str, rows: Sequence[Row]) -> None:
        """Add an evaluation, in place of any that had this name when the transaction began."""
        attempt = AttemptRecord(id=new_id(), settings={}, is_complete=True)
        checked_eval_name(name)
        for upload in encode_evals(name, attempt, rows, iter(self.new_ids(len(rows)).tolist())):
            self._uploaded.evals.append(upload.store(self._folder))
        self._uploaded.evaluations[name] = EvaluationRecord(shown=attempt, pending=None)

    def add_metrics(self, table: pa.Table) -> None:
        """Add rows of the metrics table."""
        runs = table["run"].unique().to_pylist()
        for upload in metric_files.encode(table, "metrics"):
            self._uploaded.metrics.append(replace(upload.store(self._folder), runs=runs))

    def delete(self, episodes: Array) -> None:
        """Delete the episodes with these ids."""
        if len(episodes):
            self.add_episodes([episode_files.tombstones(np.sort(episodes))])

    def hand_over(self) -> Uploaded:
        """Upload what is left, for another process to adopt and commit."""
        self._pipeline.flush()
        return self._policy.hand_over()

    def commit(
        self,
        imports: Mapping[str, ImportRecord] | None = None,
        check: Callable[[State], None] | None = None,
        card_for: Callable[[State], Document] | None = None,
    ) -> None:
        """Upload what is left, and commit it all. The arguments are as in `CommitAtEnd.commit`."""
        self._pipeline.flush()
        self._policy.commit(imports, check, card_for)
        self._pipeline.advice.give()
