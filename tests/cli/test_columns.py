"""Codecs, variable lengths and bytes at the command line."""

import json

import polars as pl
import pytest

import expstore
from tests.support.commands import run
from tests.support.scenes import filmed


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("columns")
    table = {
        "obs": filmed(3),
        "points": [[[1, 2]], [], [[3, 4], [5, 6]]],
        "blob": [b"a", b"", b"bc"],
    }
    pl.DataFrame(table).write_parquet(folder / "x.parquet")
    flags = ["--codec=obs=h264,crf=30,gop=3", "--dtype=points=float32[*,2]", "--dtype=blob=bytes"]
    run("import", folder / "x.parquet", folder / "store", *flags)
    return folder / "store"


def test_info_shows_codecs_and_variable_lengths(store):
    lines = [" ".join(line.split()) for line in run("info", store).stdout.splitlines()]
    assert "obs uint8 (48, 64, 3) h264(crf=30, gop=3)" in lines
    assert "points float32 (*, 2)" in lines
    columns = json.loads(run("info", store, "--json").stdout)["columns"]
    assert columns["obs"]["codec"] == "h264(crf=30, gop=3)"
    assert columns["points"] == {"dtype": "float32", "shape": [-1, 2]}
    page = expstore.open(store)._repr_html_()
    assert "obs: uint8[48, 64, 3] as h264(crf=30, gop=3)" in page
    assert "points: float32[*, 2]" in page


def test_query_prints_lists_and_says_what_packets_are(store):
    table = run("query", store, "SELECT points, blob FROM steps").stdout
    assert "[[3, 4], [5, 6]] <2 bytes>" in " ".join(table.split())
    result = run("query", store, "SELECT * FROM steps", "--json")
    assert [(row["points"], row["blob"]) for row in json.loads(result.stdout)][1:] == [
        ([], ""),
        ([[3, 4], [5, 6]], "YmM="),
    ]
    assert "'obs' holds packets of video" in result.stderr


def test_a_querys_csv_comes_back_with_the_declarations(store, tmp_path):
    run("query", store, "SELECT points AS obs, blob FROM steps", "-o", tmp_path / "x.csv")
    run(
        "import",
        tmp_path / "x.csv",
        tmp_path / "a",
        "--dtype=obs=float32[*,2]",
        "--dtype=blob=bytes",
    )
    theirs = expstore.open(store).steps().collect()
    ours = expstore.open(tmp_path / "a").steps().collect()
    assert ours["obs"].to_list() == theirs["points"].to_list()
    # CSV has the same empty cell for no bytes as for a null.
    assert ours["blob"].to_list() == [b"a", None, b"bc"]


@pytest.mark.slow
def test_collect_takes_a_codec(tmp_path):
    pytest.importorskip("ale_py")
    run("collect", "ALE/Pong-v5", tmp_path, "--steps=6", "--codec=obs=png", "--dtype=action=int8")
    schema = expstore.open(tmp_path).schema
    assert (schema["obs"].codec.name, str(schema["action"])) == ("png", "int8")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("h264", "--codec takes NAME=VALUE"),
        ("obs=h265", "unknown codec 'h265'"),
        ("obs=h264,crf=high", "'crf=high' is no setting"),
        ("obs=h264,wrist=jpeg", "each column needs a --codec of its own"),
        ("obs=h264,quality=9", "has no quality"),
        ("obs=jpeg,quality=0", "from 1 to 100"),
    ],
)
def test_a_wrong_codec_is_one_line_and_creates_nothing(store, tmp_path, value, message):
    for command in (
        ["collect", "CartPole-v1", tmp_path / "x", "--steps=1"],
        ["import", store, tmp_path / "x"],
        ["export", store, tmp_path / "x", "--format=expstore"],
    ):
        assert message in run(*command, "--codec", value, code=1).stderr
    assert not (tmp_path / "x").exists()
