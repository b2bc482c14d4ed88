"""Copying from another expstore. A later copy of the same store adds only what is new."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expstore.convert.formats.store.evals import copy_evals
from expstore.convert.formats.store.runs import copy_runs
from expstore.convert.ingest import lineage, recoding
from expstore.convert.ingest.destination import Destination
from expstore.convert.ingest.lineage import SOURCE_CLAIM
from expstore.dataset.dataset import Dataset, narrowed, view_of
from expstore.dataset.filters import Keep
from expstore.dataset.reading.selection import Selection
from expstore.errors import ArgumentError
from expstore.schema.block import Block
from expstore.schema.columns import Column
from expstore.schema.episode_rows import from_steps
from expstore.schema.episodes import COPIED_EPISODE, COPIED_FROM, END_FACTS, START_FACTS
from expstore.storage.records.entry import ImportRecord
from expstore.storage.tables import metric_files
from expstore.store import Store
from expstore.support.progress import ReportShare


def copy_dataset(
    dataset: Dataset, destination: Destination, report: ReportShare | None = None
) -> None:
    """Copy a dataset's episodes and card, and a whole store's evaluations, metrics and runs."""
    notes = destination.notes
    state = view_of(dataset).state
    origin = lineage.origin_of(state)
    if origin == lineage.origin_of(destination.transaction.state):
        raise ArgumentError(
            "a store cannot be copied into itself, or into a copy of its folder; "
            "to merge two such copies, import both into a new store"
        )
    if destination.options.dtypes or destination.options.rename:
        notes.add("a store's columns are copied as they are, whatever --dtype and --map say")
    destination.cards.add(state.card)
    new = _not_yet_copied(dataset, origin, destination)
    if len(view_of(new).episodes):
        # Of two processes that copy from it at once, the second then starts again.
        destination.imports[uuid.uuid4().hex] = ImportRecord(name=f"store {origin}")
        total = len(dataset)
        for done in accumulate(_copy_episodes(new, origin, destination)):
            if report:
                report(done, total)
    if not isinstance(dataset, Store):
        return
    copy_evals(state, origin, destination)
    for file in state.imported_metrics:
        key = file.sha256[:32]
        if key not in destination.earlier and key not in destination.imports:
            destination.imports[key] = ImportRecord(name="metrics")
            destination.transaction.add_metrics(metric_files.read(state.log.folder, [file]))
            destination.added["metrics"] += file.rows
    if state.log.folder.can_list:
        destination.afterwards.append(partial(copy_runs, state.log, origin, destination))
    else:
        notes.skip(
            f"any runs in {dataset.uri}",
            "its server gives no listing to find them by; import the store from where it is kept",
        )


def _not_yet_copied(dataset: Dataset, origin: str, destination: Destination) -> Dataset:
    """The episodes that the destination lacks, or has only an unfinished start of.

    This deletes each such start, so that the longer copy takes its place.
    """
    if destination.options.again or destination.options.replaces:
        return dataset
    committed = lineage.committed_copies(destination.transaction.state, origin)
    # One import may hold several copies of a store's folder.
    all_copies = [copies for copies in (committed, *destination.copied_episodes[origin]) if copies]
    if not all_copies:
        return dataset

    view = view_of(dataset)
    episodes = view.episodes
    selection = view.selection
    ids = episodes["episode"].to_numpy()
    episodes = episodes.append_column(SOURCE_CLAIM, lineage.claims_of(selection.state, ids))
    given_tags = list(destination.options.tags)
    comparisons = [lineage.compare(episodes, selection, each, given_tags) for each in all_copies]
    is_held = np.logical_or.reduce([comparison.is_held for comparison in comparisons])
    for copies, comparison in zip(all_copies, comparisons, strict=True):
        replaced = comparison.continues[~is_held & (comparison.continues >= 0)]
        replaced = replaced[~np.isin(copies.ids[replaced], list(destination.replaced_episodes))]
        destination.transaction.delete(copies.ids[replaced])
        destination.replaced_episodes.update(copies.ids[replaced].tolist())
        if copies is not committed:
            # This import has counted those episodes as added.
            rows = copies.rows.take(replaced)
            destination.added["episodes"] -= len(rows)
            destination.added["steps"] -= Selection.of(copies.state, rows).rows
    destination.notes.add("# episode(s) had been copied before", np.count_nonzero(is_held))
    destination.notes.add(
        "# of those [has|have] other tags in the source, which were not copied; to take them "
        "over, export the source with --overwrite, or tag the copies",
        np.logical_or.reduce([comparison.has_other_tags for comparison in comparisons]).sum(),
    )
    return narrowed(dataset, Keep(ids[~is_held]))


def _copy_episodes(dataset: Dataset, origin: str, destination: Destination) -> Iterator[int]:
    """Copy the episodes under new ids. Yields the number of steps of each block that is done."""
    view = view_of(dataset)
    episodes = view.episodes
    selection = view.selection
    transaction = destination.transaction
    old_ids = episodes["episode"].to_numpy()
    new_ids = transaction.new_ids(len(episodes))
    claims = lineage.claims_of(selection.state, old_ids)
    sources = {COPIED_EPISODE: old_ids, SOURCE_CLAIM: claims}
    columns = {name: episodes[name] for name in episodes.column_names} | sources
    copies = lineage.Copies(selection.state, pa.table(columns), new_ids)
    destination.copied_episodes[origin].append(copies)

    tags = {COPIED_FROM: origin, **destination.options.tags}
    columns |= {name: pa.repeat(v, len(episodes)) for name, v in tags.items() if v is not None}
    episodes = pa.table(columns | sources | {"episode": new_ids})
    used = set(episodes["_env"].unique().to_pylist())
    envs = {key: env for key, env in selection.state.envs.items() if key in used}
    without_steps = episodes.filter(~pc.field("_has_steps"))
    if len(without_steps):
        transaction.add_episodes([without_steps])

    transaction.define([], envs)
    facts = episodes.drop_columns(from_steps(episodes))
    # No flag among the steps tells the outcome "done", so it travels beside an episode's last step.
    is_only_done = pc.equal(episodes["outcome"], "done").to_numpy()
    for block in _blocks_for(destination, selection):
        positions = np.searchsorted(old_ids, block["episode"])
        is_first = block["t"] == 0
        is_last = block["t"] + 1 == selection.stop[selection.positions(block["episode"])]
        block.values["episode"] = new_ids[positions]
        start_facts = facts.take(positions[is_first]).to_pylist()
        block.put(START_FACTS, np.array(start_facts, object), is_first)
        ends_done = is_last & is_only_done[positions]
        block.put(END_FACTS, np.full(ends_done.sum(), {"outcome": "done"}), ends_done)
        transaction.add(block, new_ids[positions[is_last & ~block.done]].tolist())
        yield block.rows
    destination.added["steps"] += selection.rows
    destination.added["episodes"] += len(episodes)


def _blocks_for(destination: Destination, selection: Selection) -> Iterator[Block]:
    """Define the selection's columns, and yield its steps as those columns take them."""
    codecs = destination.options.codecs
    sources = selection.with_values()
    columns = [recoding.store_column(c, destination.transaction.schema, codecs) for c in sources]
    destination.transaction.define(columns)
    to_decode: list[Column] = []
    for source, column in zip(sources, columns, strict=True):
        recoding.note_recoding(source, column, codecs, destination.notes)
        if recoding.needs_decoding(source, column, codecs):
            to_decode.append(source)
    finals = [column.under("final_obs") for column in sources if column.path[0] == "obs"]
    for block in selection.blocks([*sources, *finals], verify=True):
        yield from recoding.decoded_pieces(block, to_decode)
