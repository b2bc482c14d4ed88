"""`expstore audit`, `report` and `show`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import expstore
from expstore.cli import arguments
from expstore.cli.output import (
    check_is_free,
    counted,
    output_file,
    print_frame,
    print_json,
    progress_bar,
    say,
)
from expstore.cli.users_code import load_attribute, names_attribute, running_users_code
from expstore.errors import ArgumentError, NotFoundError
from expstore.support.notices import listed, warn

_FINDINGS_PER_CHECK = 10

_QUERY_ADVICE = "'expstore query' prints any column"
_REPORT = Path("report.html")


def audit(
    store: arguments.StoreUri,
    against: Annotated[
        str | None,
        typer.Option(metavar="STORE", help="Also find episodes that this other store has."),
    ] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Play the episodes again, and compare.")
    ] = False,
    env: Annotated[
        str | None,
        typer.Option(
            metavar="ID|MODULE:ATTRIBUTE", help="The env for --replay, if not the recorded one."
        ),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="CHECK", help="Leave out a check. Repeatable.")
    ] = None,
    where: arguments.Where = None,
    version: arguments.AtVersion = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Find faults in the steps that would spoil offline RL.

    It reads every step, and exits with 1 if it finds anything.
    """
    dataset = arguments.existing_dataset(store, storage_option, version, where)
    other = None if against is None else arguments.existing_store(against, storage_option)
    guard = running_users_code() if replay else nullcontext()
    with guard, progress_bar("steps", len(dataset)) as advance:
        findings = expstore.audit(
            dataset,
            against=other,
            replay=replay,
            env=load_attribute("env", env) if env and names_attribute(env) else env,
            progress=advance,
            **arguments.given(skip=skip),
        )
    if as_json:
        print_json({"steps": len(dataset), "findings": findings})
    elif findings.is_empty():
        say(f"nothing found in {counted(len(dataset), 'step')}")
    else:
        shown = findings.group_by("check", maintain_order=True).head(_FINDINGS_PER_CHECK)
        print_frame(shown)
        counts = findings.group_by("check", maintain_order=True).len().rows()
        more = "; --json lists them all" if len(shown) < len(findings) else ""
        say()
        say(f"found {', '.join(f'{count:,} {check}' for check, count in counts)}{more}")
    raise typer.Exit(int(not findings.is_empty()))


def report(
    store: arguments.StoreUri,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = _REPORT,
    overwrite: arguments.Overwrite = False,
    where: arguments.Where = None,
    version: arguments.AtVersion = None,
    storage_option: arguments.StorageOptions = None,
) -> None:
    """Write one HTML page about a store, which works offline."""
    check_is_free(output, overwrite)
    dataset = arguments.existing_dataset(store, storage_option, version, where)
    with progress_bar("drawing"), output_file(output) as path:
        path.write_text(expstore.report(dataset), "utf-8")
    say(f"wrote {output}")


def show(
    store: arguments.StoreUri,
    episode: Annotated[
        int | None,
        typer.Argument(metavar="[EPISODE]", help="The episode's id; by default the best."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A movie as .mp4 or .gif, or a plot as .png or .svg."),
    ] = None,
    camera: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Play only this camera. Repeatable."),
    ] = None,
    fps: Annotated[
        float | None, typer.Option(help="Steps a second; by default the card's fps, or else 20.")
    ] = None,
    overwrite: arguments.Overwrite = False,
    where: arguments.Where = None,
    version: arguments.AtVersion = None,
    storage_option: arguments.StorageOptions = None,
) -> None:
    """Make a movie or a plot of one episode.

    A movie has the episode's cameras side by side. An episode with no camera is plotted. The file
    is episode-ID.gif or episode-ID.png, unless --output names another.
    """
    from expstore.analysis import charts
    from expstore.analysis.show import movies
    from expstore.analysis.show.episode import Episode, best_episode

    fps = movies.checked_fps(fps, "--fps")
    dataset = arguments.existing_dataset(store, storage_option, version, where)
    id = best_episode(dataset) if episode is None else episode
    shown = Episode(dataset, id)
    is_movie_wanted = bool(camera or fps)
    suffix = "gif" if shown.camera_columns or is_movie_wanted else "png"
    output = output or Path(f"episode-{id}.{suffix}")
    kind = output.suffix.removeprefix(".").lower()
    if kind not in (*movies.WRITERS, "png", "svg"):
        raise ArgumentError(f"--output must end in .mp4, .gif, .png or .svg, got {output}")
    check_is_free(output, overwrite)
    if kind in movies.WRITERS:
        fps = fps or movies.checked_fps(dataset.card.get("fps"), "without --fps, the card's fps")
        cameras = shown.cameras(camera or ())
        with progress_bar("steps", shown.steps) as advance, output_file(output) as path:
            movies.WRITERS[kind](path, shown, cameras, fps, advance)
    elif is_movie_wanted:
        raise ArgumentError("--camera and --fps are for movies; let --output end in .mp4 or .gif")
    else:
        with progress_bar("drawing"), output_file(output) as path:
            figure, lacking = shown.plot()
            if figure is None:
                advice = "play it with --output FILE.gif" if shown.camera_columns else _QUERY_ADVICE
                raise NotFoundError(f"episode {id} has no numbers to plot; {advice}")
            path.write_bytes(charts.encoded(figure, kind))
        if lacking:
            warn(f"the plot lacks {listed(lacking)}; {_QUERY_ADVICE}")
    say(f"wrote episode {id}, of {counted(shown.steps, 'step')}, to {output}")


COMMANDS = (audit, report, show)
