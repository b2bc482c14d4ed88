"""Where each field sits in a ring's row.

A row is one step: a link, the observation, and the other fields. The link stands in for
`next_obs`. An observation that no following row holds goes to a table of finals, whose rows are
laid out like the start of a step's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from expstore.schema.columns import BUILT_IN, STRING, Array, Column

# A positive link is the distance to the episode's next row. The others are:
REPEATS_OBS = 0  # Terminated with no `next_obs` given, so any will do.
NO_SUCCESSOR = -1
FIRST_FINAL = -2  # Final number n is FIRST_FINAL - n.

LINK_BYTES = 8
_CACHE_LINE = 64


class Layout:
    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = {column.name: column for column in columns}
        held = {column.name: column for column in BUILT_IN[:2]}
        for column in columns:
            if column.path[0] == "next_obs":
                column = column.under("obs")
            if column.path[0] != "has_next":
                held[column.name] = column
        self.fields = sorted(held.values(), key=lambda column: column.path[0] != "obs")
        self.observations = [column for column in self.fields if column.path[0] == "obs"]

        self.offsets: dict[str, int] = {}
        end = self.final_stride = LINK_BYTES
        for column in self.fields:
            self.offsets[column.name] = end
            end += held_bytes(column)
            if column.path[0] == "obs":
                self.final_stride = end
        # A row that nearly fills its cache lines is padded, so that it never straddles one more.
        padding = -end % _CACHE_LINE
        self.stride = end + (padding if padding <= end // 8 else -end % 8)
        self.vocabulary = Vocabulary()

    def links(self, rows: Array) -> Array:
        return rows[:, :LINK_BYTES].view(np.int64)[:, 0]

    def field(self, rows: Array, column: Column) -> Array:
        """The bytes of one field in each of these rows."""
        start = self.offsets[column.name]
        return rows[:, start : start + held_bytes(column)]

    def to_bytes(self, values: Array) -> Array:
        if values.dtype.kind == "T":
            values = self.vocabulary.encode(values)
        return np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)


def held_dtype(column: Column) -> np.dtype[Any]:
    return np.dtype(np.int64) if column.is_string else column.dtype


def held_bytes(column: Column) -> int:
    return column.size * held_dtype(column).itemsize


class Vocabulary:
    """Strings have no fixed size, so rows hold their numbers."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._words: list[str] = []

    def encode(self, strings: Array) -> Array:
        words = strings.reshape(-1).tolist()
        for word in dict.fromkeys(words):
            if word not in self._numbers:
                self._numbers[word] = len(self._words)
                self._words.append(word)
        return np.array(list(map(self._numbers.__getitem__, words))).reshape(strings.shape)

    def decode(self, numbers: Array) -> Array:
        words = list(map(self._words.__getitem__, numbers.reshape(-1).tolist()))
        return np.array(words, STRING).reshape(numbers.shape)
