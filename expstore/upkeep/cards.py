"""Changing a store's card: the JSON values that say what the dataset is."""

from collections.abc import Mapping

from expstore.errors import ArgumentError
from expstore.schema.card import Card, as_json, check_forms, check_size
from expstore.schema.columns import BUILT_IN_COLUMNS, Schema
from expstore.storage.log.commit import Committer
from expstore.storage.log.state import State
from expstore.storage.records.entry import Entry
from expstore.support.notices import did_you_mean, warn


def update_card(state: State, values: Mapping[str, object]) -> None:
    """Commit the newest card with these values in it, less the keys whose value is None."""
    changes = {key: as_json(key, value) for key, value in values.items()}
    check_forms(changes)
    _check_names(Card.of(changes), state.schema)

    def prepare(newest: State) -> Entry:
        card = {key: value for key, value in (newest.card | changes).items() if value is not None}
        check_size(card)
        return Entry.describing(card)

    Committer(state.log).transact(state, prepare)


def _check_names(card: Card, schema: Schema) -> None:
    """Raise `ArgumentError` unless each column in the card's `names` has a name for each element.

    A column that the store lacks may yet be written, so that only gets a warning.
    """
    has_been_written_to = len(schema) > len(BUILT_IN_COLUMNS)
    for name, elements in card.names.items():
        column = schema.readable.get(name)
        if column is None:
            if has_been_written_to:
                hint = did_you_mean(name, schema)
                warn(f"the card names the elements of {name!r}, which is no column so far{hint}")
        elif not card.element_names(column):
            raise ArgumentError(
                f"the card's 'names' has {len(elements):,} for {name!r}, whose rows have "
                f"{column.size:,} elements; give one name for each"
            )
