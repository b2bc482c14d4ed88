"""The examples under docs/, in a short form. Their results at full size are in the docs."""

import polars as pl
import pytest

import expstore
from tests.support.batches import ROOT
from tests.support.plain_lists import mean_errors
from tests.support.preloaded import python_with

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run_example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    examples = ROOT / "docs" / "examples"
    # PyTorch's optimizers import its compiler.
    libraries = ["gymnasium", "numba", "polars", "torch", "torch._dynamo"]

    def run_example(name, *arguments):
        command = [str(word) for word in (examples / name, *arguments)]
        lines = [
            "import runpy, sys",
            f"sys.argv = {command!r}",
            f"sys.path[0] = {str(examples)!r}",
            "runpy.run_path(sys.argv[0], run_name='__main__')",
        ]
        return run("\n".join(lines), folder)

    # Each maze leaves its model's file in the temporary folder.
    with python_with(libraries, TMPDIR=str(folder)) as run:
        yield run_example


def mean_returns(store):
    table = store.evals().group_by("method").agg(pl.col("episode_return").mean())
    return dict(table.collect().iter_rows())


def test_offline(run_example, tmp_path):
    printed = run_example("offline.py", tmp_path / "store", "0.05")
    store = expstore.open(tmp_path / "store")
    assert store.episodes().collect()["checkpoint"].to_list() == sorted([*range(8)] * 2)
    assert (store.read()["log_prob"] < 0).all()
    evaluated = store.evals().group_by("method").agg(pl.col("seed").n_unique()).collect()
    assert evaluated["seed"].to_list() == [3, 3, 3]
    assert all(method in printed for method in evaluated["method"])


def test_online(run_example, tmp_path):
    run_example("online.py", tmp_path / "store", "5000")
    store = expstore.open(tmp_path / "store")
    store.verify()
    episodes = store.episodes().collect()
    assert {1, 2} <= set(episodes["actor"])
    assert store.metrics().filter(name="loss").collect().height == 5000
    # A random policy gets 22.
    assert episodes.filter(pl.col("updates") > 2000)["episode_return"].mean() > 44


def test_imitation(run_example, tmp_path):
    options = ["--demonstrations=100", "--updates=600", "--seeds=1", "--trials=50"]
    run_example("imitation.py", tmp_path, *options)

    lossless = expstore.open(tmp_path / "lossless")
    video = expstore.open(tmp_path / "h264")
    finer_video = expstore.open(tmp_path / "h264-crf12")
    for store in (lossless, video, finer_video):
        episodes = store.episodes().collect()
        assert episodes["success"].to_list() == (episodes["episode_return"] == 1).to_list()
        assert 0.6 < episodes["success"].mean() < 0.95
    exact = lossless.read(["obs/camera", "action"])
    errors = []
    for store in (video, finer_video):
        decoded = store.read(["obs/camera", "action"])
        assert (decoded["action"] == exact["action"]).all()
        errors.append(mean_errors(decoded["obs"]["camera"], exact["obs"]["camera"]).mean())
    assert 0 < errors[1] < errors[0] < 6
    assert video.info()["bytes"] < lossless.info()["bytes"] / 10

    scores = mean_returns(expstore.open(tmp_path / "results"))
    assert scores["random"] < 0.05
    assert scores["expert"] > 0.6
    # So short a training scores about 0.13, where moving blindly scores under 0.01.
    assert (scores["lossless"] + scores["h264"] + scores["h264-crf12"]) / 3 > 0.05


def test_maze(run_example, tmp_path):
    options = ["--steps=20000", "--updates=1500", "--seeds=1", "--trials=100"]
    run_example("maze.py", tmp_path / "store", *options)

    scores = mean_returns(expstore.open(tmp_path / "store"))
    assert scores["GCIVL"] > scores["the data's policy"] + 0.25
