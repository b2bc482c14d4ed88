"""A switch that allows a loss is never turned on by text that says no."""

import pytest

import expstore
from expstore.errors import ArgumentError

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


@pytest.mark.parametrize("switch", CALLS)
def test_text_that_says_no_is_refused_and_other_values_count_as_before(store, switch):
    with store.writer() as writer:
        writer.write({"obs": [0.0], "terminated": [True]})
    store.add_evals(ROWS, name="a")
    version = store.version
    for word in ("false", "No", "0"):
        with pytest.raises(ArgumentError, match=f"{switch.split()[0]} must be True or False"):
            CALLS[switch](store, word)
    assert store.version == version
    for word in (1, "true"):
        CALLS[switch](store, word)
