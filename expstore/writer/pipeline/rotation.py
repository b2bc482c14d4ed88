"""Cutting a writer's rows into shards."""

from functools import partial
from operator import call
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from expstore.schema.block import Block
from expstore.schema.cells.clips import cuts_from
from expstore.schema.columns import Schema, encoded_columns
from expstore.schema.episodes import END_FACTS, START_FACTS
from expstore.schema.successors import slice_with_finals, whole_successors, without_implied_finals
from expstore.storage.records.files import Shard, Upload
from expstore.storage.shards.builder import ShardBuilder
from expstore.support.cores import map_on_all_cores
from expstore.writer.options import MAX_BYTES, WriterOptions
from expstore.writer.pipeline.clip_encoder import ClipEncoder
from expstore.writer.pipeline.codec_advice import CodecAdvice
from expstore.writer.pipeline.ledger import Ledger
from expstore.writer.pipeline.verdicts import Verdicts

_MAX_LEDGER_BYTES = 32 * 2**20
# Pictures that wait for the rest of their clips may take this much, before the clips are cut short.
_MAX_WAITING_BYTES = 2**30
# From this many rows on, the ledger takes long enough to run beside the encoding.
_ROWS_WORTH_A_THREAD = 2**15
# A shard this close to `max_bytes` is full; topping it up would only add tiny row groups.
_NEARLY_FULL = 0.9
# Until a block has been measured, its encoding is taken to be this many times its size.
_FIRST_EXPANSION = {"parquet": 1.0, "jsonl": 8.0}


class Sealed(NamedTuple):
    """A finished shard, unless steps are not kept, and the episode rows that go with it."""

    shard: Upload[Shard] | None
    episodes: list[pa.Table]


class Rotation:
    """Encodes rows into an open shard. Once that is full it is sealed, and waits in `sealed`."""

    def __init__(self, options: WriterOptions, keep_steps: bool) -> None:
        self._options = options
        self._keep_steps = keep_steps
        self._ledger = Ledger(keep_steps)
        self._clips = ClipEncoder()
        self.advice = CodecAdvice()
        self.verdicts = Verdicts()
        self.sealed: list[Sealed] = []
        self._shard: ShardBuilder | None = None
        self._rows = 0
        self._names: set[str] = set()
        self._nullable: set[str] = set()
        self._encoded_row_bytes: float | None = None

    def add(self, block: Block, schema: Schema) -> None:
        """Encode these rows, sealing as many shards as they fill."""
        block = self.verdicts.without_discarded(block)
        has_codecs = bool(encoded_columns(schema))
        following = None
        start = 0
        while start < block.rows:
            stop = start + self._room(block)
            if stop < block.rows and has_codecs:
                stop = int(cuts_from(block, np.array([stop]))[0])
            if stop < block.rows:
                following = whole_successors(block) if following is None else following
                piece = slice_with_finals(block, following, start, stop)
            else:
                piece = block.slice(start, stop)
            if has_codecs and self._keep_steps:
                self._add_through_clips(piece, schema)
            else:
                self._add_piece(without_implied_finals(piece.in_runs()), schema)
            start = stop

    def leave_unfinished(self, episodes: list[int]) -> None:
        """Note that these episodes will get no more rows."""
        self._clips.unfinished += episodes
        if not self._clips.rows:
            self._empty_clips()

    def seal(self) -> None:
        """End the open shard, if there are any rows or verdicts."""
        self._empty_clips()
        self._end_shard()
        self.verdicts.forget_settled()

    def _end_shard(self) -> None:
        # A verdict makes an episode row even if there are no steps.
        if episodes := self.verdicts.applied_to(self._ledger.take()):
            shard = self._shard.finish() if self._shard else None
            self.sealed.append(Sealed(shard, episodes))
            self._shard = None
            self._rows = 0

    @property
    def _size(self) -> int:
        """The bytes of the open shard, with those of the encoded rows that it is still to get."""
        return (self._shard.size if self._shard else 0) + self._clips.encoded_bytes

    def _is_full(self) -> bool:
        return (
            self._rows + self._clips.rows >= self._options.max_rows
            or self._size >= _NEARLY_FULL * self._options.max_bytes
            or self._ledger.nbytes >= _MAX_LEDGER_BYTES
        )

    def _add_through_clips(self, piece: Block, schema: Schema) -> None:
        """Rows gather in the encoder, since each time that it is emptied costs some key frames."""
        clips = self._clips
        clips.add(piece, schema)
        if clips.encoded_rows:
            self._encoded_row_bytes = clips.encoded_bytes / clips.encoded_rows
        is_large = clips.encoded_bytes >= MAX_BYTES or clips.waiting_bytes >= _MAX_WAITING_BYTES
        if is_large or self._is_full():
            self._empty_clips()

    def _empty_clips(self) -> None:
        if self._clips.rows:
            self._add_piece(self._clips.take(), self._clips.schema)
        self._ledger.forget(self._clips.take_unfinished())

    def _room(self, block: Block) -> int:
        """How many more rows the open shard should take."""
        options = self._options
        rows = options.max_rows - self._rows - self._clips.rows
        # Long tags on short episodes can outweigh the steps.
        facts_bytes = block.select([START_FACTS, END_FACTS]).nbytes
        rows = min(rows, block.rows * _MAX_LEDGER_BYTES // max(facts_bytes, 1))
        if self._keep_steps:
            if self._encoded_row_bytes is None:
                self._encoded_row_bytes = (
                    block.nbytes / block.rows * _FIRST_EXPANSION[options.format]
                )
            free = options.max_bytes - self._size
            rows = min(rows, int(free / self._encoded_row_bytes))
        return max(1, rows)

    def _add_piece(self, piece: Block, schema: Schema) -> None:
        tasks = [partial(self._ledger.add, piece)]
        if self._keep_steps:
            self.advice.look_at(piece, schema)
            steps = piece.select(schema.stored)
            tasks.append(partial(self._encode, steps, self._shard_for(steps, schema)))
        if piece.rows >= _ROWS_WORTH_A_THREAD:
            map_on_all_cores(call, tasks)
        else:
            for task in tasks:
                task()
        self._rows += piece.rows
        if self._is_full():
            self._end_shard()

    def _shard_for(self, steps: Block, schema: Schema) -> ShardBuilder:
        """The open shard, or a new one if that cannot hold these steps."""
        # Both sets only grow, so a column that comes and goes forces one rotation, not many.
        self._names.update(name for name in steps.values if name in schema)
        self._nullable.update(name for name in self._names if not steps.is_full(name))
        if self._shard and not self._shard.fits(steps):
            self._end_shard()
        if self._shard is None:
            columns = Schema(column for name, column in schema.items() if name in self._names)
            self._shard = ShardBuilder(
                columns, self._nullable, self._options.format, self._options.compress
            )
        return self._shard

    def _encode(self, steps: Block, shard: ShardBuilder) -> None:
        before = shard.size
        shard.add(steps)
        self._encoded_row_bytes = max(shard.size - before, 1) / steps.rows
