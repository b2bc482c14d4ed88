"""`expstore collect`."""

import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import expstore
from expstore.cli.arguments import AsJson, StorageOptions, StoreUri, storage_options_of, tags_of
from expstore.cli.output import counted, progress_bar, say, to_json
from expstore.errors import ArgumentError, ExpstoreError, WorkerError


def collect(
    env: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, such as CartPole-v1.")],
    store: StoreUri,
    steps: Annotated[int | None, typer.Option(help="Collect exactly this many steps.")] = None,
    episodes: Annotated[int | None, typer.Option(help="Or this many whole episodes.")] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="MODULE:ATTRIBUTE", help="Random if not given.")
    ] = None,
    workers: Annotated[int, typer.Option(help="Processes.")] = 1,
    num_envs: Annotated[
        int | None, typer.Option(help="Envs per worker; the policy gets batches.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the collection reproducible.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For every episode. Repeatable.")
    ] = None,
    infos: Annotated[bool, typer.Option("--infos", help="Store each step's info too.")] = False,
    keep_steps: Annotated[
        bool, typer.Option("--keep-steps/--stats-only", help="Store steps, or episode rows alone.")
    ] = True,
    format: Annotated[
        str, typer.Option(metavar="parquet|jsonl", help="Of the shards.")
    ] = "parquet",
    max_rows: Annotated[int | None, typer.Option(help="Rotate shards at this many rows.")] = None,
    max_bytes: Annotated[int | None, typer.Option(help="Or at about this many bytes.")] = None,
    max_seconds: Annotated[float | None, typer.Option(help="Or after this long.")] = None,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Record an env's episodes. The store is created if needed."""
    if (steps is None) == (episodes is None):
        raise ArgumentError("give either --steps or --episodes, to say how much to collect")
    limits = {"max_rows": max_rows, "max_bytes": max_bytes, "max_seconds": max_seconds}
    options: dict[str, Any] = {name: limit for name, limit in limits.items() if limit is not None}
    storage_options = storage_options_of(storage_option)
    started = time.monotonic()
    unit = "steps" if episodes is None else "episodes"
    with _users_code(), progress_bar(unit, steps or episodes) as advance:
        dataset = expstore.collect(
            env,
            # A bare URI is opened only once the other arguments have proved right.
            expstore.open(store, "a", storage_options=storage_options)
            if storage_options
            else store,
            policy=None if policy is None else _load(policy),
            steps=steps,
            episodes=episodes,
            num_envs=num_envs,
            workers=workers,
            seed=seed,
            keep_steps=keep_steps,
            infos=infos,
            progress=advance,
            format=format,
            tags=tags_of(tag),
            **options,
        )
    table = dataset.episodes().collect()
    summary: dict[str, Any] = {
        "store": dataset.uri,
        "version": dataset.version,
        "episodes": len(table),
        "steps": table["episode_length"].sum(),
        "mean_return": table["episode_return"].mean(),
        "seconds": round(time.monotonic() - started, 3),
    }
    if as_json:
        print(to_json(summary))
        return
    mean = "" if summary["mean_return"] is None else f"; mean return {summary['mean_return']:.6g}"
    amount = f"{counted(len(table), 'episode')}, {counted(summary['steps'], 'step')}"
    say(f"{amount} in {summary['seconds']:.1f} s to {dataset.uri}{mean}")


@contextmanager
def _users_code() -> Iterator[None]:
    try:
        yield
    except ExpstoreError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise WorkerError(
            f"the policy or the env failed with {type(error).__name__}: {error} "
            f"(in {place.filename}, line {place.lineno})"
        ) from error


def _load(name: str) -> Any:
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ArgumentError(
            f"cannot load the policy {name!r} ({error}); give it as module:attribute"
        ) from error
