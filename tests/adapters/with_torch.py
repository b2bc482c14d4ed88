from functools import partial

import polars as pl
import torch
from torch.utils.data import DataLoader

import expstore
from expstore.adapters.torch import SampledBatches, StreamedBatches
from tests.support import api, released
from tests.support.batches import warns_once


def load_in_workers(uri, method):
    loader = partial(DataLoader, batch_size=None, num_workers=2, multiprocessing_context=method)
    dataset = expstore.open(uri).where(pl.col("episode") >= 0)

    sampler = expstore.Prioritized(dataset.ring(seed=0))
    drawn = list(loader(SampledBatches(sampler, 8, batches=5, length=3)))
    assert all(torch.equal(batch["reward"], batch["t"].double()) for batch in drawn)
    assert len(drawn) == len({str(batch["t"]) for batch in drawn}) == 5
    assert drawn[0]["obs"].shape == (8, 3, 2)

    def epoch(source):
        return torch.cat([batch["t"] for batch in source]).tolist()

    ranks = [StreamedBatches(dataset, 16, capacity=20, rank=rank, world_size=2) for rank in (0, 1)]
    persistent = loader(ranks[0], persistent_workers=True)
    first, second = epoch(persistent), epoch(persistent)
    assert first != second
    ranks[1].set_epoch(1)
    assert sorted(second + epoch(loader(ranks[1]))) == list(range(200))


def stream_with_a_late_column(uri):
    with warns_once("left out 'late'"):
        streamed = StreamedBatches(uri, 16, capacity=20)
        batches = [*streamed, *streamed]
    assert sum(len(batch["next_obs"]) for batch in batches) == 2 * 6


def open_released_pickle(name, folder):
    released.copy_store(released.RELEASE, folder)
    released.assert_pickle_is_whole(f"torch/{name}", {released.FOLDER: str(folder)}, folder)


def check_surface():
    api.assert_only_grows(list(api.adapters_surface()), of_adapters=True)
