"""How `release-0.1.0/` was made, by the code of commit 29a45cb. It is never made again.

    git worktree add ../release 29a45cb
    PYTHONPATH=../release:. python -P tests/frozen/make_release.py NEW_FOLDER

It needs the `test` extra. A later release is frozen by a copy of this, in a folder of its own.
"""

import gzip
import json
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np
import polars as pl

import expstore
import tests.conftest  # noqa: F401 (it keeps S3 clients on this machine)
from tests.support import released
from tests.support.released import EXPRESSIONS
from tests.support.s3 import BUCKET, S3Server

# The pickles and states are of this version of the store, and one more episode follows it.
SNAPSHOT = "pickled"


def vectors(start, count):
    """Steps whose reward is their number. Every seventh ends its episode, and some jump."""
    numbers = np.arange(start, start + count)
    following = np.where(numbers % 10 == 5, -numbers, numbers + 2)
    return {
        "obs": {"x": np.stack([numbers, -numbers], axis=1).astype("f4")},
        "next_obs": {"x": np.stack([following, -following], axis=1).astype("f4")},
        "action": numbers % 3,
        "reward": numbers.astype("f8"),
        "terminated": numbers % 14 == 6,
        "truncated": numbers % 14 == 13,
    }


def two_streams(start, count):
    return np.array(["left", "right"])[np.arange(start, start + count) % 2]


def add_vectors(target, start, count, **more):
    add = target.add if isinstance(target, expstore.RingBuffer) else target.write
    add(vectors(start, count) | more, stream=two_streams(start, count))


def make_store(path):
    store = expstore.open(path, "x")
    with store.writer(max_rows=9, tags={"policy": "good"}) as writer:
        add_vectors(writer, 0, 30, note=[f"é{n % 4}" for n in range(30)])
    with store.writer(max_rows=20, format="jsonl", tags={"policy": "poor"}) as writer:
        add_vectors(writer, 30, 24, note=["later"] * 24, late=np.arange(24, dtype="i2"))
    with store.run("first") as run:
        run.increment("steps", 54)
    store.snapshot(SNAPSHOT)
    with store.writer(tags={"policy": "good"}) as writer:
        writer.write(vectors(56, 7) | {"note": ["last"] * 7, "late": np.ones(7, "i2")})


def fill_with_vectors(ring, store, scratch):
    add_vectors(ring, 0, 12)
    ring.add_field("extra", 2, "int8", default=[1, -1])
    add_vectors(ring, 12, 6, extra=np.ones((6, 2), "i1"))


def fill_past_capacity(ring, store, scratch):
    add_vectors(ring, 0, 47)


def fill_with_pixels(ring, store, scratch):
    """Stacks of frames that move a little, on the first axis and on the last."""
    frames = np.zeros((42, 32, 32), "u1")
    for number, frame in enumerate(frames):
        frame[number % 32] = number + 1
    stacks = np.stack([frames[:-3], frames[1:-2], frames[2:-1], frames[3:]], axis=1)
    for number in range(38):
        ring.add_step(
            {
                "obs": stacks[number],
                "next_obs": stacks[number + 1],
                "camera": stacks[number, :3].transpose(1, 2, 0),
                "reward": float(number),
                "terminated": number % 9 == 8,
            },
            stream="left",
        )


def fill_with_strings(ring, store, scratch):
    ring.add_field("mood", (), "string", default="calm")
    for number in range(33):
        ring.add_step(
            {
                "obs": (f"room {number}", np.int16(number)),
                "next_obs": (f"room {number + 1}" if number % 5 else "ailleurs é", number + 1),
                "words": np.array(["", f"word {number % 3}"]),
                "reward": float(number),
                "truncated": number % 10 == 9,
            },
            stream="right",
        )


def fill_between_saves(ring, store, scratch):
    """Rows that were saved, unsaved ones, ones from a store, and unsaved ones again."""
    add_vectors(ring, 100, 5)
    ring.save_latest(scratch / "earlier")
    add_vectors(ring, 105, 4)
    ring.load(store.where(pl.col("episode") == 0))
    add_vectors(ring, 109, 3)


def leave_empty(ring, store, scratch):
    pass


# The capacity of each stand-alone ring, and what is done to it.
POOLS = {
    "vectors": (None, fill_with_vectors),
    "wrapped": (20, fill_past_capacity),
    "pixels": (20, fill_with_pixels),
    "strings": (20, fill_with_strings),
    "between-saves": (40, fill_between_saves),
    "empty": (5, leave_empty),
}


def make_pool(name, store, scratch, path=None):
    capacity, fill = POOLS[name]
    dtypes = {"reward": "float32"} if name == "vectors" else None
    ring = expstore.RingBuffer(capacity, dtypes=dtypes, path=path, seed=0)
    fill(ring, store, scratch)
    return ring


def local_values(store, scratch):
    """What is pickled of a store on a disk, by name."""
    values = {f"ring-{name}": make_pool(name, store, scratch) for name in POOLS}
    good = store.where(EXPRESSIONS["good"])
    derived = good.with_columns(EXPRESSIONS["doubled"], EXPRESSIONS["return_to_go"])
    values |= {
        "dataset-where": good,
        "dataset-random": store.where(pl.int_range(pl.len()).shuffle() < 4),
        "dataset-split": store.split([0.6, 0.4], seed=2)[0].split([0.3, 0.7])[1],
        "dataset-derived": derived.with_columns(EXPRESSIONS["halved"]),
        "schema": store.schema,
        "ring-of-derived": derived.ring(20, dtypes={"reward": "float32"}, fill={"late": -1}),
        "ring-of-no-steps": store.split([0, 1])[0].ring(columns=["reward"]),
    }

    sampled = make_pool("wrapped", store, scratch)
    sampled.sample_sequences(50, 3)
    prioritized = expstore.Prioritized(sampled, alpha=0.5)
    prioritized.update(np.arange(27, 47), np.arange(20) % 5)
    prioritized.sample_sequences(20, 2)
    add_vectors(sampled, 47, 3)
    inner = expstore.Mixture([(store.ring(), 1), (prioritized, 2)])
    mixture = expstore.Mixture([(inner, 0.7), (make_pool("between-saves", store, scratch), 0.3)])
    mixture.sample(3)
    return values | {"ring-sampled": sampled, "prioritized": prioritized, "mixture": mixture}


