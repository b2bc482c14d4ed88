"""A store may come from anyone. Reading one gives data or an ExpstoreError, and nothing else."""

import base64
import io
import json
import os
import traceback
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

import expstore
from expstore.errors import DamageError
from expstore.storage.records import entry as entries
from expstore.storage.shards import jsonl
from expstore.storage.shards.parquet import row_groups
from expstore.storage.tables import episode_files
from tests.support.batches import run_python
from tests.support.faults import memory_files, restore_memory
from tests.support.forgery import APPEND, DEFINE, edit, forge, make, parquet
from tests.support.places import Place


@cache
def _made_in_memory(format):
    return make(Place.in_memory(), format), memory_files()


def made_in_memory(format):
    """What `make` gives, written only once for all of a fuzzer's examples."""
    place, files = _made_in_memory(format)
    restore_memory(files)
    return place


def use(place):
    """Everything that a user might try, whether or not the last thing worked."""
    with (
        suppress(expstore.ExpstoreError),
        warnings.catch_warnings(action="ignore", category=expstore.ExpstoreWarning),
    ):
        store = place.open()
        for call in (
            store.info,
            store.envs,
            store.log,
            store.read,
            store.verify,
            lambda: store.steps(next_obs=True).collect(),
            lambda: store.ring().sample(4),
            lambda: store.ring(2).all(),
            lambda: store.repair(dry_run=True),
            lambda: store.vacuum(0, dry_run=True),
            lambda: place.open("a").compact(),
        ):
            with suppress(expstore.ExpstoreError):
                call()


values = st.recursive(
    st.sampled_from(
        [None, True, 0, 1, 2, -1, 2**31, 2**62, 2**63, 10**30, 0.5, 1e300, float("nan")]
    )
    | st.sampled_from(
        [
            "",
            "obs",
            "t",
            "episode",
            "string",
            "bool",
            "float16",
            "jsonl",
            "parquet",
            "NaN",
            "NaN:zz",
            "a/b",
            "\ud800",
            "AAAA",
        ]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["path", "obs", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)
KEYS = [
    "steps",
    "removed",
    "dropped",
    "snapshots",
    "horizon",
    "manifest",
    "envs",
    "columns",
    "compressed",
    "commit",
    "final_obs",
]


def mutate(data, node):
    """Replace, remove, repeat or add one member, at any depth."""
    keys = list(node) if isinstance(node, dict) else list(range(len(node)))
    key = data.draw(st.sampled_from(keys)) if keys else None
    action = data.draw(st.sampled_from(["descend"] * 5 + ["replace", "remove", "add"]))
    if action == "add" or key is None:
        if isinstance(node, dict):
            node[data.draw(st.sampled_from(KEYS))] = data.draw(values)
        else:
            node.append(node[key] if keys else data.draw(values))
    elif action == "remove":
        del node[key]
    elif action == "descend" and isinstance(node[key], dict | list):
        mutate(data, node[key])
    else:
        node[key] = data.draw(values)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.data(), st.sampled_from(["parquet", "jsonl"]), st.sampled_from([None, "steps", "episodes"])
)
def test_fuzzed_entries(data, format, part):
    place = made_in_memory(format)
    edit(place, APPEND, lambda entry: mutate(data, entry[part] if part else entry))
    use(place)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.data(), st.sampled_from(["parquet", "jsonl"]))
def test_fuzzed_schemas(data, format):
    place = made_in_memory(format)
    edit(place, DEFINE, lambda entry: mutate(data, entry["columns"]))
    use(place)


@pytest.mark.slow
@settings(max_examples=100)
@given(st.data())
def test_fuzzed_jsonl(data):
    place = made_in_memory("jsonl")
    lines = list(map(json.loads, place.read(place.paths("steps")[0]).splitlines()))
    mutate(data, lines)
    forge(place, "steps", "".join(json.dumps(line) + "\n" for line in lines).encode())
    use(place)


@pytest.mark.slow
@settings(max_examples=120)
@given(
    st.sampled_from(["parquet", "jsonl"]),
    st.sampled_from(["steps", "episodes", "_log"]),
    st.floats(0, 1),
    st.binary(max_size=3),
    st.integers(0, 3),
)
def test_fuzzed_bytes(format, table, at, inserted, removed):
    place = made_in_memory(format)
    path = place.paths(table)[-1]
    # Written out again, an entry has no checksum to catch the change early.
    data = (
        json.dumps(json.loads(place.read(path))).encode() if table == "_log" else place.read(path)
    )
    at = int(at * len(data))
    data = data[:at] + inserted + data[at + removed :]
    if table == "_log":
        place.write(path, data)
    else:
        forge(place, table, data)
    use(place)


