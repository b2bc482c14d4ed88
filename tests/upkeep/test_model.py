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


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.place = Place.in_memory()
        self.store = self.place.open("a")
        self.writers = [self.store.writer(), self.place.open("a").writer(format="jsonl")]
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
        self.writers[0] = self.store.writer()

    @rule(remainder=st.integers(0, 2))
    def delete(self, remainder):
        matching = {
            first for first, rewards in self.episodes.items() if sum(rewards) % 3 == remainder
        }
        assert self.store.delete(pl.col("partial_return") % 3 == remainder) == len(
            matching - self.deleted
        )
        self.deleted |= matching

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
                assert contents(self.place.open(version=version)) == expected
            except VacuumedError:
                assert "compact" in self.store.log()["operation"][version:].to_list()

    @rule()
    def follow(self):
        self.tail.refresh()
        self.tailed.update(reward for rewards in self.expected() for reward in rewards)
        assert sorted(self.tail.all().get("reward", [])) == sorted(self.tailed)

    @invariant()
    def holds_what_was_acknowledged(self):
        self.store.refresh()
        assert contents(self.store) == self.expected()
        self.versions[self.store.version] = copy.deepcopy(self.expected())

    def teardown(self):
        for writer in self.writers:
            writer.close()


@pytest.mark.slow
def test_the_store_agrees_with_the_model(monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4, 16))
    run_state_machine_as_test(Machine, settings=settings(max_examples=30, stateful_step_count=40))
