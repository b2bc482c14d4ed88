"""Copying from another expstore. A later copy of the same store adds only what is new."""

from __future__ import annotations

import re
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expstore.convert.destination import Destination
from expstore.convert.sources import File
from expstore.dataset.dataset import Dataset
from expstore.dataset.filters import Keep
from expstore.errors import ArgumentError
from expstore.schema.block import Block
from expstore.schema.columns import Array
from expstore.schema.episodes import COPIED_EPISODE, COPIED_FROM, END_FACTS, START_FACTS
from expstore.storage import metric_files
from expstore.storage.documents import Document, checksum
from expstore.storage.files import Upload
from expstore.storage.folder import Folder
from expstore.storage.log import Log, entry_path
from expstore.storage.run_log import RunLog, RunState
from expstore.storage.state import State
from expstore.store import Store

_FROM_STEPS = [
    "episode",
    "episode_length",
    "episode_return",
    "partial_return",
    "outcome",
    "_has_steps",
]
_OURS = re.compile(r"(_log|_checkpoints|steps|episodes|evals|metrics|runs)/")
_TIMEOUT = 120.0


def is_first_entry(file: File) -> bool:
    return f"/{file.name}".endswith(f"/{entry_path(0)}")


def files_of(first: File) -> Iterator[File]:
    root = first.name.removesuffix(entry_path(0))
    return (f for n, f in first.others.items() if n.startswith(root) and _OURS.match(n, len(root)))


class _Listed(Folder):
    """A store among a source's files, which may be in an archive."""

    is_remote = False

    def __init__(self, first: File) -> None:
        root = first.name.removesuffix(entry_path(0))
        super().__init__("", "", first.location.removesuffix(entry_path(0)), {}, False)
        self._files = {f"/{file.name.removeprefix(root)}": file for file in files_of(first)}

    def _list(self, path: str, after: str) -> list[str]:
        inside = (name[len(path) + 2 :] for name in self._files if name.startswith(f"/{path}/"))
        return list({name.partition("/")[0] for name in inside})

    def _read(self, full: str, start: int, end: int) -> bytes:
        if full not in self._files:
            raise FileNotFoundError(full)
        with self._files[full].open() as stream:
            stream.seek(start)
            return stream.read(max(0, min(end, self._files[full].size) - start))


def opened(first: File) -> Store:
    return Store(State.load(Log(_Listed(first), _TIMEOUT)), writable=False)


def read(first: File, to: Destination) -> None:
    copy(opened(first), to)


def copy(dataset: Dataset, to: Destination, progress: Callable[[int], None] | None = None) -> None:
    """A whole store brings its evaluations and metrics, and a selection only its episodes."""
    state = dataset._state
    origin = state.log.entry(0).id[:16]
    if origin == to.transaction.state.log.entry(0).id[:16]:
        raise ArgumentError("a store cannot be copied into itself")
    new = _not_yet_copied(dataset, origin, to)
    if len(new._resolved()[0]):
        # Of two processes that copy from it at once, the second then starts again.
        to.imports[uuid.uuid4().hex] = {"name": f"store {origin}"}
        _copy_episodes(new, origin, to, progress)
    if not isinstance(dataset, Store):
        return
    _copy_evals(state, origin, to)
    for file in state.imported_metrics:
        if (key := file.sha256[:32]) not in to.earlier:
            to.imports[key] = {"name": "metrics"}
            to.transaction.add_metrics(metric_files.read(state.log.folder, [file]))
            to.added["metrics"] += file.rows
    to.afterwards.append(partial(_copy_runs, state.log, origin, to))


def _copy_evals(state: State, origin: str, to: Destination) -> None:
    evals = state.evals
    for name, evaluation in state.evaluations.items():
        rows = evals.filter(pc.field("name") == name).drop_columns(["name", "episode"])
        key = checksum(f"{origin}/{name}".encode())[:32]
        version = f"evaluation {evaluation['shown']['id']} of {len(rows)} rows"
        earlier = to.earlier.get(key, {})
        if earlier.get("name") != version:
            to.begin({"names": earlier.get("had", {}).get("names", {})})
            to.add_evals(to.free_name(name), rows.to_pylist())
            to.imports[key] = {"name": version, "had": to.end()}
            to.begin({})
        if not evaluation["shown"]["is_complete"]:
            to.notes.add(f"the evaluation {name!r} is unfinished, and its copy cannot be resumed")


