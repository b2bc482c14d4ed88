"""A ring's values of no fixed size, such as strings. Each is a *word*, and rows hold its number."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import numpy as np

from expstore.schema.arrays import Array
from expstore.schema.kinds.kind import STRING
from expstore.schema.kinds.table import kind_for

# A word's number, and its places in the list and the dict, take about this much.
_BYTES_PER_ENTRY = 100
# Finding the words in use reads every row, so it waits for at least this much to gain.
_LEAST_GROWTH = 2**16


class Vocabulary:
    """Number 0 is the empty string, which padding needs. Any other empty word is a free number."""

    def __init__(self, words: Iterable[str] = ("",), kept: Iterable[int] = ()) -> None:
        self.words = list(words)
        self._numbers = {word: number for number, word in enumerate(self.words) if word} | {"": 0}
        # The lowest is given out first, which lets the list get shorter again.
        self._free = [n for n in range(len(self.words) - 1, 0, -1) if not self.words[n]]
        self._kept = {0, *kept}
        self.nbytes = sum(map(_size, filter(None, self.words)))
        self._limit = _LEAST_GROWTH
        # This is no property, because each step reads it.
        self.is_due_for_pruning = self.nbytes > self._limit

    def encode(self, values: Array) -> Array:
        """The number of each value's word. Words that are new get one."""
        words = kind_for(values.dtype, ()).to_words(values).reshape(-1).tolist()
        for word in dict.fromkeys(words):
            if word not in self._numbers:
                self._add(word)
        numbers = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
        return numbers.reshape(values.shape)

    def keep(self, values: Array) -> None:
        """Let these values keep their numbers for good, whether or not a row has them."""
        self._kept.update(self.encode(values).reshape(-1).tolist())

    def decode(self, numbers: Array) -> Array:
        words = list(map(self.words.__getitem__, numbers.reshape(-1).tolist()))
        return np.array(words, STRING).reshape(numbers.shape)

    def pruned(self, references: Array) -> Vocabulary:
        """A new vocabulary with only the words of these numbers, and those that are kept.

        No word's number changes, so rows stay as they are. Unknown numbers are ignored.
        """
        is_used = np.zeros(len(self.words), bool)
        is_used[references[references < len(self.words)]] = True
        is_used[list(self._kept)] = True
        uses = is_used[: np.flatnonzero(is_used)[-1] + 1].tolist()
        words = [word if used else "" for word, used in zip(self.words, uses, strict=False)]
        pruned = Vocabulary(words, self._kept)
        # The next pruning waits until new words outweigh what it has to read, and so pay for it.
        pruned._limit = pruned.nbytes + max(pruned.nbytes, references.nbytes, _LEAST_GROWTH)
        pruned.is_due_for_pruning = False
        return pruned

    def _add(self, word: str) -> None:
        if self._free:
            number = self._free.pop()
            self.words[number] = word
        else:
            number = len(self.words)
            self.words.append(word)
        self._numbers[word] = number
        self.nbytes += _size(word)
        self.is_due_for_pruning = self.nbytes > self._limit


def _size(word: str) -> int:
    return sys.getsizeof(word) + _BYTES_PER_ENTRY
