"""What a store's card may hold, and what its keys mean.

A card may hold any JSON, but the keys that expstore knows each take values of one form, which
`check_forms` enforces. A store that another program wrote may have a wrong value all the same.
`Card` then treats its key as an unknown one.
"""

import json
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from expstore.errors import ArgumentError
from expstore.schema.columns import Column
from expstore.schema.limits import MAX_NESTING, MAX_TEXT_BYTES

# Python neither writes nor reads an integer with more digits than this.
_MAX_DIGITS = sys.int_info.default_max_str_digits
_TOO_LARGE = 10**_MAX_DIGITS


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_number(value: Any) -> bool:
    is_numeric = isinstance(value, int | float) and not isinstance(value, bool)
    return is_numeric and abs(value) <= sys.float_info.max


def _is_rate(value: Any) -> bool:
    return _is_number(value) and value > 0


def _are_texts(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _is_range(value: object) -> bool:
    match value:
        case [low, high]:
            return _is_number(low) and _is_number(high) and low != high
    return False


def _is_dict_of(is_member: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_member, value.values()))


class _Form(NamedTuple):
    fits: Callable[[Any], bool]
    in_words: str


_FORMS = {
    "description": _Form(_is_text, "text"),
    "license": _Form(_is_text, 'text, such as "cc-by-4.0"'),
    "authors": _Form(
        lambda value: _is_text(value) or _are_texts(value), "a name or a list of names"
    ),
    "fps": _Form(_is_rate, "a number of steps a second, above 0"),
    "names": _Form(
        _is_dict_of(_are_texts),
        'a dict with the names of each column\'s elements, such as {"action": ["x", "y"]}',
    ),
    "reference": _Form(
        _is_dict_of(_is_range),
        "a dict with two different returns for each env id, which count as 0 and 1, such as "
        '{"CartPole-v1": [20, 500]}',
    ),
}


@dataclass(frozen=True)
class Card:
    """A card's values by what they mean. `others` has all those that mean nothing to expstore."""

    description: str = ""
    license: str = ""
    authors: list[str] = field(default_factory=list)
    fps: float | None = None
    names: dict[str, list[str]] = field(default_factory=dict)
    reference: dict[str, list[float]] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(values: Mapping[str, Any]) -> "Card":
        """The card with these values. It never raises, whatever a store holds."""
        known = {key: v for key, v in values.items() if key in _FORMS and _FORMS[key].fits(v)}
        others = {key: value for key, value in values.items() if key not in known}
        if _is_text(known.get("authors")):
            known["authors"] = [known["authors"]]
        return Card(**known, others=others)

    def element_names(self, column: Column) -> list[str]:
        """A name for each element of a row, in C order, or none if the card has no such list."""
        names = self.names.get(column.name, [])
        return names if len(names) == column.size else []

    def in_words(self) -> list[tuple[str, str]]:
        """Labels and texts that show all the values to people. A text may have several lines."""
        rows = [
            ("description", self.description.strip()),
            ("license", self.license),
            ("authors", ", ".join(self.authors)),
            ("fps", "" if self.fps is None else f"{self.fps:g}"),
        ]
        for env, (low, high) in self.reference.items():
            rows.append(("reference", f"{env}: {low:.6g} counts as 0, and {high:.6g} as 1"))
        for column, names in self.names.items():
            rows.append(("names", f"{column}: {', '.join(names)}"))
        for key, value in self.others.items():
            rows.append((key, value if _is_text(value) else json.dumps(value, ensure_ascii=False)))
        return [(_encodable(label), _encodable(text)) for label, text in rows if text]


def _encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no page can."""
    return text.encode(errors="backslashreplace").decode()


def check_forms(values: Mapping[str, Any]) -> None:
    """Raise `ArgumentError` if a known key has a value of another form than its own or None."""
    for key, value in values.items():
        if key in _FORMS and value is not None and not _FORMS[key].fits(value):
            raise ArgumentError(
                f"the card's {key!r} must be {_FORMS[key].in_words}; got {value!r:.80}"
            )


def check_size(values: Mapping[str, Any]) -> None:
    """Raise `ArgumentError` if these values are too much for one card."""
    if (size := len(json.dumps(values))) > MAX_TEXT_BYTES:
        raise ArgumentError(
            f"a card holds at most {MAX_TEXT_BYTES:,} bytes of JSON, and this one would have "
            f"{size:,}; keep large values in a file of their own"
        )


def as_json(key: str, value: object, depth: int = 0) -> Any:
    """A copy of the value as JSON gives it back. Errors name the card's `key`."""
    if depth > MAX_NESTING:
        raise ArgumentError(f"the card's {key!r} is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUT":
        value = value.tolist()
    if isinstance(value, int) and abs(value) >= _TOO_LARGE:
        raise ArgumentError(
            f"the card's {key!r} has an integer of over {_MAX_DIGITS:,} digits; give it as text"
        )
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list | tuple):
        return [as_json(key, item, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: as_json(key, item, depth + 1) for name, item in value.items()}
    raise ArgumentError(
        f"the card's {key!r} has {value!r:.80}, which JSON cannot hold; use text, finite numbers, "
        "bools, lists, and dicts whose keys are text"
    )
