"""What a user may say about a source, and what an import has to say in return."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import SupportsInt

from expstore.errors import ArgumentError, SourceError
from expstore.schema.arrays import DType
from expstore.schema.episodes import Scalar
from expstore.support.arguments import whole_number
from expstore.writer.evals.attempts import checked_eval_name

TABLES = ("steps", "episodes", "evals", "metrics")
MAX_UNPACKED = 2**30
_LISTED = 100


@dataclass(frozen=True)
class Options:
    rename: Mapping[str, str] = field(default_factory=dict)
    dtypes: Mapping[str, DType] = field(default_factory=dict)
    tags: Mapping[str, Scalar | None] = field(default_factory=dict)
    table: str | None = None
    name: str | None = None
    policy: str | None = None
    done_as: str | None = None
    time_limit: int | None = None
    decimal: str | None = None
    again: bool = False
    # A copy takes the place of what the store has.
    replaces: bool = False

    def __post_init__(self) -> None:
        check_choice("table", self.table, TABLES)
        check_choice("done_as", self.done_as, ("terminated", "truncated"))
        check_choice("decimal", self.decimal, (".", ","))
        if self.time_limit is not None:
            whole_number("time_limit", self.time_limit)
        if self.name is not None:
            checked_eval_name(self.name)
        names = (*self.rename, *self.rename.values()) if isinstance(self.rename, Mapping) else [0]
        if not all(isinstance(name, str) for name in names):
            raise ArgumentError(f"rename must be a dict of column names, got {self.rename!r}")

    def outcome(self, length: int | None) -> str:
        """Of an episode of which the source says only that it is done."""
        if self.time_limit and length and length >= self.time_limit:
            return "truncated"
        return self.done_as or ("terminated" if self.time_limit and length else "done")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_encoding(encoding: str | None) -> None:
    try:
        codecs.lookup("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError) as error:
        raise ArgumentError(f"unknown encoding {encoding!r}") from error


class Notes:
    """Everything that was dropped or decided, so that none of it happens in silence."""

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict
        self._counts: Counter[str] = Counter()
        self.skipped = 0
        self.warnings: list[str] = []

    def skip(self, where: str, reason: str) -> None:
        """Something that cannot be read is left out, unless the import is strict."""
        if self._strict:
            raise SourceError(f"{where}: {reason}")
        self.skipped += 1
        if len(self.warnings) < _LISTED:
            self.warnings.append(f"{where}: skipped, as {reason}")

    def add(self, text: str, count: SupportsInt = 1) -> None:
        """Counts add up for the same text, and fill in `# step(s) [has|have] ...`."""
        if int(count):
            self._counts[text] += int(count)

    def messages(self) -> list[str]:
        more = self.skipped - len(self.warnings)
        return self.warnings + [f"{more:,} more were skipped"] * bool(more)

    def lines(self) -> list[str]:
        return [_counted(t, count) if t[0] == "#" else t for t, count in self._counts.items()]


def _counted(text: str, count: int) -> str:
    chosen = re.sub(r"\[(\w+)\|(\w+)\]", r"\1" if count == 1 else r"\2", text[1:])
    return f"{count:,}{chosen}".replace("(s)", "s" * (count != 1))
