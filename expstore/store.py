"""Opening a store, writing to it and looking after it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from expstore.dataset.dataset import Dataset
from expstore.dataset.view import Head
from expstore.errors import AccessDeniedError, ArgumentError, DamageError
from expstore.run.run import Run
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.locations import Location, folder_at
from expstore.storage.log.log import Log
from expstore.storage.log.opening import open_state
from expstore.storage.log.state import State
from expstore.support.arguments import duration, naming_typos, seconds, whole_number
from expstore.support.notices import warn
from expstore.support.progress import Progress, reporting
from expstore.upkeep import confirmation, history, repairing
from expstore.upkeep.compaction import Compacted, Compaction
from expstore.upkeep.examination import examine, verify
from expstore.upkeep.vacuuming import Vacuum, Vacuumed
from expstore.writer.evals.attempts import Attempt
from expstore.writer.evals.given_rows import checked_rows
from expstore.writer.options import MAX_BYTES, MAX_ROWS, MAX_SECONDS, WriterOptions
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.pipeline.policies import CommitAsYouGo
from expstore.writer.writer import Writer

if TYPE_CHECKING:
    import polars as pl


class Store(Dataset):
    """The `Dataset` of all of a store's episodes. Made by `expstore.open`.

    It shows one version: its own writers' commits appear at once, and others' after `refresh()`.
    """

    def __init__(self, state: State, *, writable: bool) -> None:
        self._head = Head(state)
        self._writable = writable
        super().__init__(self._head)

    @property
    def _state(self) -> State:
        return self._head.current().state

    def refresh(self) -> None:
        """Move on to the newest version. Datasets made before stay where they are."""
        self._head.refresh()

    @naming_typos()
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
        return Writer(LivePipeline(CommitAsYouGo(writable_state(self)), options))

    def run(self, name: str) -> Run:
        """The training state of this name, shared with every process that asks for it."""
        if self._writable:
            writable_state(self)
        return Run(self._head.log.folder, name, self._head.log.timeout, self._writable)

    def metrics(self) -> pl.LazyFrame:
        """All that runs have published so far, whatever version this store shows.

        The columns are `run`, `group`, `name`, `step`, `time`, and `value` or else `values`.
        """
        from expstore.dataset.queries import tables

        return tables.metrics_frame(self._state)

    def evals(self) -> pl.LazyFrame:
        """A row per evaluated episode: `name`, `index`, and the columns of `episodes()`."""
        from expstore.dataset.queries import tables

        return tables.evals_frame(self._state)

    @naming_typos()
    def add_evals(
        self,
        rows: Any,
        *,
        name: str,
        tags: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Add results that were computed elsewhere, durably and all at once.

        `rows` is a DataFrame, a list of dicts or a dict of columns. Built-in columns that it lacks
        are null, `index` counts the rows, and other columns are tags. Raises `EvalExistsError` if
        the name is taken, unless `overwrite`.
        """
        state, checked = writable_state(self), checked_rows(rows, tags)
        Attempt(state, name, {}, overwrite=overwrite, resume=False).finish(checked)

    def log(self, limit: int | None = None) -> pl.DataFrame:
        """A row for each commit up to this version, or for the last `limit`, oldest first."""
        import polars as pl

        limit = None if limit is None else whole_number("limit", limit)
        return pl.DataFrame(list(history.describe(self._state, limit)))

    def snapshots(self) -> dict[str, int]:
        """The version of each snapshot, by name."""
        return dict(self._state.snapshots)

    def snapshot(self, name: str) -> int:
        """Name the version that this store shows, and return it. `vacuum` keeps it readable.

        Raises `ArgumentError` if the name belongs to another version.
        """
        state = writable_state(self)
        history.name_version(state, name)
        return state.version

    def drop_snapshot(self, name: str) -> None:
        """Forget a snapshot, so that `vacuum` may remove what only it needed."""
        history.drop_name(writable_state(self), name)

    def delete(self, expr: pl.Expr) -> int:
        """Delete the episodes that match at the newest version, and return how many.

        Steps that a live writer adds to them later are deleted too. Earlier versions still have
        them, and their steps leave the disk with `compact` and then `vacuum`.
        """
        from expstore.dataset.queries.where import Where

        return history.delete(newest_writable_state(self), Where(expr))

    def compact(
        self, *, max_rows: int = MAX_ROWS, max_bytes: int = MAX_BYTES, progress: Progress = None
    ) -> Compacted:
        """Merge shards that together fit this size into Parquet ones, and drop deleted steps.

        No answer and no seeded batch changes. Each merge is its own commit, so an interrupted
        compaction keeps what it has done. `progress` is True for a bar, or a function that is
        called with the number of shards in each merge.
        """
        limits = WriterOptions.checked(max_rows=max_rows, max_bytes=max_bytes)
        compaction = Compaction(newest_writable_state(self), limits.max_rows, limits.max_bytes)
        with reporting(progress, "compacting") as advance:
            return compaction.run(advance)

    def vacuum(
        self, older_than: timedelta | float = timedelta(days=7), *, dry_run: bool = False
    ) -> Vacuumed:
        """Remove shards that were replaced longer ago than this, a timedelta or seconds.

        Versions that needed them then raise `VacuumedError`; snapshots are spared. Files that
        were uploaded and never committed go too, once they are also an hour old. Files that
        expstore did not write are never touched. A dry run works on a read-only store.
        """
        grace = duration("older_than", older_than)
        if not dry_run:
            writable_state(self)
        vacuum = Vacuum(self._head.log, grace)
        self.refresh()
        return vacuum.run(self._state, dry_run=dry_run)

    def verify(self, *, progress: Progress = None) -> None:
        """Check the log, the checkpoints, the snapshots, the runs, and every row of this version.

        Raises `DamageError`, naming the files. Any other error, such as lack of memory, says
        nothing about the store. Warns of what it cannot check where folders cannot be listed.
        `progress` is True for a bar, or a function that is called with 1 for each shard.
        """
        verify(self._state, progress)

    def repair(
        self,
        *,
        dry_run: bool = False,
        confirm: Callable[[repairing.Repair], bool] | None = None,
        progress: Progress = None,
        accept_missing: bool = False,
    ) -> repairing.Repair:
        """Drop damaged files in a new commit, with every episode that had steps in them.

        Returns what goes, which is false if the store is sound. Nothing changes in a dry run, or
        if `confirm` is shown that and returns false. `progress` is as for `verify`.

        Only a file that is proved damaged twice is dropped; any other error changes nothing.
        Raises `DamageError` for a damaged log entry, and for a store that looks partly copied,
        unless `accept_missing` says that the files which it lacks are gone for good.
        """
        if not dry_run:
            writable_state(self)
        self.refresh()
        found = examine(self._state, progress, "examining")
        repair = repairing.plan(found)
        if not accept_missing and (doubt := confirmation.doubt_about_losses(found)):
            if not dry_run:
                raise DamageError(f"nothing was repaired: {doubt}")
            warn(doubt)
        if repair and not dry_run and (confirm is None or confirm(repair)):
            repairing.carry_out(found)
            # What it holds may have come from the checkpoints that were just replaced.
            self._head.reload()
        return repair

    def __reduce__(self) -> tuple[Any, ...]:
        log = self._head.log
        return _reopen, (log.folder, log.timeout, self.version, self._writable)


