"""The plans that share the index of reaches stay exact, whatever happens to the ring."""

import pickle

import numpy as np
import pytest

import expstore
from expstore import Goal
from expstore.replay.memory import reaches
from tests.support import released
from tests.support.processes import checking_process
from tests.support.reference import (
    STORED,
    Fed,
    Reference,
    check_across,
    check_episodes,
    check_every_plan,
    check_sample,
    fed,
    samplers,
    turns,
    write,
)
from tests.support.replay import traffic
from tests.support.tiers import slow

both_ways = pytest.mark.parametrize("with_next_obs", [True, False])


@pytest.fixture(autouse=True)
def no_spare_room(monkeypatch):
    """The index of a tiny ring then runs out of room as often as that of a large one."""
    monkeypatch.setattr(reaches, "_SPARE", 0)


@samplers
@both_ways
@pytest.mark.parametrize(
    ("capacity", "chunk", "end_rate"),
    [
        (7, 3, 0.3),
        *slow((1, 2, 0.5), (2, 1, 0.5), (5, 1, 0), (5, 12, 0.3), (12, 4, 0), (None, 5, 0.2)),
    ],
)
def test_every_plan_is_exact_at_every_turn(wrap, with_next_obs, capacity, chunk, end_rate):
    ring = Fed(expstore.RingBuffer(capacity, seed=0))
    sampler = wrap(ring.ring)
    kind = {"with_next_obs": with_next_obs, "end_rate": end_rate}
    for reference in turns(ring, count=6 * chunk + 16, chunk=chunk, seed=chunk, **kind):
        check_every_plan(sampler, reference)


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("capacity", [9, *slow(40, None)])
def test_endless_episodes_outgrow_their_room_again_and_again(capacity, streams):
    ring = Fed(expstore.RingBuffer(capacity, seed=0))
    offsets = {"reward": range(-12, 13, 3)}
    for number in range(120):
        stream = number % 7 % streams
        ring.add([({"obs": np.array(number), "reward": np.array(number / 2)}, stream)])
        taken = ring.ring.take(ring.ring.all()["ring_index"], offsets=offsets)
        ring.reference().check(taken, offsets=offsets)


def test_the_index_does_not_grow_as_the_ring_turns():
    ring = expstore.RingBuffer(50, seed=0)
    sizes = []
    for number in range(400):
        ring.add({"obs": [number] * 5, "truncated": [False] * 4 + [True]}, stream=range(5))
        ring.sample(1, columns="obs", offsets={"obs": [1]})
        sizes.append(ring.nbytes)
    assert max(sizes[200:]) <= max(sizes[:100])


@samplers
def test_steps_may_come_with_and_without_next_obs_and_streams_may_be_ended(wrap):
    ring = Fed(expstore.RingBuffer(9, seed=0))
    sampler = wrap(ring.ring)
    random = np.random.default_rng(0)
    for step, stream in traffic(5, 40, streams=2):
        if ring.streams and random.random() < 0.5:
            del step["next_obs"]
        ring.add([(step, stream)])
        if random.random() < 0.2:
            ring.ring.end(stream)
        check_every_plan(sampler, ring.reference())


@samplers
def test_a_pickle_goes_on_as_the_original_does(wrap):
    ring = Fed(expstore.RingBuffer(10, seed=0))
    sampler = wrap(ring.ring)
    for reference in turns(ring, count=40, chunk=8, with_next_obs=False, end_rate=0.3):
        check_every_plan(sampler, reference)
        original = sampler
        ring.ring, sampler = pickle.loads(pickle.dumps((ring.ring, sampler)))
        options = {"columns": "t", "goals": {"goal": Goal(future=1, random=1)}}
        assert (sampler.sample(9, **options)["goal"] == original.sample(9, **options)["goal"]).all()
        check_every_plan(sampler, reference)


