"""Exporting to LeRobot: what comes back from an export, and what LeRobot itself reads in one."""

import json
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.convert.formats.lerobot import outputs, statistics
from expstore.errors import SchemaError
from expstore.schema.nesting import flat_dict
from tests.support.batches import ROOT
from tests.support.lerobot import played, videos_of, write_dataset
from tests.support.plain_lists import mean_errors
from tests.support.scenes import filmed
from tests.support.sources import episode_rows, imported, says

# `tools/test` installs it there.
LEROBOT = ROOT / ".venvs" / "lerobot"
LENGTHS = (5, 7, 4)
CODECS = {"obs/front": "h264", "obs/wrist": expstore.Codec("av1", gop=3), "obs/side": "jpeg"}


def recorded(path, observe, codecs=None, *, fps=10, **others):
    """A terminated, a truncated and an unfinished episode. `observe` gives so many `obs`."""
    store = expstore.open(path, "x")
    rng = np.random.default_rng(0)
    for number, length in enumerate(LENGTHS):
        observed = flat_dict({"obs": observe(length + 1, number)})
        with store.writer(codecs=codecs, tags={"task": f"task {number % 2}"}) as writer:
            for t in range(length):
                step = {name: rows[t : t + 1] for name, rows in observed.items()}
                step |= {f"next_{name}": rows[t + 1 : t + 2] for name, rows in observed.items()}
                step |= {"action": rng.normal(size=(1, 2)).astype(np.float32), "reward": [t / 2]}
                step["terminated"] = [(number, t) == (0, length - 1)]
                step["truncated"] = [(number, t) == (1, length - 1)]
                writer.write(step | {name: [value] for name, value in others.items()})
    store.describe(fps=fps, names={"action": ["x", "y"]}, license="cc0-1.0")
    return store


def robot(steps, seed):
    cameras = ("front", "wrist", "side", "raw")
    obs = {
        name: filmed(steps, 64, 80, speed=3, seed=seed * 4 + n) for n, name in enumerate(cameras)
    }
    rng = np.random.default_rng(seed)
    obs["state"] = rng.normal(size=(steps, 3)).astype(np.float32)
    return obs | {"grid": rng.integers(9, size=(steps, 2, 4), dtype=np.int16)}


def states(steps, seed):
    return np.arange(steps * 2, dtype=np.float32).reshape(steps, 2) + seed


def stored(store):
    names = list(store.schema.keys() - {"episode"})
    return flat_dict(store.read(names))


def assert_comes_back(store, folder):
    again, _ = imported(folder)
    before, after = stored(store), stored(again)
    assert after.keys() == before.keys()
    for name in before:
        np.testing.assert_array_equal(after[name], before[name], name, strict=True)
    assert episode_rows(again, "task") == episode_rows(store, "task")
    assert again.card == store.card


@pytest.fixture(scope="module")
def robot_store(tmp_path_factory):
    others = {"info/success": True, "remark": "fine", "grip": [0.5], "done": 3, "index": 7}
    return recorded(tmp_path_factory.mktemp("robot") / "store", robot, CODECS, fps=12.5, **others)


@pytest.mark.slow
def test_an_export_comes_back_as_the_store_was(robot_store, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "DATA_FILE_MB", 1e-6)
    monkeypatch.setattr(outputs, "FILES_IN_CHUNK", 2)
    monkeypatch.setattr(outputs, "_MOST_SECONDS", 1)
    for overwrite in (False, True):
        result = expstore.export_data(
            robot_store, tmp_path / "set", format="lerobot", overwrite=overwrite
        )
    assert (tmp_path / "set/data/chunk-001/file-000.parquet").exists()
    assert len(videos_of(tmp_path / "set", "observation.images.front")) == 2
    assert_comes_back(robot_store, tmp_path / "set")
    assert says(result, "3 final observations were left out")
    assert says(result, "'obs/raw' are PNG files")
    assert says(result, "ours is 'source_index'")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "observe"),
    [
        ("av1", lambda steps, seed: filmed(steps, 33, 70)),
        ("h264", lambda steps, seed: filmed(steps, 33, 70)[..., 0]),
        ("h264", lambda steps, seed: filmed(steps, 33, 70).transpose(0, 3, 1, 2)),
    ],
)
def test_padded_grey_and_transposed_pictures_come_back(tmp_path, codec, observe):
    store = recorded(tmp_path / "store", observe, {"obs": codec})
    result = expstore.export_data(store, tmp_path / "set", format="lerobot")
    assert says(result, "pads the frames of 'obs'")
    features = json.loads((tmp_path / "set/meta/info.json").read_text())["features"]
    shape = played(tmp_path / "set", "observation.image").shape[1:]
    assert features["observation.image"]["shape"] == list(shape)
    assert_comes_back(store, tmp_path / "set")


def test_a_dataset_keeps_its_features_and_pixels_through_a_store(tmp_path):
    source = write_dataset(tmp_path / "source", "v2.1")
    store, _ = imported(source)
    store.tag("grade = 1", task="corrected")
    result = expstore.export_data(store, tmp_path / "set", format="lerobot")
    np.testing.assert_array_equal(played(tmp_path / "set"), played(source))
    theirs = set(pl.read_parquet(source / "data").columns)
    ours = set(pl.read_parquet(tmp_path / "set/data").columns)
    assert ours == theirs | {"next.done", "next.terminated", "next.truncated"}
    tasks = pl.read_parquet(tmp_path / "set/meta/tasks.parquet")["task"]
    assert tasks.to_list() == ["lift the cube", "corrected"]
    assert result.notes == [
        "LeRobot has no tags ('grade', 'source_episode'); export the episodes table too, or make "
        "a tag a step column with with_columns"
    ]


