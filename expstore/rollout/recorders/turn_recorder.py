"""The recorder of a game whose agents take turns."""

import uuid
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from expstore.errors import ArgumentError, SchemaError, UsageError
from expstore.rollout.recorders.notes import Start, apply_notes, end_of
from expstore.rollout.recorders.packing import Packed
from expstore.rollout.recorders.recording import Recording
from expstore.rollout.recorders.step_columns import Extras
from expstore.rollout.recorders.tape import Judgement
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.support.clock import now
from expstore.support.notices import listed, warn
from expstore.writer.pipeline.live import LivePipeline

_OWN_TAGS = ("agent", "game", "initial_reward")


@dataclass
class Move:
    """The first half of a step. What it led to is known only at its agent's next turn."""

    obs: Packed
    action: Packed
    start: Start | None
    annotations: Extras


class TurnRecorder(Recording):
    """Records an episode for each agent of a game. Its caller steps the env, and says what it saw.

    An agent's *lane* is its position in `names`. `env` gives the spaces that they all share.
    """

    def __init__(
        self, env: gym.Env[Any, Any], names: list[str], pipeline: LivePipeline, infos: bool
    ) -> None:
        spaces = env.observation_space, env.action_space
        super().__init__(pipeline, env.spec, spaces, None, infos, turns=len(names))
        self.env = env
        self._names = names
        # This has the start of each lane that has not yet moved in this game.
        self._starts: dict[int, Start] = {}
        self._unfinished: set[int] = set()
        self._has_warned = False
        # An operator judges the game of the last move. These are its lanes that have steps, and the
        # judgements that wait for a lane's first step, which are None once that game is over.
        self._stepped: set[int] = set()
        self._waiting: dict[int, list[Judgement]] | None = {}
        self._has_moved = False
        self.moves: dict[int, Move] = {}

    def set_tags(self, /, **tags: Any) -> None:
        check_tags(tags)
        super().set_tags(**tags)

    def end_game(self) -> None:
        """Leave the open episodes unfinished, and without the moves that have no outcome yet."""
        self._check_open()
        self._is_running = False
        if self._unfinished:
            self._tape.leave_unfinished(self._unfinished)
        self._unfinished = set()
        self.moves = {}
        if self._has_moved:
            self._waiting = None

    def start_game(self, seed: Any) -> None:
        # Unlike a count or an episode's id, this stays unique when stores are merged.
        facts = self._facts_for(seed) | {"game": str(uuid.uuid4())}
        self._starts = {n: (now(), facts | {"agent": name}) for n, name in enumerate(self._names)}
        self._is_running = True

    @property
    def is_running(self) -> bool:
        return self._is_running

    def start_turn(self) -> None:
        """Raise if no turn can be recorded now, as after a failure in the background."""
        if not self._is_running:
            self._refuse_step("the game has not begun")
        tape = self._tape
        if len(tape.items) >= tape.limit or self._background.failure is not None:
            tape.hand_over()

    def pack_obs(self, obs: Any) -> Packed:
        return self._columns.pack_obs(obs)

    def pack_action(self, action: Any) -> Packed:
        return self._columns.pack_action(action)

    def add_move(self, lane: int, obs: Packed, action: Packed) -> None:
        if self._waiting is None:
            self._stepped = set()
            self._waiting = {}
        self._has_moved = True
        annotations = self._annotations[0] if self._annotations else {}
        self.moves[lane] = Move(obs, action, self._starts.pop(lane, None), annotations)
        self._annotations = None

    def pass_turn(self) -> None:
        """The last turn of an agent that has ended is no step, and so takes no annotations."""
        self._annotations = None

    def add_outcome(
        self, lane: int, obs: Packed, reward: Any, terminated: bool, truncated: bool, info: Any
    ) -> None:
        """Make a step of the lane's last move, if it has one, and of what its agent sees now.

        An agent that has ended may see None. Its step then repeats its last observation.
        """
        move = self.moves.get(lane)
        if move is None:
            if lane in self._starts and np.any(reward):
                self._add_initial_reward(lane, reward, has_ended=terminated or truncated)
            return
        tape = self._tape
        columns = self._columns
        packed_reward = columns.pack_reward(reward)
        [infos] = columns.pack_infos([info]) if self._keeps_infos else [{}]
        end = end_of(terminated, truncated, info)
        note = move.start, end, infos | move.annotations
        next_obs = move.obs if obs is None else obs
        del self.moves[lane]
        self._unfinished.add(lane)
        tape.items += (move.obs, move.action, packed_reward, next_obs, (lane, note))
        if end:
            self._unfinished.remove(lane)
        self._stepped.add(lane)
        for judgement in self._waiting.pop(lane, ()) if self._waiting else ():
            tape.judge(lane, judgement)
        columns.raise_refusal()

    def _judge(self, given_lane: Any, judgement: Judgement) -> None:
        self._check_open()
        check_tags(judgement or {})
        if given_lane is not None and str(given_lane) not in self._names:
            raise ArgumentError(
                f"lane must be one of the agents {listed(self._names)}, or None for all of them; "
                f"got {given_lane!r}"
            )
        if not (self._has_moved or self._is_running):
            raise UsageError("no game has begun; set_tags() tags the games that are to come")
        for lane, name in enumerate(self._names):
            if given_lane is not None and name != str(given_lane):
                continue
            if lane in self._stepped:
                self._tape.judge(lane, judgement)
            elif self._waiting is not None:
                self._waiting.setdefault(lane, []).append(judgement)

    def _add_initial_reward(self, lane: int, reward: Any, *, has_ended: bool) -> None:
        """What an agent gathers before its first action belongs to no step, so it is a tag."""
        if np.size(reward) == 1 and not has_ended:
            started_at, facts = self._starts[lane]
            self._starts[lane] = started_at, facts | {"initial_reward": float(np.sum(reward))}
        elif not self._has_warned:
            self._has_warned = True
            warn(
                f"the reward {reward} that {self._names[lane]!r} got before any action of its own "
                "is not stored; that takes a number, and an agent that goes on to act"
            )

    def _apply_notes(self, block: Block, notes: list[Any]) -> tuple[Block, Array]:
        apply_notes(block, [note for _, note in notes], self._columns)
        return block, np.array([lane for lane, _ in notes])


def check_tags(tags: Any) -> None:
    if taken := [name for name in _OWN_TAGS if name in tags]:
        raise SchemaError(
            f"the recorder of an AEC env sets the tag {taken[0]!r}; give yours another name"
        )
