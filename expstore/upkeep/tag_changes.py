"""What a table of labels would change in a store. Importing this loads Polars."""

from dataclasses import dataclass

import polars as pl

from expstore.errors import NotFoundError
from expstore.support.notices import listed

_TYPE_NAMES = {pl.Boolean: "bool", pl.Int64: "integer", pl.Float64: "float", pl.String: "text"}


@dataclass(frozen=True)
class TagChange:
    """How many episodes get their first value of a tag, get another, lose it, or stay the same."""

    tag: str
    type: str | None
    added: int
    replaced: int
    cleared: int
    unchanged: int


def tag_changes(labels: pl.DataFrame, episodes: pl.DataFrame) -> list[TagChange]:
    """Compare each tag with the store's `episodes`. Raises `NotFoundError` for an unknown id."""
    ids = labels.select("episode")
    if unknown := ids.join(episodes, "episode", "anti")["episode"].to_list():
        raise NotFoundError(f"the store has no episode {listed(unknown)}, so nothing was tagged")
    stored = ids.join(episodes, "episode", "left", maintain_order="left")
    unset = pl.repeat(None, len(labels), eager=True)
    return [_change(new, stored.get_column(new.name, default=unset)) for new in labels[:, 1:]]


def _change(new: pl.Series, old: pl.Series) -> TagChange:
    added = int((old.is_null() & new.is_not_null()).sum())
    cleared = int((old.is_not_null() & new.is_null()).sum())
    replaced = new.count() - added
    are_comparable = new.dtype == old.dtype or (new.dtype.is_numeric() and old.dtype.is_numeric())
    if replaced and are_comparable:
        replaced = int((new != old).sum())
    type_name = _TYPE_NAMES[type(new.dtype)] if new.count() else None
    unchanged = len(new) - added - replaced - cleared
    return TagChange(new.name, type_name, added, replaced, cleared, unchanged)
