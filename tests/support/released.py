"""Reading what users stored with release 0.1.0, and describing it as plain data.

`tests/frozen/make_release.py` runs `describe` under that release, and keeps the answers. The tests
run it again under today's code. So this module may use only what that release had in public.
"""

import gzip
import hashlib
import io
import json
import pickle
import pickletools
import shutil
from pathlib import Path

import numpy as np
import polars as pl

import expstore

RELEASE = Path(__file__).parents[1] / "frozen/release-0.1.0"
# What stands in a frozen pickle for the store's folder, its S3 bucket and that bucket's server.
FOLDER, BUCKET, ENDPOINT = "<folder>", "<bucket>", "<endpoint>"
# Polars does not promise to read the expressions of its other versions. So a frozen pickle has
# only their names, and gets each from the Polars that is installed.
EXPRESSIONS = {
    "good": pl.col("policy") == "good",
    "doubled": (pl.col("reward") * 2).alias("doubled"),
    "halved": (pl.col("doubled") / 4).alias("reward"),
    "return_to_go": expstore.return_to_go(0.5),
}
_SPELLED_OUT = 200


def freeze_pickle(value, places):
    """A pickle in which `places`, a dict of placeholder to text, are their placeholders."""
    swaps = {real: placeholder for placeholder, real in _swaps(places).items()}
    return _with_swaps(pickle.dumps(value), swaps)


def thaw_pickle(data, places):
    return pickle.loads(_with_swaps(data, _swaps(places)))


def _swaps(places):
    return places | {f"<{name}>".encode(): e.__getstate__() for name, e in EXPRESSIONS.items()}


def _with_swaps(data, swaps):
    """The same pickle with other text and bytes. Its frames are optional, and are left out."""
    operations = list(pickletools.genops(data))
    ends = [start for _, _, start in operations[1:]] + [len(data)]
    result = bytearray()
    for (opcode, argument, start), end in zip(operations, ends, strict=True):
        if "UNICODE" in opcode.name:
            for old, new in swaps.items():
                if isinstance(old, str):
                    argument = argument.replace(old, new)
            result += pickle.BINUNICODE + _with_length(argument.encode())
        elif "BINBYTES" in opcode.name:
            result += pickle.BINBYTES + _with_length(swaps.get(argument, argument))
        elif opcode.name != "FRAME":
            result += data[start:end]
    return bytes(result)


def _with_length(data):
    return len(data).to_bytes(4, "little") + data


