"""Derived columns, splits, statistics and fingerprints."""

import pickle

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest

import expstore
from expstore.dataset.reading import scratch
from expstore.errors import ArgumentError, NotFoundError, QueryError, SchemaError
from expstore.storage.records.files import File
from tests.support.batches import assert_same, steps, warns_once
from tests.support.calls import count_calls
from tests.support.sources import imported

# The episodes of `write_mixed` include unfinished ones. `test_left_out.py` tests this warning.
pytestmark = pytest.mark.filterwarnings("ignore:with_columns left out the unfinished")


def discounted(rewards, gamma):
    total = 0.0
    totals = []
    for reward in reversed(rewards):
        total = reward + gamma * total
        totals.append(total)
    return totals[::-1]


def write_mixed(store, format="parquet", max_rows=7):
    """Interleaved episodes over many shards. The last of each stream is unfinished."""
    random = np.random.default_rng(0)
    for policy in ("a", "b"):
        with store.writer(format=format, max_rows=max_rows, tags={"policy": policy}) as writer:
            batch = steps(60) | {"reward": random.normal(size=60).astype(np.float32)}
            ends = (random.random(60) < 0.2) & (np.arange(60) < 54)
            writer.write(batch | {"truncated": ends}, stream=np.arange(60) % 3)
    return store


