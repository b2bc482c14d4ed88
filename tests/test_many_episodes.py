"""Passes over a whole store do no work in Python for each episode."""

import gc
import sys

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import DamageError
from expstore.upkeep import confirmation

FEW, MANY = 200, 2000


def short_episodes(path, episodes):
    """Two writers write the same episodes of three steps, ten streams at a time."""
    store = expstore.open(path, "x")
    rng = np.random.default_rng(0)
    row = np.arange(3 * episodes)
    batch = {
        "obs": rng.normal(size=(len(row), 2)),
        "next_obs": rng.normal(size=(len(row), 2)),
        "action": rng.choice(["left", "right"], len(row)),
        "reward": np.where(row % 2, np.nan, 1),
        "terminated": row // 10 % 3 == 2,
    }
    for policy in ("first", "second"):
        with store.writer(tags={"policy": policy}) as writer:
            writer.write(batch, stream=row % 10)
    return store


def lines_and_calls(work, store):
    """How many lines this thread runs, and how many functions it calls, those in C included."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1
        return note

    # The finalizers of other tests' garbage would be counted, if they ran during the work.
    gc.collect()
    tracer, profiler = sys.gettrace(), sys.getprofile()
    sys.settrace(note)
    sys.setprofile(note)
    try:
        work(store)
    finally:
        sys.setprofile(profiler)
        sys.settrace(tracer)
    return count


def derive(expr):
    return lambda store: store.with_columns(made=expr).read("made")


def audit_with_findings_in_every_episode(store):
    found = expstore.audit(store, against=store)
    counts = dict(found["check"].value_counts().rows())
    assert min(counts["duplicate"], counts["teleport"]) >= len(store) // 3


def verify_and_repair_a_lost_shard(store):
    _, lost = sorted(store.files())
    with open(lost, "wb"):
        pass
    with pytest.raises(DamageError):
        store.verify()
    half = len(store) // 6
    assert len(store.repair().episodes) == half


PASSES = {
    "verify": lambda store: store.verify(),
    "repair": verify_and_repair_a_lost_shard,
    "delete": lambda store: store.delete(pl.col("policy") == "first"),
    "info": lambda store: store.info(),
    "discounted": derive(expstore.return_to_go(0.99)),
    "undiscounted": derive(expstore.return_to_go()),
    "tag": derive(pl.col("policy") + "!"),
    "window": derive(pl.col("reward").cum_sum()),
    "audit": audit_with_findings_in_every_episode,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PASSES)
def test_python_does_no_more_for_ten_times_the_episodes(name, tmp_path, monkeypatch):
    monkeypatch.setattr(confirmation, "PAUSE_SECONDS", 0)
    # The first pass is there to import modules and fill caches, those for larger shards too.
    stores = [short_episodes(tmp_path / str(n), size) for n, size in enumerate([MANY, FEW, MANY])]
    _, few, many = (lines_and_calls(PASSES[name], store) for store in stores)
    assert many - few < MANY - FEW


@pytest.mark.slow
def test_looking_for_shifts_takes_no_more_for_ten_times_the_episodes(tmp_path):
    def late_actions(name, episodes):
        moves = np.random.default_rng(0).normal(size=8 * episodes)
        ends = np.arange(len(moves)) % 8 == 7
        store = expstore.open(tmp_path / name, "x")
        with store.writer() as writer:
            writer.write({"obs": moves.cumsum(), "action": moves, "truncated": ends})
        return store

    def audit(store):
        assert "shift" in expstore.audit(store)["check"]

    stores = [late_actions(str(n), size) for n, size in enumerate([MANY, MANY, 10 * MANY])]
    _, many, more = (lines_and_calls(audit, store) for store in stores)
    assert more - many < 9 * MANY
