"""Sorting a source's rows into episodes, by whatever ids, step numbers and flags it has.

A row's *key* is its episode id, agent and policy, each of which is None if the source lacks it.
The rows with one key are a *trajectory*. That may hold several episodes one after another, and the
last is *open* while more rows could continue it. Trajectories may interleave, and span blocks.

Besides `terminated` and `truncated`, three marks end an episode: `DONE`, a flag that does not say
how it ended; `OVER`, where it is known to stop though it has no flag; and `ENDS`, which leaves it
unfinished. An episode is *closed* if it proves to be over only after its last row has gone by.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from expstore.convert.ingest.layouts.alignment import BY_DISCOUNT
from expstore.convert.ingest.layouts.layout import Layout
from expstore.convert.ingest.layouts.repeats import Repeats, row_hashes
from expstore.convert.names import AGENT, CORE, DONE, ENDS, OVER, POLICY
from expstore.convert.options import ImportOptions, Notes
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.episodes import END_FACTS, START_FACTS, as_scalar
from expstore.schema.nesting import root_of, with_root
from expstore.schema.streams import NewIds
from expstore.schema.successors import same_bits

# These are the columns of a key, each with the tag that keeps it.
KEY_TAGS = {"episode": "source_episode", AGENT: "agent", POLICY: "policy"}
Key = tuple[Any, ...]

_LEFT_OUT = -1
_NO_FLAG = "# episode(s) with no last flag [is|are] unfinished"
_IF_CUT_OFF = (
    "; see --time-limit, or --boundaries files if each file or list item is a whole episode"
)
_NO_FLAGS_AT_ALL = (
    "# episode(s) [ends|end] with no flag, and [was|were] marked truncated; pass --done-as "
    "terminated if the task itself ended"
)
_REPEATED = "# row(s) that RLlib wrote twice [was|were] dropped"
_BROKEN_OFF = "# episode(s) [stops|stop] unfinished where steps are missing or restart"
_ONLY_DONE = (
    "# episode(s) [ends|end] with only 'done': the outcome is 'done' and the last step is "
    "terminated, unless you pass --done-as truncated or --time-limit"
)


@dataclass(slots=True)
class _OpenEpisode:
    number: int  # Its place among the source's episodes.
    id: int  # In the store, or `_LEFT_OUT` if an earlier import has it.
    missing_steps: int  # Those before its first row, which count towards a time limit.
    length: int = 0
    last_source_t: int | None = None
    next_obs_hash: int | None = None  # Of its last row.
    is_in_doubt: bool = False  # Rows that could not be read have gone by since its last.


class Signs(NamedTuple):
    """Which columns a source has that end episodes."""

    has_flags: bool = True
    # It has a flag, a mark or ids beside its terminals.
    has_timeouts: bool = True
    # It has `is_first`, and that is a boundary.
    has_firsts: bool = False
    # An episode that it leaves unfinished may be whole all the same, which no export of ours is.
    may_lack_flags: bool = False


class Grouped(NamedTuple):
    """Rows with each trajectory's together, as `group` makes them."""

    block: Block
    # This is the number of each row's trajectory.
    trajectories: Array
    # These are the positions that each trajectory's rows had before, in increasing order.
    arrival: Array


class _Stretch(NamedTuple):
    """Neighbouring rows of one trajectory, with no flag or gap between them."""

    key: Key
    start: int
    stop: int
    obs_hash: int | None  # Of the first row.
    next_obs_hash: int | None  # Of the last row.


class _Assignment:
    """The `episode`, `t` and facts of one block's rows, as they are worked out."""

    def __init__(self, block: Block, facts: Mapping[str, Any], is_rllib: bool) -> None:
        self.block = block
        self.facts = facts
        self.is_rllib = is_rllib
        self.source_t = block.values.get("t")
        self.episode = np.full(block.rows, _LEFT_OUT)
        self.t = np.zeros(block.rows, np.int64)
        self.start_facts: dict[int, Any] = {}
        self.end_facts: dict[int, Any] = {}

    def finish(self) -> Block:
        used = {*KEY_TAGS, DONE, ENDS, OVER}
        block = self.block.select(name for name in self.block.values if name not in used)
        block.values |= {"episode": self.episode, "t": self.t}
        for name, facts in ((START_FACTS, self.start_facts), (END_FACTS, self.end_facts)):
            positions = sorted(facts)
            block.put_at(name, np.array([facts[row] for row in positions], object), positions)
        return block.filter(self.episode != _LEFT_OUT)