@pytest.mark.parametrize(
    ("module", "parser", "format"),
    [
        (entries, "split_key", "parquet"),
        (episode_files, "check_names", "parquet"),
        (row_groups, "from_arrow", "parquet"),
        (jsonl.reading, "_inflate", "jsonl"),
    ],
)
@pytest.mark.parametrize("bug", [TypeError, KeyError, ValueError, ZeroDivisionError])
def test_the_fuzzers_would_notice_a_bug_in_a_parser(monkeypatch, module, parser, format, bug):
    def planted(*_):
        raise bug("planted")

    place = made_in_memory(format)
    monkeypatch.setattr(module, parser, planted)
    with pytest.raises(bug, match="planted") as raised:
        use(place)
    assert not isinstance(raised.value, expstore.ExpstoreError)


@pytest.mark.parametrize(
    "path",
    [
        "../outside",
        "steps/../../outside",
        "/etc/passwd",
        "s3://other/steps/x",
        "steps/..",
        "steps/a/b",
        "steps\\..\\x",
        "steps/*",
        "steps/x\n",
    ],
)
def test_an_entry_cannot_point_outside_its_store(memory_place, path):
    edit(make(memory_place), APPEND, lambda entry: entry["steps"][0].update(path=path))
    with pytest.raises(DamageError, match="not a path inside the store"):
        memory_place.open()


@pytest.mark.parametrize("link", ["file", "folder"])
def test_a_link_cannot_lead_outside_either(local_place, tmp_path, link):
    inside = Path(
        make(local_place).uri, local_place.paths("steps")[0] if link == "file" else "steps"
    )
    inside.rename(tmp_path / "outside")
    inside.symlink_to(tmp_path / "outside")
    with pytest.raises(OSError, match="symbolic link"):
        local_place.open().read()
    store = local_place.open("a")
    for upkeep in [store.repair, *([store.vacuum] if link == "folder" else [])]:
        with pytest.raises(OSError, match="symbolic link"):
            upkeep()


def test_a_pipe_in_place_of_a_shard_does_not_hang(local_place):
    [file] = make(local_place).open().files()
    os.remove(file)
    os.mkfifo(file)
    with pytest.raises(DamageError, match="not a regular file"):
        local_place.open().read()


def add_columns(*columns):
    documents = [{"path": path, "dtype": "uint8", "shape": shape} for path, shape in columns]
    return lambda place: edit(place, DEFINE, lambda entry: entry["columns"].extend(documents))


def set_length(place, length):
    table = pq.read_table(io.BytesIO(place.read(place.paths("episodes")[0])))
    forge(
        place,
        "episodes",
        parquet(table.set_column(1, "episode_length", pa.array([length])), use_dictionary=False),
    )


def repeated_tag(place):
    table = pq.read_table(io.BytesIO(place.read(place.paths("episodes")[0]))).take([0] * 10_000)
    tag = pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int32), ["x" * 2**20])
    forge(
        place,
        "episodes",
        parquet(
            table.drop_columns("tag").append_column("tag", tag),
            store_schema=False,
            dictionary_pagesize_limit=2**22,
        ),
        rows=10_000,
    )


def repeated_image(place):
    add_columns((["huge"], [2**20]))(place)
    images = pa.array([bytes(2**20)] * 100, pa.binary(2**20))
    keys = dict.fromkeys(("episode", "t"), np.zeros(2500, int))
    flags = dict.fromkeys(("terminated", "truncated"), np.zeros(2500, bool))
    table = pa.table({**keys, **flags, "huge": pa.chunked_array([images] * 25)})
    forge(place, "steps", parquet(table), rows=2500, counts={"huge": 2500})


def inflating_cell(place):
    [line, *_] = map(json.loads, place.read(place.paths("steps")[0]).splitlines())
    line["pixels"] = base64.b64encode(
        pa.compress(bytes(2**26), "zstd", asbytes=True) * 128
    ).decode()
    forge(place, "steps", (json.dumps(line) + "\n").encode() * 3)


