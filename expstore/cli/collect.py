"""`expstore collect`."""

import time
from typing import Annotated, Any

import typer

import expstore
from expstore.cli.arguments import (
    AsJson,
    Engine,
    NumEnvs,
    PolicyName,
    StorageOptions,
    StoreUri,
    Tags,
    Workers,
    store_to_write,
    tags_of,
)
from expstore.cli.output import counted, progress_bar, say
from expstore.cli.users_code import load, users_code
from expstore.errors import ArgumentError
from expstore.support.strict_json import to_json


def collect(
    env: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, such as CartPole-v1.")],
    store: StoreUri,
    steps: Annotated[int | None, typer.Option(help="Collect exactly this many steps.")] = None,
    episodes: Annotated[int | None, typer.Option(help="Or this many whole episodes.")] = None,
    policy: PolicyName = None,
    workers: Workers = 1,
    engine: Engine = "local",
    num_envs: NumEnvs = None,
    seed: Annotated[int | None, typer.Option(help="Makes the collection reproducible.")] = None,
    tag: Tags = None,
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
    started = time.monotonic()
    unit = "steps" if episodes is None else "episodes"
    with users_code(), progress_bar(unit, steps or episodes) as advance:
        dataset = expstore.collect(
            env,
            store_to_write(store, storage_option),
            policy=load("policy", policy),
            steps=steps,
            episodes=episodes,
            num_envs=num_envs,
            workers=workers,
            engine=engine,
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
