"""`expstore describe`."""

import json
from typing import Annotated, Any

import typer

from expstore.cli import arguments
from expstore.cli.output import print_json, printable, say
from expstore.errors import ArgumentError

_MOST_LABEL_WIDTH = 30


def describe(
    store: arguments.StoreUri,
    values: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Text or JSON. KEY= alone removes the key."),
    ] = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Show or change the card, which says what the data is.

    The card takes description, license, authors, fps, names, reference, and any key of your own.
    """
    changes = {key: _value(key, text) for key, text in arguments.pairs_of("describe", values)}
    opened = arguments.existing_store(store, storage_option, writable=bool(changes))
    if changes:
        opened.describe(**changes)
    if as_json:
        print_json(opened.card)
    elif opened.card:
        print_card(opened.card)
    else:
        say("the card is empty; fill it as in: expstore describe STORE license=cc-by-4.0")


def _value(key: str, text: str) -> Any:
    if not text:
        return None
    if key in ("description", "license"):
        return text
    if key != "fps" and not text.startswith(("[", "{")):
        return arguments.json_or_text(text)
    try:
        return json.loads(text)
    except ValueError as error:
        raise ArgumentError(
            f"the value of {key!r} is not JSON ({error}); give a number, or quote a list or a dict "
            """for the shell, as in 'authors=["Ada", "Alan"]'"""
        ) from error


def print_card(values: dict[str, Any]) -> None:
    """Print a card for people to read."""
    from expstore.schema.card import Card

    rows = [(printable(label), text) for label, text in Card.of(values).in_words()]
    width = min(max((len(label) for label, _ in rows), default=0), _MOST_LABEL_WIDTH)
    for label, text in rows:
        first, *others = text.splitlines()
        say(f"{label:<{width}}  {first}")
        for line in others:
            say(f"{'':<{width}}  {line}".rstrip())
