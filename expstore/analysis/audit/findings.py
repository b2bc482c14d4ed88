"""What an audit finds, as a table."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl
from numpy.typing import ArrayLike

from expstore.schema.arrays import Array
from expstore.schema.block import Block

CHECKS = (
    "not_finite",
    "out_of_space",
    "teleport",
    "time_limit",
    "done",
    "duplicate",
    "constant",
    "replay",
)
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
    def __init__(self) -> None:
        self._frames = [_SCHEMA.to_frame()]

    def add(
        self,
        check: str,
        episode: ArrayLike,
        t: ArrayLike,
        column: str | None,
        message: str | Sequence[str],
        steps: ArrayLike = 1,
    ) -> None:
        cells = {"episode": episode, "t": t, "steps": steps, "message": message}
        frame = pl.DataFrame(cells).with_columns(check=pl.lit(check), column=pl.lit(column))
        self._frames.append(frame.select(_SCHEMA.names()).cast(_SCHEMA))

    def add_rows(self, check: str, block: Block, rows: Array, column: str, message: str) -> None:
        """One finding for each episode that has any of the rows in this mask, at the first."""
        if rows.any():
            found = pl.DataFrame({name: block[name][rows] for name in ("episode", "t")})
            first = found.group_by("episode").agg(pl.col("t").min(), steps=pl.len())
            self.add(check, first["episode"], first["t"], column, message, first["steps"])

    def table(self) -> pl.DataFrame:
        order = pl.col("check").cast(pl.Enum(CHECKS))
        # Several tests may find the same teleport, and the surest come first.
        place = ["check", "episode", "t", "column"]
        is_new = pl.struct(place).is_first_distinct() | (pl.col("check") != "teleport")
        return pl.concat(self._frames).filter(is_new).sort(order, *place[1:])
