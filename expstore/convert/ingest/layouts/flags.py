"""A source's flags, from whatever it has to both of ours and the marks of `Trajectories`."""

import numpy as np

from expstore.convert.containers.cells import Leaf
from expstore.convert.ingest.fitting import squeezed
from expstore.convert.ingest.layouts.layout import Layout
from expstore.convert.names import DONE, ENDS, OVER
from expstore.convert.options import ImportOptions, Notes
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.columns import FLAGS, Column
from expstore.schema.kinds.table import DTYPES

_FLAGS_AND_MARKS = (*FLAGS, DONE, ENDS, OVER)
_TIME_LIMIT = "info/TimeLimit.truncated"


def flag_values(name: str, leaf: Leaf) -> Array:
    """A column of flags as bools. Raises `ValueError` if it has anything but 0 and 1."""
    if isinstance(leaf.values, list) and any(isinstance(v, list | np.ndarray) for v in leaf.values):
        raise ValueError(f"column {name!r} has rows of different shapes, and not a flag a step")
    values = squeezed(np.asarray(leaf.values))
    if values.ndim > 1:
        raise ValueError(f"column {name!r} has the shape {values.shape}, and not a flag a step")
    wrong = values[(values != 0) & (values != 1)] if values.dtype.kind in "biuf" else values
    if len(wrong):
        raise ValueError(f"column {name!r} must be true or false, and has {wrong.item(0)!r}")
    flags = np.zeros(len(leaf.present), bool)
    flags[leaf.present] = values != 0
    return flags


def source_terminals(block: Block) -> Array:
    """The flag that some sources leave set for as long as their task is solved."""
    return block.values.get(_terminal_name(block), np.zeros(block.rows, bool))


def other_ends(block: Block) -> Array:
    """The rows that have any other flag or mark, in a block whose flags are not yet settled."""
    others = (block.values.keys() & _FLAGS_AND_MARKS) - {_terminal_name(block)}
    has_end = np.zeros(block.rows, bool)
    for name in others:
        has_end |= block[name]
    return has_end


def _terminal_name(block: Block) -> str:
    return "terminated" if "terminated" in block.values else DONE


def settle_flags(block: Block, layout: Layout, options: ImportOptions, notes: Notes) -> None:
    """Give the block both flags and all marks. `DONE` stays only where no flag explains it."""
    given = block.values.keys() & FLAGS
    flags = {name: block.values.get(name, np.zeros(block.rows, bool)) for name in _FLAGS_AND_MARKS}
    if layout.boundaries == "timeouts":
        flags[_terminal_name(block)] = source_terminals(block) & other_ends(block)
    terminated, truncated = flags["terminated"], flags["truncated"]
    unexplained = flags[DONE] & ~terminated & ~truncated
    if not given and _TIME_LIMIT in block.values and block[_TIME_LIMIT].dtype == bool:
        truncated = unexplained & block.filled(Column((_TIME_LIMIT,), DTYPES["bool"]), False)
    elif given == {"truncated"}:
        terminated = unexplained
    elif given == {"terminated"} and options.done_as is None:
        truncated = unexplained
        notes.add(
            "# episode(s) that [is|are] done but not terminated [was|were] marked truncated",
            truncated.sum(),
        )
    done = unexplained & ~terminated & ~truncated
    block.values |= flags | {"terminated": terminated, "truncated": truncated, DONE: done}
