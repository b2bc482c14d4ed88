"""Where episodes begin and how rows align: by evidence, by an option, or else a question."""

import h5py
import numpy as np
import polars as pl
import pytest

import expstore
from expstore.convert.arrays import reading
from expstore.convert.containers import chunks
from expstore.errors import SourceError
from tests.support.sources import SAMPLES, episode_rows, imported, says

FIELD = SAMPLES.parent / "field"
needs_field = pytest.mark.skipif(not FIELD.exists(), reason="the real files are not here")
LENGTHS = (4, 2, 5)


@pytest.fixture(params=[2**15, 3], autouse=True)
def _rows_in_a_chunk(request, monkeypatch):
    for module in (reading, chunks):
        monkeypatch.setattr(module, "CHUNK_ROWS", request.param)


def episode(number, length):
    """Its T + 1 observations, and its T actions and rewards. No two values are alike."""
    t = np.arange(length + 1) + 100 * number
    return np.float32(t)[:, None] + [1, 1000], np.float32(t[:-1, None] + 0.5), t[:-1] + 0.25


EPISODES = [episode(number, length) for number, length in enumerate(LENGTHS)]


def expected(episodes=EPISODES):
    return [
        [(obs[t, 0], actions[t, 0], rewards[t], obs[t + 1, 0]) for t in range(len(actions))]
        for obs, actions, rewards in episodes
    ]


def transitions(store, obs="obs"):
    """Each episode's (obs, action, reward, next_obs)."""
    steps = store.steps(next_obs=True).sort("episode", "t").collect()
    rows = steps.select(pl.col(obs).arr.first(), pl.col("action").arr.first(), "reward", "episode")
    rows = rows.with_columns(steps[f"next_{obs}"].arr.first())
    return [part.drop("episode").rows() for part in rows.partition_by("episode")]


def without_finals(episodes):
    return [[*steps[:-1], steps[-1][:3]] for steps in episodes]


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def flat(**extra):
    """The episodes in flat arrays, without their final observations."""
    parts = [{"obs": o[:-1], "actions": a, "rewards": r} for o, a, r in EPISODES]
    return joined(parts) | extra


def is_last(length):
    return np.arange(length) == length - 1


LAST_ROWS = np.concatenate([is_last(length) for length in LENGTHS])


@pytest.fixture
def save(tmp_path):
    def saved(arrays, name="a.npz"):
        path = tmp_path / name
        if name.endswith(".npz"):
            np.savez_compressed(path, **arrays)
        elif name.endswith(".parquet"):
            pl.DataFrame(arrays).write_parquet(path)
        else:
            with h5py.File(path, "w") as file:
                file.update(arrays)
        return path

    return saved


def led(obs, actions, rewards, **extra):
    """As DrQ and Dreamer save an episode."""
    first = {"action": np.insert(actions, 0, 0, axis=0), "reward": np.insert(rewards, 0, 0)}
    return {"observation": obs, **first, "discount": np.ones(len(obs)), **extra}


def rlds(obs, actions, rewards):
    last = is_last(len(obs))
    padded = {"action": np.vstack([actions, [[0]]]), "reward": np.append(rewards, 0)}
    return {"observation": obs, **padded, "is_first": last[::-1], "is_last": last}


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


def test_dreamers_arrays_are_parts_of_the_observation(save):
    parts = []
    for obs, *rest in EPISODES:
        last = is_last(len(obs))
        columns = led(
            obs, *rest, is_first=last[::-1], is_last=last, is_terminal=last & (len(obs) == 3)
        )
        del columns["observation"]
        parts.append(columns | {"image": obs, "height": obs * 2})
    store, _ = imported(save(joined(parts)))
    assert transitions(store, "obs/image") == expected()
    assert episode_rows(store) == [(4, "truncated"), (2, "terminated"), (5, "truncated")]
    assert list(store.read()["next_obs"]) == ["image", "height"]


def test_a_blank_first_row_alone_is_a_question(save):
    columns = led(*EPISODES[0])
    del columns["discount"]
    with pytest.raises(SourceError, match=r"a\.npz: .*--align led.*--align taken"):
        imported(save(columns))
    assert transitions(imported(save(columns), align="led")[0]) == expected()[:1]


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


def test_ogbenchs_terminals_mark_final_observations(save):
    episodes = [episode(number, 4) for number in range(3)]
    rows = joined([rlds(*arrays) for arrays in episodes])
    path = save(
        {
            "observations": rows["observation"],
            "actions": rows["action"] + 7,
            "terminals": rows["is_last"],
        }
    )
    store, result = imported(path)
    assert episode_rows(store) == [(4, "truncated")] * 3
    assert store.read()["next_obs"][:, 0].tolist() == [s[3] for e in expected(episodes) for s in e]
    assert says(result, "OGBench")
    assert episode_rows(imported(path, align="taken")[0]) == [(5, "terminated")] * 3


@pytest.mark.parametrize(
    "boundaries",
    [
        {"episode_ends": [4, 6, 11]},
        {"meta/episode_ends": [3, 5, 10]},
        {"episode_starts": [0, 4, 6], "episode_lengths": [4, 2, 5]},
        {"traj_lens": np.uint8([4, 2, 5])},
        {"indices": [4, 6]},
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


def test_d3rlpy_2_numbers_its_arrays(save):
    arrays = {"num_episodes": 3, "version": "2.1", "columns": ["observations"]}
    for number, (obs, actions, rewards) in enumerate(EPISODES):
        members = {"actions": actions, "rewards": rewards[:, None], "terminated": number == 1}
        arrays |= {f"{name}_{number}": value for name, value in members.items()}
        arrays |= {f"observations_{number}_{part}": obs[:-1] for part in range(2)}
    store, _ = imported(save(arrays, "a.h5"))
    assert without_finals(transitions(store, "obs/1")) == without_finals(expected())
    assert episode_rows(store) == [(4, "truncated"), (2, "terminated"), (5, "truncated")]


def padded(rows, length):
    return np.pad(rows, [(0, length - len(rows)), *[(0, 0)] * (rows.ndim - 1)])


@pytest.mark.parametrize(
    "ends",
    [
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


def test_the_summary_states_even_the_usual_layout(save):
    _, result = imported(save(flat(terminals=LAST_ROWS)))
    assert result.layouts == [
        "episodes end at their flags; each action was taken in its row's observation"
    ]


@needs_field
@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "episodes", "finished", "steps", "reward"),
    [
        ("drq", 1, 1, 100, 1801.6228),
        ("crafter", 1, 1, 60, 1),
        ("d3rlpy2", 6, 6, 102, 102),
        ("gail", 100, 100, 20_000, -14_987.28),
        ("robosuite", 1, 1, 174, None),
        ("tables/cartpole_data.csv", 100, 99, 2427, 2427),
    ],
)
def test_real_files(monkeypatch, source, episodes, finished, steps, reward):
    monkeypatch.undo()
    store, result = imported(FIELD / source)
    table = store.episodes().collect()
    assert (result.episodes, (table["outcome"] != "unfinished").sum(), len(store)) == (
        episodes,
        finished,
        steps,
    )
    assert reward is None or table["partial_return"].sum() == pytest.approx(reward, abs=0.01)
    if source in ("drq", "crafter"):
        [path] = (FIELD / source).iterdir()
        arrays = np.load(path)
        pictures = arrays["observation" if source == "drq" else "image"]
        batch = store.read()
        np.testing.assert_array_equal(batch["obs"], pictures[:-1])
        np.testing.assert_array_equal(batch["next_obs"], pictures[1:])
        np.testing.assert_array_equal(batch["action"], arrays["action"][1:])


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
