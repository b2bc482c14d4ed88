"""The steps and the batches that `tests/frozen/format-2*` were made of. They must never change."""

import hashlib

import numpy as np

import expstore
from tests.support.batches import flat
from tests.support.plain_lists import listed, mean_errors

OPTIONS = {
    "codecs": {
        "obs/wrist": expstore.Codec("h264", gop=4),
        "obs/grey": expstore.Codec("av1", gop=3),
        "top": expstore.Codec("jpeg", quality=90),
        "depth": "png",
    },
    "dtypes": {"obs/entities": "float32[*,2]", "tokens": "int32[*]", "blob": "bytes"},
}
# A decoded picture is at most so many levels from its original, on average. The pictures of
# neighbouring steps are over 20 apart.
TOLERANCES = {
    **{f"{root}/{camera}": 6 for root in ("obs", "next_obs") for camera in ("wrist", "grey")},
    "top": 6,
    "depth": 0,
}
RING_CAPACITY = 21


def pictures(numbers, height, width):
    """Coloured waves, which move with the number."""
    y, x, channel = np.ogrid[:height, :width, :3]
    waves = np.sin(x / 7 + y / 11 + channel / 2 + 0.7 * numbers[:, None, None, None])
    return (128 + 100 * waves).round().astype(np.uint8)


def observations(numbers):
    return {
        "wrist": pictures(numbers, 21, 27),
        "grey": pictures(numbers, 18, 25)[..., 0],
        "entities": [np.full((n % 3, 2), n / 4, np.float32) for n in numbers],
    }


def steps_with_cells(numbers):
    """Steps whose reward is their number. Every tenth ends its episode, and another one jumps."""
    numbers = np.asarray(numbers)
    return {
        "obs": observations(numbers),
        "next_obs": observations(numbers + np.where(numbers % 10 == 5, 3, 1)),
        "reward": numbers.astype(float),
        "terminated": numbers % 10 == 9,
        "top": pictures(numbers, 16, 20).transpose(0, 3, 1, 2),
        "depth": pictures(numbers, 5, 6)[..., 0] * np.uint16(251),
        "tokens": [np.arange(n, n + n % 4, dtype=np.int32) for n in numbers],
        "blob": [bytes([0, 255 - n]) * (n % 3) for n in numbers.tolist()],
    }


def assert_are_steps(batch, numbers):
    """Pictures are within their tolerances, and all else is exact."""
    found = flat(batch)
    for name, rows in flat(steps_with_cells(numbers)).items():
        if name in TOLERANCES:
            assert (found[name].dtype, found[name].shape) == (rows.dtype, rows.shape), name
            assert mean_errors(found[name], rows).max() <= TOLERANCES[name], name
        else:
            expected = [row if isinstance(row, bytes) else row.tolist() for row in rows]
            assert listed(batch, name) == expected, name


def packet_digests(dataset):
    """For each column of pictures, a digest of all its packets in the order of the rewards."""
    table = dataset.steps(next_obs=True).sort("reward").collect()
    return {name: hashlib.sha256(b"".join(table[name])).hexdigest() for name in TOLERANCES}


def numbered_steps(numbers):
    """Steps whose reward is their number. Every tenth ends its episode."""
    return {
        "obs": numbers.astype(np.float32),
        "next_obs": numbers.astype(np.float32) + 1,
        "reward": numbers.astype(float),
        "terminated": numbers % 10 == 9,
    }


def _batches(store, **options):
    return store.batches(8, capacity=24, epochs=2, seed=1, **options)


def _mixed(store):
    parts = [(store.where("episode < 3"), 2), (store.where("episode >= 3"), 1)]
    return expstore.MixedBatches([(_batches(part), weight) for part, weight in parts])


# These make the batches whose states are frozen.
BATCHES = {
    "steps": _batches,
    "n-step returns": lambda store: _batches(store, n_step=2, gamma=0.0),
    "windows": lambda store: _batches(store, offsets={"obs": [-1, 0, 2]}, rank=1, world_size=2),
    "goals": lambda store: _batches(store, goals={"goal": expstore.Goal(final=1)}),
    "mixed": _mixed,
}


def rewards_by_batch(batches):
    return [" ".join(f"{reward:.0f}" for reward in batch["reward"]) for batch in batches]
