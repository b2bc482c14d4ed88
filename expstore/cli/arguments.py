"""The arguments that several commands take, and the functions that interpret them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import expstore
from expstore.errors import ArgumentError

if TYPE_CHECKING:
    from expstore import Codec, Dataset, Store

StoreUri = Annotated[
    str, typer.Argument(metavar="STORE", help="A local path, or a URI such as s3://bucket/name.")
]
EnvId = Annotated[
    str,
    typer.Argument(metavar="ENV", help="A Gymnasium id, or a module:function that makes an env."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
AtVersion = Annotated[
    str | None,
    typer.Option(
        "--version", metavar="NUMBER|SNAPSHOT", help="Read the store as it was at that version."
    ),
]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="NAME=VALUE",
        help="An option for fsspec, as in endpoint_url=URL. Repeatable.",
    ),
]
Where = Annotated[
    str | None,
    typer.Option("--where", metavar="SQL", help="Only these episodes, as in 'episode_return > 9'."),
]
PolicyName = Annotated[
    str | None,
    typer.Option(
        "--policy", metavar="MODULE:ATTRIBUTE", help="The policy to load. By default it is random."
    ),
]
Workers = Annotated[int, typer.Option("--workers", help="How many processes to run.")]
Engine = Annotated[
    str,
    typer.Option(
        "--engine", metavar="local|ray", help="Run the workers on this machine, or on Ray."
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")]
NumEnvs = Annotated[
    int | None,
    typer.Option(
        "--num-envs", help="Run this many envs in each worker. The policy then gets batches."
    ),
]
Tags = Annotated[
    list[str] | None,
    typer.Option("--tag", metavar="NAME=VALUE", help="Tag every episode. Repeatable."),
]
Dtypes = Annotated[
    list[str] | None,
    typer.Option(
        "--dtype",
        metavar="COLUMN=DTYPE",
        help="Store a column in this dtype, even if that rounds. 'int32[*]' declares rows that "
        "vary in length, and 'bytes' a column of bytes. Repeatable.",
    ),
]
Codecs = Annotated[
    list[str] | None,
    typer.Option(
        "--codec",
        metavar="COLUMN=NAME[,SETTING=N]",
        help="Encode pictures as png, jpeg, h264 or av1, as in obs=h264,crf=28. Repeatable.",
    ),
]


def store_to_write(uri: str, storage_option: list[str] | None) -> Store | str:
    """The store, or its URI if that will do, so that none is created for a call that is refused."""
    options = storage_options_of(storage_option)
    return expstore.open(uri, "a", storage_options=options) if options else uri


def existing_store(
    uri: str,
    storage_option: list[str] | None,
    *,
    version: str | None = None,
    writable: bool = False,
) -> Store:
    """Open a store without ever creating one. `version` is a number or a snapshot's name."""
    options = storage_options_of(storage_option)
    at = int(version) if version and version.isdecimal() else version
    store = expstore.open(uri, version=at, storage_options=options)
    # Mode "a" comes second, because it would make a store of a mistyped path.
    return expstore.open(uri, "a", storage_options=options) if writable else store


def existing_dataset(
    uri: str, storage_option: list[str] | None, version: str | None, where: str | None
) -> Dataset:
    """The episodes that STORE, `--version` and `--where` name together."""
    store = existing_store(uri, storage_option, version=version)
    return store if where is None else store.where(where)


def given(**options: object) -> dict[str, Any]:
    """The options that are not None, as keywords for the library, which checks their values."""
    return {name: value for name, value in options.items() if value is not None}


def storage_options_of(items: list[str] | None) -> dict[str, Any]:
    """Parse `--storage-option`. A credential stays text, even if it looks like a number."""
    pairs = pairs_of("--storage-option", items)
    return {
        name: text if name in ("key", "secret", "token") else json_or_text(text)
        for name, text in pairs
    }


def tags_of(items: list[str] | None) -> dict[str, Any]:
    """Parse `--tag`. A value that is no number or Boolean stays text."""
    from expstore.schema.episodes import as_scalar

    values = (
        (name, text, as_scalar(json_or_text(text))) for name, text in pairs_of("--tag", items)
    )
    return {name: text if value is None else value for name, text, value in values}


def codecs_of(items: list[str] | None) -> dict[str, Codec]:
    """Parse `--codec`."""
    codecs = {}
    for column, text in pairs_of("--codec", items):
        name, *settings = (part.strip() for part in text.split(","))
        codecs[column] = expstore.Codec(name, **dict(map(_codec_setting, settings)))
    return codecs


def _codec_setting(text: str) -> tuple[str, int]:
    match = re.fullmatch("(quality|crf|gop)=([0-9]{1,9})", text)
    if match is None:
        raise ArgumentError(
            f"{text!r} is no setting of a codec; --codec takes quality=N, crf=N and gop=N, as in "
            "--codec obs=h264,crf=28,gop=30, and each column needs a --codec of its own"
        )
    return match[1], int(match[2])


def pairs_of(flag: str, items: list[str] | None) -> Iterator[tuple[str, str]]:
    """Split each NAME=VALUE that was given for a flag."""
    for item in items or ():
        name, equals, text = item.partition("=")
        if not name or not equals:
            # The item is not repeated, since it may be a secret.
            raise ArgumentError(f"{flag} takes NAME=VALUE")
        yield name, text


def json_or_text(text: str) -> Any:
    """The JSON value that the text spells, or else the text itself."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    # "1.10" and "1e3" may well be a version and a commit.
    return text if isinstance(value, int | float) and json.dumps(value) != text else value
