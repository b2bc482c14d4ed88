"""Columns that are meant to end episodes, and do not: only `terminated` and `truncated` do."""

from collections.abc import Collection, Iterable

from expstore.support.notices import warn

# Gym, D4RL, RLDS, Stable-Baselines3, CleanRL, RLlib and Isaac Lab have these names for the flags.
_LIKE_TERMINATED = (
    *("done", "dones", "is_done", "is_last", "is_terminal"),
    *("terminal", "terminals", "terminateds", "termination", "terminations"),
)
_LIKE_TRUNCATED = ("timeout", "timeouts", "time_outs", "truncateds", "truncation", "truncations")
_MEANT_FLAG = dict.fromkeys(_LIKE_TERMINATED, "terminated")
_MEANT_FLAG |= dict.fromkeys(_LIKE_TRUNCATED, "truncated")
# A part of a nested name may also be the flag's own, and Brax has only `discount` for an ending.
_FLAG_OF_PART = _MEANT_FLAG | {"terminated": "terminated", "truncated": "truncated"}
_FLAG_OF_PART["discount"] = "terminated"
# TorchRL has flags beside these too, but those say how the step before ended.
_TORCHRL_FLAG = "next/terminated"


def named_like_flags(names: Iterable[str]) -> list[str]:
    """Those of these column names that other libraries give to the end of an episode."""
    return [name for name in names if name.lower() in _MEANT_FLAG]


def ignored_flag(names: Collection[str]) -> str | None:
    """A name that stands in for a flag which is not among these, as `done` for `terminated`."""
    if _TORCHRL_FLAG in names:
        return _TORCHRL_FLAG
    if "terminated" in names and "truncated" in names:
        return None
    for name in names:
        if name.startswith(("obs/", "action/")):
            continue
        for part in name.lower().split("/"):
            if part in _FLAG_OF_PART and _FLAG_OF_PART[part] not in names:
                return name
    return None


def warn_of_ignored_flag(name: str) -> None:
    """Say that the column of this name ends no episode."""
    if name == _TORCHRL_FLAG:
        advice = (
            "give what TorchRL has under 'next' as 'next_obs', 'reward', 'terminated' and "
            "'truncated', and leave 'next' out"
        )
    else:
        advice = (
            "give 'terminated' where the task ended an episode, and 'truncated' where only a time "
            "limit did. Brax's done, which is 1 - discount, is set by both"
        )
    warn(
        f"{name!r} is kept as an ordinary column and ends no episode, so returns will run across "
        f"resets; {advice}"
    )
