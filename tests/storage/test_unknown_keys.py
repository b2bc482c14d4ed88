"""A later release may add a key to any record. Whatever copies the record must copy the key."""

import json

import numpy as np
import pytest

from expstore.storage.log import checkpoints
from expstore.storage.records.entry import Entry, Manifest
from expstore.storage.records.record import Record
from expstore.storage.runs.run_state import RunState
from tests.support.batches import assert_holds, steps
from tests.support.forgery import APPEND, DEFINE, edit

# Two of these are names that records use in Python, and the last has no UTF-8.
NOVEL = {"novel": {"a": [1]}, "": {"path": "../outside"}, "size": -1, "\ud800": None}


def file(path, **members):
    return {"path": path, "rows": 1, "bytes": 1, "sha256": "0" * 64, **members, **NOVEL}


ATTEMPT = {"id": "a", "settings": {"seed": 1}, "is_complete": True, **NOVEL}
FOOTER = {"bytes": 1, "sha256": "0" * 64, **NOVEL}
SHARD = file("steps/a", format="parquet", episodes=[[0, 1]], counts={"t": 1}, footer=FOOTER)
VERSIONS = {"min_reader": 1, "min_writer": 1}
FOLDED = {
    "columns": [{"path": ["extra"], "dtype": "int8", "shape": [], **NOVEL}],
    "envs": {"a": {"spec": None, **NOVEL}},
    "evaluations": {"a": {"shown": ATTEMPT, "pending": ATTEMPT, **NOVEL}},
    "metrics": [file("metrics/a", runs=["r"])],
    "imports": {"a": {"name": "a.csv", "bytes": 0, **NOVEL}},
}
CAMERA = {"path": ["a"], "dtype": "uint8", "shape": [2, 2], "codec": {"name": "png", **NOVEL}}
DOCUMENTS = {
    Entry: VERSIONS
    | {"id": "a", "time": "2026-01-01T00:00:00+00:00", "operation": "novel", "steps": [SHARD]}
    | {"episodes": [file("episodes/a")], "evals": [file("evals/a")], "manifest": file("steps/b")}
    | FOLDED
    | {"min_reader": 2, "min_writer": 2, "columns": [CAMERA]}
    | {"labels": [file("labels/a", tags=["success"])]},
    Manifest: {"changes": [{"version": 1, "steps": [SHARD], "removed": [], **NOVEL}]},
    RunState: VERSIONS
    | {"counters": {"n": 2**70}, "best_score": "-Infinity", "signals": [], "logged": 1}
    | {"weights": {"best": [file("runs/r/a")]}, "metrics": [file("runs/r/b", first=0, numbers=0)]}
    | {"applied": {"a": 0}, "copied_state": {"number": 0, "applied": {}, **NOVEL}},
}


def without_checksum(data):
    return {key: value for key, value in json.loads(data).items() if key != "sha256"}


def subclasses(kind):
    return {found for child in kind.__subclasses__() for found in (child, *subclasses(child))}


def test_every_kind_of_record_is_written_as_it_was_read(monkeypatch):
    written = set()
    members = Record.members
    monkeypatch.setattr(Record, "members", lambda self: written.add(type(self)) or members(self))
    for kind, document in DOCUMENTS.items():
        record = kind.from_bytes(json.dumps(document | NOVEL).encode(), "a file")
        assert without_checksum(record.encoded()) == document | NOVEL
    assert written == subclasses(Record)


@pytest.mark.parametrize("length", [4, 8])
def test_checkpoints_and_their_manifests_keep_unknown_keys(memory_place, monkeypatch, length):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4, 8))
    # The record of a file is copied only if the file is too large to be merged.
    monkeypatch.setattr(checkpoints, "_LARGE_ROWS", 1)
    with memory_place.open("a").writer() as writer:
        writer.write(steps(3))

    def add_to_files(entry):
        for key in ("steps", "episodes"):
            entry[key][0] |= NOVEL

    edit(memory_place, APPEND, add_to_files)
    columns = json.loads(memory_place.read(DEFINE))["columns"] + FOLDED["columns"]
    folded = FOLDED | {"columns": columns}
    edit(memory_place, DEFINE, lambda entry: entry.update(folded))
    store = memory_place.open("a")
    for version in range(3, length):
        store.snapshot(f"version {version}")

    prefix = f"_checkpoints/{0:012}-{length - 1:012}"
    [path] = [path for path in memory_place.paths("_checkpoints") if path.startswith(prefix)]
    checkpoint = json.loads(memory_place.read(path))
    [change] = json.loads(memory_place.read(checkpoint["manifest"]["path"]))["changes"]
    append = json.loads(memory_place.read(APPEND))
    assert {key: checkpoint[key] for key in folded} == folded
    assert (checkpoint["episodes"], change["steps"]) == (append["episodes"], append["steps"])
    assert_holds(memory_place.open().read(list(steps(3))), steps(3))


def test_a_runs_next_state_keeps_unknown_keys(memory_place):
    def publish():
        with memory_place.open("a").run("r") as run:
            run.log({"loss": 1})
            run.put_weights("best", {"w": np.zeros(2)})
        return max(path for path in memory_place.paths("runs") if path.endswith(".json"))

    def add_keys(state):
        for record in (state, state["metrics"][0], state["weights"]["best"][0]):
            record |= NOVEL

    edit(memory_place, publish(), add_keys)
    state = json.loads(memory_place.read(publish()))
    assert state["logged"] == 2
    for record in (state, state["metrics"][0], state["weights"]["best"][1]):
        assert {key: record[key] for key in NOVEL} == NOVEL
