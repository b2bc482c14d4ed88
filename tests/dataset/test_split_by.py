"""Splits that keep episodes with equal values together."""

import hashlib
import pickle
import struct

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import ArgumentError, NotFoundError

SIDES = 16
EVEN = [1 / SIDES] * SIDES


def write(store, games):
    with store.writer() as writer:
        for game in games:
            writer.write_episode({"reward": [1.0], "terminated": [True]}, tags={"game": game})


def ids_of(dataset):
    return dataset.episodes().collect()["episode"].to_list()


def sides_of(dataset, **options):
    """The number of each episode's side, in the order of their ids."""
    parts = enumerate(dataset.split(EVEN, **options))
    dealt = sorted((episode, side) for side, part in parts for episode in ids_of(part))
    assert [episode for episode, _ in dealt] == ids_of(dataset)
    return [side for _, side in dealt]


def split_mix(word):
    word = (word + 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def published_side(value, seed):
    """The rule, in plain Python. People publish splits, so this must hold in every release."""
    if isinstance(value, str):
        value = int.from_bytes(hashlib.sha256(value.encode()).digest()[:8], "little")
    elif isinstance(value, float):
        (value,) = struct.unpack("<Q", struct.pack("<d", value))
    return split_mix(value + split_mix(split_mix(seed))) * SIDES // 2**64


@pytest.mark.parametrize(
    "values",
    [range(-10, 10), [2**60 + n for n in range(20)], np.arange(20) + 0.1, "abcdefghijé象"],
    ids=["integers", "large integers", "floats", "text"],
)
def test_a_side_follows_from_the_value_and_the_seed_alone(store, values):
    games = [*values, *reversed(values)]
    write(store, games)
    for seed in (0, 7):
        expected = [published_side(game, seed) for game in games]
        assert sides_of(store, by="game", seed=seed) == expected
        assert len(set(expected)) > SIDES / 3


def test_no_episode_changes_sides_when_the_tag_widens(store):
    floats = [2.0, -0.0, 0.1, -2.5e-9, 1e-7, 1e10, 123456789012.0, 2.0**60, 1e300, -np.inf, -np.nan]
    types = []
    before = []
    for games in ([True, False], [1, 2, 0, -3, 10**10, 2**53], floats, ["final", "2"]):
        write(store, games)
        types.append(store.episodes().collect_schema()["game"])
        after = sides_of(store, by="game")
        assert after[: len(before)] == before
        before = after
    assert types == [pl.Boolean, pl.Int64, pl.Float64, pl.String]


def test_long_numbers_in_text_are_told_apart(store):
    write(store, [f"2024{n:024}" for n in range(30)])
    assert len(set(sides_of(store, by="game"))) > SIDES / 2


def test_an_episode_without_a_value_is_dealt_by_its_id(store):
    write(store, [None, "a"] * 20)
    sides = sides_of(store, by="game")
    assert sides[::2] == sides_of(store)[::2]
    assert len(set(sides[1::2])) == 1


def test_every_built_in_column_serves_and_a_side_can_be_split_again(store):
    expstore.collect("CartPole-v1", store, episodes=60, seed=0)
    table = store.episodes().collect()
    for name in table.columns:
        dealt = table.select(name, side=pl.Series(sides_of(store, by=name)))
        assert dealt.n_unique() == table[name].n_unique()
    half = store.split([0.5, 0.5], by="reset_seed")[0]
    assert max(sides_of(half, by="reset_seed")) >= SIDES / 2
    assert min(sides_of(half, by="reset_seed")) < SIDES / 2


def test_an_agents_return_goes_by_the_name_that_users_see(store):
    rewards = np.arange(20) % 5 + 0.5
    acted = np.ones(20, bool)
    with store.writer() as writer:
        writer.write({"reward": {"a": rewards}, "agent_active": {"a": acted}, "terminated": acted})
    assert sides_of(store, by="return/a") == [published_side(reward, 0) for reward in rewards]


def test_live_rings_and_pickles_keep_to_their_sides(store):
    rings = [side.ring() for side in store.split([0.5, 0.5], by="game")]
    for games in (range(10), range(5, 15), ["a", 3, 12]):
        write(store, games)
        rings = [pickle.loads(pickle.dumps(ring)) for ring in rings]
        for ring, side in zip(rings, store.split([0.5, 0.5], by="game"), strict=True):
            ring.refresh()
            assert sorted(ring.last(len(ring))["episode"]) == ids_of(side)
            assert ids_of(pickle.loads(pickle.dumps(side))) == ids_of(side)


def test_a_wrong_name_is_refused(store):
    write(store, [1])
    with pytest.raises(NotFoundError, match="did you mean 'game'"):
        store.split(EVEN, by="games")
    for name in ("reward", "_env"):
        with pytest.raises(NotFoundError, match="name a tag"):
            store.split(EVEN, by=name)
    for by in (["game"], pl.col("game")):
        with pytest.raises(ArgumentError, match="the name of one column"):
            store.split(EVEN, by=by)
