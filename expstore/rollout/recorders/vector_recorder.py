"""The recorder of a vector env, which stores the same true transitions in every autoreset mode."""

from itertools import chain, compress
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from expstore.errors import ArgumentError, UnsupportedError
from expstore.rollout.recorders.infos import info_of_lane, scalars_of
from expstore.rollout.recorders.packing import Packed
from expstore.rollout.recorders.recording import Facts, Recording
from expstore.rollout.recorders.seeds import IGNORES_SEEDS
from expstore.rollout.recorders.step_columns import Extras
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.episodes import END_FACTS, ENDED_AT, START_FACTS, STARTED_AT
from expstore.support.clock import now
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.spaces import spec_of


class _Start(NamedTuple):
    """Episodes that started together."""

    lanes: bytes
    time: int
    facts: Facts


class _Note(NamedTuple):
    """The note for one step of every lane. Its masks are bytes, with one for each lane."""

    starts: list[_Start]  # These came after the step before.
    resetting: bytes  # These lanes only reset in this step, and made no transition.
    terminated: bytes
    truncated: bytes
    time: int
    end_facts: dict[int, Facts] | None
    extras: list[Extras] | None


class VectorRecorder(Recording, VectorWrapper):
    """The wrapper from `expstore.record`. It stores each step, and changes nothing it passes on."""

    def __init__(
        self, env: VectorEnv[Any, Any, Any], pipeline: LivePipeline, *, infos: bool = False
    ) -> None:
        VectorWrapper.__init__(self, env)
        self._mode = autoreset_mode(env)
        self._lanes = env.num_envs
        spaces = env.single_observation_space, env.single_action_space
        Recording.__init__(self, pipeline, spec_of(env), spaces, env.num_envs, infos)
        self._obs: Packed = None
        self._starts: list[_Start] = []
        self._no_lanes = bytes(env.num_envs)
        # The lanes whose episode has ended, and which have not been reset since.
        self._ended = self._no_lanes
        self._is_in_episodes = False
        # A native vector env has no envs inside it, and steps all its lanes at once.
        self._is_native = not isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._ignores_seeds = env.metadata.get(IGNORES_SEEDS, self._is_native)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start episodes. Those that have not ended are left unfinished.

        Args:
            seed: As in `VectorEnv.reset`: an integer, or a list with one for each env.
            options: As in `VectorEnv.reset`. Its `reset_mask`, of shape `[num_envs]`, picks envs.

        Returns:
            The env's observations and infos.

        Raises:
            ArgumentError: The mask has the wrong shape.
            UsageError: The mask leaves out an env that was never reset, or the recorder is closed.
        """
        self._check_open()
        # The mask is read first, because vector envs take the mask out of the options.
        mask = np.array((options or {}).get("reset_mask", [True] * self._lanes), bool)
        if mask.shape != (self._lanes,):
            raise ArgumentError(f"reset_mask must have shape ({self._lanes},), got {mask.shape}")
        if not self._is_running and not mask.all():
            self._refuse_step("some envs have not begun an episode")
        seeds = self._seeds_of_lanes(seed)
        was_running, self._is_running = self._is_running, False
        result: tuple[Any, dict[str, Any]] = self.env.reset(seed=seed, options=options)
        before = self._obs
        self._obs = self._columns.pack_obs(result[0])
        if self._is_native and self._columns.obs and not mask.all():
            # Some native envs ignore the mask, and reset every lane.
            mask |= self._columns.obs.differs(before, self._obs)
        interrupted = mask & ~np.frombuffer(self._ended, bool) if was_running else mask
        if self._is_in_episodes and interrupted.any():
            self._tape.leave_unfinished(np.flatnonzero(interrupted).tolist())

        self._starts.append(_Start(mask.tobytes(), now(), self._facts))
        for lane, lane_seed in compress(enumerate(seeds), mask):
            only = np.arange(self._lanes) == lane
            self._starts.append(_Start(only.tobytes(), now(), self._facts_for(lane_seed)))
        self._ended = (np.frombuffer(self._ended, bool) & ~mask).tobytes()
        self._is_running = self._is_in_episodes = True
        return result

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every env, and record the true transitions among them.

        Args:
            actions: One for each env. If they do not fit, `SchemaError` is raised before any moves.

        Returns:
            The env's observations, rewards, terminated, truncated and infos.

        Raises:
            SchemaError: An info that has a codec is no picture. The step is stored without it.
            UsageError: An env needs a reset, or the recorder is closed.
            StorageError: An upload failed in the background. No env has moved.
        """
        resetting = self._ended
        if not self._is_running:
            self._refuse_step("the envs have not begun an episode")
        if self._mode is AutoresetMode.DISABLED and resetting != self._no_lanes:
            ended = np.flatnonzero(np.frombuffer(resetting, bool)).tolist()
            self._refuse_step(f"the episodes of envs {ended} have ended, and autoreset is disabled")
        tape = self._tape
        columns = self._columns
        if len(tape.items) >= tape.limit or self._background.failure is not None:
            tape.hand_over()
        packed_actions = columns.pack_action(actions)

        # If this step is not stored, the next must not be joined to the one before it.
        self._is_running = False
        result: tuple[Any, Any, Any, Any, dict[str, Any]] = self.env.step(actions)
        obs, reward, terminated, truncated, infos = result
        terminated = np.asarray(terminated, bool)
        truncated = np.asarray(truncated, bool)
        done = terminated | truncated
        time = now()
        ended = done.tobytes()
        next_obs = final_obs = columns.pack_obs(obs)
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        if is_same_step and columns.obs and ended != self._no_lanes:
            finals = {lane: _final_obs(infos, lane) for lane in np.flatnonzero(done).tolist()}
            final_obs = columns.obs.patched(obs, finals)

        ends = None
        if infos and ended != self._no_lanes:
            ends = {
                lane: scalars_of(self._info(infos, lane, done))
                for lane in np.flatnonzero(done).tolist()
            }
        extras = self._extras(infos, done) if self._keeps_infos or self._annotations else None
        note = _Note(
            self._starts, resetting, terminated.tobytes(), truncated.tobytes(), time, ends, extras
        )
        tape.items += (self._obs, packed_actions, columns.pack_reward(reward), final_obs, note)

        restarted = ended if is_same_step else resetting
        self._starts = [] if restarted == self._no_lanes else [_Start(restarted, time, self._facts)]
        self._obs = next_obs
        self._ended = self._no_lanes if is_same_step else ended
        self._is_running = True
        if extras:
            columns.raise_refusal()
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _seeds_of_lanes(self, seed: Any) -> list[Any]:
        """Each lane's seed. A native env has none, as it may draw all lanes from one generator."""
        if seed is None or self._ignores_seeds:
            return []
        if isinstance(seed, int):
            return [seed + lane for lane in range(self._lanes)]
        if not hasattr(seed, "__len__") or len(seed) != self._lanes:
            raise ArgumentError(f"seed must be an int or a list of {self._lanes}, got {seed!r}")
        return list(seed)

    def _info(self, infos: Any, lane: int, done: Array) -> dict[str, Any]:
        info = info_of_lane(infos, lane, self._lanes)
        if self._mode is AutoresetMode.SAME_STEP and done[lane]:
            # The rest is the reset's info, but for what RecordEpisodeStatistics adds.
            return {"episode": info.get("episode"), **info.get("final_info", {})}
        return info

    def _extras(self, infos: dict[str, Any], done: Array) -> list[Extras]:
        is_step = [self._keeps_infos and not resetting for resetting in self._ended]
        extras = self._columns.pack_infos(
            self._info(infos, lane, done) if is_step[lane] else None for lane in range(self._lanes)
        )
        for lane_extras, annotated in zip(extras, self._annotations or (), strict=False):
            lane_extras |= annotated
        self._annotations = None
        return extras

    def _apply_notes(self, block: Block, notes: list[Any]) -> tuple[Block, Array]:
        # The block has a row for each lane of the first step, then of the second, and so on.
        lanes = self._lanes
        starts, resetting, terminated, truncated, times, ends, extras = zip(*notes, strict=True)
        block.values["terminated"] = _joined(terminated)
        block.values["truncated"] = _joined(truncated)
        done = block.done
        block.put(ENDED_AT, np.repeat(times, lanes)[done], done)
        end_facts = {
            step * lanes + lane: facts
            for step, by_lane in enumerate(ends)
            if by_lane
            for lane, facts in by_lane.items()
        }
        block.put_at(END_FACTS, np.array(list(end_facts.values())), list(end_facts))

        if events := [(step, *start) for step, since in enumerate(starts) for start in since]:
            steps, masks, start_times, facts = zip(*events, strict=True)
            event, lane = np.nonzero(_joined(masks).reshape(-1, lanes))
            # Of several resets before one step, the last counts.
            latest = np.full(block.rows, -1)
            np.maximum.at(latest, np.array(steps)[event] * lanes + lane, event)
            is_start = latest >= 0
            block.put(STARTED_AT, np.array(start_times)[latest[is_start]], is_start)
            block.put(START_FACTS, np.array(facts)[latest[is_start]], is_start)

        by_step = (enumerate(each, step * lanes) for step, each in enumerate(extras) if each)
        self._columns.put_extras(block, chain.from_iterable(by_step))
        is_transition = ~_joined(resetting)
        return block.filter(is_transition), np.flatnonzero(is_transition) % lanes


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """When the env resets its lanes. Raises `UnsupportedError` if it does not say."""
    # The attribute comes first: `metadata` is often one dict, shared by every env of a class.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise UnsupportedError(
            "cannot tell when this vector env resets; set its metadata['autoreset_mode']"
        )
    return AutoresetMode(mode)


def _final_obs(infos: Any, lane: int) -> Any:
    try:
        return infos[lane]["final_obs"] if isinstance(infos, list) else infos["final_obs"][lane]
    except KeyError:
        raise UnsupportedError(
            "this vector env resets in the same step but gives no info['final_obs'], which a "
            "VecEnv calls 'terminal_observation'"
        ) from None


def _joined(masks: tuple[bytes, ...]) -> Array:
    return np.frombuffer(b"".join(masks), bool)
