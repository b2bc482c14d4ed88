"""LeRobot's names and ours. It calls a column a *feature*, and a step a *frame*."""

from collections.abc import Collection, Iterable
from typing import Any

from expstore.schema.columns import Column

# LeRobot adds these to every frame.
COUNTERS = ("frame_index", "episode_index", "index", "task_index")
TIMESTAMP = "timestamp"
DONE = "next.done"
# This is the tag with an episode's task, and the column if tasks change within episodes.
TASK = "task"

_OURS = {
    "next.reward": "reward",
    DONE: "done",
    "next.terminated": "terminated",
    "next.truncated": "truncated",
    # Datasets that were made for other trainers have these.
    "actions": "action",
    "rewards": "reward",
    "state": "obs/state",
    # These would be taken for the columns that tell steps and episodes apart.
    "episode": "source_episode",
    "t": "source_t",
    "agent": "source_agent",
    "is_first": "source_is_first",
}
_OUR_ROOTS = {"observation": "obs", "next": "info"}
_THEIR_ROOTS = {ours: theirs for theirs, ours in _OUR_ROOTS.items()}


def our_names(features: Collection[str], cameras: Collection[str]) -> dict[str, str]:
    """The flat name of each feature's column. Of two that want one name, one keeps its own."""
    wanted: dict[str, str] = {}
    for feature in features:
        name = _our_name(feature, feature in cameras)
        is_taken = name != feature and (name in features or name in wanted.values())
        wanted[feature] = feature if is_taken else name
    return {feature: _beside_parents(name, wanted.values()) for feature, name in wanted.items()}


def _our_name(feature: str, is_camera: bool) -> str:
    if feature in _OURS:
        return _OURS[feature]
    root, *rest = feature.split(".")
    if is_camera and root not in ("obs", *_OUR_ROOTS):
        return "/".join(["obs", root, *rest])
    if rest or root == "observation":
        root = _OUR_ROOTS.get(root, root)
    return "/".join([root, *rest])


def _beside_parents(name: str, names: Iterable[str]) -> str:
    """A column cannot lie inside another, so beside `action` there is `action.joints`."""
    for parent in sorted(names, key=len):
        if name.startswith(f"{parent}/"):
            return parent + name.removeprefix(parent).replace("/", ".")
    return name


def their_name(column: Column, *, is_camera: bool) -> str:
    """The feature that a column becomes."""
    root, *rest = map(str, column.path)
    if column.name in ("reward", "terminated", "truncated"):
        return f"next.{root}"
    if root == "obs" and not rest:
        rest = ["image" if is_camera else "state"]
    if root == "obs" and is_camera and not rest[0].startswith("image"):
        rest = ["images", *rest]
    return ".".join([_THEIR_ROOTS.get(root, root) if rest else root, *rest])


def element_names(given: Any) -> list[str]:
    """A feature's `names` as one list. They may be wrapped, as in `{"motors": [...]}`."""
    if isinstance(given, dict):
        if all(isinstance(position, int) for position in given.values()):
            return sorted(given, key=given.__getitem__)
        given = list(given.values())
    if isinstance(given, list):
        return [name for part in given for name in element_names(part)]
    return [given] if isinstance(given, str) else []