class Trajectories:
    """Follows the trajectories of one source at a time, from block to block."""

    def __init__(self, new_ids: NewIds, options: ImportOptions, notes: Notes) -> None:
        self._new_ids = new_ids
        self._options = options
        self._notes = notes
        # These episodes will get no more rows. The caller empties the list.
        self.unfinished: list[int] = []
        # Nor will these, whose last rows still need the flag that is named. It empties this too.
        self.closed: dict[int, str] = {}
        self.use(Layout(), Signs())
        self.begin(0, ())

    def use(self, layout: Layout, signs: Signs) -> None:
        """Say how the next rows are laid out, and what they have that ends episodes."""
        self._layout = layout
        self._signs = signs

    @property
    def may_close(self) -> bool:
        return self._signs.has_firsts or self._ends_at_jumps or self._layout.boundaries == "files"

    @property
    def _ends_at_jumps(self) -> bool:
        boundaries = self._layout.boundaries
        return boundaries == "jumps" or (boundaries == "timeouts" and not self._signs.has_timeouts)

    def begin(self, known: int, reopened: Collection[int]) -> None:
        """Start a source. Of its first `known` episodes, only the `reopened` numbers are kept."""
        self._known = known
        self._reopened = reopened
        self._open: dict[Key, _OpenEpisode] = {}
        self._repeats = Repeats()
        self.episode_count = 0
        self._count_at_last_end = 0
        self._latest: _OpenEpisode | None = None

    def open_episodes(self, *, with_latest: bool = False) -> list[tuple[int, int]]:
        """The number and id of each episode that may go on, and perhaps of the last row's."""
        episodes = [*self._open.values(), self._latest if with_latest else None]
        return list({e.number: e.id for e in episodes if e and e.id != _LEFT_OUT}.items())

    def end(self) -> None:
        """Note that nothing that follows continues or repeats what came before."""
        if self._layout.boundaries == "files":
            self.closed |= {episode.id: self._flag_for_over() for episode in self._open.values()}
        else:
            self.unfinished += [episode.id for episode in self._open.values()]
            # Where other episodes did end, these were simply under way when the source was saved.
            has_none_ended = self.episode_count - self._count_at_last_end == len(self._open)
            advice = _IF_CUT_OFF if self._layout.boundaries == "flags" and has_none_ended else ""
            self._notes.add(_NO_FLAG + advice, len(self._open))
        self._open = {}
        self._repeats = Repeats()
        self._count_at_last_end = self.episode_count

    def note_missing_rows(self) -> None:
        """Note that rows are missing, so an episode goes on only if its next row proves it."""
        for episode in self._open.values():
            episode.is_in_doubt = True

    def first_rows(self, grouped: Grouped) -> Array:
        """Which rows begin an episode, going by keys, flags and marks."""
        block = grouped.block
        is_first = np.append(False, _has_end(block)[:-1])
        entering = np.flatnonzero(np.diff(grouped.trajectories, prepend=-1))
        is_first[entering] = [key not in self._open for key in _keys(block, entering)]
        is_first |= self._marked_first(block)
        return is_first

    def count_jumps_into(self, grouped: Grouped) -> int:
        """How many open episodes go on in these rows with another `obs` than their `next_obs`."""
        block = grouped.block
        entering = np.flatnonzero(np.diff(grouped.trajectories, prepend=-1))
        observed = [block[name][entering] for name in _comparable(block).values()]
        if not observed:
            return 0
        episodes = map(self._open.get, _keys(block, entering))
        pairs = zip(episodes, row_hashes(observed, len(entering)).tolist(), strict=True)
        return sum(1 for before, obs in pairs if before and before.next_obs_hash not in (None, obs))

    def _marked_first(self, block: Block) -> Array:
        return marked_first(block) if self._signs.has_firsts else np.zeros(block.rows, bool)

    def assign(self, grouped: Grouped, facts: Mapping[str, Any], *, is_rllib: bool) -> Block:
        """The rows with their `episode`, `t`, flags and facts, less any that are repeats.

        The block has both flags and all marks, and perhaps columns of the key and its own `t`.
        """
        block, trajectories, arrival = grouped
        assignment = _Assignment(block, facts, is_rllib)
        is_marked_first = self._marked_first(block)
        ends_at_jumps = self._ends_at_jumps
        has_t = assignment.source_t is not None
        # Only the RLlib recorder that makes text ids repeats rows without numbering them.
        has_text_ids = "episode" in block.values and block["episode"].dtype.kind == "T"
        may_repeat = is_rllib and (has_t or has_text_ids)
        hashes = _step_hashes(block).tolist() if may_repeat else []
        break_at_jumps = ends_at_jumps or (may_repeat and not has_t)
        stretches = _stretches(block, trajectories, is_marked_first, break_at_jumps)
        last_row = int(np.argmax(arrival)) if block.rows else -1
        # Episodes get their ids in the source's order.
        for stretch in sorted(stretches, key=lambda stretch: arrival[stretch.start]):
            start = stretch.start
            if before := self._open.get(stretch.key):
                is_jump = ends_at_jumps and stretch.obs_hash != before.next_obs_hash
                if (is_jump or is_marked_first[start]) and not before.is_in_doubt:
                    self.closed[self._open.pop(stretch.key).id] = self._flag_for_over()
            if may_repeat:
                continues = self._is_proved_to_continue(stretch, start, assignment)
                repeated = self._repeats.count(
                    stretch.key, hashes[start : stretch.stop], continues=continues, anywhere=has_t
                )
                self._notes.add(_REPEATED, repeated)
                start += repeated
            # A time limit may cut one stretch into several episodes.
            while start < stretch.stop:
                episode = self._episode_for(stretch, start, assignment)
                is_new = episode.length == 0
                stop = self._extend(episode, stretch, start, assignment)
                if start <= last_row < stop:
                    self._latest = episode
                if self._ends_at(episode, stop - 1, assignment):
                    del self._open[stretch.key]
                if may_repeat:
                    self._repeats.add(stretch.key, hashes[start:stop], is_new=is_new)
                start = stop
        return assignment.finish()

    def _is_proved_to_continue(
        self, stretch: _Stretch, start: int, assignment: _Assignment
    ) -> bool:
        """Whether the row's step number or its observation follows the open episode's last."""
        episode = self._open.get(stretch.key)
        if episode is None:
            return False
        has_hash = start == stretch.start and stretch.obs_hash is not None
        is_seamless = has_hash and stretch.obs_hash == episode.next_obs_hash
        if assignment.source_t is None or episode.last_source_t is None:
            return is_seamless
        advance = int(assignment.source_t[start]) - episode.last_source_t
        # Agents that take turns skip step numbers.
        return advance == 1 or (is_seamless and advance > 0)

    def _episode_for(self, stretch: _Stretch, start: int, assignment: _Assignment) -> _OpenEpisode:
        """The open episode if this row continues it, and otherwise a new one."""
        before = self._open.get(stretch.key)
        if before:
            is_presumed = assignment.source_t is None and not before.is_in_doubt
            if is_presumed or self._is_proved_to_continue(stretch, start, assignment):
                return before
        first_t = 0 if assignment.source_t is None else int(assignment.source_t[start])
        # Only RLlib is known to number an episode's steps from 0.
        missing_steps = first_t if assignment.is_rllib else 0
        is_fragment = missing_steps > 0
        if before:
            self.unfinished.append(before.id)
            self._notes.add(_BROKEN_OFF)
            is_fragment |= before.last_source_t is None or first_t > before.last_source_t

        key_parts = zip(KEY_TAGS.values(), stretch.key, strict=True)
        tags = {tag: _as_tag(part) for tag, part in key_parts if part is not None}
        if first_t:
            tags["source_first_t"] = first_t
        if is_fragment:
            tags["is_fragment"] = True
            self._notes.add("# episode(s) [lacks|lack] the first steps: see the tag is_fragment")
        assignment.start_facts[start] = {**tags, **assignment.facts}

        number = self.episode_count
        self.episode_count += 1
        is_known = number < self._known and number not in self._reopened
        id = _LEFT_OUT if is_known else int(self._new_ids(1)[0])
        episode = self._open[stretch.key] = _OpenEpisode(number, id, missing_steps)
        return episode

    def _extend(
        self, episode: _OpenEpisode, stretch: _Stretch, start: int, assignment: _Assignment
    ) -> int:
        """Give the episode as many of the rows as the time limit allows, and return their end."""
        limit = self._options.time_limit
        stop = stretch.stop
        if limit and (room := limit - self._steps_in(episode)) < stop - start:
            if "episode" in assignment.block.values or room < 1:
                source_id = stretch.key[0]
                raise ValueError(f"episode {source_id} is longer than the time limit of {limit}")
            stop = start + room
        assignment.episode[start:stop] = episode.id
        assignment.t[start:stop] = np.arange(episode.length, episode.length + stop - start)
        episode.length += stop - start
        episode.last_source_t = (
            None if assignment.source_t is None else int(assignment.source_t[stop - 1])
        )
        episode.next_obs_hash = stretch.next_obs_hash
        episode.is_in_doubt = False
        return stop

    def _ends_at(self, episode: _OpenEpisode, row: int, assignment: _Assignment) -> bool:
        """Whether the episode ends at this row, which then gets any flag that it lacks."""
        block = assignment.block
        if block["terminated"][row] or block["truncated"][row]:
            return True
        length = self._steps_in(episode)
        if block[DONE][row] or length == self._options.time_limit:
            outcome = self._options.outcome(length)
            block["truncated" if outcome == "truncated" else "terminated"][row] = True
            if outcome == "done":
                assignment.end_facts[row] = {"outcome": "done"}
                self._notes.add(_ONLY_DONE)
            else:
                self._notes.add(f"# episode(s) without such a flag [was|were] marked {outcome}")
            return True
        if block[OVER][row] or (block[ENDS][row] and self._layout.boundaries == "files"):
            self.closed[episode.id] = self._flag_for_over()
            return True
        if block[ENDS][row]:
            self._notes.add(_NO_FLAG + _IF_CUT_OFF, self._signs.may_lack_flags)
            self.unfinished.append(episode.id)
            return True
        return False

    def _steps_in(self, episode: _OpenEpisode) -> int:
        return episode.missing_steps + episode.length - self._layout.spare_rows

    def _flag_for_over(self) -> str:
        """Truncation claims only that the episode stopped. A source with flags would say more."""
        if self._signs.has_flags:
            self._notes.add("# episode(s) without such a flag [was|were] marked truncated")
            return "truncated"
        if self._options.done_as:
            return self._options.done_as
        if self._layout.align == "led":
            return BY_DISCOUNT
        self._notes.add(_NO_FLAGS_AT_ALL)
        return "truncated"


