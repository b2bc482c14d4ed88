"""Any amount of data for one commit: files are uploaded as they fill, and listed at the end."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from expstore.errors import DamageError, EvalExistsError, StaleUploadError
from expstore.schema.block import Block
from expstore.schema.columns import BUILT_IN, Array, Column, Schema
from expstore.storage.log.commit import Committer
from expstore.storage.log.log import Log
from expstore.storage.log.state import State
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import (
    AttemptRecord,
    ColumnRecord,
    Entry,
    EvaluationRecord,
    ImportRecord,
    new_id,
)
from expstore.storage.records.files import UPLOAD_SECONDS, File, MetricFile, Shard, Upload
from expstore.storage.tables import episode_files, metric_files
from expstore.storage.tables.eval_files import EVALS, KEYS
from expstore.writer.evals.attempts import Row, checked_eval_name, tables_of
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.definitions import Definitions
from expstore.writer.pipeline.rotation import Rotation, Sealed

_CHUNK_BYTES = 16 * 2**20
_BYTES_PER_ARRAY = 200


@dataclass
class Uploaded:
    """What a transaction has stored and not committed. Several can make one commit."""

    columns: list[Column] = field(default_factory=list)
    steps: list[Shard] = field(default_factory=list)
    episodes: list[File] = field(default_factory=list)
    evals: list[File] = field(default_factory=list)
    metrics: list[MetricFile] = field(default_factory=list)

    @property
    def file_lists(self) -> list[list[Any]]:
        return [self.steps, self.episodes, self.evals, self.metrics]


class Transaction:
    """Until `commit` the store shows nothing of it, not even its columns.

    Use it in a `with` block, which removes the uploads if it ends before `commit` was called.
    """

    def __init__(self, state: State, options: WriterOptions, ids: range = range(0)) -> None:
        """`ids` have been claimed for it, and it claims more if it needs them."""
        self.state, self.schema = state, state.schema
        self.envs: dict[str, Document] = {}
        self._started, self._uploaded = time.time(), Uploaded()
        self._evaluations: dict[str, EvaluationRecord] = {}
        self._definitions, self._rotation = (
            Definitions(state, ids),
            Rotation(options, keep_steps=True),
        )
        self._blocks: list[Block] = []
        self._unfinished: list[int] = []
        self._held = 0
        self._encoder = ThreadPoolExecutor(1, "expstore-transaction")
        self._encoding: Future[None] | None = None
        self._is_handed_over = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._encoder.shutdown()
        if not self._is_handed_over:
            for files in self._uploaded.file_lists:
                for record in files:
                    self.state.log.folder.remove(record.path)

    def define(self, columns: Sequence[Column]) -> None:
        new = [column for column in columns if column.name not in self.schema]
        self.schema = self.schema.extended(c for c in columns if c not in BUILT_IN)
        self._uploaded.columns += new

    def new_ids(self, episodes: int) -> Array:
        self._definitions.reserve(episodes)
        return self._definitions.new_ids(episodes)

    def add(self, block: Block, unfinished: Iterable[int] = ()) -> None:
        """Steps that have their `episode` and `t`, and episodes that will get no more."""
        self._blocks.append(block)
        self._unfinished += unfinished
        self._held += block.nbytes + _BYTES_PER_ARRAY * len(block.values)
        if self._held >= _CHUNK_BYTES:
            self._submit()

    def add_episodes(self, tables: Iterable[pa.Table]) -> None:
        self._store(self._uploaded.episodes, episode_files.encode(tables))

    def add_evals(self, name: str, rows: Sequence[Row]) -> None:
        """They replace the evaluation that had this name when the transaction began, if any."""
        attempt = AttemptRecord(id=new_id(), settings={}, is_complete=True)
        keys = {"name": checked_eval_name(name), "_attempt": attempt.id}
        ids = iter(self.new_ids(len(rows)).tolist())
        tables = tables_of([row | keys for row in rows], ids, KEYS)
        self._store(self._uploaded.evals, episode_files.encode(tables, EVALS))
        self._evaluations[name] = EvaluationRecord(shown=attempt, pending=None)

    def add_metrics(self, table: pa.Table) -> None:
        runs = table["run"].unique().to_pylist()
        uploads = metric_files.encode(table, "metrics")
        self._store(
            self._uploaded.metrics, (Upload(u.data, replace(u.file, runs=runs)) for u in uploads)
        )

    def delete(self, episodes: Array) -> None:
        if len(episodes):
            self.add_episodes([episode_files.tombstones(np.sort(episodes))])

    def hand_over(self) -> Uploaded:
        """Upload what is left, for another transaction to `adopt`."""
        self._finish()
        self._is_handed_over = True
        return self._uploaded

    def adopt(self, uploaded: Uploaded) -> None:
        self.define(uploaded.columns)
        for own, files in zip(self._uploaded.file_lists, uploaded.file_lists, strict=True):
            own += files

    def commit(
        self, imports: Mapping[str, ImportRecord], check: Callable[[State], None] | None = None
    ) -> State:
        """`check` sees the state just before the commit, and may raise to prevent it."""
        self._finish()
        checked = self.state.version

        def prepare(state: State) -> Entry:
            nonlocal checked
            self._is_handed_over = False
            if check:
                check(state)
            state.schema.extended(self._uploaded.columns)
            for name in self._evaluations:
                if state.evaluations.get(name) != self.state.evaluations.get(name):
                    raise EvalExistsError(f"another process has just made the evaluation {name!r}")
            if time.time() - self._started > UPLOAD_SECONDS:
                self._outlive_vacuums(range(checked + 1, state.version + 1))
                checked = state.version
            # From here on the entry may land, whatever error we hear of.
            self._is_handed_over = True
            return self._entry(state.schema, imports)

        return Committer(self.state.log).transact(self.state, prepare)

    def _entry(self, known: Schema, imports: Mapping[str, ImportRecord]) -> Entry:
        uploaded = self._uploaded
        columns = [ColumnRecord.of(c) for c in uploaded.columns if c.name not in known]
        is_import = imports or columns or self.envs or self._evaluations or uploaded.metrics
        return Entry(
            operation="import" if is_import else "append",
            columns=columns,
            envs=self.envs,
            steps=uploaded.steps,
            episodes=uploaded.episodes,
            evals=uploaded.evals,
            evaluations=self._evaluations,
            metrics=uploaded.metrics,
            imports=dict(imports),
        )

    def _outlive_vacuums(self, versions: range) -> None:
        """A vacuum may have chosen our older files for removal, but no name made after it."""
        folder = self.state.log.folder
        if any(entry.operation == "vacuum" for entry in self.state.log.entries(versions)):
            for files in self._uploaded.file_lists:
                for position, record in enumerate(files):
                    try:
                        data = record.read(folder)
                    except DamageError as error:
                        raise StaleUploadError(
                            "a vacuum removed files that were waiting for this commit; try again"
                        ) from error
                    files[position] = Upload(data, record).renamed().store(folder)
                    folder.remove(record.path)

    def _finish(self) -> None:
        self._submit()
        self._wait()
        self._rotation.seal()
        upload_sealed(self.state.log, self._uploaded, self._rotation.sealed)

    def _wait(self) -> None:
        if self._encoding:
            self._encoding.result()

    def _submit(self) -> None:
        self._wait()
        blocks = [block for block in self._blocks if block.rows]
        self._encoding = self._encoder.submit(self._encode, blocks, self._unfinished, self.schema)
        self._blocks, self._unfinished, self._held = [], [], 0

    def _encode(self, blocks: list[Block], unfinished: list[int], schema: Schema) -> None:
        if blocks:
            self._rotation.add(Block.concat(blocks), schema)
        self._rotation.ledger.forget(unfinished)
        upload_sealed(self.state.log, self._uploaded, self._rotation.sealed)

    def _store(self, files: list[Any], uploads: Iterable[Upload[Any]]) -> None:
        files += (upload.store(self.state.log.folder) for upload in uploads)


def upload_sealed(log: Log, uploaded: Uploaded, sealed: list[Sealed]) -> None:
    """Empty the list into the store's folders. After an error, the next call goes on from there."""
    while sealed:
        shard, tables = sealed[0]
        steps = [shard.store(log.folder)] if shard else []
        episodes = [upload.store(log.folder) for upload in episode_files.encode(tables)]
        uploaded.steps += steps
        uploaded.episodes += episodes
        del sealed[0]
