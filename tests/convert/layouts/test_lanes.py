"""Columns that tell interleaved envs apart, and others of the same names."""

import numpy as np
import pytest

from expstore.errors import SourceError
from tests.support.episodes_in_rows import (
    LAST_ROWS,
    LENGTHS,
    flat,
)
from tests.support.sources import episode_rows, imported, says


def lanes(name):
    columns = {name: [0, 1] * 3, "obs": [1, 10, 2, 11, 3, 12], "reward": [1.0, 2] * 3}
    return columns | {"done": [0, 0, 1, 0, 1, 1]}


@pytest.mark.parametrize("name", ["env", "env_id", "Worker", "lane"])
def test_a_column_that_changes_within_episodes_tells_envs_apart(save, name):
    store, result = imported(save(lanes(name), "a.parquet"))
    assert episode_rows(store, "agent", "episode_return") == [
        (2, "done", 0, 2),
        (3, "done", 1, 6),
        (1, "done", 0, 1),
    ]
    assert says(result, f"--map {name}=source_{name}")
    renamed, _ = imported(save(lanes(name), "a.parquet"), rename={name: "x"})
    assert episode_rows(renamed) == [(3, "done"), (2, "done"), (1, "done")]


def test_a_column_that_may_name_the_player_is_a_question_unless_the_rows_answer_it(save):
    columns = lanes("actor")
    with pytest.raises(SourceError, match="--map actor=agent"):
        imported(save(columns, "a.parquet"))
    assert (
        "agent"
        in imported(save(columns | {"next_obs": [2, 11, 0, 12, 0, 0]}, "a.parquet"))[0]
        .episodes()
        .collect()
    )
    for turns in ({"next_obs": [10, 2, 0, 3, 0, 0]}, {"t": [0, 1, 2, 0, 1, 0]}):
        store, _ = imported(save(columns | turns, "a.parquet"))
        assert store.read()["actor"].tolist() == columns["actor"]


@pytest.mark.parametrize(
    "column",
    [
        {"lane": [0, 0, 1, 1, 2, 2, 1, 1, 1, 0, 0]},
        {"env_id": np.arange(11)},
        {"rank": [3, 2, 2, 1, 2, 1, 3, 3, 2, 1, 1], "episode": np.repeat([0, 1, 2], LENGTHS)},
    ],
)
def test_a_column_that_only_has_such_a_name_stays_a_column(save, column):
    store, _ = imported(save(flat(terminals=LAST_ROWS, **column)))
    assert episode_rows(store) == [(length, "terminated") for length in LENGTHS]
    assert next(iter(column)) in store.read()


def test_envs_that_share_their_numbers_of_episodes_are_told_apart(save):
    store, _ = imported(save(lanes("env") | {"episode": [0, 0, 0, 0, 1, 0]}, "a.parquet"))
    assert episode_rows(store, "agent") == [(2, "done", 0), (3, "done", 1), (1, "done", 0)]


def test_envs_that_are_out_of_step_are_told_apart(save):
    columns = {"env": [0, 1, 0, 0, 1, 1], "episode": [0, 0, 0, 1, 0, 1], "done": [0, 0, 1, 0, 1, 0]}
    store, _ = imported(save(columns | {"reward": np.ones(6)}, "a.parquet"))
    assert episode_rows(store, "agent")[:2] == [(2, "done", 0), (2, "done", 1)]
