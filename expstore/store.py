"""Opening a store, writing to it and looking after it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

from expstore.dataset.dataset import Dataset
from expstore.dataset.view import Head
from expstore.errors import AccessDeniedError, ArgumentError, DamageError, require
from expstore.run.run import Run
from expstore.schema.codecs.codec import Codec
from expstore.storage.folders.folder import Folder
from expstore.storage.folders.locations import Location, folder_at
from expstore.storage.log.log import Log
from expstore.storage.log.opening import open_state
from expstore.storage.log.state import State
from expstore.storage.records.files import ShardFormat
from expstore.support.arguments import consent, duration, naming_typos, seconds, whole_number
from expstore.support.notices import warn
from expstore.support.progress import Progress, reporting
from expstore.upkeep import cards, confirmation, history, repairing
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
    """The `Dataset` of all of a store's episodes, with methods to write and to look after them.

    `expstore.open` makes one. Each commit makes a new *version* of the store, and this object
    shows one version at a time. What it or its own writers commit appears at once. What other
    processes commit appears after `refresh()`.

    A method that changes the store raises `AccessDeniedError` if it was opened read-only.
    """

    def __init__(self, state: State, *, writable: bool) -> None:
        self._head = Head(state)
        self._writable = writable
        super().__init__(self._head)

    @property
    def _state(self) -> State:
        return self._head.current().state

    def refresh(self) -> None:
        """Move on to the newest version. Datasets that were made from this store keep theirs."""
        self._head.refresh()

    @naming_typos()
    def writer(
        self,
        *,
        format: ShardFormat = "parquet",
        max_rows: SupportsIndex = MAX_ROWS,
        max_bytes: SupportsIndex = MAX_BYTES,
        max_seconds: float = MAX_SECONDS,
        compress: Iterable[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        codecs: Mapping[str, str | Codec] | None = None,
        tags: Mapping[str, Any] | None = None,
        env: object = None,
    ) -> Writer:
        """Make a writer. Any number of them, in any process, may write to a store at once.

        Args:
            format: Whether the *shards*, the files that hold steps, are "parquet" or "jsonl".
            max_rows: A shard is committed once it has this many steps.
            max_bytes: A shard is committed at about this much encoded data.
            max_seconds: Steps are committed at least this often, even when the writer is idle.
            compress: The columns that JSONL compresses besides images. Parquet compresses all.
            dtypes: A dict from a column's name to its dtype. Values of a wider dtype are then
                rounded to it, where they would otherwise be refused. `"int32[*]"` or
                `"float32[*,6]"` declares arrays of any length, and `"bytes"` a column of bytes.
            codecs: A dict from the name of a new column of pictures to "png", "jpeg", "h264", "av1"
                or a `Codec`. All but "png" lose some detail as the pictures are written. The name
                of a nested dict, such as "obs", stands for all the pictures in it. A column keeps
                its codec, so later writers need not name it.
            tags: Values that become columns of each episode's row.
            env: The env that the steps are from: Gymnasium's, or any with Gymnasium's spaces. Its
                spec and spaces are kept as `record` keeps them. Steps need not fit the spaces.

        Returns:
            The writer. Its steps are durable once its `flush()` or `close()` returns.

        Raises:
            ArgumentError: An option has a wrong type or value.
            SchemaError: A column that the store has is named with another codec than its own.
            MissingExtraError: A codec is named, and the `video` extra is not installed.
        """
        options = WriterOptions.checked(
            format=format,
            max_rows=max_rows,
            max_bytes=max_bytes,
            max_seconds=max_seconds,
            compress=compress,
            dtypes=dtypes,
            codecs=codecs,
            tags=tags,
        )
        policy = CommitAsYouGo(writable_state(self))
        if env is None:
            return Writer(LivePipeline(policy, options))
        require("gymnasium", extra="gym")
        from expstore.writer.env_pipeline import pipeline_for_env

        return Writer(pipeline_for_env(env, policy, options))

    def run(self, name: str) -> Run:
        """Open a training run's state, which is shared with every process that asks for it.

        Args:
            name: Short printable text. A run that does not exist yet starts out empty.

        Returns:
            The run. It can only be read if the store can only be read.

        Raises:
            ArgumentError: The name is not short printable text.
        """
        if self._writable:
            self._check_writable()
        return Run(self._head.log.folder, name, self._head.log.timeout, self._writable)

    def metrics(self) -> pl.LazyFrame:
        """Query all that runs have published so far, whatever version this store shows.

        Returns:
            A row for each logged value, with the columns `run`, `group`, `name`, `step` and `time`.
            A scalar is in the column `value`, and an array in `values`.
        """
        from expstore.dataset.queries import tables

        return tables.metrics_frame(self._state)

    def evals(self) -> pl.LazyFrame:
        """Query the results of evaluations.

        Returns:
            A row per evaluated episode: `name`, `index`, and the columns of `episodes()`.
        """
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

        Args:
            rows: A row for each evaluated episode, as a DataFrame, a list of dicts or a dict of
                columns. It may have columns of `evals()`, such as `episode_return`, and any other
                column becomes a tag. Without `index` or `episode`, the rows are numbered from 0.
            name: The evaluation's name.
            tags: Values to add to every row.
            overwrite: Whether to replace an evaluation of this name.

        Raises:
            EvalExistsError: The name is taken, and `overwrite` is false.
            SchemaError: A value does not fit its column.
        """
        state = writable_state(self)
        checked = checked_rows(rows, tags)
        Attempt(state, name, {}, overwrite=overwrite, resume=False).finish(checked)

    def tag(self, which: Any, /, **tags: Any) -> int:
        """Set tags of episodes that are already stored, in one durable commit.

        No steps are rewritten. A new value replaces any that the episode's writer gave the tag, or
        gives it later. Earlier versions of the store keep their values. If a tag ends up with
        values of several types, they all read as the widest type, and there is a warning.

        The first call raises the store to format 2, which the first release cannot read.

        Args:
            which: The episodes to tag. It is a condition as in `where`, which is judged at the
                newest version, or an episode's id, or a list of ids. To give each episode its own
                values, pass a table and no `tags`. The table has the column `episode` and a column
                for each tag, and is one of Polars, pandas or Arrow, or a dict of columns.
            **tags: A string, number or bool for each tag. None, or a null in a table, clears it.

        Returns:
            How many episodes matched.

        Raises:
            NotFoundError: An id is not in the store. Nothing is committed.
            SchemaError: A name is reserved, a value is not a scalar, or a table has rows for one
                episode that differ.
            ArgumentError: `which` is none of the above, or there are no tags.
            QueryError: Polars cannot evaluate the condition.
        """
        from expstore.upkeep import tagging

        return tagging.tag(newest_writable_state(self), which, tags)

    def describe(self, /, **values: Any) -> None:
        """Update the store's `card` key by key, in one durable commit.

        The *card* holds JSON values that say what the dataset is. Keys that are not given keep
        their values, and earlier versions keep their own card. Any key may be used, and reports
        and exports know these:

        - `description` and `license` are text.
        - `authors` is a name, or a list of names.
        - `fps` is the number of steps a second.
        - `names` gives a column a name for each element, as in `{"action": ["x", "y"]}`.
        - `reference` gives an env id the returns that count as 0 and as 1, as in
          `{"CartPole-v1": [20, 500]}`.

        Args:
            **values: JSON values, or None to remove a key. Tuples and NumPy arrays become lists.

        Raises:
            ArgumentError: JSON cannot hold a value, a known key has a value of another form, or
                the card would be larger than 1 MiB. Nothing is committed.
        """
        cards.update_card(writable_state(self), values)

    def log(self, limit: SupportsIndex | None = None) -> pl.DataFrame:
        """List the commits up to this version.

        Args:
            limit: How many of the last commits to list. The default is all.

        Returns:
            A row for each commit, oldest first. It has the commit's `version`, `time` and
            `operation`, and a short `detail`. The columns `steps`, `episodes`, `shards_added` and
            `shards_removed` count what the commit wrote or replaced.
        """
        import polars as pl

        limit = None if limit is None else whole_number("limit", limit)
        return pl.DataFrame(list(history.log_rows(self._state, limit)))

    def snapshots(self) -> dict[str, int]:
        """List the snapshots.

        Returns:
            The version of each, by name.
        """
        return dict(self._state.snapshots)

    def snapshot(self, name: str) -> int:
        """Name the version that this store shows, durably. `vacuum` then keeps it readable.

        Args:
            name: Printable text that is not a number.

        Returns:
            That version.

        Raises:
            ArgumentError: The name belongs to another version.
            VacuumedError: The version has already been vacuumed.
        """
        state = writable_state(self)
        history.name_version(state, name)
        return state.version

    def drop_snapshot(self, name: str) -> None:
        """Forget a snapshot, so that `vacuum` may remove what only it needed.

        Args:
            name: The snapshot's name.

        Raises:
            NotFoundError: There is no such snapshot.
        """
        history.drop_name(writable_state(self), name)

    def delete(self, expr: pl.Expr | str) -> int:
        """Delete the episodes that match at the newest version, in one durable commit.

        Steps that a live writer adds to them later are deleted too. Earlier versions still have
        them, and their steps leave the disk with `compact` and then `vacuum`.

        Args:
            expr: A condition, as in `where`.

        Returns:
            How many episodes were deleted.

        Raises:
            QueryError: Polars cannot evaluate the condition.
            StorageError: Live writers kept changing which episodes match.
        """
        from expstore.dataset.queries.where import where_of

        return history.delete(newest_writable_state(self), where_of(expr))

    def compact(
        self,
        *,
        max_rows: SupportsIndex = MAX_ROWS,
        max_bytes: SupportsIndex = MAX_BYTES,
        progress: Progress = None,
    ) -> Compacted:
        """Merge small shards into large Parquet ones, and drop the steps of deleted episodes.

        It also rewrites JSONL shards as Parquet, and gives an index to large shards that lack one.
        Queries and seeded batches give the same results afterwards. Each merge is its own commit,
        so an interrupted compaction keeps what it has done. The replaced shards stay on disk until
        `vacuum` removes them.

        Args:
            max_rows: The most steps that the shards of one merge may have together.
            max_bytes: The most bytes that they may have together.
            progress: True for a bar, or a function to call with the number of shards in each merge.

        Returns:
            How many shards and bytes were replaced, and how many took their place.

        Raises:
            DamageError: A shard is not as it was written.
        """
        limits = WriterOptions.checked(max_rows=max_rows, max_bytes=max_bytes)
        compaction = Compaction(newest_writable_state(self), limits.max_rows, limits.max_bytes)
        with reporting(progress, "compacting") as advance:
            return compaction.run(advance)

    def vacuum(
        self, older_than: timedelta | float = timedelta(days=7), *, dry_run: bool = False
    ) -> Vacuumed:
        """Remove the shards that were replaced long enough ago, unless a snapshot needs them.

        Versions that needed them then raise `VacuumedError`. Files that were uploaded and never
        committed go too, once they are also an hour old. Files that expstore did not write are
        never touched.

        Args:
            older_than: How long ago a shard must have been replaced, as a timedelta or in seconds.
            dry_run: Only say what would be removed. This works on a read-only store.

        Returns:
            The files that were removed, or would be, and their size.

        Raises:
            DamageError: The store is damaged in a way that makes removing files unsafe.
        """
        grace = duration("older_than", older_than)
        if not dry_run:
            self._check_writable()
        vacuum = Vacuum(self._head.log, grace)
        self.refresh()
        return vacuum.run(self._state, dry_run=dry_run)

    def verify(self, *, progress: Progress = None) -> None:
        """Check the log, the checkpoints, the snapshots, the runs, and every row of this version.

        Where folders cannot be listed, it warns of what it cannot check.

        Args:
            progress: True for a bar, or a function to call with 1 for each shard.

        Raises:
            DamageError: The files that it names are damaged. Any other error, such as lack of
                memory, says nothing about the store.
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

        Only a file that is proved damaged twice is dropped. Any other error changes nothing.

        Args:
            dry_run: Only say what would be dropped. This works on a read-only store.
            confirm: A function that is first called with what would be dropped. If it returns
                false, nothing changes.
            progress: As in `verify`.
            accept_missing: Go ahead even if so much is missing that the store looks partly copied.
                Pass it only if you know that those files are gone for good.

        Returns:
            What was dropped, or would be: the `damaged` files, the ids of the deleted `episodes`,
            and the number of `steps`. The object counts as false if the store is sound.

        Raises:
            DamageError: A log entry is damaged, or the store looks partly copied and
                `accept_missing` is false.
        """
        accept_missing = consent("accept_missing", accept_missing)
        if not dry_run:
            self._check_writable()
        self.refresh()
        examination = examine(self._state, progress, "examining")
        repair = repairing.plan(examination)
        if not accept_missing and (doubt := confirmation.reason_to_doubt(examination.files)):
            if not dry_run:
                raise DamageError(f"nothing was repaired: {doubt}")
            warn(doubt)
        if repair and not dry_run and (confirm is None or confirm(repair)):
            repairing.carry_out(examination)
            # The present view may have been read from the checkpoints that were just replaced.
            self._head.reload()
        return repair

    def _check_writable(self) -> None:
        if not self._writable:
            raise AccessDeniedError(
                f"{self.uri} was opened read-only; open it with mode 'a' to write"
            )
        self._state.check_writable()

    def __reduce__(self) -> tuple[Any, ...]:
        log = self._head.log
        return _reopen, (log.folder, log.timeout, self.version, self._writable)


