"""What a user may say about a source, and what an import has to say in return."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, SupportsInt, get_args

from expstore.errors import ArgumentError, SourceError
from expstore.schema.codecs.codec import Codec
from expstore.schema.declarations import Declared
from expstore.schema.episodes import Scalar
from expstore.writer.evals.attempts import checked_eval_name

Table = Literal["steps", "episodes", "evals", "metrics"]
DoneAs = Literal["terminated", "truncated"]
Align = Literal["taken", "led", "final", "reward-led"]
Boundaries = Literal["flags", "timeouts", "jumps", "files", "episode-axis", "lane-axis"]
DecimalMark = Literal[".", ","]
_MOST_WARNINGS = 100


@dataclass(frozen=True)
class ImportOptions:
    """The options that an import's readers act on. `import_data` says what each means."""

    rename: Mapping[str, str] = field(default_factory=dict)
    dtypes: Mapping[str, Declared] = field(default_factory=dict)
    codecs: Mapping[str, Codec] = field(default_factory=dict)
    tags: Mapping[str, Scalar | None] = field(default_factory=dict)
    table: str | None = None
    name: str | None = None
    policy: str | None = None
    done_as: DoneAs | None = None
    time_limit: int | None = None
    align: Align | None = None
    boundaries: Boundaries | None = None
    decimal: DecimalMark | None = None
    again: bool = False
    # Set when exporting to a store: the copy takes the place of what that store has.
    replaces: bool = False

    def __post_init__(self) -> None:
        check_choice("table", self.table, get_args(Table))
        check_choice("done_as", self.done_as, get_args(DoneAs))
        check_choice("align", self.align, get_args(Align))
        check_choice("boundaries", self.boundaries, get_args(Boundaries))
        check_choice("decimal", self.decimal, get_args(DecimalMark))
        if self.name is not None:
            checked_eval_name(self.name)
        if not isinstance(self.rename, Mapping) or not all(
            isinstance(name, str) for pair in self.rename.items() for name in pair
        ):
            raise ArgumentError(f"rename must be a dict of column names, got {self.rename!r}")

    def outcome(self, length: int | None) -> str:
        """The outcome of an episode of which the source says only that it is done."""
        if self.time_limit and length and length >= self.time_limit:
            return "truncated"
        return self.done_as or ("terminated" if self.time_limit and length else "done")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise `ArgumentError` unless the value is None or one of the choices."""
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
        """Record that something unreadable is left out, or raise `SourceError` if strict."""
        if self._strict:
            raise SourceError(f"{where}: {reason}")
        self.skipped += 1
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(f"{where}: skipped, as {reason}")

    def add(self, text: str, count: SupportsInt = 1) -> None:
        """Add a note, unless `count` is 0. A text that is added again is listed once.

        In a text like `# step(s) [has|have] ...`, the sum of its counts fills in the number and
        chooses between the singular and the plural.
        """
        if int(count):
            self._counts[text] += int(count)

    def messages(self) -> list[str]:
        """The warnings about what was skipped."""
        more = self.skipped - len(self.warnings)
        return [*self.warnings, f"{more:,} more were skipped"] if more else list(self.warnings)

    def lines(self) -> list[str]:
        """The notes, with their counts filled in."""
        return [_filled_in(text, count) for text, count in self._counts.items()]


def _filled_in(text: str, count: int) -> str:
    if not text.startswith("#"):
        return text
    chosen = re.sub(r"\[(\w+)\|(\w+)\]", r"\1" if count == 1 else r"\2", text[1:])
    return f"{count:,}{chosen}".replace("(s)", "" if count == 1 else "s")
