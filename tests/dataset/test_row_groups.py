"""Every reader gives the same from an indexed shard's parts as from plain arrays."""

import gc
import json
import pickle
import weakref
from itertools import islice

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import expstore
from expstore.dataset.dataset import view_of
from expstore.dataset.rings import portions
from expstore.storage.shards import reader
from expstore.storage.shards.parquet import assembly, footer
from tests.support.batches import assert_same, steps
from tests.support.calls import count_calls
from tests.support.reference import as_batch
from tests.support.replay import Model, traffic
from tests.support.tiers import slow

pytestmark = pytest.mark.usefixtures("tiny_row_groups")
either_way = pytest.mark.parametrize("with_next_obs", [True, False])
WITH_STILL = ["reward", "obs/still", "next_obs/still"]


def write(store, pairs, format="parquet"):
    """Writes a third of the steps at a time, with a part of `obs` that never jumps."""
    with store.writer(format=format) as writer:
        for start in range(0, len(pairs), len(pairs) // 3):
            append(writer, pairs[start : start + len(pairs) // 3])
    return store


def append(writer, pairs):
    batch, streams = as_batch(pairs)
    for name in batch.keys() & {"obs", "next_obs"}:
        batch[name] = {"moving": batch[name], "still": np.zeros(len(streams))}
    writer.write(batch, stream=streams)
    writer.flush()


def model_of(pairs):
    model = Model(len(pairs))
    for pair in pairs:
        model.add(*pair)
    return model


def windows_by_reward(ring):
    batch = ring.sample_sequences(6000, 3, pad="end")
    return set(map(tuple, np.where(batch["is_padding"], None, batch["reward"]).tolist()))


def expected_windows(model):
    rewards = {None: None} | {n: step["reward"] for n, step in enumerate(model.steps)}
    return {tuple(map(rewards.get, window)) for window in model.windows(3, "end")}


@pytest.mark.slow
@either_way
def test_each_step_has_its_own_next_obs(memory_place, with_next_obs):
    pairs = list(traffic(0, 150, with_next_obs=with_next_obs))
    store = write(memory_place.open("a"), pairs)
    model = model_of(pairs)
    for path in memory_place.paths("steps"):
        assert pq.read_metadata(memory_place.fs.open(f"{store.uri}/{path}")).num_row_groups > 3

    expected = {step["reward"]: model.next_obs(n) for n, step in enumerate(model.steps)}
    whole = store.read()
    assert sorted(whole["reward"]) == sorted(expected)
    columns = whole["reward"], whole["has_next"], whole["next_obs"]["moving"]
    for reward, has_next, next_obs in zip(*columns, strict=True):
        assert has_next == (expected[reward] is not None)
        assert not has_next or next_obs.tolist() == expected[reward].tolist()
    assert_same(store.read("has_next"), {"has_next": whole["has_next"]})
    for id in np.unique(whole["episode"]):
        rows = whole["episode"] == id
        assert_same(store.episode(id)["next_obs"]["moving"], whole["next_obs"]["moving"][rows])


@pytest.mark.slow
@pytest.mark.parametrize("max_rows", [1000, 7])
def test_a_part_of_obs_that_stops_is_null_in_next_obs_wherever_the_cuts_are(
    memory_place, monkeypatch, max_rows
):
    monkeypatch.setattr(reader, "_JOINED_BYTES", 0)
    store = memory_place.open("a")
    has_camera = np.arange(60) % 2 == 0
    with store.writer(max_rows=max_rows) as writer:
        for step in range(60):
            camera = {"camera": [step]} if has_camera[step] else {}
            writer.write({"obs": {"state": [step + 0.5], **camera}})
    steps = store.steps(next_obs=True).collect().sort("t")
    assert steps["next_obs/state"].to_list() == [*np.arange(1.5, 60), None]
    assert steps["next_obs/camera"].null_count() == 60
    fill = {"obs/camera": -1}
    expected = np.where(has_camera, np.arange(60), -1)[1:].tolist()
    assert store.ring(fill=fill).all()["next_obs"]["camera"][:-1].tolist() == expected
    found = {}
    for batch in store.batches(7, capacity=10, fill=fill):
        found |= zip(batch["t"].tolist(), batch["next_obs"]["camera"].tolist(), strict=True)
    assert found == dict(enumerate(expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("with_next_obs", "columns"),
    [(True, ["reward"]), (True, WITH_STILL), (False, WITH_STILL)],
)
def test_a_ring_keeps_to_the_jumps_in_what_it_leaves_out(memory_place, with_next_obs, columns):
    pairs = list(traffic(1, 120, with_next_obs=with_next_obs))
    store = write(memory_place.open("a"), pairs)
    expected = expected_windows(model_of(pairs))
    assert windows_by_reward(store.ring(columns=columns, seed=0)) == expected
    store.compact()
    assert windows_by_reward(store.ring(columns=columns, seed=0)) == expected


@pytest.mark.parametrize("seed", [0, *slow(1)])
def test_jumps_are_found_between_shards_with_and_without_seams(memory_place, monkeypatch, seed):
    pairs = list(traffic(seed, 120, end_rate=0.04))
    store = memory_place.open("a")
    ring = store.ring(columns="reward", seed=0)
    random = np.random.default_rng(seed)
    with store.writer() as writer:
        for start in range(0, 120, 4):
            share = random.choice([0, 10])
            monkeypatch.setattr(assembly, "_MOST_SEAMS_SHARE", share)
            append(writer, pairs[start : start + 4])
            if start == 60:
                store.compact()
                ring = pickle.loads(pickle.dumps(ring))
            if random.random() < 0.5:
                ring.refresh()
    ring.refresh()
    assert windows_by_reward(ring) == expected_windows(model_of(pairs))


@pytest.mark.parametrize("next_obs", [False, *slow(True)])
def test_slices_and_filters_give_what_they_give_of_the_whole_table(memory_place, format, next_obs):
    store = write(memory_place.open("a"), list(traffic(2, 90, with_next_obs=False)), format)
    episode = pl.col("episode")
    queries = [
        lambda steps: steps.select(pl.len()),
        lambda steps: steps.head(0),
        lambda steps: steps.head(7),
        lambda steps: steps.tail(7),
        lambda steps: steps.tail(1000),
        lambda steps: steps.slice(25, 31),
        lambda steps: steps.slice(-40, 9),
        lambda steps: steps.slice(-1000, 950),
        lambda steps: steps.slice(1000, 5),
        lambda steps: steps.slice(11).select(pl.len()),
        lambda steps: steps.slice(10, 40).filter(episode % 2 == 0),
        lambda steps: steps.with_row_index().filter(episode == 4),
        lambda steps: steps.filter(episode == 4).sort("t"),
        lambda steps: steps.filter(episode == 10**6),
        lambda steps: steps.filter(episode.is_in([1, 8]), pl.col("t") > 0).sort("reward"),
        lambda steps: steps.filter((episode == 1) | (pl.col("t") == 0)),
        lambda steps: steps.filter(episode == episode.max()),
        lambda steps: steps.filter(pl.when(episode > 3).then(True)).select(pl.len()),
        lambda steps: steps.sort("episode", "t", descending=True).head(3),
        lambda steps: steps.sort("episode").head(1).select("episode"),
    ]
    finished = store.where(pl.col("outcome") != "unfinished")
    derived = finished.with_columns(expstore.return_to_go())
    for dataset in (store, store.where(episode % 3 > 0), derived):
        whole = dataset.steps(next_obs=next_obs).collect()
        assert len(whole) == len(dataset)
        for query in queries:
            found = query(dataset.steps(next_obs=next_obs)).collect()
            assert_frame_equal(found, query(whole.lazy()).collect())


def test_a_selection_that_has_been_read_is_freed_with_its_dataset(memory_place):
    dataset = write(memory_place.open("a"), list(traffic(2, 30))).split([0.5, 0.5])[0]
    gc.disable()
    try:
        dataset.read()
        selection = weakref.ref(view_of(dataset).selection)
        del dataset
        assert selection() is None
    finally:
        gc.enable()


def test_a_python_function_filters_each_row_only_once(memory_place):
    store = write(memory_place.open("a"), list(traffic(2, 30)))
    seen = []
    passes = pl.col("episode").map_elements(lambda one: not seen.append(one), pl.Boolean)
    assert len(store.steps().filter(passes).collect()) == len(seen) == 30


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [1, 17, 50, 200])
def test_a_ring_with_a_capacity_has_the_newest_steps(memory_place, capacity):
    store = write(memory_place.open("a"), list(traffic(3, 90)))
    for dataset in (store, store.split([0.5, 0.5])[0]):
        rewards = dataset.steps().collect()["reward"].to_list()
        assert dataset.ring(capacity).all()["reward"].tolist() == rewards[-capacity:]


@pytest.mark.parametrize(
    ("with_next_obs", "capacity", "ranks"),
    [
        (False, 20, 3),
        (True, 80, 1),
        *slow((True, 20, 3), (False, 1, 1), (False, 500, 1), (True, 9, 8), (False, 4, 100)),
    ],
)
def test_ranks_share_out_each_transition_once(memory_place, with_next_obs, capacity, ranks):
    pairs = list(traffic(4, 90, with_next_obs=with_next_obs))
    store = write(memory_place.open("a"), pairs)
    for dataset in (store, store.split([0.7, 0.3])[0]):
        whole = dataset.read()
        has_next = whole["has_next"]
        next_obs = whole["next_obs"]["moving"][has_next].tolist()
        expected = sorted(zip(whole["reward"][has_next], next_obs, strict=True))
        found = []
        for rank in range(ranks):
            batches = dataset.batches(7, capacity=capacity, rank=rank, world_size=ranks)
            assert batches.state_dict()["data"].endswith(" by row group")
            for batch in batches:
                found += zip(batch["reward"], batch["next_obs"]["moving"].tolist(), strict=True)
        assert sorted(found) == expected


@pytest.mark.slow
def test_a_state_resumes_in_the_order_that_it_was_saved_in(memory_place):
    store = write(memory_place.open("a"), list(traffic(5, 90, with_next_obs=False)))
    orders = []
    start = store.batches(5, capacity=16).state_dict()
    for data in (start["data"], start["data"].removesuffix(" by row group")):
        batches = store.batches(5, capacity=16)
        batches.load_state_dict(start | {"data": data})
        states = []
        expected = []
        for batch in batches:
            expected.append(batch)
            states.append(json.dumps(batches.state_dict()))
        for done, state in enumerate(states, 1):
            resumed = store.batches(5, capacity=16)
            next(resumed)
            resumed.load_state_dict(json.loads(state))
            assert_same(tuple(islice(resumed, 3)), tuple(expected[done : done + 3]))
        orders.append([batch["reward"].tolist() for batch in expected])
    assert orders[0] != orders[1]


@pytest.mark.slow
def test_an_epoch_of_more_footers_than_are_kept_fetches_few_twice(memory_place, monkeypatch):
    with memory_place.open("a").writer(max_rows=60) as writer:
        writer.write(steps(60 * 60))
    store = memory_place.open()
    room = 20 * max(shard.footer.size for shard in store._state.shards)
    monkeypatch.setattr(footer, "_KEPT_BYTES", 2 * room)
    monkeypatch.setattr(portions, "_FOOTER_BYTES", room)
    fetched = count_calls(monkeypatch, footer, "_fetch_tail")
    rewards = [r for batch in store.batches(99, capacity=200) for r in batch["reward"].tolist()]
    assert sorted(rewards) == list(range(60 * 60))
    assert 60 <= len(fetched) <= 60 * 3
