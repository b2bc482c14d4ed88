"""Finding or creating the store at a location."""

from expstore.errors import (
    DamageError,
    NotAStoreError,
    StoreExistsError,
    StoreNotFoundError,
    UnsupportedError,
)
from expstore.storage.log.commit import Committer
from expstore.storage.log.log import Log
from expstore.storage.log.state import State
from expstore.storage.paths import LOG, entry_path
from expstore.storage.records.entry import Entry
from expstore.support.notices import warn


def open_state(log: Log, mode: str, version: int | str | None) -> State:
    """The state to open a store at, creating the store if need be. See `expstore.open`."""
    folder = log.folder
    if mode != "r" and not folder.is_writable:
        raise UnsupportedError(
            f"{folder.uri} can only be read through a cache, a zip file or symbolic links; "
            "use mode 'r', or write to the store itself"
        )
    first_entry = log.read_bytes(0)
    was_created = False
    if first_entry is None and not _holds_a_log(log):
        if mode == "r":
            raise StoreNotFoundError(
                f"there is no store at {folder.uri}; check the location. "
                "On a disk or in a bucket, writing to it (mode 'a') creates one"
            )
        was_created = Committer(log).try_slot(0, Entry(operation="create"))
    if mode == "x" and not was_created:
        raise StoreExistsError(f"there is already a store at {folder.uri}; mode 'a' appends to it")

    state = _newest_state(log, version)
    if version is not None:
        version = state.version_named(version) if isinstance(version, str) else version
        state.check_not_vacuumed(version)
        state = State.load(log, version)
    if mode != "r":
        state.check_writable()
        if data := first_entry or log.read_bytes(0):
            folder.check_can_create(entry_path(0), data)
    return state


def _newest_state(log: Log, wanted: int | str | None) -> State:
    """The newest state, or the last one before a damaged entry if the `wanted` version is in it."""
    try:
        return State.load(log)
    except DamageError as error:
        sound = State.load_up_to_damage(log)
        if sound is None:
            raise
        if isinstance(wanted, int) and wanted <= sound.version:
            return sound
        if isinstance(wanted, str) and wanted in sound.snapshots:
            warn(f"{error}; {wanted!r} is taken to name what it did at version {sound.version}")
            return sound
        raise DamageError(
            f"{error}; restore it from a copy, or read the store as it was before, with "
            f"version={sound.version} (--version {sound.version})"
        ) from error


def _holds_a_log(log: Log) -> bool:
    """Whether there is a log. Raises `NotAStoreError` if there are only other people's files."""
    if not log.folder.can_list:
        return log.highest(-1) >= 0
    names = [n for n in log.folder.names() if not n.startswith(".") and n != "lost+found"]
    # Another process may have just created the store, or the log may have lost its start.
    if LOG in names and log.highest(-1) >= 0:
        return True
    if others := [name for name in names if name != LOG]:
        raise NotAStoreError(
            f"{log.folder.uri} is not an expstore: there is {others[0]!r}, and no commit log; "
            "give a store's location, or a new or empty folder to write to; "
            "another tool's data must be imported first"
        )
    return False
