"""`expstore collect`."""

import time
from typing import Annotated, Any

import typer

import expstore
from expstore.cli import arguments
from expstore.cli.output import counted, print_json, progress_bar, say
from expstore.cli.users_code import load_attribute, load_env, running_users_code
from expstore.errors import ArgumentError


def collect(
    env: arguments.EnvId,
    store: arguments.StoreUri,
    steps: Annotated[int | None, typer.Option(help="Collect exactly this many steps.")] = None,
    episodes: Annotated[int | None, typer.Option(help="Collect this many whole episodes.")] = None,
    policy: arguments.PolicyName = None,
    workers: arguments.Workers = 1,
    engine: arguments.Engine = "local",
    num_envs: arguments.NumEnvs = None,
    seed: Annotated[int | None, typer.Option(help="Makes the collection reproducible.")] = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Run only the episodes of this --seed that are missing."),
    ] = False,
    tag: arguments.Tags = None,
    dtype: arguments.Dtypes = None,
    codec: arguments.Codecs = None,
    infos: Annotated[bool, typer.Option("--infos", help="Store each step's info too.")] = False,
    keep_steps: Annotated[
        bool,
        typer.Option(
            "--keep-steps/--stats-only", help="Store the steps, or only a row for each episode."
        ),
    ] = True,
    format: Annotated[
        str, typer.Option(metavar="parquet|jsonl", help="The shards' file format.")
    ] = "parquet",
    max_rows: Annotated[
        int | None, typer.Option(help="Start a new shard after this many rows.")
    ] = None,
    max_bytes: Annotated[
        int | None, typer.Option(help="Start a new shard after about this many bytes.")
    ] = None,
    max_seconds: Annotated[
        float | None, typer.Option(help="Start a new shard after this many seconds.")
    ] = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Record an env's episodes.

    Give either --steps or --episodes. The store is created if needed, and otherwise appended to.
    Ctrl-C keeps what was collected, and --resume finishes a job that had --episodes and --seed.
    """
    if (steps is None) == (episodes is None):
        raise ArgumentError("give either --steps or --episodes, to say how much to collect")
    if resume and (episodes is None or seed is None):
        raise ArgumentError("--resume needs the --episodes and the --seed of the first run")
    limits = arguments.given(max_rows=max_rows, max_bytes=max_bytes, max_seconds=max_seconds)
    started = time.monotonic()
    unit = "steps" if episodes is None else "episodes"
    present = None if resume else 0

    def report(done: int) -> None:
        nonlocal present
        # On resuming, the first report counts the episodes that the store had.
        present = done if present is None else present
        advance(done)

    with running_users_code(), progress_bar(unit, steps or episodes) as advance:
        dataset = expstore.collect(
            load_env(env),
            arguments.store_to_write(store, storage_option),
            policy=load_attribute("policy", policy),
            steps=steps,
            episodes=episodes,
            num_envs=num_envs,
            workers=workers,
            seed=seed,
            keep_steps=keep_steps,
            infos=infos,
            resume=resume,
            progress=report,
            dtypes=dict(arguments.pairs_of("--dtype", dtype)),
            codecs=arguments.codecs_of(codec),
            tags=arguments.tags_of(tag),
            **arguments.given(engine=engine, format=format),
            **limits,
        )
    table = dataset.episodes().collect()
    summary: dict[str, Any] = {
        "store": dataset.uri,
        "version": dataset.version,
        "episodes": len(table),
        "present": present,
        "steps": table["episode_length"].sum(),
        "mean_return": table["episode_return"].mean(),
        "seconds": round(time.monotonic() - started, 3),
    }
    if as_json:
        print_json(summary)
        return
    mean = "" if summary["mean_return"] is None else f"; mean return {summary['mean_return']:.6g}"
    amount = f"{counted(len(table), 'episode')}, {counted(summary['steps'], 'step')}"
    earlier = f"; {present:,} of the episodes were there already" if resume else ""
    say(f"{amount} in {summary['seconds']:.1f} s to {dataset.uri}{earlier}{mean}")
