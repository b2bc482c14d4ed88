"""The recorder of a single env."""

from typing import Any, SupportsFloat, SupportsIndex

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from expstore.rollout.recorders.notes import Note, Start, apply_notes, end_of
from expstore.rollout.recorders.packing import Packed
from expstore.rollout.recorders.recording import Recording
from expstore.rollout.recorders.seeds import takes_seeds
from expstore.rollout.recorders.tape import Judgement
from expstore.schema.block import Block
from expstore.schema.streams import NewIds
from expstore.support.clock import now
from expstore.support.notices import warn
from expstore.writer.pipeline.live import LivePipeline


class Recorder(Recording, gym.Wrapper[Any, Any, Any, Any]):
    """The wrapper from `expstore.record`. It stores each step, and changes nothing it passes on."""

    def __init__(
        self,
        env: gym.Env[Any, Any],
        pipeline: LivePipeline,
        *,
        infos: bool = False,
        new_ids: NewIds | None = None,
    ) -> None:
        gym.Wrapper.__init__(self, env)
        spaces = env.observation_space, env.action_space
        Recording.__init__(self, pipeline, env.spec, spaces, None, infos, new_ids)
        self._obs: Packed = None
        self._start: Start | None = None
        self._is_in_episode = False
        self._was_judged_before_stepping = False

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The wrapped env's spec, so that `gym.make(recorder.spec)` makes it again."""
        spec: EnvSpec | None = self.env.spec
        return spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode. One that has not ended is left unfinished.

        Args:
            seed: As in `gymnasium.Env.reset`. It is stored as the episode's `reset_seed`.
            options: As in `gymnasium.Env.reset`.

        Returns:
            The env's observation and info.

        Raises:
            UsageError: The recorder is closed.
        """
        self._check_open()
        # Asking the env goes through all of its wrappers, and most resets have no seed.
        is_seeded = seed is not None and takes_seeds(self.env)
        facts = self._facts_for(seed) if is_seeded else self._facts
        if self._is_in_episode:
            self._tape.leave_unfinished([0])
        self._is_running = self._is_in_episode = False
        result: tuple[Any, dict[str, Any]] = self.env.reset(seed=seed, options=options)
        self._obs = self._columns.pack_obs(result[0])
        self._start = now(), facts
        self._is_running = self._is_in_episode = True
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env, and record the transition.

        Args:
            action: If it does not fit its column, `SchemaError` is raised before the env moves.

        Returns:
            The env's observation, reward, terminated, truncated and info.

        Raises:
            SchemaError: An info that has a codec is no picture. The step is stored without it.
            UsageError: No episode is running, or the recorder is closed.
            StorageError: An upload failed in the background. The env has not moved.
        """
        if not self._is_running:
            self._refuse_step("the episode has ended, or has not begun")
        tape = self._tape
        columns = self._columns
        if len(tape.items) >= tape.limit or self._background.failure is not None:
            tape.hand_over()
        packed_action = columns.pack_action(action)

        # If this step is not stored, the next must not be joined to the one before it.
        self._is_running = False
        result: tuple[Any, SupportsFloat, bool, bool, dict[str, Any]] = self.env.step(action)
        obs, reward, terminated, truncated, info = result
        next_obs = columns.pack_obs(obs)
        note = None
        is_done = terminated or truncated
        if is_done or self._start or self._annotations or self._keeps_infos:
            note = self._note(terminated, truncated, info)
        tape.items += (self._obs, packed_action, columns.pack_reward(reward), next_obs, note)
        self._obs = next_obs
        self._is_running = self._is_in_episode = not is_done
        if note:
            columns.raise_refusal()
        return result

    def _judge(self, given_lane: SupportsIndex | None, judgement: Judgement) -> None:
        super()._judge(given_lane, judgement)
        # A loop that tags after each reset is right the first time, and then one episode behind.
        if not self._tape.has_stepped(0):
            self._was_judged_before_stepping = True
        elif self._start and self._was_judged_before_stepping:
            self._was_judged_before_stepping = False
            warn(
                "until its first step after a reset, a recorder means the episode that has just "
                "ended; to tag the one that is to come, call set_tags() before reset()"
            )

    def _note(self, terminated: bool, truncated: bool, info: Any) -> Note:
        end = end_of(terminated, truncated, info)
        extras = None
        if self._keeps_infos:
            [extras] = self._columns.pack_infos([info])
        if self._annotations:
            extras = (extras or {}) | self._annotations[0]
            self._annotations = None
        start, self._start = self._start, None
        return start, end, extras

    def _apply_notes(self, block: Block, notes: list[Any]) -> tuple[Block, int]:
        apply_notes(block, notes, self._columns)
        return block, 0
