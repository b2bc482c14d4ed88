"""Steps that fill several row groups, and row groups so small that any steps do."""

import numpy as np
import pytest

from expstore.dataset.rings import portions
from expstore.storage.shards import reader
from expstore.storage.shards.parquet import assembly, cutting, index, row_groups


def vectors(count, length=1000):
    random = np.random.default_rng(0)
    obs = random.normal(size=(count + 1, 17)).astype(np.float32)
    return {
        "obs": obs[:-1],
        "next_obs": obs[1:],
        "action": random.normal(size=(count, 6)).astype(np.float32),
        "reward": np.arange(count, dtype=np.float32),
        "truncated": np.arange(count) % length == length - 1,
    }


def pictures(count, moving):
    """A noisy background, of which so many pixels change in each step."""
    random = np.random.default_rng(0)
    frames = np.tile(random.integers(256, size=96 * 96, dtype=np.uint8), (count + 1, 1))
    frames[:, :moving] = random.integers(256, size=(count + 1, moving))
    frames = frames.reshape(-1, 96, 96)
    return {"obs": frames[:-1], "next_obs": frames[1:], "reward": np.ones(count)}


@pytest.fixture
def tiny_row_groups(monkeypatch):
    use_tiny_row_groups(monkeypatch)


def use_tiny_row_groups(monkeypatch):
    """Every Parquet shard gets an index and seams, and is read in row groups of a few steps."""
    monkeypatch.setattr(cutting, "_GROUP_BYTES", 60)
    monkeypatch.setattr(cutting, "_GROUP_TO_CUT", 0)
    monkeypatch.setattr(index, "LEAST_INDEXED_BYTES", 0)
    monkeypatch.setattr(assembly, "_MOST_SEAMS_SHARE", 10)
    monkeypatch.setattr(reader, "_JOINED_BYTES", 1500)
    monkeypatch.setattr(reader, "_THREAD_BYTES", 0)
    monkeypatch.setattr(row_groups, "_LEAST_FLAT_ELEMENTS", 0)
    for module in (reader, portions):
        monkeypatch.setattr(module, "REQUEST_BYTES", 0)
