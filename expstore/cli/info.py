"""`expstore info`."""

from functools import partial
from typing import Annotated, Any

import typer

from expstore.cli import arguments
from expstore.cli.describe import print_card
from expstore.cli.output import print_json, print_table, progress_bar, say, size_text
from expstore.errors import ArgumentError
from expstore.support.arguments import seconds


def info(
    store: arguments.StoreUri,
    where: arguments.Where = None,
    fingerprint: Annotated[
        bool, typer.Option("--fingerprint", help="Add a digest of the content, reading all of it.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Follow counts, rate and returns until Ctrl-C.")
    ] = False,
    interval: Annotated[
        float,
        typer.Option(metavar="SECONDS", max=3600, help="How often --watch looks at the store."),
    ] = 2.0,
    version: arguments.AtVersion = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Show what a store holds."""
    if watch:
        from expstore.cli.watch import follow

        if fingerprint or version is not None:
            raise ArgumentError("--watch goes with neither --fingerprint nor --version")
        open_store = partial(arguments.existing_store, store, storage_option)
        follow(open_store, where, seconds("--interval", interval), as_json)
        return
    dataset = arguments.existing_dataset(store, storage_option, version, where)
    summary = dataset.info()
    if fingerprint:
        with progress_bar("steps", len(dataset)) as advance:
            summary["fingerprint"] = dataset.fingerprint(progress=advance)
    if as_json:
        print_json(summary)
    else:
        print_info(summary)


def print_info(summary: dict[str, Any]) -> None:
    """Print the result of `Dataset.info` for people to read."""
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in summary["outcomes"].items())
    returns = ", ".join(
        f"{name} {value:.6g}" for name, value in summary["returns"].items() if value is not None
    )
    per_step = (
        f", {summary['bytes'] / summary['steps']:,.1f} bytes a step" if summary["steps"] else ""
    )
    lines = {
        "store": f"{summary['store']} (version {summary['version']})",
        "steps": f"{summary['steps']:,}",
        "episodes": f"{summary['episodes']:,}" + (f" ({outcomes})" if outcomes else ""),
        "returns": returns,
        "shards": f"{summary['shards']:,} ({size_text(summary['bytes'])}{per_step})",
        "envs": ", ".join(summary["envs"]),
        "tags": ", ".join(summary["tags"]),
        "evals": ", ".join(
            name + ("" if is_complete else " (unfinished)")
            for name, is_complete in summary["evaluations"].items()
        ),
        "runs": ", ".join(summary["runs"]),
        "content": summary.get("fingerprint", ""),
    }
    for label, text in lines.items():
        if text:
            say(f"{label:<10}{text}")
    if summary["card"]:
        say()
        print_card(summary["card"])
    say()
    _print_columns(summary["columns"])


def _print_columns(columns: dict[str, dict[str, Any]]) -> None:
    from expstore.schema.arrays import VARIABLE

    has_codecs = any("codec" in column for column in columns.values())
    rows = []
    for name, column in columns.items():
        shape = str(tuple(column["shape"])).replace(str(VARIABLE), "*")
        rows.append([name, column["dtype"], shape, column.get("codec", "")])
    headers = ["column", "dtype", "shape"]
    print_table([*headers, "codec"] if has_codecs else headers, rows)
