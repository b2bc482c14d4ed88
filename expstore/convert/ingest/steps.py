"""A source's columns of steps, from their own names to blocks of episodes.

An *exported* column is one that expstore wrote into the source. It goes back as it is, whereas the
names of other columns are taken for aliases: `dones` for `done`, and so on.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from expstore.convert import names
from expstore.convert.containers.cells import Leaf
from expstore.convert.ingest.blocks import BlockMaker
from expstore.convert.ingest.fitting import Fitter, StepTarget
from expstore.convert.ingest.layouts.alignment import Aligner, put_flags
from expstore.convert.ingest.layouts.choosing import Layouts, Names
from expstore.convert.ingest.layouts.evidence import Evidence
from expstore.convert.ingest.layouts.flags import (
    other_ends,
    settle_flags,
    source_terminals,
)
from expstore.convert.ingest.layouts.layout import Layout
from expstore.convert.ingest.layouts.trajectories import Signs, Trajectories, group
from expstore.convert.ingest.recoding import decoded_pieces
from expstore.convert.ingest.uneven import UnevenColumns
from expstore.convert.names import ENDS, FLAGS_OR_NEGATIONS, OVER
from expstore.convert.options import ImportOptions, Notes
from expstore.convert.own_exports import Paths
from expstore.schema.arrays import DType
from expstore.schema.block import Block
from expstore.schema.nesting import Path, name_of, root_of
from expstore.schema.successors import has_final, successors, without_implied_finals
from expstore.support.notices import listed

_OF_ENDS = (*FLAGS_OR_NEGATIONS, "is_first", "episode", ENDS, OVER)
# These go along with the rows as they are grouped, for the evidence.
_TERMINALS = "/terminals"
_OTHER_ENDS = "/other_ends"
_JUMPS = (
    "# step(s) [has|have] a next observation that is not the following step's; that is kept, "
    "and if episodes end there without a flag, pass --boundaries jumps"
)


class StepImporter:
    """Takes a source's steps in chunks, and adds them to a target.

    `widened` is as in `Fitter`. Without `layouts`, all rows are taken to be laid out as a store's.
    """

    def __init__(
        self,
        target: StepTarget,
        options: ImportOptions,
        notes: Notes,
        widened: Mapping[str, DType | None] | None,
        layouts: Layouts | None = None,
    ) -> None:
        self._target = target
        self._options = options
        self._notes = notes
        self._fitter = Fitter(target, options, notes, widened)
        self.uneven = UnevenColumns(lambda: target.schema, options, notes)
        self._blocks = BlockMaker(target, self._fitter, self.uneven, notes)
        self.trajectories = Trajectories(target.new_ids, options, notes)
        self._layouts = layouts
        self._aligner = Aligner(notes)
        # Messages call the source that is being read by this.
        self.location = ""
        # The source's first chunk sets these. A layout that is known needs no evidence.
        self._layout: Layout | None = None
        self._earlier_layout: Layout | None = None
        self._evidence: Evidence | None = None
        self._names: Names = frozenset()
        # These say in words how each source was read.
        self.descriptions: dict[str, None] = {}
        self.rows = self.episodes = 0
        # These are the sources' own names for every column so far.
        self.seen: set[str] = set()

    @property
    def layout(self) -> Layout:
        """That of the source that is being read."""
        return self._layout or Layout()

    def begin(self, known: int, reopened: Collection[int], earlier: Layout | None = None) -> None:
        """Start another source, which must have the layout of an `earlier` import if one is given.

        The other arguments are as in `Trajectories.begin`.
        """
        self._earlier_layout = earlier
        self._blocks.begin()
        self._layout = None
        self.trajectories.begin(known, reopened)

    def end(self) -> None:
        """Note that no row that follows continues one that came before."""
        self.trajectories.end()
        self._pass_on(Block(0))
        self._aligner.note_left_out()

    def has_seen(self, name: str) -> bool:
        """Whether `--map` would find a column by this name in any source so far."""
        return names.mapped(self.seen, {name: ""}).keys() != self.seen

    def renamed(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """The columns under the names that the user gave them."""
        self.seen.update(columns)
        given = names.mapped(columns, self._options.rename)
        if twice := [name for name, count in Counter(given.values()).items() if count > 1]:
            raise ValueError(f"two columns are mapped to the same name: {listed(twice)}")
        return {name: columns[header] for header, name in given.items()}

    def as_steps(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Columns of steps under our names, once the user's renaming is done."""
        return self.with_our_names(self.renamed(columns), "steps")

    def with_our_names(self, columns: Mapping[str, Any], table: str) -> dict[str, Any]:
        """The columns under our names for those of this table."""
        ours = names.canonical(columns, table)
        if table == "steps":
            ours = names.with_dotted_observations(ours)
        for name, rivals in names.rivals(ours, table):
            self._notes.add(f"{name!r} was taken as {ours[name]!r}, and not {rivals}; see --map")
        return {ours[name]: cells for name, cells in columns.items()}

    def split_exported(
        self, columns: Mapping[str, Any], paths: Paths
    ) -> tuple[dict[Path, Any], dict[str, Any]]:
        """The exported columns by path, and those that the user has renamed or added since."""
        others = self.renamed(columns)
        untouched = [name for name in others if name in paths and others[name] is columns[name]]
        exported = {paths[name]: others.pop(name) for name in untouched}
        return exported, others

    def add_exported(
        self, exported: Mapping[Path, Any], others: Mapping[str, Any], facts: Mapping[str, Any]
    ) -> None:
        """Add both parts from `split_exported`. No column is an alias for an exported one."""
        taken = {path[0] for path in exported}
        named = {
            name if root_of(alias) in taken else alias: others[name]
            for name, alias in names.canonical(others, "steps").items()
        }
        if twice := named.keys() & set(map(name_of, exported)):
            raise ValueError(f"two of its columns are named {twice.pop()!r}")
        self.add(named, facts, exported=exported)

    def add(
        self,
        columns: Mapping[str, Any],
        facts: Mapping[str, Any],
        *,
        is_rllib: bool = False,
        exported: Mapping[Path, Any] | None = None,
        layout: Layout | None = None,
        sign: str | None = None,
        is_rlds: bool = False,
    ) -> None:
        """Add a chunk of rows. Raises `ValueError` if its columns make no sense as steps.

        Args:
            columns: Under our names, in any form that `cells.leaves` takes.
            facts: Tags and built-in columns for each episode that starts here.
            is_rllib: RLlib numbers steps from 0, keeps them in order, and may write some twice.
            exported: Exported columns, by path.
            layout: That of the source, if its format settles it. Otherwise its rows must show it.
            sign: Words that say what showed the caller where episodes end, for the summary.
            is_rlds: No action led to its row's observation, but last rows may be no steps.

        Raises:
            WrongLayout: The import must start again.
        """
        is_start = self._layout is None
        is_plain = is_rllib or exported is not None or self._layouts is None
        layout = self._layout = self._layout or self._choose(columns, layout, sign, is_plain)
        if layout.lane in columns:
            columns = {"agent" if name == layout.lane else name: columns[name] for name in columns}
        block = self._blocks.block_of(columns, exported or {}, is_rllib)
        if block is None:
            return
        terminals = source_terminals(block)
        as_given = {_TERMINALS: terminals, _OTHER_ENDS: other_ends(block)}
        if layout.boundaries == "timeouts":
            kept = Leaf(("source_terminal",), terminals, np.ones(block.rows, bool))
            self._fitter.put(block, "source_terminal", kept)
        settle_flags(block, layout, self._options, self._notes)
        if self._evidence:
            self._evidence.edges.is_rlds |= is_rlds
            self._evidence.lanes.look_at(block)
            block.values |= as_given
        grouped = group(block, by_t=not is_rllib)
        if self._evidence and self._layouts:
            flags = [grouped.block.values.pop(name) for name in as_given]
            self._evidence.look_at(grouped, self.trajectories, *flags)
            # A lane is never taken back, and without it a time limit may seem to be exceeded.
            if is_start or self._evidence.lanes.lane([]):
                self._layouts.check_start(self._names)
        self._pass_on(self.trajectories.assign(grouped, facts, is_rllib=is_rllib))

    def _choose(
        self, columns: Collection[str], known: Layout | None, sign: str | None, is_plain: bool
    ) -> Layout:
        """The layout of a source whose first chunk has these columns."""
        self._names = frozenset(columns)
        self._evidence = None
        if known or is_plain or self._layouts is None:
            layout = (known or Layout()).overruled_by(self._options)
        else:
            layout, self._evidence = self._layouts.presumed(self._names, self.location)
        has_next_obs = any(root_of(name) == "next_obs" for name in columns)
        if layout.boundaries == "jumps" and not (has_next_obs or is_plain):
            raise ValueError("it has no next_obs, so --boundaries jumps would end no episode")
        if self._layouts and self._earlier_layout not in (None, layout):
            self._layouts.changed_sources.append(self.location)
        has_flags = is_plain or not self._names.isdisjoint(FLAGS_OR_NEGATIONS)
        heeds_first = not is_plain and layout.heeds_first and "is_first" in self._names
        has_timeouts = is_plain or len(self._names.intersection(_OF_ENDS)) > 1
        self.trajectories.use(layout, Signs(has_flags, has_timeouts, heeds_first, not is_plain))
        signs = {
            sign: bool(sign),
            "at their flags": has_flags,
            "where their ids change": "episode" in self._names,
            "before 'is_first'": heeds_first,
            f"after {self._options.time_limit} steps": self._options.time_limit,
        }
        self.descriptions[layout.describe([text for text in signs if text and signs[text]])] = None
        return layout

    def _pass_on(self, block: Block) -> None:
        """Make steps of rows that have their episodes, and add them to the target."""
        trajectories = self.trajectories
        layout = self.layout
        if layout.spare_rows or trajectories.may_close:
            block = self._aligner.steps_of(
                block, layout, trajectories.closed, trajectories.unfinished
            )
        elif trajectories.closed:
            put_flags(block, trajectories.closed)
        trajectories.closed = {}
        if block.rows:
            block = without_implied_finals(block)
            jumps = has_final(block) & (successors(block) >= 0)
            self._notes.add(_JUMPS, np.count_nonzero(jumps))
            self.episodes += int(np.count_nonzero(block["t"] == 0))
        self.rows += block.rows
        for piece in decoded_pieces(block, self._fitter.take_columns_to_decode()):
            self._target.add(piece)
        self._target.add(Block(0), self.trajectories.unfinished)
        self.trajectories.unfinished = []
