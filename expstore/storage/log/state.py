"""A store at one version."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import pyarrow as pa
from msgspec.structs import replace

from expstore.errors import DamageError, NotFoundError, UnsupportedError, VacuumedError
from expstore.schema.columns import Schema
from expstore.storage.log import spans
from expstore.storage.log.log import Log
from expstore.storage.log.shard_list import ShardList
from expstore.storage.log.spans import Extent, Span
from expstore.storage.paths import LOG
from expstore.storage.records.documents import Document, MalformedError, as_damage
from expstore.storage.records.entry import CARD, Change, Entry, ImportRecord
from expstore.storage.records.files import MetricFile, Shard
from expstore.storage.records.record import FORMAT_VERSION
from expstore.storage.tables import eval_files
from expstore.storage.tables.episode_table import EpisodeTable
from expstore.support.caching import cached_property
from expstore.support.notices import warn

# A state that has moved on by more than this many entries looks for checkpoints again.
_LONGEST_TAIL = 64
_Value = TypeVar("_Value")


class _AsOf(NamedTuple, Generic[_Value]):
    """Something that was worked out for the state at a version."""

    version: int
    value: _Value


class State:
    """What the log's entries up to `version` add up to. It never changes.

    `spans` cover those versions in order. They use the checkpoints that there were when the store
    was at the version `checkpoints_listed_at`.

    A state that is made from an earlier one inherits its episodes table and its list of shards, and
    extends them on first use. It does not refer to the earlier state itself.
    """

    def __init__(self, log: Log, spans: Sequence[Span], checkpoints_listed_at: int) -> None:
        self.log = log
        self.spans = spans
        self._checkpoints_listed_at = checkpoints_listed_at
        self.version = spans[-1].extent.last
        entries = [span.entry for span in spans]
        self.envs = {key: env for entry in entries for key, env in entry.envs.items()}
        self.card: Document = self.envs.pop(CARD, {}).get(CARD, {})
        named = {name: version for entry in entries for name, version in entry.snapshots.items()}
        self.snapshots = {name: version for name, version in named.items() if version is not None}
        self.evaluations = {name: e for entry in entries for name, e in entry.evaluations.items()}
        # Versions before this one were vacuumed, unless a snapshot kept them.
        self.horizon = max(entry.horizon for entry in entries)
        # A repair has given up the episodes, evals, metrics and labels files at these paths.
        self.dropped = frozenset(path for entry in entries for path in entry.dropped)
        with as_damage(log.folder.locate(LOG)):
            self.schema = Schema().extended(c for entry in entries for c in entry.defined_columns)
        self._newest_table: _AsOf[EpisodeTable] | None = None
        self._newest_shards: _AsOf[ShardList] | None = None
        log.saw(self.version)
        if not spans[-1].extent.checkpoint:
            log.built_on(self.version, spans[-1].entry.id)

    @staticmethod
    def load(log: Log, version: int | None = None) -> State:
        """The state at a version, or at the newest one."""
        checkpoints = spans.list_checkpoints(log)
        head = _find_head(log, checkpoints)
        if version is None:
            version = head
        elif version > head:
            raise NotFoundError(f"{log.folder.uri} has no version {version}; its newest is {head}")
        return State(log, spans.load(log, spans.cover(0, version, checkpoints)), version)

    @staticmethod
    def load_up_to_damage(log: Log) -> State | None:
        """The state just before the first entry that is missing or damaged, if there is one."""
        checkpoints = spans.list_checkpoints(log)
        sound: list[Span] = []
        with suppress(DamageError):
            for extent in spans.cover(0, _find_head(log, checkpoints), checkpoints):
                sound += spans.load(log, [extent])
        return State(log, sound, sound[-1].extent.last) if sound else None

    def following(self) -> State:
        """The next state, or this one if there is none yet."""
        entry = self.log.find(self.version + 1)
        return self if entry is None else self.followed_by(entry)

    def latest(self) -> State:
        """The newest state. With nothing new this is one request."""
        entry = self.log.find(self.version + 1)
        if entry is None:
            return self
        self.log.check_not_replaced()
        head = self.log.head(self.version + 1)
        # A reader that sees every commit must take up checkpoints too, or its spans pile up.
        start = self if self._is_long_way_to(head) else self.followed_by(entry)
        return start.at(head)

    def at(self, version: int) -> State:
        """The state at a version that is known to exist, if it is later than this one."""
        if version <= self.version:
            return self
        if self._is_long_way_to(version):
            extents = spans.cover(0, version, spans.list_checkpoints(self.log))
            return self._successor(spans.load(self.log, extents, self.spans), version)
        tail = spans.load(self.log, spans.cover(self.version + 1, version))
        return self._successor([*self.spans, *tail], self._checkpoints_listed_at)

    def _is_long_way_to(self, version: int) -> bool:
        return version - self._checkpoints_listed_at > _LONGEST_TAIL

    def followed_by(self, entry: Entry) -> State:
        """The next state, given its entry."""
        span = Span(self.log, Extent(self.version + 1, self.version + 1), entry)
        return self._successor([*self.spans, span], self._checkpoints_listed_at)

    def _successor(self, spans: Sequence[Span], checkpoints_listed_at: int) -> State:
        state = State(self.log, spans, checkpoints_listed_at)
        state._newest_shards = self._newest_shards
        # The rows of a file that a repair has dropped cannot be taken out of a table.
        if state.dropped == self.dropped:
            state._newest_table = self._newest_table
        return state

    def ends_with(self, entry: Entry) -> bool:
        return self.spans[-1].entry.id == entry.id

    def check_writable(self) -> None:
        """Raise `UnsupportedError` if only a later release may write to the store."""
        needed = max(span.entry.min_writer for span in self.spans)
        if needed > FORMAT_VERSION:
            raise UnsupportedError(
                f"{self.log.folder.uri} needs a writer of format {needed}, and this expstore "
                f"writes format {FORMAT_VERSION}; upgrade expstore, or open it with mode 'r'"
            )

    def version_named(self, name: str) -> int:
        """The version of a snapshot. Raises `NotFoundError` if there is none of that name."""
        if not isinstance(name, str) or name not in self.snapshots:
            raise NotFoundError(f"there is no snapshot {name!r}; there are {list(self.snapshots)}")
        return self.snapshots[name]

    def check_not_vacuumed(self, version: int) -> None:
        if version < self.horizon and version not in self.snapshots.values():
            raise VacuumedError(
                f"version {version} of {self.log.folder.uri} was vacuumed; "
                f"read version {self.horizon} or later, or a snapshot"
            )

    def changes(self, after: int = -1) -> list[Change]:
        """What each version later than `after` did to the list of shards."""
        read = partial(spans.gather, self.log, read=Span.changes)
        changes = spans.read_after(self.log, self.spans, after, read)
        return [change for change in changes if change.version > after]

    @property
    def shards(self) -> list[Shard]:
        """The store's shards, in the order in which their rows were first committed."""
        return self.shard_list.shards

    @cached_property
    def shard_list(self) -> ShardList:
        shard_list = self._newest_shards and self._with_later_shards(*self._newest_shards)
        if shard_list is None:
            shard_list = ShardList.of(self._replayed(self.changes()))
        self._newest_shards = _AsOf(self.version, shard_list)
        return shard_list

    def _with_later_shards(self, version: int, earlier: ShardList) -> ShardList | None:
        """The list of that version with the shards since, unless they did more than follow it."""
        changes = self.changes(after=version)
        if any(change.removed for change in changes):
            return None
        later = self._replayed(changes)
        return None if earlier.may_have_any(later) else earlier.followed_by(later)

    def _replayed(self, changes: Sequence[Change]) -> list[Shard]:
        with as_damage(self.log.folder.locate(LOG)):
            return _replay(changes)

    @property
    def episodes(self) -> pa.Table:
        """The episodes table, ordered by id and with its hidden columns."""
        return self.episode_table.whole

    @cached_property
    def episode_table(self) -> EpisodeTable:
        version, earlier = self._newest_table or (-1, EpisodeTable.empty())

        def extend(later: list[Span]) -> EpisodeTable:
            labelled = earlier.labelled(spans.label_rows(self.log, later, self.dropped))
            return labelled.extended(spans.episode_rows(self.log, later, self.dropped))

        table = spans.read_after(self.log, self.spans, version, extend)
        self._newest_table = _AsOf(self.version, table)
        return table

    @property
    def imports(self) -> dict[str, ImportRecord]:
        return {key: source for span in self.spans for key, source in span.entry.imports.items()}

    @property
    def imported_metrics(self) -> list[MetricFile]:
        files = (file for span in self.spans for file in span.entry.metrics)
        return [file for file in files if file.path not in self.dropped]

    def eval_tables(self) -> list[pa.Table]:
        """The rows of all attempts, shown or not."""
        return spans.gather(self.log, self.spans, lambda span: span.tables("evals", self.dropped))

    @property
    def evals(self) -> pa.Table:
        """The evals table, which has the rows of the attempt that each evaluation shows."""
        shown = [evaluation.shown.id for evaluation in self.evaluations.values()]
        return eval_files.resolve(self.eval_tables(), shown)


