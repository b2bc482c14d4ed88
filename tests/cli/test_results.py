import json
from pathlib import Path

import pytest

import expstore
from tests.support.commands import on_terminal, run
from tests.support.envs import Scenarios


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_eval_runs_a_named_policy_and_compare_ranks_it():
    Path("mine.py").write_text(
        "def lean(obs): return int(obs[2] + obs[3] > 0)\n"
        "def options(index): return {'low': -0.01, 'high': 0.01}\n"
    )
    command = ["eval", "CartPole-v1", "runs", "--episodes", "6", "--horizon", "60", "--name"]
    own = ["--policy", "mine:lean", "--reset-options", "mine:options", "--tag", "checkpoint=3"]
    summary = json.loads(run(*command, "lean", *own, "--workers", 2, "--start", 5, "--json").stdout)
    assert summary == {
        "name": "lean",
        "episodes": 6,
        "mean_return": 60,
        "std_return": 0,
        "mean_length": 60,
    }
    assert "6/6" in on_terminal(*command, "random", stream="stderr")
    refusal = run(*command, "lean", code=1).stderr
    assert refusal.count("\n") == 1
    assert "already an evaluation 'lean'" in refusal

    tables = json.loads(run("compare", "runs", "--profile", "--json").stdout)
    assert tables["aggregate"][0] == {
        "name": "lean",
        "metric": "mean",
        "value": 60,
        "low": 60,
        "high": 60,
    }
    assert tables["improvement"][0]["value"] > 0.8
    assert tables["profile"][0]["value"] == 1


def test_compare_normalises_filters_and_names_mistakes():
    store = expstore.open("scores", "a")
    assert "no such evaluations" in run("compare", "scores", code=1).stderr
    rows = {"game": [1, 1, 2, 2], "seed": [0, 1, 0, 1], "episode_return": [2, 4, 20, 40]}
    store.add_evals(rows, name="a")
    store.add_evals({"game": [1], "seed": [0], "episode_return": [float("nan")]}, name="b")
    command = ["compare", "scores", "--task", "game", "--run", "seed", "--reference", "ranges.csv"]

    Path("ranges.csv").write_bytes(b"\xef\xbb\xbfgame; random; human;\r\n1;0;2;\r\n\r\n2;0;20;\r\n")
    lines = run(*command, "--where", "name = 'a'").stdout.splitlines()
    assert lines[3].split() == ["a", "mean", "1.5", "1", "2"]
    assert (
        "1 of 5 rows have a missing, NaN or infinite episode_return" in run(*command, code=1).stderr
    )
    with pytest.raises(RuntimeError):
        expstore.evaluate(None, lambda: Scenarios(broken=2), store, name="c", episodes=9)
    assert "unfinished" in run("compare", "scores", "--where", "name = 'c'").stderr
    Path("ranges.csv").write_text("game;random;human\n1;0,5;2\n")
    assert "line 2: expected a task and two numbers" in run(*command, code=1).stderr
