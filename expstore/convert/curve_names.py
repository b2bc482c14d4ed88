"""What the columns of a learning curve are called. Each of its rows has the metrics of one step."""

import re
from collections.abc import Collection

# These count a run's progress, with the likeliest first. Case and punctuation do not matter, nor
# does a prefix such as "time/".
_OF_TRAINING = (
    *("totaltimesteps", "timestepstotal", "timestepssofar", "totalenvinteracts", "totalenvsteps"),
    *("globalstep", "numtimesteps", "cumsteps", "numstepstotal", "totalsteps", "envsteps"),
    "envstep",
)
_OF_ANYTHING = ("step", "steps", "timestep", "timesteps", "frame", "frames")
_OF_ROUNDS = ("iteration", "iter", "itr", "update", "updates", "epoch")
_STEPS = [*_OF_TRAINING, *_OF_ANYTHING, *_OF_ROUNDS, "episode", "episodes"]
_TIMES = ("time", "walltime", "timestamp")
# Stable-Baselines3, OpenAI's baselines and Spinning Up write these, and end every line.
LIVE_STEPS = frozenset(
    {"time/total_timesteps", "time/total timesteps", "misc/total_timesteps", "TotalEnvInteracts"}
)
# A chart that is exported from W&B names its columns "run - metric", and may add these two.
CHART_SEPARATOR = " - "
BOUNDS = ("__MIN", "__MAX")


def step_among(names: Collection[str]) -> str | None:
    """The column that gives a curve's steps. The user chooses one by mapping it to "step"."""
    if "step" in names:
        return "step"
    ranks = {}
    for name in names:
        last_part = _letters(name.rpartition("/")[2])
        key = last_part if last_part in _OF_TRAINING else _letters(name)
        if key in _STEPS:
            ranks[name] = _STEPS.index(key)
    return min(ranks, key=ranks.__getitem__, default=None)


def time_among(names: Collection[str]) -> str | None:
    """The column that may say when each row was logged."""
    return next((name for name in names if _letters(name) in _TIMES), None)


def is_chart(names: Collection[str]) -> bool:
    """Whether these are the columns of a chart from W&B: its x axis, and those of its runs."""
    of_runs = [name for name in names if CHART_SEPARATOR in name]
    return len(of_runs) == len(names) - 1 > 0 or any(name.endswith(BOUNDS) for name in of_runs)


def is_from_tensorboard(names: Collection[str]) -> bool:
    return {"step", "value", "walltime"} <= set(map(_letters, names))


def is_from_a_logger(names: Collection[str]) -> bool:
    """Whether a tool that logs only metrics wrote these columns, whatever its user called some."""
    if is_chart(names):
        marks = (*BOUNDS, f"{CHART_SEPARATOR}_step")
        return any(name.endswith(marks) for name in names) or bool(step_among(names))
    is_history = "_step" in names and not {"_runtime", "_timestamp"}.isdisjoint(names)
    return is_history or is_from_tensorboard(names) or not LIVE_STEPS.isdisjoint(names)


def suggests_training(names: Collection[str]) -> bool:
    """Whether columns that fit no other table are a curve. A bare "step" may be an episode's."""
    step = step_among(names)
    if step is None or len(names) < 2:
        return False
    if any(_letters(name) in _OF_ROUNDS for name in names):
        return True
    has_metrics = any("/" in name or "loss" in name.lower() for name in names)
    return has_metrics or _letters(step) in _OF_TRAINING


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
