"""The public ring."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from expstore.arguments import whole_number
from expstore.errors import UsageError
from expstore.interrupts import uninterrupted
from expstore.replay import kernels
from expstore.replay.layout import Layout
from expstore.replay.outputs import Outputs
from expstore.replay.rows import UNBOUNDED, Rows
from expstore.replay.source import Source
from expstore.schema.block import Block
from expstore.schema.columns import EPISODE, RING_INDEX, Array, Column, Columns, T, select
from expstore.schema.nesting import Batch

_RANDOM = -1
_KEPT_PLANS = 8


class RingBuffer:
    """Decoded steps in a memory-mapped file, to sample batches from. Made by `Dataset.ring`.

    Batches are dicts of C-contiguous NumPy arrays, nested as they were written, and belong to the
    caller. Each carries `episode`, `t` and `ring_index`, which counts the rows ever added.

    Threads may share a ring. A forked child keeps the rows as they were at the fork, without a
    copy, and draws its own batches.
    """

    def __init__(self, capacity: int | None, *, seed: int | None = None) -> None:
        self._capacity = None if capacity is None else whole_number("capacity", capacity)
        self._seeds = np.random.SeedSequence(
            None if seed is None else whole_number("seed", seed, least=0)
        )
        self._random = self._seeds.generate_state(1, np.uint64)
        self._source: Source | None = None
        self._rows = Rows(Layout([]), min(self._capacity or UNBOUNDED, UNBOUNDED))
        self._geometry = np.zeros(7, np.int64)
        self._plans: dict[Any, Outputs] = {}
        self._is_shared = False
        self._lock, self._refreshing = threading.Lock(), threading.RLock()
        _rings.add(self)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def capacity(self) -> int | None:
        """The most rows it holds before evicting the oldest, or None if it grows."""
        return self._capacity

    @property
    def nbytes(self) -> int:
        """Mapped bytes in use."""
        return self._rows.nbytes

    def sample(
        self, batch_size: int, *, columns: Columns = None, out: Batch | None = None
    ) -> Batch:
        """`batch_size` rows, drawn uniformly and with replacement from all that it holds.

        With `next_obs` among the columns, rows whose successor is unknown are never drawn. `out`
        is a batch of the same columns and size, to fill and return in place of a new one.

        Raises `UsageError` if there is no row to draw.
        """
        with self._lock:
            plan = (
                self._plans.get(batch_size) if columns is None and type(batch_size) is int else None
            )
            if plan is None:
                plan = self._sampling_plan(batch_size, columns)
            rows = self._rows
            if plan.needs_next and rows.without_successor == rows.stop - rows.start:
                raise UsageError(
                    "cannot sample: no step in the ring has a next_obs yet; "
                    "write next_obs, or leave it out with columns=[...]"
                )
            if out is None:
                buffer = plan.buffer()
                self._gather(plan, plan.fields, buffer, int(batch_size), _RANDOM)
                return plan.batch(buffer)
            origin = np.empty(1, np.uint8)
            self._gather(plan, plan.aimed_at(out, origin), origin, int(batch_size), _RANDOM)
            return out

    def last(self, n: int, *, columns: Columns = None) -> Batch:
        """The newest `n` rows, or all if there are fewer, oldest first.

        A row with no successor repeats `obs`, and is false in `has_next` unless it is terminated.
        """
        n = whole_number("n", n, least=0)
        with self._lock:
            rows = self._rows
            n = min(n, len(rows))
            plan = Outputs(rows.layout, self._chosen(columns), n, reuse=False)
            buffer = plan.buffer()
            if n:
                self._gather(plan, plan.fields, buffer, n, rows.stop - n)
            return plan.batch(buffer)

    def all(self, *, columns: Columns = None) -> Batch:
        """Every row, oldest first, as in `last`."""
        return self.last(UNBOUNDED, columns=columns)

    def refresh(self) -> int:
        """Add the steps that its selection has gained by the store's newest version.

        Returns how many. No step is added twice, even after an error, and none is taken back.
        """
        return self._fill(refresh=True)

    def __repr__(self) -> str:
        columns = ", ".join(self._rows.layout.columns)
        return f"<RingBuffer of {len(self):,} steps in {self.nbytes:,} bytes: {columns}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a ring does not pickle; pickle its dataset and call ring() on the other side"
        )

    def _follow(self, source: Source, progress: Callable[[int], None] | None) -> None:
        self._source = source
        self._fill(refresh=False, progress=progress)

    def _fill(self, *, refresh: bool, progress: Callable[[int], None] | None = None) -> int:
        if self._source is None:
            raise UsageError("this ring follows no store; make one with dataset.ring()")
        added = 0
        with self._refreshing:
            delivery = self._source.poll(self._capacity, refresh=refresh)
            if delivery is None:
                return 0
            for block in delivery.blocks:
                with self._lock, uninterrupted():
                    if not self._rows.stop:
                        self._rows = Rows(Layout(delivery.columns), self._rows.capacity)
                    self._append(block, expected=delivery.rows - added)
                    self._source.acknowledge(block)
                added += block.rows
                if progress:
                    progress(block.rows)
        return added

    def _append(self, block: Block, expected: int) -> None:
        rows = self._rows
        try:
            if self._is_shared:
                rows.make_private()
                self._is_shared = False
            rows.reserve(expected)
            rows.append(block)
        finally:
            steps, finals = rows.steps, rows.finals
            self._geometry[:4] = steps.address, steps.stride, finals.address, finals.stride
            self._geometry[4:] = rows.capacity, rows.start, len(rows)

    def _gather(self, plan: Outputs, fields: Array, out: Array, count: int, first: int) -> None:
        needs_next = plan.needs_next and first == _RANDOM
        kernels.gather(self._geometry, fields, out, count, first, self._random, needs_next)

    def _sampling_plan(self, batch_size: int, columns: Columns) -> Outputs:
        batch_size = whole_number("batch_size", batch_size)
        if not len(self):
            raise UsageError(
                "cannot sample from an empty ring: its dataset has no steps; "
                "flush the writer and call ring.refresh(), or select more episodes"
            )
        names = (
            tuple(map(str, columns))
            if isinstance(columns, Iterable) and not isinstance(columns, str)
            else columns
        )
        key = batch_size if names is None else (batch_size, names)
        if key not in self._plans:
            chosen = [c for c in self._chosen(names) if names is not None or c.name != "has_next"]
            if len(self._plans) >= _KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = Outputs(self._rows.layout, chosen, batch_size, reuse=True)
        return self._plans[key]

    def _chosen(self, columns: Columns) -> list[Column]:
        keys = {column.name: column for column in (EPISODE, T, RING_INDEX)}
        available = self._rows.layout.columns | keys
        chosen = available if columns is None else {c.name: c for c in select(available, columns)}
        return list((chosen | keys).values())


_rings: weakref.WeakSet[RingBuffer] = weakref.WeakSet()
_forking: list[tuple[RingBuffer, np.random.SeedSequence]] = []


def _before_fork() -> None:
    """Both processes will see the same files, so whichever changes its ring first copies them."""
    for ring in list(_rings):
        # Held through the fork, so that the child inherits no change half made.
        ring._refreshing.acquire()
        ring._lock.acquire()
        ring._is_shared = True
        _forking.append((ring, ring._seeds.spawn(1)[0]))


def _after_fork(*, is_child: bool) -> None:
    while _forking:
        ring, seeds = _forking.pop()
        if is_child:
            ring._seeds, ring._random = seeds, seeds.generate_state(1, np.uint64)
        ring._lock.release()
        ring._refreshing.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(is_child=False),
    after_in_child=lambda: _after_fork(is_child=True),
)
