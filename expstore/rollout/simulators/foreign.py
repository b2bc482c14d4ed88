"""What the recorders of all envs that are not Gymnasium's have in common."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self

from expstore.rollout.recorders.recording import Recording

# Each subclass is also an env of its library, so type checkers must let it pass as any env.
_AnyEnv: Any = object


class ForeignRecorder(_AnyEnv):  # type: ignore[misc]
    """The wrapper from `expstore.record`. Attributes that it lacks are those of the wrapped env.

    A subclass lists this class before its library's, and calls this `__init__` after its library's.
    """

    def __init__(self, env: Any, recorder: Recording) -> None:
        self._recorder: Any = recorder
        self._wrapped = env

    def annotate(self, /, **columns: Any) -> None:
        """Add columns to the next step. They are null in steps that are not annotated.

        Args:
            **columns: A value for each column; for several envs, one for each of them.

        Raises:
            SchemaError: A value does not fit its column, or a name is reserved.
        """
        self._recorder.annotate(**columns)

    def set_tags(self, /, **tags: Any) -> None:
        """Set tags for the episodes that start from now on.

        Args:
            **tags: A string, number or bool for each tag. None removes a tag.

        Raises:
            SchemaError: A name is reserved, or a value is not a scalar.
        """
        self._recorder.set_tags(**tags)

    def tag_episode(
        self, tags: Mapping[str, Any] | None = None, /, *, lane: Any = None, **more: Any
    ) -> None:
        """Set tags of the episode under way or just ended, as a Gymnasium env's recorder does.

        Args:
            tags: A string, number or bool for each tag. None removes a tag.
            lane: Which env is meant, if there are several. For an AEC env it is an agent, and None
                means all the players of the game in which the last action was taken.
            **more: More tags.

        Raises:
            SchemaError: A name is reserved, or a value is not a scalar.
            ArgumentError: There is no such lane, or there are several envs and none is named.
            UsageError: No episode has begun, or the recorder is closed.
        """
        self._recorder.tag_episode(tags, lane=lane, **more)

    def discard_episode(self, *, lane: Any = None) -> None:
        """Drop the episode that `tag_episode` would tag, with any further steps of it.

        Args:
            lane: As in `tag_episode`.
        """
        self._recorder.discard_episode(lane=lane)

    def flush(self) -> None:
        """Commit every step so far, as `Writer.flush` does."""
        self._recorder.flush()

    def close(self) -> None:
        """Commit every step, then close the env. If the commit fails, both stay open."""
        self._recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        recorder: Recording = self._recorder
        recorder.__reduce__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A setting such as VecNormalize's `training` would do nothing if it stayed out here.
        is_own = name.startswith("_") or name in vars(self) or "_wrapped" not in vars(self)
        if is_own:
            super().__setattr__(name, value)
        else:
            setattr(self._wrapped, name, value)
