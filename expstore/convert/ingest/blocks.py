"""A chunk of a source's columns as a block, in the store's dtypes and with its flags and ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from expstore.convert.containers.cells import Leaf, child_path, leaves
from expstore.convert.ingest.fitting import Fitter, StepTarget, squeezed
from expstore.convert.ingest.layouts.flags import flag_values
from expstore.convert.ingest.layouts.trajectories import KEY_TAGS
from expstore.convert.ingest.uneven import UnevenColumns
from expstore.convert.names import AGENT, ALL_FLAGS, DONE, ENDS, NEGATED, OVER, POLICY
from expstore.convert.options import Notes
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.kinds.kind import STRING
from expstore.schema.nesting import Path, name_of, with_root

_BOOLEANS = (*ALL_FLAGS, "has_next", ENDS, OVER)
# In other people's data these say where episodes end and whose they are. A store may have columns
# of the same names, so they go by other names on their way to `Trajectories`.
_ROLES = {"done": DONE, "agent": AGENT}


class BlockMaker:
    """Makes the blocks of one source at a time. The `fitter` defines their columns."""

    def __init__(
        self, target: StepTarget, fitter: Fitter, uneven: UnevenColumns, notes: Notes
    ) -> None:
        self._target = target
        self._fitter = fitter
        self._uneven = uneven
        self._notes = notes
        self.begin()

    def begin(self) -> None:
        """Start another source, whose first chunk decides whether its `t` numbers the steps."""
        self._t_counts_steps: bool | None = None

    def block_of(
        self, columns: Mapping[str, Any], exported: Mapping[Path, Any], is_rllib: bool
    ) -> Block | None:
        """The chunk's rows, or None if it has no values. The arguments are `StepImporter.add`'s."""
        flat: list[Leaf] = []
        for path, cells in exported.items():
            flat += leaves(path, cells, self._uneven.leaf)
        exported_names = {name_of(leaf.path) for leaf in flat}
        for name, cells in columns.items():
            # A name with a leading slash, such as `POLICY`, is no path.
            path = (name,) if name.startswith("/") else child_path(name)
            flat += leaves(path, cells, self._uneven.leaf)
        lengths = {name_of(leaf.path): len(leaf.present) for leaf in flat}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"its columns differ in length: {lengths}")
        if not flat:
            return None
        return self._block(flat, exported_names, is_rllib)

    def _block(self, flat: list[Leaf], exported_names: set[str], is_rllib: bool) -> Block:
        block = Block(len(flat[0].present))
        next_obs = []
        has_flags = any(leaf.path[0] in ("terminated", "done") for leaf in flat)
        for leaf in flat:
            name = name_of(leaf.path)
            role = _ROLES.get(name, name)
            if leaf.path[0] in _ROLES and name in exported_names:
                self._fitter.put(block, name, leaf)
            elif leaf.path[0] in _BOOLEANS and name not in _BOOLEANS:
                raise ValueError(f"column {leaf.path[0]!r} has parts, and is not a flag a step")
            elif name in _BOOLEANS:
                block.put(role, flag_values(name, leaf))
            elif name in NEGATED and name not in exported_names and not has_flags:
                block.put(NEGATED[name], ~flag_values(name, leaf) & leaf.present)
            elif role in KEY_TAGS:
                block.put(role, _ids(name, leaf))
            elif leaf.path[0] == "next_obs":
                next_obs.append(leaf)
            elif name != "t":
                self._fitter.put(block, name, leaf, is_exported=name in exported_names)
        # `next_obs` is stored as `final_obs`, in the dtype of `obs`, which is defined by now.
        for leaf in next_obs:
            name = with_root(name_of(leaf.path), "obs")
            if name not in self._target.schema:
                raise ValueError(f"it has {name_of(leaf.path)!r}, but no {name!r}")
            as_obs = leaf._replace(path=("obs", *leaf.path[1:]))
            self._fitter.put(block, with_root(name, "final_obs"), as_obs)
        if (has_next := block.values.pop("has_next", None)) is not None:
            for name in block.names_under("final_obs"):
                block.nullify(name, ~has_next)
        for leaf in flat:
            if leaf.path == ("t",):
                self._put_t(block, leaf, is_rllib)
        return block

    def _put_t(self, block: Block, leaf: Leaf, is_rllib: bool) -> None:
        """Keep `t` if it numbers the steps. A time, or a count in strides, shows false gaps."""
        t = squeezed(leaf.values) if isinstance(leaf.values, np.ndarray) else np.empty(0, STRING)
        is_whole = t.ndim == 1 and t.dtype.kind in "iuf" and bool(leaf.present.all())
        is_whole = is_whole and bool(np.isfinite(t).all() and (t % 1 == 0).all())
        if self._t_counts_steps is None:
            strides = np.diff(np.unique(t)) if is_whole else t[:0]
            is_mostly_by_one = 2 * int((strides == 1).sum()) >= len(strides)
            self._t_counts_steps = is_whole and (is_rllib or is_mostly_by_one)
        if self._t_counts_steps and is_whole:
            block.put("t", t.astype(np.int64))
        else:
            self._notes.add("'t' does not count steps one by one, so it is kept as 'source_t'")
            self._fitter.put(block, "source_t", leaf._replace(path=("source_t",)))


def _ids(name: str, leaf: Leaf) -> Array:
    values = leaf.as_text() if isinstance(leaf.values, list) else squeezed(leaf.values)
    if values.ndim > 1 or not leaf.present.all():
        shown = KEY_TAGS[name] if name == POLICY else name
        raise ValueError(f"column {shown!r} needs one id a row")
    if values.dtype.kind == "f":
        if not ((np.abs(values) < 2**53) & (np.floor(values) == values)).all():
            raise ValueError(
                f"column {name!r} has ids that are not whole, or were rounded to floats; "
                "save them as integers or text"
            )
        return values.astype(np.int64)
    return values