def test_a_named_codec_makes_video_of_raw_pictures(tmp_path):
    store = recorded(tmp_path / "store", lambda steps, seed: filmed(steps, seed=seed))
    expstore.export_data(store, tmp_path / "set", format="lerobot", codecs={"obs": "h264"})
    errors = mean_errors(played(tmp_path / "set", "observation.image"), store.read()["obs"])
    assert 0 < errors.max() < 5


def test_what_has_no_place_is_named_and_what_is_needed_is_asked_for(tmp_path):
    store = recorded(tmp_path / "store", states, fps=None, words=["a", "b"], timestamp=1.7e9)
    with pytest.raises(SchemaError, match="describe STORE fps="):
        expstore.export_data(store, tmp_path / "set", format="lerobot")
    assert not (tmp_path / "set").exists()
    store.describe(fps=5)
    with pytest.raises(SchemaError, match="at least one step"):
        expstore.export_data(store.where("task = ''"), tmp_path / "set", format="lerobot")
    with store.writer() as writer:
        step = {"obs": states(1, 0), "action": states(1, 0), "reward": [0.0], "terminated": [True]}
        writer.write(step | {"late": [1], "words": [["a", "b"]], "timestamp": [1.8e9]})
    result = expstore.export_data(store, tmp_path / "set", format="lerobot")
    for note in ("left out: late", "'words' is", "'source_timestamp'", "1 episode has no tag"):
        assert says(result, note)


def test_statistics_of_more_rows_than_are_sampled(monkeypatch):
    monkeypatch.setattr(statistics, "_MOST_SAMPLED_VALUES", 20_000)
    rows = np.sort(np.random.default_rng(0).normal(1e6, 1, (100_000, 2)), axis=0)
    summed = statistics.Statistics(2)
    for part in np.array_split(rows, 70):
        summed.add(part)
    summary = summed.summary((2,))
    assert summary["count"] == [100_000]
    np.testing.assert_allclose(summary["std"], rows.std(axis=0))
    np.testing.assert_allclose(summary["q90"], np.quantile(rows, 0.9, axis=0), rtol=0, atol=0.08)


def loaded_by_lerobot(folder, deltas, scratch):
    """It runs in a process of its own, with other versions of some packages than the tests have."""
    # torchcodec finds FFmpeg's libraries by their usual names, and PyAV has them under others.
    for library in (LEROBOT / "av.libs").iterdir():
        if match := re.match(r"(lib(?:av|sw)\w+)-\w+(\.so\.[0-9]+)", library.name):
            (scratch / (match[1] + match[2])).symlink_to(library)
    search_path = f"{LEROBOT}{os.pathsep}{os.environ['PYTHONPATH']}"
    variables = {"PYTHONPATH": search_path, "LD_LIBRARY_PATH": scratch, "HF_HOME": scratch}
    variables |= {"HF_HUB_OFFLINE": "1", "PYTHONSAFEPATH": "1"}
    script = ROOT / "tests/support/lerobot_loader.py"
    command = [sys.executable, script, folder, json.dumps(deltas), scratch / "loaded"]
    subprocess.run(command, env=os.environ | variables, check=True)
    return pickle.loads((scratch / "loaded").read_bytes())


@pytest.mark.slow
@pytest.mark.skipif(
    not LEROBOT.exists() or sys.platform != "linux", reason="tools/test installs LeRobot, for Linux"
)
def test_lerobot_itself_reads_the_steps_of_an_export(robot_store, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "_MOST_SECONDS", 1)
    expstore.export_data(robot_store, tmp_path / "set", format="lerobot")
    cameras = {f"observation.images.{k}": f"obs/{k}" for k in ("front", "wrist", "side", "raw")}
    numbers = {"observation.state": "obs/state", "observation.grid": "obs/grid", "action": "action"}
    numbers |= {"next.reward": "reward", "next.success": "info/success", "frame_index": "t"}
    deltas = dict.fromkeys([*cameras, "action"], (-0.08, 0, 0.16))
    loaded = loaded_by_lerobot(tmp_path / "set", deltas, tmp_path)

    ours = stored(robot_store)
    frames = loaded["frames"]
    window = 5 + np.clip(np.arange(7)[:, None] + [-1, 0, 2], 0, 6)
    for feature, name in cameras.items():
        pixels = np.moveaxis(ours[name], -1, 1)
        np.testing.assert_array_equal((frames[feature] * 255).round(), pixels, feature)
        np.testing.assert_array_equal((loaded["windows"][feature] * 255).round(), pixels[window])
        assert loaded["policy"][feature] == ("VISUAL", (3, 64, 80))
        for statistic in (np.mean, np.std):
            expected = statistic(pixels / 255, axis=(0, 2, 3)).reshape(3, 1, 1)
            found = loaded["stats"][feature][statistic.__name__]
            np.testing.assert_allclose(found, expected, atol=0.01, strict=True)
    for feature, name in numbers.items():
        np.testing.assert_array_equal(frames[feature], ours[name], feature)
    np.testing.assert_array_equal(loaded["windows"]["action"], ours["action"][window])
    np.testing.assert_array_equal(frames["next.done"], ours["terminated"] | ours["truncated"])
    assert frames["task"].tolist() == ["task 0"] * 5 + ["task 1"] * 7 + ["task 0"] * 4
    assert set(frames["remark"]) == {"fine"}
    assert loaded["names"]["action"] == ["x", "y"]
    assert loaded["policy"]["observation.state"] == ("STATE", (3,))
    action = ours["action"].astype(float)
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(loaded["stats"]["action"][name], getattr(np, name)(action, 0))
    np.testing.assert_allclose(loaded["stats"]["action"]["q99"], np.quantile(action, 0.99, 0))
