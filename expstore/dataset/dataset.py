"""`Dataset`, the public way to read a store.

Its methods import what needs Polars, Numba or Ray only when they are called. A process that only
writes starts faster that way, and may still fork.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsIndex

from expstore.dataset.filters import Filter, IdRange, finished, shares
from expstore.dataset.reading.arrays import read_batch
from expstore.dataset.reading.projection import Projection
from expstore.dataset.reading.selection import Selection
from expstore.dataset.rings.feed import Feed
from expstore.dataset.view import Head, Layer, View, reopen
from expstore.errors import NotFoundError
from expstore.schema.columns import Columns, Schema
from expstore.schema.declarations import declared_dtypes
from expstore.schema.nesting import Batch
from expstore.storage.log.state import State
from expstore.storage.records.documents import Document
from expstore.support.arguments import naming_typos, truth, whole_number
from expstore.support.notices import warn
from expstore.support.progress import Progress, check_progress, reporting

if TYPE_CHECKING:
    import polars as pl

    from expstore.dataset.rings.batches import Batches
    from expstore.replay.ring import RingBuffer
    from expstore.replay.sampling.plans.options import Goals, Offsets


class Dataset:
    """A read-only selection of a store's episodes, pinned to one version.

    It holds no steps and pickles by reference. `len(dataset)` counts its steps.
    """

    def __init__(self, shown: View | Head) -> None:
        self._shown = shown

    @property
    def _view(self) -> View:
        """A `Store` may show a later view each time, so a method should ask only once."""
        return self._shown.current()

    @property
    def uri(self) -> str:
        """Where the store is, without any credentials."""
        return self._shown.log.folder.uri

    @property
    def version(self) -> int:
        """The number of the last commit that this shows."""
        return self._view.state.version

    @property
    def schema(self) -> Schema:
        """The step columns by flat name, each with the `dtype` and `shape` of one row."""
        view = self._view
        # Unless columns are derived, the episodes table need not be read.
        return view.selection.schema if view.layers else view.state.schema

    @property
    def card(self) -> Document:
        """A copy of the values that `Store.describe` had set as of this version."""
        return copy.deepcopy(self._view.state.card)

    def envs(self) -> list[Document]:
        """Describe the envs in which these episodes were recorded.

        Returns:
            Each env's `spec`, `observation_space` and `action_space`, as plain data.
        """
        view = self._view
        used = set(view.episodes["_env"].unique().to_pylist())
        return [copy.deepcopy(env) for key, env in view.state.envs.items() if key in used]

    def info(self) -> dict[str, Any]:
        """Sum up the dataset. On a web server without listings, warn that runs cannot be found.

        Returns:
            Counts, sizes, returns, columns and the card, as `expstore info --json` prints them.
        """
        from expstore.dataset.summary import summary

        return summary(self._view)

    def __len__(self) -> int:
        return self._view.selection.rows

    @naming_typos()
    def steps(self, *, next_obs: bool = False) -> pl.LazyFrame:
        """Query the steps with Polars. A query reads only the columns that it uses.

        A slice, or a filter on `episode`, also reads only the row groups that hold those rows.

        Args:
            next_obs: Whether to add `next_obs`. It is null where the next observation is unknown
                and the step is not terminated.

        Returns:
            A row per step, with nested columns flat (`obs/pixels`) and images as bytes. Each
            episode's rows are in `t` order; sort for any other order.
        """
        from expstore.dataset.queries.steps import steps_frame

        return steps_frame(self._view.selection, next_obs)

    def episodes(self) -> pl.LazyFrame:
        """Query the episodes with Polars. This opens no step shard.

        Returns:
            A row per episode, ordered by id.
        """
        from expstore.dataset.queries import tables

        return tables.episodes_frame(self._view.episodes)

    def where(self, expr: pl.Expr | str) -> Dataset:
        """Select episodes. Nothing is copied.

        Args:
            expr: A condition over `episodes()`, as a Polars expression or as SQL text such as
                "checkpoint > 3". One that draws at random is drawn only once.

        Returns:
            The episodes for which it is true. A condition on a tag that an episode lacks is
            null, and so is its negation. To keep such episodes, write "bad IS NOT TRUE".

        Raises:
            QueryError: The expression cannot be evaluated, or is not Boolean.
        """
        from expstore.dataset.queries.where import where_of

        where = where_of(expr)
        view = self._view
        return Dataset(view.narrowed(where.repeatable(view.episodes)))

    def with_columns(
        self, *exprs: pl.Expr | str | Sequence[pl.Expr | str], **named: pl.Expr | str
    ) -> Dataset:
        """Add or replace step columns. Each is computed when it is first read, and is not stored.

        It warns if it leaves out unfinished episodes, and if an expression is evidently meant to
        compare episodes, as `.mean().over("group")` is.

        Args:
            *exprs: Each is evaluated over one episode's steps at a time, in `t` order, and can use
                the columns of `episodes()` by name.
            **named: More such expressions, by the name of their result.

        Returns:
            The finished episodes, with those columns. Its `episodes()` keeps the stored returns.

        Raises:
            QueryError: An expression cannot be evaluated, as when a `return_to_go` meets a reward
                of several numbers.
            SchemaError: An expression would replace `obs` or a flag.
        """
        from expstore.dataset.queries import derived

        view = self._view
        layer = tuple(derived.for_each_agent(derived.layer_of(exprs, named), view.selection.schema))
        result = Dataset(view.narrowed(finished, layer))
        derived.warn_of_unfinished(view.episodes)
        episode_columns = set(view.episodes.column_names) - set(view.selection.schema)
        derived.warn_of_comparisons(layer, episode_columns)
        return result

    @naming_typos()
    def split(
        self, fractions: Iterable[float], *, seed: SupportsIndex = 0, by: str | None = None
    ) -> list[Dataset]:
        """Deal each episode to one of several datasets, at random.

        Args:
            fractions: The probability of each dataset. They must add up to 1.
            seed: An episode's side depends only on this and its id, so it stays the same as the
                store grows.
            by: A tag, or another column of `episodes()`, whose value decides in place of the id.
                Episodes with equal values are on one side, in any store. One without a value is
                dealt by its id, so it may change sides if it gets a value later.

        Returns:
            A dataset for each fraction. Their sizes are close to the fractions, but not exact.
            With few episodes or few values of `by`, one may be empty.

        Raises:
            ArgumentError: The fractions do not add up to 1.
            NotFoundError: The episodes have no column `by`.
        """
        view = self._view
        sides = shares(fractions, seed, by, view.filters)
        return [Dataset(view.narrowed(side)) for side in sides]

    @naming_typos()
    def stats(
        self, columns: Columns = None, *, progress: Progress = None
    ) -> dict[str, dict[str, Any]]:
        """Compute statistics of each column's rows that are not null. Steps are streamed.

        Args:
            columns: As in `read`. Text is left out, with a warning. So are images unless they are
                named here, and they have no quantiles.
            progress: True for a bar, or a function to call with the number of steps just read.

        Returns:
            For each flat name, `count`, and `mean`, `std`, `min`, `max`, `q01`, `q05`, `q25`,
            `q50`, `q75`, `q95` and `q99` as float64 in the shape of one row, as NumPy gives them.

        Raises:
            NotFoundError: There is no such column.
            SchemaError: `columns` names nothing but text.
        """
        from expstore.dataset.reading.statistics import statistics

        selection = self._steps_to_read()
        with reporting(progress, "steps", selection.rows) as advance:
            return statistics(selection, columns, advance)

    @naming_typos()
    def fingerprint(self, *, progress: Progress = None) -> str:
        """Identify the content, for citing it. This reads every step.

        It covers each step's values and each episode's outcome, seed and tags. It does not depend
        on ids, times, order or files, so compacting and copying keep it, as do later releases.

        Args:
            progress: True for a bar, or a function to call with the number of steps just read.

        Returns:
            32 hexadecimal digits.
        """
        from expstore.dataset.fingerprint import fingerprint

        view = self._view
        with reporting(progress, "steps", view.selection.rows) as advance:
            return fingerprint(view, advance)

    @naming_typos()
    def to_ray(self, columns: Columns = None, *, fill: Mapping[str, Any] | None = None) -> Any:
        """Read the steps with Ray Data, whose tasks read whole episodes in parallel.

        Args:
            columns: As in `read`. Only these are decoded.
            fill: As in `read`.

        Returns:
            A Ray Dataset with a row per step, and flat names. Pictures are decoded, and each row of
            a variable-length column is an array of its own length.

        Raises:
            NotFoundError: There is no such column.
            MissingExtraError: Ray is not installed.
        """
        from expstore.dataset.ray_source import read_with_ray

        view = self._view
        return read_with_ray(view, Projection.of(view.selection, columns, fill, strings=True))

    def sql(self, query: str) -> pl.DataFrame:
        """Run a query in Polars' SQL.

        Args:
            query: It can use the tables `steps`, `episodes`, `evals` and `metrics`.

        Returns:
            The query's result.

        Raises:
            QueryError: Polars cannot run the query.
        """
        from expstore.dataset.sql import run_sql

        return run_sql(query, self._view)

    @naming_typos()
    def read(
        self,
        columns: Columns = None,
        *,
        fill: Mapping[str, Any] | None = None,
        progress: Progress = None,
    ) -> Batch:
        """Read every step into memory.

        Args:
            columns: A name, a list of names, or a function that tests each flat name. The default
                is the columns without nulls, plus `next_obs` and `has_next`, and it warns of those
                that it leaves out.
            fill: For a column's name, the value to put in place of its nulls.
            progress: True for a bar, or a function to call with the number of steps just read.

        Returns:
            NumPy arrays of shape (steps, ...), ordered by (episode, t) and nested as written. A row
            with no successor repeats `obs`, and is false in `has_next` unless it is terminated.

        Raises:
            NotFoundError: There is no such column.
            SchemaError: A column that `columns` names has nulls, and no fill.
            TooLargeError: The steps do not fit in memory.
            DamageError: A shard is not as it was written. The message names the file.
        """
        selection = self._steps_to_read()
        projection = Projection.of(selection, columns, fill, strings=True)
        with reporting(progress, "steps", selection.rows) as advance:
            return read_batch(selection, projection, advance)

    @naming_typos()
    def episode(
        self, id: SupportsIndex, columns: Columns = None, *, fill: Mapping[str, Any] | None = None
    ) -> Batch:
        """Read one episode into memory.

        Args:
            id: Its value in the `episode` column.
            columns: As in `read`.
            fill: As in `read`.

        Returns:
            Its steps, as `read` gives them.

        Raises:
            NotFoundError: The episode is not in this dataset, or has no steps.
        """
        id = whole_number("an episode's id", id, least=-(2**63))
        view = self._view
        start, stop = IdRange(range(id, id + 1)).bounds(view.episodes)
        row = view.episodes[start:stop]
        selection = Selection.of(view.state, row, view.derivation)
        if not selection.rows:
            reason = "was recorded without its steps" if len(row) else "is not in this dataset"
            raise NotFoundError(f"episode {id} {reason}; episodes() lists the ids")
        return read_batch(selection, Projection.of(selection, columns, fill, strings=True))

    def files(self) -> list[str]:
        """List the step shards to read for these episodes. They may hold other episodes too.

        That includes deleted ones, so keep only the rows whose `episode` is in `episodes()`.

        Returns:
            Their paths or URIs, oldest first.
        """
        view = self._view
        return [view.log.folder.locate(shard.path) for shard in view.selection.shards]

    @naming_typos()
    def ring(
        self,
        capacity: SupportsIndex | None = None,
        *,
        columns: Columns = None,
        dtypes: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
        path: str | os.PathLike[str] | None = None,
        seed: SupportsIndex | None = None,
        progress: Progress = None,
    ) -> RingBuffer:
        """Decode the steps into a memory-mapped file to sample from, a block at a time.

        Args:
            capacity: How many of the newest steps to keep. Without one, the ring grows.
            columns: As in `read`, except that strings are left out unless they are requested.
            dtypes: For a column's name, the dtype to convert it to, with rounding.
            fill: As in `read`.
            path: A local file to keep the ring in. If it has the same ring, that is mapped and
                nothing is decoded. Another dataset's ring is replaced; anything else is refused.
            seed: The seed of the ring's sampling.
            progress: True for a bar, or a function to call with the number of rows in each block.

        Returns:
            The filled ring. Its `refresh()` adds the steps that are committed later.

        Raises:
            NotFoundError: There is no such column.
            SchemaError: A column that `columns` names has nulls, and no fill.
            DamageError: A shard is not as it was written.
        """
        from expstore.replay.ring import RingBuffer, follow

        check_progress(progress)
        ring = RingBuffer(capacity, dtypes=dtypes, seed=seed)
        # The ring pickles its choice of columns, and an iterator would not survive that.
        columns = list(columns) if isinstance(columns, Iterator) else columns
        project = partial(Projection.of_ring, columns, declared_dtypes(dtypes), fill)
        steps = min(len(self), ring.capacity or len(self))
        with reporting(progress, "steps", steps) as advance:
            follow(ring, feed_of(self, project), path, advance)
        return ring

    @naming_typos()
    def batches(
        self,
        batch_size: SupportsIndex,
        *,
        capacity: SupportsIndex,
        epochs: SupportsIndex | None = 1,
        drop_last: bool = False,
        seed: SupportsIndex = 0,
        rank: SupportsIndex = 0,
        world_size: SupportsIndex = 1,
        columns: Columns = None,
        dtypes: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
        n_step: SupportsIndex = 1,
        gamma: float = 0.99,
        offsets: Offsets | None = None,
        goals: Goals | None = None,
    ) -> Batches:
        """Stream shuffled batches from any amount of data, reading ahead in the background.

        Args:
            batch_size: The steps in a batch.
            capacity: The most steps to hold in rings at a time. The steps that their windows
                and goals need come on top.
            epochs: How many passes to make, or None for no end. Each has every step that
                `ring().sample` can draw, exactly once.
            drop_last: Whether to leave out the last batch of an epoch if it is short.
            seed: The seed of the order. Every rank must use the same.
            rank: Which of the `world_size` shares this process gets, counted from 0.
            world_size: How many equal shares the steps are divided into.
            columns: As in `ring`.
            dtypes: As in `ring`.
            fill: As in `read`.
            n_step: As in `RingBuffer.sample`. Like `offsets` and `goals`, it sees whole episodes,
                wherever their steps are stored and whichever rank has them.
            gamma: As in `RingBuffer.sample`.
            offsets: As in `RingBuffer.sample`.
            goals: As in `RingBuffer.sample`. Random ones come from the steps that are loaded.

        Returns:
            An iterator of batches, which can be resumed from its `state_dict()`.

        Raises:
            ArgumentError: An option is out of range, or `rank` is not below `world_size`.
            NotFoundError: There is no such column.
        """
        from expstore.dataset.rings.batches import Batches
        from expstore.replay.sampling.plans.surroundings import Surroundings

        selection = self._view.selection
        return Batches(
            selection,
            Projection.of_ring(columns, declared_dtypes(dtypes), fill, selection),
            Surroundings(n_step, gamma, offsets, goals),
            batch_size=whole_number("batch_size", batch_size),
            epochs=None if epochs is None else whole_number("epochs", epochs, least=0),
            drop_last=truth("drop_last", drop_last),
            capacity=whole_number("capacity", capacity),
            world_size=whole_number("world_size", world_size),
            seed=whole_number("seed", seed, least=0),
            rank=whole_number("rank", rank, least=0),
        )

    def __repr__(self) -> str:
        view = self._view
        evaluations = len(view.state.evaluations)
        more = f", {evaluations:,} evaluations" if evaluations else ""
        return (
            f"<{type(self).__name__} {self.uri} at version {view.state.version}: "
            f"{len(view.episodes):,} episodes, {view.selection.rows:,} steps{more}>"
        )

    def _repr_html_(self) -> str:
        from expstore.dataset.summary import as_html

        return as_html(type(self).__name__, self.info())

    def __reduce__(self) -> tuple[Any, ...]:
        _, reference = self._view.__reduce__()
        return _reopen, reference

    def _steps_to_read(self) -> Selection:
        """The selection, after a warning if it is empty only because no steps were stored."""
        view = self._view
        if len(view.episodes) and not view.selection.rows:
            warn(
                f"there are no steps, since all {len(view.episodes):,} episodes were stored "
                "without theirs, as with keep_steps=False; episodes() has their returns and lengths"
            )
        return view.selection


def view_of(dataset: Dataset) -> View:
    """The episodes and steps that a dataset shows now. This is how other packages read them."""
    return dataset._view


def narrowed(dataset: Dataset, keep: Filter) -> Dataset:
    """Those of a dataset's episodes that pass a filter."""
    return Dataset(dataset._view.narrowed(keep))


def frozen(dataset: Dataset) -> Dataset:
    """The same episodes, pinned and computed now, so that a forked worker needs no Polars."""
    view = dataset._view
    _ = view.selection.derived
    return Dataset(view)


def feed_of(dataset: Dataset, project: Callable[[Selection], Projection]) -> Feed:
    """A source of the dataset's steps for a ring. `project` chooses the columns."""
    view = dataset._view
    return Feed(view.selection, partial(_select, view.filters, view.layers), project)


# Released pickles name the next two functions, so they stay here and keep their parameters.


def _select(
    filters: tuple[Filter, ...], layers: tuple[Layer, ...], state: State, since: State | None = None
) -> Selection:
    view = View(state, filters, layers)
    return view.selection if since is None else view.selection_since(since)


def _reopen(*reference: Any) -> Dataset:
    return Dataset(reopen(*reference))
