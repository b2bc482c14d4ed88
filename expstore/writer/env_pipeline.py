"""The pipeline of a writer that is told which env its steps are from."""

from dataclasses import replace
from typing import Any

from gymnasium import Space
from gymnasium.vector import VectorEnv

from expstore.errors import ArgumentError
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.pipeline.policies import CommitPolicy
from expstore.writer.spaces import describe_env, spec_of


def pipeline_for_env(env: object, policy: CommitPolicy, options: WriterOptions) -> LivePipeline:
    """Commit the env's description, and make a pipeline whose episodes all refer to it."""
    spec = spec_of(env)
    key, description = describe_env(spec, _space(env, "observation"), _space(env, "action"))
    # These facts reach an episode's row in the same way as its tags.
    facts: dict[str, Any] = {**options.tags, "env_id": spec and spec.id, "_env": key}
    pipeline = LivePipeline(policy, replace(options, tags=facts))
    pipeline.define(lambda schema: [], {key: description})
    return pipeline


def _space(env: object, of: str) -> Space[Any]:
    name = f"single_{of}_space" if isinstance(env, VectorEnv) else f"{of}_space"
    space = getattr(env, name, None)
    if not isinstance(space, Space):
        raise ArgumentError(
            "env must have Gymnasium's spaces as its observation_space and action_space, as one "
            f"from gym.make(...) does; got {env!r}. For a dm_env or an env of PettingZoo, use "
            "expstore.record, or leave env out and name the task in tags"
        )
    return space
