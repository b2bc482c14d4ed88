"""PettingZoo's AEC envs in `record`, against plain loops."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.utils import OrderEnforcingWrapper, parallel_to_aec

import expstore
from expstore.errors import (
    ArgumentError,
    ExpstoreWarning,
    SchemaError,
    UnsupportedError,
    UsageError,
)
from tests.support.games import (
    Relay,
    Skirmish,
    assert_same_rows,
    flat,
    legal_action,
    made,
    stored_rows,
)


def own(name, **options):
    return pytest.param(partial(made, "aec", name, **options), id=name, marks=pytest.mark.slow)


# With this seed, no agent of a `Relay` drops out in the first two rounds.
CALM = 7
ENVS = [
    pytest.param(Relay, id="relay"),
    pytest.param(partial(Relay, [0, ("team", 1), ""]), id="odd ids"),
    own("classic/tictactoe"),
    own("classic/connect_four"),
    own("classic/rps"),
    own("sisl/pursuit", max_cycles=4),
    own("butterfly/knights_archers_zombies"),
]


def play(env, seed, turns=10**6):
    """The rows that each agent's episode should have, from a plain loop."""
    rng = np.random.default_rng(seed)
    env.reset(seed=seed)
    episodes = {}
    for agent in env.agent_iter(turns):
        obs, reward, terminated, truncated, _ = env.last()
        rows = episodes.setdefault(str(agent), [])
        if rows:
            rows[-1] |= flat("next_obs", obs)
            rows[-1] |= {"reward": reward, "terminated": terminated, "truncated": truncated}
        action = None
        if not (terminated or truncated):
            action = legal_action(env.action_space(agent), obs, rng)
            rows.append({"t": len(rows), "action": action} | flat("obs", obs))
        env.step(action)
    return episodes


def episodes_in(path, *columns):
    return expstore.open(path).episodes().select(*columns).collect().rows()


@pytest.mark.parametrize("make", ENVS)
def test_each_agent_has_the_episode_of_a_plain_loop(tmp_path, make):
    plain = make()
    seeds = range(8 if isinstance(plain, Relay) else 2)
    expected = {(n, agent): rows for n in seeds for agent, rows in play(plain, n).items()}
    with expstore.record(make(), tmp_path, max_rows=50) as env:
        assert isinstance(env, AECEnv)
        # PettingZoo's wrappers need more of an env than a loop does.
        wrapped = OrderEnforcingWrapper(env)
        for seed in seeds:
            play(wrapped, seed)
    store = expstore.open(tmp_path)
    keys = episodes_in(tmp_path, "reset_seed", "agent")
    assert sorted(keys) == sorted(expected)
    assert_same_rows(stored_rows(store), [row for key in keys for row in expected[key]])
    games = set(episodes_in(tmp_path, "reset_seed", "game"))
    assert len(games) == len({game for _, game in games}) == len(seeds)
    assert expstore.audit(store).is_empty()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo", "ignore:The old environment creation")
@pytest.mark.parametrize("make", ENVS)
def test_the_recorder_passes_pettingzoos_own_test(tmp_path, make):
    from pettingzoo.test import api_test

    with expstore.record(make(), tmp_path) as env:
        api_test(env, num_cycles=10)
    assert len(expstore.open(tmp_path))


def test_a_game_is_unique_among_recorders_and_stays_whole_in_a_split(tmp_path):
    for _ in range(2):
        with expstore.record(Relay(), tmp_path) as env:
            for seed in range(5):
                play(env, seed)
    sides = expstore.open(tmp_path).split([0.5, 0.5], by="game")
    players = [n for side in sides for n in side.episodes().collect()["game"].unique_counts()]
    assert players == [3] * 10


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["flush", "reset", "close"])
def test_a_loop_that_stops_at_the_first_flag_loses_no_result(tmp_path, ending):
    with expstore.record(made("aec", "classic/tictactoe"), tmp_path) as env:
        env.reset()
        for square in (0, 3, 1, 4, 2):
            env.step(square)
        getattr(env, ending)()
        if ending == "reset":
            env.flush()
        assert episodes_in(tmp_path, "agent", "episode_length", "episode_return") == [
            ("player_1", 3, 1),
            ("player_2", 2, -1),
        ]


def test_an_abandoned_game_is_not_joined_to_the_next(tmp_path):
    with expstore.record(Relay(), tmp_path) as env:
        play(env, CALM, turns=4)
        whole = play(env, 1)
    # It was b's turn, so its first step is known. Where c's led is not.
    assert episodes_in(tmp_path, "agent", "episode_length", "outcome")[:2] == [
        ("a", 1, "unfinished"),
        ("b", 1, "unfinished"),
    ]
    lengths = [(1, agent, len(rows)) for agent, rows in whole.items()]
    assert episodes_in(tmp_path, "reset_seed", "agent", "episode_length")[2:] == lengths


def test_annotations_go_with_the_action_and_infos_with_its_outcome(tmp_path):
    with expstore.record(Relay(), tmp_path, infos=True) as env:
        env.set_tags(league="junior")
        env.reset(seed=0)
        for turn, _ in enumerate(env.agent_iter()):
            *_, terminated, truncated, _ = env.last(observe=False)
            env.annotate(chosen=turn % 3)
            env.step(None if terminated or truncated else turn % 3)
    steps = expstore.open(tmp_path).steps().collect()
    assert steps["chosen"].to_list() == steps["action"].to_list()
    assert steps["info/moves"].to_list() == (steps["t"] + 1).to_list()
    assert set(episodes_in(tmp_path, "league")) == {("junior",)}


