"""What an audit finds, as a table."""

from typing import Literal, get_args

import polars as pl
from numpy.typing import ArrayLike

from expstore.schema.arrays import Array
from expstore.schema.block import Block

# Findings are listed in this order.
Check = Literal[
    "not_finite",
    "out_of_space",
    "teleport",
    "shift",
    "time_limit",
    "done",
    "duplicate",
    "constant",
    "camera",
    "replay",
]
CHECKS: tuple[Check, ...] = get_args(Check)
_SCHEMA = pl.Schema(
    {
        "check": pl.String(),
        "episode": pl.Int64(),
        "t": pl.Int64(),
        "column": pl.String(),
        "steps": pl.Int64(),
        "message": pl.String(),
    }
)


class Findings:
    """Collects the findings of all checks."""

    def __init__(self) -> None:
        self._frames = [_SCHEMA.to_frame()]

    def add(
        self,
        check: Check,
        episode: ArrayLike,
        t: ArrayLike,
        column: str | None,
        message: str | pl.Series,
        steps: ArrayLike = 1,
    ) -> None:
        """Add a finding for each episode. The other arguments may be one value for them all."""
        cells = {"episode": episode, "t": t, "steps": steps, "message": message}
        frame = pl.DataFrame(cells).with_columns(check=pl.lit(check), column=pl.lit(column))
        self._frames.append(frame.select(_SCHEMA.names()).cast(_SCHEMA))

    def add_rows(self, check: Check, block: Block, rows: Array, column: str, message: str) -> None:
        """Add a finding for each episode with a row at these positions, at its first such row."""
        if len(rows):
            steps = pl.DataFrame({name: block[name][rows] for name in ("episode", "t")})
            first = steps.group_by("episode").agg(pl.col("t").min(), steps=pl.len())
            self.add(check, first["episode"], first["t"], column, message, first["steps"])

    def table(self) -> pl.DataFrame:
        # Several tests may find the same teleport. The surest run first, so the first is kept.
        place = pl.struct("check", "episode", "t", "column")
        is_new = place.is_first_distinct() | (pl.col("check") != "teleport")
        return in_order(pl.concat(self._frames).filter(is_new))


def in_order(findings: pl.DataFrame) -> pl.DataFrame:
    """A table of findings, sorted by check and then by where they are."""
    return findings.sort(pl.col("check").cast(pl.Enum(CHECKS)), "episode", "t", "column")