def names_in_pickle(data, places):
    """Unpickle, and return each class or function of expstore that was asked for."""
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "expstore":
                names.add(f"{module}:{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(_with_swaps(data, _swaps(places)))).load()
    return names


def copy_store(release, folder):
    return shutil.copytree(release / "store", folder / "store")


def upload_store(release, file_system, root):
    for path in (release / "store").rglob("*"):
        if path.is_file():
            file_system.pipe_file(f"{root}/{path.relative_to(release)}", path.read_bytes())


def copy_ring_file(release, name, folder):
    path = folder / f"{name}.ring"
    path.write_bytes(gzip.decompress((release / f"rings/{name}.gz").read_bytes()))
    return path


def answers(kind):
    """What the release said of its `pickles`, its `rings` or its `batches`."""
    return json.loads((RELEASE / f"{kind}.json").read_bytes())


def assert_pickle_is_whole(name, places, scratch):
    value = thaw_pickle((RELEASE / f"pickles/{name}.pickle").read_bytes(), places)
    found = describe(value, scratch)
    expected = answers("pickles")[name]
    for key in expected | found:
        assert found[key] == expected[key], f"{name}, {key}: {found[key]} for {expected[key]}"


def describe(value, scratch):
    """All that a user can learn of it, whatever the random numbers are. This changes a ring."""
    kind = type(value).__name__
    return {"kind": kind, **_plain(_DESCRIBERS[kind](value, scratch))}


def _plain(value):
    """As JSON would give it back."""
    if isinstance(value, dict):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    if not isinstance(value, np.ndarray):
        return value
    text = repr(value.tolist())
    if value.size > _SPELLED_OUT:
        text = hashlib.sha256(text.encode()).hexdigest()
    return f"{'string' if value.dtype.kind == 'T' else value.dtype}{list(value.shape)} {text}"


def _ring(ring, scratch):
    found = {"capacity": ring.capacity, "rows": ring.all()}
    if len(ring):
        windows = ring.sample_sequences(4000, 3, columns="reward", pad="end")
        found["windows"] = np.unique(windows["ring_index"] - windows["is_padding"], axis=0)
        # The episode and `t` that these rows get show whether their streams were still open.
        again = ring.last(2)
        for name in ("episode", "t", "ring_index", "has_next"):
            again.pop(name, None)
        ring.add(again, stream=["left", "right"])
        found["added"] = ring.last(2)
    store = expstore.open(scratch / "saved", "x")
    found["unsaved"] = ring.save_latest(store, allow_gaps=True)
    if len(store):
        found["saved"] = store.read(["reward"])
    try:
        found["refreshed"] = ring.refresh()
        found["rows after refresh"] = ring.all()
    except expstore.errors.UsageError:
        found["refreshed"] = "follows no store"
    return found


def _prioritized(sampler, scratch):
    batch = sampler.sample(4000, beta=1, columns="reward")
    rows, places = np.unique(batch["ring_index"], return_index=True)
    weights = batch["importance_weight"][places].astype(float).round(5)
    return {"rows": rows, "reward": batch["reward"][places], "weights": weights}


def _mixture(mixture, scratch):
    turns = [mixture.sample(2, columns="reward")["source"] for _ in range(7)]
    batch = mixture.sample(8000, columns="reward")
    rows = np.unique(np.stack([batch["source"], batch["reward"]], axis=1), axis=0)
    return {"turns": np.stack(turns), "rows": rows}


def _schema(schema, scratch=None):
    return {name: (c.name, c.path, str(c.dtype), c.shape) for name, c in schema.items()}


def _dataset(dataset, scratch):
    return {
        "version": dataset.version,
        "schema": _schema(dataset.schema),
        "episodes": dataset.episodes().collect()["episode"].to_list(),
        "rows": dataset.read(fill={"late": -1}),
    }


def _store(store, scratch):
    found = _dataset(store, scratch)
    store.refresh()
    found["steps after refresh"] = len(store)
    try:
        with store.writer() as writer:
            writer.write({"reward": [0.5]})
        found["steps after a write"] = len(store)
    except expstore.errors.AccessDeniedError:
        found["steps after a write"] = "read-only"
    return found


def _run(run, scratch):
    with run:
        return {"name": run.name, "counter": run.counter("steps")}


def _sampled_batches(batches, scratch):
    drawn = list(batches)
    rewards = np.unique(np.concatenate([batch["reward"] for batch in drawn]), axis=0)
    return {"shapes": [batch["reward"].shape for batch in drawn], "rewards": rewards}


def _streamed_batches(batches, scratch):
    # A rank's share of an epoch is no promise, so the frozen one has all of each.
    return {"rewards": np.sort(np.concatenate([batch["reward"] for batch in batches]))}


def _sb3_buffer(buffer, scratch):
    """What training sees, which is not what the buffer's ring holds."""
    samples = buffer.sample(4000)
    rows = np.concatenate([part.numpy() for part in samples if part is not None], axis=1)
    return {"size": buffer.size(), "rows": np.unique(rows, axis=0)}


_DESCRIBERS = {
    "RingBuffer": _ring,
    "Prioritized": _prioritized,
    "Mixture": _mixture,
    "Schema": _schema,
    "Dataset": _dataset,
    "Store": _store,
    "Run": _run,
    "SampledBatches": _sampled_batches,
    "StreamedBatches": _streamed_batches,
    "ReplayBuffer": _sb3_buffer,
}

# The datasets whose `batches` states are frozen, and the arguments of each.
BATCHES = {
    "all in one ring": (lambda store: store, {"capacity": 100}),
    "many loads": (lambda store: store, {"capacity": 16, "epochs": 2, "seed": 3}),
    "one rank": (lambda store: store, {"capacity": 10, "epochs": 2, "rank": 1, "world_size": 3}),
    "chosen columns": (
        lambda store: store.where(EXPRESSIONS["good"]),
        {
            "capacity": 12,
            "columns": ["obs/x", "reward", "late"],
            "dtypes": {"reward": "float32"},
            "fill": {"late": -1},
        },
    ),
    "derived": (
        lambda store: store.with_columns(EXPRESSIONS["doubled"]),
        {"capacity": 14, "seed": 1},
    ),
}


def make_batches(store, name):
    select, arguments = BATCHES[name]
    return select(store).batches(5, **arguments)


def rewards_in(batches):
    """Each step of the frozen store has a reward of its own."""
    return sorted(int(reward) for batch in batches for reward in batch["reward"])
