"""A replay buffer for Stable-Baselines3's off-policy algorithms."""

from __future__ import annotations

from typing import Any, SupportsIndex

import numpy as np

from expstore.errors import require
from expstore.replay.persistence.action_bounds import ActionBounds
from expstore.replay.ring import RingBuffer, scale_actions
from expstore.schema.arrays import Array
from expstore.schema.nesting import leaves, name_of
from expstore.support.arguments import fraction, whole_number
from expstore.support.notices import warn

buffers: Any = require("stable_baselines3.common.buffers", extra="torch")
spaces: Any = require("gymnasium.spaces", extra="torch")

__all__ = ["ReplayBuffer"]


class _NotGiven(float):
    """A default that can be told from the same number given on purpose."""


_USUAL_GAMMA = _NotGiven(0.99)


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """Pass it as `replay_buffer_class`. Its steps are in `ring`, with a stream for each env.

    The algorithms scale continuous actions to [-1, 1], and so they are in `ring`. Unless those
    are the env's own bounds, `ring.save_latest` stores the actions that the env got, and tags the
    episodes `has_env_actions`. `ring.load` scales the actions of episodes with that tag.

    Args:
        buffer_size: The most steps that it holds, of all envs together.
        observation_space: The env's observation space.
        action_space: The env's action space.
        device: Where the sampled tensors go.
        n_envs: How many envs step together.
        optimize_memory_usage: This has no effect, since each observation is held once anyway.
        handle_timeout_termination: Whether a step that hit a time limit is sampled as not done.
        n_steps: Give it in `replay_buffer_kwargs` for n-step returns. Under `VecNormalize` it is
            the rewards' sum that is scaled and clipped.
        gamma: The discount for n-step returns. The buffer cannot see the model's, so it warns if
            this is left out.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: SupportsIndex = 1,
        gamma: float = _USUAL_GAMMA,
    ) -> None:
        # The parent's `__init__` is skipped, since it would allocate arrays that the ring replaces.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = whole_number("n_steps", n_steps)
        self.gamma = fraction("gamma", gamma)
        if self.n_steps > 1 and gamma is _USUAL_GAMMA:
            warn(
                f"{self.n_steps}-step returns are discounted by {gamma}, since a replay buffer is "
                "not told the model's gamma; give that too, as in "
                f"replay_buffer_kwargs={{'n_steps': {self.n_steps}, 'gamma': {gamma}}}"
            )
        # With `optimize_memory_usage` the algorithm marks a reset here. `add` sees it for itself.
        self.dones: dict[int, bool] = {}
        self.reset()

    def reset(self) -> None:
        """Replace `ring` with an empty one."""
        super().reset()
        # These are the bytes of each env's last `next_obs`, which its next `obs` should have.
        self._expected = b""
        action = self._maybe_cast_dtype(self.action_space.dtype)
        self.ring = RingBuffer(
            self.buffer_size * self.n_envs,
            dtypes={"action": action, "reward": np.float32},
            # The algorithm has seeded NumPy's global generator with its own `seed`.
            seed=int(np.random.randint(2**31)),
        )
        self._give_ring_the_bounds()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(by_env := state["_expected"], list):
            # Earlier releases kept each env's bytes apart, and None until its first step.
            self._expected = b"" if None in by_env else b"".join(by_env)
        # A ring that the first release pickled does not know the bounds.
        self._give_ring_the_bounds()

    def _give_ring_the_bounds(self) -> None:
        space = self.action_space
        is_scaled = isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()
        if is_scaled and ((space.low != -1) | (space.high != 1)).any():
            scale_actions(self.ring, ActionBounds(space.low, space.high))

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        """Add one step of each env.

        Args:
            obs: An array of shape (n_envs, ...), or a dict of them.
            next_obs: As `obs`.
            action: An array of shape (n_envs, ...).
            reward: An array of shape (n_envs,).
            done: Whether each env's episode ended.
            infos: Each env's info, whose "TimeLimit.truncated" tells a truncation.
        """
        count = len(infos)
        terminated = np.array(done, bool)
        truncated = np.zeros(count, bool)
        for env in terminated.nonzero()[0].tolist():
            if infos[env].get("TimeLimit.truncated"):
                terminated[env] = False
                truncated[env] = True
        if (bits := _bits(obs)) != self._expected:
            # These envs were reset, after an episode or in the middle of one by a second `learn`.
            self.ring.end(_differing_envs(bits, self._expected, count))
        steps = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        self.ring.add(steps, stream=np.arange(count))
        self._expected = _bits(next_obs)
        self.pos: int = (self.pos + 1) % self.buffer_size
        self.full: bool = self.full or self.pos == 0

    def sample(self, batch_size: SupportsIndex, env: Any = None) -> Any:
        """Draw transitions uniformly.

        Args:
            batch_size: How many transitions to draw.
            env: A `VecNormalize` to normalize the observations and rewards with.

        Returns:
            Stable-Baselines3's `ReplayBufferSamples`, or `DictReplayBufferSamples` for dicts.
        """
        batch = self.ring.sample(batch_size, n_step=self.n_steps, gamma=self.gamma)
        done = batch["terminated"]
        if not self.handle_timeout_termination:
            done = done | batch["truncated"]
        discount = batch.get("n_step_discount")
        is_dict = isinstance(self.obs_shape, dict)
        samples = buffers.DictReplayBufferSamples if is_dict else buffers.ReplayBufferSamples
        return samples(
            self._observations(batch["obs"], env),
            self._tensor(batch["action"].reshape(batch_size, self.action_dim)),
            self._observations(batch["next_obs"], env),
            self._tensor(done.astype(np.float32)[:, None]),
            self._tensor(self._normalize_reward(batch["reward"][:, None], env)),
            None if discount is None else self._tensor(discount[:, None]),
        )

    def _observations(self, obs: Any, env: Any) -> Any:
        if not isinstance(obs, dict):
            return self._tensor(self._normalize_obs(obs.reshape(-1, *self.obs_shape), env))
        # A slash in a key came back as nesting.
        flat = {name_of(path): array for path, array in leaves(obs)}
        shaped = {key: flat[key].reshape(-1, *shape) for key, shape in self.obs_shape.items()}
        return {key: self._tensor(a) for key, a in self._normalize_obs(shaped, env).items()}

    def _tensor(self, array: Array) -> Any:
        return self.to_torch(array, copy=False)


def _bits(obs: Any) -> bytes:
    """The bytes of the first env's observation, then those of the second's, and so on."""
    if isinstance(obs, dict):
        parts = [np.ascontiguousarray(part).reshape(len(part), -1) for part in obs.values()]
        obs = np.concatenate([part.view(np.uint8) for part in parts], axis=1)
    bits: bytes = obs.tobytes()
    return bits


def _differing_envs(bits: bytes, expected: bytes, count: int) -> Array:
    if len(bits) != len(expected):
        return np.arange(count)
    differs = np.frombuffer(bits, np.uint8) != np.frombuffer(expected, np.uint8)
    return np.flatnonzero(differs.reshape(count, -1).any(axis=1))
