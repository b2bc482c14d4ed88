"""`expstore.record`, which wraps an env so that its steps are stored."""

from __future__ import annotations

from typing import Any, Protocol, Unpack, overload

import gymnasium as gym
from gymnasium.vector import VectorEnv

from expstore.rollout.recorders.recorder import Recorder
from expstore.rollout.recorders.vector_recorder import VectorRecorder, autoreset_mode
from expstore.rollout.simulators.foreign import ForeignRecorder
from expstore.rollout.simulators.table import GymnasiumEnv, as_gymnasium, simulator_of
from expstore.rollout.simulators.zoo import Seats
from expstore.schema.codecs.table import CODERS
from expstore.schema.columns import Column
from expstore.schema.declarations import with_codec
from expstore.schema.kinds.table import DTYPES
from expstore.storage.folders.locations import Location
from expstore.store import Store, as_store, writable_state
from expstore.support.arguments import naming_typos, truth
from expstore.writer.options import WRITER_OPTIONS, WriterKeywords, WriterOptions
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.pipeline.policies import CommitAsYouGo
from expstore.writer.spaces import columns_of


class ForeignEnv(Protocol):
    """An env of another library, whose classes cannot be named here as it may not be installed."""

    def step(self, *arguments: Any, **options: Any) -> Any: ...


@overload
def record(
    env: gym.Env[Any, Any],
    store: Store | Location,
    *,
    keep_steps: bool = ...,
    infos: bool = ...,
    **writer_options: Unpack[WriterKeywords],
) -> Recorder: ...
@overload
def record(
    env: VectorEnv[Any, Any, Any],
    store: Store | Location,
    *,
    keep_steps: bool = ...,
    infos: bool = ...,
    **writer_options: Unpack[WriterKeywords],
) -> VectorRecorder: ...
@overload
def record(
    env: ForeignEnv,
    store: Store | Location,
    *,
    keep_steps: bool = ...,
    infos: bool = ...,
    **writer_options: Unpack[WriterKeywords],
) -> ForeignRecorder: ...
@naming_typos(*WRITER_OPTIONS)
def record(
    env: GymnasiumEnv | ForeignEnv,
    store: Store | Location,
    *,
    keep_steps: bool = True,
    infos: bool = False,
    **writer_options: Unpack[WriterKeywords],
) -> Recorder | VectorRecorder | ForeignRecorder:
    """Wrap an env so that each of its transitions goes to a store.

    Final observations are kept in every autoreset mode, and the step after an autoreset is never
    stored. Steps are durable once the wrapper's `flush()` or `close()` returns.

    Args:
        env: A Gymnasium Env or VectorEnv, a VecEnv of Stable-Baselines3, a synchronous pool of
            EnvPool, a dm_env, or a parallel or AEC env of PettingZoo.
        store: A writable store, or the location of one, which is created if need be.
        keep_steps: If false, only the episodes table is written.
        infos: Whether to store each step's info, as `info/<key>` columns.
        **writer_options: As in `Store.writer`.

    Returns:
        An env of the same kind, to use in place of `env`. Its first reset raises `SchemaError` if
        the store holds steps of other shapes.

    Raises:
        ArgumentError: `env` is no env, or an option has a wrong type or value.
        UnsupportedError: No columns can hold a space, such as a OneOf or a Sequence of Sequences,
            or a pool is asynchronous.
        SchemaError: A codec is named for the reward, or for a space that has no picture's shape.
    """
    keep_steps = truth("keep_steps", keep_steps)
    options = WriterOptions.checked(**writer_options)
    bridge = as_gymnasium(env)
    check_recordable(bridge, options, keep_steps)
    policy = CommitAsYouGo(writable_state(as_store(store)))
    pipeline = LivePipeline(policy, options, keep_steps=keep_steps)
    if simulator := simulator_of(env):
        return simulator.record(bridge, pipeline, infos)
    if isinstance(bridge, VectorEnv):
        return VectorRecorder(bridge, pipeline, infos=infos)
    return Recorder(bridge, pipeline, infos=infos)


def check_recordable(env: GymnasiumEnv, options: WriterOptions, keep_steps: bool) -> None:
    """Raise before a store is created, or a thread started, for an env that would be refused."""
    if isinstance(env, VectorEnv):
        autoreset_mode(env)
        spaces = env.single_observation_space, env.single_action_space
    else:
        spaces = env.observation_space, env.action_space
    if isinstance(env, Seats):
        env.check_options(options, keep_steps)
    if not keep_steps:
        return
    reward = Column(("reward",), DTYPES["float64"])
    for column in (*columns_of(spaces[0], ("obs",)), *columns_of(spaces[1], ("action",)), reward):
        codec = options.codecs.get(column.name)
        # An observation need not have its space's dtype, so only the shape can be judged now.
        if codec and CODERS[codec.name].misfit(DTYPES["uint8"], column.shape):
            with_codec(column, options.codecs)  # This raises, and says what the codec takes.
