import datetime
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import expstore
from expstore.errors import DamageError, EvalExistsError, WorkerError
from expstore.storage.log import checkpoints
from tests.support.batches import run_python
from tests.support.envs import Scenarios


def results(frame):
    return frame.lazy().drop("name", "episode", "started_at", "ended_at").collect()


def constant(action):
    return lambda obs: action


class Counting:
    """Acts with the number of rewards that it has seen in this episode, in batches or not."""

    seen = 0

    def reset(self, mask):
        self.seen = np.where(mask, 0, self.seen)

    def __call__(self, obs):
        action = self.seen if obs.ndim == 2 else self.seen[0]
        return expstore.Act(action, log_prob=action * 0.5)

    def observe(self, reward, terminated, truncated):
        self.seen = self.seen + 1


def test_each_scenario_gets_one_row(place):
    store = place.open("a")
    rows = expstore.evaluate(
        constant(2),
        Scenarios,
        store,
        name="a",
        episodes=4,
        start=10,
        horizon=3,
        reset_options=lambda index: {"scenario": index - 10},
        tags={"checkpoint": 5},
    )
    columns = ["index", "reset_seed", "episode_length", "episode_return", "outcome", "checkpoint"]
    assert rows.select(*columns, "info/success", "info/route/done").rows() == [
        (10, 10, 1, 2, "terminated", 5, True, 1 / 8),
        (11, 11, 2, 4, "terminated", 5, True, 2 / 8),
        (12, 12, 3, 6, "terminated", 5, True, 3 / 8),
        (13, 13, 3, 6, "truncated", 5, False, 3 / 8),
    ]
    assert rows["episode"].is_unique().all()
    for reader in (store, place.open()):
        assert_frame_equal(reader.evals().collect(), rows)
    assert store.sql("SELECT sum(episode_return) FROM evals").item() == 18
    empty = place.open(version=0)
    assert_frame_equal(store.episodes(), empty.episodes())
    assert empty.evals().collect().columns == ["name", "index", *store.episodes().collect_schema()]
    assert expstore.summarize(rows).row(0) == (
        "a",
        4,
        4.5,
        np.std([2, 4, 6, 6], ddof=1),
        2.25,
        9 / 32,
        0.75,
    )


@pytest.mark.parametrize(
    ("env", "policy", "workers"),
    [
        pytest.param(Scenarios, Counting, 2, marks=pytest.mark.slow),
        ("CartPole-v1", lambda: None, 1),
    ],
)
def test_the_rows_are_the_same_for_any_number_of_workers_or_envs(
    memory_place, env, policy, workers
):
    store = memory_place.open("a")
    first, *others = (
        results(expstore.evaluate(policy(), env, store, name=str(ways), episodes=11, **ways))
        for ways in ({}, {"num_envs": 4}, {"num_envs": 16}, {"workers": workers, "num_envs": 3})
    )
    for other in others:
        assert_frame_equal(other, first)
    assert first["index"].to_list() == list(range(11))
    assert first["episode_return"].n_unique() > 4
    if env is Scenarios:
        assert first["episode_return"].to_list() == [sum(range(n % 7 + 1)) for n in range(11)]


def test_a_name_is_refused_before_any_work_and_overwritten_only_by_a_whole_result(store):
    started = []
    evaluate = partial(expstore.evaluate, store=store, name="a", episodes=5)
    old = evaluate(constant(1), Scenarios, tags={"old": True})
    with pytest.raises(EvalExistsError, match="already an evaluation 'a'"):
        evaluate(constant(2), lambda: Scenarios(started=started))
    assert not started
    with pytest.raises(WorkerError):
        evaluate(constant(2), lambda: Scenarios(broken=3), overwrite=True)
    assert_frame_equal(store.evals().collect(), old)

    assert_frame_equal(evaluate(constant(1), Scenarios, tags={"old": True}, resume=True), old)

    version = store.version
    new = evaluate(constant(2), lambda: Scenarios(started=started), resume=True, overwrite=True)
    assert started == [3, 4]
    assert new["episode_return"].to_list() == [2, 4, 6, 8, 10]
    assert_frame_equal(store.evals().collect(), new)
    assert_frame_equal(expstore.open(store.uri, version=version).evals().collect(), old)
    assert len(evaluate(constant(3), Scenarios, overwrite=True, episodes=2)) == 2
    assert store.evals().collect()["episode_return"].to_list() == [3, 6]


def test_an_evaluation_that_failed_at_once_holds_no_name(store):
    with pytest.raises(WorkerError, match="episode 0 failed with NotFoundError"):
        expstore.evaluate(lambda obs: store.episode(5), Scenarios, store, name="a", episodes=2)
    assert len(expstore.evaluate(None, Scenarios, store, name="a", episodes=2)) == 2


@pytest.mark.slow
def test_a_killed_evaluation_resumes_where_it_stopped(store):
    code = """
        import os, sys, expstore
        from tests.support.envs import Scenarios
        store = expstore.open(sys.argv[1], "a")
        def policy(obs):
            if obs[0] > 4 and len(store.evals().collect()) > 4:
                os.kill(os.getpid(), 9)
            return 1
        expstore.evaluate(policy, Scenarios, store, name="a", episodes=10**6)
    """
    assert run_python(code, store.uri, check=False).returncode == -9
    store.refresh()
    kept = len(store.evals().collect())
    started = []
    done = []
    evaluate = partial(
        expstore.evaluate, constant(1), lambda: Scenarios(started=started), store, episodes=kept + 5
    )
    with pytest.raises(ValueError, match="cannot resume 'a': its horizon was None, and is now 3"):
        evaluate(name="a", resume=True, horizon=3)
    assert store.info()["evaluations"] == {"a": False}
    resumed = evaluate(name="a", resume=True, progress=done.append)
    assert store.info()["evaluations"] == {"a": True}
    assert (started, sum(done)) == (list(range(kept, kept + 5)), kept + 5)
    assert_frame_equal(evaluate(name="a", resume=True, workers=2), resumed)
    assert_frame_equal(results(resumed), results(evaluate(name="b", resume=True)))


