"""Steps with a reward for each agent: their returns, in the episodes table and from each step."""

import shutil

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import ArgumentError, QueryError
from tests.support.batches import run_python

AGENTS = ("b", "a/0")
LENGTHS = (7, 1, 12)
RETURNS = ["episode_return", "return/a/0", "return/b"]


def episode(length):
    rng = np.random.default_rng(length)
    t = np.arange(length)
    columns = {"obs": t, "next_obs": t + 1, "terminated": t == length - 1}
    for number, agent in enumerate(AGENTS):
        columns[f"reward/{agent}"] = rng.normal(size=length)
        columns[f"agent_active/{agent}"] = np.ones(length, bool)
        columns[f"agent_terminated/{agent}"] = t >= 3 + number
        columns[f"agent_truncated/{agent}"] = t >= 5 + number
    return columns


def filled(path, tags=None, **options):
    store = expstore.open(path, "a")
    with store.writer(tags=tags, **options) as writer:
        for length in LENGTHS:
            writer.write(episode(length))
    return store


def returns_of(dataset):
    return dataset.episodes().select(RETURNS).collect().rows()


def expected_returns(factor=1):
    rows = []
    for columns in map(episode, LENGTHS):
        first = np.cumsum(columns["reward/a/0"])[-1]
        second = np.cumsum(columns["reward/b"] * factor)[-1]
        rows.append((first + second, first, second))
    return rows


@pytest.mark.parametrize("max_rows", [1, 5, 1000])
def test_returns_have_the_same_bits_wherever_shards_are_cut(tmp_path, max_rows):
    store = filled(tmp_path, max_rows=max_rows)
    assert returns_of(store) == expected_returns()
    assert store.info()["tags"] == []
    best = max(row[2] for row in expected_returns())
    assert len(store.where(pl.col("return/b") == best).episodes().collect()) == 1
    assert store.sql('SELECT max("return/b") FROM episodes').item() == best


def test_an_unfinished_episode_has_only_the_sum_so_far(tmp_path):
    store = expstore.open(tmp_path, "a")
    with store.writer() as writer:
        writer.write(episode(1))
        writer.write(episode(7) | {"terminated": np.zeros(7, bool)})
    assert returns_of(store)[1] == (None, None, None)
    assert store.episodes().collect()["partial_return"][1] == expected_returns()[0][0]


def test_the_parts_of_one_reward_are_not_added_up(tmp_path):
    store = expstore.open(tmp_path, "a")
    with store.writer() as writer:
        writer.write({"reward": {"total": [3.0], "control": [1.0]}, "terminated": [True]})
    episodes = store.episodes().collect()
    assert episodes["episode_return"].to_list() == [None]
    assert "return/total" not in episodes


def test_a_tag_with_the_name_of_a_return_stays_a_tag(tmp_path):
    filled(tmp_path / "store", tags={"return/b": 5})
    store = filled(tmp_path / "store")
    expstore.export_data(store, tmp_path / "copy", format="expstore")
    tagged = [(total, first, 5) for total, first, _ in expected_returns()]
    for each in (store, expstore.open(tmp_path / "copy")):
        assert returns_of(each) == tagged + expected_returns()
        assert "return/b" in each.info()["tags"]


def test_a_label_hides_a_return_until_it_is_cleared(tmp_path):
    store = filled(tmp_path)
    store.tag([1], **{"return/b": 9.0})
    assert [row[2] == 9 for row in returns_of(store)] == [False, True, False]
    store.tag([1], **{"return/b": None})
    assert returns_of(store) == expected_returns()


def test_a_copy_sums_the_rewards_that_it_gets(tmp_path):
    relabelled = filled(tmp_path / "store").with_columns(pl.col("reward/b") * 2)
    expstore.export_data(relabelled, tmp_path / "copy", format="expstore")
    copy = expstore.open(tmp_path / "copy")
    assert returns_of(copy) == expected_returns(factor=2)
    assert copy.fingerprint() == relabelled.fingerprint()


