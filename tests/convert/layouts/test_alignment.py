"""How rows align: by evidence, by an option, or else a question."""

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import SourceError
from tests.support.episodes_in_rows import (
    EPISODES,
    LAST_ROWS,
    LENGTHS,
    episode,
    expected,
    flat,
    is_last,
    joined,
    led,
    rlds,
    transitions,
)
from tests.support.sources import episode_rows, imported, says


@pytest.mark.slow
def test_files_of_actions_that_led_to_their_observations_are_realigned(save, tmp_path):
    for number, arrays in enumerate(EPISODES):
        columns = led(*arrays, physics=arrays[0] * 2)
        columns["discount"][-1] = number != 1
        save(columns, f"episode_{number}.npz")
    for options in ({}, {"time_limit": 5}, {"align": "led"}):
        store, result = imported(tmp_path, **options)
        assert transitions(store) == expected()
        assert episode_rows(store) == [(4, "truncated"), (2, "terminated"), (5, "truncated")]
        assert (result.steps, result.episodes) == (11, 3)
        assert "led to its row's observation" in result.layouts[0]
    batch = store.read()
    np.testing.assert_array_equal(batch["physics"], batch["obs"] * 2)
    assert says(result, "also had 'physics'")
    assert episode_rows(imported(tmp_path, align="taken")[0])[0] == (5, "unfinished")


def test_a_blank_first_row_alone_is_a_question(save):
    columns = led(*EPISODES[0])
    del columns["discount"]
    with pytest.raises(SourceError, match=r"a\.npz: .*--align led.*--align taken"):
        imported(save(columns))
    assert transitions(imported(save(columns), align="led")[0]) == expected()[:1]


def test_a_column_whose_name_only_begins_with_next_obs_hides_no_evidence(save):
    columns = led(*EPISODES[0], next_obs_value=np.ones(LENGTHS[0] + 1))
    del columns["discount"]
    with pytest.raises(SourceError, match="--align led"):
        imported(save(columns))


def test_a_robot_that_waits_before_it_moves_is_not_realigned(save):
    columns = led(*EPISODES[2])
    columns["action"][1] = columns["reward"][1] = 0
    store, _ = imported(save(columns))
    np.testing.assert_array_equal(store.read()["action"], columns["action"])


@pytest.mark.parametrize("name", ["a.npz", "a.parquet"])
def test_the_last_row_of_rlds_is_no_step(save, name):
    columns = joined([rlds(*arrays) for arrays in EPISODES])
    # The second episode terminates, and says so a row early too.
    columns["is_terminal"] = np.isin(np.arange(14), [6, 7])
    store, result = imported(save(columns, name))
    assert transitions(store) == expected()
    assert episode_rows(store) == [(4, "truncated"), (2, "terminated"), (5, "truncated")]
    assert says(result, "last rows only hold final observations")


def test_a_reward_in_the_last_row_of_rlds_is_not_lost_however_late_it_shows(save):
    columns = joined([rlds(*arrays) for arrays in EPISODES])
    columns["reward"] = np.float64(np.arange(14) == 13)
    store, result = imported(save(columns))
    assert episode_rows(store, "episode_return")[2] == (5, "done", 1)
    assert store.read()["reward"].tolist() == [0] * 10 + [1]
    assert says(result, "reward was moved")

    columns["reward"][:] = 1
    store, result = imported(save(columns))
    assert store.episodes().collect()["episode_return"].to_list() == [5, 3, 6]
    assert says(result, "3 rewards beside a final observation were added")

    columns["action"][:] = 1
    store, result = imported(save(columns))
    assert store.read()["reward"].tolist() == [1] * 14
    assert says(result, "last rows have actions, so they are steps")


def test_rewards_that_follow_their_actions_row_move_back(save):
    parts = [rlds(*arrays) | {"reward": led(*arrays)["reward"]} for arrays in EPISODES]
    assert transitions(imported(save(joined(parts)))[0]) == expected()