def test_a_reopened_ring_file_goes_on_in_the_same_streams(tmp_path):
    ring = Fed(expstore.RingBuffer(12, path=tmp_path / "ring", seed=0))
    for reference in turns(ring, count=30, chunk=8, end_rate=0.3):
        ring.ring.flush()
        ring.ring = expstore.RingBuffer(12, path=tmp_path / "ring", seed=0)
        check_every_plan(ring.ring, reference)


@samplers
def test_a_field_that_is_added_moves_no_window(wrap):
    ring = Fed(expstore.RingBuffer(10, seed=0))
    sampler = wrap(ring.ring)
    for number, reference in enumerate(turns(ring, count=20, chunk=8, end_rate=0.4)):
        check_every_plan(sampler, reference)
        ring.ring.add_field(f"field{number}", 3, "int16", default=number)
        check_every_plan(sampler, ring.reference())


@samplers
@both_ways
@pytest.mark.parametrize("capacity", [12, *slow(4, None)])
def test_a_ring_may_follow_a_store_load_another_and_be_added_to(
    memory_place, store, wrap, with_next_obs, capacity
):
    kind = {"with_next_obs": with_next_obs, "end_rate": 0.3}
    written, loaded, added = (list(traffic(seed, 30, **kind)) for seed in range(3))
    with store.writer(max_rows=4) as writer:
        write(writer, loaded[:7])
    followed = memory_place.open("a")
    with followed.writer(max_rows=3) as writer:
        write(writer, written[:5])
        ring = Fed(followed.ring(capacity, seed=0))
        sampler = wrap(ring.ring)
        for start in range(5, 30, 5):
            write(writer, written[start : start + 5])
            ring.ring.refresh()
            ring.note_stored_rows()
            check_every_plan(sampler, ring.reference())
            if start == 15:
                ring.ring.load(store)
                ring.note_stored_rows()
            else:
                ring.add(added[start : start + 3])
            check_every_plan(sampler, ring.reference())


def test_a_datasets_ring_file_and_pickle_keep_its_episodes_in_order(store, tmp_path):
    with store.writer(max_rows=6) as writer:
        write(writer, list(traffic(0, 30, end_rate=0.3)))
    made = store.ring(20, path=tmp_path / "ring", seed=0)
    mapped = store.ring(20, path=tmp_path / "ring", seed=0)
    for ring in (made, mapped, pickle.loads(pickle.dumps(made))):
        check_every_plan(ring, Reference(made.all()))


@pytest.mark.parametrize(
    "name", ["wrapped", *slow("vectors", "pixels", "strings", "between-saves")]
)
def test_a_ring_of_the_first_release_is_one_stream_beside_those_added_later(tmp_path, name):
    path = released.copy_ring_file(released.RELEASE, name, tmp_path)
    ring = Fed(expstore.RingBuffer(released.answers("rings")[name]["capacity"], path=path, seed=0))
    # An episode that was open belongs to its own stream.
    open_episodes = ring.ring._contents.reaches.describe()["in_streams"]
    episodes = ring.ring.all()["episode"].tolist()
    ring.streams[-len(episodes) :] = [id if id in open_episodes else STORED for id in episodes]
    offsets = {"obs": [-2, 0, 1], "next_obs": [-1, 0]}
    for _ in range(2):
        reference = ring.reference()
        check_sample(ring.ring, reference, offsets=offsets, goals={"goal": Goal(final=1)})
        check_across(ring.ring, reference, 4)
        check_episodes(ring.ring, reference)
        again = ring.ring.last(5)
        for own in ("episode", "t", "ring_index", "has_next"):
            del again[own]
        ring.ring.add(again, stream="new")
        ring.streams += ["new"] * 5


@pytest.mark.slow
def test_a_forked_worker_and_its_parent_each_extend_their_own_index():
    with checking_process("tests.replay") as check:
        check("with_workers:sample_on_both_sides_of_a_fork")


