"""`expstore log`, `snapshot`, `delete`, `compact`, `vacuum`, `verify` and `repair`."""

from __future__ import annotations

import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from expstore.cli import arguments
from expstore.cli.output import (
    counted,
    print_frame,
    print_json,
    print_table,
    progress_bar,
    say,
    size_text,
)
from expstore.errors import ArgumentError, UsageError
from expstore.support.notices import first_few

if TYPE_CHECKING:
    from expstore.upkeep.repairing import Repair

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would go, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LISTED_IDS = 20


def log(
    store: arguments.StoreUri,
    limit: Annotated[int, typer.Option(help="Show the last so many commits; 0 shows all.")] = 20,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """List a store's commits."""
    commits = arguments.existing_store(store, storage_option).log(limit or None)
    if as_json:
        print_json(commits.to_dicts())
    else:
        print_frame(commits)


def snapshot(
    store: arguments.StoreUri,
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="The snapshot's name. Without one, list them."),
    ] = None,
    drop: Annotated[bool, typer.Option("--drop", help="Forget this snapshot.")] = False,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Name the newest version, so that vacuum keeps it."""
    if drop and name is None:
        raise ArgumentError("give the name of the snapshot to drop")
    opened = arguments.existing_store(store, storage_option, writable=name is not None)
    if name is not None:
        change = opened.drop_snapshot if drop else opened.snapshot
        change(name)
    if as_json:
        print_json(opened.snapshots())
    else:
        print_table(["snapshot", "version"], opened.snapshots().items())


def delete(
    store: arguments.StoreUri,
    where: Annotated[
        str, typer.Argument(metavar="CONDITION", help="SQL, as in 'episode_return < 10'.")
    ],
    dry_run: DryRun = False,
    yes: Yes = False,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Delete the episodes that match a condition.

    It counts them, and asks before it deletes. Earlier versions of the store keep them, and their
    room comes free only after 'expstore compact' and 'expstore vacuum'.
    """
    import polars as pl

    from expstore.dataset.queries.tables import sql_condition

    opened = arguments.existing_store(store, storage_option, writable=not dry_run)
    condition = sql_condition(where)
    matches = opened.where(condition)
    ids = matches.episodes().collect()["episode"]
    amount = f"{counted(len(ids), 'episode')} with {counted(len(matches), 'step')}"
    say(f"matching: {amount}", stderr=as_json)
    deleted = 0
    if len(ids) and not dry_run and _user_agrees("Delete them?", yes):
        # Episodes that were written since were not agreed to, even if they match.
        deleted = opened.delete(condition & pl.col("episode").is_in(ids.implode()))
        say(f"deleted {counted(deleted, 'episode')} in version {opened.version}", stderr=as_json)
    if as_json:
        print_json({"matched": len(ids), "deleted": deleted, "version": opened.version})