@pytest.mark.parametrize(
    "ways", [{}, pytest.param({"workers": 2}, marks=pytest.mark.slow), {"num_envs": 3}]
)
def test_a_failure_names_its_episode_and_keeps_the_others(store, ways):
    with pytest.raises(WorkerError, match="episode 6 failed with KeyError: 'no such map'"):
        expstore.evaluate(None, partial(Scenarios, 6), store, name="a", episodes=7, **ways)
    assert {0, 2} <= set(store.evals().collect()["index"]) <= set(range(6))


def test_of_two_overwrites_at_once_the_one_that_lost_says_so(store):
    store.add_evals([{"episode_return": 1}], name="a")

    def overtaken(obs):
        store.add_evals([{"episode_return": 2}], name="a", overwrite=True)
        return 0

    with pytest.raises(RuntimeError, match="taken over"):
        expstore.evaluate(overtaken, Scenarios, store, name="a", episodes=1, overwrite=True)
    assert store.evals().collect()["episode_return"].to_list() == [2]


@pytest.mark.parametrize(
    "bad",
    [
        {"episodes": 0},
        {"start": -1},
        {"horizon": 0},
        {"name": ""},
        {"reset_options": {}},
        {"engine": "x"},
        {"tags": {"index": 1}},
    ],
)
def test_bad_arguments_are_named(store, bad):
    with pytest.raises(expstore.ExpstoreError, match=next(iter(bad)).removesuffix("s")):
        expstore.evaluate(None, Scenarios, store, **{"name": "a", "episodes": 1} | bad)
    assert store.version == 0


def test_results_from_elsewhere_come_in_any_usual_form(store):
    columns = {
        "episode_return": np.float32([1, np.nan]),
        "task": ["x", "y"],
        "info/won": np.array([True, False]),
    }
    frame = pl.DataFrame(columns)
    forms = [columns, frame, frame.to_arrow(), frame.to_dicts(), iter(frame.to_dicts())]
    for number, rows in enumerate(forms):
        store.add_evals(rows, name=str(number), tags={"seed": 3})
    store.add_evals(store.evals().filter(name="0"), name="again")
    first, *others = map(results, store.evals().collect().partition_by("name"))
    assert len(others) == 5
    for other in others:
        assert_frame_equal(other, first)
    shown = first.select("index", "episode_length", "outcome", "seed", "task", "info/won")
    assert shown.rows() == [(0, None, "done", 3, "x", True), (1, None, "done", 3, "y", False)]
    assert first["episode_return"].is_nan().to_list() == [False, True]
    with pytest.raises(FileExistsError):
        store.add_evals(frame, name="0")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ("scores.csv", "expected a DataFrame"),
        ([3], "row 0 is not a dict"),
        ({"a": [1], "b": [1, 2]}, "one length"),
        ([{}, {"episode_return": "high"}], "row 1: column 'episode_return'"),
        ([{"episode_return": 10**400}], "'episode_return': .* too large"),
        ([{"seed": -(10**5000)}], "'seed': .* too large"),
        ([{"episode_length": 1.5}], "'episode_length'"),
        ([{"outcome": "won"}], "'outcome'"),
        ([{"started_at": datetime.datetime(2020, 1, 1)}], "zone"),
        ([{"path": [1, 2]}], "'path'"),
        ([{"_attempt": "x"}], "reserved"),
        ({"episode_return": {0: 10.0}}, "must be a list"),
        ([{"name": "Pong"}, {"name": "Qbert"}], "several values"),
        ([{"episode": 1}, {"episode": 1}], "its own index"),
        ([{"index": 1}, {}], "its own index"),
    ],
)
def test_bad_results_are_named(store, rows, message):
    with pytest.raises(expstore.ExpstoreError, match=message):
        store.add_evals(rows, name="a")
    assert store.version == 0


def test_checkpoints_and_upkeep_change_no_result(store, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4, 16))
    for turn, tag in enumerate([1, 0.5, "x", True, 2, 3]):
        rows = [{"episode_return": turn, "mixed": tag, f"own{turn}": 1}, {"mixed": 7}]
        store.add_evals(rows, name=str(turn % 4), overwrite=True)
    expected = store.evals().collect()
    assert expected["mixed"].to_list() == ["2", "7", "3", "7", "x", "7", "true", "7"]
    assert "own0" not in expected.columns
    for path in Path(store.uri).rglob("*.parquet"):
        os.utime(path, (0, 0))
    store.compact()
    store.vacuum(0)
    store.verify()
    assert_frame_equal(expstore.open(store.uri).evals().collect(), expected)
    shutil.rmtree(f"{store.uri}/_checkpoints")
    assert_frame_equal(expstore.open(store.uri).evals().collect(), expected)


@pytest.mark.slow
def test_damaged_results_are_named_and_can_be_run_again(store):
    evaluate = partial(expstore.evaluate, None, Scenarios, store.uri, name="a", episodes=3)
    expected = evaluate()
    next(Path(store.uri).glob("evals/*")).write_bytes(b"")
    store.refresh()
    for call in (store.verify, store.evals):
        with pytest.raises(DamageError, match="evals/"):
            call()
    assert store.repair()
    store.verify()
    assert_frame_equal(results(evaluate(resume=True)), results(expected))