def test_plans_take_turns_on_one_sampler_without_a_change_to_the_ring():
    ring = fed(20, traffic(1, 50, with_next_obs=False, end_rate=0.3))
    reference = ring.reference()
    for sampler in (ring.ring, expstore.Prioritized(ring.ring)):
        for columns in (None, ["obs", "reward"], None):
            check_sample(sampler, reference, columns=columns, offsets={"obs": [1]})
            check_sample(sampler, reference, columns=columns, offsets={"obs": [-1]})
            check_sample(sampler, reference, columns=columns, goals={"g": Goal(steps=1)})
            check_sample(sampler, reference, columns=columns, goals={"g": Goal(steps=2)})
            check_across(sampler, reference, 1, columns=columns)
            check_sample(sampler, reference, columns=columns)
            check_episodes(sampler, reference, columns=columns)


@pytest.mark.parametrize(("capacity", "end_rate"), [(30, 0.05), *slow((9, 0), (None, 0.1))])
def test_long_runs_of_a_small_column_stay_exact_as_rows_are_added_set_and_moved(capacity, end_rate):
    ring = Fed(expstore.RingBuffer(capacity, seed=0))
    random = np.random.default_rng(0)
    for number, _ in enumerate(turns(ring, count=150, chunk=6, streams=2, end_rate=end_rate)):
        # This changes rows that are evicted, that are in a strip, and that no strip has yet.
        changed = random.integers(len(ring.streams), size=9)
        like_rewards = ring.ring.last(1)["reward"]
        ring.ring.set(changed, {"reward": random.permutation(9).astype(like_rewards.dtype)})
        if number % 10 == 5:
            ring.ring.add_field(f"field{number}", 3, "int16")
        # The second strip comes late, when the index has rows already.
        offsets = {"reward": range(-3, 5)} | ({"action": range(8)} if number > 3 else {})
        taken = ring.ring.take(ring.ring.all()["ring_index"], offsets=offsets)
        ring.reference().check(taken, offsets=offsets)
    assert list(ring.ring._contents.reaches._index.strips) == ["reward", "action"]


def test_a_strip_follows_its_column_to_another_place_in_the_row():
    ring = expstore.RingBuffer(20)
    ring.add({"latent": np.zeros((10, 32, 32), np.uint8), "action": np.arange(10)})
    ring.take([0], offsets={"action": range(8)})
    # A picture that is set takes more room in the row from then on.
    ring.set([0], {"latent": np.ones((1, 32, 32), np.uint8)})
    ring.add({"latent": np.zeros((5, 32, 32), np.uint8), "action": np.arange(10, 15)})
    assert ring.take(7, offsets={"action": range(8)})["action"].tolist() == list(range(7, 15))


def in_first_layout(ring):
    """A copy whose rows do not know their streams, as a pickle of the first release gives."""
    make, arguments, (description, tables, *rest) = ring.__reduce__()
    del description["reaches"]
    intake = description["intake"]
    intake["streams"] = [(key, row, id, t) for key, row, id, t in intake["streams"] if id >= 0]
    back_links = tables[0][:, 4:8].view(np.int32)
    back_links[back_links < 0] = 0
    copy = make(*arguments)
    copy.__setstate__((description, tables, *rest))
    return copy


@pytest.mark.parametrize("seed", [0, *slow(1, 2, 3)])
def test_episodes_that_were_open_in_the_first_layout_go_on_in_their_streams(seed):
    pairs = list(traffic(seed, 90, end_rate=0.1))
    ring = fed(200, pairs[:50])
    ring.ring = in_first_layout(ring.ring)
    rows = ring.ring.all()
    finished = rows["episode"][rows["terminated"] | rows["truncated"]]
    for row in np.flatnonzero(np.isin(rows["episode"], finished)):
        ring.streams[row] = STORED
    for first in range(50, 90, 10):
        reference = ring.reference()
        for sampler in (ring.ring, pickle.loads(pickle.dumps(ring.ring))):
            check_across(sampler, reference, 4)
            check_episodes(sampler, reference)
        ring.add(pairs[first : first + 10])