@pytest.mark.slow
def test_repair_rebuilds_each_agents_return(tmp_path):
    filled(tmp_path, max_rows=5)
    shutil.rmtree(tmp_path / "episodes")
    assert expstore.open(tmp_path, "a").repair(accept_missing=True).rebuilt == [0, 1, 2]
    assert returns_of(expstore.open(tmp_path)) == expected_returns()


@pytest.mark.slow
@pytest.mark.parametrize("tags", [None, {"return/b": 5.0}])
def test_the_first_release_agrees_on_the_fingerprint(release, tmp_path, tags):
    ours = filled(tmp_path / "ours", tags)
    episodes = [{name: v.tolist() for name, v in episode(length).items()} for length in LENGTHS]
    script = f"""
        import expstore
        from expstore.storage import checkpoints  # Only that release has this module.
        theirs = expstore.open({str(tmp_path / "theirs")!r}, "a")
        with theirs.writer(tags={tags}) as writer:
            for episode in {episodes}:
                writer.write(episode)
        ours = expstore.open({str(tmp_path / "ours")!r}, "a")
        for number in range(32):  # This many commits make it write a checkpoint.
            ours.snapshot(f"v{{number}}")
        print(theirs.fingerprint(), ours.fingerprint())
    """
    assert run_python(script, cwd=release).stdout.split() == [ours.fingerprint()] * 2
    assert expstore.open(tmp_path / "theirs").fingerprint() == ours.fingerprint()
    assert list((tmp_path / "ours" / "_checkpoints").iterdir())
    assert returns_of(expstore.open(tmp_path / "ours")) == returns_of(ours)


def discounted(rewards, gamma):
    return [rewards[t:] @ gamma ** np.arange(len(rewards) - t) for t in range(len(rewards))]


@pytest.mark.parametrize("gamma", [0, 1e-7, 0.9, 1])
def test_return_to_go_is_each_agents_own(tmp_path, gamma):
    store = filled(tmp_path)
    steps = store.steps().collect()
    every = store.with_columns(expstore.return_to_go(gamma), left=expstore.return_to_go(gamma))
    for agent in AGENTS:
        each = [discounted(episode(length)[f"reward/{agent}"], gamma) for length in LENGTHS]
        one = expstore.return_to_go(gamma, agent=agent)
        for actual in (
            every.steps().collect()[f"return_to_go/{agent}"],
            every.steps().collect()[f"left/{agent}"],
            store.with_columns(one).steps().collect()[f"return_to_go/{agent}"],
            steps.select(one).to_series(),
        ):
            np.testing.assert_allclose(actual, np.concatenate(each), atol=1e-9)
    with pytest.raises(QueryError, match="reward/c"):
        store.with_columns(expstore.return_to_go(agent="c"))


@pytest.mark.parametrize("source", ["ring", "batches"])
def test_n_steps_have_each_agents_sum_and_last_flags(tmp_path, source):
    store = filled(tmp_path)
    options = {
        "n_step": 3,
        "gamma": 0.5,
        "columns": ["episode", "t", "reward", "agent_terminated", "agent_truncated"],
    }
    if source == "ring":
        batch = store.ring(seed=0).sample(200, **options)
    else:
        batch = next(iter(store.batches(sum(LENGTHS), capacity=100, seed=0, **options)))
    for row, (number, t) in enumerate(zip(batch["episode"], batch["t"], strict=True)):
        columns = episode(LENGTHS[number])
        steps = slice(t, t + 3)
        assert batch["reward"]["b"][row] == pytest.approx(
            discounted(columns["reward/b"][steps], 0.5)[0]
        )
        for flag in ("agent_terminated", "agent_truncated"):
            assert batch[flag]["b"][row] == columns[f"{flag}/b"][steps][-1]
            assert batch[flag]["a"]["0"][row] == columns[f"{flag}/a/0"][steps][-1]
    with pytest.raises(ArgumentError, match="cannot have offsets"):
        store.ring().sample(1, n_step=2, offsets={"agent_terminated/b": [0, 1]})
