"""`expstore compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import expstore
from expstore.cli import arguments
from expstore.cli.output import complain, print_frame, print_json, say
from expstore.errors import ArgumentError
from expstore.support.notices import listed

if TYPE_CHECKING:
    import polars as pl


def compare(
    store: arguments.StoreUri,
    by: Annotated[
        list[str] | None,
        typer.Option(help="The column whose values are compared; by default name. Repeatable."),
    ] = None,
    score: Annotated[
        str, typer.Option(help="The column of the evals table that has the score.")
    ] = "episode_return",
    task: Annotated[
        str | None, typer.Option(help="The task's column; by default env_id, if all rows have one.")
    ] = None,
    run: Annotated[
        str,
        typer.Option(
            help="The column that tells runs apart, such as a tag with the training seed."
        ),
    ] = "index",
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="Only these rows of the evals table.")
    ] = None,
    reference: Annotated[
        Path | None,
        typer.Option(
            metavar="CSV",
            help="Normalise by this file. Under a header, each row has a task and the scores that "
            "count as 0 and as 1. By default the card's reference is used.",
        ),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Ignore the card's reference.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Add performance profiles.")] = False,
    reps: Annotated[
        int, typer.Option(help="How many times the bootstrap resamples the runs.")
    ] = 2000,
    seed: Annotated[int, typer.Option(help="The bootstrap's seed.")] = 0,
    version: arguments.AtVersion = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Compare evaluations, with 95% intervals.

    It prints each evaluation's mean, median, interquartile mean (IQM) and optimality gap, and how
    likely one is to improve on another. 'expstore eval' makes the evaluations.
    """
    from expstore.analysis.stats.reference_file import read_reference

    if raw and reference:
        raise ArgumentError("--raw asks for no reference, so give either it or --reference")
    opened = arguments.existing_store(store, storage_option, version=version)
    rows = opened.sql(f"SELECT * FROM evals WHERE {where}") if where else opened.evals().collect()
    if rows.is_empty():
        raise ArgumentError(f"{opened.uri} has no such evaluations; 'expstore eval' makes one")
    names = rows["name"].unique().sort()
    is_complete = opened.info()["evaluations"]
    if unfinished := [name for name in names if not is_complete[name]]:
        complain("warning", f"these evaluations are unfinished, so resume them first: {unfinished}")
    groups = by or ["name"]
    if task is None and not rows["env_id"].has_nulls() and "env_id" not in groups:
        task = "env_id"
    common: dict[str, Any] = {"score": score, "task": task, "run": run, "reps": reps, "seed": seed}
    ranges = None
    if reference:
        by_text = read_reference(reference)
        # The file's tasks are text, and the column's may be numbers.
        tasks: Any = rows[task].unique() if task and task in rows.columns else []
        ranges = {name: by_text[str(name)] for name in tasks if str(name) in by_text}
    # The card's scores are returns in envs, and say nothing of another score or task.
    elif not raw and (score, task) == ("episode_return", "env_id"):
        ranges = _ranges_in_card(opened.card, rows["env_id"])
    is_by_card = ranges is not None and not reference

    tables = {"aggregate": expstore.aggregate(rows, by=groups, reference=ranges, **common)}
    if len(groups) == 1 and rows[groups[0]].n_unique() > 1:
        tables["improvement"] = expstore.probability_of_improvement(rows, by=groups[0], **common)
    if profile:
        tables["profile"] = expstore.performance_profile(
            rows, by=groups, reference=ranges, **common
        )
    if as_json:
        print_json(tables | ({"card_reference": ranges} if is_by_card else {}))
        return
    if is_by_card:
        say("Returns are normalised by the card's reference; --raw leaves them as they are.")
        say()
    scored = score if ranges is None else f"Normalised {score}"
    titles = {
        "aggregate": f"{scored}, with 95% intervals over {run}",
        "improvement": "Probability of improvement",
        "profile": "Share of runs above each threshold",
    }
    for number, (kind, table) in enumerate(tables.items()):
        if number:
            say()
        say(titles[kind], "bold")
        print_frame(table)


def _ranges_in_card(values: dict[str, Any], env_ids: "pl.Series") -> dict[Any, Any] | None:
    """The card's reference for these envs, or None unless it has them all."""
    from expstore.schema.card import Card

    if "reference" not in values:
        return None
    reference = Card.of(values).reference
    envs = env_ids.drop_nulls().unique().sort()
    if missing := [env for env in envs if env not in reference]:
        reason = f"the card's reference has no [low, high] for {listed(missing)}"
        complain("warning", f"returns are not normalised, since {reason}")
        return None
    return {env: reference[env] for env in envs}
