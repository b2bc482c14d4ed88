"""Iterable datasets for PyTorch's `DataLoader`.

They yield whole batches, so give the loader `batch_size=None`. It turns the arrays into tensors.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from expstore.dataset.dataset import Dataset, frozen
from expstore.dataset.rings.batches import column_names_of
from expstore.errors import ArgumentError, require
from expstore.replay.mixture import Sampler
from expstore.schema.nesting import Batch
from expstore.store import open
from expstore.support.arguments import whole_number

if TYPE_CHECKING:
    from expstore.storage.folders.locations import Location

data: Any = require("torch.utils.data", extra="torch")

__all__ = ["SampledBatches", "StreamedBatches"]


class SampledBatches(data.IterableDataset):  # type: ignore[misc]
    """Draws `batches` from a ring, `Prioritized` or `Mixture`, or draws for ever.

    `options` go to its `sample`, or with a `length` to `sample_sequences`. Workers share the
    ring's file and draw different batches. They see the rows and priorities that it had when they
    started.
    """

    def __init__(
        self, sampler: Sampler, batch_size: int, *, batches: int | None = None, **options: Any
    ) -> None:
        if not isinstance(sampler, Sampler):
            raise ArgumentError(f"expected a ring, such as dataset.ring(); got {sampler!r}")
        method = sampler.sample_sequences if "length" in options else sampler.sample
        if unknown := options.keys() - inspect.signature(method).parameters.keys():
            raise ArgumentError(f"{method.__name__} has no option {unknown.pop()!r}")
        self._draw = partial(method, whole_number("batch_size", batch_size), **options)
        self._batches = None if batches is None else whole_number("batches", batches, least=0)

    def __iter__(self) -> Iterator[Batch]:
        worker, workers = _worker()
        for _ in count() if self._batches is None else range(worker, self._batches, workers):
            yield self._draw()


class StreamedBatches(data.IterableDataset):  # type: ignore[misc]
    """One epoch of `Dataset.batches` for each pass, divided among the loader's workers.

    Each worker has a ring of `capacity`. Every rank must use the same number of workers. Call
    `set_epoch` before each pass for a new order; persistent workers count passes themselves.
    """

    def __init__(
        self,
        dataset: Dataset | Location,
        batch_size: int,
        *,
        capacity: int,
        rank: int = 0,
        world_size: int = 1,
        **options: Any,
    ) -> None:
        if "epochs" in options:
            raise ArgumentError("each pass is one epoch; loop over the loader instead of epochs=")
        dataset = dataset if isinstance(dataset, Dataset) else open(dataset)
        self._batches = partial(frozen(dataset).batches, batch_size, capacity=capacity, **options)
        self._rank, self._world_size, self._epoch = rank, world_size, 0
        # Bad arguments are refused here, and not in a worker.
        first = self._batches(rank=rank, world_size=world_size)
        # Naming the columns keeps each pass and worker from warning again of those left out.
        self._batches = partial(self._batches, columns=column_names_of(first))

    def set_epoch(self, epoch: int) -> None:
        self._epoch = whole_number("epoch", epoch, least=0)

    def __iter__(self) -> Iterator[Batch]:
        worker, workers = _worker()
        epoch, self._epoch = self._epoch, self._epoch + 1
        batches = self._batches(
            epochs=epoch + 1,
            rank=self._rank * workers + worker,
            world_size=self._world_size * workers,
        )
        batches.load_state_dict(batches.state_dict() | {"epoch": epoch})
        return batches


def _worker() -> tuple[int, int]:
    info = data.get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
