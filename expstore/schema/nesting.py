"""Nested dicts and tuples, and their flat column names.

A *leaf* is a value inside them. Its *path* is the dict keys and tuple positions that lead to it:
`batch["obs"]["arm"][0]` has the path ("obs", "arm", 0), the *flat name* `obs/arm/0`, and the *root*
`obs`.
"""

from collections.abc import Callable, Iterable, Mapping
from math import inf
from operator import itemgetter
from typing import Any

import numpy as np

from expstore.errors import SchemaError
from expstore.schema.limits import MAX_NESTING

Path = tuple[str | int, ...]
Batch = dict[str, Any]
Nests = type[Mapping[Any, Any]] | tuple[type[Mapping[Any, Any]], type[tuple[Any, ...]]]

# Most values are of these types, and asking `Mapping` about one is slow.
PLAIN_LEAVES = frozenset({np.ndarray, list, float, int, bool, str, np.float32, np.float64})


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def root_of(name: str) -> str:
    return name.partition("/")[0]


def is_under(name: str, prefix: str) -> bool:
    """Whether `prefix` is the flat name itself, or that of one of its parents."""
    return name == prefix or name.startswith(prefix + "/")


def with_root(name: str, root: str) -> str:
    """The same leaf under another root: `obs/pixels` becomes `next_obs/pixels`."""
    _, slash, rest = name.partition("/")
    return root + slash + rest


def lookup(settings: Mapping[str, Any], name: str) -> Any:
    """The setting for a column, or else for its nearest parent, or else None."""
    while name and name not in settings:
        name = name.rpartition("/")[0]
    return settings.get(name)


def split_key(key: object, parent: Path = ()) -> Path:
    """The path of a dict's key, in which a slash means nesting. Raises `SchemaError`."""
    if not isinstance(key, str) or "" in (parts := key.split("/")) or not key.isprintable():
        inside = f" in {name_of(parent)!r}" if parent else ""
        raise SchemaError(
            f"{key!r}{inside} cannot name a column: use printable text with no empty part"
        )
    return (*parent, *parts)


def flatten(
    value: object,
    path: Path = (),
    child_path: Callable[[Any, Path], Path] = split_key,
    nests: Nests = (Mapping, tuple),
    depth: float = MAX_NESTING,
    refuse_deeper: bool = False,
) -> list[tuple[Path, Any]]:
    """Each leaf of nested dicts and tuples, with its path.

    Args:
        value: What to take apart.
        path: Where it sits.
        child_path: Gives the path for a dict's key and the dict's path. It may refuse the key.
        nests: The types that are taken apart. Any other value is a leaf.
        depth: A value with a longer path than this is a leaf, whatever its type.
        refuse_deeper: Raise `SchemaError` at the first such value instead.
    """
    if len(path) > depth and refuse_deeper:
        raise too_deep(path, depth)
    if len(path) > depth or not isinstance(value, nests):
        return [(path, value)]
    flat = []
    is_tuple = isinstance(value, tuple)
    children = enumerate(value) if isinstance(value, tuple) else value.items()
    for key, child in children:
        inner = (*path, key) if is_tuple else child_path(key, path)
        if type(child) in PLAIN_LEAVES and len(inner) <= depth:
            flat.append((inner, child))
        else:
            flat += flatten(child, inner, child_path, nests, depth, refuse_deeper)
    return flat


def leaves(batch: object) -> list[tuple[Path, Any]]:
    """The columns of a batch. Raises `SchemaError` for a bad name, or for too deep a nesting."""
    return flatten(batch, refuse_deeper=True)


def flat_dict(record: Mapping[Any, Any]) -> dict[str, Any]:
    """A parsed record whose nested dicts have become keys with slashes. Any key will do."""
    flat = flatten(record, child_path=lambda key, path: (*path, str(key)), nests=dict, depth=inf)
    return {name_of(path): value for path, value in flat}


def map_leaves(change: Callable[[Any], Any], value: Any, path: Path = ()) -> Any:
    """The same nesting of dicts and tuples, with each value inside changed.

    Raises `SchemaError` for too deep a nesting, as in a dict that holds itself.
    """
    if len(path) > MAX_NESTING:
        raise too_deep(path, MAX_NESTING)
    if type(value) not in PLAIN_LEAVES:
        if isinstance(value, Mapping):
            return {key: map_leaves(change, child, (*path, key)) for key, child in value.items()}
        if isinstance(value, tuple):
            return tuple(map_leaves(change, child, (*path, n)) for n, child in enumerate(value))
    return change(value)


def too_deep(path: Path, depth: float) -> SchemaError:
    return SchemaError(f"{name_of(path)!r} is nested deeper than {depth} levels")


def nester(paths: Iterable[Path]) -> Callable[[dict[str, Any]], Batch]:
    """A function that gives flat columns with these paths their nesting back."""
    paths = list(paths)
    if all(len(path) == 1 for path in paths):
        return lambda flat: flat

    tree: dict[Any, Any] = {}
    for path in paths:
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = name_of(path)
    return _filler(tree)


def _filler(node: Any) -> Callable[[dict[str, Any]], Any]:
    """A function that fills in a node of the tree. Samplers call it for every batch."""
    if isinstance(node, str):
        return itemgetter(node)
    if all(position in node for position in range(len(node))):
        members = [_filler(node[position]) for position in range(len(node))]
        return lambda flat: tuple([member(flat) for member in members])
    # A tuple with some members left out comes back as a dict, so that none changes position.
    children = [
        (str(key), child if isinstance(child, str) else _filler(child))
        for key, child in node.items()
    ]

    def fill(flat: dict[str, Any]) -> Batch:
        filled = {}
        for key, child in children:
            filled[key] = flat[child] if isinstance(child, str) else child(flat)
        return filled

    return fill
