"""What the recorders of an Env, of a VectorEnv and of a game of turns have in common."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NoReturn, SupportsIndex

from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from expstore.errors import ArgumentError, UsageError
from expstore.rollout.recorders.step_columns import Extras, StepColumns
from expstore.rollout.recorders.tape import Judgement, Tape
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.episodes import checked_tags
from expstore.schema.streams import Key, NewIds
from expstore.support.arguments import whole_number
from expstore.support.notices import warn
from expstore.writer.pipeline.live import LivePipeline

# What an episode's row says that its steps do not: tags, the env, the seed, or the last info.
Facts = dict[str, Any]


class Recording(ABC):
    """The base of the recorders, which each have their own way to reset and to step."""

    env: Any

    def __init__(
        self,
        pipeline: LivePipeline,
        spec: EnvSpec | None,
        spaces: tuple[Space[Any], Space[Any]],
        lanes: int | None,
        infos: bool,
        new_ids: NewIds | None = None,
        turns: int = 1,  # Without `lanes`, so many lanes may take turns to give one row each.
    ) -> None:
        self._pipeline = pipeline
        self._background = pipeline.background
        self._columns = StepColumns(pipeline, spec, spaces, lanes)
        self._lane_count = lanes or turns
        self._tape = Tape(pipeline, self._columns, self._apply_notes, new_ids, self._lane_count)
        self._keeps_infos = infos and pipeline.keep_steps
        self._annotations: list[Extras] | None = None
        self._is_running = self._is_closed = False
        # Every episode that starts with this dict shares it, so it is replaced and never changed.
        self._facts: Facts = {
            **pipeline.options.tags,
            "env_id": spec and spec.id,
            "_env": self._columns.env_key,
        }

    @abstractmethod
    def _apply_notes(self, block: Block, notes: list[Any]) -> tuple[Block, Key | Array]:
        """Add to the block what its steps' notes say, and return it with each row's stream."""

    def annotate(self, /, **columns: Any) -> None:
        """Add columns to the next step. They are null in steps that are not annotated.

        Args:
            **columns: A value for each column; for a vector env, one for each of its envs.

        Raises:
            SchemaError: A value does not fit its column, or a name is reserved.
        """
        self._check_open()
        packed = self._columns.pack_annotations(columns)
        earlier = self._annotations or [{} for _ in packed]
        self._annotations = list(map(operator.or_, earlier, packed))

    def set_tags(self, /, **tags: Any) -> None:
        """Set tags for the episodes that start from now on.

        Args:
            **tags: A string, number or bool for each tag. None removes a tag.

        Raises:
            SchemaError: A name is reserved, or a value is not a scalar.
        """
        self._check_open()
        self._facts = self._facts | checked_tags(tags)

    def tag_episode(
        self,
        tags: Mapping[str, Any] | None = None,
        /,
        *,
        lane: SupportsIndex | None = None,
        **more: Any,
    ) -> None:
        """Set tags of the episode that is under way or has just ended.

        That is the episode of the lane's last recorded step, even after a reset. The tags are
        durable with the next flush, and take the place of any that it started with.

        Args:
            tags: A string, number or bool for each tag. None removes a tag.
            lane: The number of the env, if there are several.
            **more: More tags.

        Raises:
            SchemaError: A name is reserved, or a value is not a scalar.
            ArgumentError: There is no such lane, or there are several and none is named.
            UsageError: No episode has begun, or the recorder is closed.
            StorageError: An earlier commit failed. This call then has no effect, so make it again.
        """
        self._judge(lane, checked_tags(tags) | checked_tags(more))

    def discard_episode(self, *, lane: SupportsIndex | None = None) -> None:
        """Drop the episode that `tag_episode` would tag, with any further steps of it.

        Steps that were already committed are deleted with the next flush. The env is not reset.

        Args:
            lane: The number of the env, if there are several.

        Raises:
            ArgumentError: There is no such lane, or there are several and none is named.
            UsageError: No episode has begun, or the recorder is closed.
            StorageError: An earlier commit failed. This call then has no effect, so make it again.
        """
        self._judge(lane, None)

    def flush(self) -> None:
        """Commit every step so far, as `Writer.flush` does."""
        self._check_open()
        self._pipeline.flush()

    def close(self, **options: Any) -> None:
        """Commit every step, then close the env. If the commit fails, both stay open.

        Args:
            **options: These are passed to the env's `close`.
        """
        if not self._is_closed:
            self._pipeline.close()
            self._is_running = False
            self._is_closed = True
            self.env.close(**options)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a recorder cannot be pickled or copied; call record() in the process that steps it"
        )

    def _judge(self, given_lane: SupportsIndex | None, judgement: Judgement) -> None:
        self._check_open()
        lanes = self._lane_count
        if given_lane is None and lanes > 1:
            raise ArgumentError(f"say which of the {lanes} envs is meant, as in lane=0")
        lane = 0 if given_lane is None else whole_number("lane", given_lane, least=0)
        if lane >= lanes:
            raise ArgumentError(f"there is no lane {lane}; the last is {lanes - 1}")
        if not (self._is_running or self._tape.has_stepped(lane)):
            raise UsageError("no episode has begun; set_tags() tags the episodes that are to come")
        self._tape.judge(lane, judgement)

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("this recorder is closed; call expstore.record again to record more")

    def _refuse_step(self, reason: str) -> NoReturn:
        self._check_open()
        raise UsageError(f"cannot step: {reason}; call reset() first")

    def _facts_for(self, seed: Any) -> Facts:
        if seed is None:
            return self._facts
        if not hasattr(seed, "__index__") or not 0 <= seed < 2**64:
            warn("reset_seed is null where the seed is not an integer from 0 to 2**64 - 1")
            return self._facts
        return self._facts | {"reset_seed": int(seed)}
