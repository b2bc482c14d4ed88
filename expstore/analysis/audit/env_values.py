"""Between an env's values and a store's columns, where a Sequence or a Graph makes them differ."""

from operator import itemgetter
from typing import Any

from gymnasium import Space, spaces

from expstore.rollout.recorders.parts import splitter
from expstore.schema.nesting import leaves, map_leaves
from expstore.writer.spaces import columns_of


def as_columns(space: Space[Any], value: Any, root: str) -> dict[str, Any]:
    """The value's parts by flat name, as a recorder would store them under `root`."""
    names = [column.name for column in columns_of(space, (root,))]
    return dict(zip(names, splitter(space, root)(value), strict=True))


def as_env_takes(space: Space[Any], stored: Any) -> Any:
    """The value of a space that was stored as this nest of arrays."""
    if isinstance(space, spaces.Dict):
        return {key: as_env_takes(child, stored[key]) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(as_env_takes, space.spaces, stored))
    if isinstance(space, spaces.Graph):
        links = stored["edge_links"] if len(stored["edge_links"]) else None
        edges = None if links is None else stored.get("edges")
        return spaces.GraphInstance(stored["nodes"], edges, links)
    if isinstance(space, spaces.Sequence) and not space.stack:
        (_, first), *_ = leaves({"items": stored})
        return tuple(map_leaves(itemgetter(item), stored) for item in range(len(first)))
    return stored
