"""Strings, as scalars or as arrays."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from expstore.schema.arrays import Array, DType
from expstore.schema.kinds import arrow as pa
from expstore.schema.kinds.kind import STRING, Kind
from expstore.schema.limits import MAX_ROW_CHARACTERS


class Text(Kind):
    """Strings have no fixed size, so a ring holds each one once, and its number in the rows."""

    accepts = ("strings",)
    dtypes: ClassVar[dict[str, DType]] = {"string": STRING}
    example_fill = "''"

    @property
    def noun(self) -> str:
        return "text"

    def fault_of(self, rows: Array) -> str | None:
        if len(rows) and self.bytes_beside(rows).max() > MAX_ROW_CHARACTERS:
            return f"has a row of more than {MAX_ROW_CHARACTERS:,} characters"
        return None

    def bytes_beside(self, rows: Array) -> Array:
        characters = np.strings.str_len(rows)
        return characters.sum(axis=tuple(range(1, rows.ndim))) if self.shape else characters

    def element_type(self) -> pa.DataType:
        return pa.string()

    def elements_to_arrow(self, elements: Array) -> pa.Array:
        return pa.array(elements.tolist(), pa.string())
