import csv
import io
import json
import os
import signal
import subprocess
from unittest import mock

import numpy as np
import polars as pl
import pytest

import expstore
from tests.support.batches import eventually, steps
from tests.support.commands import COMMAND, on_terminal, run, run_as_process
from tests.support.s3 import BUCKET, KEY, SECRET

HOSTILE = "[bold red]x[/] \x1b]0;owned\x07\x1b[2J\x9b\u202e :smile:"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small(store):
    with store.writer(tags={"policy": HOSTILE, "[i]name": 1}) as writer:
        extra = {"pixels": np.full((3, 2, 2), 65, np.uint8), "odd": [np.nan, np.inf, 0.1]}
        writer.write(steps(3, ends="terminated") | extra)
    return store.uri


def test_version_and_help():
    assert run("--version").stdout == f"expstore {expstore.__version__}\n"
    assert all(command in run().stdout for command in ("demo", "collect", "info", "query"))


@pytest.mark.slow
def test_the_demo_leaves_a_store_to_explore():
    result = run("demo")
    store = expstore.open("demo-store")
    assert len(store.files()) > 1
    assert f"{len(store):,}" in result.stdout
    assert all(word in result.stdout for word in ("mean_return", "next_obs", "(256, 4)"))
    assert result.stderr == ""


@pytest.mark.slow
def test_collect_then_info(tmp_path):
    (tmp_path / "mine.py").write_text("def left(obs): return 0")
    arguments = "--policy mine:left --workers 2 --tag lr=0.5 --tag v=1.10 --max-rows 20"
    summary = json.loads(
        run("collect", "CartPole-v1", "out", "--episodes", 6, *arguments.split(), "--json").stdout
    )
    store = expstore.open("out")
    assert (summary["episodes"], summary["steps"]) == (6, len(store))
    assert set(store.read()["action"]) == {0}
    assert store.episodes().select("lr", "v").collect().row(0) == (0.5, "1.10")
    info = json.loads(run("info", "out", "--json").stdout)
    assert info["bytes"] == sum(map(os.path.getsize, store.files()))
    assert (info["outcomes"], info["tags"]) == ({"terminated": 6}, ["lr", "v"])
    assert info["columns"]["obs"] == {"dtype": "float32", "shape": [4]}


def test_s3_takes_storage_options(s3, s3_place):
    options = [
        f"--storage-option={pair}"
        for pair in (f"key={KEY}", f"secret={SECRET}", f"endpoint_url={s3.endpoint}")
    ]
    run("collect", "CartPole-v1", s3_place.uri, "--steps", 30, *options)
    counted = run("query", s3_place.uri, "SELECT count(*) AS n FROM steps", "--json", *options)
    assert json.loads(counted.stdout) == [{"n": 30}]
    assert "create the bucket" in run("info", "s3://absent/x", *options, code=1).stderr
    assert "check the credentials" in run("info", f"s3://{BUCKET}/x", options[2], code=1).stderr


def test_query_formats(small):
    sql = "SELECT t, obs, pixels, odd FROM steps"
    rows = json.loads(run("query", small, sql, "--json").stdout, parse_constant=pytest.fail)
    assert rows[1] == {"t": 1, "obs": [1, -1], "pixels": "QUFBQQ==", "odd": "Infinity"}
    table = list(csv.reader(io.StringIO(run("query", small, sql, "--format", "csv").stdout)))
    assert (table[0], table[3]) == (
        ["t", "obs", "pixels", "odd"],
        ["2", "[2.0, -2.0]", "QUFBQQ==", "0.1"],
    )
    line = run("query", small, sql).stdout.splitlines()[3]
    assert line.split() == ["1", "[1,", "-1]", "<4", "bytes>", "inf"]
    run("query", small, sql, "-o", "out.parquet")
    assert pl.read_parquet("out.parquet").equals(expstore.open(small).sql(sql))
    run("query", small, "SELECT policy FROM episodes", "-o", "out.csv")
    assert pl.read_csv("out.csv").item() == HOSTILE
    assert "--overwrite" in run("query", small, sql, "-o", "out.csv", code=1).stderr


