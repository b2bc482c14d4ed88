"""Where an export goes. It is written aside, and takes the target's place only once it is whole."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from expstore.convert.export.request import ExportRequest
from expstore.convert.export.workspace import tidy_up, workspace_for
from expstore.convert.sources import remote
from expstore.errors import ExpstoreError, StorageError, TargetExistsError
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.local import LocalFolder

# Finder and Explorer leave these in any folder that they have shown.
_LITTER = re.compile(r"(.*/)?(\.DS_Store|\._[^/]+|Thumbs\.db|desktop\.ini)")


@contextmanager
def staged(request: ExportRequest, folder_files: str | None) -> Iterator[Path]:
    """Give a local path to write to, and put what was written there in the target's place.

    The path is for a file if `folder_files` is None. Otherwise it is an empty folder, and
    `folder_files` is a pattern for the paths of the files that may be overwritten in the target.
    """
    target = request.target
    is_local = isinstance(target, LocalFolder)
    # A remote target is put together in the system's folder for temporary files.
    place = Path(os.path.realpath(target.root)) if is_local else Path(tempfile.gettempdir(), "-")
    for message in tidy_up(place.parent):
        request.notes.add(message)
    _files_to_replace(target, folder_files, request.overwrite)
    try:
        with _parents_made(place), workspace_for(place) as workspace:
            if folder_files is not None:
                workspace.new.mkdir()
            yield workspace.new
            # Files may have appeared at the target while the export was being written.
            old = _files_to_replace(target, folder_files, request.overwrite)
            if is_local:
                workspace.publish()
            else:
                _upload(workspace.new, target, old)
    except ExpstoreError:
        raise
    except OSError as error:
        if is_local:
            with target.translated("write", ""):
                raise
        raise StorageError(
            f"cannot write to {tempfile.gettempdir()}, where {target.uri} is put together: "
            f"{error.strerror or error}; set TMPDIR to another folder"
        ) from error


@contextmanager
def _parents_made(path: Path) -> Iterator[None]:
    """Make the folders above a path, and remove those that are still empty afterwards."""
    missing = [parent for parent in path.parents if not parent.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for parent in missing:
            with suppress(OSError):  # It holds the export, or somebody else's files.
                parent.rmdir()


def _files_to_replace(target: Folder, folder_files: str | None, overwrite: bool) -> list[str]:
    """The target's files. Raises `TargetExistsError` unless all of them may be overwritten."""
    is_folder = _is_folder(target)
    if is_folder and folder_files is None:
        raise TargetExistsError(f"{target.uri} is a folder; give the name of a file to write")
    with target.translated("list", ""):
        names = {path: path.removeprefix(target.root + "/") for path in _files_at(target)}
    paths = [path for path in names if not (is_folder and _LITTER.fullmatch(names[path]))]
    if paths and not overwrite:
        raise TargetExistsError(
            f"{target.uri} exists; choose another target, or pass overwrite (--overwrite)"
        )
    for path in paths:
        if folder_files is not None and not re.fullmatch(folder_files, names[path]):
            raise TargetExistsError(
                f"{target.uri} is not an earlier export in this format, as there is {path}; "
                "choose another target"
            )
    return paths


def _is_folder(target: Folder) -> bool:
    if isinstance(target, LocalFolder):
        return os.path.isdir(target.root)
    entry = remote.entry_at(target, target.root)
    return entry is not None and entry["type"] == "directory"


def _files_at(target: Folder) -> list[str]:
    if not isinstance(target, LocalFolder):
        return list(remote.sizes_at(target, target.root))
    if not os.path.isdir(target.root):
        return [target.root] if os.path.exists(target.root) else []
    return list(_local_files(target.root))


def _local_files(folder: str) -> Iterator[str]:
    """Unlike fsspec's `find`, this raises if a folder cannot be listed."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _local_files(entry.path)
            else:
                yield entry.path


def _upload(path: Path, target: Folder, old: list[str]) -> None:
    """Copy a file or a folder to the target, and remove the `old` files that it lacks."""
    files = [path] if path.is_file() else sorted(filter(Path.is_file, path.rglob("*")))
    names = {target.root + str(file).removeprefix(str(path)): file for file in files}
    for name, file in names.items():
        remote.upload(target, file, name)
    for name in set(old) - names.keys():
        target.remove(name.removeprefix(f"{target.root}/"))
