"""Files as particular libraries write them."""

import numpy as np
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
    without_finals,
)
from tests.support.sources import FIELD, episode_rows, imported, needs_field, says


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


def as_ogbench(episodes):
    rows = joined([rlds(*arrays) for arrays in episodes])
    return {
        "observations": rows["observation"],
        "actions": rows["action"] + 7,
        "terminals": rows["is_last"],
    }


@pytest.mark.parametrize(("length", "states"), [(50, ()), (4, ("qpos", "qvel"))])
def test_ogbenchs_terminals_mark_final_observations(save, length, states):
    episodes = [episode(number, length) for number in range(2)]
    arrays = as_ogbench(episodes)
    path = save(arrays | dict.fromkeys(states, arrays["observations"]))
    store, result = imported(path)
    assert episode_rows(store) == [(length, "truncated")] * 2
    assert store.read()["next_obs"][:, 0].tolist() == [s[3] for e in expected(episodes) for s in e]
    assert says(result, "OGBench")
    assert episode_rows(imported(path, align="taken")[0]) == [(length + 1, "terminated")] * 2


def test_other_demonstrations_of_one_length_are_steps_or_a_question(save):
    path = save(as_ogbench([episode(number, 49) for number in range(2)]))
    assert episode_rows(imported(path)[0]) == [(50, "terminated")] * 2
    path = save(as_ogbench([episode(number, 4) for number in range(2)]))
    with pytest.raises(SourceError, match=r"--align final.*--align taken"):
        imported(path)
    assert episode_rows(imported(path, align="final")[0]) == [(4, "truncated")] * 2


def test_d3rlpy_2_numbers_its_arrays(save):
    arrays = {"num_episodes": 3, "version": "2.1", "columns": ["observations"]}
    for number, (obs, actions, rewards) in enumerate(EPISODES):
        members = {"actions": actions, "rewards": rewards[:, None], "terminated": number == 1}
        arrays |= {f"{name}_{number}": value for name, value in members.items()}
        arrays |= {f"observations_{number}_{part}": obs[:-1] for part in range(2)}
    store, _ = imported(save(arrays, "a.h5"))
    assert without_finals(transitions(store, "obs/1")) == without_finals(expected())
    assert episode_rows(store) == [(4, "truncated"), (2, "terminated"), (5, "truncated")]


@needs_field
@pytest.mark.slow
# This stands in for the fixture, so that each file is read once, in chunks of the usual size.
@pytest.mark.parametrize("_rows_in_a_chunk", ["usual"])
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
def test_real_files(source, episodes, finished, steps, reward):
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


def test_dreamer_in_pytorch_has_no_flag_for_a_timeout(save, tmp_path):
    for number, arrays in enumerate(EPISODES):
        last = is_last(len(arrays[0]))
        marks = {"is_first": last[::-1], "is_terminal": last & (number == 1)}
        save(led(*arrays, discount=1.0 - last, **marks), f"{number}.npz")
    store, _ = imported(tmp_path)
    assert transitions(store) == expected()
    assert episode_rows(store) == [(4, "truncated"), (2, "terminated"), (5, "truncated")]


def test_dreamers_replay_goes_on_from_file_to_file_as_it_grows(save, store, tmp_path):
    parts = []
    for obs, *rest in EPISODES:
        columns = rlds(obs, *rest) | {"reward": led(obs, *rest)["reward"]}
        del columns["observation"]
        latents = {"stepid": np.zeros((len(obs), 20), np.uint8), "dyn/deter": obs}
        parts.append(columns | latents | {"vector": obs, "is_terminal": np.zeros(len(obs), bool)})
    rows = joined(parts)

    def save_chunk(number, id, next_id, length):
        chunk = {name: rows[name][6 * number :][:length] for name in rows}
        save(chunk, f"20240101T00000{number}F000000-{id * 22}-{next_id * 22}-{length}.npz")

    save_chunk(0, "c", "a", 6)
    save_chunk(1, "a", "0", 2)
    save_chunk(1, "a", "b", 6)
    assert says(expstore.import_data(tmp_path / "*.npz", store), "1 file that Dreamer saved again")
    save_chunk(2, "b", "0", 2)
    expstore.import_data(tmp_path / "*.npz", store)
    assert transitions(store) == expected()
    assert episode_rows(store) == [(length, "truncated") for length in LENGTHS]