@pytest.mark.parametrize("format", ["table", "csv", "json"])
def test_stored_text_is_only_ever_text(small, format):
    shown = on_terminal(
        "query",
        small,
        'SELECT policy, "[i]name" FROM episodes',
        "--format",
        format,
        stream="stdout",
    )
    assert all(text in shown for text in ("[bold red]x[/]", "[i]name", ":smile:"))
    assert not any(escape in shown for escape in ("\x1b]", "\x07", "\x1b[2J", "\x9b", "\u202e"))


def test_progress_is_shown_on_a_terminal_only():
    arguments = ["collect", "CartPole-v1", "out", "--steps", "500"]
    assert "500/500" in on_terminal(*arguments, stream="stderr")
    assert "500/500" not in on_terminal(*arguments, stream="stdout")
    assert run(*arguments).stderr == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["info", "absent"], "no store at"),
        (["info", "."], "not an expstore"),
        (["audit", "."], "must be imported first"),
        (["query", "STORE", "SELECT nope FROM steps"], "nope"),
        (["query", "STORE", "SELECT * FROM read_csv('absent.csv')"], "absent.csv"),
        (["collect", "a:b:c", "new", "--steps", "1"], "cannot make 'a:b:c'"),
        (["collect", "CartPole-v1", "own", "--steps", "9", "--policy", "math:sqrt"], "TypeError"),
        (["compact", "new"], "no store at"),
        (["delete", "STORE", "nope > 1"], "nope"),
        (["vacuum", "STORE", "--older-than", "7"], "a number and a unit"),
        (["info", "STORE", "--version", "nope"], "no snapshot 'nope'"),
        (["query", "STORE", "SELECT 1", "--format", "xml"], "unknown format 'xml'"),
        (["query", "STORE", "SELECT 1", "--format", "parquet"], "--output"),
        (["query", "STORE", "SELECT 1", "-o", "absent/x.csv"], "cannot write"),
        (["collect", "CartPole-v1", "new"], "--steps or --episodes"),
        (["collect", "CartPol-v1", "new", "--steps", "1"], "Did you mean"),
        (["collect", "CartPole-v1", "new", "--steps", "1", "--tag", "x"], "NAME=VALUE"),
        (
            ["collect", "CartPole-v1", "new", "--steps", "1", "--policy", "absent:f"],
            "module:attribute",
        ),
        (
            ["collect", "Acrobot-v1", "STORE", "--steps", "1"],
            "expected float32[2], received float32[6]",
        ),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_exit(small, arguments, message):
    arguments = [small if argument == "STORE" else argument for argument in arguments]
    assert_is_refusal(run(*arguments, code=1), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["info"], "Missing argument"),
        (["nope"], "No such command"),
        (["collect", "CartPole-v1", "new", "--steps", "many"], "Invalid value for '--steps'"),
    ],
)
def test_wrong_usage_is_one_line_and_exit_code_2(arguments, message):
    assert_is_refusal(run(*arguments, code=2), message)


@pytest.mark.slow
@pytest.mark.usefixtures("usual_exit")
def test_a_failed_process_and_its_workers_add_nothing_to_that_line_as_they_exit():
    arguments = ["collect", "CartPole-v1", "own", "--steps=9", "--policy=math:sqrt", "--workers=2"]
    assert_is_refusal(run_as_process(*arguments, code=1), "TypeError")


def assert_is_refusal(result, message):
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert (result.stdout, os.path.exists("new")) == ("", False)


