"""Whether the seed that an env is reset with decides its episode."""

from typing import Any

import gymnasium as gym

# With this key of its `metadata`, a bridge says whether its library's `reset` ignores seeds.
IGNORES_SEEDS = "ignores_seeds"


def takes_seeds(env: gym.Env[Any, Any]) -> bool:
    """If not, the env's episodes have no `reset_seed`, as none would bring them back."""
    return not env.metadata.get(IGNORES_SEEDS)


def why_unseeded(consequence: str) -> str:
    """The message for a call that counts on seeds, and has an env that takes none."""
    return (
        f"this env's reset takes no seed, so {consequence}; make it in a function with a `seed` "
        "argument, as in lambda seed: suite.load(..., task_kwargs={'random': seed})"
    )
