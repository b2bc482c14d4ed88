"""Joining the cards of an import's sources to the card of the store."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from expstore.convert.options import Notes
from expstore.errors import ArgumentError
from expstore.schema.card import Card, as_json, check_size
from expstore.storage.records.documents import Document
from expstore.support.notices import listed

_MOST_CHARACTERS = 60


class SourceCards:
    """The cards that an import has come across, in the order of their sources."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._cards: list[Document] = []

    def add(self, values: Mapping[str, object]) -> None:
        """Take a source's card, less any value that a card cannot hold."""
        card = {}
        for key, value in values.items():
            try:
                card[key] = as_json(key, value)
            except ArgumentError:
                self._notes.add(f"the source's {key!r} is not JSON, and was left out of the card")
        self._cards.append({key: value for key, value in card.items() if value is not None})

    def joined_to(self, own: Document) -> Document:
        """The store's card with what it lacks. Where cards differ, the earliest value stays."""
        card = dict(own)
        refused: dict[str, dict[str, None]] = defaultdict(dict)
        for source in self._cards:
            for key, value in source.items():
                card[key], others = _joined(key, card.get(key, value), value)
                for other in others:
                    refused[key][_cut(other)] = None
        for key, texts in refused.items():
            self._notes.add(
                f"the card keeps its own {key!r}, where a source has {listed(texts)}; "
                "'expstore describe' changes it"
            )
        return self._if_it_fits(card, own)

    def laid_over(self, own: Document) -> Document:
        """The store's card with the sources' values in place of its own, key by key."""
        given = {key: value for source in self._cards for key, value in source.items()}
        if kept := [key for key in own if key not in given]:
            self._notes.add(f"the target's card keeps its {listed(kept)}, which the source's lacks")
        if changed := [key for key in own if given.get(key, own[key]) != own[key]]:
            self._notes.add(f"the target's card had another {listed(changed)} until now")
        return self._if_it_fits(own | given, own)

    def _if_it_fits(self, card: Document, own: Document) -> Document:
        try:
            check_size(card)
        except ArgumentError as error:
            self._notes.add(f"the source's card was left out, since {error}")
            return own
        return card


def _joined(key: str, kept: Any, offered: Any) -> tuple[Any, list[object]]:
    """The value that a key gets from these two, and the parts of `offered` that find no place."""
    if kept == offered:
        return kept, []
    ours = Card.of({key: kept})
    theirs = Card.of({key: offered})
    are_known = not (ours.others or theirs.others)
    if are_known and key == "authors":
        return list(dict.fromkeys([*ours.authors, *theirs.authors])), []
    if are_known and key in ("names", "reference"):
        both = kept | {name: value for name, value in offered.items() if name not in kept}
        return both, [f"{name}: {value}" for name, value in offered.items() if both[name] != value]
    return kept, [offered]


def _cut(value: object) -> str:
    text = str(value)
    return text[:_MOST_CHARACTERS] + ("…" if text[_MOST_CHARACTERS:] else "")
