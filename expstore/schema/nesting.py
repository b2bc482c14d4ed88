"""Nested dicts and tuples, and their flat column names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from expstore.errors import SchemaError
from expstore.schema.limits import MAX_NESTING

# Where a leaf sits: a string is a dict's key and an integer is a tuple's position.
Path = tuple[str | int, ...]
Batch = dict[str, Any]


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def root_of(name: str) -> str:
    return name.partition("/")[0]


def is_under(name: str, prefix: str) -> bool:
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
    if not isinstance(key, str) or "" in key.split("/") or not key.isprintable():
        inside = f" in {name_of(parent)!r}" if parent else ""
        raise SchemaError(
            f"{key!r}{inside} cannot name a column: use printable text with no empty part"
        )
    return (*parent, *key.split("/"))


def leaves(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if len(path) > MAX_NESTING:
        raise SchemaError(f"{name_of(path)!r} is nested deeper than {MAX_NESTING} levels")
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from leaves(child, split_key(key, path))
    elif isinstance(value, tuple):
        for position, child in enumerate(value):
            yield from leaves(child, (*path, position))
    else:
        yield path, value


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
    return lambda flat: _fill(tree, flat)


def _fill(node: Any, flat: dict[str, Any]) -> Any:
    if isinstance(node, str):
        return flat[node]
    if all(position in node for position in range(len(node))):
        return tuple(_fill(node[position], flat) for position in range(len(node)))
    # A tuple with some members left out comes back as a dict, so that none changes position.
    return {str(key): _fill(child, flat) for key, child in node.items()}
