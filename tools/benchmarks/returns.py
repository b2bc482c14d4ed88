"""The return of every episode, from opening the files."""

import numpy as np
from minari.dataset.minari_storage import MinariStorage

import expstore
from benchmarks.measure import alternate, report_times, scratch
from benchmarks.rollouts import mujoco
from benchmarks.writing import to_minari, to_store


def run(scale: float) -> None:
    whole, episodes = mujoco("Walker2d-v5", int(1_000_000 * scale)), int(20_000 * scale)
    steps = np.flatnonzero(whole["terminated"] | whole["truncated"])[episodes - 1] + 1
    data = {name: values[:steps] for name, values in whole.items()}
    with scratch() as folder:
        to_store(data, f"{folder}/store")
        to_minari(data, f"{folder}/minari", "hdf5")
        # Its collector keeps this too, and reading it is quicker than reading the episodes.
        sums = ({"rewards_sum": total} for total in _ours(folder))
        MinariStorage.read(f"{folder}/minari").update_episode_metadata(sums)
        np.testing.assert_allclose(_from_episodes(folder), _ours(folder), atol=1e-3)
        contenders = {
            "expstore": lambda: _ours(folder),
            "Minari, from its metadata": lambda: _from_metadata(folder),
            "Minari, from its episodes": lambda: _from_episodes(folder),
        }
        times = alternate(contenders, rounds=2)
    report_times(f"The returns of {episodes:,} episodes", times, against="expstore", unit="ms")


def _ours(folder: str) -> np.ndarray:
    episodes = expstore.open(f"{folder}/store").episodes()
    return episodes.select("episode_return").collect().to_series().to_numpy()


def _from_metadata(folder: str) -> list[float]:
    storage = MinariStorage.read(f"{folder}/minari")
    return [m["rewards_sum"] for m in storage.get_episode_metadata(range(storage.total_episodes))]


def _from_episodes(folder: str) -> list[float]:
    storage = MinariStorage.read(f"{folder}/minari")
    return [e["rewards"].sum() for e in storage.get_episodes(range(storage.total_episodes))]
