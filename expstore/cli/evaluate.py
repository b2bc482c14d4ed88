"""`expstore eval`."""

from typing import Annotated

import typer

import expstore
from expstore.cli import arguments
from expstore.cli.output import print_frame, print_json, progress_bar
from expstore.cli.users_code import load_attribute, load_env, running_users_code


def evaluate(
    env: arguments.EnvId,
    store: arguments.StoreUri,
    name: Annotated[str, typer.Option(help="The evaluation's name in the evals table.")],
    episodes: Annotated[int, typer.Option(help="How many episodes to run.")],
    policy: arguments.PolicyName = None,
    start: Annotated[int, typer.Option(help="The index of the first episode.")] = 0,
    horizon: Annotated[int | None, typer.Option(help="Truncate after this many steps.")] = None,
    reset_options: Annotated[
        str | None,
        typer.Option(metavar="MODULE:ATTRIBUTE", help="A function from an index to reset options."),
    ] = None,
    workers: arguments.Workers = 1,
    engine: arguments.Engine = "local",
    num_envs: arguments.NumEnvs = None,
    tag: arguments.Tags = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an evaluation of this name, once done.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Run only the missing indices.")] = False,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Evaluate a policy, and print a summary.

    Each episode becomes a row of the store's evals table. The episodes are numbered from --start,
    and that index is the seed of each, so that every policy meets the same starts.
    """
    with running_users_code(), progress_bar("episodes", episodes) as advance:
        rows = expstore.evaluate(
            load_attribute("policy", policy),
            load_env(env),
            arguments.store_to_write(store, storage_option),
            name=name,
            episodes=episodes,
            start=start,
            horizon=horizon,
            reset_options=load_attribute("reset options", reset_options),
            num_envs=num_envs,
            workers=workers,
            overwrite=overwrite,
            resume=resume,
            tags=arguments.tags_of(tag),
            progress=advance,
            **arguments.given(engine=engine),
        )
    summary = expstore.summarize(rows)
    if as_json:
        print_json(summary.row(0, named=True))
    else:
        print_frame(summary)
