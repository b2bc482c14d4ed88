"""How `release-0.1.0-sb3/` was made, by the code of commit 29a45cb. It is never made again.

git worktree add ../release 29a45cb
PYTHONPATH=../release python -P tests/frozen/make_sb3_store.py NEW_FOLDER
"""

import sys

import gymnasium as gym
from stable_baselines3 import SAC

from expstore.adapters.sb3 import ReplayBuffer

if __name__ == "__main__":
    env = gym.make("Pendulum-v1", max_episode_steps=7)
    model = SAC("MlpPolicy", env, replay_buffer_class=ReplayBuffer, seed=0, device="cpu")
    model.learn(10).replay_buffer.ring.save_latest(sys.argv[1])
