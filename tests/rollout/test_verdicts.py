"""`tag_episode` and `discard_episode`, for an operator who judges an episode as it ends."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.vector import AutoresetMode

import expstore
from expstore.errors import ArgumentError, SchemaError, UsageError
from expstore.storage.log import checkpoints
from tests.support.batches import run_python, warns_once
from tests.support.envs import Counting, stored_transitions


def play(recorder, steps=3):
    recorder.reset()
    for _ in range(steps):
        recorder.step(0)


def rows(store, *names):
    return store.episodes().select(names).collect().rows()


def steps_on_disk(place):
    return sum(pq.read_metadata(f"{place.uri}/{path}").num_rows for path in place.paths("steps"))


@pytest.mark.parametrize("keep_steps", [True, False])
@pytest.mark.parametrize("flush", [False, True])
def test_the_episode_of_the_last_step_is_meant_even_after_a_reset(store, flush, keep_steps):
    with expstore.record(Counting(), store, tags={"by": "a"}, keep_steps=keep_steps) as recorder:
        play(recorder)
        if flush:
            recorder.flush()
        recorder.tag_episode(success=False)
        recorder.reset()
        recorder.tag_episode({"lane": 7, "by": None}, success=True)
        recorder.step(0)
        recorder.tag_episode(note="under way")
        if flush:
            recorder.flush()
            assert rows(store, "note") == [(None,), ("under way",)]
        recorder.step(0)
        play(recorder)
    assert rows(store, "episode_length", "success", "lane", "by", "note") == [
        (3, True, 7, None, None),
        (2, None, None, "a", "under way"),
        (3, None, None, "a", None),
    ]
    store.verify()


def test_a_tag_that_is_replaced_before_its_commit_is_as_if_it_had_been_written(store, tmp_path):
    with expstore.record(Counting(), store, tags={"success": "unknown"}) as recorder:
        play(recorder)
        recorder.tag_episode(success=True)
        recorder.set_tags(success=None)
        play(recorder)
    with expstore.record(Counting(), tmp_path / "twin", tags={"success": True}) as recorder:
        play(recorder)
        recorder.set_tags(success=None)
        play(recorder)
    assert store.fingerprint() == expstore.open(tmp_path / "twin").fingerprint()


def test_a_discarded_episode_that_was_still_in_memory_never_reaches_the_disk(store, local_place):
    env = Counting()
    with expstore.record(env, store) as recorder:
        play(recorder)
        recorder.discard_episode()
        recorder.flush()
        assert store.log()["operation"].to_list().count("append") == 0
        play(recorder, 1)
        recorder.discard_episode()
        recorder.flush()
        recorder.step(0)
        recorder.tag_episode(success=True)
        play(recorder)
    assert stored_transitions(store) == env.transitions[-3:]
    assert steps_on_disk(local_place) == 3


def test_committed_steps_of_a_discarded_episode_are_deleted_at_the_next_flush(store, local_place):
    env = Counting()
    with expstore.record(env, store) as recorder:
        play(recorder)
        play(recorder, 2)
        recorder.flush()
        recorder.discard_episode()
        assert len(store) == 5
        recorder.flush()
        assert len(store) == 3
        recorder.step(0)
    store.verify()
    store.compact()
    store.vacuum(0)
    assert stored_transitions(store) == env.transitions[:3]
    assert steps_on_disk(local_place) == 3


def test_a_live_ring_picks_up_an_episode_that_is_tagged_after_its_commit(store):
    with expstore.record(Counting(), store, tags={"success": False}) as recorder:
        play(recorder)
        recorder.flush()
        ring = store.where("success").ring()
        ring.refresh()
        recorder.tag_episode(success=True)
        recorder.flush()
        ring.refresh()
    assert len(ring) == 3


def test_a_label_outranks_the_operator(store):
    with expstore.record(Counting(), store) as recorder:
        play(recorder)
        recorder.flush()
        store.tag(0, grade=1)
        recorder.tag_episode(grade=2, seen=True)
    assert rows(store, "grade", "seen") == [(1, True)]


def test_the_last_revision_counts_however_a_checkpoint_groups_the_rows(store, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (2, 4, 8))
    with expstore.record(Counting(), store) as recorder:
        play(recorder)
        for grade in [1, 2.5, 3, 4.5, 5, 6, 7.5, 8] * 2:
            recorder.tag_episode(grade=grade)
            recorder.flush()
            assert rows(store, "grade") == rows(expstore.open(store.uri), "grade") == [(grade,)]


def test_the_first_episode_can_be_tagged_before_its_first_step_and_a_habit_of_it_warns(store):
    with expstore.record(Counting(), store) as recorder:
        recorder.reset()
        recorder.tag_episode(task=0)
        recorder.step(0)
        recorder.reset()
        with warns_once("call set_tags"):
            recorder.tag_episode(other=1)
        recorder.step(0)
    assert rows(store, "task", "other") == [(0, 1), (None, None)]


def test_bad_calls_are_refused_and_change_nothing(store):
    with expstore.record(gym.vector.SyncVectorEnv([Counting] * 2), store) as recorder:
        with pytest.raises(UsageError, match="no episode has begun"):
            recorder.discard_episode(lane=0)
        recorder.reset()
        recorder.step([0, 0])
        for lane, message in ((None, "which of the 2 envs"), (2, "no lane 2"), (-1, "lane")):
            with pytest.raises(ArgumentError, match=message):
                recorder.discard_episode(lane=lane)
        with pytest.raises(SchemaError, match="reserved"):
            recorder.tag_episode(lane=0, fine=1, outcome="good")
    assert "fine" not in store.episodes().collect().columns
    assert len(store) == 2
    with pytest.raises(UsageError, match="closed"):
        recorder.tag_episode(lane=0, fine=1)


class Filmed(Counting):
    """Its info has a picture, which waits in the encoder for the rest of its clip."""

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"camera": np.full((16, 16, 3), self.t, np.uint8)}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_rows": 5, "format": "jsonl"},
        {"max_seconds": 0.002},
        {"max_rows": 16, "infos": True, "codecs": {"info/camera": expstore.Codec("h264", gop=4)}},
    ],
)
def test_random_verdicts_on_a_vector_env_agree_with_plain_lists(memory_place, mode, options):
    chance = random.Random(0)
    makers = [partial(Filmed, lane, (1, 6 + lane, 2)) for lane in range(3)]
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    grades = {}
    discarded = set()
    store = memory_place.open("a")
    with expstore.record(envs, store, **options) as recorder:
        recorder.reset()
        for step in range(80):
            lane = chance.randrange(3)
            transitions = envs.envs[lane].transitions
            episode = tuple(transitions[-1][0][:2]) if transitions else (lane, 0)
            if step and chance.random() < 0.15:
                recorder.discard_episode(lane=lane)
                discarded.add(episode)
            else:
                recorder.tag_episode(lane=np.int64(lane), grade=step)
                grades[episode] = step
            if chance.random() < 0.1:
                recorder.flush()
            recorder.step([0, 1, 2])

    made = [transition for env in envs.envs for transition in env.transitions]
    kept = [transition for transition in made if tuple(transition[0][:2]) not in discarded]
    assert len(kept) < len(made)
    store = memory_place.open()
    store.verify()
    assert sorted(stored_transitions(store)) == sorted(kept)
    firsts = store.steps().filter(t=0).join(store.episodes(), "episode").collect()
    for obs, grade in firsts.select("obs", "grade").iter_rows():
        assert grade == grades.get(tuple(obs[:2]))


@pytest.mark.slow
def test_the_first_release_reads_verdicts_and_its_checkpoints_keep_them(release, store):
    with expstore.record(Counting(), store) as recorder:
        for number in range(3):
            play(recorder)
            recorder.flush()
            if number == 1:
                recorder.discard_episode()
            for grade in (0, number + 1):
                recorder.tag_episode(grade=grade)
                recorder.flush()
    code = """
        import sys, expstore
        store = expstore.open(sys.argv[1], "a")
        for number in range(32):
            store.snapshot(f"v{number}")
        store.compact()
        store.verify()
        print(expstore.open(sys.argv[1]).episodes().collect()["grade"].to_list(), len(store))
    """
    assert run_python(code, store.uri, cwd=release).stdout == "[1, 3] 6\n"
    assert rows(expstore.open(store.uri), "grade") == [(1,), (3,)]
