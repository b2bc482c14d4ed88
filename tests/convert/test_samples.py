"""Real files import to numbers that were computed without expstore."""

import csv
import hashlib
import json

import numpy as np
import polars as pl
import pytest

import expstore
from tests.support.batches import flat
from tests.support.sources import SAMPLES, imported, needs_samples, says

pytestmark = [needs_samples, pytest.mark.slow]
EXPECTED = json.loads((SAMPLES / "EXPECTED.json").read_text()) if SAMPLES.exists() else {}
near = pytest.approx


def cases(key, *kinds):
    found = [name for name, e in EXPECTED.items() if name.startswith(kinds) and key in e]
    return pytest.mark.parametrize("name", found)


def check_episodes(table, expected):
    assert len(table) == expected["episodes"]
    assert table["episode_length"].sum() == expected["steps"]
    assert table["partial_return"].sum() == near(expected["reward_sum"])
    found = table.select("partial_return", "episode_length").rows()
    listed = expected.get("first_returns", []), expected.get("first_lengths", [])
    for total, length in zip(*listed, strict=True):
        assert (near(total), length) in found


@cases("complete", "rllib", "d4rl")
def test_steps_and_episodes(name):
    expected = EXPECTED[name]
    store, result = imported(SAMPLES / name)
    table = store.episodes().collect()
    if repeats := expected.get("deduplicated"):
        assert says(result, f"{repeats['identical_repeated_rows']} rows")
        assert len(store) == repeats["steps"]
        returns = table.group_by("source_episode").agg(pl.col("partial_return").sum()).rows()
        assert {str(id): total for id, total in returns} == repeats["return_per_eps_id"]
        assert set(table["policy"]) == expected["per_policy"].keys()
        return
    assert len(store) == result.steps == expected["steps"]
    check_episodes(table.filter(pl.col("outcome") != "unfinished"), expected["complete"])
    if len(store):
        assert store.read("obs")["obs"].sum(dtype=float) == near(expected["obs_sum"])
    if name.startswith("rllib"):
        check_episodes(table, expected["including_unfinished"])
        assert table["source_episode"][0] == expected["first_eps_id"]
        assert store.read("obs")["obs"][0].tolist() == expected["first_obs"]
        assert store.read("truncated")["truncated"].sum() == expected["truncated_flags"]


def check_rollouts(store, expected):
    table = store.episodes().collect()
    digests = {}
    assert table["episode_length"].to_list() == expected["lengths"]
    assert table["episode_return"].to_list() == near(expected["returns"])
    episodes = [
        flat(store.episode(id, ["obs", "next_obs", "terminated", "truncated"]))
        for id in table["episode"]
    ]
    for flag in ("terminated", "truncated"):
        assert [episode[flag][-1] for episode in episodes] == expected[flag]
    for name in (name for name in episodes[0] if name.startswith("obs")):
        parts = [part for e in episodes for part in (e[name], e[f"next_{name}"][-1:])]
        digests[name.removeprefix("obs/")] = hashlib.sha256(np.concatenate(parts)).hexdigest()
    assert expected.get("obs_sha256", digests) in (digests, digests.get("obs"))


@cases("lengths", "rllib", "minari")
def test_observations_come_bit_for_bit(name):
    store, _ = imported(SAMPLES / name)
    check_rollouts(store, EXPECTED[name])
    if "info_distance_sum" in EXPECTED[name]:
        both = store.steps().select(pl.col("info/distance", "reset_info/distance").sum()).collect()
        assert sum(both.row(0)) == near(EXPECTED[name]["info_distance_sum"])


def test_policies_with_different_spaces_are_chosen_between():
    source = SAMPLES / "rllib/two-policies"
    with pytest.raises(ValueError, match=r"'cartpole' has .* 'pendulum' has .*--policy"):
        imported(source)
    for policy, expected in EXPECTED["rllib/two-policies/"]["policies"].items():
        check_rollouts(imported(source, policy=policy)[0], expected)


@cases("max_seed", "minari")
def test_minari_keeps_seeds_infos_and_its_env(name):
    for source in (SAMPLES / name, SAMPLES / "minari/door-human"):
        store, _ = imported(source)
        check_episodes(store.episodes().collect(), EXPECTED[name])
        assert store.episodes().collect()["reset_seed"].max() == EXPECTED[name]["max_seed"]
    assert store.envs()[0]["spec"]["id"] == "AdroitHandDoor-v1"


@cases("episodes", "gym-monitor", "sb3")
def test_monitors(name):
    expected = EXPECTED[name]
    store, _ = imported(SAMPLES / name)
    table = (store.evals() if name.endswith(".npz") else store.episodes()).collect()
    check_episodes(table, expected)
    if expected.get("last_timestamp"):
        assert table["ended_at"][-1].timestamp() == near(expected["last_timestamp"], abs=1e-5)
    if expected.get("last_t"):
        ended = expected["header"]["t_start"] + expected["last_t"]
        assert table["ended_at"][-1].timestamp() == near(ended, abs=1e-5)
        assert table["env_id"][0] == expected["header"]["env_id"]
    if "last_timestep" in expected:
        last = table.filter(step=expected["last_timestep"])
        assert last["episode_return"].mean() == near(expected["last_mean_return"])


@cases("hist_lengths", "tune")
def test_tune_counts_each_episode_once(name):
    expected = EXPECTED[name]
    store, _ = imported(SAMPLES / name)
    group = "evaluation" if "evaluation-object" in name else "train"
    means = store.metrics().filter(name="episode_reward_mean", group=group).collect()["value"]
    np.testing.assert_array_equal(means, np.array(expected["episode_reward_mean"], float))
    if expected["hist_keys"]:
        rows = store.evals().filter(~pl.col("name").str.ends_with("/evaluation")).collect()
        assert len(rows) == sum(expected["episodes_this_iter"])
        window = rows.tail(expected["hist_lengths"][-1])
        assert window["episode_return"].mean() == near(expected["last_hist_mean"])
        assert window["episode_length"].mean() == near(expected["last"]["episode_len_mean"])


def test_published_scores_aggregate_to_the_published_figures():
    store, _ = imported(SAMPLES / "scores/diamond")
    with (SAMPLES / "scores/atari100k-reference.csv").open() as file:
        reference = {game: (float(a), float(b)) for game, a, b in list(csv.reader(file))[1:]}
    found = expstore.aggregate(
        store.evals(), score="episode_return", task="env_id", run="run", reference=reference
    )
    for metric, value in found.select("metric", "value").rows():
        assert value == near(EXPECTED["scores/diamond/DIAMOND.json"]["human_normalized"][metric])


def test_a_published_minari_dataset_brings_its_card():
    card = imported(SAMPLES / "minari/door-human")[0].card
    assert card["description"].startswith("25 human demonstrations")
    assert card["authors"] == ["Dataset Author"]
    assert card["reference"] == {"AdroitHandDoor-v1": near([-45.80706, 2940.57837])}