@naming_typos()
def open(
    uri: Location,
    mode: Literal["r", "a", "x"] = "r",
    *,
    version: SupportsIndex | str | None = None,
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

    Returns:
        The store, at `version` or else at its newest version.

    Raises:
        StoreNotFoundError: There is no store, in mode "r", or no such bucket.
        NotAStoreError: The location holds other files.
        StoreExistsError: There is a store, in mode "x".
        AccessDeniedError: The credentials or permissions do not allow the mode.
        NotFoundError: There is no such version or snapshot, or it was vacuumed.
        UnsupportedError: The file system cannot be written to safely.
        ArgumentError: An option has a wrong type or value.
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
    """The store itself, or the one at this location, opened for writing and created if needed."""
    return store if isinstance(store, Store) else open(store, "a")


def as_dataset(dataset: Dataset | Location) -> Dataset:
    """The dataset itself, or the store at this location, opened for reading."""
    return dataset if isinstance(dataset, Dataset) else open(dataset)


def writable_state(store: Store) -> State:
    """The version that a store shows, for a commit to build on.

    Raises `AccessDeniedError` if the store was opened read-only, and `UnsupportedError` if only a
    later release may write to it.
    """
    store._check_writable()
    return store._state


def newest_writable_state(store: Store) -> State:
    """`writable_state`, once the store has moved on to the newest version."""
    store._check_writable()
    store.refresh()
    return writable_state(store)


# Released pickles name this function, so it stays here with these parameters.
def _reopen(folder: Folder, timeout: float, version: int, writable: bool) -> Store:
    return Store(State.load(Log(folder, timeout), version), writable=writable)
