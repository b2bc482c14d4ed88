"""Where an export goes. It is written aside, and takes the target's place only once it is whole."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from expstore.errors import TargetExistsError
from expstore.storage.folder import Folder
from expstore.storage.local import LocalFolder


@contextmanager
def staged(target: Folder, own_names: str | None, *, overwrite: bool) -> Iterator[Path]:
    """A local path to write to: a file, or a folder for files whose paths match `own_names`."""
    _replaceable(target, own_names, overwrite)
    is_local = isinstance(target, LocalFolder)
    with target.translated("write", ""):
        if is_local:
            os.makedirs(os.path.dirname(target.root), exist_ok=True)
        beside = os.path.dirname(target.root) if is_local else None
        scratch = tempfile.TemporaryDirectory(prefix=".expstore-", dir=beside)
    with scratch as folder:
        path = Path(folder, "new")
        if own_names is not None:
            path.mkdir()
        try:
            yield path
        except OSError:
            with target.translated("write", ""):
                raise
        old = _replaceable(target, own_names, overwrite)
        with target.translated("write", ""):
            (_move if is_local else _upload)(path, target, old)


def _replaceable(target: Folder, own_names: str | None, overwrite: bool) -> list[str]:
    """The files that are there now. Only those that an export writes are ever replaced."""
    with target.translated("list", ""):
        found = [path for path in target.fs.find(target.root) if not path.endswith("/")]
        is_folder = target.fs.isdir(target.root)
    if is_folder and own_names is None:
        raise TargetExistsError(f"{target.uri} is a folder; give the name of a file to write")
    if found and not overwrite:
        raise TargetExistsError(
            f"{target.uri} exists; choose another target, or pass overwrite (--overwrite)"
        )
    for path in found if own_names is not None else ():
        if not re.fullmatch(own_names or "", path.removeprefix(target.root + "/")):
            raise TargetExistsError(
                f"{target.uri} is not an earlier export in this format, as there is {path}; "
                "choose another target"
            )
    return found


def _move(path: Path, target: Folder, old: list[str]) -> None:
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as written:
            os.fsync(written.fileno())
    destination = os.path.realpath(target.root)
    if path.is_dir() and os.path.isdir(destination):
        os.rename(destination, path.with_name("old"))
    os.replace(path, destination)


def _upload(path: Path, target: Folder, old: list[str]) -> None:
    files = [path] if path.is_file() else sorted(filter(Path.is_file, path.rglob("*")))
    names = {target.root + str(file).removeprefix(str(path)): file for file in files}
    for name, file in names.items():
        target.fs.put_file(str(file), name)
    for name in set(old) - names.keys():
        target.fs.rm_file(name)
