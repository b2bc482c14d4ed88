"""Any order of writes and upkeep, against lists kept by plain Python."""

import copy

import polars as pl
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from expstore.errors import VacuumedError
from expstore.storage.log import checkpoints
from tests.support.batches import assert_same, steps
from tests.support.places import Place

UNGRADED = {"grade": 0}


def contents(dataset):
    """Each episode's rewards, which are all different, in order of episode."""
    episodes = {}
    if len(dataset):
        batch = dataset.read()
        assert (batch["next_obs"][:, 0] == batch["reward"] + 1).all()
        for episode, reward in zip(batch["episode"], batch["reward"], strict=True):
            episodes.setdefault(episode, []).append(reward)
    listed = dataset.episodes().select("episode", "episode_length", "partial_return").collect()
    assert listed.rows() == [(id, len(rewards), sum(rewards)) for id, rewards in episodes.items()]
    return sorted(episodes.values())


def by_first_reward(dataset, name):
    """A column of the episodes table, by each episode's first reward."""
    if not len(dataset):
        return {}
    firsts = dataset.steps().filter(t=0).select("episode", "reward")
    rows = firsts.join(dataset.episodes(), "episode").select("reward", name).collect()
    return dict(rows.iter_rows())


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.place = Place.in_memory()
        self.store = self.place.open("a")
        self.writers = [
            self.store.writer(tags=UNGRADED),
            self.place.open("a").writer(format="jsonl", tags=UNGRADED),
        ]
        self.graded_tail = self.place.open().where("grade > 0").ring()
        self.graded_tailed = set()
        self.grades = {}  # The last grade that was given, by the first reward.
        self.graded_versions = {}
        self.tail = self.place.open().ring()
        self.count = 0
        self.open = {}  # The first reward of the open episode, by writer and stream.
        self.buffered = [[], []]
        self.episodes = {}  # Committed rewards, by the first.
        self.deleted = set()
        self.tailed = set()
        self.snapshots = {}
        self.versions = {}

    def expected(self):
        return sorted(
            rewards for first, rewards in self.episodes.items() if first not in self.deleted
        )

    def expected_grades(self):
        return {rewards[0]: self.grades.get(rewards[0], 0) for rewards in self.expected()}

    @rule(
        writer=st.integers(0, 1),
        stream=st.integers(0, 1),
        rows=st.integers(1, 3),
        ends=st.booleans(),
        flush=st.booleans(),
    )
    def write(self, writer, stream, rows, ends, flush):
        self.writers[writer].write(
            steps(rows, self.count, ends="terminated" if ends else None), stream=stream
        )
        first = self.open.setdefault((writer, stream), self.count)
        self.buffered[writer] += [
            (first, reward) for reward in range(self.count, self.count + rows)
        ]
        self.count += rows
        if ends:
            del self.open[writer, stream]
        if flush:
            self.flush(writer)

    @rule(writer=st.integers(0, 1))
    def flush(self, writer):
        self.writers[writer].flush()
        for first, reward in self.buffered[writer]:
            self.episodes.setdefault(first, []).append(reward)
        self.buffered[writer] = []

    @rule()
    def reopen(self):
        self.flush(0)
        self.writers[0].close()
        self.open = {key: first for key, first in self.open.items() if key[0] != 0}
        self.store = self.place.open("a")
        self.writers[0] = self.store.writer(tags=UNGRADED)

    @rule(remainder=st.integers(0, 2))
    def delete(self, remainder):
        matching = {
            first for first, rewards in self.episodes.items() if sum(rewards) % 3 == remainder
        }
        assert self.store.delete(pl.col("partial_return") % 3 == remainder) == len(
            matching - self.deleted
        )
        self.deleted |= matching

    @precondition(lambda self: self.expected())
    @rule(
        remainder=st.integers(0, 1),
        grade=st.sampled_from([None, 0, 1, 2]),
        by=st.sampled_from(["condition", "ids", "table"]),
    )
    def tag(self, remainder, grade, by):
        chosen = [rewards[0] for rewards in self.expected() if len(rewards) % 2 == remainder]
        ids = by_first_reward(self.store, "episode")
        ids = [ids[first] for first in chosen]
        tagger = self.place.open("a")
        if by == "table":
            matched = tagger.tag({"episode": ids, "grade": [grade] * len(ids)})
        else:
            which = ids if by == "ids" else f"episode_length % 2 = {remainder}"
            matched = tagger.tag(which, grade=grade)
        assert matched == len(chosen)
        self.grades |= dict.fromkeys(chosen, grade)

    @rule()
    def delete_the_best(self):
        best = {first for first, grade in self.expected_grades().items() if grade == 2}
        assert self.store.delete("grade = 2") == len(best)
        self.deleted |= best

    @precondition(lambda self: self.expected())
    @rule()
    def lose_a_shard_and_repair(self):
        assert not self.store.repair()
        with self.store.writer(tags=UNGRADED) as writer:
            id = writer.write_episode(steps(1, -2))
        self.store.tag(id, grade=1)
        self.place.remove(self.store._state.shards[-1].path)
        assert self.store.repair(accept_missing=True).episodes == [id]

    @rule()
    def snapshot(self):
        name = f"at {self.store.version}"
        self.store.snapshot(name)
        self.snapshots[name] = copy.deepcopy(self.expected())

    @precondition(lambda self: self.snapshots)
    @rule()
    def drop_snapshot(self):
        self.store.drop_snapshot(self.snapshots.popitem()[0])

    @precondition(lambda self: self.expected())
    @rule(max_rows=st.sampled_from([4, 1000]), capacity=st.sampled_from([None, 3]))
    def compact(self, max_rows, capacity):
        before = self.store.ring(capacity, seed=0).sample(20)
        self.store.compact(max_rows=max_rows)
        assert_same(self.store.ring(capacity, seed=0).sample(20), before)

    @rule()
    def vacuum(self):
        self.store.vacuum(0)
        self.store.verify()
        for name, expected in self.snapshots.items():
            assert contents(self.place.open(version=name)) == expected
        for version, expected in list(self.versions.items())[-6:]:
            try:
                earlier = self.place.open(version=version)
                assert contents(earlier) == expected
                assert by_first_reward(earlier, "grade") == self.graded_versions[version]
            except VacuumedError:
                assert "compact" in self.store.log()["operation"][version:].to_list()

    @rule()
    def follow(self):
        self.tail.refresh()
        self.tailed.update(reward for rewards in self.expected() for reward in rewards)
        assert sorted(self.tail.all().get("reward", [])) == sorted(self.tailed)

    @rule()
    def follow_the_graded(self):
        self.graded_tail.refresh()
        graded = (first for first, grade in self.expected_grades().items() if grade)
        self.graded_tailed.update(reward for first in graded for reward in self.episodes[first])
        assert sorted(self.graded_tail.all().get("reward", [])) == sorted(self.graded_tailed)

    @invariant()
    def holds_what_was_acknowledged(self):
        self.store.refresh()
        assert contents(self.store) == self.expected()
        assert by_first_reward(self.store, "grade") == self.expected_grades()
        self.graded_versions[self.store.version] = self.expected_grades()
        self.versions[self.store.version] = copy.deepcopy(self.expected())

    def teardown(self):
        for writer in self.writers:
            writer.close()


@pytest.mark.slow
def test_the_store_agrees_with_the_model(monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4, 16))
    run_state_machine_as_test(Machine, settings=settings(max_examples=30, stateful_step_count=40))
