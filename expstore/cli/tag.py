"""`expstore tag`."""

from __future__ import annotations

from dataclasses import asdict, astuple, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from expstore.cli import arguments
from expstore.cli.output import complain, counted, print_json, print_table, say
from expstore.errors import ArgumentError
from expstore.schema.episodes import checked_tags, tags_among

if TYPE_CHECKING:
    import polars as pl

    from expstore import Store


def tag(
    store: arguments.StoreUri,
    ids: Annotated[
        list[int] | None, typer.Argument(metavar="EPISODE", help="The episodes' ids.")
    ] = None,
    where: arguments.Where = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set this tag. Repeatable.")
    ] = None,
    clear: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Remove this tag. Repeatable.")
    ] = None,
    csv: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A sheet with the column 'episode' and one for each tag. A blank cell clears.",
        ),
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Take this column of the sheet as text. Repeatable."),
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar=".|,", help="The sheet's decimal mark.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The sheet's encoding, if it is not Unicode.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")
    ] = False,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Set or clear tags of stored episodes, in one commit.

    Choose the episodes by their ids or with --where, and pass --tag or --clear. To give each
    episode its own values, pass a sheet with --csv instead.
    """
    from expstore.convert.labels.sheet import read_labels
    from expstore.convert.options import Notes
    from expstore.dataset.dataset import view_of
    from expstore.upkeep.tag_changes import TagChange, tag_changes

    if bool(ids) + (where is not None) + (csv is not None) != 1:
        raise ArgumentError("say which episodes to tag in one way: by ids, --where or --csv")
    if csv and (tag or clear):
        raise ArgumentError("--csv has a column for each tag, and takes no --tag or --clear")
    if not csv and (text or decimal or encoding):
        raise ArgumentError("--text, --decimal and --encoding are for the sheet that --csv names")
    tags = {} if csv else _tags_of(tag, clear or [])

    opened = arguments.existing_store(store, storage_option, writable=not dry_run)
    episodes = opened.episodes().collect()
    notes = Notes()
    if csv:
        stored_tags = tags_among(view_of(opened).episodes.column_names)
        labels = read_labels(
            csv, episodes, stored_tags, notes, text=text or (), decimal=decimal, encoding=encoding
        )
    else:
        labels = _labels_for(opened, ids or [], where, _with_bools(tags, episodes))

    changes = tag_changes(labels, episodes)
    changed = [change.tag for change in changes if change.unchanged < len(labels)]
    earlier_version = opened.version
    if changed and not dry_run:
        opened.tag(labels[["episode", *changed]])

    for note in notes.lines():
        complain("note", note)
    if as_json:
        summary = {"matched": len(labels), "tags": list(map(asdict, changes))}
        print_json(summary | {"version": opened.version})
        return
    print_table([field.name for field in fields(TagChange)], map(astuple, changes))
    amount = counted(len(labels), "episode")
    if dry_run or not changed:
        say(f"{amount} matched, and nothing was changed")
    elif any(change.replaced or change.cleared for change in changes):
        earlier = f"--version {earlier_version} shows the earlier values"
        say(f"tagged {amount} in version {opened.version}; {earlier}")
    else:
        say(f"tagged {amount} in version {opened.version}")


def _tags_of(given: list[str] | None, cleared: list[str]) -> dict[str, Any]:
    tags = arguments.tags_of(given)
    if not tags and not cleared:
        raise ArgumentError("say what to do with --tag NAME=VALUE or --clear NAME")
    if both := tags.keys() & cleared:
        raise ArgumentError(f"--tag and --clear both name {min(both)!r}; leave one out")
    return checked_tags(tags | dict.fromkeys(cleared))


def _with_bools(tags: dict[str, Any], episodes: pl.DataFrame) -> dict[str, Any]:
    """Take True and FALSE as a sheet does. As text they would turn all of a tag's bools to text."""
    bools = {
        name: value.lower() == "true"
        for name, value in tags.items()
        if isinstance(value, str) and value.lower() in ("true", "false")
    }
    holds_text = {name for name, dtype in episodes.schema.items() if dtype.to_python() is str}
    return tags | {name: value for name, value in bools.items() if name not in holds_text}


def _labels_for(
    store: Store, ids: list[int], where: str | None, tags: dict[str, Any]
) -> pl.DataFrame:
    """The same tags for each episode that has one of the ids, or else that matches."""
    import polars as pl

    from expstore.upkeep.given_labels import checked_ids

    if where is None:
        chosen = pl.DataFrame({"episode": checked_ids(ids)})
    else:
        chosen = store.where(where).episodes().select("episode").collect()
    return chosen.join(pl.DataFrame([tags]), how="cross")
