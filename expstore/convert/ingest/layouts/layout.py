"""The ways in which a source's rows can be read as steps. `evidence.py` chooses among them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from expstore.convert.options import Align, Boundaries, ImportOptions

# The other boundaries are axes of arrays, which are gone once there are rows.
OF_ROWS: tuple[Boundaries, ...] = ("flags", "timeouts", "jumps", "files")
_ALIGNMENTS: dict[Align, str] = {
    "taken": "each action was taken in its row's observation",
    "led": "each action and reward led to its row's observation, so first rows have none",
    "final": "each action was taken in its row's observation, and last rows are final observations",
    "reward-led": (
        "each action was taken in its row's observation and its reward is in the next row, so last "
        "rows are final observations"
    ),
}
_BOUNDARIES: dict[Boundaries, str] = {
    "timeouts": "not at terminals before that",
    "jumps": "where next_obs is not the following obs",
    "files": "with each file",
}


@dataclass(frozen=True)
class Layout:
    """How rows make steps and episodes. The default is how a store has them.

    Attributes:
        align: Which row has a step's action and reward. `import_data` describes the values.
        boundaries: What ends an episode, besides or in place of its flags.
        lane: The column that tells interleaved envs apart, if its name does not say so.
        heeds_first: Whether a column `is_first` begins episodes.
    """

    align: Align = "taken"
    boundaries: Boundaries = "flags"
    lane: str | None = None
    heeds_first: bool = True

    @property
    def spare_rows(self) -> int:
        """How many more rows than steps an episode has."""
        return 0 if self.align == "taken" else 1

    def overruled_by(self, options: ImportOptions) -> Layout:
        """This layout, but for what the user has said."""
        given = options.boundaries
        boundaries = given if given and given in OF_ROWS else self.boundaries
        return replace(self, align=options.align or self.align, boundaries=boundaries)

    def describe(self, signs: list[str]) -> str:
        """A sentence for the summary. `signs` say what in the source shows the ends of episodes."""
        if self.boundaries in _BOUNDARIES:
            signs = [*signs, _BOUNDARIES[self.boundaries]]
        ends = f"episodes end {' and '.join(signs)}" if signs else "nothing ends an episode"
        lanes = f"; {self.lane!r} tells envs apart" if self.lane else ""
        return f"{ends}{lanes}; {_ALIGNMENTS[self.align]}"
