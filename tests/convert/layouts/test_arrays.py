"""Episodes that the shapes and names of a file's arrays give."""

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
    transitions,
    without_finals,
)
from tests.support.sources import episode_rows, imported, says


@pytest.mark.parametrize(
    "boundaries",
    [
        {"episode_ends": [4, 6, 11]},
        {"meta/episode_ends": [3, 5, 10]},
        {"episode_starts": [0, 4, 6], "episode_lengths": [4, 2, 5]},
        {"traj_lens": np.uint8([4, 2, 5])},
        {"indices": [4, 6]},
        {"episode_ends": [[4.0], [6.0], [11.0]]},
        {"done_idxs": [4, 6, 11]},
    ],
)
def test_row_numbers_give_the_episodes(save, boundaries):
    arrays = flat(score=np.array([1.5, 2, 3]))
    prefix = "data/" if "meta/episode_ends" in boundaries else ""
    path = save({prefix + name: rows for name, rows in arrays.items()} | boundaries, "a.h5")
    store, result = imported(path)
    assert without_finals(transitions(store)) == without_finals(expected())
    assert episode_rows(store, "score") == [
        (4, "truncated", 1.5),
        (2, "truncated", 2),
        (5, "truncated", 3),
    ]
    assert says(result, "--done-as terminated")
    assert episode_rows(imported(path, done_as="terminated")[0])[0] == (4, "terminated")


@pytest.mark.parametrize(
    ("boundaries", "message"),
    [
        ({"episode_ends": [4, 6, 9]}, "'episode_ends' does not divide its 11 steps"),
        ({"episode_ends": [4, 6, 11], "lengths": [5, 6]}, "give different episodes"),
        ({"indices": [4, 6], "obs": np.zeros((13, 2))}, "11 steps in 3 episodes, but 13 rows"),
    ],
)
def test_row_numbers_that_do_not_fit_are_refused(save, boundaries, message):
    with pytest.raises(SourceError, match=message):
        imported(save(flat(**boundaries)))


@pytest.mark.parametrize(
    "boundaries", [{"indices": [4, 6], "terminal": [True, False, True]}, {"terminals": LAST_ROWS}]
)
def test_one_more_observation_for_each_episode_is_its_final_one(save, boundaries):
    store, _ = imported(
        save(flat(obs=np.concatenate([obs for obs, _, _ in EPISODES]), **boundaries))
    )
    assert transitions(store) == expected()
    assert episode_rows(store)[1] == (2, "truncated" if "indices" in boundaries else "terminated")


@pytest.mark.slow
def test_arrays_with_one_more_row_are_the_observation_whatever_their_names(save):
    obs, actions, rewards = EPISODES[0]
    store, _ = imported(
        save({"obs_state": obs, "rgb": obs, "actions": actions, "rewards": rewards})
    )
    assert transitions(store, "obs/state") == transitions(store, "obs/rgb") == expected()[:1]
    assert episode_rows(store) == [(4, "unfinished")]


def test_a_group_is_an_episode_in_the_order_of_its_number_and_only_its_end_ends_it(save):
    arrays = {"mask/train": ["demo_2"]}
    for number, (obs, actions, rewards) in zip((2, 9, 10), EPISODES, strict=True):
        solved = np.arange(len(actions)) >= 2
        members = {"obs/arm": obs, "actions": actions, "rewards": rewards, "dones": solved}
        members |= {"env_states/cube": obs, "task": f"task {number}"}
        arrays |= {f"data/demo_{number}/{name}": rows for name, rows in members.items()}
    store, result = imported(save(arrays, "a.hdf5"))
    assert transitions(store, "obs/arm") == expected()
    assert episode_rows(store, "source_group", "task") == [
        (4, "done", "data/demo_2", "task 2"),
        (2, "truncated", "data/demo_9", "task 9"),
        (5, "done", "data/demo_10", "task 10"),
    ]
    assert store.read()["source_terminal"].sum() == 5
    assert says(result, "not steps: mask")
    assert says(result, "the last row of 'env_states'")


def padded(rows, length):
    return np.pad(rows, [(0, length - len(rows)), *[(0, 0)] * (rows.ndim - 1)])


@pytest.mark.parametrize(
    "ends",
    [
        {},
        {"lengths": LENGTHS},
        {"mask": [np.arange(5) < length for length in LENGTHS]},
        {"dones": [np.arange(5) == length - 1 for length in LENGTHS]},
        {"dones": [np.arange(5) >= length - 1 for length in LENGTHS]},
    ],
)
def test_an_axis_of_episodes_loses_its_padding(save, ends):
    obs, actions, rewards = zip(*EPISODES, strict=True)
    arrays = {
        "obs": [padded(rows, 6) for rows in obs],
        "actions": [padded(rows, 5) for rows in actions],
        "rewards": [padded(rows, 5) for rows in rewards],
    }
    assert transitions(imported(save(arrays | ends))[0]) == expected()


