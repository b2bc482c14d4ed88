"""`expstore eval`."""

from typing import Annotated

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
from expstore.cli.output import print_frame, progress_bar
from expstore.cli.users_code import load, users_code
from expstore.support.strict_json import to_json


def evaluate(
    env: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, such as CartPole-v1.")],
    store: StoreUri,
    name: Annotated[str, typer.Option(help="Of this evaluation, in the evals table.")],
    episodes: Annotated[int, typer.Option(help="How many indices to run.")],
    policy: PolicyName = None,
    start: Annotated[int, typer.Option(help="The first index. Each is its episode's seed.")] = 0,
    horizon: Annotated[int | None, typer.Option(help="Truncate after this many steps.")] = None,
    reset_options: Annotated[
        str | None,
        typer.Option(metavar="MODULE:ATTRIBUTE", help="A function from an index to reset options."),
    ] = None,
    workers: Workers = 1,
    engine: Engine = "local",
    num_envs: NumEnvs = None,
    tag: Tags = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace one of this name, once complete.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Run only the missing indices.")] = False,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate a policy, store a row for each episode, and print a summary."""
    with users_code(), progress_bar("episodes", episodes) as advance:
        rows = expstore.evaluate(
            load("policy", policy),
            env,
            store_to_write(store, storage_option),
            name=name,
            episodes=episodes,
            start=start,
            horizon=horizon,
            reset_options=load("reset options", reset_options),
            num_envs=num_envs,
            workers=workers,
            engine=engine,
            overwrite=overwrite,
            resume=resume,
            tags=tags_of(tag),
            progress=advance,
        )
    summary = expstore.summarize(rows)
    if as_json:
        print(to_json(summary.row(0, named=True)))
    else:
        print_frame(summary)
