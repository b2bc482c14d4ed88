"""Finishing an interrupted collection."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from hypothesis import given
from hypothesis import strategies as st

import expstore
from expstore.errors import ArgumentError, SchemaError
from expstore.rollout.jobs.job import SEED_RANGE
from expstore.rollout.resuming import Present
from tests.support.batches import assert_same, eventually, warns_once
from tests.support.commands import COMMAND, on_terminal, run
from tests.support.envs import Scenarios
from tests.support.places import Place

IS_FINISHED = pl.col("outcome") != "unfinished"
cartpole = partial(expstore.collect, "CartPole-v1", seed=3)


def table(dataset):
    return dataset.episodes().collect()


def interrupting_after(episodes):
    done = []

    def progress(count):
        done.append(count)
        if sum(done) >= episodes:
            raise KeyboardInterrupt

    return progress


def episodes_run(collect, store, **options):
    """How many episodes a resumed collection adds to the store."""
    before = len(table(store))
    collect(store, resume=True, **options)
    return len(table(store)) - before


def assert_is_whole(result, store, expected):
    assert result.fingerprint() == expected.fingerprint()
    assert table(store.where(IS_FINISHED)).equals(table(result))


@pytest.mark.parametrize("keep_steps", [True, False])
def test_runs_that_are_interrupted_add_up_to_one_that_is_not(store, keep_steps):
    collect = partial(cartpole, episodes=20, keep_steps=keep_steps, tags={"round": 1})
    for episodes, num_envs in [(3, 5), (9, None), (14, 3)]:
        with pytest.raises(KeyboardInterrupt):
            collect(store, resume=True, num_envs=num_envs, progress=interrupting_after(episodes))
    store.refresh()
    unfinished = table(store.where(~IS_FINISHED))
    present = len(table(store.where(IS_FINISHED)))
    done = []
    result = collect(store, resume=True, num_envs=2, progress=done.append)
    assert_is_whole(result, store, collect(Place.in_memory().uri))
    assert (done[0], sum(done)) == (present, 20)
    assert len(unfinished) > 2
    assert table(store.where(~IS_FINISHED)).equals(unfinished)


def test_with_one_env_even_the_order_is_the_same(store, memory_place):
    with pytest.raises(KeyboardInterrupt):
        cartpole(store, episodes=6, progress=interrupting_after(2))
    resumed = cartpole(store, episodes=6, resume=True).read()
    expected = cartpole(memory_place.uri, episodes=6).read()
    del resumed["episode"], expected["episode"]
    assert_same(resumed, expected)


def test_a_job_without_a_seed_names_the_one_to_resume_with(store):
    with pytest.raises(KeyboardInterrupt) as raised:
        cartpole(store, episodes=6, seed=None, progress=interrupting_after(2))
    seed = int(re.search(r"seed=(\d+), resume=True", raised.value.__notes__[0])[1])
    store.refresh()
    assert episodes_run(cartpole, store, episodes=6, seed=seed) == 4

    with pytest.raises(KeyboardInterrupt) as raised:
        cartpole(store, steps=6, progress=interrupting_after(2))
    assert not hasattr(raised.value, "__notes__")


def test_an_error_is_to_be_fixed_before_resuming(store):
    with pytest.raises(SchemaError) as raised:
        expstore.collect("Pendulum-v1", store, policy=lambda obs: np.zeros(2), episodes=1, seed=3)
    assert raised.value.__notes__[-1].startswith("once that is fixed, run it again with --seed 3")


def test_a_complete_job_commits_nothing_and_a_smaller_one_is_its_start(store):
    whole = cartpole(store.uri, episodes=5)
    # The `store` has not been refreshed since.
    assert table(cartpole(store, episodes=5, resume=True, workers=3)).equals(table(whole))
    assert table(cartpole(store, episodes=2, resume=True)).equals(table(whole)[:2])
    assert store.version == whole.version


def test_only_the_same_env_seed_and_tags_count(store):
    tags = {"policy": "a", "noise": float("nan"), "level": 1}
    collect = partial(cartpole, episodes=3, tags=tags)
    collect(store, tags=tags | {"note": "not asked for"})
    with expstore.record(gym.make("CartPole-v1"), store, tags=tags) as env:
        for seed in (None, table(store)["reset_seed"][-1] + 1 + SEED_RANGE):
            env.reset(seed=seed)
            while not env.step(0)[2]:
                pass
    assert episodes_run(collect, store) == 0
    assert episodes_run(collect, store, episodes=4) == 1
    assert episodes_run(collect, store, seed=4) == 3
    for other in ({"policy": "b"}, {"policy": None}, {"new": 0}, {"level": 1.5}):
        assert episodes_run(collect, store, tags=tags | other) == 3
    renamed = replace(gym.spec("CartPole-v1"), id="Renamed-v0")
    for env in (partial(gym.make, renamed), CartPoleEnv):
        other = partial(expstore.collect, env, episodes=3, seed=3, tags=tags)
        assert [episodes_run(other, store) for _ in range(2)] == [3, 0]


def test_a_tag_still_matches_once_it_has_widened(store):
    collect = partial(cartpole, episodes=2)
    levels = [True, 2, 0.5, "hard"]
    for count, level in enumerate(levels, 1):
        assert episodes_run(collect, store, tags={"level": level}) == 2
        for earlier in levels[:count]:
            assert episodes_run(collect, store, tags={"level": earlier}) == 0


def test_it_warns_before_it_runs_a_relabelled_episode_again(store):
    collect = partial(cartpole, episodes=4, tags={"policy": "a", "success": False})
    ids = table(collect(store))["episode"]
    store.tag({"episode": ids[:3], "success": [True, None, False], "grade": [1, 2, 3]})
    assert episodes_run(collect, store, tags={"policy": "a"}) == 0
    with warns_once("runs 2 of these episodes again.* label for 'success'"):
        assert episodes_run(collect, store) == 2
    assert episodes_run(collect, store) == 0
    assert episodes_run(collect, store, tags={"policy": "b", "success": False}) == 4


def test_episodes_that_were_deleted_or_have_no_steps_are_run_again(store):
    collect = partial(cartpole, episodes=4)
    collect(store, keep_steps=False)
    assert episodes_run(collect, store) == 4
    store.delete(pl.col("reset_seed") == table(store)["reset_seed"][1])
    assert episodes_run(collect, store) == 1
    assert episodes_run(collect, store, keep_steps=False) == 0


def test_seeds_may_wrap_around(store, monkeypatch):
    class NearTheEnd(np.random.SeedSequence):
        def generate_state(self, words, dtype=np.uint32):
            return np.full(words, SEED_RANGE - 2, dtype)

    monkeypatch.setattr(np.random, "SeedSequence", NearTheEnd)
    expstore.collect(Scenarios, store, episodes=3, seed=0)
    result = expstore.collect(Scenarios, store, episodes=5, seed=0, resume=True)
    assert table(result)["reset_seed"].to_list() == [SEED_RANGE - 2, SEED_RANGE - 1, 0, 1, 2]
    assert len(table(store)) == 5


def test_an_earlier_run_that_still_writes_is_reported(store):
    def meanwhile(done):
        if not done:
            cartpole(store.uri, episodes=2)

    with pytest.warns(expstore.ExpstoreWarning, match="2 of these episodes twice"):
        result = cartpole(store, episodes=5, resume=True, progress=meanwhile)
    assert table(result)["reset_seed"].n_unique() == len(table(result)) == 5
    assert table(cartpole(store, episodes=5, resume=True)).equals(table(result))


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(1, 8))
def test_the_missing_episodes_are_shared_out_evenly(is_present, workers):
    numbers = np.flatnonzero(is_present)
    present = Present(numbers, numbers)
    shares = present.shares_of_rest(len(is_present), workers)
    to_run = [[n for n in share if n not in present.within(share)] for share in shares]
    missing = [n for n, is_there in enumerate(is_present) if not is_there]
    assert [n for share in to_run for n in share] == missing
    assert len(shares) == min(workers, len(missing))
    assert all(abs(len(share) - len(missing) / len(shares)) < 1 for share in to_run)


@pytest.mark.parametrize("options", [{"episodes": 3}, {"steps": 3, "seed": 0}])
def test_it_needs_episodes_and_a_seed(local_place, options):
    with pytest.raises(ArgumentError, match="resume needs episodes and seed"):
        expstore.collect("CartPole-v1", local_place.uri, resume=True, **options)
    flags = [f"--{name}={value}" for name, value in options.items()]
    result = run("collect", "CartPole-v1", local_place.uri, "--resume", *flags, code=1)
    assert "--resume needs the --episodes and the --seed" in result.stderr
    assert local_place.paths() == []


def test_the_command_says_what_was_there_and_its_bar_counts_that(store):
    command = ["collect", "CartPole-v1", store.uri, "--seed=3", "--resume", "--tag=level=1"]
    assert json.loads(run(*command, "--episodes=2", "--json").stdout)["present"] == 0
    said = run(*command, "--episodes=5").stdout
    assert said.startswith("5 episodes")
    assert "2 of the episodes were there already" in said
    assert "6/6" in on_terminal(*command, "--episodes=6", stream="stderr")


@pytest.mark.parametrize(
    ("failure", "workers"),
    [("1 / 0", 1), ("[0, 1]", 1), pytest.param("1 / 0", 2, marks=pytest.mark.slow)],
)
def test_a_command_that_fails_says_how_to_resume(store, tmp_path, monkeypatch, failure, workers):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "tiring", raising=False)
    (tmp_path / "tiring.py").write_text(
        f"steps = iter(range(30))\npolicy = lambda obs: 0 if next(steps) < 29 else {failure}\n"
    )
    command = ["collect", "CartPole-v1", store.uri, "--episodes=10"]
    failed = run(*command, "--policy=tiring:policy", f"--workers={workers}", code=1)
    [line] = failed.stderr.splitlines()
    assert "Traceback" not in line
    flags = re.search(r"--seed \d+ --resume", line)[0].split()
    assert json.loads(run(*command, *flags, "--json").stdout)["present"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "workers", "kill"),
    [
        (signal.SIGINT, 1, os.killpg),
        (signal.SIGINT, 2, os.killpg),
        (signal.SIGKILL, 1, os.killpg),
        (signal.SIGKILL, 2, os.killpg),
        (signal.SIGKILL, 2, os.kill),
    ],
)
def test_a_command_that_was_killed_is_finished(store, tmp_path, monkeypatch, number, workers, kill):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pushing.py").write_text(
        "import os, time\n"
        "def policy(obs):\n"
        "    time.sleep(float(os.environ.get('PAUSE', 0)))\n"
        "    return (obs[:, 2] > 0).astype(int)\n"
    )

    def command(uri, *flags):
        return ["collect", "CartPole-v1", uri, "--episodes=60", "--policy=pushing:policy", *flags]

    def has_some():
        store.refresh()
        return len(table(store.where(IS_FINISHED))) >= 5

    # Only a command that can still speak may go without a seed.
    seed = ["--seed=0"] if number == signal.SIGKILL else []
    first = command(store.uri, f"--workers={workers}", "--num-envs=3", "--max-rows=50", *seed)
    with subprocess.Popen(
        [*COMMAND, *first],
        env=os.environ | {"PAUSE": "0.01"},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            eventually(has_some)
            kill(process.pid, number)
            # Workers share the pipe, so this also waits for those that outlive the command.
            _, stderr = process.communicate(timeout=60)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if not seed:
        advice = r"stopped: by SIGINT; to finish, run it again with (--seed \d+) --resume, .*\n"
        seed = re.fullmatch(advice, stderr)[1].split()

    again = command(store.uri, f"--workers={3 - workers}", "--num-envs=2", *seed)
    summary = json.loads(run(*again, "--resume", "--json").stdout)
    assert 5 <= summary["present"] < summary["episodes"] == 60
    run(*command("whole", "--num-envs=1", *seed))
    store.refresh()
    assert store.where(IS_FINISHED).fingerprint() == expstore.open("whole").fingerprint()
    store.verify()
