"""Columns that are meant to end episodes, and do not: only `terminated` and `truncated` do."""

from collections.abc import Collection, Iterable

from expstore.support.notices import warn

# Gym, D4RL, RLDS, Stable-Baselines3, CleanRL and RLlib have these names for the two flags.
_LIKE_TERMINATED = (
    *("done", "dones", "is_done", "is_last", "is_terminal"),
    *("terminal", "terminals", "terminateds", "termination", "terminations"),
)
_LIKE_TRUNCATED = ("timeout", "timeouts", "truncateds", "truncation", "truncations")
_MEANT_FLAG = dict.fromkeys(_LIKE_TERMINATED, "terminated")
_MEANT_FLAG |= dict.fromkeys(_LIKE_TRUNCATED, "truncated")


def named_like_flags(names: Iterable[str]) -> list[str]:
    """Those of these column names that other libraries give to the end of an episode."""
    return [name for name in names if name.lower() in _MEANT_FLAG]


def ignored_flag(names: Collection[str]) -> str | None:
    """A name that stands in for a flag which is not among these, as `done` for `terminated`."""
    for name in named_like_flags(names):
        if _MEANT_FLAG[name.lower()] not in names:
            return name
    return None


def warn_of_ignored_flag(name: str) -> None:
    """Say that the column of this name ends no episode."""
    warn(
        f"{name!r} is kept as an ordinary column and ends no episode, so returns will run across "
        "resets; give it as 'terminated', or as 'truncated' where a time limit ended the episode"
    )
