"""`expstore audit`, `report` and `show`."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import expstore
from expstore.cli.arguments import (
    AsJson,
    AtVersion,
    Overwrite,
    StorageOptions,
    StoreUri,
    Where,
    existing_store,
    selected,
)
from expstore.cli.output import check_is_free, counted, print_frame, progress_bar, say, written
from expstore.cli.users_code import load, users_code
from expstore.errors import ArgumentError, NotFoundError
from expstore.support.notices import listed, warn
from expstore.support.strict_json import to_json

_LISTED = 10


def audit(
    store: StoreUri,
    against: Annotated[
        str | None, typer.Option(metavar="STORE", help="Also find episodes that this one has.")
    ] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Play the episodes again, and compare.")
    ] = False,
    env: Annotated[
        str | None,
        typer.Option(metavar="ID|MODULE:ATTRIBUTE", help="For --replay: an id, or what makes it."),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="CHECK", help="Leave out a check; repeatable.")
    ] = None,
    where: Where = None,
    version: AtVersion = None,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Find what spoils offline RL. It exits with 1 if there is anything."""
    dataset = selected(existing_store(store, storage_option, version=version), where)
    other = None if against is None else existing_store(against, storage_option)
    is_function = (
        env is not None and env.rpartition(":")[2].replace(".", "_").isidentifier() and ":" in env
    )
    with users_code() if replay else nullcontext(), progress_bar("steps", len(dataset)) as advance:
        made = load("env", env) if is_function else env
        found = expstore.audit(
            dataset, against=other, replay=replay, env=made, skip=skip or (), progress=advance
        )
    if as_json:
        print(to_json({"steps": len(dataset), "findings": found}))
    elif found.is_empty():
        say(f"nothing found in {counted(len(dataset), 'step')}")
    else:
        shown = found.group_by("check", maintain_order=True).head(_LISTED)
        print_frame(shown)
        counts = found.group_by("check", maintain_order=True).len().rows()
        more = "; --json lists them all" if len(shown) < len(found) else ""
        say()
        say(f"found {', '.join(f'{count:,} {check}' for check, count in counts)}{more}")
    raise typer.Exit(int(not found.is_empty()))


def report(
    store: StoreUri,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file.")] = Path("report.html"),
    overwrite: Overwrite = False,
    where: Where = None,
    version: AtVersion = None,
    storage_option: StorageOptions = None,
) -> None:
    """Write one HTML page about a store, which works offline."""
    check_is_free(output, overwrite)
    dataset = selected(existing_store(store, storage_option, version=version), where)
    with progress_bar("drawing"), written(output) as path:
        path.write_text(expstore.report(dataset), "utf-8")
    say(f"wrote {output}")


def show(
    store: StoreUri,
    episode: Annotated[
        int | None, typer.Argument(metavar="[EPISODE]", help="Its id; by default the best.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .gif of its frames, or a plot as .png or .svg."),
    ] = None,
    overwrite: Overwrite = False,
    where: Where = None,
    version: AtVersion = None,
    storage_option: StorageOptions = None,
) -> None:
    """Play an episode as a GIF, or plot it if it has no pixels."""
    from expstore.analysis.report import charts, pictures

    dataset = selected(existing_store(store, storage_option, version=version), where)
    id = pictures.best_episode(dataset) if episode is None else episode
    length, column = len(dataset.episode(id, "t")["t"]), pictures.picture_column(dataset, id)
    output = output or Path(f"episode-{id}.{'gif' if column else 'png'}")
    kind = output.suffix.removeprefix(".").lower()
    if kind not in ("gif", "png", "svg"):
        raise ArgumentError(f"--output must end in .gif, .png or .svg, got {output}")
    check_is_free(output, overwrite)
    with progress_bar("drawing"), written(output) as path:
        if kind != "gif":
            figure, lacking = pictures.plot(dataset, id)
            path.write_bytes(charts.encoded(figure, kind))
            if lacking:
                warn(f"the plot lacks {listed(lacking)}; 'expstore query' prints any column")
        elif data := column and pictures.animation(dataset, id, column):
            path.write_bytes(data)
        else:
            raise NotFoundError(f"episode {id} has no pixels; plot it with --output FILE.png")
    say(f"wrote episode {id}, of {counted(length, 'step')}, to {output}")
