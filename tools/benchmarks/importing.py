"""Importing RLlib's JSON, commit included, against RLlib only reading it."""

import logging
import os

from ray.rllib.offline import JsonReader

import expstore
from benchmarks.measure import alternate, report_times, scratch
from benchmarks.rollouts import Transitions, atari, check_same, mujoco
from benchmarks.writing import to_rllib


def run(scale: float) -> None:
    logging.getLogger("ray.rllib").setLevel(logging.ERROR)
    steps = int(1_000_000 * scale)
    for id in ("HalfCheetah-v5", "Walker2d-v5"):
        _compare(id, mujoco(id, steps), steps // 5)
    _compare("MsPacman", atari("MsPacman", steps // 50), steps // 100)


def _compare(name: str, whole: Transitions, steps: int) -> None:
    data = {column: values[:steps] for column, values in whole.items()}
    with scratch() as folder:
        # As RLlib writes by default.
        to_rllib(data, source := f"{folder}/source", rows=200, packed=("obs", "new_obs"))
        contenders = {
            "expstore": lambda: expstore.import_data(source, f"{folder}/{len(os.listdir(folder))}"),
            "JsonReader": lambda: sum(batch.count for batch in JsonReader(source).read_all_files()),
        }
        times = alternate(contenders, rounds=9)
        check_same(expstore.open(f"{folder}/1").read(), {c: data[c] for c in ("obs", "next_obs")})
    report_times(f"{steps:,} {name} steps of RLlib JSON", times, against="JsonReader", unit="ms")