def test_interleaved_envs_are_realigned_each_by_itself(save):
    lanes = [rlds(*episode(number, 4)) | {"env": np.full(5, number)} for number in range(3)]
    columns = {
        name: rows[np.arange(15).reshape(3, 5).T.ravel()] for name, rows in joined(lanes).items()
    }
    store, _ = imported(save(columns, "a.parquet"))
    assert transitions(store) == expected([episode(number, 4) for number in range(3)])


def test_a_table_that_has_grown_keeps_its_layout_or_is_refused(store, tmp_path):
    path = tmp_path / "a.csv"
    columns = joined([rlds(*arrays) for arrays in EPISODES])
    frame = pl.DataFrame({name: rows.reshape(14, -1)[:, 0] for name, rows in columns.items()})
    for rows in (7, 14):
        frame.head(rows).write_csv(path)
        expstore.import_data(path, store)
    assert store.read()["reward"].tolist() == flat()["rewards"].tolist()
    pl.concat([frame, frame]).write_csv(path)
    with pytest.raises(SourceError, match="has grown, and is now read with another layout"):
        expstore.import_data(path, store, align="taken")


STEP_NUMBERS = np.concatenate([np.arange(length) for length in LENGTHS])


@pytest.mark.parametrize(
    "columns",
    [
        {"actions": STEP_NUMBERS / 10, "rewards": STEP_NUMBERS * 1.0},
        {"actions": STEP_NUMBERS, "rewards": STEP_NUMBERS * 1.0, "discount": np.ones(11)},
        {"actions": STEP_NUMBERS**2, "rewards": LAST_ROWS * 1.0, "discount": np.full(11, 0.99)},
        {"actions": np.zeros(11), "is_first": STEP_NUMBERS == 0},
        {"actions": [1, 0, 1, 0, 1, 0, 0, 1, 0, 1, 0], "is_first": STEP_NUMBERS == 0},
        {"rewards": LAST_ROWS - 1.0, "is_first": STEP_NUMBERS == 0},
    ],
)
def test_zeros_that_fit_the_other_rows_are_steps(save, columns):
    store, _ = imported(save(flat(terminals=LAST_ROWS) | columns))
    assert episode_rows(store) == [(length, "terminated") for length in LENGTHS]


def test_episodes_of_one_row_are_steps(save):
    marks = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.ones(11, bool))
    store, _ = imported(save(flat(actions=np.zeros(11), **marks)))
    assert episode_rows(store) == [(1, "terminated")] * 11


def test_first_rows_whose_actions_are_nan_or_null_are_no_steps(save):
    rows = joined([led(*arrays) for arrays in EPISODES])
    is_first = rows["reward"] == 0
    arrays = {
        "obs": rows["observation"],
        "action": np.where(is_first[:, None], np.nan, rows["action"]),
        "reward": np.where(is_first, np.nan, rows["reward"]),
        "episode": np.cumsum(is_first),
    }
    assert transitions(imported(save(arrays))[0]) == expected()
    nulls = {"obs": [0, 1, 2], "action": [None, 1, 0], "reward": [0.0, 5.0, 6.0]}
    steps = imported(save(nulls, "a.parquet"))[0].steps().select("obs", "action", "reward")
    assert steps.collect().rows() == [(0, 1, 5), (1, 0, 6)]


def test_episodes_that_were_joined_with_no_flags_are_a_question(save):
    episodes = [episode(number, 4) for number in range(3)]
    path = save(joined([led(*arrays) for arrays in episodes]))
    with pytest.raises(SourceError, match=r"later rows have no action.*--time-limit"):
        imported(path)
    assert transitions(imported(path, time_limit=4)[0]) == expected(episodes)


def test_a_last_reward_is_kept_beside_blank_ones(save):
    columns = {"obs": np.arange(4), "reward": [1.0, None, None, 5.0], "done": is_last(4)}
    store, _ = imported(save(columns, "a.parquet"), align="final")
    assert store.steps().collect()["reward"].to_list() == [1, None, 5]