@naming_typos()
def open(
    uri: Location,
    mode: Literal["r", "a", "x"] = "r",
    *,
    version: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = 120.0,
    single_writer: bool = False,
    follow_symlinks: bool = False,
) -> Store:
    """Open a store, or create one.

    Args:
        uri: A local path, or a URI such as `s3://bucket/prefix`, `gs://`, `az://`, `https://`,
            `hf://` or `simplecache::https://`.
        mode: "r" reads a store that must exist. "a" also writes, and creates the store if needed.
            "x" creates one that must not exist.
        version: A number or a snapshot's name, to read the store as it was then.
        storage_options: Passed to the fsspec file system, such as credentials and an endpoint.
        timeout: For how many seconds a read or a write is retried while remote storage fails or
            hangs, before it raises `UnreachableError` or `CommitUnknownError`.
        single_writer: Your promise that only this machine writes to the store. A file system that
            cannot create a file only if it is absent needs it.
        follow_symlinks: Read a store whose files are symbolic links, as in the caches of Hugging
            Face and DVC. They can lead to any file of yours, so trust the store first.

    Raises:
        StoreNotFoundError: There is no store, in mode "r", or no such bucket.
        NotAStoreError: The location holds other files.
        StoreExistsError: There is a store, in mode "x".
        AccessDeniedError: The credentials or permissions do not allow the mode.
        UnsupportedError: The file system cannot be written to safely.
    """
    if mode not in ("r", "a", "x"):
        raise ArgumentError(
            f"unknown mode {mode!r}; use 'r' to read, 'a' to append or 'x' to create"
        )
    if version is not None:
        if not isinstance(version, str):
            version = whole_number("version", version, least=0)
        if mode != "r":
            raise ArgumentError("an earlier version can only be read; use mode 'r'")
    folder = folder_at(uri, storage_options, single_writer, follow_symlinks)
    log = Log(folder, seconds("timeout", timeout))
    return Store(open_state(log, mode, version), writable=mode != "r")


def as_store(store: Store | Location) -> Store:
    """For functions that write, and take a store or its URI."""
    return store if isinstance(store, Store) else open(store, "a")


def as_dataset(dataset: Dataset | Location) -> Dataset:
    """For functions that read, and take a dataset or a store's URI."""
    return dataset if isinstance(dataset, Dataset) else open(dataset)


def writable_state(store: Store) -> State:
    """The version that a store shows, for a commit to build on.

    Raises `AccessDeniedError` if the store was opened read-only, and `UnsupportedError` if only a
    later release may write to it.
    """
    if not store._writable:
        raise AccessDeniedError(f"{store.uri} was opened read-only; open it with mode 'a' to write")
    state = store._state
    state.check_writable()
    return state


def newest_writable_state(store: Store) -> State:
    """`writable_state`, once the store has moved on to the newest version."""
    writable_state(store)
    store.refresh()
    return writable_state(store)


def _reopen(folder: Folder, timeout: float, version: int, writable: bool) -> Store:
    return Store(State.load(Log(folder, timeout), version), writable=writable)
