"""The public, read-only view of a store."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from expstore.dataset.filters import Filter, IdRange, Keep, finished, shares
from expstore.dataset.reading.arrays import read_batch
from expstore.dataset.reading.projection import Projection
from expstore.dataset.reading.selection import Selection
from expstore.dataset.rings.feed import Feed
from expstore.dataset.view import Head, Layer, View, reopen
from expstore.errors import NotFoundError
from expstore.schema.casting import declared_dtypes
from expstore.schema.columns import Columns, Schema
from expstore.schema.nesting import Batch
from expstore.storage.log.state import State
from expstore.storage.records.documents import Document
from expstore.support.arguments import naming_typos, whole_number
from expstore.support.notices import warn
from expstore.support.progress import Progress, check_progress, reporting

if TYPE_CHECKING:
    import polars as pl

    from expstore.dataset.rings.batches import Batches
    from expstore.replay.ring import RingBuffer


class Dataset:
    """A read-only selection of a store's episodes, pinned to one version.

    It holds no steps and pickles by reference. `len(dataset)` counts its steps.
    """

    def __init__(self, shown: View | Head) -> None:
        self._shown = shown

    @property
    def _view(self) -> View:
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
        return view.selection.schema if view.layers else view.state.schema

    def envs(self) -> list[Document]:
        """Each recorded env's `spec`, `observation_space` and `action_space`, as plain data."""
        view = self._view
        episodes = view.episodes
        selection = view.selection
        used = set(episodes["_env"].unique().to_pylist())
        return [env for key, env in selection.state.envs.items() if key in used]

    def info(self) -> dict[str, Any]:
        """Counts, sizes, returns and columns, as `expstore info --json` prints them.

        On a web server without listings it warns that it cannot find the runs.
        """
        from expstore.dataset.queries import tables

        view = self._view
        return tables.summary(view.episodes, view.selection)

    def __len__(self) -> int:
        return self._view.selection.rows

    @naming_typos()
    def steps(self, *, next_obs: bool = False) -> pl.LazyFrame:
        """A row per step, with nested columns flat (`obs/pixels`) and images as bytes.

        A query decodes only the columns that it uses. Each episode's rows are in `t` order; sort
        for any other order. `next_obs` is null in an unterminated row with no successor.
        """
        from expstore.dataset.queries import tables

        return tables.steps_frame(self._view.selection, next_obs)

    def episodes(self) -> pl.LazyFrame:
        """A row per episode, ordered by id. It opens no step shard."""
        from expstore.dataset.queries import tables

        return tables.episodes_frame(self._view.episodes)

    def where(self, expr: pl.Expr) -> Dataset:
        """The episodes for which an expression over `episodes()` is true. It copies nothing.

        One that draws at random is drawn once. Raises `QueryError` if it cannot be evaluated.
        """
        from expstore.dataset.queries import expressions, tables

        keep = tables.Where(expr)
        episodes = self._view.episodes
        rows = keep(episodes)
        if not len(rows):
            keep.warn_if_no_returns(episodes)
        if expressions.shuffles(expr) or not np.array_equal(rows, keep(episodes)):
            # It draws at random, and a worker or a refresh must not draw again.
            return narrowed(self, Keep(episodes["episode"].to_numpy()[rows]))
        return narrowed(self, keep)

    def with_columns(self, *exprs: pl.Expr | Sequence[pl.Expr], **named: pl.Expr) -> Dataset:
        """The finished episodes, with more step columns or other values in those they have.

        Each expression is evaluated over one episode's steps at a time, in `t` order, and can use
        the columns of `episodes()` by name. That happens when the column is first read, and nothing
        is stored. `episodes()` keeps the stored returns.

        It warns if it leaves out unfinished episodes, and if an expression is evidently meant to
        compare episodes, as `.mean().over("group")` is. Raises `QueryError` for an expression that
        cannot be evaluated, and `SchemaError` for one that would replace `obs` or a flag.
        """
        from expstore.dataset.queries import derived

        layer = derived.layer_of(exprs, named)
        result = narrowed(self, finished, layer)
        view = self._view
        episodes = view.episodes
        selection = view.selection
        derived.warn_of_unfinished(episodes)
        derived.warn_of_comparisons(layer, set(episodes.column_names) - set(selection.schema))
        return result

    @naming_typos()
    def split(self, fractions: Sequence[float], *, seed: int = 0) -> list[Dataset]:
        """Deal each episode to one of several datasets, at random with these probabilities.

        They must add up to 1. An episode's side depends only on its id and the seed, so it stays
        the same as the store grows, and the sizes are close to the fractions but not exact.
        """
        return [narrowed(self, share) for share in shares(fractions, seed, self._view.filters)]

    @naming_typos()
    def stats(self, columns: Columns = None) -> dict[str, dict[str, Any]]:
        """For each column by flat name, statistics over its rows that are not null.

        They are `count`, and `mean`, `std`, `min`, `max`, `q01`, `q05`, `q25`, `q50`, `q75`, `q95`
        and `q99` as float64 in the shape of one row, as NumPy would give them. Steps are streamed.

        Text is left out, with a warning. So are images unless `columns` names them, and they have
        no quantiles.
        """
        from expstore.dataset.reading.statistics import statistics

        self._warn_if_no_steps_were_kept()
        return statistics(self._view.selection, columns)

    def fingerprint(self) -> str:
        """32 hexadecimal digits that identify the content, for citing it. It reads every step.

        It covers each step's values and each episode's outcome, seed and tags. It does not depend
        on ids, times, order or files, so compacting and copying keep it, as do later releases.
        """
        from expstore.dataset.reading.digests import fingerprint

        view = self._view
        return fingerprint(view.episodes, view.selection)

    @naming_typos()
    def to_ray(self, columns: Columns = None, *, fill: Mapping[str, Any] | None = None) -> Any:
        """A Ray Dataset with a row per step, whose tasks read whole episodes in parallel.

        `columns` and `fill` are as in `read`, and only those columns are decoded. Names are flat.
        """
        from expstore.dataset.ray_source import read_with_ray

        return read_with_ray(
            self._view, Projection.of(self._view.selection, columns, fill, strings=True)
        )

    def sql(self, query: str) -> pl.DataFrame:
        """Run Polars' SQL on `steps`, `episodes`, `evals` and `metrics`. Raises `QueryError`."""
        from expstore.dataset.queries import tables

        view = self._view
        return tables.run_sql(query, view.episodes, view.selection)

    @naming_typos()
    def read(self, columns: Columns = None, *, fill: Mapping[str, Any] | None = None) -> Batch:
        """Every step as one batch of NumPy arrays, ordered by (episode, t) and nested as written.

        By default it has the columns without nulls, plus `next_obs` and `has_next`, and warns of
        those that it leaves out. One that `columns` names raises `SchemaError` if it has nulls,
        unless `fill` maps its name to a value. A row with no successor repeats `obs`, and is false
        in `has_next` unless it is terminated.

        Raises `DamageError`, naming the file, if a shard is not as it was written.
        """
        self._warn_if_no_steps_were_kept()
        selection = self._view.selection
        return read_batch(selection, Projection.of(selection, columns, fill, strings=True))

    @naming_typos()
    def episode(
        self, id: int, columns: Columns = None, *, fill: Mapping[str, Any] | None = None
    ) -> Batch:
        """`read` for one episode. Raises `NotFoundError` if it is not here or has no steps."""
        id = whole_number("an episode's id", id, least=-(2**63))
        view = self._view
        episodes = view.episodes
        selection = view.selection
        found = episodes.take(IdRange(range(id, id + 1))(episodes))
        selection = Selection.of(selection.state, found, selection.derivation)
        if not selection.rows:
            reason = "was recorded without its steps" if len(found) else "is not in this dataset"
            raise NotFoundError(f"episode {id} {reason}; episodes() lists the ids")
        return read_batch(selection, Projection.of(selection, columns, fill, strings=True))

    def files(self) -> list[str]:
        """The step shards to read for these episodes, oldest first. They may hold others too."""
        folder = self._shown.log.folder
        return [folder.locate(shard.path) for shard in self._view.selection.shards]

    @naming_typos()
    def ring(
        self,
        capacity: int | None = None,
        *,
        columns: Columns = None,
        dtypes: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
        path: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        progress: Progress = None,
    ) -> RingBuffer:
        """Decode the steps into a memory-mapped file to sample from, a block at a time.

        With a `capacity` it keeps that many of the newest steps, and without one it grows.
        `columns` and `fill` are as in `read`, except that strings are left out unless requested.
        `dtypes` converts columns, with rounding. `progress` is True for a bar, or a function to
        call with each block's rows.

        `path` is a local file to keep the ring in. If it has the same ring, that is mapped and
        nothing is decoded. Another dataset's ring is replaced, and anything else is refused.
        """
        from expstore.replay.ring import RingBuffer, follow

        check_progress(progress)
        ring = RingBuffer(capacity, dtypes=dtypes, seed=seed)
        columns = list(columns) if isinstance(columns, Iterator) else columns
        project = partial(Projection.of_ring, columns, declared_dtypes(dtypes), fill)
        steps = min(len(self), ring.capacity or len(self))
        with reporting(progress, "steps", steps) as advance:
            follow(ring, feed_of(self, project), path, advance)
        return ring

    @naming_typos()
    def batches(
        self,
        batch_size: int,
        *,
        capacity: int,
        epochs: int = 1,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        columns: Columns = None,
        dtypes: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
    ) -> Batches:
        """Shuffled batches from any amount of data, with at most `capacity` steps in rings.

        Each epoch has every step that `ring().sample` can draw exactly once, and its last batch
        may be short. The next steps are read in the background. Each `rank` of `world_size` gets
        its own equal share. `columns`, `dtypes` and `fill` are as in `ring`.
        """
        from expstore.dataset.rings.batches import Batches

        selection = self._view.selection
        return Batches(
            selection,
            Projection.of_ring(columns, declared_dtypes(dtypes), fill, selection),
            batch_size=batch_size,
            capacity=capacity,
            epochs=epochs,
            seed=seed,
            rank=rank,
            world_size=world_size,
        )

    def __repr__(self) -> str:
        view = self._view
        episodes = view.episodes
        selection = view.selection
        evaluations = len(selection.state.evaluations)
        more = f", {evaluations:,} evaluations" if evaluations else ""
        return (
            f"<{type(self).__name__} {self.uri} at version {selection.state.version}: "
            f"{len(episodes):,} episodes, {selection.rows:,} steps{more}>"
        )

    def _repr_html_(self) -> str:
        from expstore.dataset.summary import as_html

        return as_html(type(self).__name__, self.info())

    def __reduce__(self) -> tuple[Any, ...]:
        _, description = self._view.__reduce__()
        return _reopen, description

    def _warn_if_no_steps_were_kept(self) -> None:
        view = self._view
        episodes = view.episodes
        selection = view.selection
        if len(episodes) and not selection.rows:
            warn(
                f"there are no steps, since all {len(episodes):,} episodes were stored without "
                "theirs, as with keep_steps=False; episodes() has their returns and lengths"
            )


def view_of(dataset: Dataset) -> View:
    """The episodes and steps that a dataset shows now. This is how other packages read them."""
    return dataset._view


def narrowed(dataset: Dataset, keep: Filter, *layers: Layer) -> Dataset:
    """Those of a dataset's episodes that pass a filter, with any further derived columns."""
    return Dataset(view_of(dataset).narrowed(keep, *layers))


def frozen(dataset: Dataset) -> Dataset:
    """The same episodes, pinned and resolved, so that a forked worker needs no Polars."""
    view = view_of(dataset)
    _ = view.selection.derived
    return Dataset(view)


def feed_of(dataset: Dataset, project: Callable[[Selection], Projection]) -> Feed:
    """A source of the dataset's steps for a ring. `project` chooses the columns."""
    view = view_of(dataset)
    return Feed(view.selection, partial(_select, view.filters, view.layers), project)


# Released pickles name the next two functions, so they stay here with these parameters.


def _select(filters: tuple[Filter, ...], layers: tuple[Layer, ...], state: State) -> Selection:
    return View(state, filters, layers).selection


def _reopen(*description: Any) -> Dataset:
    return Dataset(reopen(*description))
