"""A ring of fixed capacity takes bounded memory, whatever it is fed, and `nbytes` says how much."""

import pickle

import numpy as np
import pytest

import expstore
from expstore.replay.ingest import stream_table
from expstore.replay.memory import vocabulary
from tests.support.batches import assert_holds, steps, warns_once
from tests.support.tiers import slow


def texts(numbers, size=1000):
    return np.array([str(number).rjust(size) for number in numbers])


@pytest.mark.parametrize("chunk", [*slow(1), 70, 3500])
def test_distinct_strings_are_counted_and_freed(chunk):
    ring = expstore.RingBuffer(100)
    sizes = []
    for start in range(0, 3500, chunk):
        if chunk == 1:
            ring.add_step({"text": texts([start])[0]})
        else:
            ring.add({"text": texts(range(start, start + chunk))})
        sizes.append(ring.nbytes)
    assert_holds(ring.all(), {"text": texts(range(3400, 3500))})
    assert 100_000 < sizes[-1] <= max(sizes) < 300_000
    assert len(pickle.dumps(ring)) < 300_000


@pytest.mark.parametrize("chunk", [1, 3])
def test_freeing_strings_changes_no_row_final_default_or_link(monkeypatch, chunk):
    monkeypatch.setattr(vocabulary, "_LEAST_GROWTH", 0)
    numbers = np.arange(240)
    jumps = numbers % 7 == 0
    written = {
        "obs": texts(numbers, 3),
        "next_obs": np.where(jumps, texts(-numbers - 1, 3), texts(numbers + 1, 3)),
        # These come back after they were freed, or are empty.
        "pair": np.stack([texts(numbers % 50, 3), np.full(240, "")], axis=1),
        # The default is in no row for a long while.
        "mood": np.where(numbers % 40 < 3, "calm", texts(numbers + 500, 3)),
    }
    ring = expstore.RingBuffer(8, seed=0)
    ring.add_field("mood", (), "string", default="calm")
    for start in range(0, 240, chunk):
        given = {name: values[start : start + chunk] for name, values in written.items()}
        if (given["mood"] == "calm").all():
            del given["mood"]
        if chunk == 1:
            ring.add_step({name: values[0] for name, values in given.items()})
        else:
            ring.add(given)
        if start == 150:
            ring = pickle.loads(pickle.dumps(ring))
        held = slice(max(0, start + chunk - 8), start + chunk)
        assert_holds(ring.all(), {name: values[held] for name, values in written.items()})
    assert len(ring._rows.vocabulary.words) < 100
    windows = ring.sample_sequences(200, 2, pad="end")
    is_cut = jumps[windows["t"][:, 0]] | (windows["t"][:, 0] == 239)
    assert (windows["is_padding"][:, 1] == is_cut).all()
    assert (windows["obs"][is_cut, 1] == "").all()


@pytest.mark.parametrize("chunk", [1, 30, 3000])
def test_streams_that_never_end_are_counted_and_forgotten(monkeypatch, chunk):
    monkeypatch.setattr(stream_table, "_FEWEST_KEPT_STREAMS", 50)
    ring = expstore.RingBuffer(20)
    # The newest rows have the lowest keys, so that sorting the keys cannot pass for their age.
    streams = -np.arange(3000)
    with warns_once(r"over 100 open streams.*ring\.end"):
        for start in range(0, 3000, chunk):
            if chunk == 1:
                ring.add_step({"n": start}, stream=-start)
            else:
                ring.add({"n": np.arange(start, start + chunk)}, stream=streams[start:][:chunk])
    assert len(pickle.dumps(ring)) < 6000
    with_streams = ring.nbytes
    ring.add({"n": np.arange(20)}, stream=streams[-20:])
    assert ring.all()["t"].tolist() == [1] * 20
    ring.end(streams)
    assert 50 * 100 < with_streams - ring.nbytes < 100 * 300


def test_a_small_ring_follows_the_episodes_of_a_large_vector_env():
    ring = expstore.RingBuffer(10)
    for _ in range(3):
        ring.add({"n": np.arange(8192)}, stream=np.arange(8192))
    assert ring.all()["t"].tolist() == [2] * 10


@pytest.mark.slow
def test_a_ring_that_loads_for_ever_still_counts_its_unsaved_rows(store, monkeypatch):
    monkeypatch.setattr("expstore.replay.persistence.unsaved._SPANS_BETWEEN_MERGES", 4)
    with store.writer() as writer:
        writer.write(steps(2, 500))
    ring = expstore.RingBuffer(6)
    for number in range(20):
        ring.add(steps(1, number))
        ring.load(store)
    assert len(ring._contents.unsaved.describe()[1]) <= 4
    with pytest.raises(RuntimeError, match=r"^18 rows were evicted"):
        ring.save_latest(store)
    assert ring.save_latest(store, allow_gaps=True) == 2
    assert store.read()["reward"].tolist() == [500, 501, 18, 19]