def _not_yet_copied(dataset: Dataset, origin: str, to: Destination) -> Dataset:
    """An episode that has grown since it was copied is replaced."""
    theirs, ours = dataset._resolved()[0], to.transaction.state.episodes
    if to.options.again or to.options.replaces or COPIED_FROM not in ours.column_names:
        return dataset
    ours = ours.filter(pc.field(COPIED_FROM) == origin)
    at = pc.index_in(theirs["episode"], ours[COPIED_EPISODE].combine_chunks())
    lengths = ours["episode_length"].take(at).fill_null(0).to_numpy()
    is_new = theirs["episode_length"].to_numpy() > lengths
    to.transaction.delete(ours["episode"].take(at).filter(is_new & (lengths > 0)).to_numpy())
    to.notes.add("# episode(s) had been copied before", np.count_nonzero(~is_new))
    return dataset._narrowed(Keep(theirs["episode"].to_numpy()[is_new]))


def _copy_episodes(
    dataset: Dataset, origin: str, to: Destination, progress: Callable[[int], None] | None
) -> None:
    episodes, selection = dataset._resolved()
    transaction, old_ids = to.transaction, episodes["episode"].to_numpy()
    new_ids = transaction.new_ids(len(episodes))
    tags = {COPIED_FROM: origin, **to.options.tags}
    columns = {name: episodes[name] for name in episodes.column_names}
    columns |= {name: pa.repeat(v, len(episodes)) for name, v in tags.items() if v is not None}
    episodes = pa.table(columns | {"episode": new_ids, COPIED_EPISODE: old_ids})
    used = set(episodes["_env"].unique().to_pylist())
    transaction.envs |= {key: env for key, env in selection.state.envs.items() if key in used}
    if len(without_steps := episodes.filter(~pc.field("_has_steps"))):
        transaction.add_episodes([without_steps])

    held = selection.with_values()
    transaction.define(held)
    finals = [column.under("final_obs") for column in held if column.path[0] == "obs"]
    facts, is_done = episodes.drop_columns(_FROM_STEPS), pc.equal(episodes["outcome"], "done")
    for block in selection.blocks([*held, *finals], verify=True):
        at, t = np.searchsorted(old_ids, block["episode"]), block["t"]
        is_last = t + 1 == selection.stop[selection.positions(block["episode"])]
        block.values["episode"] = new_ids[at]
        _put_facts(block, START_FACTS, t == 0, facts.take(at[t == 0]).to_pylist())
        ends_done = is_last & is_done.to_numpy()[at]
        _put_facts(block, END_FACTS, ends_done, [{"outcome": "done"}] * int(ends_done.sum()))
        transaction.add(block, new_ids[at[is_last & ~block.done]].tolist())
        if progress:
            progress(block.rows)
    to.added["steps"] += selection.rows
    to.added["episodes"] += len(episodes)


def _put_facts(block: Block, name: str, rows: Array, facts: list[dict[str, Any]]) -> None:
    block.put(name, np.array(facts, object), rows)


def _copy_runs(source: Log, origin: str, to: Destination) -> None:
    """Runs are outside the log, so each is copied on its own, after the commit."""
    log, publisher = to.transaction.state.log, f"copy-{origin}"
    for theirs in RunLog.all(source.folder, source.timeout):
        ours = RunLog(log.folder, theirs.name, log.timeout)
        before = ours.poll()
        if before.applied.keys() - {publisher}:
            to.notes.add(f"this store has its own run {theirs.name!r}, so that was not copied")
        elif not before.includes(publisher, theirs.poll().number) and theirs.state.number >= 0:
            started = time.time()
            state = theirs.read(partial(_upload, source.folder, log.folder))
            uploaded = [file.document for file in state.files]
            ours.publish(publisher, state.number, partial(_members, state), uploaded, started)
            to.added["metrics"] += state.logged - before.logged
            to.notes.add("# run(s) [was|were] copied, with weights and counters")


def _upload(source: Folder, target: Folder, state: RunState) -> RunState:
    for file in state.files:
        Upload(file.read(source), file.document).store(target)
    return state


def _members(state: RunState, _: RunState) -> Document:
    return {key: value for key, value in state.document.items() if key != "sha256"}
