"""The examples under docs/, in a short form. Their results at full size are in the docs."""

import subprocess
import sys

import polars as pl
import pytest

import expstore
from tests.support.batches import ROOT

pytestmark = pytest.mark.slow


def run_example(name, path, size):
    command = [sys.executable, ROOT / "docs" / "examples" / name, path, size]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return expstore.open(path), result.stdout


def test_offline(tmp_path):
    store, printed = run_example("offline.py", tmp_path / "store", "0.05")
    assert store.episodes().collect()["checkpoint"].to_list() == sorted([*range(8)] * 2)
    assert (store.read()["log_prob"] < 0).all()
    evaluated = store.evals().group_by("method").agg(pl.col("seed").n_unique()).collect()
    assert evaluated["seed"].to_list() == [3, 3, 3]
    assert all(method in printed for method in evaluated["method"])


def test_online(tmp_path):
    store, _ = run_example("online.py", tmp_path / "store", "5000")
    store.verify()
    episodes = store.episodes().collect()
    assert {1, 2} <= set(episodes["actor"])
    assert store.metrics().filter(name="loss").collect().height == 5000
    # A random policy gets 22.
    assert episodes.filter(pl.col("updates") > 2000)["episode_return"].mean() > 44
