"""The id of an exported dataset. Minari lists a dataset only if its id is its path in the root."""

from __future__ import annotations

import os
import posixpath
import re
from pathlib import Path

from expstore.convert.options import Notes
from expstore.errors import ArgumentError
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.local import LocalFolder

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v[0-9]+")
_FORM = "NAME-v0 or NAMESPACE/NAME-v0, in letters, digits, - and _"


def dataset_id(target: Folder, notes: Notes) -> str:
    """The target's id. Raises `ArgumentError` where Minari would look but not list it."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", os.path.expanduser("~/.minari/datasets")))
    inside = _path_inside(root, target.root) if isinstance(target, LocalFolder) else None
    if inside is None:
        name = posixpath.basename(target.root)
        if _ID.fullmatch(name):
            notes.add(f"Minari will find this dataset once it is at {root / name}")
        else:
            notes.add(
                f"do not move this folder into Minari's root, {root}: a name like {name!r} breaks "
                f"`minari list`; export to {_FORM} there"
            )
        return name
    if not _ID.fullmatch(inside.as_posix()):
        raise ArgumentError(
            f"{inside.as_posix()!r} is no Minari id, and would break `minari list`; "
            f"under {root}, export to {_FORM}"
        )
    for parent in inside.parents:
        if parent.name == "data" or (root / parent / "data").exists():
            raise ArgumentError(
                "Minari takes any folder that holds 'data' for a dataset and looks no further, "
                f"so it would not list {inside.as_posix()!r}; choose another namespace"
            )
    return inside.as_posix()


def _path_inside(root: Path, target: str) -> Path | None:
    # Either the root or a namespace in it may be a link to a larger disk.
    for normalise in (os.path.abspath, os.path.realpath):
        if Path(normalise(target)).is_relative_to(normalise(root)):
            return Path(normalise(target)).relative_to(normalise(root))
    return None
