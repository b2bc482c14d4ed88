"""Copies of one store's folder grow apart, and are imported into another store."""

import shutil

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import ArgumentError
from expstore.storage.log import checkpoints
from tests.support.batches import ROOT, steps
from tests.support.sources import says

# Release 0.1.0 imported `source` into `merged`. `tests/frozen/make_merged_stores.py` says how.
BY_THE_RELEASE = ROOT / "tests/frozen/release-0.1.0-merged"


def write(path, *batches):
    with expstore.open(path, "a").writer() as writer:
        for batch in batches:
            writer.write(batch)


def episodes_of(*stores):
    """Each episode as the rewards of its steps, which `steps` makes their numbers."""
    frames = [expstore.open(store).steps().collect() for store in stores]
    grouped = (frame.sort("t").group_by("episode").agg("reward")["reward"] for frame in frames)
    return sorted(rewards for column in grouped for rewards in column.to_list())


def numbers(*ranges):
    return sorted(list(range(*ends)) for ends in ranges)


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    """`b` was copied from `a` in the middle of an episode. `a` and `b` then used the same ids."""
    folder = tmp_path_factory.mktemp("forks")
    with expstore.open(folder / "a", "x").writer() as writer:
        writer.write(steps(2, 0, ends="terminated"))
        writer.write(steps(2, 10))
        writer.flush()
        shutil.copytree(folder / "a", folder / "b")
        writer.write(steps(2, 12, ends="truncated"))
    # A writer's ids come from the version at which it starts, so the versions must be level.
    expstore.open(folder / "b", "a").snapshot("level")
    write(folder / "a", steps(2, 20, ends="terminated"), steps(2, 30))
    write(folder / "b", steps(2, 40, ends="terminated"), steps(3, 50, ends="terminated"))
    a_ids, b_ids = (expstore.open(folder / name).episodes().collect()["episode"] for name in "ab")
    assert a_ids.to_list() == b_ids.to_list()
    return folder


MERGED = numbers((0, 2), (10, 14), (20, 22), (30, 32), (40, 42), (50, 53))


@pytest.mark.parametrize("order", ["abab", "baba"])
def test_every_distinct_episode_comes_once_in_any_order(forks, tmp_path, monkeypatch, order):
    monkeypatch.setattr(checkpoints, "LENGTHS", (2,))
    results = [expstore.import_data(forks / name, tmp_path) for name in order]
    assert episodes_of(tmp_path) == MERGED
    assert [result.version for result in results[2:]] == [results[1].version] * 2
    merged = expstore.open(tmp_path)
    merged.verify()
    assert merged.episodes().collect().columns[9:] == ["copied_episode", "copied_from"]


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_both_copies_in_one_import(forks, tmp_path, names):
    for number, name in enumerate(names):
        shutil.copytree(forks / name, tmp_path / "both" / str(number))
    result = expstore.import_data(tmp_path / "both", tmp_path / "merged")
    assert episodes_of(tmp_path / "merged") == MERGED
    assert (result.episodes, result.steps) == (6, 15)
    assert expstore.import_data(tmp_path / "both", tmp_path / "merged").episodes == 0
    expstore.open(tmp_path / "merged").verify()


def test_equal_episodes_that_each_copy_wrote_are_both_kept(tmp_path):
    write(tmp_path / "a", steps(1, ends="terminated"))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name in "ab":
        write(tmp_path / name, steps(2, 5))
        expstore.import_data(tmp_path / name, tmp_path / "merged")
    assert episodes_of(tmp_path / "merged") == numbers((0, 1), (5, 7), (5, 7))


def test_other_tags_and_derived_columns_do_not_make_an_episode_new(forks, store):
    finished = expstore.open(forks / "a").where(pl.col("outcome") != "unfinished")
    relabelled = finished.with_columns(reward=pl.col("reward") * 2)
    assert expstore.import_data(relabelled, store, tags={"kind": "doubled"}).episodes == 3
    assert expstore.import_data(forks / "a", store).episodes == 1


def test_a_copy_of_the_folder_cannot_be_the_destination(forks):
    with pytest.raises(ArgumentError, match="import both into a new store"):
        expstore.import_data(forks / "a", forks / "b")


def test_each_copy_keeps_its_own_evaluation(tmp_path):
    def scores():
        evals = expstore.open(tmp_path / "merged").evals().collect()
        return dict(evals.select("name", "episode_return").rows())

    def evaluate(name, score):
        store = expstore.open(tmp_path / name, "a")
        store.add_evals({"episode_return": [score]}, name="final", overwrite=True)

    expstore.open(tmp_path / "a", "x").add_evals({"episode_return": [np.inf]}, name="shared")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    evaluate("a", 1)
    evaluate("b", 2)
    for name in "abab":
        expstore.import_data(tmp_path / name, tmp_path / "merged")
    assert scores() == {"shared": np.inf, "final": 1, "final-2": 2}

    evaluate("b", 3)
    expstore.import_data(tmp_path / "b", tmp_path / "merged")
    assert scores() == {"shared": np.inf, "final": 1, "final-2": 3}

    # The user's own results take the name of a copy, and its source moves on.
    evaluate("merged", 4)
    evaluate("a", 5)
    expstore.import_data(tmp_path / "a", tmp_path / "merged")
    assert scores() == {"shared": np.inf, "final": 4, "final-2": 3, "final-3": 5}


def log_losses(path, *losses):
    with expstore.open(path, "a").run("ppo") as run:
        for loss in losses:
            run.log({"loss": loss}, step=loss)
            run.put_weights("latest", {"w": np.array([loss])})


def runs_of(path):
    """For each run its losses, and the one that its weights were saved with."""
    store = expstore.open(path)
    losses = store.metrics().group_by("run").agg("value").collect().rows()
    return {run: (values, store.run(run).get_weights("latest")["w"][0]) for run, values in losses}


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_each_copy_keeps_its_own_run(tmp_path, order):
    log_losses(tmp_path / "a", 0)
    for name in ("b", "backup"):
        shutil.copytree(tmp_path / "a", tmp_path / name)
    log_losses(tmp_path / "a", 1)
    log_losses(tmp_path / "b", 2, 3)
    for name in (*order, "backup", *order):
        expstore.import_data(tmp_path / name, tmp_path / "merged")
    log_losses(tmp_path / "b", 4)
    assert expstore.import_data(tmp_path / "b", tmp_path / "merged").metrics == 1

    expected = {"a": ([0, 1], 1), "b": ([0, 2, 3, 4], 4)}
    assert runs_of(tmp_path / "merged") == {"ppo": expected[order[0]], "ppo-2": expected[order[1]]}
    expstore.open(tmp_path / "merged").verify()


@pytest.mark.slow
@pytest.mark.parametrize("order", [("source", "grown", "fork"), ("fork", "grown", "source")])
def test_what_the_release_copied_is_recognised(tmp_path, order):
    merged = shutil.copytree(BY_THE_RELEASE / "merged", tmp_path / "merged")
    for name in order:
        result = expstore.import_data(BY_THE_RELEASE / name, merged)
        assert says(result, "had been copied before")
        assert (name != "source") == bool(result.episodes)

    # The fork has other steps under two ids, and the same steps with another tag under a third.
    expected = numbers((0, 2), (10, 14), (20, 22), (30, 32), (40, 42), (20, 22), (50, 53))
    assert episodes_of(merged) == sorted([*expected, [60, 61]])
    assert runs_of(merged) == {"ppo": ([0, 1, 2], 2), "ppo-2": ([0, 3, 4], 4)}
    store = expstore.open(merged)
    assert store.evals().collect()["name"].to_list() == ["final"]
    store.verify()
