"""What each format's export holds, and what becomes of the target."""

import csv
import json
import re
import shutil
from itertools import product

import gymnasium as gym
import h5py
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import expstore
from expstore.errors import ArgumentError, SchemaError, TargetExistsError
from tests.support.batches import assert_holds, assert_same, steps
from tests.support.commands import run
from tests.support.envs import Sampling
from tests.support.sources import CORE, SPACE, episode_rows, imported, says

STEP_FORMATS = ["minari", "d4rl", "npz", "rllib", "parquet", "expstore"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Interleaved episodes across small shards, one unfinished, and one that is not selected."""
    store = expstore.open(tmp_path_factory.mktemp("mixed"), "x")
    with store.writer(max_rows=4, tags={"policy": "=1+1"}) as writer:
        for start in (0, 3, 6):
            writer.write(steps(3, start) | {"logp": np.float16([1, 2, 3])}, stream="long")
            ends = "truncated" if start else "terminated"
            writer.write(steps(2, 100 + start, ends=ends) | {"logp": np.float16([4, 5])})
    return store.where(pl.col("partial_return") != 207)


# Remote storage sees only whether an export is a file, a folder or a store.
@pytest.mark.parametrize(
    ("format", "place"),
    [
        *product(STEP_FORMATS, ["local", "memory"]),
        *product(["d4rl", "minari", "expstore"], ["s3"]),
    ],
    indirect=["place"],
)
def test_a_selection_comes_back_from_every_format_and_place(mixed, place, format):
    target = f"{place.uri}/out-v0"
    done = expstore.export_data(mixed, target, format=format, storage_options=place.options)
    assert done.rows == len(mixed) == 13
    back, _ = imported(target, storage_options=place.options)
    assert sorted(episode_rows(back)) == sorted(episode_rows(mixed))
    ours, theirs = mixed.read(CORE), back.read(CORE)
    order = np.argsort(theirs["reward"])
    assert_same({name: values[order] for name, values in theirs.items()}, ours)
    assert back.schema["info/logp" if format == "minari" else "logp"].dtype == np.float16


@pytest.mark.parametrize("format", STEP_FORMATS)
def test_nested_spaces_and_text_come_back(store, tmp_path, format):
    space = gym.spaces.Dict(**SPACE, word=gym.spaces.Text(4))
    expstore.collect(lambda: Sampling(space), store, episodes=2, seed=0)
    expstore.export_data(store, tmp_path / "out-v0", format=format)
    back = imported(tmp_path / "out-v0")[0].steps(next_obs=True).collect()
    ours = store.steps(next_obs=True).collect().drop("episode")
    assert_frame_equal(back.select(ours.columns), ours)


@pytest.mark.parametrize("format", ["d4rl", "npz", "parquet", "csv", "expstore"])
def test_an_empty_selection(mixed, tmp_path, format):
    nothing = mixed.where(pl.lit(False))
    assert expstore.export_data(nothing, tmp_path / "out", format=format).rows == 0
    assert imported(tmp_path / "out")[1].steps == 0


def test_d4rl_is_what_its_readers_expect(mixed, tmp_path):
    result = expstore.export_data(mixed, tmp_path / "a.hdf5", format="d4rl")
    expstore.export_data(mixed, tmp_path / "a.npz", format="npz")
    assert says(result, "1 unfinished episode") and says(result, "no tags (policy)")  # noqa: PT018
    with h5py.File(tmp_path / "a.hdf5") as file, np.load(tmp_path / "a.npz") as npz:
        for arrays in (file, npz):
            assert_same(arrays["next_observations"][:], mixed.read()["next_obs"])
            assert arrays["timeouts"][:].nonzero()[0].tolist() == [8, 12]
            assert arrays["terminals"][:].nonzero()[0].tolist() == [10]


@pytest.mark.slow
def test_a_parquet_folder_is_safe_to_glob(store, tmp_path, monkeypatch):
    import duckdb

    monkeypatch.setattr("expstore.convert.export.parquet_parts._FILE_BYTES", 5)
    with store.writer(max_rows=2, format="jsonl") as writer:
        writer.write(steps(2, ends="truncated"))
        writer.write(steps(2, 2, ends="truncated") | {"late": np.ones((2, 2))})
    expstore.export_data(store, tmp_path / "out", format="parquet")
    assert len(list((tmp_path / "out").iterdir())) == 2
    glob = f"{tmp_path}/out/**/*.parquet"
    assert pl.read_parquet(glob)["late"].to_list() == [None, None, [1, 1], [1, 1]]
    assert duckdb.sql(f"SELECT sum(next_obs[1]) FROM '{glob}'").fetchall() == [(10,)]


@pytest.mark.slow
def test_duckdb_reads_float16_in_shards_and_in_an_export(store, tmp_path):
    import duckdb

    with store.writer() as writer:
        writer.write({"logp": np.float16([0.5]), "obs": np.float16([[1.5, -2]])})
    expstore.export_data(store, tmp_path / "out", format="parquet")
    for file in (shutil.copy(store.files()[0], tmp_path), f"{tmp_path}/out/*.parquet"):
        assert duckdb.sql(f"SELECT logp, obs FROM read_parquet('{file}')").fetchall() == [
            (0.5, [1.5, -2])
        ]


def test_exported_images_have_a_type_that_hugging_face_knows(store, tmp_path):
    """Version 4 of its `datasets` refuses bytes of a fixed size, which is what shards hold."""
    images = np.arange(2 * 48, dtype=np.uint8).reshape(2, 4, 4, 3)
    with store.writer() as writer:
        writer.write({"obs": images})
    expstore.export_data(store, tmp_path / "out", format="parquet")
    table = pq.read_table(tmp_path / "out")
    assert table["obs"].type == table["next_obs"].type == pa.binary()
    assert table["obs"].to_pylist() == [image.tobytes() for image in images]


def test_csv_holds_no_formula_and_comes_back(store, tmp_path):
    texts = ["=1+1", "-2", " @x", "'=a", "plain"]
    rows = {"episode_return": [-1.5] * 5, "episode_length": [2] * 5, "=tag": texts}
    store.add_evals(rows, name="+name")
    with store.run("r") as logged:
        logged.log({"loss": 0.5, "errors": [1, 2]}, step=3)
    for table in ("evals", "metrics"):
        expstore.export_data(store, tmp_path / table, format="csv", table=table)
    cells = [
        cell for row in csv.reader((tmp_path / "evals").read_text().splitlines()) for cell in row
    ]
    assert {cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))} == {"-1.5"}
    evals = imported(tmp_path / "evals")[0].evals().collect()
    assert (evals["=tag"].to_list(), evals["name"][0]) == (texts, "+name")
    assert_frame_equal(imported(tmp_path / "metrics")[0].metrics(), store.metrics())


def test_what_a_format_cannot_hold_is_refused_and_leaves_nothing(store, tmp_path):
    with store.writer() as writer:
        writer.write(steps(2) | {"next_obs": np.zeros((2, 2), np.float32)})
    with pytest.raises(SchemaError, match="in episode 0 a next_obs is not the following obs"):
        expstore.export_data(store, tmp_path / "out", format="minari")
    with pytest.raises(ArgumentError, match="in the store itself"):
        expstore.export_data(store, f"{store.uri}/steps", format="parquet", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run [1] é"]


@pytest.mark.parametrize("format", ["npz", "parquet", "expstore"])
def test_nothing_is_overwritten_unless_asked(mixed, place, format):
    options = {"format": format, "storage_options": place.options}
    expstore.export_data(mixed, f"{place.uri}/out", **options)
    short = mixed.where(pl.col("episode_length") == 2)
    with pytest.raises(TargetExistsError, match="--overwrite"):
        expstore.export_data(short, f"{place.uri}/out", **options)
    expstore.export_data(short, f"{place.uri}/out", overwrite=True, **options)
    assert len(imported(f"{place.uri}/out", storage_options=place.options)[0]) == 4
    place.write("mine/thesis.tex", b"years of work")
    with pytest.raises(OSError, match=r"thesis|folder"):
        expstore.export_data(short, f"{place.uri}/mine", overwrite=True, **options)
    assert place.read("mine/thesis.tex")


def test_a_copy_has_everything_and_a_later_one_only_what_is_new(store, s3_place, tmp_path):
    expstore.collect("CartPole-v1", store, episodes=2, keep_steps=False, tags={"a": 1})
    expstore.evaluate(None, "CartPole-v1", store, name="random", episodes=2)
    writer, logged, copy = store.writer(), store.run("r"), s3_place.open("a")
    for start in (0, 2):
        writer.write(steps(2, start))
        writer.flush()
        logged.log({"loss": start})
        logged.put_weights("w", {"w": np.full(2, start)})
        assert expstore.import_data(store, copy).episodes == (1 if start else 3)
    writer.close()
    logged.close()
    expstore.import_data(shutil.make_archive(tmp_path / "zipped", "zip", store.uri), copy)
    version = copy.version
    assert expstore.import_data(store.uri, copy).version == version
    copy.verify()
    assert_holds(copy.read(), steps(4))
    theirs = copy.episodes().drop("episode", "copied_from").rename({"copied_episode": "episode"})
    assert_frame_equal(theirs, store.episodes(), check_column_order=False)
    assert_frame_equal(copy.evals().drop("episode"), store.evals().drop("episode"))
    assert_frame_equal(copy.metrics(), store.metrics())
    assert (copy.envs(), copy.run("r").get_weights("w")["w"].tolist()) == (store.envs(), [2, 2])


def test_progress_true_shows_a_bar_and_a_mistake_does_nothing(mixed, tmp_path, capsys):
    expstore.export_data(mixed, tmp_path / "out", format="npz", progress=True)
    expstore.import_data(tmp_path / "out", tmp_path / "back", progress=True)
    assert re.search(r"(?s)exporting.*100/100.*importing.*100/100", capsys.readouterr().err)
    with pytest.raises(ArgumentError, match="progress must be"):
        expstore.export_data(mixed, tmp_path / "never", format="expstore", progress="yes")
    with pytest.raises(ArgumentError, match="progress must be"):
        expstore.import_data(mixed, tmp_path / "never", progress="yes")
    assert not (tmp_path / "never").exists()


def test_a_misspelt_keyword_or_column_is_named(mixed, store, tmp_path):
    with pytest.raises(TypeError, match="did you mean 'overwrite'"):
        expstore.export_data(mixed, tmp_path / "out", format="npz", overwite=True)
    expstore.export_data(mixed, tmp_path / "out", format="npz")
    with pytest.raises(TypeError, match="did you mean 'time_limit'"):
        expstore.import_data(tmp_path / "out", store, timelimit=3)
    with pytest.warns(expstore.ExpstoreWarning, match="did you mean 'reward'") as caught:
        expstore.import_data(tmp_path / "out", store, dtypes={"rewrd": "float32"})
    assert [warning.filename for warning in caught] == [__file__]
    assert says(expstore.import_data(mixed, store, rename={"logp": "x"}), "copied as they are")


def test_the_commands(tmp_path):
    source = tmp_path / "mine.csv"
    store = tmp_path / "store"
    source.write_text("x,gain,done\n1,2,0\n2,3,1\n3,4,1\ntorn\n")
    arguments = ("import", source, store, "--map", "x=obs", "--map", "gain=reward")
    assert "mine.csv, line 5" in run(*arguments, "--strict", code=1).stderr
    first = run(*arguments)
    assert first.stdout.endswith("imported 3 steps, 2 episodes (table); 1 skipped\n")
    assert "only 'done'" in first.stdout and "warning: " in first.stderr  # noqa: PT018
    assert "imported before" in run(*arguments).stdout
    done = run("export", store, tmp_path / "a.npz", "--where", "episode_return > 4", "--json")
    assert json.loads(done.stdout)["rows"] == 2


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_table_of_episodes_says_that_its_returns_are_not_of_new_rewards(store, tmp_path, format):
    with store.writer() as writer:
        writer.write(steps(3, ends="terminated"))
    for name in ("reward", "bonus"):
        dataset = store.with_columns(**{name: pl.col("reward") * 2})
        done = expstore.export_data(dataset, tmp_path / name, format=format, table="episodes")
        assert says(done, "stored rewards") == (name == "reward")


@pytest.mark.parametrize("table", ["evals", "metrics"])
def test_a_table_that_no_selection_narrows_says_so(store, tmp_path, table):
    selected = store.where("episode_length > 5")
    for number, dataset in enumerate([store, selected, store.with_columns(z=pl.lit(1))]):
        done = expstore.export_data(dataset, tmp_path / f"{number}.csv", format="csv", table=table)
        assert says(done, "whole store's") == (dataset is selected)
