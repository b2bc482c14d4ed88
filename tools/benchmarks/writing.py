"""Writing transitions in bulk, until they are durable, and getting from there to a first batch."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from ray.rllib.offline import JsonWriter
from ray.rllib.policy.sample_batch import SampleBatch

import expstore
from benchmarks.measure import alternate, report_times, scratch
from benchmarks.rollouts import Transitions, atari, check_same, mujoco

Write = Callable[[Transitions, str], None]
_RLLIB_NAMES = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")


def run(scale: float) -> None:
    steps = int(1_000_000 * scale)
    quick = {"write_table": to_parquet, "JsonWriter": to_rllib}
    for id in ("HalfCheetah-v5", "Walker2d-v5"):
        data = mujoco(id, steps)
        _compare(f"{steps:,} {id} steps", data, quick, rounds=9)
        _first_batch(f"{steps:,} {id} steps", data)
        # The other peers take minutes for them all.
        tenth = {name: values[: steps // 10] for name, values in data.items()}
        _compare(
            f"{steps // 10:,} {id} steps", tenth, _peers("arrow" if "Cheetah" in id else ""), 3
        )
    pixels = {name: v[: steps // 200] for name, v in atari("MsPacman", steps // 50).items()}
    _compare(f"{steps // 200:,} MsPacman steps", pixels, quick | _peers("arrow"), 7)


def _peers(other_storage: str) -> dict[str, Write]:
    """Minari's Arrow storage slows down with each episode, so it is only for long ones."""
    storages = filter(None, ("hdf5", other_storage))
    peers: dict[str, Write] = {f"Minari, {s}": partial(to_minari, storage=s) for s in storages}
    return peers | {"h5py with gzip": _to_hdf5}


def _compare(title: str, data: Transitions, peers: dict[str, Write], rounds: int) -> None:
    def in_new_folder(write: Write) -> None:
        write(data, f"{folder}/{len(os.listdir(folder))}")

    with scratch() as folder:
        writers = {"expstore": to_store, **peers}
        times = alternate({n: partial(in_new_folder, w) for n, w in writers.items()}, rounds=rounds)
        store = expstore.open(f"{folder}/0")
        check_same(store.read(), data)
        size = store.info()["bytes"] / len(store)
    report_times(f"Writing {title}, to {size:.0f} bytes each", times, against="expstore", unit="ms")


def _first_batch(title: str, data: Transitions) -> None:
    with scratch() as folder:
        to_store(data, f"{folder}/store")
        to_parquet(data, f"{folder}/plain")
        contenders = {
            "expstore": lambda: expstore.open(f"{folder}/store").ring().sample(256),
            "read_table": lambda: pq.read_table(f"{folder}/plain"),
        }
        times = alternate(contenders, rounds=9)
    report_times(f"From files to a first batch of {title}", times, against="read_table", unit="ms")


def to_store(data: Transitions, path: str) -> None:
    with expstore.open(path, "x").writer() as writer:
        writer.write(data)


def to_parquet(data: Transitions, path: str) -> None:
    """With no dictionaries, which would only slow it down on such numbers."""

    def column(values: np.ndarray) -> pa.Array:
        if values.ndim > 2:
            kind = pa.binary(values[0].nbytes)
            return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])
        flat = pa.array(values.reshape(-1))
        return (
            flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
        )

    table = pa.table({name: column(values) for name, values in data.items()})
    pq.write_table(table, path, compression="zstd", use_dictionary=False)


def to_minari(data: Transitions, path: str, storage: str) -> None:
    """All episodes in one call, and without JPEG, which would lose pixels."""
    edges = np.unique(
        [0, *np.flatnonzero(data["terminated"] | data["truncated"]) + 1, len(data["obs"])]
    )
    episodes = (
        EpisodeBuffer(
            observations=np.concatenate([data["obs"][a:b], data["next_obs"][b - 1 : b]]),
            actions=data["action"][a:b],
            rewards=data["reward"][a:b],
            terminations=data["terminated"][a:b],
            truncations=data["truncated"][a:b],
        )
        for a, b in pairwise(edges)
    )
    observed, acted = (
        gym.spaces.Box(0, 1, data[n].shape[1:], data[n].dtype) for n in ("obs", "action")
    )
    with warnings.catch_warnings(action="ignore"):
        made = MinariStorage.new(
            Path(path), observed, acted, data_format=storage, jpeg_encoding=False
        )
        made.update_episodes(episodes)


def to_rllib(
    data: Transitions, path: str, rows: int = 1000, packed: tuple[str, ...] = _RLLIB_NAMES
) -> None:
    """By default with every column packed, which is its fastest."""
    done = data["terminated"] | data["truncated"]
    columns = dict(zip(_RLLIB_NAMES, data.values(), strict=True))
    if packed != _RLLIB_NAMES:
        columns["eps_id"] = episode = np.cumsum(done) - done
        columns["t"] = np.arange(len(done)) - np.searchsorted(episode, episode)
    writer = JsonWriter(path, compress_columns=packed)
    for start in range(0, len(done), rows):
        writer.write(SampleBatch({name: v[start : start + rows] for name, v in columns.items()}))
    writer.cur_file.close()


def _to_hdf5(data: Transitions, path: str) -> None:
    """At gzip's fastest level, in chunks of whole rows."""
    with h5py.File(path, "w") as file:
        for name, values in data.items():
            chunks = min(len(values), max(1, 2**20 // values[0].nbytes)), *values.shape[1:]
            file.create_dataset(
                name, data=values, chunks=chunks, compression="gzip", compression_opts=1
            )
