"""Making a damaged store whole again, by giving up what the damage took."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from expstore.dataset.reading.selection import Selection
from expstore.errors import DamageError, StorageError
from expstore.schema.agents import ACTIVE
from expstore.schema.columns import BUILT_IN_COLUMNS
from expstore.schema.episode_rows import from_steps
from expstore.storage.log import checkpoints
from expstore.storage.log.commit import Committer
from expstore.storage.log.staging import Staged
from expstore.storage.log.state import State
from expstore.storage.records.entry import Entry
from expstore.storage.records.files import FileType
from expstore.storage.runs.run_state import RunState
from expstore.storage.tables import episode_files, label_files
from expstore.storage.tables.eval_files import EVALS
from expstore.upkeep.confirmation import confirm_damage
from expstore.upkeep.examination import Examination
from expstore.upkeep.history import removed_since
from expstore.writer.pipeline.ledger import Ledger


@dataclass(frozen=True)
class Repair:
    """What `repair` does, or in a dry run would do. It is false if there is nothing to do.

    Attributes:
        damaged: What is wrong with each file that is given up.
        episodes: The episodes that are deleted, because some of their steps are gone.
        steps: How many steps go with those files and episodes.
        rebuilt: The episodes whose rows are made again from their steps, and may lack their tags.
    """

    damaged: list[str]
    episodes: list[int]
    steps: int
    rebuilt: list[int]

    def __bool__(self) -> bool:
        return bool(self.damaged or self.episodes or self.rebuilt)


def plan(examination: Examination) -> Repair:
    """What a repair would give up. Raises `DamageError` for damage that it cannot mend."""
    files = examination.files
    if files.bad_entries:
        raise DamageError(
            f"{files.damage[files.bad_entries[0]]}; a log entry or a run's state cannot be "
            "repaired, only restored from a copy"
        )
    log = files.state.log
    strays = [
        f"{log.folder.locate(path)} is a checkpoint of commits that the log lacks "
        "(vacuum may then remove their files)"
        for path in log.stray_checkpoints
    ]
    damaged = [*map(str, files.damage.values()), *strays]
    broken = examination.broken.tolist()
    return Repair(damaged, broken, examination.lost_steps, list(examination.undercounted))


def carry_out(examination: Examination) -> None:
    """Make sure of the damage once more, and then give up what `plan` has listed."""
    files = examination.files
    confirm_damage(files)
    log = files.state.log
    log.remove_stray_checkpoints()
    state = _commit(examination)
    for run, path in files.bad_run_files:
        run.publish(uuid.uuid4().hex[:16], 0, partial(_without, path))
    for extent in files.bad_checkpoints:
        log.folder.remove(extent.path)
    checkpoints.write_missing(log, state.version, state.dropped)


def _commit(examination: Examination) -> State:
    """Commit the repair of the shards and tables, if they need one, and return the state."""
    files = examination.files
    state = files.state
    removed = [shard.path for shard in files.bad_shards]
    tables = _rebuilt_rows(examination)
    if len(examination.broken):
        tables.append(episode_files.tombstones(examination.broken))
    # Rows that only a checkpoint still has go back into the log.
    tables += files.rescued_episodes
    if not (removed or tables or files.bad_tables):
        return state
    entry = Staged(
        Entry(operation="repair", removed=removed, dropped=files.bad_tables),
        episodes=episode_files.encode(tables),
        evals=episode_files.encode(files.rescued_evals, EVALS),
        labels=label_files.encode(files.rescued_labels),
    ).upload(state.log)

    def prepare(newest: State) -> Entry:
        if not removed_since(state.version, newest).isdisjoint(removed):
            raise StorageError("the damaged shards have just been replaced; run repair again")
        return entry

    return Committer(state.log).transact(state, prepare)


def _without(path: str, state: RunState) -> RunState:
    """A run's state without this file. A slot goes back to its previous weights, if any."""

    def kept(files: list[FileType]) -> list[FileType]:
        return [file for file in files if file.path != path]

    weights = {slot: kept(files) for slot, files in state.weights.items() if kept(files)}
    return replace(state, metrics=kept(state.metrics), weights=weights)


def _rebuilt_rows(examination: Examination) -> list[pa.Table]:
    """New rows for the undercounted episodes, worked out from their steps."""
    state = examination.files.state
    ids, lengths = np.array(list(examination.undercounted.items()), np.int64).reshape(-1, 2).T
    sound = [shard for shard in state.shards if shard.path not in examination.files.damage]
    selection = Selection(state, ids, np.zeros_like(ids), lengths, sound)
    summed = [column for column in state.schema.values() if column.path[0] in ("reward", ACTIVE)]
    columns = [*BUILT_IN_COLUMNS, *summed]
    ledger = Ledger(has_steps=True)
    for block in selection.blocks(columns, verify=True):
        ledger.add(block.in_runs())

    # What an earlier row knew of an episode's start still holds.
    episodes = examination.episodes
    facts = episodes.drop_columns(from_steps(episodes))
    earlier = facts.append_column("episode", episodes["episode"])
    return [table.select(from_steps(table)).join(earlier, "episode") for table in ledger.take()]
