"""A switch that allows a loss is never turned on by text that says no."""

import pytest

import expstore
from expstore.errors import ExpstoreError
from expstore.support.arguments import consent
from tests.support.batches import warns_once

ROWS = [{"episode_return": 1.0}]
CALLS = {
    "single_writer": lambda store, word: expstore.open(store.uri, "a", single_writer=word),
    "follow_symlinks": lambda store, word: expstore.open(store.uri, follow_symlinks=word),
    "accept_missing": lambda store, word: store.repair(accept_missing=word),
    "overwrite an evaluation": lambda store, word: store.add_evals(ROWS, name="a", overwrite=word),
    "overwrite an export": lambda store, word: expstore.export_data(
        store, f"{store.uri}.csv", format="csv", overwrite=word
    ),
}


@pytest.fixture
def written(store):
    with store.writer() as writer:
        writer.write({"obs": [0.0], "terminated": [True]})
    return store


@pytest.mark.parametrize("word", ["false", "F", " No", "n", "None", "off", "0"])
def test_text_that_says_no_is_a_no(word):
    with warns_once("taken as False"):
        assert consent("overwrite", word) is False


@pytest.mark.parametrize("switch", CALLS)
def test_a_call_that_needs_no_consent_runs_with_such_text(written, switch):
    with warns_once(f"{switch.split()[0]} should be True or False"):
        CALLS[switch](written, "false")


@pytest.mark.parametrize("switch", ["overwrite an evaluation", "overwrite an export"])
def test_such_text_overwrites_nothing_and_other_values_count_by_their_truth(written, switch):
    CALLS[switch](written, False)
    with warns_once("taken as False"), pytest.raises(ExpstoreError, match="overwrite"):
        CALLS[switch](written, "false")
    for word in (1, "true"):
        CALLS[switch](written, word)
