"""A hidden folder beside a local target, in which the target's next version is put together.

It holds `new`, which takes the target's place once it is whole. A folder cannot be renamed onto
another, so the one that it replaces is first moved in as `old`. The file `owner` names the target
and the machine, and the process holds a claim on it (see `support.claims`). That is how a later
process can prove that a workspace is ours and abandoned, and tidy up after a kill.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from expstore.storage.paths import entry_path
from expstore.support import disk
from expstore.support.claims import claim
from expstore.support.interrupts import uninterrupted

_NAME = re.compile(r"\.expstore-[0-9a-f]{32}")
# Earlier releases left no sign of whether their export is still running.
_EARLIER_NAME = re.compile(r"\.expstore-\w{8}")
# A store names its files by a random number, a version, or a checkpoint's versions and hash.
_NAME_IN_A_STORE = re.compile(r"[0-9a-f]{32}\.\w+|[0-9]{12}(-[0-9a-f-]+)?\.json")
# Where no lock can tell, a workspace that was not written to for this long has no writer.
_ABANDONED_SECONDS = 24 * 3600


class Workspace:
    """Write a file or a folder at `new`, and then call `publish`."""

    def __init__(self, folder: Path, target: Path) -> None:
        self.folder = folder
        self.target = target
        self.new = folder / "new"
        self._old = folder / "old"

    def publish(self) -> None:
        """Durably put `new` in the target's place."""
        for path in (*self.new.rglob("*"), self.new):
            _sync(path)
        with uninterrupted():
            if self.new.is_dir() and self.target.is_dir():
                # After a power cut, only this file says where `old` belongs.
                _sync(self.folder / "owner")
                _sync(self.folder)
                os.rename(self.target, self._old)
            os.replace(self.new, self.target)
        _sync_if_readable(self.target.parent)

    def restore(self) -> bool:
        """Undo a `publish` that stopped between its two renames, and say if there was one."""
        if not (self._old.exists() and self.new.exists()):
            return False
        # This fails, and so keeps `old`, if other files have taken the target's name since.
        os.rename(self._old, self.target)
        _sync_if_readable(self.target.parent)
        return True

    def empty(self) -> None:
        """Remove all but `owner`, which a kill in the middle of this would need."""
        for path in self.folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != "owner":
                path.unlink()


@contextmanager
def workspace_for(target: Path) -> Iterator[Workspace]:
    """A new workspace beside `target`, which is gone when the block ends. Raises `OSError`."""
    _check_can_be_replaced(target)
    folder = target.parent / f".expstore-{uuid.uuid4().hex}"
    workspace = Workspace(folder, target)
    folder.mkdir(mode=0o700)
    try:
        with claim(folder / "owner", create=True) as (owner, _):
            owner.write(json.dumps({"target": target.name, "host": socket.gethostname()}).encode())
            owner.flush()
            try:
                yield workspace
            finally:
                with uninterrupted():
                    workspace.restore()
                    workspace.empty()
    finally:
        _remove_if_empty(folder)


def tidy_up(parent: Path) -> list[str]:
    """Undo and remove what killed processes left in a folder. Returns what to tell the user."""
    try:
        names = os.listdir(parent)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        # Whether the target can be written there is for the writing to find out.
        return []
    messages: list[str] = []
    for name in sorted(names):
        if _EARLIER_NAME.fullmatch(name):
            messages.append(
                f"{parent / name} may be from a killed export of an earlier expstore; "
                "remove it if no export is running"
            )
        elif _NAME.fullmatch(name):
            try:
                messages += _recover(parent / name)
            except (BlockingIOError, FileNotFoundError):
                continue  # Its process lives, or another one has tidied it up.
            except OSError as error:
                messages.append(
                    f"{parent / name} is from a killed export, and was left as it is "
                    f"({error.strerror or error}); take what you need from it and remove it"
                )
    return messages


def _check_can_be_replaced(target: Path) -> None:
    if not target.exists():
        return
    if not (target.is_file() or target.is_dir()):
        # A rename would not write to it, but put a plain file in its place.
        raise OSError("it is a device or a pipe, and not a file")
    if _NAME_IN_A_STORE.fullmatch(target.name):
        for folder in target.parent.resolve().parents:
            if os.path.lexists(folder / entry_path(0)):
                raise OSError(f"it is one of the files of the store at {folder}")


def _recover(folder: Path) -> list[str]:
    """Tidy up another process's workspace. Raises `BlockingIOError` if that process lives."""
    if folder.is_symlink() or not folder.is_dir() or folder.stat().st_uid != os.geteuid():
        return []
    with claim(folder / "owner", create=False) as owner:
        target, host = _target_and_host(owner.file.read(4096))
        if target is None:
            return []
        workspace = Workspace(folder, folder.parent / target)
        messages = []
        # Restoring destroys nothing, so it needs no more proof than that nobody holds the lock.
        if workspace.restore():
            messages.append(f"{workspace.target} was put back, after a killed export had moved it")
        if not owner.is_abandoned(
            is_from_here=host == socket.gethostname(),
            idle_seconds=_ABANDONED_SECONDS,
            contents=chain([folder], folder.rglob("*")),
        ):
            return messages
        workspace.empty()
    _remove_if_empty(folder)
    return messages


def _target_and_host(owner: bytes) -> tuple[str | None, str | None]:
    """The names in an `owner` file, or None for both if we did not write it."""
    with suppress(ValueError):
        match json.loads(owner):
            case {"target": str(target), "host": str(host)} if "/" not in target:
                return target, host
    return None, None


def _remove_if_empty(folder: Path) -> None:
    """Call this once `owner` is closed, since NFS keeps an open file under another name."""
    with suppress(FileNotFoundError):
        if set(os.listdir(folder)) <= {"owner"}:
            (folder / "owner").unlink(missing_ok=True)
            folder.rmdir()


def _sync(path: Path) -> None:
    if path.is_dir():
        disk.sync_folder(path)
        return
    with path.open("rb") as file:
        disk.sync_file(file.fileno())


def _sync_if_readable(folder: Path) -> None:
    # A folder may let us add files to it but not open it.
    if os.access(folder, os.R_OK):
        disk.sync_folder(folder)
