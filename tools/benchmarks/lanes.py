"""Writing rollouts of thousands of lanes, until they are durable, against pyarrow."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import expstore
from benchmarks.measure import alternate, report_ratios, scratch
from benchmarks.rollouts import Transitions, check_same, mujoco

Tags = dict[str, np.ndarray]
Write = Callable[[Sequence[Transitions], Tags, str], None]
STEPS = 128
DIFFERENT_ROLLOUTS = 3


def run(scale: float) -> None:
    lanes = int(2048 * scale)
    walls = {}
    cpus = {}
    for id in ("CartPole-v1", "HalfCheetah-v5"):
        rollouts = _in_lanes(mujoco(id, int(1_000_000 * scale)), lanes)
        tags = {"lane": np.arange(lanes), "mass": np.linspace(0.5, 2, lanes)}
        _check(rollouts, tags)
        for written, rounds in ((rollouts[:1], 15), (rollouts * 2, 5)):
            for given, remark in (({}, ""), (tags, ", with two tags for each lane")):
                work = f"{len(written)} of {id}{remark}"
                times = _measure(written, given, rounds)
                walls[work] = {name: both[:, 0].tolist() for name, both in times.items()}
                cpus[work] = {name: both[:, 1].tolist() for name, both in times.items()}
    title = f"rollouts of {STEPS} steps and {lanes:,} lanes"
    report_ratios(f"Writing {title}", walls)
    report_ratios(f"CPU time of writing {title}", cpus)


def _in_lanes(data: Transitions, lanes: int) -> list[Transitions]:
    """Rollouts that follow each other. Each lane is a stretch of one env's steps."""
    length = DIFFERENT_ROLLOUTS * STEPS
    whole = {
        name: values[: lanes * length].reshape(lanes, length, *values.shape[1:]).swapaxes(0, 1)
        for name, values in data.items()
    }
    return [
        {name: values[start : start + STEPS].copy() for name, values in whole.items()}
        for start in range(0, length, STEPS)
    ]


def _check(rollouts: Sequence[Transitions], tags: Tags) -> None:
    """The store must have each lane's steps in order, under that lane's tag."""
    with scratch() as folder:
        to_store(rollouts, tags, f"{folder}/store")
        store = expstore.open(f"{folder}/store")
        read = store.read()
        episodes = store.episodes().sort("episode").collect()
    lane = episodes["lane"].to_numpy()[np.searchsorted(episodes["episode"], read["episode"])]
    order = np.lexsort([read["t"], read["episode"], lane])
    for name in rollouts[0]:
        by_lane = np.concatenate([rollout[name] for rollout in rollouts]).swapaxes(0, 1)
        check_same({name: read[name][order]}, {name: np.concatenate(by_lane)})


def _measure(rollouts: Sequence[Transitions], tags: Tags, rounds: int) -> dict[str, np.ndarray]:
    """For each contender, the seconds on the wall and on the CPU in each round."""

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time()])

    def in_new_folder(write: Write) -> None:
        write(rollouts, tags, f"{folder}/{len(os.listdir(folder))}")

    writers: dict[str, Write] = {
        "expstore": to_store,
        "pyarrow": to_parquet,
        "pyarrow and fsync": to_synced_parquet,
    }
    with scratch() as folder:
        contenders = {name: partial(in_new_folder, write) for name, write in writers.items()}
        times = alternate(contenders, rounds=rounds, clock=clocks)
    return {name: np.array(seconds) for name, seconds in times.items()}


def to_store(rollouts: Sequence[Transitions], tags: Tags, path: str) -> None:
    with expstore.open(path, "x").writer() as writer:
        for rollout in rollouts:
            writer.write_rollout(rollout, tags=tags)


def to_parquet(rollouts: Sequence[Transitions], tags: Tags, path: str) -> None:
    """The rows as they lie in memory, and a column for each tag. Dictionaries would be slower."""
    tag_columns = {name: np.tile(values, (STEPS, 1)) for name, values in tags.items()}
    tables = [_table(rollout | tag_columns) for rollout in rollouts]
    with pq.ParquetWriter(path, tables[0].schema, compression="zstd", use_dictionary=False) as file:
        for table in tables:
            file.write_table(table)


def to_synced_parquet(rollouts: Sequence[Transitions], tags: Tags, path: str) -> None:
    to_parquet(rollouts, tags, path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def _table(rollout: Transitions) -> pa.Table:
    def column(values: np.ndarray) -> pa.Array:
        flat = pa.array(values.reshape(-1))
        is_scalar = values.ndim == 2
        return flat if is_scalar else pa.FixedSizeListArray.from_arrays(flat, values.shape[2])

    return pa.table({name: column(values) for name, values in rollout.items()})
