"""The public ring."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from expstore.errors import UsageError
from expstore.replay.memory.rows import UNBOUNDED
from expstore.replay.overwriting import overwrite
from expstore.replay.persistence import receiving
from expstore.replay.persistence.action_bounds import ActionBounds
from expstore.replay.persistence.contents import Contents
from expstore.replay.persistence.ring_file import RingFile
from expstore.replay.persistence.source import AnyDataset, AnyStore, Source
from expstore.replay.sampling.lookup import as_indices, check_filled, held_indices, read
from expstore.replay.sampling.plans.options import Offsets
from expstore.replay.sampling.plans.sequences import Pad
from expstore.replay.sampling.plans.table import PlanOptions, SequenceOptions, plan_for
from expstore.replay.sampling.population import Population, random_state
from expstore.replay.sampling.sampler import Batcher, Sampler
from expstore.replay.sampling.taking import read_around
from expstore.replay.sampling.uniform import Uniform
from expstore.replay.sharing import watch_forks
from expstore.schema.columns import Columns
from expstore.schema.containers import BatchLike
from expstore.schema.nesting import Batch
from expstore.schema.rollouts import Rollout
from expstore.schema.streams import checked_streams
from expstore.support.arguments import whole_number
from expstore.support.caching import cached_property
from expstore.support.interrupts import uninterrupted
from expstore.support.locks import reentrant_lock

# This is above every id that a store gives out.
_FIRST_EPISODE_BESIDE_A_STORE = 2**62


class RingBuffer(Sampler):
    """Steps in a memory-mapped file, to sample batches from. The oldest make room for the newest.

    Make one to `add` steps to, or get a dataset's from `Dataset.ring`.

    Batches are dicts of C-contiguous NumPy arrays, nested as they were written, and belong to the
    caller. Each carries `episode`, `t` and `ring_index`, which counts the rows ever added.

    Threads may share a ring. A `multiprocessing` worker, forked or spawned, maps the rows as they
    were when it got the ring, and draws its own batches. Any other pickle is a copy.

    Args:
        capacity: The most steps that it holds. With None it grows.
        dtypes: Dtypes by column name. Declaring one permits rounding to it.
        path: A local file. If it holds a ring, this one starts with its rows. `flush` writes to it.
        seed: Fixes the batches that are drawn.

    Raises:
        ArgumentError: The capacity, a dtype or the seed is invalid.
        DamageError: The file at `path` is not as it was written.
    """

    _takes_beta = False

    def __init__(
        self,
        capacity: SupportsIndex | None,
        *,
        dtypes: Mapping[str, Any] | None = None,
        path: str | os.PathLike[str] | None = None,
        seed: SupportsIndex | None = None,
    ) -> None:
        capacity = None if capacity is None else whole_number("capacity", capacity)
        seed = None if seed is None else whole_number("seed", seed, least=0)
        self._seeds = np.random.SeedSequence(seed)
        self._file = None if path is None else RingFile(path)
        self._hold(Contents(capacity, dtypes, self._file.directory if self._file else None))
        self._source: Source | None = None
        self._uniform = Uniform()
        # This is held through whole transfers to and from stores, and is taken before `_lock`.
        self._transferring = reentrant_lock()
        if self._file:
            self._file.open_pool(self._contents)
            weakref.finalize(self, self._file.save_at_end, self._contents)
        watch_forks(self)

    def __len__(self) -> int:
        with self._lock:
            return len(self._rows)

    @property
    def capacity(self) -> int | None:
        """The most rows it holds before evicting the oldest, or None if it grows."""
        return self._contents.capacity

    @property
    def nbytes(self) -> int:
        """Bytes in use, by the mapped rows and (roughly) by strings, streams and its index."""
        with self._lock:
            return self._rows.nbytes + self._intake.nbytes + self._contents.reaches.nbytes

    def add(self, batch: BatchLike, *, stream: ArrayLike = 0) -> None:
        """Append a copy of a batch of any size. The first rows choose the ring's columns.

        Args:
            batch: As in `Writer.write`: a dict of arrays of shape (rows, ...), maybe nested.
            stream: As in `Writer.write`: whose episode the rows continue, or one for each row.

        Raises:
            SchemaError: The columns differ from the ring's. Nothing is added.
            StorageError: The disk is full. Some rows may have been added, and `last` shows which.
        """
        with self._to_change():
            self._intake.add(batch, stream)

    def add_step(self, step: BatchLike, *, stream: SupportsIndex | str = 0) -> None:
        """Append a copy of one step, as `add` does for a batch.

        Args:
            step: A batch whose values have no row axis.
            stream: Whose episode the step continues.

        Raises:
            SchemaError: As in `add`.
        """
        with self._to_change():
            self._intake.add_step(step, stream)

    def add_rollout(self, batch: BatchLike) -> None:
        """Append T steps of each of N envs, as T calls of `add` with `stream=range(N)` would.

        Args:
            batch: As in `Writer.write_rollout`: arrays of shape (T, N, ...). Lane n is stream n, so
                its episode goes on from one rollout to the next until a flag ends it.

        Raises:
            SchemaError: The arrays do not share their first two axes, or the columns differ from
                the ring's. Nothing is added.
            StorageError: As in `add`.
        """
        rollout = Rollout(batch)
        with self._to_change():
            self._intake.add_rollout(rollout)

    def end(self, stream: ArrayLike = 0) -> None:
        """Leave a stream's open episode unfinished, so that its next row starts a new one.

        Args:
            stream: One stream or several. No flag of their rows is changed.
        """
        keys = checked_streams(stream)
        with self._to_change():
            self._intake.end(keys)

    def add_field(
        self,
        name: str,
        shape: SupportsIndex | tuple[SupportsIndex, ...],
        dtype: DTypeLike,
        default: Any = 0,
    ) -> None:
        """Add a column.

        Args:
            name: Its flat name, with slashes for nesting.
            shape: The shape of one row's value.
            dtype: Its dtype.
            default: The value of the rows so far, and of later ones that leave the column out.

        Raises:
            SchemaError: The name is taken or reserved.
        """
        with self._to_change(), uninterrupted():
            self._intake.add_field(name, shape, dtype, default)

    def set(self, ring_index: ArrayLike, values: Mapping[str, Any]) -> None:
        """Change columns of rows that it holds, such as recurrent states or reanalysed targets.

        Pickles, `flush` and the next `save_latest` have the new values, but rows that were saved
        are not written again. A column that was compressed as pictures is held raw from now on.

        Args:
            ring_index: Integers of any shape. Evicted rows are ignored, and of a repeated index the
                last counts. Padding has the index 0, so leave that out by its mask.
            values: A dict, maybe nested, of arrays whose leading axes are those of `ring_index`.

        Raises:
            NotFoundError: There is no such column. Nothing is changed by this or any other error.
            NotHeldError: An index was never filled.
            SchemaError: The values do not fit their column, or that is `obs`, `next_obs`, a flag or
                one that the ring fills in.
        """
        indices = as_indices(ring_index)
        with self._to_change(), uninterrupted():
            check_filled(indices, self._rows)
            overwrite(self._contents, indices, values)

    def sample(
        self,
        batch_size: SupportsIndex,
        *,
        columns: Columns = None,
        n_step: SupportsIndex = 1,
        gamma: float = 0.99,
        out: Batch | None = None,
        **options: Unpack[PlanOptions],
    ) -> Batch:
        """Draw rows uniformly and with replacement from all that the ring holds.

        With `next_obs` among the columns, rows whose successor is unknown are never drawn.

        Args:
            batch_size: How many rows to draw.
            columns: A name, a list of names, or a function that tests each flat name. None is all.
            n_step: Above 1, each row covers up to this many steps of its episode. `reward` is then
                their discounted sum, `next_obs` and the flags are the last one's, and
                `n_step_discount` is `gamma` to the power of their number.
            gamma: The discount for `n_step`.
            out: A batch of the same columns and size, to fill and return in place of a new one.
            **options: `offsets` and `goals`.

                `offsets` maps the name of a column, of a dict of columns or of a goal to steps from
                the drawn row, such as `{"obs": [-1, 0], "action": range(16)}`. Beyond an episode's
                ends or a jump the nearest row repeats, and `offset_padding[name]` is true. Those of
                `next_obs` count from the last of the n steps, and those of a goal from the goal.

                `goals` maps each new name to a `Goal`. The batch has it under that name, and the
                steps to it in `goal_distance[name]`. Rows with no successor are then never drawn.

        Returns:
            A batch of arrays of shape (batch_size, ...), or (batch_size, offsets, ...).

        Raises:
            ArgumentError: An option is unknown, or has a wrong type or value.
            NotFoundError: An option names no column.
            TooLargeError: The batch would not fit in memory.
            UsageError: There is no row to draw.
        """
        size = whole_number("batch_size", batch_size)
        plan = plan_for("sample", (n_step, gamma), options)
        return self._batcher.draw(self._uniform.choose, size, plan, columns, out=out)

    def sample_sequences(
        self,
        batch_size: SupportsIndex,
        length: SupportsIndex,
        *,
        columns: Columns = None,
        pad: Pad = None,
        **options: Unpack[SequenceOptions],
    ) -> Batch:
        """Draw windows of consecutive steps. Every window is equally likely.

        By default a window lies in one episode. The ring warns once if most rows are in no window.

        Args:
            batch_size: How many windows to draw.
            length: The steps in each.
            columns: As in `sample`.
            pad: With None every window is whole. With "end" one may start at any row, and with
                "start" end at any. The steps that it lacks are zeros, and true in `is_padding`.
            **options: With `across_episodes=True`, a window goes on after an episode's end or a
                jump with the next row of its stream, or for rows from a store with the next
                episode. `is_first` is true there, at the window's first step, and where a column of
                that name is. No row is skipped, so `next_obs` comes with `has_next`.

        Returns:
            A batch of arrays of shape (batch_size, length, ...).

        Raises:
            UsageError: There is no window to draw.
        """
        size = whole_number("batch_size", batch_size)
        plan = plan_for("sample_sequences", (length, pad), options)
        return self._batcher.draw(self._uniform.choose, size, plan, columns)

    def sample_episodes(self, batch_size: SupportsIndex, *, columns: Columns = None) -> Batch:
        """Draw finished episodes that the ring holds all of, uniformly and with replacement.

        Args:
            batch_size: How many episodes to draw.
            columns: As in `sample`. No row is skipped, so `next_obs` comes with `has_next`.

        Returns:
            A batch of arrays of shape (batch_size, steps of the longest drawn, ...). The steps that
            an episode lacks are zeros, and true in `is_padding`.

        Raises:
            SchemaError: The ring was made without `terminated` and `truncated`.
            UsageError: There is no episode to draw.
        """
        size = whole_number("batch_size", batch_size)
        plan = plan_for("sample_episodes", (), {})
        return self._batcher.draw(self._uniform.choose, size, plan, columns)

    def take(
        self, ring_index: ArrayLike, *, columns: Columns = None, offsets: Offsets | None = None
    ) -> Batch:
        """Read rows by their indices.

        Args:
            ring_index: Integers of any shape.
            columns: As in `sample`.
            offsets: As in `sample`.

        Returns:
            A batch as from `last`, whose leading axes are those of `ring_index`.

        Raises:
            NotHeldError: A row was evicted or was never filled. It is an `IndexError`.
        """
        with self._lock:
            indices = held_indices(ring_index, self._rows)
            if offsets is None:
                return read(self._rows, indices, columns)
            return read_around(self._population, indices, columns, offsets)

    def last(self, n: SupportsIndex, *, columns: Columns = None) -> Batch:
        """Read the newest rows.

        Args:
            n: How many rows to read. If the ring holds fewer, all are read.
            columns: As in `sample`.

        Returns:
            A batch, oldest first. A row with no successor repeats `obs` as its `next_obs`, and is
            false in `has_next` unless it is terminated.
        """
        n = whole_number("n", n, least=0)
        with self._lock:
            rows = self._rows
            return read(rows, np.arange(max(rows.start, rows.stop - n), rows.stop), columns)

    def all(self, *, columns: Columns = None) -> Batch:
        """Read every row.

        Args:
            columns: As in `sample`.

        Returns:
            A batch as from `last`.
        """
        return self.last(UNBOUNDED, columns=columns)

    def refresh(self) -> int:
        """Add the steps that its selection has gained by the store's newest version.

        Returns:
            How many were added. None is added twice, even after an error, and none is taken back.

        Raises:
            UsageError: The ring was not made by `Dataset.ring`.
        """
        if self._source is None:
            raise UsageError("this ring follows no store; make one with dataset.ring()")
        with self._transferring:
            return receiving.follow(self._contents, self._source, refresh=True)

    def load(
        self, dataset: AnyDataset | str | os.PathLike[str], *, fill: Mapping[str, Any] | None = None
    ) -> int:
        """Append a dataset's steps, or the newest that fit, as new episodes.

        An empty ring takes the columns of `dataset.read(fill=fill)`, and any other keeps its own.

        Args:
            dataset: A dataset, or the URI of a store.
            fill: As in `Dataset.read`.

        Returns:
            How many steps were added. After an error, those that were added until then stay.

        Raises:
            SchemaError: The dataset's columns do not fit the ring's.
        """
        added: int = self._store_link.load(dataset, fill)
        return added

    def save_latest(
        self, store: AnyStore | str | os.PathLike[str], *, allow_gaps: bool = False
    ) -> int:
        """Write the rows added since the last save, durably.

        Episodes go on from one save to the next. Rows that came from a store are not saved again,
        and `refresh` does not bring back those that were saved. A pickle or a worker's ring is a
        copy, and saves the rows that were unsaved when it was made, even if the original has too.

        Args:
            store: A writable store, or its URI.
            allow_gaps: Whether to go on if unsaved rows were evicted.

        Returns:
            How many rows were saved.

        Raises:
            UsageError: Unsaved rows were evicted, and `allow_gaps` is false.
            StorageError: The save failed, and can be tried again. No row is stored twice, even by a
                ring that is opened from its `path` after its process was killed.
        """
        saved: int = self._store_link.save_latest(store, self._file, self._source, allow_gaps)
        return saved

    def flush(self) -> None:
        """Write the whole ring to its `path`, durably.

        That also happens when it is garbage collected, and when the interpreter exits normally.

        Raises:
            UsageError: The ring was not made by `RingBuffer(capacity, path=...)`.
        """
        if self._file is None:
            raise UsageError("only a ring made by RingBuffer(capacity, path=...) can be flushed")
        with self._lock:
            self._file.save(self._contents)

    def __repr__(self) -> str:
        columns = ", ".join(self._rows.layout.columns) or "no columns yet"
        return f"<RingBuffer of {len(self):,} steps in {self.nbytes:,} bytes: {columns}>"

    def __reduce__(self) -> tuple[Any, ...]:
        with self._transferring, self._lock:
            tables = [array.copy() for array in self._rows.filled()]
            return self._reduced(tables, self._seeds, self._population.random, self._uniform)

    def _reduce_for_worker(self) -> tuple[Any, ...]:
        """As `__reduce__`, but the worker maps the ring's files, and gets seeds of its own."""
        with self._transferring, self._lock:
            self._rows.share()
            seeds = self._seeds.spawn(1)[0]
            tables = [table.extent for table in self._rows.tables]
            return self._reduced(tables, seeds, random_state(seeds), Uniform())

    def _reduced(self, tables: list[Any], *sampling: Any) -> tuple[Any, ...]:
        # The state is copied now, since other threads may go on before it is pickled.
        state = self._contents.describe(), tables, *copy.deepcopy(sampling), copy.copy(self._source)
        return partial(type(self), dtypes=self._intake.declared), (self.capacity,), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        description, tables, self._seeds, random, self._uniform, self._source = state
        self._population.random = random
        self._contents.restore(description, tables)

    @cached_property
    def _store_link(self) -> Any:
        from expstore.transfer.link import StoreLink

        return StoreLink(self._contents, self._transferring)

    def _hold(self, contents: Contents) -> None:
        self._contents = contents
        # These save a lookup in every call.
        self._lock = contents.lock
        self._to_change = contents.to_change
        self._rows = contents.rows
        self._intake = contents.intake
        self._population = Population(contents, random_state(self._seeds))
        self._batcher = Batcher(self._population)

    def _before_fork(self) -> None:
        # The locks are held through the fork, so that the child inherits no change half made.
        self._transferring.acquire()
        self._lock.acquire()
        self._rows.share()
        self._child_seeds = self._seeds.spawn(1)[0]

    def _after_fork(self, *, is_child: bool) -> None:
        if is_child:
            self._seeds = self._child_seeds
            self._population.random = random_state(self._seeds)
            self._file = None
        self._lock.release()
        self._transferring.release()


def population_of(ring: RingBuffer) -> Population:
    """What another sampler needs in order to draw from this ring."""
    return ring._population


def follow(
    ring: RingBuffer,
    source: Source,
    path: str | os.PathLike[str] | None,
    progress: Callable[[int], None] | None,
) -> None:
    """Fill a new ring from a source that `refresh` goes on with, or map that ring from `path`."""
    file = None if path is None else RingFile(path, source.fingerprint())
    if file:
        ring._hold(Contents(ring.capacity, ring._intake.declared, file.directory))
    ring._source = source
    ring._intake.ids.next = _FIRST_EPISODE_BESIDE_A_STORE
    if file and file.load(ring._contents):
        source.skip()
        return
    receiving.follow(ring._contents, source, refresh=False, progress=progress)
    if file:
        file.save(ring._contents)


def scale_actions(ring: RingBuffer, bounds: ActionBounds) -> None:
    """Say that the ring holds actions scaled to [-1, 1], and stores hold them within `bounds`."""
    ring._contents.action_bounds = bounds


ForkingPickler.register(RingBuffer, RingBuffer._reduce_for_worker)
