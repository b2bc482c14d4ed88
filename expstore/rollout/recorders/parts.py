"""Taking a space's values apart, into one *part* for each column that `columns_of` gives."""

from collections.abc import Callable, Mapping, Sized
from typing import Any

from gymnasium import Space, spaces

from expstore.errors import SchemaError
from expstore.writer.spaces import columns_of

Splitter = Callable[[Any], list[Any]]


def has_parts(space: Space[Any]) -> bool:
    """Whether the space's values must be taken apart before a column can take them."""
    return isinstance(space, spaces.Dict | spaces.Tuple | spaces.Sequence | spaces.Graph)


def splitter(space: Space[Any], name: str, lanes: int | None = None) -> Splitter:
    """A function that lists the parts of one value, or of a vector env's batch of so many lanes.

    It raises `SchemaError` for a value of another structure.
    """
    if isinstance(space, spaces.Dict):
        return _nest_splitter(space.spaces, name, lanes)
    if isinstance(space, spaces.Tuple):
        return _nest_splitter(dict(enumerate(space.spaces)), name, lanes)
    if isinstance(space, spaces.Sequence):
        return _for_each_lane(_sequence_splitter(space, name), name, lanes)
    if isinstance(space, spaces.Graph):
        return _for_each_lane(_graph_splitter(space, name), name, lanes)
    return lambda value: [value]


def values_of_lanes(name: str, given: Any, lanes: int) -> list[Any]:
    """The value of each lane. Raises `SchemaError` unless there are so many."""
    if not _is_series(given) or len(given) != lanes:
        received = len(given) if _is_series(given) else type(given).__name__
        raise SchemaError(
            f"column {name!r}: expected a value for each of {lanes} envs, received {received}"
        )
    return list(given)


def _is_series(value: Any) -> bool:
    is_sized = isinstance(value, Sized) and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, str | bytes | Mapping)


def _nest_splitter(children: Mapping[Any, Space[Any]], name: str, lanes: int | None) -> Splitter:
    keys = list(children)
    splitters = [splitter(child, f"{name}/{key}", lanes) for key, child in children.items()]

    def split(value: Any) -> list[Any]:
        try:
            members = [value[key] for key in keys] if len(value) == len(keys) else None
        except (LookupError, TypeError):
            members = None
        if members is None:
            received = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise SchemaError(f"column {name!r}: expected the parts {keys}, received {received}")
        parts = []
        for split_member, member in zip(splitters, members, strict=True):
            parts += split_member(member)
        return parts

    return split


def _sequence_splitter(space: spaces.Sequence, name: str) -> Splitter:
    split_item = splitter(space.feature_space, name)
    if space.stack or not has_parts(space.feature_space):
        return split_item
    width = _width(space.feature_space, name)

    def split(items: Any) -> list[Any]:
        if not _is_series(items):
            raise SchemaError(
                f"column {name!r}: expected a tuple of items, received {type(items).__name__}"
            )
        return _transposed(list(map(split_item, items))) or [()] * width

    return split


def _graph_splitter(space: spaces.Graph, name: str) -> Splitter:
    split_nodes = splitter(space.node_space, f"{name}/nodes")
    edge_space = space.edge_space
    split_edges = None if edge_space is None else splitter(edge_space, f"{name}/edges")
    no_edges = [] if edge_space is None else [()] * _width(edge_space, name)

    def split(graph: Any) -> list[Any]:
        if not isinstance(graph, tuple) or len(graph) != 3:
            raise SchemaError(
                f"column {name!r}: expected a GraphInstance, received {type(graph).__name__}"
            )
        nodes, edges, links = graph
        if edges is None:
            edge_parts = no_edges
        elif split_edges:
            edge_parts = split_edges(edges)
        else:
            raise SchemaError(f"column {name!r} has edges, but its space has no edge_space")
        return [*split_nodes(nodes), *edge_parts, () if links is None else links]

    return split


def _for_each_lane(split: Splitter, name: str, lanes: int | None) -> Splitter:
    """A vector env cannot stack values of different sizes, and gives a tuple of them."""
    if lanes is None:
        return split
    return lambda batch: _transposed(list(map(split, values_of_lanes(name, batch, lanes))))


def _transposed(rows: list[list[Any]]) -> list[Any]:
    return list(zip(*rows, strict=True))


def _width(space: Space[Any], name: str) -> int:
    return len(list(columns_of(space, (name,))))
