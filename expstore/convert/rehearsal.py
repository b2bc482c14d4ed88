"""A dry run of an import. It reads all of the source, and stores one episode in a scratch store."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import polars as pl

from expstore.convert.committing import Imported, commit_import
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import ImportOptions, Notes
from expstore.dataset.dataset import view_of
from expstore.errors import StoreNotFoundError
from expstore.schema.block import Block
from expstore.storage.folders.locations import Location
from expstore.store import Store, open, writable_state
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.commit_at_end import CommitAtEnd
from expstore.writer.transaction import Transaction

_STEPS_AT_EACH_END = 5


class _FirstEpisodeOnly(Transaction):
    _first: int | None = None

    def add(self, block: Block, unfinished: Iterable[int] = ()) -> None:
        if block.rows:
            if self._first is None:
                self._first = int(block["episode"].min())
            block = block.filter(block["episode"] == self._first)
        super().add(block, unfinished)


def rehearse_import(
    store: Store | Location,
    formats: list[str],
    fill: Callable[[Destination], None],
    options: ImportOptions,
    notes: Notes,
) -> Imported:
    """What `commit_import` would return, with the first episode. The store need not exist."""

    def fill_only(destination: Destination) -> None:
        fill(destination)
        destination.afterwards.clear()

    with tempfile.TemporaryDirectory(prefix="expstore-") as folder:
        scratch = open(folder, "a")
        version = 0
        with suppress(StoreNotFoundError):
            version = _make_alike(scratch, store if isinstance(store, Store) else open(store))
        imported = commit_import(scratch, formats, fill_only, options, notes, _FirstEpisodeOnly)
        episode = scratch.episodes().head(1).collect()
        return replace(
            imported,
            version=version,
            first_episode=episode.drop("episode") if len(episode) else None,
            first_steps=_ends_of(scratch) if len(scratch) else None,
        )


def _ends_of(scratch: Store) -> pl.DataFrame:
    in_the_middle = pl.col("t").is_between(
        _STEPS_AT_EACH_END, len(scratch) - _STEPS_AT_EACH_END, closed="left"
    )
    return scratch.steps(next_obs=True).filter(~in_the_middle).drop("episode").collect()


def _make_alike(scratch: Store, store: Store) -> int:
    """Copy to the scratch store what an import looks at. Returns the real store's version."""
    state = view_of(store).state.latest()
    with Transaction(CommitAtEnd(writable_state(scratch)), WriterOptions.checked()) as transaction:
        transaction.define(list(state.schema.values()))
        transaction.commit(state.imports, card_for=lambda _: state.card)
    return state.version
