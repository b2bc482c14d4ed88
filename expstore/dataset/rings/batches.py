"""Epochs of shuffled batches from more data than fits in a ring."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from expstore.dataset.reading.projection import Projection
from expstore.dataset.reading.selection import Selection
from expstore.dataset.rings.interleaving import Reader, Stretch
from expstore.errors import ArgumentError, UsageError
from expstore.replay.persistence.source import Delivery
from expstore.replay.shuffled import Shuffled
from expstore.schema.block import Block
from expstore.schema.columns import EPISODE, RING_INDEX, T
from expstore.schema.nesting import Batch, nester
from expstore.support.arguments import whole_number


class _Load(NamedTuple):
    """One filling of the ring."""

    epoch: int
    number: int


class Batches:
    """An iterator of batches that can be resumed. Made by `Dataset.batches`.

    After an error, such as storage that is unreachable, the next call tries the same batch again.
    """

    def __init__(
        self,
        selection: Selection,
        projection: Projection,
        *,
        batch_size: int,
        capacity: int,
        epochs: int,
        seed: int,
        rank: int,
        world_size: int,
    ) -> None:
        self._batch_size = whole_number("batch_size", batch_size)
        self._epochs = whole_number("epochs", epochs, least=0)
        capacity, world_size = (
            whole_number("capacity", capacity),
            whole_number("world_size", world_size),
        )
        seed, rank = whole_number("seed", seed, least=0), whole_number("rank", rank, least=0)
        if rank >= world_size:
            raise ArgumentError(f"rank must be below world_size, {world_size}; got {rank}")
        self._version = selection.state.version
        self._settings = {
            "data": selection.fingerprint(projection.describe()),
            "capacity": capacity,
            "seed": seed,
            "rank": rank,
            "world_size": world_size,
        }
        stretch = Stretch(selection, projection, capacity, rank, world_size)
        self._schedule = _Schedule(stretch, capacity, seed, rank)
        self._column_names = [column.name for column in projection.columns]
        columns = [c for c in projection.columns if c.name != "has_next"]
        self._nest = nester(column.path for column in (*columns, EPISODE, T, RING_INDEX))
        self._load, self._taken = _Load(0, 0), 0
        self._held: tuple[_Load, Shuffled] | None = None
        self._ahead: _Filling | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        load, taken, wanted, parts = self._load, self._taken, self._batch_size, []
        while wanted and load.epoch < self._epochs and self._schedule.loads:
            stop = min(taken + wanted, size := len(self._ring(load)))
            if taken < stop:
                parts.append(self._ring(load).read(taken, stop))
            wanted, taken = wanted - max(stop - taken, 0), stop
            if taken == size:
                load, taken = self._schedule.after(load), 0
                if parts and not load.number:
                    break
        self._load, self._taken = load, taken
        if not parts:
            self._held = self._ahead = None
            raise StopIteration
        if len(parts) == 1:
            return self._nest(parts[0])
        return self._nest(
            {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        )

    def state_dict(self) -> dict[str, Any]:
        """Where it is, as a few numbers and strings."""
        epoch, load = self._load
        place = {"epoch": epoch, "load": load, "taken": self._taken}
        return {**place, "version": self._version, **self._settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the batch that would have followed. `epochs` and `batch_size` may differ.

        Raises `ArgumentError` if the state is from other data or other arguments.
        """
        if not isinstance(state, Mapping) or not state.keys() >= self.state_dict().keys():
            raise ArgumentError(f"expected what state_dict() returned, got {state!r}")
        if state["data"] != self._settings["data"]:
            raise ArgumentError(
                "this state is from other steps, shards or columns; make the same selection "
                f"from expstore.open(uri, version={state['version']})"
            )
        for name, value in self._settings.items():
            if state[name] != value:
                raise ArgumentError(f"this state is from {name}={state[name]}, not {value}")
        epoch, load, taken = (
            whole_number(n, state[n], least=0) for n in ("epoch", "load", "taken")
        )
        if load >= max(self._schedule.loads, 1):
            raise ArgumentError(f"this state is from beyond the end of an epoch: {state!r}")
        self._load, self._taken = _Load(epoch, load), taken

    def __reduce__(self) -> NoReturn:
        raise UsageError("batches do not pickle; keep their state_dict(), and make them again")

    def _ring(self, load: _Load) -> Shuffled:
        if self._held is None or self._held[0] != load:
            schedule, ahead, self._held, self._ahead = self._schedule, self._ahead, None, None
            ring, reader = (ahead and ahead.result(load)) or schedule.fill(load, None, None)
            self._held, following = (load, ring), schedule.after(load)
            if schedule.fits_twice and following.epoch < self._epochs:
                self._ahead = _Filling(schedule, following, reader if following.number else None)
        return self._held[1]


def column_names_of(batches: Batches) -> list[str]:
    """The flat names of the columns that these batches were made from."""
    return batches._column_names


class _Schedule:
    """Which rows each load has. All of it follows from the arguments, so any can be made again."""

    def __init__(self, stretch: Stretch, capacity: int, seed: int, rank: int) -> None:
        self._stretch, self._seed, self._rank = stretch, seed, rank
        # Half of the capacity is read while the other half is filled, unless everything fits.
        room = capacity if len(stretch) <= capacity else max(capacity // 2, 1)
        self.loads = -(-len(stretch) // room)
        self.fits_twice = 2 * min(room, len(stretch)) <= capacity

    def after(self, load: _Load) -> _Load:
        epoch, number = divmod(load.number + 1, self.loads)
        return _Load(load.epoch + epoch, number)

    def fill(
        self, load: _Load, reader: Reader | None, unwanted: threading.Event | None
    ) -> tuple[Shuffled, Reader]:
        """`reader` is the one that filled the load before it, if that is at hand."""
        stretch = self._stretch
        start, stop = (len(stretch) * n // self.loads for n in (load.number, load.number + 1))
        reader = reader or Reader(stretch, np.random.default_rng([self._seed, load.epoch]), start)
        blocks = reader.blocks(stop) if unwanted is None else _until(unwanted, reader.blocks(stop))
        delivery = Delivery(stretch.projection.columns, stop - start, blocks)
        random = np.random.default_rng([self._seed, load.epoch, load.number + 1, self._rank])
        first_index = load.epoch * len(stretch) + start
        return Shuffled(delivery, stretch.projection.dtypes, random, first_index), reader


class _Filling:
    """A load that is filled in the background, for as long as anyone refers to this."""

    def __init__(self, schedule: _Schedule, load: _Load, reader: Reader | None) -> None:
        self._for, unwanted = (load, os.getpid()), threading.Event()
        future = self._future = Future[tuple[Shuffled, Reader]]()
        weakref.finalize(self, unwanted.set)

        def fill() -> None:
            try:
                future.set_result(schedule.fill(load, reader, unwanted))
            except BaseException as error:  # noqa: BLE001 (`result` raises it)
                future.set_exception(error)

        threading.Thread(target=fill, name="expstore-batches").start()

    def result(self, load: _Load) -> tuple[Shuffled, Reader] | None:
        if self._for != (load, os.getpid()) or isinstance(self._future.exception(), CancelledError):
            return None
        return self._future.result()


def _until(unwanted: threading.Event, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in blocks:
        # A program that leaves its loop early should not wait for a load on its way out.
        if unwanted.is_set() or not threading.main_thread().is_alive():
            raise CancelledError
        yield block
