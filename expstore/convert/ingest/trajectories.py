"""Sorting a source's rows into episodes, by whatever ids, step numbers and flags it has."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from expstore.convert.ingest.repeats import Repeats, row_hashes
from expstore.convert.names import AGENT, DONE, ENDS, POLICY
from expstore.convert.options import Notes, Options
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.episodes import END_FACTS, START_FACTS, as_scalar
from expstore.schema.nesting import root_of, with_root
from expstore.schema.streams import NewIds
from expstore.schema.successors import same_bits

# The columns that tell trajectories apart, and the tags that keep them.
KEYS = {"episode": "source_episode", AGENT: "agent", POLICY: "policy"}
Key = tuple[Any, ...]

_NO_FLAG = "# episode(s) with no last flag [is|are] unfinished; see --time-limit"
_DONE = (
    "# episode(s) [ends|end] with only 'done': the outcome is 'done' and the last step is "
    "terminated, unless you pass --done-as truncated or --time-limit"
)


@dataclass(slots=True)
class _Open:
    number: int
    # -1 if it is left out.
    episode: int
    # How many steps came before the source's first, if it numbers them from 0.
    offset: int
    length: int = 0
    last_t: int | None = None
    # A hash of the last row's next observation.
    expects: int | None = None
    # Rows that could not be read have gone by since.
    is_in_doubt: bool = False


class _Run(NamedTuple):
    """Rows that surely belong together."""

    key: Key
    start: int
    stop: int
    obs: int | None
    next_obs: int | None


class Trajectories:
    """Rows come with `terminated`, `truncated`, `DONE` and `ENDS`, and perhaps `KEYS` and `t`."""

    def __init__(
        self,
        new_ids: NewIds,
        options: Options,
        notes: Notes,
        known: int = 0,
        reopened: Collection[int] = (),
    ) -> None:
        """The first `known` are left out, except those whose numbers are `reopened`."""
        self._known, self._reopened = known, reopened
        self._new_ids, self._options, self._notes = new_ids, options, notes
        self._open: dict[Key, _Open] = {}
        self._repeats = Repeats()
        self.count = 0
        # Those that will get no more rows. The caller empties it.
        self.unfinished: list[int] = []

    def open_episodes(self) -> list[tuple[int, int]]:
        """The number and id of each that more rows could continue."""
        return [(held.number, held.episode) for held in self._open.values() if held.episode >= 0]

    def end(self) -> None:
        """Nothing that follows continues or repeats what came before."""
        self.unfinished += [held.episode for held in self._open.values()]
        self._notes.add(_NO_FLAG, len(self._open))
        self._open, self._repeats = {}, Repeats()

    def doubt(self) -> None:
        """Rows are missing here, so an episode goes on only if its next row proves that it does."""
        for held in self._open.values():
            held.is_in_doubt = True

    def assign(self, block: Block, facts: Mapping[str, Any], *, is_rllib: bool) -> Block:
        """The rows with their `episode`, `t`, flags and facts, less any that are repeats."""
        block, groups, arrival = _grouped(block, by_t=not is_rllib)
        source_t = block.values.get("t")
        # Only the recorder that makes text ids repeats rows without numbering them.
        has_text_ids = "episode" in block.values and block["episode"].dtype.kind == "T"
        may_repeat = is_rllib and (source_t is not None or has_text_ids)
        hashes = _hashes(block).tolist() if may_repeat else []
        rows = _Rows(block, facts, is_rllib)
        runs = _runs(block, groups, at_jumps=may_repeat and source_t is None)
        for run in sorted(runs, key=lambda run: arrival[run.start]):
            start = run.start
            if may_repeat:
                start += self._repeats.count(
                    run.key,
                    hashes[run.start : run.stop],
                    continues=self._is_proved(run, run.start, source_t),
                    anywhere=source_t is not None,
                )
                self._notes.add(
                    "# row(s) that RLlib wrote twice [was|were] dropped", start - run.start
                )
            while start < run.stop:
                held = self._episode_for(run, start, rows)
                is_new, stop = not held.length, self._extend(held, run, start, rows)
                if may_repeat:
                    self._repeats.add(run.key, hashes[start:stop], is_new=is_new)
                start = stop
        return rows.finish()

    def _is_proved(self, run: _Run, start: int, source_t: Array | None) -> bool:
        held = self._open.get(run.key)
        if held is None:
            return False
        is_seamless = start == run.start and run.obs is not None and run.obs == held.expects
        if source_t is None or held.last_t is None:
            return is_seamless
        # Agents that take turns skip step numbers.
        return bool(source_t[start] == held.last_t + 1) or (
            is_seamless and source_t[start] > held.last_t
        )

    def _episode_for(self, run: _Run, start: int, rows: _Rows) -> _Open:
        held, source_t = self._open.get(run.key), rows.block.values.get("t")
        if held and (
            self._is_proved(run, start, source_t) or (source_t is None and not held.is_in_doubt)
        ):
            return held
        first_t = 0 if source_t is None else int(source_t[start])
        facts = {
            tag: _as_tag(v) for tag, v in zip(KEYS.values(), run.key, strict=True) if v is not None
        }
        is_fragment = rows.is_rllib and first_t > 0
        if held:
            self.unfinished.append(held.episode)
            is_fragment |= held.last_t is None or first_t > held.last_t
            self._notes.add(
                "# episode(s) [stops|stop] unfinished where steps are missing or restart"
            )
        if first_t:
            facts["source_first_t"] = first_t
        if is_fragment:
            facts["is_fragment"] = True
            self._notes.add("# episode(s) [lacks|lack] the first steps: see the tag is_fragment")
        rows.starts[start] = {**facts, **rows.facts}
        number, self.count = self.count, self.count + 1
        is_known = number < self._known and number not in self._reopened
        episode = -1 if is_known else int(self._new_ids(1)[0])
        held = self._open[run.key] = _Open(number, episode, first_t * rows.is_rllib)
        return held

    def _extend(self, held: _Open, run: _Run, start: int, rows: _Rows) -> int:
        """Give the episode as many of the rows as the time limit allows, and return their end."""
        block, limit, stop = rows.block, self._options.time_limit, run.stop
        if limit and (room := limit - held.offset - held.length) < stop - start:
            if "episode" in block.values or room < 1:
                raise ValueError(f"episode {run.key[0]} is longer than the time limit of {limit}")
            stop = start + room
        rows.episode[start:stop] = held.episode
        rows.t[start:stop] = np.arange(held.length, held.length + stop - start)
        held.length += stop - start
        held.last_t = int(block["t"][stop - 1]) if "t" in block.values else None
        held.expects, held.is_in_doubt = run.next_obs, False

        last, length = stop - 1, held.offset + held.length
        if not (block["terminated"][last] or block["truncated"][last]):
            if block[DONE][last] or length == limit:
                self._settle(self._options.outcome(length), last, rows)
            elif block[ENDS][last]:
                self.unfinished.append(held.episode)
            else:
                return stop
        del self._open[run.key]
        return stop

    def _settle(self, outcome: str, row: int, rows: _Rows) -> None:
        rows.block["truncated" if outcome == "truncated" else "terminated"][row] = True
        if outcome == "done":
            rows.ends[row] = {"outcome": "done"}
            self._notes.add(_DONE)
        else:
            self._notes.add(f"# episode(s) without such a flag [was|were] marked {outcome}")


class _Rows:
    """What is worked out for one block."""

    def __init__(self, block: Block, facts: Mapping[str, Any], is_rllib: bool) -> None:
        self.block, self.facts, self.is_rllib = block, facts, is_rllib
        self.episode, self.t = np.full(block.rows, -1), np.zeros(block.rows, np.int64)
        self.starts: dict[int, Any] = {}
        self.ends: dict[int, Any] = {}

    def finish(self) -> Block:
        used = {*KEYS, DONE, ENDS}
        block = self.block.select(name for name in self.block.values if name not in used)
        block.values |= {"episode": self.episode, "t": self.t}
        for name, facts in ((START_FACTS, self.starts), (END_FACTS, self.ends)):
            positions = sorted(facts)
            block.put_at(name, np.array([facts[row] for row in positions], object), positions)
        return block.filter(self.episode >= 0)


def _grouped(block: Block, *, by_t: bool) -> tuple[Block, Array, Array]:
    """The rows with each trajectory's together, each row's trajectory, and its place before."""
    changes = np.zeros(block.rows, bool)
    changes[0] = True
    for name in KEYS.keys() & block.values.keys():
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
        return block, groups, order
    groups = groups[order]
    return block.take(order), groups, np.sort(order + groups * block.rows) % block.rows


def _keys(block: Block, rows: Array) -> Iterator[Key]:
    parts = (block[n][rows].tolist() if n in block.values else [None] * len(rows) for n in KEYS)
    return zip(*parts, strict=True)


def _runs(block: Block, groups: Array, *, at_jumps: bool) -> Iterator[_Run]:
    breaks = (block.done | block[DONE] | block[ENDS])[:-1] | (np.diff(groups) != 0)
    finals = [name for name in block.names_under("final_obs") if block.is_full(name)]
    observed = [with_root(name, "obs") for name in finals]
    is_comparable = bool(finals) and all(map(block.is_full, observed))
    if "t" in block.values:
        breaks |= np.diff(block["t"]) != 1
    if at_jumps and is_comparable and block.rows > 1:
        for final, obs in zip(finals, observed, strict=True):
            breaks |= ~same_bits(block[final][:-1], block[obs][1:])
    edges = np.concatenate([[0], np.flatnonzero(breaks) + 1, [block.rows]])

    def hashed(names: list[str], rows: Array) -> list[Any]:
        arrays = (block[name][rows] for name in names)
        return row_hashes(arrays, len(rows)).tolist() if is_comparable else [None] * len(rows)

    starts, stops = edges[:-1], edges[1:]
    ends = hashed(observed, starts), hashed(finals, stops - 1)
    return map(_Run, _keys(block, starts), starts.tolist(), stops.tolist(), *ends)


def _hashes(block: Block) -> Array:
    names = (n for n in sorted(block.values) if root_of(n) in ("obs", "action", "reward", "t"))
    return row_hashes((block[name] for name in names if block.is_full(name)), block.rows)


def _as_tag(value: Any) -> Any:
    scalar = as_scalar(value)
    return str(value) if scalar is None else scalar
