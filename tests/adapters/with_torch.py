"""Checks of the PyTorch adapter, which test_adapters.py runs in another process."""

from functools import partial

import polars as pl
import torch
from torch.utils.data import DataLoader

import expstore
from expstore.adapters.torch import SampledBatches, StreamedBatches
from tests.support import api, released
from tests.support.batches import flat, warns_once
from tests.support.filming import COLLECTING, Filming
from tests.support.plain_lists import listed
from tests.support.reference import GOALS, OFFSETS, Reference


def load_in_workers(uri, method):
    """One loader serves both datasets, since each spawned worker takes seconds to start."""
    dataset = expstore.open(uri).where(pl.col("episode") >= 0)
    sampled = SampledBatches(expstore.Prioritized(dataset.ring(seed=0)), 8, batches=5, length=3)
    ranks = [StreamedBatches(dataset, 16, capacity=20, rank=rank, world_size=2) for rank in (0, 1)]
    loader = partial(DataLoader, batch_size=None, num_workers=2)
    both = loader(sampled + ranks[0], multiprocessing_context=method, persistent_workers=True)
    first = list(both)
    second = list(both)

    drawn = [batch for batch in first if "importance_weight" in batch]
    assert all(torch.equal(batch["reward"], batch["t"].double()) for batch in drawn)
    assert len(drawn) == len({str(batch["t"]) for batch in drawn}) == 5
    assert drawn[0]["obs"].shape == (8, 3, 2)

    def epoch(batches):
        streamed = [batch for batch in batches if "importance_weight" not in batch]
        return torch.cat([batch["t"] for batch in streamed]).tolist()

    assert epoch(first) != epoch(second)
    ranks[1].set_epoch(1)
    other_rank = loader(ranks[1], multiprocessing_context="fork")
    assert sorted(epoch(second) + epoch(other_rank)) == list(range(200))


def load_cells(folder, method):
    dataset = expstore.collect(Filming, folder, max_rows=9, **COLLECTING)
    # This also decodes in the parent, whose idle decoders a forked worker then inherits.
    whole = flat(dataset.read())
    row_of = {key: row for row, key in enumerate(zip(whole["episode"], whole["t"], strict=True))}
    sampled = SampledBatches(dataset.ring(seed=0), 6, batches=14)
    streamed = StreamedBatches(dataset, 4, capacity=12)
    # Each spawned worker takes seconds to start.
    workers = {"num_workers": 1 if method == "spawn" else 2, "multiprocessing_context": method}
    # Every batch is kept before any is looked at, so memory that was used again would show.
    for options in (workers, {}):
        drawn = []
        for batch in list(DataLoader(streamed + sampled, batch_size=None, **options)):
            assert batch["obs"]["camera"].dtype == torch.uint8
            assert batch["lengths"]["thought"].dtype == torch.int64
            keys = zip(batch["episode"].tolist(), batch["t"].tolist(), strict=True)
            rows = [row_of[key] for key in keys]
            for name in ("obs/camera", "next_obs/camera", "crop", "thought", "info/state"):
                expected = listed(whole, name)
                assert listed(batch, name) == [expected[row] for row in rows], name
            drawn.append(rows)
        assert sum(len(rows) == 6 for rows in drawn) == 14
        epoch = [row for rows in drawn if len(rows) <= 4 for row in rows]
        assert sorted(epoch) == list(range(len(dataset)))


def load_windows_and_goals(uri):
    dataset = expstore.open(uri)
    ring = dataset.ring(seed=0)
    plan = {"n_step": 2, "gamma": 0.5, "offsets": OFFSETS, "goals": GOALS}

    def load(batches):
        loader = DataLoader(batches, batch_size=None, num_workers=2, multiprocessing_context="fork")
        return [{name: part.numpy() for name, part in flat(batch).items()} for batch in loader]

    reference = Reference(ring.all())
    streamed = load(StreamedBatches(dataset, 7, capacity=20, **plan))
    drawn = [row for batch in streamed for row in reference.check(batch, **plan)]
    assert sorted(drawn) == reference.drawable()
    full = load(StreamedBatches(dataset, 7, capacity=20, drop_last=True, **plan))
    assert len(full) == sum(len(batch["t"]) == 7 for batch in streamed) < len(streamed)

    first, second = load(SampledBatches(ring, 30, batches=2, **plan))
    assert reference.check(first, **plan) != reference.check(second, **plan)
    (windows,) = load(SampledBatches(ring, 30, batches=1, length=9, across_episodes=True))
    assert set(reference.check_sequences(windows, has_is_first=True)) <= reference.windows_across(9)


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