def group(block: Block, *, by_t: bool) -> Grouped:
    """Bring each trajectory's rows together, and with `by_t` into the order of their steps."""
    changes = np.zeros(block.rows, bool)
    changes[0] = True
    for name in KEY_TAGS.keys() & block.values.keys():
        changes[1:] |= block[name][1:] != block[name][:-1]
    numbers: dict[Key, int] = {}
    firsts = [numbers.setdefault(key, len(numbers)) for key in _keys(block, changes.nonzero()[0])]
    groups = np.array(firsts)[np.cumsum(changes) - 1]
    order = np.argsort(groups, kind="stable")
    if by_t and "t" in block.values and "episode" in block.values:
        # A table may have been sorted by anything. That can be undone if no step is there twice.
        by_step = np.lexsort((block["t"], groups))
        if (np.diff(groups[by_step]) | np.diff(block["t"][by_step])).all():
            order = by_step
    if (np.diff(order) == 1).all():
        return Grouped(block, groups, order)
    groups = groups[order]
    return Grouped(block.take(order), groups, np.sort(order + groups * block.rows) % block.rows)


def _keys(block: Block, rows: Array) -> Iterator[Key]:
    absent = [None] * len(rows)
    parts = (block[name][rows].tolist() if name in block.values else absent for name in KEY_TAGS)
    return zip(*parts, strict=True)


