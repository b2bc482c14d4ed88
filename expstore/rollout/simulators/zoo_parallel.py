"""PettingZoo's parallel envs, of which each step is one row with columns for every agent."""

from typing import Any

from pettingzoo import ParallelEnv

from expstore.rollout.recorders.recorder import Recorder
from expstore.rollout.simulators.joint import ByAgent, JointBridge
from expstore.rollout.simulators.zoo import ZooRecorder
from expstore.writer.pipeline.live import LivePipeline


class ParallelRecorder(ZooRecorder, ParallelEnv):  # type: ignore[misc]
    """A parallel env that stores each step, and returns the wrapped env's own dicts."""

    def __init__(self, bridge: JointBridge, recorder: Recorder) -> None:
        super().__init__(bridge.env, recorder)
        self._bridge = bridge

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Start an episode. One that has not ended is left unfinished."""
        self._recorder.reset(seed=seed, options=options)
        return self._bridge.result

    def step(self, actions: ByAgent) -> Any:
        """Step the env and record the transition. The episode ends when no agent is left."""
        self._recorder.step(self._bridge.joint_action(actions))
        return self._bridge.result

    def annotate(self, /, **columns: Any) -> None:
        """Add columns to the next step. A dict by agent gives `<column>/<agent>` for each."""
        super().annotate(**self._bridge.named(columns))


def bridge(env: Any) -> JointBridge:
    return JointBridge(env)


def record(bridge: JointBridge, pipeline: LivePipeline, infos: bool) -> ParallelRecorder:
    return ParallelRecorder(bridge, Recorder(bridge, pipeline, infos=infos))
