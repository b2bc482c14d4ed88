"""The card in `describe`, `info` and `compare`."""

import json

import polars as pl
import pytest

import expstore
from expstore.storage.log.commit import Committer
from expstore.storage.records.entry import Entry
from expstore.store import writable_state
from tests.support.commands import run


def test_describe_sets_and_removes_keys_in_one_commit(store):
    pairs = ["description=[draft] a=b", "license=2.0", "fps=29.970", "commit=1.10", "size=3"]
    run("describe", store.uri, *pairs, 'authors=["Ada", "Alan"]', "gone=soon")
    card = json.loads(run("describe", store.uri, "gone=", "--json").stdout)
    assert card == {
        "description": "[draft] a=b",
        "license": "2.0",
        "fps": 29.97,
        "commit": "1.10",
        "size": 3,
        "authors": ["Ada", "Alan"],
    }
    assert "authors      Ada, Alan" in run("describe", store.uri).stdout
    assert expstore.open(store.uri).version == 2


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("authors=[Ada]", "'authors' is not JSON"),
        ("fps=NaN", "JSON cannot hold"),
        ("reference=500", "the card's 'reference' must be a dict"),
        ("license", "takes NAME=VALUE"),
    ],
)
def test_a_bad_value_commits_nothing(store, pair, message):
    assert message in run("describe", store.uri, "fine=1", pair, code=1).stderr
    assert expstore.open(store.uri).version == 0


def test_info_shows_the_card_as_text(store):
    card = {"description": "one\n[red]two\x1b[2J", "authors": "Ada", "<b>": {"é": [1]}}
    store.describe(**card)
    assert (
        store.info()["card"] == json.loads(run("info", store.uri, "--json").stdout)["card"] == card
    )
    expected = [
        "description  one",
        "             [red]two\\x1b[2J",
        "authors      Ada",
        '<b>          {"é": [1]}',
    ]
    assert "\n".join(expected) in run("info", store.uri).stdout
    assert "<th>&lt;b&gt;</th>" in store._repr_html_()
    store.info()["card"]["<b>"].clear()
    assert store.card == card


@pytest.fixture
def evaluated(store):
    rows = {"env_id": ["A", "A", "B", "B"], "episode_return": [2, 4, 20, 40], "speed": [1, 2, 3, 4]}
    store.add_evals(rows, name="a")
    return store


def mean(store, *options):
    result = json.loads(run("compare", store.uri, "--json", "--reps", 10, *options).stdout)
    return pl.DataFrame(result["aggregate"]).filter(metric="mean")["value"][0]


def test_compare_takes_the_cards_reference_unless_told_otherwise(evaluated, tmp_path):
    uri = evaluated.uri
    without_card = run("compare", uri, "--profile").stdout
    evaluated.describe(reference={"A": [0, 2], "B": [10, 20], "C": [0, 1]})
    assert mean(evaluated) == (1.5 + 2) / 2
    assert "normalised by the card's reference" in run("compare", uri).stdout
    used = json.loads(run("compare", uri, "--json").stdout)["card_reference"]
    assert used == {"A": [0, 2], "B": [10, 20]}
    assert run("compare", uri, "--profile", "--raw").stdout == without_card
    assert mean(evaluated, "--score", "speed") == 2.5

    (file := tmp_path / "ranges.csv").write_text("env,low,high\nA,0,3\nB,0,30\n")
    assert mean(evaluated, "--reference", file) == 1
    assert "card" not in run("compare", uri, "--reference", file).stdout
    assert "either" in run("compare", uri, "--reference", file, "--raw", code=1).stderr


@pytest.mark.parametrize("reference", [{"A": [0, 2]}, "see the paper"])
def test_compare_warns_of_a_reference_that_lacks_an_env(evaluated, reference):
    # Another program may have written a value that `describe` would refuse.
    Committer(writable_state(evaluated).log).append(Entry.describing({"reference": reference}))
    result = run("compare", evaluated.uri)
    assert "not normalised" in result.stderr
    assert "'B'" in result.stderr
    assert mean(evaluated) == 16.5
    assert "reference" in run("info", evaluated.uri).stdout
