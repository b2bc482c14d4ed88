"""Columns that tell interleaved envs apart, and others of the same names."""

import pytest

from expstore.errors import SourceError
from tests.support.sources import episode_rows, imported, says


def lanes(name):
    columns = {name: [0, 1] * 3, "obs": [1, 10, 2, 11, 3, 12], "reward": [1.0, 2] * 3}
    return columns | {"done": [0, 0, 1, 0, 1, 1]}


@pytest.mark.parametrize("name", ["env", "env_id", "Worker"])
def test_a_column_that_changes_within_episodes_tells_envs_apart(save, name):
    store, result = imported(save(lanes(name), "a.parquet"))
    assert episode_rows(store, "agent", "episode_return") == [
        (2, "done", 0, 2),
        (3, "done", 1, 6),
        (1, "done", 0, 1),
    ]
    assert says(result, f"--map {name}=source_{name}")
    assert len(episode_rows(imported(save(lanes(name), "a.parquet"), rename={name: "x"})[0])) == 3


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
