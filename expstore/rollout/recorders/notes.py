"""What a tape says of a step besides its values, where each of its steps is one row."""

from itertools import compress
from typing import Any

import numpy as np

from expstore.rollout.recorders.infos import scalars_of
from expstore.rollout.recorders.recording import Facts
from expstore.rollout.recorders.step_columns import Extras, StepColumns
from expstore.schema.block import Block
from expstore.schema.episodes import END_FACTS, ENDED_AT, START_FACTS, STARTED_AT
from expstore.support.clock import now

# Only a step that starts or ends an episode, or has extras, has a note on the tape.
Start = tuple[int, Facts]  # The time and the facts.
End = tuple[int, Facts, bool, bool]  # The time, the facts, terminated and truncated.
Note = tuple[Start | None, End | None, Extras | None]


def end_of(terminated: bool, truncated: bool, info: Any) -> End | None:
    if not (terminated or truncated):
        return None
    return now(), scalars_of(info) if info else {}, bool(terminated), bool(truncated)


def apply_notes(block: Block, notes: list[Any], columns: StepColumns) -> None:
    """Add the flags, the facts and the extras to a block, given each row's note or None."""
    noted = list(compress(enumerate(notes), notes))
    starts = [(row, *start) for row, (start, _, _) in noted if start]
    ends = [(row, *end) for row, (_, end, _) in noted if end]
    flags = np.zeros((2, block.rows), bool)
    if starts:
        rows, times, facts = map(list, zip(*starts, strict=True))
        block.put_at(STARTED_AT, np.array(times), rows)
        block.put_at(START_FACTS, np.array(facts), rows)
    if ends:
        rows, times, facts, *outcomes = map(list, zip(*ends, strict=True))
        block.put_at(ENDED_AT, np.array(times), rows)
        block.put_at(END_FACTS, np.array(facts), rows)
        flags[:, rows] = outcomes
    block.values["terminated"], block.values["truncated"] = flags
    columns.put_extras(block, ((row, extras) for row, (_, _, extras) in noted if extras))
