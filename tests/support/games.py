"""Envs of several agents: small ones on PettingZoo's base classes, and PettingZoo's own."""

from typing import ClassVar

import numpy as np
import pettingzoo
from gymnasium import spaces
from pettingzoo.utils import AgentSelector

from expstore.schema.nesting import leaves, name_of

# No zero is inside any of these bounds, so an audit could mistake an absent agent for a fault.
SCOUT = spaces.Box(5, 50, (3,), np.float32), spaces.Box(1, 2, (2,), np.float32)
GUARD = (
    spaces.Dict(observation=spaces.Discrete(99, start=1), action_mask=spaces.MultiBinary(4)),
    spaces.Discrete(4),
)
LATECOMER = spaces.Box(5, 50, (5,), np.float32), spaces.Discrete(3, start=1)


class Skirmish(pettingzoo.ParallelEnv):
    """The scout dies early, the third agent joins late, and the others die or run out of time."""

    metadata: ClassVar = {"name": "skirmish v1"}
    render_mode = None

    def __init__(self, ids=("scout", "guard", "latecomer"), limit=12):
        self.possible_agents = list(ids)
        self._spaces = dict(zip(ids, (SCOUT, GUARD, LATECOMER), strict=True))
        self._limit = limit
        self._rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return self._spaces[agent][0]

    def action_space(self, agent):
        return self._spaces[agent][1]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        scout, guard, latecomer = self.possible_agents
        self.agents = [scout, guard]
        self._t = 0
        deaths = self._rng.integers([2, 7, 7], [7, 16, 16]).tolist()
        self._deaths = dict(zip(self.possible_agents, deaths, strict=True))
        self._places = {
            scout: self._rng.uniform(20, 30, 3),
            latecomer: self._rng.uniform(20, 30, 5),
        }
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions):
        guard, latecomer = self.possible_agents[1:]
        if guard in self.agents and not self._mask[actions[guard]]:
            raise ValueError("the mask forbids this action")
        self._t += 1
        rewards = {a: float(np.sum(actions[a]) + self._rng.normal()) for a in self.agents}
        if self._t == 3:
            self.agents.append(latecomer)
            rewards[latecomer] = 0
        observations = self._observations()
        terminations = {agent: self._t == self._deaths[agent] for agent in self.agents}
        truncations = dict.fromkeys(self.agents, self._t == self._limit)
        infos = {agent: {"age": self._t} for agent in self.agents}
        self.agents = [a for a in self.agents if not (terminations[a] or truncations[a])]
        return observations, rewards, terminations, truncations, infos

    def _observations(self):
        self._mask = self._rng.permutation(np.int8([1, 1, 0, 0]))
        seen = {self.possible_agents[1]: {"observation": self._t + 1, "action_mask": self._mask}}
        for agent, place in self._places.items():
            place += self._rng.normal(0, 0.01, len(place))
            seen[agent] = place.astype(np.float32)
        return {agent: seen[agent] for agent in self.agents}


class Relay(pettingzoo.AECEnv):
    """Three agents take turns, and drop out one by one. Each look at the game has new noise.

    A move rewards every agent that has moved, or every agent if the game is `generous`.
    """

    metadata: ClassVar = {"name": "relay"}
    render_mode = None

    def __init__(self, ids=("a", "b", "c"), generous=False):
        self.possible_agents = list(ids)
        self._generous = generous
        self._spaces = spaces.Box(0, 99, (2,), np.float64), spaces.Discrete(3)
        self._rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return self._spaces[0]

    def action_space(self, agent):
        return self._spaces[1]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents = self.possible_agents[:]
        self._moves = dict.fromkeys(self.agents, 0)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self._selector = AgentSelector(self.possible_agents)
        self.agent_selection = self._selector.reset()

    def observe(self, agent):
        return np.array([sum(self._moves.values()), self._rng.random()])

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            self._select_next()
            return
        self._moves[agent] += 1
        self._cumulative_rewards[agent] = 0
        self.rewards = {
            a: int(action + 1) * (self._generous or self._moves[a] > 0) for a in self.agents
        }
        self._accumulate_rewards()
        self.infos[agent] = {"moves": self._moves[agent]}
        self.terminations[agent] = bool(self._rng.random() < 0.15)
        self.truncations[agent] = self._moves[agent] == 6
        self._select_next()

    def _select_next(self):
        self.agent_selection = self._selector.next()
        while self.agents and self.agent_selection not in self.agents:
            self.agent_selection = self._selector.next()

    def render(self):
        return "relay"

    def close(self):
        pass


def made(kind, name, **options):
    """One of PettingZoo's own envs."""
    return pettingzoo.make(kind, name, **options)


def legal_action(space, obs, rng):
    """A random action that the observation's mask allows."""
    if isinstance(obs, dict):
        return int(rng.choice(np.flatnonzero(obs["action_mask"])))
    if isinstance(space, spaces.Discrete):
        return int(space.start + rng.integers(space.n))
    return rng.uniform(space.low, space.high).astype(space.dtype)


def flat(root, value):
    """A copy of each array in an observation or an action, by the name of its column."""
    if isinstance(value, dict):
        return {f"{root}/{key}": np.array(part) for key, part in value.items()}
    return {root: np.array(value)}


def stored_rows(dataset):
    """Each step of a dataset as a dict of flat columns."""
    columns = {name_of(path): values for path, values in leaves(dataset.read())}
    return [{name: values[n] for name, values in columns.items()} for n in range(len(dataset))]


def assert_same_rows(stored, expected):
    assert len(stored) == len(expected)
    for row, wanted in zip(stored, expected, strict=True):
        assert row.keys() - {"episode", "has_next"} == wanted.keys()
        for name, value in wanted.items():
            assert np.all(row[name] == value), (name, row["episode"], row["t"])
