"""PettingZoo's parallel envs in `record`, `collect` and `evaluate`, against plain loops."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import expstore
from expstore.errors import (
    ArgumentError,
    SchemaError,
    UnsupportedError,
    UsageError,
)
from tests.support.commands import run
from tests.support.games import (
    Relay,
    Skirmish,
    assert_same_rows,
    flat,
    legal_action,
    made,
    stored_rows,
)


def speaker_listener():
    from mpe2 import simple_speaker_listener_v4

    return simple_speaker_listener_v4.parallel_env(max_cycles=10)


def slow(make, name):
    return pytest.param(make, id=name, marks=pytest.mark.slow)


ENVS = [
    pytest.param(Skirmish, id="skirmish"),
    pytest.param(partial(Skirmish, [0, ("team", 1), "red/one two"]), id="odd ids"),
    slow(partial(made, "parallel", "classic/rps"), "rps"),
    slow(partial(made, "parallel", "sisl/pursuit", max_cycles=8), "pursuit"),
    slow(partial(made, "parallel", "butterfly/knights_archers_zombies"), "zombies"),
    slow(speaker_listener, "speaker and listener"),
]


def first_legal(observations):
    """A policy for `Skirmish` that has no randomness."""
    actions = {"scout": np.float32([1, 2]), "latecomer": 2}
    if "guard" in observations:
        actions["guard"] = int(observations["guard"]["action_mask"].argmax())
    return {agent: actions[agent] for agent in observations}


def play(env, seed, policy=None):
    """The rows that an episode should have, from a plain loop."""
    rng = np.random.default_rng(seed)
    observations, _ = env.reset(seed=seed)
    terminated = set()
    truncated = set()
    rows = []
    while env.agents:
        if policy:
            actions = policy({agent: observations[agent] for agent in env.agents})
        else:
            actions = {
                a: legal_action(env.action_space(a), observations[a], rng) for a in env.agents
            }
        row = (
            {"t": len(rows)}
            | columns_of(env, "obs", observations)
            | columns_of(env, "action", actions)
        )
        observations, rewards, terminations, truncations, _ = env.step(actions)
        row |= columns_of(env, "next_obs", observations)
        terminated |= {agent for agent, flag in terminations.items() if flag}
        truncated |= {agent for agent, flag in truncations.items() if flag}
        for agent in env.possible_agents:
            row[f"reward/{agent}"] = rewards.get(agent, 0)
            row[f"agent_active/{agent}"] = agent in actions
            row[f"agent_terminated/{agent}"] = agent in terminated
            row[f"agent_truncated/{agent}"] = agent in truncated
        row["terminated"] = not env.agents and terminated >= actions.keys()
        row["truncated"] = not env.agents and not row["terminated"]
        rows.append(row)
    return rows


def columns_of(env, root, by_agent):
    columns = {}
    for agent in env.possible_agents:
        space = env.action_space(agent) if root == "action" else env.observation_space(agent)
        zeros = dict.fromkeys(space, 0) if isinstance(space, spaces.Dict) else 0
        columns |= flat(f"{root}/{agent}", by_agent.get(agent, zeros))
    return columns


def returns_in(rows, agents):
    returns = {f"return/{a}": sum(row[f"reward/{a}"] for row in rows) for a in agents}
    return pytest.approx(returns | {"episode_return": sum(returns.values())})


def returns_of(table):
    return table.lazy().select("episode_return", "^return/.*$").collect().to_dicts()


@pytest.mark.parametrize("make", ENVS)
def test_a_recording_has_the_rows_of_a_plain_loop(tmp_path, make):
    plain = make()
    seeds = range(12 if isinstance(plain, Skirmish) else 2)
    expected = [play(plain, seed) for seed in seeds]
    with expstore.record(make(), tmp_path, max_rows=50) as env:
        assert isinstance(env, ParallelEnv)
        for seed in seeds:
            play(env, seed)
    store = expstore.open(tmp_path)
    assert_same_rows(stored_rows(store), [row for rows in expected for row in rows])
    episodes = store.episodes().collect()
    assert returns_of(episodes) == [returns_in(rows, plain.possible_agents) for rows in expected]
    assert episodes["reset_seed"].to_list() == list(seeds)
    assert set(episodes["env_id"]) == {plain.metadata["name"].replace(" ", "_")}
    if isinstance(plain, Skirmish):
        assert set(episodes["outcome"]) == {"terminated", "truncated"}
    assert expstore.audit(store).is_empty()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo", "ignore:The old environment creation")
@pytest.mark.parametrize("make", ENVS)
def test_the_recorder_passes_pettingzoos_own_test(tmp_path, make):
    from pettingzoo.test import parallel_api_test

    with expstore.record(make(), tmp_path) as env:
        parallel_api_test(env, num_cycles=30)
    assert len(expstore.open(tmp_path))


def test_pettingzoos_wrappers_take_the_recorder(tmp_path):
    rng = np.random.default_rng(0)
    env = parallel_to_aec(expstore.record(Skirmish(), tmp_path))
    env.reset(seed=0)
    for agent in env.agent_iter():
        obs, _, terminated, truncated, _ = env.last()
        env.step(
            None if terminated or truncated else legal_action(env.action_space(agent), obs, rng)
        )
    env.close()
    [outcome] = expstore.open(tmp_path).episodes().collect()["outcome"]
    assert outcome != "unfinished"


def test_returns_are_the_same_without_steps_and_in_an_evaluation(tmp_path):
    expected = [
        returns_in(play(Skirmish(), n, first_legal), Skirmish().possible_agents) for n in range(3)
    ]
    with expstore.record(Skirmish(), tmp_path / "store", keep_steps=False) as env:
        for seed in range(3):
            play(env, seed, first_legal)
    rows = expstore.evaluate(first_legal, Skirmish, tmp_path / "store", name="first", episodes=3)
    assert returns_of(rows) == expected
    assert expstore.summarize(rows)["return/scout"].item() == rows["return/scout"].mean()
    expstore.export_data(expstore.open(tmp_path / "store"), tmp_path / "copy", format="expstore")
    for store in map(expstore.open, (tmp_path / "store", tmp_path / "copy")):
        assert returns_of(store.episodes()) == returns_of(store.evals()) == returns_of(rows)
        assert not len(store)


def test_collect_gives_the_policy_the_agents_that_may_act(tmp_path):
    def policy(observations):
        return expstore.Act(first_legal(observations), value=dict.fromkeys(observations, 0.5))

    dataset = expstore.collect(Skirmish, tmp_path, policy=policy, episodes=3, seed=0)
    seeds = dataset.episodes().collect()["reset_seed"]
    expected = [row for seed in seeds for row in play(Skirmish(), seed, first_legal)]
    for row in expected:
        row |= {f"value/{a}": row[f"agent_active/{a}"] / 2 for a in Skirmish().possible_agents}
    assert_same_rows(stored_rows(dataset), expected)
    assert "value" in dataset.ring().sample(1)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_random_collection_heeds_masks_and_follows_from_its_seed(tmp_path, workers):
    make = partial(Skirmish, [0, 1, 2])
    first = expstore.collect(make, tmp_path / "first", episodes=6, seed=1)
    # This one is made anew for each episode.
    again = expstore.collect(
        lambda seed: make(), tmp_path / "again", episodes=6, seed=1, workers=workers
    )
    assert again.fingerprint() == first.fingerprint()
    assert first.steps().collect()["action/1"].n_unique() == 4
    assert expstore.audit(first, replay=True, env=make).is_empty()
    assert set(expstore.audit(first, replay=True, env=partial(make, limit=4))["check"]) == {
        "replay"
    }


def test_a_policy_with_state_observes_dicts_and_the_horizon(tmp_path):
    class Observing:
        def __call__(self, observations):
            return first_legal(observations)

        def observe(self, rewards, terminations, truncations):
            seen.append((sorted(rewards), terminations, truncations))

    seen = []
    rows = expstore.evaluate(Observing(), Skirmish, tmp_path, name="cut", episodes=1, horizon=1)
    assert rows["outcome"].to_list() == ["truncated"]
    agents = ["guard", "scout"]
    assert seen == [(agents, dict.fromkeys(agents, False), dict.fromkeys(agents, True))]


def test_the_commands_take_a_function(tmp_path):
    env = "tests.support.games:Skirmish"
    run("collect", env, tmp_path / "store", "--episodes", 3)
    run("eval", env, tmp_path / "store", "--name", "random", "--episodes", 2)
    assert "reward/guard" in run("info", tmp_path / "store").stdout
    assert len(expstore.open(tmp_path / "store").evals().collect()["return/scout"]) == 2


def test_a_collection_resumes(tmp_path):
    whole = expstore.collect(Skirmish, tmp_path / "whole", episodes=4, seed=0)
    expstore.collect(Skirmish, tmp_path / "cut", episodes=2, seed=0)
    expstore.collect(Skirmish, tmp_path / "cut", episodes=4, seed=0, resume=True)
    assert expstore.open(tmp_path / "cut").fingerprint() == whole.fingerprint()


def test_infos_and_annotations_are_kept_by_agent(tmp_path):
    with expstore.record(Skirmish([7, 8, 9]), tmp_path, infos=True) as env:
        observations, _ = env.reset(seed=0)
        env.annotate(logits={7: np.ones(2), 8: np.ones(4)}, note={"by": "hand"})
        with pytest.raises(SchemaError, match="recorder writes 'agent_active'"):
            env.annotate(agent_active={7: False})
        env.step({7: np.float32([1, 1]), 8: observations[8]["action_mask"].argmax()})
    [row] = stored_rows(expstore.open(tmp_path))
    assert (row["info/7/age"], row["logits/8"].shape, row["note/by"]) == (1, (4,), "hand")


def test_an_operator_judges_the_episode_of_all_agents(tmp_path):
    with expstore.record(Skirmish(), tmp_path) as env:
        play(env, 0)
        env.discard_episode()
        rows = play(env, 1)
        env.flush()
        env.tag_episode(won=True)
    episodes = expstore.open(tmp_path).episodes().collect()
    assert episodes.select("reset_seed", "won").rows() == [(1, True)]
    assert returns_of(episodes) == [returns_in(rows, env.possible_agents)]


def test_a_bad_action_is_refused_before_the_env_moves(tmp_path):
    with expstore.record(Skirmish(), tmp_path) as env:
        with pytest.raises(UsageError, match="call reset"):
            env.step({})
        observations, _ = env.reset(seed=0)
        with pytest.raises(SchemaError, match="action/scout"):
            env.step(first_legal(observations) | {"scout": np.ones(3)})
        with pytest.raises(ArgumentError, match=r"action for each of \['scout', 'guard'\]"):
            env.step([1, 2])
        assert env.step(first_legal(observations))[4]["scout"] == {"age": 1}
    assert len(expstore.open(tmp_path)) == 1


class Sloppy(ParallelEnv):
    """It goes on listing and observing an agent that has ended, and has spaces of every sort."""

    possible_agents = agents = ("early", "late")
    observed = spaces.Dict(
        text=spaces.Text(3),
        pair=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
        items=spaces.Sequence(spaces.Discrete(3)),
        stack=spaces.Sequence(spaces.Dict(x=spaces.Box(0, 1, (2,))), stack=True),
        graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
        seed=0,
    )

    def observation_space(self, agent):
        return self.observed

    def action_space(self, agent):
        return spaces.Text(3)

    def reset(self, seed=None, options=None):
        self.t = 0
        return {agent: self.observed.sample() for agent in self.agents}, {}

    def step(self, actions):
        self.t += 1
        observations = {agent: self.observed.sample() for agent in self.agents}
        rewards = {"late": np.array([1.0, 2.0])}
        return observations, rewards, {"early": self.t >= 1}, {"late": self.t == 3}, {}


def test_an_agent_that_has_ended_has_empty_values_whatever_the_env_lists(tmp_path):
    with expstore.record(Sloppy(), tmp_path) as env:
        env.reset()
        for _ in range(3):
            env.step({"early": "e", "late": "l"})
    steps = expstore.open(tmp_path).steps().collect()
    assert steps["action/early"].to_list() == ["e", "", ""]
    assert steps["agent_active/early"].to_list() == [True, False, False]
    assert steps["truncated"].to_list() == [False, False, True]
    assert steps["reward/early"].to_list() == [[0, 0]] * 3
    assert [len(text) > 0 for text in steps["obs/early/text"]] == [True, True, False]
    for name in ("items", "stack/x", "graph/nodes", "graph/edges"):
        assert steps[f"obs/early/{name}"].to_list()[2] == []


def without_possible_agents():
    env = Skirmish()
    del env.possible_agents
    return env


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (without_possible_agents, "does not list its possible_agents; set that"),
        (partial(Skirmish, [1, "1", 2]), "same as text; wrap the env to rename"),
        (partial(Skirmish, ["a", "a/b", "c"]), "cannot name columns.*rename"),
        (partial(Skirmish, ["", "b", "c"]), "cannot name columns.*rename"),
    ],
)
def test_agents_that_cannot_share_a_store_are_refused(tmp_path, make, message):
    with pytest.raises(UnsupportedError, match=message):
        expstore.record(make(), tmp_path / "store")
    with pytest.raises(UnsupportedError, match=message):
        expstore.collect(make, tmp_path / "store", episodes=1)
    assert not (tmp_path / "store").exists()


def test_jobs_refuse_turns_and_batches_of_envs(tmp_path):
    store = tmp_path / "store"
    with pytest.raises(ArgumentError, match="use workers"):
        expstore.collect(Skirmish, store, episodes=1, num_envs=2)
    with pytest.raises(ArgumentError, match="use workers"):
        expstore.evaluate(None, Skirmish, store, name="a", episodes=1, num_envs=1)
    with pytest.raises(ArgumentError, match="parallel PettingZoo env"):
        expstore.collect(Relay, store, episodes=1)
    assert not store.exists()


class Outlived(Skirmish):
    """The scout dies in one episode of twenty, so that its zeros are rare enough to stand out."""

    def reset(self, seed=None, options=None):
        result = super().reset(seed, options)
        self._deaths["scout"] = 5 if seed % 20 == 0 else 99
        return result


def test_the_audit_passes_over_absent_agents_and_not_over_their_faults(tmp_path):
    store = expstore.collect(Outlived, tmp_path, episodes=40, seed=0)
    assert expstore.audit(store).is_empty()
    spoilt = store.with_columns(pl.col("action/guard") + 4, pl.col("^reward/.*$") * 0)
    assert set(expstore.audit(spoilt).select("check", "column").rows()) == {
        ("out_of_space", "action/guard"),
        *(("constant", f"reward/{agent}") for agent in Skirmish().possible_agents),
    }


@pytest.mark.parametrize("format", ["parquet", "d4rl", "npz", "rllib"])
def test_an_export_comes_back_with_each_agents_return(tmp_path, format):
    store = expstore.collect(Skirmish, tmp_path / "store", episodes=3, seed=0)
    expstore.export_data(store, tmp_path / "export", format=format)
    expstore.import_data(tmp_path / "export", tmp_path / "back")
    assert returns_of(expstore.open(tmp_path / "back").episodes()) == returns_of(store.episodes())


def test_minari_is_refused_for_its_one_reward(tmp_path):
    store = expstore.collect(Skirmish, tmp_path / "store", episodes=1)
    with pytest.raises(SchemaError, match=r"one reward a step.*export to d4rl or Parquet"):
        expstore.export_data(store, tmp_path / "game-v0", format="minari")
    assert not (tmp_path / "game-v0").exists()


@pytest.mark.slow
def test_report_and_show_draw_each_agent(tmp_path):
    store = tmp_path / "store"
    assert "reward/latecomer" in expstore.report(expstore.collect(Skirmish, store, episodes=5))
    run("show", store, "--output", tmp_path / "episode.png")
    assert (tmp_path / "episode.png").stat().st_size
