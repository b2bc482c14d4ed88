"""What releases have promised. If one of these fails, mend the code and not the frozen files."""

import datetime
import shutil

import numpy as np
import pytest

import expstore
from expstore.storage.log import checkpoints
from tests.support.api import assert_only_grows, surface
from tests.support.batches import ROOT, assert_holds, assert_same, steps, warns_once
from tests.support.forgery import APPEND, edit
from tests.support.places import Place

FROZEN = ROOT / "tests/frozen"
EPISODES = [0, 1, 10_000_000_001, 15_000_000_000, 17_000_000_000]
DELETED = 10_000_000_000


def frozen_steps(start):
    """Three steps, as each of the frozen store's episodes with steps was written."""
    numbers = np.arange(start, start + 4)
    obs = {
        "pixels": (numbers[:, None, None] + np.eye(2, 3)).astype(np.uint8),
        "pair": (numbers.astype(np.int16), np.array([f"é{n}" for n in numbers])),
    }
    return {
        "obs": {"pixels": obs["pixels"][:3], "pair": tuple(part[:3] for part in obs["pair"])},
        "next_obs": {"pixels": obs["pixels"][1:], "pair": tuple(part[1:] for part in obs["pair"])},
        "action": np.float32([[0.1, -0.0], [np.nan, -np.nan], [np.inf, start]]),
        "reward": numbers[:3].astype(np.float64),
        "kinds": {
            "half": np.float16([0.1, 1, 2]),
            "big": np.uint64([0, 2**64 - 1, 1]),
            "bits": np.eye(3, dtype=bool),
        },
    }


@pytest.fixture
def format_1(tmp_path):
    return Place(str(shutil.copytree(FROZEN / "format-1", tmp_path / "store")))


@pytest.mark.parametrize("use_checkpoint", [True, False])
def test_a_store_of_format_1_is_read_whole(format_1, use_checkpoint):
    assert format_1.paths("_checkpoints")
    if not use_checkpoint:
        shutil.rmtree(f"{format_1.uri}/_checkpoints")
    store = format_1.open()
    store.verify()
    assert sorted(file.rpartition(".")[2] for file in store.files()) == [
        "jsonl",
        "jsonl",
        "parquet",
        "parquet",
    ]
    assert set(store.log()["operation"]) == {
        "create",
        "define",
        "append",
        "evaluate",
        "delete",
        "snapshot",
        "compact",
        "repair",
        "vacuum",
    }

    episodes = store.episodes().collect()
    columns = [
        "episode_length",
        "episode_return",
        "partial_return",
        "outcome",
        "mixed",
        "env_id",
        "reset_seed",
        "info/won",
    ]
    assert episodes.select(columns).rows() == [
        (3, 3, 3, "terminated", "1", None, None, None),
        (3, 33, 33, "truncated", "two", None, None, None),
        (3, None, 63, "unfinished", None, None, None, None),
        (3, 93, 93, "terminated", "true", None, None, None),
        (3, 6, 6, "terminated", None, "Frozen-v0", 2**64 - 1, True),
    ]
    assert episodes["episode"].to_list() == EPISODES
    assert (
        episodes["started_at"][4]
        <= episodes["ended_at"][4]
        < datetime.datetime(2027, 1, 1, tzinfo=datetime.UTC)
    )
    assert [env["action_space"]["n"] for env in store.envs()] == [5]

    for episode, start in zip(episodes["episode"], (0, 10, 20, 30), strict=False):
        assert_holds(store.episode(episode), frozen_steps(start))
    table = store.steps().collect()
    assert table["late"].to_list() == [None] * 9 + [[1, 2]] * 3
    with warns_once("left out 'late'.*left out 'obs/pair/1'"):
        ring = store.ring()
    next_obs = store.read("next_obs")["next_obs"]
    assert_same(ring.all()["next_obs"], next_obs | {"pair": next_obs["pair"][:1]})

    evals = store.evals().collect().fill_nan(-5)
    assert evals.select(
        "name", "index", "episode_return", "task", "checkpoint", "info/won"
    ).rows() == [
        ("given", 0, 0.5, "é", None, None),
        ("given", 1, -5, None, None, True),
        ("played", 1, 4, None, 7, None),
    ]
    assert store.metrics().drop("time").collect().rows() == [
        ("Seed 0", "train", "loss", 3, 0.25, None),
        ("Seed 0", "train", "errors", 3, None, [1, np.inf]),
    ]
    with store.run("Seed 0") as run:
        assert (run.counter("steps"), run.best_score, run.wait("start", 0)) == (2**40, 1.5, True)
        assert_same(run.get_weights("latest"), {"w": np.eye(2, 3, dtype="f4")})

    assert_holds(format_1.open(version="with the deleted one").episode(DELETED), frozen_steps(40))
    with pytest.raises(expstore.errors.VacuumedError):
        format_1.open(version=2)


def test_a_store_of_format_1_can_be_added_to_and_compacted(format_1):
    store = format_1.open("a")
    before = store.read(fill={"late": 0})
    store.compact()
    store.vacuum(0)
    store.verify()
    assert_same(store.read(fill={"late": 0}), before)
    with store.writer() as writer:
        episode = writer.write_episode(frozen_steps(50))
    assert_holds(store.episode(episode), frozen_steps(50))


def test_the_public_surface_only_grows():
    assert_only_grows(list(surface()), of_adapters=False)


def from_the_future(place, **members):
    with place.open("a").writer() as writer:
        writer.write(steps(3))
    edit(place, APPEND, lambda entry: entry["steps"][0].update(novel="kept"))
    edit(place, APPEND, lambda entry: entry.update(members))


def test_a_store_that_needs_a_newer_reader_is_refused(place):
    from_the_future(place, min_reader=3, min_writer=3, steps="in some new form")
    with pytest.raises(NotImplementedError, match=r"needs a reader of format 3.*upgrade expstore"):
        place.open()


def test_a_store_that_needs_a_newer_writer_can_only_be_read(place):
    early = place.open("a")
    from_the_future(place, min_writer=3)
    assert len(place.open()) == 3
    for write in (
        lambda: place.open("a"),
        early.compact,
        lambda: early.snapshot("x"),
        early.writer,
    ):
        with pytest.raises(NotImplementedError, match="needs a writer of format 3"):
            write()


def test_unknown_keys_are_ignored_and_kept(memory_place, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    from_the_future(memory_place, novel={"a": 1})
    memory_place.open("a").snapshot("folds the log")
    assert_holds(memory_place.open().read(), steps(3))
    assert any(
        b'"novel":"kept"' in memory_place.read(path) for path in memory_place.paths("_checkpoints")
    )


def test_imports_into_format_1_are_read_whole_and_remembered(tmp_path):
    store = expstore.open(shutil.copytree(FROZEN / "format-1-imports", tmp_path / "store"), "a")
    store.verify()
    assert store.read()["obs"].tolist() == [[0.5, 1], [1.5, 2]]
    assert store.episodes().select("outcome", "source_episode").collect().rows() == [("done", 7)]
    assert store.metrics().select("name", "step", "value").collect().rows() == [("loss", 3, 0.25)]
    assert store.fingerprint() == "f06c295493f9d4647f03f672f8faa290"
    (tmp_path / "again.csv").write_text("name,step,value\nloss,3,0.25\n")
    assert expstore.import_data(tmp_path / "again.csv", store).metrics == 0