def test_an_agent_that_sees_nothing_once_it_has_ended_repeats_its_observation(tmp_path):
    class Blinding(Relay):
        def observe(self, agent):
            has_ended = self.terminations[agent] or self.truncations[agent]
            return None if has_ended else super().observe(agent)

    with expstore.record(Blinding(), tmp_path) as env:
        play(env, 0)
    ends = [r for r in stored_rows(expstore.open(tmp_path)) if r["terminated"] or r["truncated"]]
    assert [(row["obs"] == row["next_obs"]).all() for row in ends] == [True] * 3


def test_a_reward_before_an_agents_first_action_is_a_tag(tmp_path):
    with expstore.record(Relay(generous=True), tmp_path) as env:
        expected = play(env, 0)
    first, second = (expected[agent][0]["action"] + 1 for agent in "ab")
    assert episodes_in(tmp_path, "initial_reward") == [(None,), (first,), (first + second,)]


def test_the_reward_of_an_agent_that_never_acts_is_reported_once(tmp_path):
    class Knockout(Relay):
        def step(self, action):
            super().step(action)
            self.terminations = dict.fromkeys(self.agents, True)

    with expstore.record(Knockout(generous=True), tmp_path) as env:
        with pytest.warns(ExpstoreWarning, match="that 'b' got before any action") as caught:
            play(env, 0)
        assert len(caught) == 1
    assert episodes_in(tmp_path, "agent", "outcome") == [("a", "terminated")]


def test_a_bad_action_is_refused_before_the_env_moves(tmp_path):
    with expstore.record(Relay(), tmp_path) as env:
        with pytest.raises(UsageError, match="call reset"):
            env.step(0)
        play(env, CALM, turns=3)
        for action in (None, [1, 2]):
            with pytest.raises(SchemaError, match="action"):
                env.step(action)
        assert env.agent_selection == "a"
    with pytest.raises(UsageError, match="closed"):
        env.reset()
    assert episodes_in(tmp_path, "agent", "episode_length") == [("a", 1)]


def test_an_env_that_breaks_does_not_keep_earlier_steps_from_being_committed(tmp_path):
    env = expstore.record(Relay(), tmp_path)
    play(env, CALM, turns=4)
    env.unwrapped.observe = lambda agent: np.zeros(5)
    with pytest.raises(SchemaError, match="obs"):
        env.close()
    env.close()
    assert episodes_in(tmp_path, "agent", "episode_length") == [("a", 1)]


class Lopsided(Relay):
    def action_space(self, agent):
        return spaces.Discrete(4 if agent == "c" else 3)


def test_agents_with_different_spaces_are_refused_unless_no_steps_are_kept(tmp_path):
    for env in (Lopsided(), parallel_to_aec(Skirmish())):
        with pytest.raises(UnsupportedError, match=r"share their columns.*record the parallel env"):
            expstore.record(env, tmp_path / "store")
    assert not (tmp_path / "store").exists()
    with expstore.record(Lopsided(), tmp_path / "store", keep_steps=False) as env:
        expected = play(env, 0)
    returns = [(agent, sum(row["reward"] for row in rows)) for agent, rows in expected.items()]
    assert episodes_in(tmp_path / "store", "agent", "episode_return") == returns


def test_the_recorders_own_tags_are_not_overwritten(tmp_path):
    with pytest.raises(SchemaError, match="sets the tag 'game'; give yours another name"):
        expstore.record(Relay(), tmp_path / "store", tags={"game": "relay"})
    assert not (tmp_path / "store").exists()
    with expstore.record(Relay(), tmp_path) as env, pytest.raises(SchemaError, match="'agent'"):
        env.set_tags(agent="mine")


def test_an_operator_judges_one_player_or_the_whole_game(tmp_path):
    with expstore.record(Relay([0, 1, 2]), tmp_path) as env:
        with pytest.raises(UsageError, match="no game has begun"):
            env.tag_episode(fair=True)
        play(env, 0)
        env.flush()
        env.tag_episode(fair=True)
        env.tag_episode(fair=False, lane=1)
        play(env, 1)
        env.reset()
        env.discard_episode()  # No one has acted since the reset, so this is the game before it.
        play(env, 2)
        env.discard_episode(lane="0")
        with pytest.raises(ArgumentError, match="one of the agents '0', '1', '2'"):
            env.discard_episode(lane=3)
        with pytest.raises(SchemaError, match="sets the tag 'game'"):
            env.tag_episode(game="other")
    assert episodes_in(tmp_path, "reset_seed", "agent", "fair") == [
        *((0, "0", True), (0, "1", False), (0, "2", True)),
        *((2, "1", None), (2, "2", None)),
    ]


def test_a_judgement_early_in_a_game_waits_for_each_players_first_step(tmp_path):
    with expstore.record(Relay(), tmp_path) as env:
        play(env, 0)
        play(env, CALM, turns=1)
        env.tag_episode(opening="sharp")
        env.discard_episode(lane="c")
        for _ in range(5):
            env.step(0)
        # This game is abandoned before its players have steps, and its tag goes with it.
        play(env, 2, turns=1)
        env.tag_episode(opening="lost")
        play(env, 3)
    assert episodes_in(tmp_path, "reset_seed", "opening") == [
        *[(0, None)] * 3,
        *[(CALM, "sharp")] * 2,
        *[(3, None)] * 3,
    ]
