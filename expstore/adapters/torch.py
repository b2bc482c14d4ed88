"""Iterable datasets for PyTorch's `DataLoader`.

They yield whole batches, so give the loader `batch_size=None`. It turns the arrays into tensors.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, SupportsIndex, Unpack

from expstore.dataset.dataset import Dataset, frozen
from expstore.dataset.rings.batches import column_names_of
from expstore.errors import ArgumentError, require
from expstore.replay.sampling.plans.sequences import Pad
from expstore.replay.sampling.plans.table import PlanOptions, SequenceOptions, option_names
from expstore.replay.sampling.sampler import Sampler
from expstore.schema.columns import Columns
from expstore.schema.nesting import Batch
from expstore.store import as_dataset
from expstore.support.arguments import whole_number

if TYPE_CHECKING:
    from expstore.storage.folders.locations import Location

data: Any = require("torch.utils.data", extra="torch")

__all__ = ["SampledBatches", "StreamedBatches"]


class _SampleOptions(PlanOptions, SequenceOptions, total=False):
    beta: float
    columns: Columns
    n_step: SupportsIndex
    gamma: float
    out: Batch | None
    length: SupportsIndex
    pad: Pad


class _StreamOptions(PlanOptions, total=False):
    drop_last: bool
    n_step: SupportsIndex
    gamma: float
    seed: SupportsIndex
    columns: Columns
    dtypes: Mapping[str, Any] | None
    fill: Mapping[str, Any] | None


class SampledBatches(data.IterableDataset):  # type: ignore[misc]
    """Batches that are drawn from a sampler.

    Workers share the ring's file and draw different batches. They see the rows and priorities that
    it had when they started.

    Args:
        sampler: A ring, `Prioritized` or `Mixture`.
        batch_size: The rows or windows in each batch.
        batches: How many a pass yields, among all workers. With None it never ends.
        **options: For the sampler's `sample`, or with a `length` for its `sample_sequences`.

    Raises:
        ArgumentError: An option has a wrong type or value.
    """

    def __init__(
        self,
        sampler: Sampler,
        batch_size: SupportsIndex,
        *,
        batches: SupportsIndex | None = None,
        **options: Unpack[_SampleOptions],
    ) -> None:
        if not isinstance(sampler, Sampler):
            raise ArgumentError(f"expected a ring, such as dataset.ring(); got {sampler!r}")
        method = sampler.sample_sequences if "length" in options else sampler.sample
        named = inspect.signature(method).parameters.keys() - {"options"}
        if unknown := options.keys() - named - option_names(method.__name__):
            raise ArgumentError(f"{method.__name__} has no option {unknown.pop()!r}")
        self._draw = partial(method, whole_number("batch_size", batch_size), **options)
        self._batches = None if batches is None else whole_number("batches", batches, least=0)

    def __iter__(self) -> Iterator[Batch]:
        worker, workers = _worker()
        for _ in count() if self._batches is None else range(worker, self._batches, workers):
            yield self._draw()


class StreamedBatches(data.IterableDataset):  # type: ignore[misc]
    """One epoch of `Dataset.batches` for each pass, divided among the loader's workers.

    Every rank must use the same number of workers. Call `set_epoch` before each pass for a new
    order; persistent workers count passes themselves.

    Args:
        dataset: A dataset, or the URI of a store.
        batch_size: As in `Dataset.batches`.
        capacity: The steps that each worker holds in its ring.
        rank: As in `Dataset.batches`.
        world_size: As in `Dataset.batches`.
        **options: The other options of `Dataset.batches`, except `epochs`.

    Raises:
        ArgumentError: An option has a wrong type or value.
    """

    def __init__(
        self,
        dataset: Dataset | Location,
        batch_size: SupportsIndex,
        *,
        capacity: SupportsIndex,
        rank: SupportsIndex = 0,
        world_size: SupportsIndex = 1,
        **options: Unpack[_StreamOptions],
    ) -> None:
        if "epochs" in options:
            raise ArgumentError("each pass is one epoch; loop over the loader instead of epochs=")
        dataset = as_dataset(dataset)
        self._batches = partial(frozen(dataset).batches, batch_size, capacity=capacity, **options)
        # Bad arguments are refused here, and not in a worker.
        first = self._batches(rank=rank, world_size=world_size)
        # Naming the columns keeps each pass and worker from warning again of those left out.
        self._batches = partial(self._batches, columns=column_names_of(first))
        self._rank = int(rank)
        self._world_size = int(world_size)
        self._epoch = 0

    def set_epoch(self, epoch: SupportsIndex) -> None:
        """Choose the order of the next pass.

        Args:
            epoch: The number of the epoch, from 0.
        """
        self._epoch = whole_number("epoch", epoch, least=0)

    def __iter__(self) -> Iterator[Batch]:
        worker, workers = _worker()
        epoch = self._epoch
        self._epoch += 1
        batches = self._batches(
            epochs=epoch + 1,
            rank=self._rank * workers + worker,
            world_size=self._world_size * workers,
        )
        batches.load_state_dict(batches.state_dict() | {"epoch": epoch})
        return batches


def _worker() -> tuple[int, int]:
    """This process's number among the loader's workers, and how many those are."""
    info = data.get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