def marked_first(block: Block) -> Array:
    """The rows in which `is_first` is true."""
    marks = block.values.get("is_first")
    if marks is None or marks.size != block.rows:
        return np.zeros(block.rows, bool)
    return np.asarray(marks.ravel() == 1)


def _has_end(block: Block) -> Array:
    has_end: Array = block.done | block[DONE] | block[ENDS] | block[OVER]
    return has_end


def _comparable(block: Block) -> dict[str, str]:
    """The name of each part of `obs` by that of its final, if every row has all of them."""
    finals = filter(block.is_full, block.names_under("final_obs"))
    pairs = {final: with_root(final, "obs") for final in finals}
    return pairs if all(map(block.is_full, pairs.values())) else {}


def jumps_in(block: Block) -> Array | None:
    """For each row but the last, whether its next observation is not the next row's `obs`."""
    pairs = _comparable(block)
    if not pairs or block.rows < 2:
        return None
    same = [same_bits(block[final][:-1], block[obs][1:]) for final, obs in pairs.items()]
    return np.asarray(~np.all(same, axis=0))


def _stretches(
    block: Block, trajectories: Array, is_first: Array, break_at_jumps: bool
) -> Iterator[_Stretch]:
    """Cut a grouped block."""
    breaks = _has_end(block)[:-1] | is_first[1:] | (np.diff(trajectories) != 0)
    pairs = _comparable(block)
    if "t" in block.values:
        breaks |= np.diff(block["t"]) != 1
    if break_at_jumps and (jumps := jumps_in(block)) is not None:
        breaks |= jumps

    def hashed(names: list[str], rows: Array) -> list[Any]:
        arrays = (block[name][rows] for name in names)
        return row_hashes(arrays, len(rows)).tolist() if pairs else [None] * len(rows)

    stops = np.append(np.flatnonzero(breaks) + 1, block.rows)
    starts = np.append(0, stops[:-1])
    hashes = hashed(list(pairs.values()), starts), hashed(list(pairs), stops - 1)
    return map(_Stretch, _keys(block, starts), starts.tolist(), stops.tolist(), *hashes)


def _step_hashes(block: Block) -> Array:
    names = (n for n in sorted(block.values) if root_of(n) in (*CORE, "t"))
    return row_hashes((block[name] for name in names if block.is_full(name)), block.rows)


def _as_tag(value: Any) -> Any:
    scalar = as_scalar(value)
    return str(value) if scalar is None else scalar
