import json
import os
import shutil
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import expstore
from expstore.analysis.activity import Activity
from expstore.cli import watch
from expstore.dataset.dataset import view_of
from expstore.storage.records import entry
from tests.support.batches import steps
from tests.support.commands import COMMAND, run
from tests.support.web import WebServer


def write(store, length, **tags):
    episode = {"reward": np.ones(length), "terminated": np.arange(length) == length - 1}
    with store.writer(tags=tags) as writer:
        writer.write_episode(episode)


@pytest.fixture
def watched(monkeypatch):
    """Runs the command, with one of the `events` in each of its pauses, and then Ctrl-C."""

    def run_with(events, *arguments, **options):
        waiting = [*events, lambda: os.kill(os.getpid(), signal.SIGINT)]
        monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=lambda _: waiting.pop(0)()))
        return run("info", "--watch", *arguments, code=130, **options)

    return run_with


def test_a_pipe_gets_a_line_for_each_change_from_before_the_store_exists(watched, tmp_path):
    path = tmp_path / "later"
    events = [
        lambda: None,
        lambda: write(expstore.open(path, "a"), 3),
        lambda: expstore.open(path, "a").describe(fps=1),
        lambda: write(expstore.open(path, "a"), 5),
        lambda: shutil.rmtree(path),
        lambda: write(expstore.open(path, "a"), 2),
    ]
    result = watched(events, path, "--json")
    lines = list(map(json.loads, result.stdout.splitlines()))
    assert [(line["steps"], line["episodes"]) for line in lines] == [(3, 1), (8, 2), (2, 1)]
    assert lines[1]["recent_returns"] == {"count": 2, "mean": 4, "min": 3, "max": 5}
    kinds = [line.partition(":")[0] for line in result.stderr.splitlines()]
    assert kinds == ["waiting", "note", "waiting", "stopped"]


def test_a_terminal_is_redrawn_and_gets_its_cursor_back(watched, store):
    shown = watched([lambda: write(store, 1234)], store.uri, terminal="stdout").stdout
    before, _, after = shown.rpartition("\x1b[2K")
    assert "once a minute" in before
    assert "steps     1,234" in after
    assert "mean 1234, min 1234, max 1234 in the last 1 episode" in after
    assert after.endswith("\x1b[?25h")


def test_a_condition_is_applied_to_each_version(watched, store):
    events = [lambda: write(store, 3, policy="a"), lambda: write(store, 5, policy="b")]
    lines = watched(events, store.uri, "--where", "policy = 'b'").stdout.splitlines()
    assert [line.split("  ")[1:3] for line in lines] == [
        ["0 steps", "0 episodes"],
        ["5 steps", "1 episode"],
    ]


@pytest.mark.slow
def test_watching_reads_no_shard_and_next_to_nothing_while_idle(watched, tmp_path):
    store = expstore.open(tmp_path / "store", "a")
    write(store, 3)
    with WebServer(tmp_path) as server:
        counts = []
        idle = [lambda: counts.append(len(server.requests))] * 3
        result = watched([lambda: write(store, 4), *idle], f"{server.endpoint}/store")
    assert "7 steps" in result.stdout
    assert not [path for path in server.requests if "/steps/" in path]
    assert max(np.diff(counts)) <= 3


@pytest.mark.parametrize("option", [["--fingerprint"], ["--version", 0], ["--interval", 0]])
def test_what_cannot_be_watched_is_refused(store, option):
    assert option[0] in run("info", store.uri, "--watch", *option, code=1).stderr


def test_the_rate_of_writers_that_commit_together_once_a_minute(store, monkeypatch):
    clock = SimpleNamespace(seconds=0)

    class Clock(datetime):
        @staticmethod
        def now(zone):
            return start + timedelta(seconds=clock.seconds)

    start = datetime.now(UTC)
    monkeypatch.setattr(entry, "datetime", Clock)
    write(store, 1000)
    following = Activity()

    def rates():
        view = view_of(store)
        return [each.summary(view)["steps_per_second"] for each in (following, Activity())]

    # An hour later, two writers begin to collect a step a second each, and later ten.
    clock.seconds = 3600
    with store.writer() as first, store.writer() as second:
        for writer in (first, second):
            writer.write_episode(steps(1))
        for minute, length in enumerate([60] * 2 + [600] * 6, start=1):
            clock.seconds = 3600 + 60 * minute - 1
            store.snapshot(f"minute {minute}")
            for writer in (first, second):
                clock.seconds += 0.5
                writer.write_episode(steps(length))
                writer.flush()
            if minute not in range(3, 7):
                assert rates() == pytest.approx([length / 30] * 2, rel=0.02)
    clock.seconds += 3600
    store.compact()
    assert rates() == [None, None]


def test_recent_returns_are_of_the_episodes_that_ended_last(store):
    with expstore.record(gym.make("CartPole-v1"), store) as env:
        # This recorder has the lowest ids, and ends the last episode.
        env.reset(seed=0)
        env.step(0)
        env.flush()
        expstore.collect("CartPole-v1", store, episodes=120, seed=0)
        while not env.step(0)[2]:
            pass
    last = store.episodes().sort("ended_at", maintain_order=True).collect()["episode_return"][-100:]
    recent = Activity().summary(view_of(store))["recent_returns"]
    assert recent == {"count": 100, "mean": last.mean(), "min": last.min(), "max": last.max()}


@pytest.mark.slow
def test_a_real_pipe_gets_each_line_at_once(store):
    command = [*COMMAND, "info", store.uri, "--watch", "--interval", "0.05"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as watcher:
        try:
            assert "0 steps" in watcher.stdout.readline()
            write(store, 7)
            assert "7 steps" in watcher.stdout.readline()
        finally:
            watcher.send_signal(signal.SIGINT)
        assert watcher.communicate() == ("", "stopped: by SIGINT\n")
    assert watcher.returncode == 130
