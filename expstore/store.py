"""Opening a store, and writing to it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from expstore.arguments import seconds, whole_number
from expstore.dataset.dataset import Dataset
from expstore.errors import AccessDeniedError, ArgumentError
from expstore.storage.folder import Folder
from expstore.storage.locations import Location, folder_at
from expstore.storage.log import Log
from expstore.storage.opening import open_state
from expstore.storage.state import State
from expstore.writer.appender import Appender
from expstore.writer.options import MAX_BYTES, MAX_ROWS, MAX_SECONDS, WriterOptions
from expstore.writer.writer import Writer


class Store(Dataset):
    """The `Dataset` of all of a store's episodes. Made by `expstore.open`.

    It shows one version: its own writers' commits appear at once, and others' after `refresh()`.
    """

    def __init__(self, state: State, *, writable: bool) -> None:
        super().__init__(state)
        self._writable = writable

    @property
    def _state(self) -> State:
        self._pinned = self._pinned.at(self._pinned.log.own)
        return self._pinned

    def refresh(self) -> None:
        """Move on to the newest version. Datasets made before stay where they are."""
        self._pinned = self._state.latest()

    def writer(
        self,
        *,
        format: Literal["parquet", "jsonl"] = "parquet",
        max_rows: int = MAX_ROWS,
        max_bytes: int = MAX_BYTES,
        max_seconds: float = MAX_SECONDS,
        compress: Iterable[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> Writer:
        """A new writer. Any number of them, in any process, may write to a store at once.

        A shard is committed at `max_rows`, at about `max_bytes` of encoded data, and at least
        every `max_seconds`, even when idle. Parquet compresses every column; JSONL compresses
        images and the columns in `compress`. `dtypes` declares columns' dtypes and permits
        rounding to them. `tags` become columns of each episode's row.
        """
        options = WriterOptions.checked(
            format=format,
            max_rows=max_rows,
            max_bytes=max_bytes,
            max_seconds=max_seconds,
            compress=compress,
            dtypes=dtypes,
            tags=tags,
        )
        return Writer(Appender(self._writable_state(), options))

    def __reduce__(self) -> tuple[Any, ...]:
        log = self._pinned.log
        return _reopen, (log.folder, log.timeout, self.version, self._writable)

    def _writable_state(self) -> State:
        if not self._writable:
            raise AccessDeniedError(
                f"{self.uri} was opened read-only; open it with mode 'a' to write"
            )
        state = self._state
        state.check_writable()
        return state


def open(
    uri: Location,
    mode: Literal["r", "a", "x"] = "r",
    *,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = 120.0,
    single_writer: bool = False,
) -> Store:
    """Open the store at a local path, `s3://bucket/prefix`, or any other fsspec URI.

    Mode "r" reads a store that must exist, "a" also writes and creates it if needed, and "x"
    creates one that must not exist. `version` reads the store as it was after that commit.
    `storage_options` go to fsspec. A write retries unreachable storage for `timeout` seconds.
    `single_writer` is your promise that no other writer runs, which a file system without an
    atomic create-if-absent needs.

    Raises `StoreNotFoundError`, `NotAStoreError`, `StoreExistsError` or `AccessDeniedError`.
    """
    if mode not in ("r", "a", "x"):
        raise ArgumentError(
            f"unknown mode {mode!r}; use 'r' to read, 'a' to append or 'x' to create"
        )
    if version is not None:
        version = whole_number("version", version, least=0)
        if mode != "r":
            raise ArgumentError("an earlier version can only be read; use mode 'r'")
    log = Log(folder_at(uri, storage_options, single_writer), seconds("timeout", timeout))
    return Store(open_state(log, mode, version), writable=mode != "r")


def as_store(store: Store | Location) -> Store:
    """For functions that write, and take a store or its URI."""
    return store if isinstance(store, Store) else open(store, "a")


def _reopen(folder: Folder, timeout: float, version: int, writable: bool) -> Store:
    return Store(State.load(Log(folder, timeout), version), writable=writable)