def values_anywhere(store, writable):
    """What holds a store's folder, and so differs between file systems."""
    ring = store.ring(columns=["obs/x", "reward", "note"])
    return {
        "store": store,
        "writable-store": writable,
        "dataset": store.split([0.5, 0.5])[1],
        "ring": ring,
        "run": store.run("first"),
    }


def torch_values(store, scratch):
    import gymnasium as gym
    from stable_baselines3 import SAC

    from expstore.adapters.sb3 import ReplayBuffer
    from expstore.adapters.torch import SampledBatches, StreamedBatches

    env = gym.make("Pendulum-v1", max_episode_steps=7)
    model = SAC(
        "MlpPolicy",
        gym.wrappers.RescaleAction(env, np.float32(0.1), np.float32(0.8)),
        buffer_size=20,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"n_steps": 2, "gamma": 0.5},
        seed=0,
        device="cpu",
    )
    ring = make_pool("wrapped", store, scratch)
    return {
        "sb3-buffer": model.learn(26).replay_buffer,
        "sampled-batches": SampledBatches(ring, 1000, batches=2, length=2, columns="reward"),
        "streamed-batches": StreamedBatches(store.where(EXPRESSIONS["good"]), 4, capacity=10),
    }


def freeze_pickles(release, scratch, server):
    places = {
        released.FOLDER: str(scratch),
        released.BUCKET: BUCKET,
        released.ENDPOINT: server.endpoint,
    }
    systems = {
        "memory": (fsspec.filesystem("memory"), "/frozen"),
        "s3": (fsspec.filesystem("s3", use_listings_cache=False, **server.options), BUCKET),
    }

    def restore_stores():
        shutil.rmtree(scratch)
        released.copy_store(release, scratch)
        for file_system, root in systems.values():
            for path in file_system.find(f"{root}/store"):
                file_system.rm_file(path)
            released.upload_store(release, file_system, root)

    restore_stores()
    local = expstore.open(scratch / "store", version=SNAPSHOT)
    groups = {"local": local_values(local, scratch), "torch": torch_values(local, scratch)}
    locations = {
        "local": (scratch / "store", {}),
        "memory": ("memory://frozen/store", {}),
        "s3": (f"s3://{BUCKET}/store", server.options),
        # Any file system that expstore has no class of its own for.
        "other": ("dir://store", {"path": str(scratch), "target_protocol": "file"}),
    }
    for group, (uri, options) in locations.items():
        store = expstore.open(uri, storage_options=options, version=SNAPSHOT)
        writable = expstore.open(uri, "a", storage_options=options, single_writer=group == "other")
        groups.setdefault(group, {}).update(values_anywhere(store, writable))

    pickles = {
        f"{group}/{name}": released.freeze_pickle(value, places)
        for group, values in groups.items()
        for name, value in values.items()
    }
    answers, names = {}, set()
    for name, data in pickles.items():
        write(release / f"pickles/{name}.pickle", data)
        restore_stores()
        names |= released.names_in_pickle(data, places)
        answers[name] = released.describe(released.thaw_pickle(data, places), scratch)
    write_json(release / "pickles.json", answers)
    write(release / "pickled-names.txt", "".join(f"{n}\n" for n in sorted(names)).encode())


def freeze_ring_files(release, scratch):
    store = expstore.open(released.copy_store(release, scratch), version=SNAPSHOT)
    answers = {}
    for name in (*POOLS, "dataset"):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        if name == "dataset":
            store.ring(30, path=folder / "made", fill={"late": -1})
        else:
            make_pool(name, store, folder, folder / "made").flush()
        write(release / f"rings/{name}.gz", gzip.compress((folder / "made").read_bytes(), mtime=0))
        path = released.copy_ring_file(release, name, folder)
        if name == "dataset":
            ring = store.ring(30, path=path, fill={"late": -1})
        else:
            ring = expstore.RingBuffer(POOLS[name][0], path=path)
        answers[name] = released.describe(ring, folder)
    write_json(release / "rings.json", answers)


def freeze_batches_states(release, scratch):
    store = expstore.open(released.copy_store(release, scratch), version=SNAPSHOT)
    answers = {}
    for name in released.BATCHES:
        answers[name] = []
        count = len(list(released.make_batches(store, name)))
        for taken in sorted({0, 1, count // 3, count // 2, count - 2, count}):
            batches = released.make_batches(store, name)
            list(islice(batches, taken))
            state = batches.state_dict()
            remaining = " ".join(map(str, released.rewards_in(batches)))
            answers[name].append({"state": state, "remaining": remaining})
    write_json(release / "batches.json", answers)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def write_json(path, value):
    write(path, json.dumps(value, indent=1, ensure_ascii=False).encode() + b"\n")


def main(release):
    make_store(release / "store")
    for freeze in (freeze_ring_files, freeze_batches_states):
        with tempfile.TemporaryDirectory() as scratch:
            freeze(release, Path(scratch))
    server = S3Server()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            freeze_pickles(release, Path(scratch), server)
    finally:
        server.stop()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