BOMBS = {
    "columns": (add_columns(*(([f"c{n}"], []) for n in range(5000))), "at most 4096"),
    "nesting": (add_columns((["a"] * 17, [])), "more than 16 levels"),
    "row": (add_columns((["a"], [2**20, 2**20])), "134,217,728 bytes"),
    "rows of all columns": (add_columns((["a"], [2**27]), (["b"], [2**27])), "134,217,728 bytes"),
    "entry": (lambda place: os.truncate(f"{place.uri}/{APPEND}", 2**33), "larger than 67,108,864"),
    "json nesting": (
        lambda place: place.write(APPEND, b"[" * 10**6),
        "decoding a JSON array",
    ),
    "file": (
        lambda place: edit(place, APPEND, lambda entry: entry["steps"][0].update(bytes=2**40)),
        "larger than",
    ),
    "versions": (
        lambda place: place.write("_log/999999999999.json", place.read(APPEND)),
        "000000000003.json is missing",
    ),
    "episode": (lambda place: set_length(place, 2**40), "do not fit in memory"),
    "repeated tag": (repeated_tag, "hides its size"),
    "repeated image": (repeated_image, "decodes to more than"),
    "jsonl cell": (inflating_cell, "a cell holds more than 4 bytes"),
}


@pytest.mark.slow
def test_what_is_beyond_the_limits_is_refused_under_a_memory_cap(tmp_path):
    for name, (plant, _) in BOMBS.items():
        plant(make(Place(str(tmp_path / name)), "jsonl" if "jsonl" in name else "parquet"))
    code = """
        import resource, sys, expstore
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for name in sys.argv[2:]:
            try:
                expstore.open(f"{sys.argv[1]}/{name}").read()
                print(name, "was read")
            except expstore.ExpstoreError as error:
                print(error)
    """
    lines = run_python(code, tmp_path, *BOMBS).stdout.splitlines()
    for line, (_, message) in zip(lines, BOMBS.values(), strict=True):
        assert message in line


def test_a_writer_refuses_what_a_reader_would(store):
    deep = [1]
    for _ in range(16):
        deep = {"a": deep}
    wide = {f"c{n}": [1] for n in range(5000)}
    huge = np.broadcast_to(np.uint8(0), (1, 2**28))
    with store.writer() as writer:
        for batch in ({"deep": deep}, wide, {"huge": huge}, {"text": ["x" * (2**24 + 1)]}):
            with pytest.raises(expstore.errors.SchemaError):
                writer.write(batch)
    assert store.version == 0


@pytest.mark.slow
def test_what_users_bring_is_within_the_limits(store, format):
    batch = {f"sensor/{n}": [0.5] for n in range(1000)} | {
        "obs": np.zeros((1, 4, 2160, 3840, 3), np.uint8),
        "text": ["é" * 10**6],
    }
    with store.writer(format=format, tags={"config": "x" * 10**5}) as writer:
        writer.write(batch | {"next_obs": batch["obs"]})
    store.verify()
    assert store.read()["obs"].shape == batch["obs"].shape


def test_credentials_are_in_no_file_and_no_repr(s3_place):
    from tests.support.s3 import KEY, SECRET

    store = make(s3_place).open("a")
    ring = store.ring(columns=["reward"])
    with store.writer() as writer:
        shown = repr([store, writer, ring, store.files(), store.info(), store.log().rows()])
    everything = shown.encode() + b"".join(map(s3_place.read, s3_place.paths()))
    assert KEY.encode() not in everything
    assert SECRET.encode() not in everything


class Indiscreet(MemoryFileSystem):
    def cat_file(self, path, **_):
        raise OSError(f"login with {self.storage_options['password']} failed for {path}")


@pytest.mark.parametrize(
    "uri",
    [
        "indiscreet://me:hunter2@host/x?sig=hunter2",
        "s3://me:hunter2@bucket/x",
        "nope://me:hunter2@host",
    ],
)
def test_credentials_are_in_no_error(uri):
    fsspec.register_implementation("indiscreet", Indiscreet, clobber=True)
    options = {"password": "swordfish"}
    with pytest.raises(expstore.ExpstoreError) as raised:
        expstore.open(uri, storage_options=options)
    shown = "".join(traceback.format_exception(raised.value))
    assert "hunter2" not in shown
    assert "swordfish" not in shown
