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
from expstore.schema.columns import BUILT_IN
from expstore.schema.episode_rows import FROM_STEPS
from expstore.storage.log import checkpoints
from expstore.storage.log.commit import Committer
from expstore.storage.log.staging import Staged
from expstore.storage.log.state import State
from expstore.storage.records.entry import Entry
from expstore.storage.records.files import FileType
from expstore.storage.runs.run_state import RunState
from expstore.storage.tables import episode_files
from expstore.storage.tables.eval_files import EVALS
from expstore.upkeep import confirmation
from expstore.upkeep.examination import Examination
from expstore.writer.pipeline.ledger import Ledger


@dataclass(frozen=True)
class Repair:
    """What `repair` does, or in a dry run would do."""

    # What is wrong with each file that is given up.
    damaged: list[str]
    # The episodes that are deleted because some of their steps are gone, and all their steps.
    episodes: list[int]
    steps: int
    # The episodes whose rows are worked out again from their steps, and may lack their tags.
    rebuilt: list[int]

    def __bool__(self) -> bool:
        return bool(self.damaged or self.episodes or self.rebuilt)


def plan(found: Examination) -> Repair:
    if found.bad_entries:
        problem = found.problems[found.bad_entries[0]]
        raise DamageError(
            f"{problem}; a log entry or a run's state cannot be repaired, only restored from a copy"
        )
    log = found.state.log
    strays = [
        f"{log.folder.locate(path)} is a checkpoint of commits that the log lacks "
        "(vacuum may then remove their files)"
        for path in log.stray_checkpoints
    ]
    problems = [*found.problems.values(), *strays]
    return Repair(problems, found.broken.tolist(), found.lost_steps, list(found.uncounted))


def carry_out(found: Examination) -> None:
    confirmation.look_again(found)
    state, log = found.state, found.state.log
    log.remove_stray_checkpoints()
    removed = [shard.path for shard in found.bad_shards]
    tables = _rebuilt_rows(found) + (
        [episode_files.tombstones(found.broken)] if len(found.broken) else []
    )
    # Rows that only a checkpoint still has go back into the log.
    tables += found.rescued
    if removed or tables or found.bad_episode_files:
        entry = Staged(
            Entry(operation="repair", removed=removed, dropped=found.bad_episode_files),
            episodes=episode_files.encode(tables),
            evals=episode_files.encode(found.rescued_evals, EVALS),
        ).upload(log)

        def prepare(newest: State) -> Entry:
            if any(
                set(removed) & set(c.removed) for c in newest.changes(after=found.state.version)
            ):
                raise StorageError("the damaged shards have just been replaced; run repair again")
            return entry

        state = Committer(log).transact(state, prepare)
    for run, path in found.bad_run_files:
        run.publish(uuid.uuid4().hex[:16], 0, partial(_without, path))
    for extent in found.bad_checkpoints:
        log.folder.remove(extent.path)
    checkpoints.write_missing(log, state.version, state.dropped)


def _without(path: str, state: RunState) -> RunState:
    """A slot goes back to the weights that it had before, if any."""

    def kept(files: list[FileType]) -> list[FileType]:
        return [file for file in files if file.path != path]

    weights = {slot: kept(files) for slot, files in state.weights.items() if kept(files)}
    return replace(state, metrics=kept(state.metrics), weights=weights)


def _rebuilt_rows(found: Examination) -> list[pa.Table]:
    state, ledger = found.state, Ledger(has_steps=True)
    ids, lengths = np.array(list(found.uncounted.items()), np.int64).reshape(-1, 2).T
    sound = [shard for shard in state.shards if shard.path not in found.problems]
    columns = [c for name, c in state.schema.items() if c in BUILT_IN or name == "reward"]
    for block in Selection(state, ids, np.zeros_like(ids), lengths, sound).blocks(
        columns, verify=True
    ):
        ledger.add(block.in_runs())

    # What an earlier row knew of an episode's start still holds.
    known = [name for name in found.episodes.column_names if name not in FROM_STEPS]
    earlier = found.episodes.select(["episode", *known])
    return [table.select(FROM_STEPS).join(earlier, "episode") for table in ledger.take()]