def compact(
    store: arguments.StoreUri,
    max_rows: Annotated[int | None, typer.Option(help="The most rows in a merged shard.")] = None,
    max_bytes: Annotated[int | None, typer.Option(help="The most bytes in a merged shard.")] = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Merge small shards into large Parquet ones.

    The steps of deleted episodes are dropped. The old shards stay until 'expstore vacuum'.
    """
    opened = arguments.existing_store(store, storage_option, writable=True)
    limits = arguments.given(max_rows=max_rows, max_bytes=max_bytes)
    with progress_bar("compacting") as advance:
        done = opened.compact(**limits, progress=advance)
    if as_json:
        print_json(asdict(done))
    elif done.shards_removed:
        say(
            f"{counted(done.shards_removed, 'shard')} ({size_text(done.bytes_removed)}) became "
            f"{done.shards_added:,} ({size_text(done.bytes_added)}); vacuum frees the old ones"
        )
    else:
        say("nothing to compact")


def vacuum(
    store: arguments.StoreUri,
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="Keep files for this long, as in 30m, 12h or 7d.")
    ] = "7d",
    dry_run: DryRun = False,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Remove the files that the store no longer needs.

    Those are the files that were replaced, or uploaded and never committed, more than AGE ago.
    Earlier versions that needed them can then no longer be read. A snapshot's files are kept.
    """
    age = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd])", "0s" if older_than == "0" else older_than)
    if age is None:
        raise ArgumentError(
            f"--older-than takes a number and a unit, as in 12h or 7d; got {older_than!r}"
        )
    seconds = float(age[1]) * _SECONDS_PER_UNIT[age[2]]
    opened = arguments.existing_store(store, storage_option, writable=not dry_run)
    with progress_bar("vacuuming"):
        done = opened.vacuum(seconds, dry_run=dry_run)
    if as_json:
        print_json(asdict(done) | {"dry_run": dry_run})
        return
    if dry_run:
        for file in done.files:
            say(file)
    verb = "would remove" if dry_run else "removed"
    say(f"{verb} {counted(len(done.files), 'file')} ({size_text(done.bytes)})")
    if not done.files:
        if seconds:
            say(f"a replaced file is kept for {older_than}; see --older-than")
        if names := list(opened.snapshots()):
            say(f"snapshots keep the files that they need: {first_few(names, most=5)}")


def verify(
    store: arguments.StoreUri,
    version: arguments.AtVersion = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Check every file against the log. It exits with 1 if any is damaged."""
    opened = arguments.existing_store(store, storage_option, version=version)
    opened.verify(progress=sys.stderr.isatty())
    if as_json:
        print_json({"version": opened.version, "steps": len(opened), "sound": True})
    else:
        say(f"version {opened.version} is sound: {counted(len(opened), 'step')}")


def repair(
    store: arguments.StoreUri,
    dry_run: DryRun = False,
    yes: Yes = False,
    accept_missing: Annotated[
        bool,
        typer.Option("--accept-missing", help="Go ahead even if the store looks partly copied."),
    ] = False,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Drop damaged files, in a new commit.

    Every episode that had steps in them goes too. It shows those, and asks before it changes
    anything.
    """
    opened = arguments.existing_store(store, storage_option, writable=not dry_run)
    is_agreed = False

    def confirm(plan: Repair) -> bool:
        nonlocal is_agreed
        _print_plan(plan, stderr=as_json)
        is_agreed = _user_agrees("Repair the store?", yes)
        return is_agreed

    plan = opened.repair(
        dry_run=dry_run,
        confirm=confirm,
        progress=sys.stderr.isatty(),
        accept_missing=accept_missing,
    )
    if dry_run or not plan:
        _print_plan(plan, stderr=as_json)
    if is_agreed:
        say(f"repaired; the store is at version {opened.version}", stderr=as_json)
    if as_json:
        print_json(asdict(plan) | {"repaired": is_agreed})


def _print_plan(plan: Repair, *, stderr: bool) -> None:
    lines = plan.damaged if plan else ["nothing is damaged"]
    for line in lines:
        say(line, stderr=stderr)
    if plan.episodes:
        episodes = _episodes_text(plan.episodes)
        say(f"to delete, with {counted(plan.steps, 'step')} in all: {episodes}", stderr=stderr)
    if plan.rebuilt:
        episodes = _episodes_text(plan.rebuilt)
        say(f"to keep, but perhaps without tags, seeds and times: {episodes}", stderr=stderr)


def _episodes_text(ids: list[int]) -> str:
    listed = first_few(ids, _LISTED_IDS)
    return f"{counted(len(ids), 'episode')} ({listed})"


def _user_agrees(question: str, yes: bool) -> bool:
    if not yes and not sys.stdin.isatty():
        raise UsageError(
            "nothing was changed, as there is no terminal to ask on; pass --yes to go ahead"
        )
    try:
        return yes or typer.confirm(question, err=True)
    except typer.Abort:
        return False


COMMANDS = (log, snapshot, delete, compact, vacuum, verify, repair)
