"""Recognising the files that expstore itself exports, so that their names are never guessed at.

In other people's files `done` ends an episode, `agent` tells episodes apart and `state` is the
observation. In ours they are whatever the user stored under those names.
"""

from collections.abc import Collection, Iterable, Mapping

from expstore.schema.columns import FLAGS, Column
from expstore.schema.episodes import EPISODE_SCHEMA, HIDDEN
from expstore.schema.nesting import Path

# This says where in a store each column of a file that we wrote belongs.
Paths = Mapping[str, Path]

D4RL_NAMES = {
    "obs": "observations",
    "next_obs": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
    "info": "infos",
}
# We add this array to D4RL's layout, for the episodes that `timeouts` only cuts off from the next.
UNFINISHED = "unfinished"
RLLIB_NAMES = {
    "episode": "eps_id",
    "next_obs": "new_obs",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminateds",
    "truncated": "truncateds",
    "info": "infos",
}
STEP_KEYS = frozenset({"episode", "t", *FLAGS})
_EPISODE_COLUMNS = frozenset(EPISODE_SCHEMA.names) - set(HIDDEN)


def parquet_paths(names: Collection[str], described: Iterable[Column]) -> Paths:
    """The paths of the steps in a Parquet file. They are empty unless we exported it.

    Tools keep a footer when they add columns, so a column that it lacks is somebody else's.
    """
    columns = {column.name: column.path for column in described if column.name in names}
    if columns.keys() >= STEP_KEYS:
        return columns
    # RLlib never writes `has_next`.
    if {"eps_id", "t", "terminateds", "truncateds", "has_next"} <= set(names):
        return _restored(names, RLLIB_NAMES)
    return {}


def d4rl_paths(names: Collection[str]) -> Paths:
    """The paths of the arrays in an HDF5 or npz file. They are empty unless we exported it."""
    is_ours = {"episode", "t", "terminals", "timeouts", UNFINISHED} <= set(names)
    return _restored(names, D4RL_NAMES) if is_ours else {}


def table_of(names: Iterable[str]) -> str | None:
    """Whether these columns are our export of "episodes" or of "evals". None if neither."""
    names = list(names)
    if not _EPISODE_COLUMNS.issubset(names) or names[:2] == ["episode", "t"]:
        return None
    return "evals" if names[:2] == ["name", "index"] else "episodes"


def _restored(names: Iterable[str], theirs_for_ours: Mapping[str, str]) -> Paths:
    ours_for_theirs = {theirs: ours for ours, theirs in theirs_for_ours.items()}
    parts = {name: name.split("/") for name in names}
    return {name: (ours_for_theirs.get(root, root), *rest) for name, (root, *rest) in parts.items()}
