"""Whether a column with a name such as `env` tells interleaved envs apart."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from expstore.convert.ingest.layouts.trajectories import jumps_in
from expstore.convert.names import AGENT, DONE
from expstore.schema.block import Block

_NAMES = ("env", "env_id", "env_num", "env_rank", "worker", "worker_id", "worker_index")
# These may as well name the player whose turn it is, or a place in a race.
_DOUBTFUL_NAMES = ("actor", "actor_id", "rank")
# This is more often a car's, which does not change at nearly every row.
_LANE = "lane"
_NEARLY_EVERY = 0.9
_MOST_LANES = 2**16


class LaneEvidence:
    """Counts the signs of such a column, in rows that are still in the source's order."""

    def __init__(self, *, has_next_obs: bool) -> None:
        self._has_next_obs = has_next_obs
        self._rows = 0
        # These count the rows that may go on in the next, and how often each column changes there.
        self._going_on = 0
        self._switches: Counter[str] = Counter()
        self._values: dict[str, set[Any]] = defaultdict(set)
        # These count where a flag and a new id come apart, and where they come together.
        self._disagreements = 0
        self._agreements = 0
        self._last_row = Block(0)

    def begin(self) -> None:
        """Start another source, whose rows do not follow on those so far."""
        self._last_row = Block(0)

    def look_at(self, block: Block) -> None:
        candidates = [name for name in block.values if _may_be_lane(name, block)]
        if AGENT in block.values or not candidates:
            return
        self._rows += block.rows
        self._look_at_neighbours(block, candidates)
        first_row = block.take(np.array([0]))
        if self._last_row.values.keys() == first_row.values.keys():
            seam = Block.concat([self._last_row, first_row])
            self._look_at_neighbours(seam, list(filter(seam.is_full, candidates)))
        self._last_row = block.take(np.array([block.rows - 1]))
        for name in candidates:
            if len(self._values[name]) <= _MOST_LANES:
                self._values[name].update(block[name].tolist())

    def _look_at_neighbours(self, block: Block, candidates: list[str]) -> None:
        has_flag = (block.done | block[DONE])[:-1]
        goes_on = ~has_flag
        if "episode" in block.values:
            is_same_id = block["episode"][1:] == block["episode"][:-1]
            goes_on &= is_same_id
            self._disagreements += int(np.count_nonzero(has_flag == is_same_id))
            self._agreements += int(np.count_nonzero(has_flag & ~is_same_id))
        if "t" in block.values:
            goes_on &= np.diff(block["t"]) != 1
        if (jumps := jumps_in(block)) is not None:
            goes_on &= jumps
        self._going_on += int(np.count_nonzero(goes_on))
        for name in candidates:
            values = block[name]
            self._switches[name] += int(np.count_nonzero(goes_on & (values[1:] != values[:-1])))

    def lane(self, doubts: list[str]) -> str | None:
        """The column, if the rows show one. A question about one goes into `doubts`."""
        if self._agreements and not self._disagreements:
            # Ids and flags agree on the episodes, which they would not if envs shared the ids.
            return None
        for name, switches in sorted(self._switches.items()):
            comes_back = len(self._values[name]) <= min(self._rows / 2, _MOST_LANES)
            if not (switches and comes_back):
                continue
            takes_turns = name.lower() == _LANE and switches >= _NEARLY_EVERY * self._going_on
            if self._has_next_obs or takes_turns or name.lower() in _NAMES:
                return name
            if name.lower() in _DOUBTFUL_NAMES:
                doubts.append(
                    f"{name!r} changes within episodes: pass --map {name}=agent if it tells envs "
                    f"apart, or --map {name}=source_{name} if its rows are of one env"
                )
        return None


def _may_be_lane(name: str, block: Block) -> bool:
    values = block[name]
    is_named = name.lower() in (*_NAMES, *_DOUBTFUL_NAMES, _LANE)
    return is_named and values.ndim == 1 and values.dtype.kind in "iuT" and block.is_full(name)
