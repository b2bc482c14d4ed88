"""Batches made of fixed shares from several samplers."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from expstore.errors import ArgumentError, SchemaError
from expstore.replay.prioritized import IMPORTANCE_WEIGHT, Prioritized
from expstore.replay.ring import RingBuffer
from expstore.replay.sampling.plans import Pad
from expstore.schema.columns import Columns
from expstore.schema.nesting import Batch, Path, name_of
from expstore.support.arguments import magnitude, whole_number
from expstore.support.notices import listed, warn

# So that 0.1 means a tenth.
_LARGEST_DENOMINATOR = 10**12


class Mixture:
    """Takes a fixed share of each batch from each `(sampler, weight)`, in that order.

    A share that is no whole number of rows is rounded up or down in turns, so that it is exact
    over many batches. Batches have the columns that all samplers share, and `source`: the position
    of each row's sampler. It warns once of each column that only some have. If any is
    `Prioritized`, the others' `importance_weight` is 1.
    """

    def __init__(self, parts: Iterable[tuple[Sampler, float]]) -> None:
        pairs = list(parts) if isinstance(parts, Iterable) else []
        if not (pairs and all(map(_is_part, pairs))):
            raise ArgumentError(
                "expected a list of (sampler, weight), with rings, Prioritized or Mixture as the "
                f"samplers; got {parts!r}"
            )
        weights = [magnitude("a weight", weight) for _, weight in pairs]
        if not (largest := max(weights)):
            raise ArgumentError("a mixture needs a weight above 0")
        shares = [Fraction(w / largest).limit_denominator(_LARGEST_DENOMINATOR) for w in weights]
        scale = math.lcm(*(share.denominator for share in shares))
        self._samplers = [sampler for sampler, _ in pairs]
        self._weights = [int(share * scale) for share in shares]
        # What each has been short of so far, in rows times the sum of the weights.
        self._owed = [0] * len(pairs)
        # The columns and dicts of columns that it has warned of.
        self._reported: set[Path] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's pickles lack `_reported`.
        vars(self).update({"_reported": set()} | state)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float = 0.4,
        columns: Columns = None,
        n_step: int = 1,
        gamma: float = 0.99,
    ) -> Batch:
        """As `RingBuffer.sample`. Raises `SchemaError` if a column's dtypes or shapes differ."""
        return self._mix("sample", batch_size, beta, columns, n_step=n_step, gamma=gamma)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        beta: float = 0.4,
        columns: Columns = None,
        pad: Pad = None,
    ) -> Batch:
        """As `RingBuffer.sample_sequences`, with one `source` for each window."""
        return self._mix("sample_sequences", batch_size, beta, columns, length=length, pad=pad)

    def __repr__(self) -> str:
        pairs = zip(self._samplers, self._weights, strict=True)
        parts = (f"{weight / sum(self._weights):.1%} {sampler!r}" for sampler, weight in pairs)
        return f"<Mixture of {', '.join(parts)}>"

    def _mix(self, method: str, size: int, beta: float, columns: Columns, **options: Any) -> Batch:
        counts, owed = self._counts(whole_number("batch_size", size))
        columns = list(columns) if isinstance(columns, Iterator) else columns
        batches, kept = [], []
        for sampler, weight, count in zip(self._samplers, self._weights, counts, strict=True):
            if weight:
                extra = {} if isinstance(sampler, RingBuffer) else {"beta": beta}
                # One with no row in this batch still has a say in its columns.
                sampler = sampler if count else _aside(sampler)
                batch = getattr(sampler, method)(count or 1, columns=columns, **options, **extra)
                if isinstance(sampler, Mixture):
                    del batch["source"]
                batches.append(batch)
                kept.append(count)
        if any(IMPORTANCE_WEIGHT.name in batch for batch in batches):
            for batch, count in zip(batches, kept, strict=True):
                batch.setdefault(IMPORTANCE_WEIGHT.name, np.ones(count, IMPORTANCE_WEIGHT.dtype))
        left_out: set[Path] = set()
        mixed: Batch = _joined(batches, kept, (), left_out)
        if "source" in mixed:
            raise SchemaError(
                "a mixture adds a column 'source', and its rings have one of that name; "
                "leave that out with columns=[...]"
            )
        if not left_out <= self._reported:
            self._report(left_out - self._reported)
        self._owed = owed
        return mixed | {"source": np.repeat(np.arange(len(counts)), counts)}

    def _report(self, left_out: set[Path]) -> None:
        self._reported.update(left_out)
        warn(
            f"a mixture leaves out {listed(sorted(map(name_of, left_out)))}, which only some of "
            "its samplers have; give the other rings such a column with add_field(), or name the "
            "columns that you want with columns=[...]"
        )

    def _counts(self, size: int) -> tuple[list[int], list[int]]:
        total = sum(self._weights)
        counts = [size * weight // total for weight in self._weights]
        rests = [size * weight % total for weight in self._weights]
        owed = [before + rest for before, rest in zip(self._owed, rests, strict=True)]
        claimants = sorted((n for n, rest in enumerate(rests) if rest), key=lambda n: -owed[n])
        for number in claimants[: size - sum(counts)]:
            counts[number] += 1
            owed[number] -= total
        return counts, owed


Sampler = RingBuffer | Prioritized | Mixture


def _aside(sampler: Sampler) -> Sampler:
    """The same, but draws from it count towards no share."""
    if isinstance(sampler, Mixture):
        sampler = copy.copy(sampler)
        sampler._samplers = list(map(_aside, sampler._samplers))
    return sampler


def _is_part(pair: Any) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Sampler)


def _joined(parts: Sequence[Any], counts: Sequence[int], path: Path, left_out: set[Path]) -> Any:
    """What all the parts have, end to end. The paths of the rest are added to `left_out`."""
    first = parts[0]
    kinds = list(map(_kind, parts))
    if kinds.count(kinds[0]) < len(kinds):
        raise SchemaError(
            f"column {name_of(path)!r} differs between the samplers: {kinds}; "
            "make the rings with the same dtypes={...}, or leave it out with columns=[...]"
        )
    if isinstance(first, np.ndarray):
        return np.concatenate([part[:count] for part, count in zip(parts, counts, strict=True)])
    if isinstance(first, tuple):
        sizes = list(map(len, parts))
        left_out.update((*path, n) for n in range(min(sizes), max(sizes)))
        return tuple(
            _joined(members, counts, (*path, n), left_out)
            for n, members in enumerate(zip(*parts, strict=False))
        )
    shared = [key for key in first if all(key in part for part in parts)]
    for part in parts:
        if len(part) > len(shared):
            left_out.update((*path, key) for key in part.keys() - shared)
    return {
        key: _joined([part[key] for part in parts], counts, (*path, key), left_out)
        for key in shared
    }


def _kind(part: Any) -> Any:
    return (part.dtype, part.shape[1:]) if isinstance(part, np.ndarray) else type(part).__name__