@pytest.mark.parametrize("has_finals", [True, False])
@pytest.mark.parametrize("axis", [0, 1])
def test_two_axes_are_told_apart_by_the_observations(save, axis, has_finals):
    episodes = [episode(number, 4) for number in range(3)]
    obs, actions, rewards = (np.stack(rows, axis) for rows in zip(*episodes, strict=True))
    obs = obs if has_finals else np.delete(obs, -1, axis=1 - axis)
    dones = np.zeros(rewards.shape, bool)
    store, result = imported(
        save({"obs": obs, "actions": actions, "rewards": rewards, "dones": dones})
    )
    cut = (lambda steps: steps) if has_finals else without_finals
    assert cut(transitions(store)) == cut(expected(episodes))
    assert ("first axis", "second axis")[axis] in result.layouts[0]


def test_two_axes_that_nothing_tells_apart_are_a_question(save):
    path = save({"obs": np.ones((3, 7, 2)), "actions": np.ones((3, 7)), "rewards": np.ones((3, 7))})
    with pytest.raises(SourceError, match=r"\(3, 7\).*episode-axis.*lane-axis.*flags"):
        imported(path)
    for boundaries, lengths in (("episode-axis", [7] * 3), ("lane-axis", [3] * 7), ("flags", [3])):
        store, _ = imported(path, boundaries=boundaries)
        assert [length for length, _ in episode_rows(store)] == lengths


@pytest.mark.parametrize("groups", [["task_1", "task_2"], ["Hopper-v2"]])
def test_a_group_with_another_number_may_hold_several_episodes(save, groups):
    arrays = flat(terminals=LAST_ROWS)
    path = save({f"{group}/{name}": arrays[name] for group in groups for name in arrays}, "a.h5")
    rows = episode_rows(imported(path)[0], "source_group")
    assert rows == [(length, "terminated", group) for group in groups for length in LENGTHS]


@pytest.mark.parametrize(
    "other",
    [
        {"start_state": [0, 3]},
        {"link_lengths": [5, 6]},
        {"episode_idx": [0, 1, 2]},
        {"indices": [2, 7], "terminals": LAST_ROWS},
    ],
)
def test_other_short_arrays_are_no_row_numbers(save, other):
    store, result = imported(save(flat(**other)))
    assert len(episode_rows(store)) == (3 if "terminals" in other else 1)
    assert says(result, f"not steps: {next(iter(other))}")


def test_an_array_with_one_more_row_is_treated_alike_in_all_episodes(save):
    arrays = flat(terminals=LAST_ROWS, values=np.ones(12))
    arrays["positions"] = np.vstack([arrays.pop("obs"), [[7, 7]]])
    store, result = imported(save(arrays))
    np.testing.assert_array_equal(store.read()["obs"], arrays["positions"][:-1])
    del arrays["positions"]
    store, result = imported(save(arrays))
    assert not {"obs", "values"} & store.read().keys()
    assert says(result, "--map values=obs")


def test_a_second_axis_may_count_agents_or_the_parts_of_a_reward(save):
    pairs = np.arange(24.0).reshape(12, 2)
    arrays = {"obs": pairs, "actions": pairs + 0.5, "rewards": pairs}
    assert episode_rows(imported(save(arrays))[0]) == [(12, "unfinished")]
    arrays["obs"] = np.arange(72.0).reshape(12, 2, 3) // 6
    with pytest.raises(SourceError, match="--boundaries flags"):
        imported(save(arrays))
    store, _ = imported(save(arrays | {"episode": np.arange(12) // 6}))
    assert episode_rows(store) == [(6, "unfinished")] * 2


def test_each_lane_has_its_own_episode_starts(save):
    episodes = [episode(number, 4) for number in range(2)]
    obs, actions, rewards = (np.stack(rows, 1) for rows in zip(*episodes, strict=True))
    starts = np.array([[1, 1], [0, 0], [0, 1], [1, 0]], bool)
    path = save({"obs": obs[:-1], "actions": actions, "rewards": rewards, "episode_starts": starts})
    rows = episode_rows(imported(path)[0], "agent")
    assert rows == [
        (3, "truncated", 0),
        (2, "truncated", 1),
        (2, "unfinished", 1),
        (1, "unfinished", 0),
    ]


@pytest.mark.parametrize("path", ["data/episode_{0}/{1}", "episode_{0}/{1}", "{1}/episode_{0}"])
def test_groups_that_are_named_like_minaris_are_not_taken_for_them(save, path):
    arrays = {
        path.format(number, name): rows
        for number, members in enumerate(EPISODES)
        for name, rows in zip(("obs", "actions", "rewards"), members, strict=True)
    }
    assert transitions(imported(save(arrays, "a.h5"))[0]) == expected()


def test_a_flag_for_each_row_shows_no_second_axis(save):
    pairs = np.arange(22.0).reshape(11, 2)
    path = save({"obs": pairs, "actions": pairs, "episode_starts": np.roll(LAST_ROWS, 1)})
    assert [length for length, _ in episode_rows(imported(path)[0])] == list(LENGTHS)


def test_arrays_of_objects_may_have_an_episode_in_each(save):
    columns = zip(("obs", "acts", "rews"), zip(*EPISODES, strict=True), strict=True)
    arrays = {name: np.fromiter(cells, object) for name, cells in columns}
    store, _ = imported(save(arrays | {"score": [7, 8, 9]}))
    assert transitions(store) == expected()
    assert episode_rows(store, "score")[1] == (2, "truncated", 8)
