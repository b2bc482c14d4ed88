"""Columns that are meant to end episodes, and do not: only `terminated` and `truncated` do."""

from collections.abc import Iterable

from expstore.notices import warn

# What Gym, D4RL, RLDS, Stable-Baselines3, CleanRL and RLlib call them.
_OTHER_NAMES = frozenset(
    {
        "done",
        "dones",
        "is_done",
        "is_last",
        "is_terminal",
        "terminal",
        "terminals",
        "terminateds",
        "termination",
        "terminations",
        "timeout",
        "timeouts",
        "truncateds",
        "truncation",
        "truncations",
    }
)


def named_like_flags(names: Iterable[str]) -> list[str]:
    """Those of these column names that other libraries give to the end of an episode."""
    return [name for name in names if name.lower() in _OTHER_NAMES]


def warn_of_ignored_flag(name: str) -> None:
    """Say that the column of this name ends no episode."""
    warn(
        f"{name!r} is kept as an ordinary column and ends no episode, so returns will run across "
        "resets; give it as 'terminated', or as 'truncated' where a time limit ended the episode"
    )