@pytest.fixture
def mixed(store):
    return write_mixed(store)


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [0, 0.5, 0.999, 1])
def test_return_to_go_is_the_discounted_sum(mixed, gamma):
    dataset = mixed.with_columns(expstore.return_to_go(gamma))
    ids = dataset.episodes().collect()["episode"]
    assert ids.equals(mixed.episodes().drop_nulls("episode_return").collect()["episode"])
    expected = [g for id in ids for g in discounted(mixed.episode(id)["reward"].tolist(), gamma)]
    np.testing.assert_allclose(dataset.read()["return_to_go"], expected, rtol=1e-9, atol=1e-12)
    shuffled = dataset.steps().collect().sample(fraction=1, shuffle=True, seed=0)
    again = shuffled.with_columns(expstore.return_to_go(gamma)).sort("episode", "t")
    np.testing.assert_allclose(again["return_to_go"], expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_return_to_go_takes_a_reward_of_one_element(store, shape):
    with store.writer() as writer:
        rewards = np.float32([1, 2, 4]).reshape(3, *shape)
        writer.write(steps(3, ends="terminated") | {"reward": rewards})
    clipped = expstore.return_to_go().clip(0, 6)
    batch = store.with_columns(expstore.return_to_go(0.5), clipped=clipped).read()
    np.testing.assert_allclose(batch["return_to_go"], [3, 4, 4])
    assert batch["clipped"].tolist() == [6, 6, 4]
    assert batch["reward"].shape == (3, *shape)


def test_return_to_go_says_how_to_reduce_a_reward_of_several_elements(store):
    with store.writer() as writer:
        writer.write(steps(3, ends="terminated") | {"reward": np.ones((3, 2))})
    with pytest.raises(QueryError, match=r"'reward' has the shape \[2\].*arr.sum"):
        store.with_columns(expstore.return_to_go())
    summed = store.with_columns(pl.col("reward").arr.sum()).with_columns(expstore.return_to_go())
    assert summed.read()["return_to_go"].tolist() == [6, 4, 2]


def curated(store):
    relabelled = store.where(pl.col("episode_length") > 1).with_columns(
        (pl.col("reward") - pl.col("reward").mean()).cast(pl.Float64),
        "policy",
        left=pl.col("episode_length") - pl.col("t"),
        pair=pl.concat_arr(pl.col("next_obs").arr.get(0), pl.lit(1, pl.Float32)),
        one=pl.lit(1),
    )
    return relabelled.with_columns(expstore.return_to_go()).split([0.8, 0.2], seed=1)[0]


@pytest.mark.parametrize("in_memory", [0, 10**6])
@pytest.mark.slow
def test_derived_columns_compose_and_reach_every_reader(mixed, tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(scratch, "_IN_MEMORY_BYTES", in_memory)
    dataset = curated(mixed)
    expected = dataset.read()
    for id in np.unique(expected["episode"]):
        ours = dataset.episode(id)
        stored = mixed.episode(id)
        centred = stored["reward"] - stored["reward"].mean()
        np.testing.assert_allclose(ours["reward"], centred, atol=1e-6)
        np.testing.assert_allclose(ours["return_to_go"], discounted(centred, 1), atol=1e-5)
        assert ours["left"].tolist() == list(range(len(centred), 0, -1))
        assert ours["pair"][:, 0].tolist() == stored["next_obs"][:, 0].tolist()
    assert set(expected["policy"]) == {"a", "b"}

    names = ["reward", "return_to_go", "pair", "next_obs"]
    keyed = ["episode", "t", "obs", *names]
    streamed = list(dataset.batches(8, capacity=16, columns=keyed))
    expstore.export_data(dataset, tmp_path / "a.npz", format="npz")
    for batch in (
        dataset.ring(columns=keyed).all(),
        pickle.loads(pickle.dumps(dataset)).read(),
        {name: np.concatenate([part[name] for part in streamed]) for name in streamed[0]},
        {s.name: s.to_numpy() for s in dataset.steps(next_obs=True).collect()},
        imported(tmp_path / "a.npz")[0].read(),
        imported(dataset)[0].read(),
    ):
        order = np.lexsort((batch["t"], batch["episode"]))
        assert_same({n: batch[n][order] for n in names}, {n: expected[n] for n in names})
    assert dataset.stats("left")["left"]["max"] == expected["left"].max()


def test_a_ring_gets_each_episode_once_it_has_ended(store, tmp_path):
    ring = store.with_columns(expstore.return_to_go()).ring()
    with store.writer() as writer:
        for batch, added in ((steps(2), 0), (steps(2, 2, ends="truncated"), 4)):
            writer.write(batch)
            writer.flush()
            assert ring.refresh() == added
    assert ring.all()["return_to_go"].tolist() == [6, 6, 5, 3]
    for gamma, first in ((1, 6), (0, 0)):
        kept = store.with_columns(expstore.return_to_go(gamma)).ring(path=tmp_path / "ring")
        assert kept.all()["return_to_go"][0] == first


def test_a_derived_column_may_have_nulls(mixed):
    dataset = mixed.with_columns(before=pl.col("reward").shift())
    with warns_once("left out 'before'"):
        assert "before" not in dataset.read()
    batch = dataset.read(fill={"before": 0})
    assert (batch["before"] == np.where(batch["t"], np.roll(batch["reward"], 1), 0)).all()


@pytest.mark.parametrize(
    ("expr", "error", "message"),
    [
        (pl.col("nothing"), QueryError, '"nothing"; name one of steps'),
        (pl.col("obs") * 2, SchemaError, "'obs' cannot be replaced"),
        (pl.col("ended_at"), SchemaError, "would be Datetime"),
        (3, ArgumentError, "expected Polars expressions"),
    ],
)
def test_a_bad_expression_is_refused_at_once(mixed, expr, error, message):
    with pytest.raises(error, match=message):
        mixed.with_columns(expr)


def test_a_selective_where_reads_only_its_shards(mixed, monkeypatch):
    dataset = mixed.where(pl.col("episode") == 0).with_columns(expstore.return_to_go())
    reads = count_calls(monkeypatch, File, "read_range")
    dataset.read()
    dataset.stats()
    dataset.ring()
    dataset.fingerprint()
    holding = [path for path in mixed.files() if 0 in pl.read_parquet(path, glob=False)["episode"]]
    assert {f"{mixed.uri}/{file.path}" for file, *_ in reads} == set(holding)
    assert len(holding) < len(mixed.files()) / 2


def test_a_batch_that_asks_for_a_tag_is_told_how_to_get_it(store):
    with store.writer(tags={"advantage": 0.5, "obs": "a tag"}) as writer:
        writer.write({"obs": {"x": [1.0]}, "terminated": [True]})
    with pytest.raises(NotFoundError, match=r"with_columns\('advantage'\) gives it to each step"):
        store.ring(columns=["obs", "advantage"])
    assert store.with_columns("advantage").read(["obs", "advantage"])["advantage"] == 0.5


def test_a_split_is_whole_disjoint_fair_and_stays_as_the_store_grows(store):
    def sides(dataset, **options):
        parts = dataset.split([0.7, 0.2, 0.1], **options)
        return [set(part.episodes().collect()["episode"]) for part in parts]

    found = []
    for _ in range(2):
        with store.writer() as writer:
            writer.write({"truncated": np.ones(5000, bool)})
        found.append(sides(store))
    assert all(before < after for before, after in zip(*found, strict=True))
    assert sum(map(len, found[1])) == len(set.union(*found[1])) == 10_000
    assert list(map(len, found[1])) == pytest.approx([7000, 2000, 1000], abs=150)
    assert list(map(len, sides(store.split([0.5, 0.5])[0]))) == pytest.approx(
        [3500, 1000, 500], abs=150
    )
    assert sides(store, seed=1) != found[1]
    assert sorted(found[0][2])[:4] == FROZEN_SPLIT
    for fractions in ([0.5, 0.4], [2, -1], [], 0.8):
        with pytest.raises(ArgumentError):
            store.split(fractions)


@pytest.mark.parametrize("in_memory", [0, 10**7])
def test_stats_are_numpys_on_skewed_unequal_shards(store, monkeypatch, in_memory):
    monkeypatch.setattr(scratch, "_IN_MEMORY_BYTES", in_memory)
    random = np.random.default_rng(0)
    for rows, scale in ((3, 1e3), (5000, 1), (400, 30), (50, -1e9)):
        with store.writer(tags={"scale": scale}) as writer:
            obs = (scale * random.lognormal(0, 2, (rows, 2, 3))).astype(np.float32)
            pixels = random.integers(256, size=(rows, 2, 2), dtype=np.uint8)
            batch = {"obs": obs, "reward": 1e9 + random.random(rows), "pixels": pixels}
            writer.write(batch | {"action": random.integers(3, size=rows), "word": ["a"] * rows})
    dataset = store.where(pl.col("scale") > 0)
    batch = dataset.read()
    with warns_once("left out 'pixels'.*left out 'word'"):
        stats = dataset.stats() | dataset.stats("pixels")
    assert list(stats) == ["obs", "action", "reward", "terminated", "truncated", "pixels"]
    for name, found in stats.items():
        values = batch[name].astype(np.float64)
        assert found.pop("count") == 5403
        assert len(found) == (4 if name == "pixels" else 11)
        for key, value in found.items():
            expected = (
                np.percentile(values, int(key[1:]), axis=0)
                if key[0] == "q"
                else getattr(values, key)(axis=0)
            )
            np.testing.assert_allclose(value, expected, rtol=1e-7, strict=True)
    assert np.isnan(store.where(pl.lit(False)).stats()["obs"]["q50"]).all()


@pytest.mark.slow
def test_a_fingerprint_follows_the_content_and_nothing_else(mixed, tmp_path):
    chosen = pl.col("policy") == "b"
    whole = mixed.fingerprint()
    part = mixed.where(chosen).fingerprint()
    assert whole == FROZEN_FINGERPRINT
    assert write_mixed(expstore.open(tmp_path / "b", "x"), "jsonl", 100).fingerprint() == whole
    mixed.compact()
    assert mixed.fingerprint() == imported(mixed)[0].fingerprint() == whole
    with mixed.writer() as writer:
        writer.write({"late": [1]})
    assert (
        mixed.where(chosen).fingerprint() == imported(mixed.where(chosen))[0].fingerprint() == part
    )
    assert curated(mixed).fingerprint() == imported(curated(mixed))[0].fingerprint()

    def of(tags=None, **changes):
        store = expstore.open(f"memory://{len(seen)}-{tmp_path.name}", "x")
        with store.writer(tags=tags) as writer:
            writer.write(steps(3) | {"word": ["a", "b", "c"]} | changes)
        return store.fingerprint()

    seen = [whole, part, mixed.fingerprint()]
    for changes in (
        {},
        {"tags": {"a": 1}},
        {"reward": [-0.0, 1, 2]},
        {"action": np.int32([0, 1, 2])},
        {"word": ["ab", "", "c"]},
        {"truncated": [False, False, True]},
        {"next_obs": np.float32([[1, -1], [2, -2], [9, 9]])},
    ):
        seen.append(of(**changes))
    assert len(set(seen)) == len(seen)


def test_a_notebook_shows_stored_text_as_text(store):
    with store.writer(tags={"<script>": 1}) as writer:
        writer.write(steps(3))
    page = store._repr_html_()
    assert "&lt;script&gt;" in page
    assert "obs: float32[2]" in page


# People publish these, so they must be the same in every release.
FROZEN_SPLIT = [9, 16, 17, 29]
FROZEN_FINGERPRINT = "cf5a525c2fb809531a35f0e851b0b807"


def test_a_random_selection_is_drawn_once(store):
    expstore.collect("CartPole-v1", store, episodes=40, seed=0)
    drawn = store.where(pl.int_range(pl.len()).shuffle() < 20)
    derived = drawn.with_columns(expstore.return_to_go()), *drawn.split([1])
    for other in (*derived, pickle.loads(pickle.dumps(drawn))):
        assert other.read("episode")["episode"].tolist() == drawn.read()["episode"].tolist()


def test_several_episode_columns_at_once_become_step_columns(store):
    expstore.collect("CartPole-v1", store, episodes=1, seed=0, tags={"k": 3})
    total = pl.sum_horizontal(pl.col("^(reward|k)$")).alias("total")
    batch = store.with_columns(pl.col("k", "episode_return"), total).read()
    assert [batch[name][0] for name in ("k", "episode_return", "total")] == [3, len(store), 4]


def test_a_selector_by_type_takes_no_episode_column(store):
    expstore.collect("CartPole-v1", store, episodes=1, seed=0, tags={"k": 3.0})
    first = store.with_columns(cs.float() * 2, three=pl.col("k"))
    total = pl.sum_horizontal(cs.float()).alias("total")
    pair = pl.struct("three", "episode_length").struct.field("episode_length").alias("n")
    batch = first.with_columns(total, pair, both=pl.sum_horizontal(pl.col("three", "k"))).read()
    assert batch.keys() - store.read().keys() == {"three", "total", "n", "both"}
    assert [batch[name][0] for name in ("total", "n", "both")] == [5, len(store), 6]
    with pytest.raises(QueryError, match="duplicate"):
        store.with_columns(pl.col("reward") + 1, pl.col("reward") + 2)


@pytest.mark.slow
def test_a_draw_among_few_episodes_is_not_made_again(store):
    expstore.collect("CartPole-v1", store, episodes=2, seed=0, tags={"k": "a.sample()"})
    for _ in range(10):
        drawn = store.where(pl.col("episode") == pl.col("episode").sample(1).first())
        copies = [pickle.loads(pickle.dumps(drawn)) for _ in range(4)]
        assert {copy.fingerprint() for copy in copies} == {drawn.fingerprint()}
    ring = store.where(pl.col("k") == "a.sample()").ring(1000)
    expstore.collect("CartPole-v1", store, episodes=1, seed=5, tags={"k": "a.sample()"})
    assert ring.refresh() > 0
