"""What a `Dataset` is made of. Other packages reach it through `view_of(dataset)`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from expstore.dataset.filters import Filter, is_row_by_row
from expstore.dataset.reading.selection import Derivation, Selection
from expstore.storage.folders.folder import Folder
from expstore.storage.log.log import Log
from expstore.storage.log.state import State
from expstore.support.caching import cached_property

if TYPE_CHECKING:
    import polars as pl

# A layer holds the expressions of one call of `with_columns`.
Layer = tuple["pl.Expr", ...]


class View:
    """Some episodes of one version of a store. It never changes, and it pickles by reference.

    Args:
        state: The store at that version.
        filters: An episode must pass each of these, in order.
        layers: The expressions that derive further step columns.
    """

    def __init__(
        self, state: State, filters: tuple[Filter, ...] = (), layers: tuple[Layer, ...] = ()
    ) -> None:
        self.state = state
        self.log = state.log
        self.filters = filters
        self.layers = layers

    @cached_property
    def episodes(self) -> pa.Table:
        """The rows of the episodes that pass the filters, by id, hidden columns included."""
        return self._passing(self.state.episodes)

    @cached_property
    def derivation(self) -> Derivation | None:
        """What works out the derived columns of those episodes, if there are any."""
        return self._derivation_for(self.episodes) if self.layers else None

    @cached_property
    def selection(self) -> Selection:
        """The steps of those episodes."""
        return Selection.of(self.state, self.episodes, self.derivation)

    def selection_since(self, earlier: State) -> Selection:
        """`selection`, perhaps less episodes that are as they were when selected at that state.

        Only the episodes that have changed are looked at, unless the others may be judged anew.
        """
        table = self.state.episode_table
        are_others_unchanged = (
            self.state.dropped == earlier.dropped
            and table.schema == earlier.episode_table.schema
            and all(is_row_by_row(keep, table.schema) for keep in self.filters)
        )
        if not are_others_unchanged:
            return self.selection
        episodes = self._passing(table.changed_since(earlier.episode_table))
        return Selection.of(self.state, episodes, self._derivation_for(episodes))

    def _passing(self, episodes: pa.Table) -> pa.Table:
        for keep in self.filters:
            episodes = episodes.take(keep(episodes))
        return episodes

    def _derivation_for(self, episodes: pa.Table) -> Derivation | None:
        # An empty store has no columns yet, and a learner may start before its actors.
        if not (self.layers and len(self.state.episode_table)):
            return None
        from expstore.dataset.queries import derived

        return derived.Derivation(self.layers, self.state.schema, episodes)

    def narrowed(self, keep: Filter, *layers: Layer) -> View:
        """Those of the episodes that also pass this filter. A bad filter or layer raises here."""
        narrowed = View(self.state, (*self.filters, keep), (*self.layers, *layers))
        # The earlier filters need not run again.
        narrowed.episodes = self.episodes.take(keep(self.episodes))
        _ = narrowed.selection
        return narrowed

    def current(self) -> View:
        """A dataset asks this of its `View` or its `Head`. A view is always its own answer."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        log = self.log
        return reopen, (log.folder, log.timeout, self.state.version, self.filters, self.layers)


class Head:
    """The view that a `Store` shows: all episodes, at a version that only moves forward."""

    def __init__(self, state: State) -> None:
        self.log = state.log
        self._view = View(state)

    def current(self) -> View:
        """The view so far, or a later one if the store's own writers have committed since."""
        return self._move_to(self._view.state.at(self.log.newest_committed))

    def refresh(self) -> None:
        """Move on to the newest version, whoever committed it."""
        self._move_to(self.current().state.latest())

    def reload(self) -> None:
        """Forget all that was read, and start again from the newest version."""
        self._view = View(State.load(self.log))

    def _move_to(self, state: State) -> View:
        if state.version > self._view.state.version:
            view = View(state)
            # Another thread may have moved further on. It can take over during a call, but not
            # between this comparison and the assignment.
            if state.version > self._view.state.version:
                self._view = view
        return self._view


def reopen(
    folder: Folder,
    timeout: float,
    version: int,
    filters: tuple[Filter, ...],
    layers: tuple[Layer, ...],
) -> View:
    """The view that a pickle describes."""
    return View(State.load(Log(folder, timeout), version), filters, layers)
