"""Where episodes end in a source's rows."""

import numpy as np
import pytest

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
    transitions,
)
from tests.support.sources import episode_rows, imported, says


def test_terminals_that_stay_set_until_a_timeout_end_no_episode(save):
    at_goal = np.isin(np.arange(11), [1, 2, 3, 7, 8])
    path = save(flat(terminals=at_goal, timeouts=LAST_ROWS))
    store, result = imported(path)
    assert episode_rows(store) == [(4, "terminated"), (2, "truncated"), (5, "truncated")]
    np.testing.assert_array_equal(store.read()["source_terminal"], at_goal)
    assert says(result, "--boundaries flags")
    assert len(episode_rows(imported(path, boundaries="flags")[0])) == 7
    # Terminals that come one at a time are ends, as in D4RL's locomotion.
    store, _ = imported(save(flat(terminals=np.arange(11) == 1, timeouts=LAST_ROWS)))
    assert [length for length, _ in episode_rows(store)] == [2, 2, 2, 5]


def test_resets_that_only_next_obs_shows_end_episodes(save):
    arrays = flat(next_obs=np.concatenate([obs[1:] for obs, _, _ in EPISODES]))
    store, result = imported(save(arrays))
    assert transitions(store) == expected()
    assert episode_rows(store) == [(4, "truncated"), (2, "truncated"), (5, "unfinished")]
    assert says(result, "only next_obs shows")
    assert episode_rows(imported(save(arrays), boundaries="flags")[0]) == [(11, "unfinished")]

    # Beside flags a jump may be the env's own, so it takes an option, which the note names.
    path = save(arrays | {"terminals": is_last(11)})
    store, result = imported(path)
    assert episode_rows(store) == [(11, "terminated")]
    assert says(result, "--boundaries jumps")
    for options in ({"boundaries": "jumps"}, {"time_limit": 6}):
        rows = episode_rows(imported(path, **options)[0])
        assert rows == [(4, "truncated"), (2, "truncated"), (5, "terminated")]


@pytest.mark.parametrize(
    ("column", "outcomes"),
    [
        ({"not_done": 1.0 - LAST_ROWS[:, None]}, ["done"] * 3),
        ({"episode_ends": LAST_ROWS}, ["done"] * 3),
        ({"dones_float": LAST_ROWS * 1.0}, ["done"] * 3),
        ({"nonterminal": ~LAST_ROWS}, ["terminated"] * 3),
        ({"is_first": np.roll(LAST_ROWS, 1)}, ["truncated", "truncated", "unfinished"]),
        ({"episode_starts": np.roll(LAST_ROWS, 1)}, ["done", "done", "unfinished"]),
        ({"episode_starts": np.roll(LAST_ROWS, 1), "episode_returns": [1.0, 2, 3]}, ["done"] * 3),
    ],
)
def test_other_ways_to_mark_an_end(save, column, outcomes):
    assert episode_rows(imported(save(flat(**column)))[0]) == list(
        zip(LENGTHS, outcomes, strict=True)
    )


def test_whole_files_are_finished_on_request(save):
    store, result = imported(save(flat(), "a.parquet"))
    assert says(result, "--boundaries files")
    store, _ = imported(save(flat(), "a.parquet"), boundaries="files")
    assert episode_rows(store) == [(11, "truncated")]
    assert store.read()["reward"].tolist() == flat()["rewards"].tolist()


def test_the_summary_states_even_the_usual_layout(save):
    _, result = imported(save(flat(terminals=LAST_ROWS)))
    assert result.layouts == [
        "episodes end at their flags; each action was taken in its row's observation"
    ]


def test_terminals_that_stay_set_need_something_else_to_end_episodes(save):
    episodes = [episode(number, 8) for number in range(3)]
    parts = [
        {"obs": obs[:-1], "next_obs": obs[1:], "actions": actions, "rewards": rewards}
        for obs, actions, rewards in episodes
    ]
    arrays = joined(parts) | {"terminals": np.tile([0, 0, 0, 1, 1, 1, 1, 0], 3)}
    assert transitions(imported(save(arrays))[0]) == expected(episodes)
    del arrays["next_obs"]
    with pytest.raises(SourceError, match=r"--boundaries flags.*--time-limit"):
        imported(save(arrays))
    assert episode_rows(imported(save(arrays), time_limit=8)[0]) == [(8, "truncated")] * 3


@pytest.mark.parametrize(
    ("terminals", "lengths"),
    [([0, 1, 2, 3, 4, 6, 7, 8, 9], [1] * 5 + [2] + [1] * 4), ([2, 3], [3, 1, 7])],
)
def test_short_episodes_are_no_runs_of_terminals(save, terminals, lengths):
    path = save(flat(terminals=np.isin(np.arange(11), terminals), timeouts=is_last(11)))
    assert [length for length, _ in episode_rows(imported(path)[0])] == lengths


def test_terminals_in_last_rows_are_not_early(save):
    path = save(flat(is_first=np.roll(LAST_ROWS, 1), is_last=LAST_ROWS, is_terminal=LAST_ROWS))
    store, result = imported(path)
    assert "source_terminal" not in store.read()
    assert not says(result, "terminals are set before")


@pytest.mark.parametrize("is_first", [np.arange(11) % 3 == 1, np.ones(11, bool)])
def test_is_first_that_disagrees_with_the_flags_is_a_column_like_any_other(save, is_first):
    store, result = imported(
        save(flat(terminals=np.isin(np.arange(11), [4, 10]), is_first=is_first))
    )
    assert episode_rows(store) == [(5, "terminated"), (6, "terminated")]
    assert says(result, "'is_first' disagrees")


def test_resets_count_even_if_all_fall_between_chunks(save):
    episodes = [episode(number, 3) for number in range(3)]
    parts = [
        {"obs": obs[:-1], "next_obs": obs[1:], "actions": actions, "rewards": rewards}
        for obs, actions, rewards in episodes
    ]
    assert transitions(imported(save(joined(parts)))[0]) == expected(episodes)


def test_items_of_a_list_with_no_flag_get_advice_that_finishes_them(save):
    path = save({f"{n}/{name}": rows for n in range(2) for name, rows in flat().items()}, "a.h5")
    assert says(imported(path)[1], "2 episodes with no last flag are unfinished")
    assert episode_rows(imported(path, boundaries="files")[0]) == [(11, "truncated")] * 2


def test_jumps_need_a_next_obs(save):
    with pytest.raises(SourceError, match="no next_obs"):
        imported(save(flat()), boundaries="jumps")


def test_an_episode_that_was_under_way_gets_no_advice_that_would_finish_it(save):
    _, result = imported(save(flat(dones=np.arange(11) == 3)))
    assert "1 episode with no last flag is unfinished" in result.notes
