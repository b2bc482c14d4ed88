"""Arguments that several commands take."""

import json
from typing import Annotated, Any

import typer

from expstore.errors import ArgumentError

StoreUri = Annotated[str, typer.Argument(metavar="STORE", help="A local path or an s3:// URI.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="NAME=VALUE",
        help="For fsspec, as in endpoint_url=URL. Repeatable.",
    ),
]


def pairs(flag: str, items: list[str] | None) -> dict[str, Any]:
    """NAME=VALUE arguments. A value is JSON if it is spelled just as JSON would, and else text."""
    parsed = {}
    for item in items or ():
        name, equals, text = item.partition("=")
        if not name or not equals:
            # The item is not repeated, since it may be a secret.
            raise ArgumentError(f"{flag} takes NAME=VALUE")
        parsed[name] = text if name in ("key", "secret", "token") else _value(text)
    return parsed


def _value(text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        return text
    # "1.10" and "1e3" may well be a version and a commit.
    return text if isinstance(value, int | float) and json.dumps(value) != text else value