def test_an_image_beside_a_discount_is_not_dreamers(save):
    arrays = flat(discount=np.ones(11), terminals=LAST_ROWS)
    arrays["image"] = arrays.pop("obs")
    assert "image" in imported(save(arrays))[0].read()


def test_v_d4rl_has_a_type_for_each_row(save):
    parts = [led(*arrays, step_type=[0, *[1] * (len(arrays[1]) - 1), 2]) for arrays in EPISODES]
    parts[1]["discount"][-1] = 0
    store, _ = imported(save(joined(parts), "a.hdf5"))
    assert transitions(store) == expected()
    assert episode_rows(store) == [(4, "truncated"), (2, "terminated"), (5, "truncated")]


def test_td_mpc_fills_the_first_row_of_each_episode_with_nan(save):
    episodes = [episode(number, 4) for number in range(3)]
    obs, actions, rewards = map(np.stack, zip(*episodes, strict=True))
    arrays = {"action": actions, "reward": rewards, "terminated": np.zeros((3, 4))}
    arrays = {name: np.insert(rows, 0, np.nan, axis=1) for name, rows in arrays.items()}
    store, _ = imported(save(arrays | {"obs": obs}))
    assert transitions(store) == expected(episodes)
    assert episode_rows(store) == [(4, "truncated")] * 3


def test_a_file_of_aloha_is_an_episode_unless_it_has_ids(save):
    arrays = {"observations/qpos": flat()["obs"], "action": flat()["actions"]}
    store, result = imported(save(arrays, "a.hdf5"))
    assert episode_rows(store) == [(11, "truncated")]
    assert result.layouts[0].startswith("episodes end with each file")
    store, _ = imported(save(arrays | {"episode": np.repeat([0, 1, 2], LENGTHS)}, "a.hdf5"))
    assert episode_rows(store) == [(length, "unfinished") for length in LENGTHS]


def test_maniskills_demonstrations_go_on_past_the_time_limit(save):
    arrays = {}
    for number, (obs, actions, rewards) in enumerate(EPISODES):
        t = np.arange(len(actions))
        members = {"obs": obs, "actions": actions, "rewards": rewards}
        members |= {"truncated": t >= 1, "terminated": t >= 3}
        arrays |= {f"traj_{number}/{name}": rows for name, rows in members.items()}
    store, result = imported(save(arrays, "a.h5"))
    assert transitions(store) == expected()
    assert episode_rows(store) == [(4, "terminated"), (2, "truncated"), (5, "terminated")]
    assert says(result, "2 episodes went on after 'truncated'")


def test_tf_agents_has_a_row_that_only_leads_to_the_reset(save):
    parts = []
    for number, (obs, actions, rewards) in enumerate(EPISODES):
        types = np.array([0, *[1] * (len(actions) - 1), 2])
        discount = np.where((np.roll(types, -1) == 2) & (number == 1), 0.0, 1.0)
        steps = {"observation": obs, "action": np.vstack([actions, [[9]]]), "discount": discount}
        steps |= {"reward": np.append(rewards, 0), "step_type": types}
        parts.append(steps | {"next_step_type": np.roll(types, -1)})
    store, _ = imported(save(joined(parts)))
    assert transitions(store) == expected()
    assert episode_rows(store) == [(4, "truncated"), (2, "terminated"), (5, "truncated")]


def test_a_file_of_calvin_is_one_step_and_not_seven(save):
    arrays = {"actions": np.ones(7), "rel_actions": np.ones(7), "robot_obs": np.ones(15)}
    path = save(arrays | {"rgb_static": np.ones((20, 20, 3), np.uint8)})
    with pytest.raises(
        SourceError, match=r"'robot_obs', 'rgb_static' would be left out.* one step"
    ):
        imported(path)
    assert len(imported(path, rename={"robot_obs": "", "rgb_static": ""})[0]) == 7


def test_demonstrations_with_only_discrete_actions_have_an_axis_of_episodes(save):
    obs = np.stack([episode(number, 20)[0][:-1] for number in range(3)])
    store, _ = imported(save({"obs": obs, "actions": np.ones((3, 20), int)}))
    assert episode_rows(store) == [(20, "truncated")] * 3
