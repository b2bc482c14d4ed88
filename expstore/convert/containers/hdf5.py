"""HDF5 files, without following anything that leads out of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from expstore.convert.options import Notes
from expstore.convert.sources.files import SourceFile
from expstore.errors import require
from expstore.schema.limits import MAX_NESTING

MAGIC = b"\x89HDF\r\n\x1a\n"
_MOST_VISITS = 1000


def h5py() -> Any:
    """The library, which is an optional dependency."""
    return require("h5py", extra="convert")


@contextmanager
def opened(file: SourceFile) -> Iterator[Any]:
    """The file's root group, for reading."""
    with file.seekable() as stream, h5py().File(stream, "r") as root:
        yield root


def names_within(root: Any) -> list[str]:
    """The names in the root group, and then some of those deeper down, without their paths."""
    names = dict.fromkeys(root)
    visits = count()

    def add(path: str) -> bool | None:
        names.setdefault(path.rpartition("/")[2])
        # Anything but None ends the walk.
        return next(visits) > _MOST_VISITS or None

    root.visit(add)
    return list(names)


def member(group: Any, name: str, file: SourceFile, notes: Notes) -> Any:
    """A group or a dataset that lies in this file, or else None."""
    library = h5py()
    # A soft link's path may pass through a link to another file.
    if isinstance(group.get(name, getlink=True), library.HardLink):
        child = group[name]
        if isinstance(child, library.Group):
            return child
        if isinstance(child, library.Dataset) and not (child.is_virtual or child.external):
            # Chunks that were never written take no room, and read as a fill value.
            file.limit.check(child.nbytes, child.id.get_storage_size())
            return child
    notes.skip(f"{file.location}, {group.name.rstrip('/')}/{name}", "it is a link, not data")
    return None


def datasets(group: Any, file: SourceFile, notes: Notes) -> dict[str, Any]:
    """Every dataset under a group, by its path from there."""
    by_path = {}
    seen = {group.id}
    waiting = [("", group)]
    for prefix, parent in waiting:
        for name in parent:
            path = prefix + name
            child = member(parent, name, file, notes)
            if isinstance(child, h5py().Dataset):
                by_path[path] = child
            elif child is not None:
                if child.id in seen or prefix.count("/") >= MAX_NESTING:
                    raise ValueError(f"its group {path!r} is nested in a loop, or too deep")
                seen.add(child.id)
                waiting.append((f"{path}/", child))
    return by_path
