"""Copying from another expstore. A later copy of the same store adds only what is new."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expstore.convert.formats.store.evals import copy_evals
from expstore.convert.formats.store.runs import copy_runs
from expstore.convert.ingest import lineage
from expstore.convert.ingest.destination import Destination
from expstore.convert.ingest.lineage import SOURCE_CLAIM
from expstore.dataset.dataset import Dataset, narrowed, view_of
from expstore.dataset.filters import Keep
from expstore.dataset.reading.selection import Selection
from expstore.errors import ArgumentError
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.episode_rows import FROM_STEPS
from expstore.schema.episodes import COPIED_EPISODE, COPIED_FROM, END_FACTS, START_FACTS
from expstore.storage.records.entry import ImportRecord
from expstore.storage.tables import metric_files
from expstore.store import Store
from expstore.support.progress import ReportShare


def copy_dataset(dataset: Dataset, to: Destination, report: ReportShare | None = None) -> None:
    """Copy a selection's episodes, or a whole store with its evaluations, metrics and runs."""
    total = len(dataset) if report else 0
    state = view_of(dataset).state
    origin = lineage.origin_of(state)
    if origin == lineage.origin_of(to.transaction.state):
        raise ArgumentError(
            "a store cannot be copied into itself, or into a copy of its folder; "
            "to merge two such copies, import both into a new store"
        )
    if to.options.dtypes or to.options.rename:
        to.notes.add("a store's columns are copied as they are, whatever --dtype and --map say")
    new = _not_yet_copied(dataset, origin, to)
    if len(view_of(new).episodes):
        # Of two processes that copy from it at once, the second then starts again.
        to.imports[uuid.uuid4().hex] = ImportRecord(name=f"store {origin}")
        for done in accumulate(_copy_episodes(new, origin, to)):
            if report:
                report(done, total)
    if not isinstance(dataset, Store):
        return
    copy_evals(state, origin, to)
    for file in state.imported_metrics:
        key = file.sha256[:32]
        if key not in to.earlier and key not in to.imports:
            to.imports[key] = ImportRecord(name="metrics")
            to.transaction.add_metrics(metric_files.read(state.log.folder, [file]))
            to.added["metrics"] += file.rows
    if state.log.folder.can_list:
        to.afterwards.append(partial(copy_runs, state.log, origin, to))
    else:
        to.notes.skip(
            f"any runs in {dataset.uri}",
            "its server gives no listing to find them by; import the store from where it is kept",
        )


def _not_yet_copied(dataset: Dataset, origin: str, to: Destination) -> Dataset:
    """Also deletes the copies of unfinished episodes that these are proved to continue."""
    if to.options.again or to.options.replaces:
        return dataset
    committed = lineage.committed_copies(to.transaction.state, origin)
    # One import may hold several copies of a store's folder.
    all_copies = [*([committed] if committed else []), *to.copied_episodes[origin]]
    if not all_copies:
        return dataset

    view = view_of(dataset)
    episodes = view.episodes
    selection = view.selection
    ids = episodes["episode"].to_numpy()
    episodes = episodes.append_column(SOURCE_CLAIM, lineage.claims_of(selection.state, ids))
    comparisons = [
        lineage.compare(episodes, selection, copies, list(to.options.tags)) for copies in all_copies
    ]
    is_held = np.logical_or.reduce([comparison.is_held for comparison in comparisons])
    for copies, comparison in zip(all_copies, comparisons, strict=True):
        replaced = comparison.continues[~is_held & (comparison.continues >= 0)]
        replaced = replaced[~np.isin(copies.ids[replaced], list(to.replaced_episodes))]
        to.transaction.delete(copies.ids[replaced])
        to.replaced_episodes.update(copies.ids[replaced].tolist())
        if copies is not committed:
            rows = copies.rows.take(replaced)
            to.added["episodes"] -= len(rows)
            to.added["steps"] -= Selection.of(copies.state, rows).rows
    to.notes.add("# episode(s) had been copied before", np.count_nonzero(is_held))
    return narrowed(dataset, Keep(ids[~is_held]))


def _copy_episodes(dataset: Dataset, origin: str, to: Destination) -> Iterator[int]:
    """Copy the episodes under new ids. Yields the number of steps of each block that is done."""
    view = view_of(dataset)
    episodes = view.episodes
    selection = view.selection
    transaction = to.transaction
    old_ids = episodes["episode"].to_numpy()
    new_ids = transaction.new_ids(len(episodes))
    claims = lineage.claims_of(selection.state, old_ids)
    sources = {COPIED_EPISODE: old_ids, SOURCE_CLAIM: claims}
    columns = {name: episodes[name] for name in episodes.column_names} | sources
    to.copied_episodes[origin].append(lineage.Copies(selection.state, pa.table(columns), new_ids))

    tags = {COPIED_FROM: origin, **to.options.tags}
    columns |= {name: pa.repeat(v, len(episodes)) for name, v in tags.items() if v is not None}
    episodes = pa.table(columns | sources | {"episode": new_ids})
    used = set(episodes["_env"].unique().to_pylist())
    envs = {key: env for key, env in selection.state.envs.items() if key in used}
    if len(without_steps := episodes.filter(~pc.field("_has_steps"))):
        transaction.add_episodes([without_steps])

    held = selection.with_values()
    transaction.define(held, envs)
    finals = [column.under("final_obs") for column in held if column.path[0] == "obs"]
    facts, is_done = episodes.drop_columns(FROM_STEPS), pc.equal(episodes["outcome"], "done")
    for block in selection.blocks([*held, *finals], verify=True):
        at, t = np.searchsorted(old_ids, block["episode"]), block["t"]
        is_last = t + 1 == selection.stop[selection.positions(block["episode"])]
        block.values["episode"] = new_ids[at]
        _put_facts(block, START_FACTS, t == 0, facts.take(at[t == 0]).to_pylist())
        ends_done = is_last & is_done.to_numpy()[at]
        _put_facts(block, END_FACTS, ends_done, [{"outcome": "done"}] * int(ends_done.sum()))
        transaction.add(block, new_ids[at[is_last & ~block.done]].tolist())
        yield block.rows
    to.added["steps"] += selection.rows
    to.added["episodes"] += len(episodes)


def _put_facts(block: Block, name: str, rows: Array, facts: list[dict[str, Any]]) -> None:
    block.put(name, np.array(facts, object), rows)
