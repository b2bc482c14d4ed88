"""What every store does, on a local disk, in memory, and on S3, Google's and Azure's storage."""

import pickle
import threading

import numpy as np
import polars as pl
import pytest

import expstore
from tests.support.batches import assert_holds, assert_same, run_python, steps


@pytest.fixture(params=["local", "memory", "s3", "gcs", "azure"])
def place(request):
    return request.getfixturevalue(f"{request.param}_place")


def test_streamed_windows_and_goals_reach_across_shards(place, format):
    with place.open("a").writer(format=format, max_rows=10) as writer:
        writer.write(steps(25, ends="terminated"))

    plan = {"offsets": {"t": [0, 12]}, "goals": {"goal": expstore.Goal(final=1)}}
    (batch,) = place.open().batches(25, capacity=8, **plan)
    t = batch["t"][:, 0]
    assert sorted(t) == list(range(25))
    assert (batch["t"][:, 1] == np.minimum(t + 12, 24)).all()
    assert (batch["goal_distance"]["goal"] == 25 - t).all()
    assert (batch["goal"] == batch["next_obs"][t == 24]).all()


def test_what_is_written_comes_back_as_tables_arrays_and_batches(place, format):
    written = steps(25, ends="terminated")
    with place.open("a").writer(format=format, max_rows=10, tags={"policy": "p"}) as writer:
        writer.write(written)

    store = place.open()
    assert (len(store), len(store.files())) == (25, 3)
    assert all(place.fs.exists(file) and file.endswith(format) for file in store.files())
    assert_holds(store.read(), written)
    assert_holds(store.ring().all(), written)
    assert (
        store.steps(next_obs=True).collect()["next_obs"].to_list() == written["next_obs"].tolist()
    )
    episodes = store.episodes().select("episode_length", "episode_return", "outcome", "policy")
    assert episodes.collect().rows() == [(25, 300.0, "terminated", "p")]
    assert store.sql("SELECT sum(reward) FROM steps JOIN episodes USING (episode)").item() == 300


def test_one_store_mixes_formats(place):
    store = place.open("a")
    for start, format in ((0, "jsonl"), (5, "parquet")):
        with store.writer(format=format) as writer:
            writer.write(steps(5, start))
    assert_holds(place.open().read(), steps(10))


# The warning is aiohttp's, about gcsfs.
@pytest.mark.filterwarnings("ignore:Sending a large body:ResourceWarning")
def test_a_large_shard_is_queried_in_parts(place):
    values = np.random.default_rng(0).random((100_000, 4))
    with place.open("a").writer() as writer:
        writer.write({"obs": values, "reward": values[:, 0]})
    assert_same(place.open().steps().select("reward").collect()["reward"].to_numpy(), values[:, 0])


def test_reading_a_missing_store_raises_and_creates_nothing(place):
    with pytest.raises(FileNotFoundError, match="no store at") as raised:
        place.open()
    assert isinstance(raised.value, expstore.ExpstoreError)
    assert place.paths() == []


def test_mode_x_creates_only_once(place):
    place.open("x")
    with pytest.raises(FileExistsError, match="already a store"):
        place.open("x")


@pytest.mark.parametrize("mode", ["r", "a", "x"])
def test_a_folder_of_other_files_is_refused_and_left_alone(place, mode):
    place.write("thesis.tex", b"precious")
    with pytest.raises(expstore.errors.NotAStoreError, match=r"thesis\.tex"):
        place.open(mode)
    assert place.paths() == ["thesis.tex"]


def test_a_read_only_store_has_no_writer(place):
    place.open("a")
    with pytest.raises(PermissionError, match="mode 'a'"):
        place.open().writer()


def test_own_commits_appear_at_once_and_others_after_refresh(place):
    store, other = place.open("a"), place.open()
    with store.writer() as writer:
        writer.write(steps(3))
        assert len(store) == 0
        writer.flush()
        pinned = store.where(pl.lit(True))
        assert (len(store), len(other)) == (3, 0)
        writer.write(steps(2, 3))
    other.refresh()
    assert (len(store), len(other), len(pinned)) == (5, 5, 3)
    assert_holds(place.open(version=pinned.version).read(), steps(3))
    with pytest.raises(KeyError, match="no version 99"):
        place.open(version=99)


