"""The public ring."""

from __future__ import annotations

import copy
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from expstore.errors import UsageError
from expstore.replay.memory.rows import UNBOUNDED
from expstore.replay.persistence import receiving
from expstore.replay.persistence.action_bounds import ActionBounds
from expstore.replay.persistence.contents import Contents
from expstore.replay.persistence.ring_file import RingFile
from expstore.replay.persistence.sharing import watch_forks
from expstore.replay.persistence.source import AnyDataset, AnyStore, Source
from expstore.replay.sampling.coverage import Coverage
from expstore.replay.sampling.plans import Pad, Steps, checked_indices, read
from expstore.replay.sampling.sampler import Planner, Uniform
from expstore.schema.columns import Columns
from expstore.schema.nesting import Batch
from expstore.schema.streams import checked_streams
from expstore.support.arguments import whole_number
from expstore.support.caching import cached_property
from expstore.support.interrupts import uninterrupted

# Above every id that a store gives out.
_FIRST_EPISODE_BESIDE_A_STORE = 2**62


class RingBuffer:
    """Steps in a memory-mapped file, to sample batches from. The oldest make room for the newest.

    Make one to `add` steps to, or get a dataset's from `Dataset.ring`. `capacity` counts steps,
    and None grows. `dtypes` declares columns' dtypes and permits rounding to them. With a `path`,
    it starts from the ring in that file, if any, and is written there by `flush`.

    Batches are dicts of C-contiguous NumPy arrays, nested as they were written, and belong to the
    caller. Each carries `episode`, `t` and `ring_index`, which counts the rows ever added.
    `columns` is a name, a list of names, or a function that tests each flat name.

    Threads may share a ring. A `multiprocessing` worker, forked or spawned, maps the rows as they
    were when it got the ring, and draws its own batches. Any other pickle is a copy.
    """

    def __init__(
        self,
        capacity: int | None,
        *,
        dtypes: Mapping[str, Any] | None = None,
        path: str | os.PathLike[str] | None = None,
        seed: int | None = None,
    ) -> None:
        capacity = None if capacity is None else whole_number("capacity", capacity)
        self._reseed(
            np.random.SeedSequence(None if seed is None else whole_number("seed", seed, least=0))
        )
        self._file = None if path is None else RingFile(path)
        self._hold(Contents(capacity, dtypes, self._file.directory if self._file else None))
        self._source: Source | None = None
        self._uniform = Uniform()
        # Held through whole transfers to and from stores, and taken before the contents' lock.
        self._transferring = threading.RLock()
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
        """Bytes in use: the mapped rows, and about what strings and open streams take."""
        with self._lock:
            return self._rows.nbytes + self._intake.nbytes

    def add(self, batch: Mapping[str, Any], *, stream: ArrayLike = 0) -> None:
        """Append a copy of a batch of any size. It and `stream` are as in `Writer.write`.

        The first rows choose the columns. Raises `SchemaError`, adding nothing, if later ones
        differ. After a `StorageError` for a full disk, `last` shows how many pictures did fit.
        """
        with self._to_change():
            self._intake.add(batch, stream)

    def add_step(self, step: Mapping[str, Any], *, stream: int | str = 0) -> None:
        """`add` for one step, whose values have no row axis."""
        with self._to_change():
            self._intake.add_step(step, stream)

    def end(self, stream: ArrayLike = 0) -> None:
        """Leave the open episode of a stream, or of several, unfinished. No flag is changed."""
        keys = checked_streams(stream)
        with self._to_change():
            self._intake.end(keys)

    def add_field(
        self, name: str, shape: int | tuple[int, ...], dtype: DTypeLike, default: Any = 0
    ) -> None:
        """A new column. The rows so far get `default`, and so do later ones that leave it out."""
        with self._to_change(), uninterrupted():
            self._intake.add_field(name, shape, dtype, default)

    def sample(
        self,
        batch_size: int,
        *,
        columns: Columns = None,
        n_step: int = 1,
        gamma: float = 0.99,
        out: Batch | None = None,
    ) -> Batch:
        """`batch_size` rows, drawn uniformly and with replacement from all that it holds.

        With `next_obs` among the columns, rows whose successor is unknown are never drawn.

        With `n_step` above 1, each row covers up to that many steps of its episode: `reward` is
        their discounted sum, `next_obs` and the flags are the last one's, and `n_step_discount`
        is `gamma` to the power of their number.

        `out` is a batch of the same columns and size, to fill and return in place of a new one.
        Raises `UsageError` if there is no row to draw.
        """
        with self._lock:
            return self._draw(self._planner.steps(batch_size, columns, n_step, gamma), out)

    def sample_sequences(
        self, batch_size: int, length: int, *, columns: Columns = None, pad: Pad = None
    ) -> Batch:
        """Windows of consecutive steps of one episode, as arrays of (batch_size, length, ...).

        Every whole window is equally likely. With `pad="end"` a window may start at any row, and
        with `pad="start"` end at any. Steps that it lacks are zeros, and true in `is_padding`.
        Raises `UsageError` if there is no window to draw, and warns once if most rows are in none.
        """
        with self._lock:
            plan = self._planner.sequences(batch_size, length, columns, pad)
            batch = self._draw(plan, None)
            self._coverage.review(plan)
        return batch

    def take(self, ring_index: ArrayLike, *, columns: Columns = None) -> Batch:
        """The rows with these indices, in their shape, as in `last`.

        Raises `NotHeldError`, an `IndexError`, if one is evicted or was never filled.
        """
        with self._lock:
            return read(self._rows, checked_indices(ring_index, self._rows), columns)

    def last(self, n: int, *, columns: Columns = None) -> Batch:
        """The newest `n` rows, or all if there are fewer, oldest first.

        A row with no successor repeats `obs`, and is false in `has_next` unless it is terminated.
        """
        n = whole_number("n", n, least=0)
        with self._lock:
            rows = self._rows
            return read(rows, np.arange(max(rows.start, rows.stop - n), rows.stop), columns)

    def all(self, *, columns: Columns = None) -> Batch:
        """Every row, oldest first, as in `last`."""
        return self.last(UNBOUNDED, columns=columns)

    def refresh(self) -> int:
        """Add the steps that its selection has gained by the store's newest version.

        Returns how many. No step is added twice, even after an error, and none is taken back.
        """
        if self._source is None:
            raise UsageError("this ring follows no store; make one with dataset.ring()")
        with self._transferring:
            return receiving.follow(self._contents, self._source, refresh=True)

    def load(
        self, dataset: AnyDataset | str | os.PathLike[str], *, fill: Mapping[str, Any] | None = None
    ) -> int:
        """Append a dataset's steps, or the newest that fit, as new episodes. Returns how many.

        An empty ring takes the columns of `dataset.read(fill=fill)`, and any other its own.
        After an error, the steps that were added until then stay.
        """
        added: int = self._store_link.load(dataset, fill)
        return added

    def save_latest(
        self, store: AnyStore | str | os.PathLike[str], *, allow_gaps: bool = False
    ) -> int:
        """Write the rows added since the last save, durably, and return how many.

        Episodes go on from one save to the next. Rows that came from a store are not saved again,
        and `refresh` does not bring back those that were saved.
        Raises `UsageError` if unsaved rows were evicted, unless `allow_gaps`. After a
        `StorageError`, calling again stores each row exactly once. So it does for a ring that is
        opened from its `path` after a kill, whenever that came. A pickle or a worker's ring is a
        copy, and saves the rows that were unsaved when it was made, even if the original has too.
        """
        saved: int = self._store_link.save_latest(store, self._file, self._source, allow_gaps)
        return saved

    def flush(self) -> None:
        """Write the whole ring to its `path`, durably.

        That also happens when it is garbage collected, and when the interpreter exits normally.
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
            return self._reduced(tables, self._seeds, self._random, self._uniform)

    def _reduce_for_worker(self) -> tuple[Any, ...]:
        with self._transferring, self._lock:
            self._rows.share()
            seeds = self._seeds.spawn(1)[0]
            tables = [table.extent for table in self._rows.tables]
            return self._reduced(tables, seeds, seeds.generate_state(1, np.uint64), Uniform())

    def _reduced(self, tables: list[Any], *drawing: Any) -> tuple[Any, ...]:
        # Copied now, since other threads may go on before they are pickled.
        rest = self._contents.describe(), tables, *copy.deepcopy(drawing), copy.copy(self._source)
        return partial(type(self), dtypes=self._intake.declared), (self.capacity,), rest

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        description, tables, self._seeds, self._random, self._uniform, self._source = state
        self._contents.restore(description, tables)

    @cached_property
    def _store_link(self) -> Any:
        from expstore.transfer.link import StoreLink

        return StoreLink(self._contents, self._transferring)

    def _hold(self, contents: Contents) -> None:
        self._contents, self._lock, self._to_change = contents, contents.lock, contents.to_change
        self._rows, self._intake = contents.rows, contents.intake
        self._planner = Planner(contents.rows)
        self._coverage = Coverage(contents.rows)

    def _reseed(self, seeds: np.random.SeedSequence) -> None:
        self._seeds, self._random = seeds, seeds.generate_state(1, np.uint64)

    def _draw(self, plan: Steps, out: Batch | None) -> Batch:
        self._uniform.draw(self._rows, self._random, plan)
        flat = plan.fill(out)
        return plan.nest(flat) if out is None else out

    def _before_fork(self) -> None:
        # Held through the fork, so that the child inherits no change half made.
        self._transferring.acquire()
        self._lock.acquire()
        self._rows.share()
        self._child_seeds = self._seeds.spawn(1)[0]

    def _after_fork(self, *, is_child: bool) -> None:
        if is_child:
            self._reseed(self._child_seeds)
            self._file = None
        self._lock.release()
        self._transferring.release()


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
    ring._source, ring._intake.ids.next = source, _FIRST_EPISODE_BESIDE_A_STORE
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
