"""Examining a version: are its files sound, and do its shards agree with its episodes table?"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from expstore.dataset.filters import finished
from expstore.dataset.reading.selection import Selection
from expstore.errors import DamageError
from expstore.schema.arrays import Array
from expstore.schema.ids import distinct, is_among
from expstore.storage.log.state import State
from expstore.storage.records.checkouts import CheckoutError
from expstore.storage.tables import episode_files
from expstore.support.notices import warn
from expstore.support.progress import Progress, reporting
from expstore.upkeep.file_checks import FileChecks

_MOST_NAMED = 20
# A wider range of ids is not all episodes, but spans the gap between the ids of two writers.
_WIDEST_RANGE = 10**7


class Examination(NamedTuple):
    """What `examine` finds.

    Attributes:
        files: The damaged files.
        episodes: The episodes table, as the sound files alone give it.
        broken: The ids of the episodes that have lost steps, or may have.
        undercounted: The true length of each episode that has more steps than its row says.
        lost_steps: How many steps go with the damaged shards and the broken episodes.
    """

    files: FileChecks
    episodes: pa.Table
    broken: Array
    undercounted: dict[int, int]
    lost_steps: int


def examine(state: State, progress: Progress, label: str) -> Examination:
    """Read all that a version rests on. `label` is that of the progress bar."""
    files = FileChecks(state)
    with reporting(progress, label, len(state.shards)) as advance:
        tables = files.read_log()
        if state.log.folder.can_list:
            files.read_runs()
            files.read_checkpoints()
        else:
            warn(
                f"{state.log.folder.uri} cannot be listed, so its runs and checkpoints were not "
                "checked, only its log and the files that the log names; to check those too, "
                "use a copy on a disk or a server that lists folders"
            )
        tables += files.rescued_episodes
        episodes = episode_files.resolve(tables)
        stretches = files.read_shards(advance)

    deleted = distinct(episode_files.deleted(tables))
    live = stretches[~is_among(stretches[:, 0], deleted)] if len(deleted) else stretches
    short, longer, lengths = _compare(live, Selection.of(state, episodes))
    broken = distinct(np.append(short, _untraceable(files, episodes, deleted)))
    is_whole = ~is_among(longer, broken)
    undercounted = dict(zip(longer[is_whole].tolist(), lengths[is_whole].tolist(), strict=True))
    _, first, last = stretches[is_among(stretches[:, 0], broken)].T
    lost_steps = int((last - first + 1).sum()) + sum(shard.rows for shard in files.bad_shards)
    return Examination(files, episodes, broken, undercounted, lost_steps)


def _compare(stretches: Array, listed: Selection) -> tuple[Array, Array, Array]:
    """The episodes with steps missing, those that are longer than `listed`, and their lengths."""
    episode, first, last = stretches.take(np.argsort(stretches[:, 0], kind="stable"), axis=0).T
    opens = np.diff(episode, prepend=-1) != 0
    has_gap = first != np.where(opens, 0, np.roll(last, 1) + 1)
    ids = episode[opens]
    lengths = last[np.roll(opens, -1)] + 1

    is_held = is_among(listed.ids, ids)
    expected = np.zeros_like(lengths)
    expected[is_among(ids, listed.ids)] = listed.stop[is_held]
    short = [episode[has_gap], ids[lengths < expected], listed.ids[~is_held]]
    is_longer = lengths > expected
    return np.concatenate(short), ids[is_longer], lengths[is_longer]


def _untraceable(files: FileChecks, episodes: pa.Table, deleted: Array) -> Array:
    """The episodes that may have had steps in a shard whose episode rows are lost as well."""
    lost = [shard for shard in files.bad_shards if shard.commit in files.incomplete_versions]
    ranges = [ends for shard in lost for ends in shard.episodes]
    parts = [np.arange(first, last + 1) for first, last in ranges if last - first < _WIDEST_RANGE]
    ids = np.concatenate([np.empty(0, np.int64), *parts])
    ended = episodes["episode"].to_numpy()[finished(episodes)]
    return ids[~is_among(ids, ended) & ~is_among(ids, deleted)]


def verify(state: State, progress: Progress) -> None:
    """Raise `DamageError` for whatever is wrong with this version or with a snapshot."""
    examination = examine(state, progress, "verifying")
    problems = [str(damage) for damage in examination.files.damage.values()]
    ids = sorted([*examination.broken[:_MOST_NAMED].tolist(), *examination.undercounted])
    if ids and not problems:
        named = ids[:_MOST_NAMED]
        problems = [f"the shards and the episodes table disagree about episodes {named}"]
    if len(problems) > _MOST_NAMED:
        problems[_MOST_NAMED:] = [f"and {len(problems) - _MOST_NAMED:,} more"]
    if problems:
        raise DamageError(f"{'; '.join(problems)}; 'expstore repair' shows what can be done")
    _check_snapshots(state)


def _check_snapshots(state: State) -> None:
    """Check the shards that only snapshots still need."""
    checked = {shard.path for shard in state.shards}
    for name, version in state.snapshots.items():
        for shard in State.load(state.log, version).shards:
            if shard.path in checked:
                continue
            checked.add(shard.path)
            try:
                shard.read(state.log.folder)
            except CheckoutError:
                raise
            except DamageError as error:
                # The snapshot may have been dropped and vacuumed meanwhile.
                if name in state.latest().snapshots:
                    message = f"{error}; restore it, or drop the snapshot {name!r}"
                    raise DamageError(message) from error