def test_an_empty_store_gives_empty_frames_with_their_columns(place):
    store = place.open("a")
    frame = store.steps(next_obs=True).collect()
    assert (frame.height, frame.columns) == (0, ["episode", "t", "terminated", "truncated"])
    assert store.episodes().collect().schema == {
        "episode": pl.Int64,
        "episode_length": pl.Int64,
        "episode_return": pl.Float64,
        "partial_return": pl.Float64,
        "outcome": pl.String,
        "env_id": pl.String,
        "reset_seed": pl.UInt64,
        "started_at": pl.Datetime("us", "UTC"),
        "ended_at": pl.Datetime("us", "UTC"),
    }
    assert store.sql("SELECT count(*) FROM steps").item() == 0
    assert (len(store), store.files(), store.read()["episode"].shape) == (0, [], (0,))


def test_stores_and_datasets_pickle_by_reference(place):
    store = place.open("a")
    with store.writer() as writer:
        writer.write_episode(steps(5000, ends="terminated"))
        writer.write_episode(steps(2, ends="terminated"))
    pickles = pickle.dumps(store), pickle.dumps(store.where(pl.col("episode_length") < 3))
    assert max(map(len, pickles)) < 2000
    copy, selection = map(pickle.loads, pickles)
    with copy.writer() as writer:
        writer.write_episode(steps(1))
    assert (len(copy), len(selection)) == (5003, 2)


@pytest.mark.slow
def test_threads_create_and_write_one_store_at_once(place):
    def write(number):
        with place.open("a").writer() as writer:
            for part in range(4):
                writer.write(steps(5, 20 * number + 5 * part))
                writer.flush()

    threads = [threading.Thread(target=write, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    store = place.open()
    assert sorted(store.read()["reward"]) == list(range(80))
    assert store.episodes().collect()["episode_length"].to_list() == [20] * 4


@pytest.mark.slow
@pytest.mark.parametrize("shared", ["local", "s3", "gcs", "azure"])
def test_processes_create_and_write_one_store_at_once(request, shared):
    place = request.getfixturevalue(f"{shared}_place")
    run_python(f"""
        import multiprocessing, expstore.store
        from expstore.storage.folders.locations import folder_at
        from tests.support.batches import steps

        def write(number):
            start.wait()
            store = expstore.open({place.uri!r}, "a", storage_options={place.options!r})
            with store.writer() as writer:
                for part in range(3):
                    writer.write(steps(20, 60 * number + 20 * part))
                    writer.flush()

        # This imports the client, once for all the children.
        folder_at({place.uri!r})
        fork = multiprocessing.get_context("fork")
        start = fork.Barrier(4)
        children = [fork.Process(target=write, args=[number]) for number in range(4)]
        for child in children:
            child.start()
        for child in children:
            child.join()
            assert child.exitcode == 0
    """)
    store = place.open()
    assert sorted(store.read()["reward"]) == list(range(240))
    assert store.episodes().collect()["episode_length"].to_list() == [60] * 4


def test_of_two_writers_that_disagree_the_second_is_refused_at_its_write(place):
    with place.open("a").writer() as first, place.open("a").writer() as second:
        first.write({"obs": np.zeros((1, 3))})
        with pytest.raises(
            ValueError, match=r"'obs': expected float64\[3\], received float64\[4\]"
        ):
            second.write({"obs": np.zeros((1, 4))})
        second.write({"obs": np.ones((1, 3), np.float32)})
    assert place.open().read()["obs"].tolist() == [[0, 0, 0], [1, 1, 1]]


def test_files_that_the_log_does_not_list_are_ignored(place):
    with place.open("a").writer() as writer:
        writer.write(steps(3))
    place.write("steps/orphan.parquet", place.read(place.paths("steps")[0]))
    assert_holds(place.open().read(), steps(3))


def test_upkeep_and_runs_work(place):
    store = place.open("a")
    with store.writer(max_rows=2) as writer:
        writer.write(steps(4))
    with store.run("PPO lr=0.1") as run:
        run.increment("updates", 3)
    store.compact()
    assert len(store.vacuum(0).files) == 2
    assert len(place.paths("steps")) == 1

    store = place.open()
    store.verify()
    assert_holds(store.read(), steps(4))
    assert store.run("PPO lr=0.1").counter("updates") == 3


def test_a_shard_that_is_cut_short_is_damage(place):
    with place.open("a").writer() as writer:
        writer.write(steps(3))
    place.write(place.paths("steps")[0], b"")
    with pytest.raises(expstore.errors.DamageError, match="bytes that were written"):
        place.open().read()
