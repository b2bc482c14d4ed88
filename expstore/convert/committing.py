"""Running an import as one transaction, and starting it again when that is the way forward."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial

import polars as pl

from expstore.convert.ingest.destination import Destination
from expstore.convert.ingest.fitting import TooNarrow
from expstore.convert.ingest.layouts.choosing import Layouts, Lessons, Names, WrongLayout
from expstore.convert.options import ImportOptions, Notes
from expstore.schema.arrays import DType
from expstore.storage.log.state import State
from expstore.store import Store, newest_writable_state
from expstore.support.notices import warn
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.commit_at_end import CommitAtEnd
from expstore.writer.transaction import Transaction


@dataclass(frozen=True)
class Imported:
    """The rows that an import added to each table, and all that it decided or left out.

    Attributes:
        formats: The names of the formats that the source's files had.
        steps: The number of steps that were added.
        episodes: The number of episodes that were added, with or without steps.
        evals: The number of rows that were added to the evals table.
        metrics: The number of rows that were added to the metrics table.
        skipped: The number of lines, rows and files that could not be read.
        notes: A sentence for each thing that the import decided or left out.
        version: The store's version after the import.
        layouts: For each way in which steps were read, a sentence that says where episodes end,
            and which observation an action belongs to.
        first_episode: After a dry run, the first episode's row of `episodes()`, if there is one.
        first_steps: After a dry run, the first five and the last five steps of that episode.
    """

    formats: list[str]
    steps: int
    episodes: int
    evals: int
    metrics: int
    skipped: int
    notes: list[str]
    version: int
    layouts: list[str] = field(default_factory=list)
    first_episode: pl.DataFrame | None = field(default=None, compare=False, repr=False)
    first_steps: pl.DataFrame | None = field(default=None, compare=False, repr=False)

    def __setstate__(self, state: dict[str, object]) -> None:
        # The pickles of release 0.1.0 have no layouts.
        vars(self).update({"layouts": []} | state)


class _Overtaken(Exception):  # noqa: N818 (it is no error, but a reason to start again)
    """Another process has imported something, perhaps the same."""


def commit_import(
    store: Store,
    formats: list[str],
    fill: Callable[[Destination], None],
    options: ImportOptions,
    first_notes: Notes,
    transaction_type: type[Transaction] = Transaction,
) -> Imported:
    """Commit what `fill` puts into a destination. It is called anew for each attempt."""
    widened: dict[str, DType | None] = {}
    lessons: dict[Names, Lessons] = {}
    writer_options = replace(WriterOptions.checked(), dtypes=options.dtypes, codecs=options.codecs)
    while True:
        state = newest_writable_state(store)
        notes = deepcopy(first_notes)
        try:
            with transaction_type(CommitAtEnd(state), writer_options) as transaction:
                layouts = Layouts(options, lessons)
                destination = Destination(transaction, options, notes, widened, layouts)
                fill(destination)
                layouts.check_all(notes)
                destination.finish()
                for message in notes.messages():
                    warn(message)
                writer_options.warn_of_unknown_columns(transaction.schema)
                adds_rows = destination.imports or any(destination.added.values())
                if adds_rows or options.replaces or destination.card_for(state) != state.card:
                    check = partial(_check_is_first, destination)
                    transaction.commit(destination.imports, check, destination.card_for)
        except TooNarrow as request:
            widened[request.name] = request.dtype
        except (WrongLayout, _Overtaken):
            continue
        else:
            for finish in destination.afterwards:
                finish()
            added = destination.added
            return Imported(
                formats,
                steps=added["steps"],
                episodes=added["episodes"],
                evals=added["evals"],
                metrics=added["metrics"],
                skipped=notes.skipped,
                notes=notes.lines(),
                version=store.version,
                layouts=list(destination.steps.descriptions),
            )


def _check_is_first(destination: Destination, newest: State) -> None:
    ours = destination.imports
    names = {record.name for record in ours.values()}
    since = newest.imports.keys() - destination.transaction.state.imports.keys()
    if any(key in ours or newest.imports[key].name in names for key in since):
        raise _Overtaken
