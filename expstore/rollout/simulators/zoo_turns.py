"""PettingZoo's AEC envs, whose agents take turns, and each get an episode of their own."""

from typing import Any

from pettingzoo import AECEnv

from expstore.errors import SchemaError
from expstore.rollout.recorders.packing import Packed
from expstore.rollout.recorders.turn_recorder import TurnRecorder
from expstore.rollout.simulators.zoo import Seats, ZooRecorder
from expstore.writer.pipeline.live import LivePipeline


class AecRecorder(ZooRecorder, AECEnv):  # type: ignore[misc]
    """An AEC env that stores each action, with what its agent finds at its next turn."""

    _recorder: TurnRecorder

    def __init__(self, seats: Seats, recorder: TurnRecorder) -> None:
        super().__init__(seats.env, recorder)
        self._lanes = {agent: lane for lane, agent in enumerate(seats.names)}
        # This holds what the selected agent has observed in this turn, if it has. To observe again
        # would take time, and would give another observation if there is noise in it.
        self._observed: dict[Any, Packed] = {}

    @property
    def _cumulative_rewards(self) -> Any:
        """PettingZoo's wrappers read this from the env that they wrap."""
        return self._wrapped._cumulative_rewards

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Start a game. The episodes of agents that have not ended are left unfinished."""
        try:
            self._add_known_outcomes()
        finally:
            self._recorder.end_game()
        self._observed = {}
        self._wrapped.reset(seed=seed, options=options)
        self._recorder.start_game(seed)

    def observe(self, agent: Any) -> Any:
        obs = self._wrapped.observe(agent)
        self._note(agent, obs)
        return obs

    def last(self, observe: bool = True) -> Any:
        result = self._wrapped.last(observe)
        self._note(self._wrapped.agent_selection, result[0])
        return result

    def step(self, action: Any) -> None:
        """Record the selected agent's previous step, and then let it act."""
        env = self._wrapped
        recorder = self._recorder
        recorder.start_turn()
        if not env.agents:
            env.step(action)  # The game is over, and the env itself says what that means.
            return
        agent = env.agent_selection
        # Each attribute is slow to reach through PettingZoo's wrappers, so none is read twice.
        _, reward, terminated, truncated, info = env.last(observe=False)
        has_ended = terminated or truncated
        obs = self._add_outcome(agent, reward, terminated, truncated, info)
        packed_action = None if has_ended else recorder.pack_action(action)
        env.step(action)
        self._observed = {}
        if has_ended:
            recorder.pass_turn()
        else:
            recorder.add_move(self._lanes[agent], obs, packed_action)

    def flush(self) -> None:
        """Commit every step so far. While a game goes on, each agent's last action still waits."""
        if self._recorder.is_running and all(map(self._has_ended, self._wrapped.agents)):
            self._add_known_outcomes()
        super().flush()

    def close(self) -> None:
        """Commit every step, then close the env. If the commit fails, both stay open."""
        try:
            self._add_known_outcomes()
        finally:
            super().close()

    def _note(self, agent: Any, obs: Any) -> None:
        if obs is not None and self._recorder.is_running and agent == self._wrapped.agent_selection:
            self._observed = {agent: self._recorder.pack_obs(obs)}

    def _has_ended(self, agent: Any) -> bool:
        return bool(self._wrapped.terminations[agent] or self._wrapped.truncations[agent])

    def _add_outcome(self, agent: Any, *outcome: Any) -> Packed:
        """Tell the recorder the reward, flags and info, and return the packed observation."""
        env = self._wrapped
        recorder = self._recorder
        if agent not in self._lanes:
            raise SchemaError(f"the agent {agent!r} is unknown; add it to possible_agents")
        if agent in self._observed:
            obs = self._observed[agent]
        elif (seen := env.observe(agent)) is None and self._has_ended(agent):
            obs = None
        else:
            obs = recorder.pack_obs(seen)
        recorder.add_outcome(self._lanes[agent], obs, *outcome)
        return obs

    def _add_known_outcomes(self) -> None:
        """Many a loop stops at the first flag, before the ended agents have had their last turn."""
        env = self._wrapped
        if not self._recorder.is_running:
            return
        for agent in list(env.agents):
            has_moved = self._lanes.get(agent) in self._recorder.moves
            if has_moved and (agent == env.agent_selection or self._has_ended(agent)):
                by_agent = env._cumulative_rewards, env.terminations, env.truncations, env.infos
                self._add_outcome(agent, *(values[agent] for values in by_agent))


def bridge(env: Any) -> Seats:
    return Seats(env)


def record(seats: Seats, pipeline: LivePipeline, infos: bool) -> AecRecorder:
    return AecRecorder(seats, TurnRecorder(seats, list(seats.names.values()), pipeline, infos))