def _find_head(log: Log, checkpoints: Sequence[Extent]) -> int:
    """The newest version. Checkpoints that go beyond it are noted in the log as strays."""
    folded = max((extent.last for extent in checkpoints), default=0)
    head = log.highest(folded)
    # A checkpoint is no proof of its entries: the log is the truth.
    if head > folded or not folded or log.find(head):
        return head
    head = log.highest(0)
    strays = [extent.path for extent in checkpoints if extent.last > head]
    if strays != log.stray_checkpoints:
        log.stray_checkpoints = strays
        warn(
            f"the log of {log.folder.uri} ends at version {head}, which is what you see, but a "
            f"checkpoint shows that it once reached {folded}; if this is a copy that was made "
            "while the store was written, copy it again, or accept it with 'expstore repair'"
        )
    return head


def _replay(changes: Sequence[Change]) -> list[Shard]:
    """The list of shards that these changes leave."""
    # A shard's place extends that of the first shard it replaces, and so sorts where that did.
    live: dict[str, tuple[tuple[int, ...], Shard]] = {}
    for change in changes:
        if missing := [path for path in change.removed if path not in live]:
            raise MalformedError(
                f"version {change.version} removes {missing[0]}, which is not there"
            )
        place = min((live.pop(path)[0] for path in change.removed), default=(change.version,))
        for number, shard in enumerate(change.steps):
            if shard.path in live:
                raise MalformedError(f"version {change.version} adds {shard.path} a second time")
            dated = replace(shard, commit=shard.commit or change.version)
            own_place = (*place, number) if len(change.steps) > 1 else place
            live[shard.path] = own_place, dated
    return [shard for _, shard in sorted(live.values(), key=lambda item: item[0])]