@pytest.mark.slow
# One worker is the command's own process, which is then the whole group.
@pytest.mark.parametrize(("workers", "whole_group"), [(1, True), (2, True), (2, False)])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_sigterm_flush(tmp_path, number, whole_group, workers):
    (tmp_path / "slow.py").write_text(
        "import os, time\n"
        "def policy(obs):\n"
        "    with open(f'calls-{os.getpid()}', 'a') as calls: calls.write('.')\n"
        "    time.sleep(0.005)\n"
        "    return 0\n"
    )

    def calls():
        return [path.stat().st_size for path in tmp_path.glob("calls-*")]

    arguments = f"collect CartPole-v1 out --steps 100000 --policy slow:policy --workers {workers}"
    with subprocess.Popen(
        [*COMMAND, *arguments.split()], stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        eventually(lambda: len(calls()) == workers and min(calls()) > 20)
        (os.killpg if whole_group else os.kill)(process.pid, number)
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert len(stderr.splitlines()) == 1
    assert sum(calls()) - 1 <= len(expstore.open("out")) <= sum(calls())


@pytest.mark.slow
def test_a_closed_pipe_is_no_error_message(store):
    with store.writer() as writer:
        writer.write(steps(50_000))
    arguments = ["query", store.uri, "SELECT * FROM steps", "--format", "csv"]
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's /dev/full")
def test_output_to_a_full_disk_is_one_line(small):
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [*COMMAND, "log", small], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert result.returncode == 1
    assert result.stderr == "error: cannot write the output: No space left on device\n"


def test_a_lack_of_memory_is_one_line(small):
    with mock.patch.object(expstore.Store, "log", side_effect=MemoryError("malloc failed")):
        assert_is_refusal(run("log", small, code=1), "not enough memory (malloc failed)")


@pytest.mark.slow
def test_upkeep_from_start_to_end():
    run("collect", "CartPole-v1", "s", "--episodes", 8, "--max-rows", 20, "--seed", 0)
    steps_before = len(expstore.open("s"))
    assert "paper" in run("snapshot", "s", "paper").stdout
    assert "--yes" in run("delete", "s", "episode < 3", code=1).stderr
    assert "matching: 3 episodes" in run("delete", "s", "episode < 3", "--dry-run").stdout
    assert json.loads(run("delete", "s", "episode < 3", "--yes", "--json").stdout)["deleted"] == 3
    assert json.loads(run("compact", "s", "--json").stdout)["shards_added"] == 1
    assert "is kept for 7d; see --older-than" in run("vacuum", "s").stdout
    assert run("vacuum", "s", "--older-than", "0").stdout.splitlines() == [
        "removed 0 files (0 B)",
        "snapshots keep the files that they need: paper",
    ]
    assert (
        json.loads(run("info", "s", "--version", "paper", "--json").stdout)["steps"] == steps_before
    )
    assert json.loads(run("snapshot", "s", "paper", "--drop", "--json").stdout) == {}
    planned = run("vacuum", "s", "--older-than", "0s", "--dry-run").stdout.splitlines()[:-1]
    assert json.loads(run("vacuum", "s", "--older-than", "0s", "--json").stdout)["files"] == planned
    assert len(os.listdir("s/steps")) == 1
    assert "was vacuumed" in run("query", "s", "SELECT 1", "--version", 3, code=1).stderr
    assert run("log", "s").stdout.splitlines()[-1].split()[3] == "vacuum"
    assert "is sound" in run("verify", "s").stdout


@pytest.mark.slow
def test_repair_shows_what_goes_and_asks(store):
    with store.writer(max_rows=2) as writer:
        for _ in range(2):
            writer.write_episode(steps(2))
    damaged = store.files()[0]
    os.truncate(damaged, 10)
    assert damaged in run("verify", store.uri, code=1).stderr
    shown = run("repair", store.uri, code=1).stdout
    assert damaged in shown
    assert "2 steps in all: 1 episode (0)" in shown
    for answer, remaining in (("n\n", 4), ("y\n", 2)):
        run("repair", store.uri, typed=answer)
        assert len(expstore.open(store.uri)) == remaining
    assert run("repair", store.uri).stdout == "nothing is damaged\n"
