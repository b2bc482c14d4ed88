"""`expstore.report`.

Each section of the page is a generator of exhibits. It also appends to `left_out` a sentence for
whatever it does not show, and the page ends with those.
"""

import warnings
from collections.abc import Iterator
from importlib.resources import files

import numpy as np
import polars as pl

from expstore.analysis import charts
from expstore.analysis.audit.auditing import audit, audit_small_columns
from expstore.analysis.audit.findings import Findings, in_order
from expstore.analysis.charts import MOST_LINES
from expstore.analysis.report.distributions import distributions
from expstore.analysis.report.examples import examples
from expstore.analysis.report.exhibits import Exhibit
from expstore.analysis.sample import is_large, sample_of
from expstore.analysis.stats.statistics import aggregate
from expstore.dataset.dataset import Dataset, frozen, view_of
from expstore.dataset.queries import tables
from expstore.dataset.summary import column_text
from expstore.errors import ExpstoreWarning, UnsupportedError, require
from expstore.schema.card import Card
from expstore.storage.folders.locations import Location
from expstore.store import as_dataset
from expstore.support.notices import listed

_MOST_TAGS = 4
_MOST_TAG_VALUES = 16
_MOST_ENVS = 4
_MOST_EVALUATIONS = 24
_MOST_METRICS = 12
_FINDINGS_PER_CHECK = 5
# A chart resamples about this many scores in all, which bounds the time that its intervals take.
_RESAMPLED = 5 * 10**7
# Large columns are audited in a sample of about this many bytes, once decoded.
_AUDITED_BYTES = 2**30


def report(dataset: Dataset | Location) -> str:
    """Describe a dataset in one HTML page, which needs no network and runs no script.

    Distributions and findings come from a sample of a large dataset, and the page says so. It
    ends with a list of whatever else it leaves out or cannot draw.

    Args:
        dataset: A store, a selection of one, or a store's URI.

    Returns:
        The text of the page.

    Raises:
        MissingExtraError: The `report` extra is not installed.
    """
    jinja = require("jinja2", extra="report")
    dataset = frozen(as_dataset(dataset))
    info = dataset.info()
    episodes = dataset.episodes().collect()
    # Pictures would leave room for only a few steps, so small columns get a sample of their own.
    columns = dataset.schema.readable.values()
    sample = sample_of(dataset, [column for column in columns if not is_large(column)])
    scope = _scope(sample, dataset)
    smaller_sample = sample_of(sample, columns, _AUDITED_BYTES)
    scope_of_large = None if len(smaller_sample) == len(sample) else _scope(smaller_sample, dataset)
    findings = _findings(sample, smaller_sample)
    first_findings = findings.group_by("check", maintain_order=True).head(_FINDINGS_PER_CHECK)
    left_out: list[str] = []
    sections = {
        "Returns and lengths": _returns(episodes, info["tags"], left_out),
        "Episodes": examples(dataset, episodes, left_out),
        "Actions and observations": distributions(dataset, sample, scope, left_out),
        "Evaluations": _evaluations(tables.evals_frame(view_of(dataset).state), left_out),
        "Metrics": _metrics(_readable_metrics(dataset, left_out), left_out),
    }
    text = files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja.Template(text, autoescape=True, undefined=jinja.StrictUndefined)
    page: str = template.render(
        info=info,
        card=Card.of(info["card"]).in_words(),
        column_text=column_text,
        name=info["store"].rpartition("/")[2],
        sections={title: shown for title, section in sections.items() if (shown := list(section))},
        left_out=left_out,
        scope=scope,
        scope_of_large=scope_of_large,
        counts=findings["check"].value_counts().sort("check").rows(),
        findings=first_findings.to_dicts(),
    )
    return page


def _scope(sample: Dataset, dataset: Dataset) -> str:
    return "all steps" if len(sample) == len(dataset) else f"a sample of {len(sample):,} steps"


def _findings(sample: Dataset, smaller_sample: Dataset) -> pl.DataFrame:
    """What is found in the small columns of a sample, and in the rest for a part of that sample."""
    if not len(sample):
        return Findings().table()
    found = audit(smaller_sample)
    if len(smaller_sample) == len(sample):
        return found
    # In a few episodes, a small column may be constant that is not so in more.
    small = [name for name, column in sample.schema.readable.items() if not is_large(column)]
    of_large = found.remove(pl.col("column").is_in(small))
    return in_order(pl.concat([audit_small_columns(sample), of_large]))


def _returns(episodes: pl.DataFrame, tags: list[str], left_out: list[str]) -> Iterator[Exhibit]:
    finished = episodes.filter(pl.col("outcome") != "unfinished")
    if unfinished := len(episodes) - len(finished):
        left_out.append(
            f"Unfinished episodes, {unfinished:,} of {len(episodes):,}, are not among the returns "
            "and lengths, since they have no terminated or truncated step. episodes() has their "
            "partial_return."
        )
    if finished.is_empty():
        return
    scored = finished.filter(pl.col("episode_return").is_finite())
    # Demonstrations often have no rewards at all, and then no return is missed.
    has_returns = finished["episode_return"].is_not_null().any()
    if has_returns and (unscored := len(finished) - len(scored)):
        left_out.append(
            f"Returns that are missing, NaN or infinite, {unscored:,} of {len(finished):,}, cannot "
            "be drawn. episodes() has them."
        )
    columns = {n: finished[f"episode_{n}"].drop_nulls().to_numpy() for n in ("return", "length")}
    columns = {name: values for name, values in columns.items() if charts.has_points(values)}
    if not columns:
        return
    caption = f"All {len(finished):,} finished episodes."
    yield Exhibit.of_figure(charts.histograms(columns, 2, 1.9), caption)
    if "return" in columns and scored["episode_return"].n_unique() > 1:
        caption = "The mean of neighbouring episodes, and their 10th to 90th percentile."
        yield Exhibit.of_figure(charts.returns_over_time(finished), caption)
    measures = [name for name, values in columns.items() if len(np.unique(values)) > 1]
    if not measures:
        return
    varying = [tag for tag in (*tags, "env_id") if finished[tag].n_unique() > 1]
    drawn = [tag for tag in varying if finished[tag].n_unique() <= _MOST_TAG_VALUES][:_MOST_TAGS]
    if others := [tag for tag in varying if tag not in drawn]:
        left_out.append(
            f"Returns by {listed(others)}: there is room for {_MOST_TAGS} tags of up to "
            f"{_MOST_TAG_VALUES} values. Group episodes() by them."
        )
    for tag in drawn:
        caption = "Quartiles, with whiskers to the 5th and 95th percentile; episodes in brackets."
        # The tag gets a plain name, since Polars would take one like "*" for a pattern.
        shown = finished.select("episode_return", "episode_length", tag=finished[tag])
        yield Exhibit.of_figure(charts.by_tag(shown, tag, measures), caption)


def _finite_rows(rows: pl.DataFrame, column: str, what: str, left_out: list[str]) -> pl.DataFrame:
    """The rows that can be drawn. The others are counted in `left_out`, described as `what`."""
    is_finite = pl.col(column).is_finite()
    if len(others := rows.remove(is_finite)):
        names = listed(others["name"].unique().sort())
        left_out.append(f"{what}, {len(others):,} of {len(rows):,}, in {names}.")
    return rows.filter(is_finite)


def _evaluations(evals: pl.LazyFrame, left_out: list[str]) -> Iterator[Exhibit]:
    results = evals.select("name", "index", "env_id", "episode_return").collect()
    what = "Episodes of evals() with no finite return"
    rows = _finite_rows(results, "episode_return", what, left_out)
    # Returns compare only within an env.
    groups = rows.sort("env_id", "name").partition_by("env_id")
    for group in groups[:_MOST_ENVS]:
        means = group.group_by("name").agg(pl.col("episode_return").mean())
        best = means.sort("episode_return", "name", descending=True)["name"][:_MOST_EVALUATIONS]
        shown = group.filter(pl.col("name").is_in(best.implode()))
        reps = int(np.clip(_RESAMPLED // len(shown), 100, 2000))
        # `aggregate` warns of an evaluation of one episode, which here simply has no interval.
        with warnings.catch_warnings(action="ignore", category=ExpstoreWarning):
            estimates = aggregate(
                shown, score="episode_return", task=None, run="index", by="name", reps=reps
            )
        order = pl.col("name").cast(pl.Enum(best))
        env = group["env_id"][0] or "an unknown env"
        caption = f"Returns on {env}, with 95% bootstrap intervals over episodes."
        if len(means) > len(best):
            caption += f" The best {len(best)} of {len(means):,} evaluations."
        if len(groups) > _MOST_ENVS:
            caption += f" One of {len(groups):,} envs; 'expstore compare' covers them all."
        yield Exhibit.of_figure(charts.intervals(estimates.sort(order)), caption)


def _readable_metrics(dataset: Dataset, left_out: list[str]) -> pl.LazyFrame:
    try:
        return tables.metrics_frame(view_of(dataset).state)
    except UnsupportedError as error:
        left_out.append(f"Any runs and their metrics, since {error}.")
        return tables.imported_metrics_frame(view_of(dataset).state)


def _metrics(metrics: pl.LazyFrame, left_out: list[str]) -> Iterator[Exhibit]:
    what = "Values of metrics() that are arrays, NaN or infinite"
    rows = _finite_rows(metrics.drop("values").collect(), "value", what, left_out)
    is_score = pl.col("name").str.contains("(?i)return|reward|loss|score|success")
    names = rows.group_by("group", "name").agg(varies=pl.col("value").n_unique() > 1)
    chosen = names.sort(~pl.col("varies"), ~is_score, "group", "name").head(_MOST_METRICS)
    frames = [rows.filter(group=group, name=name) for group, name, _ in chosen.rows()]
    if frames:
        cut = f" {len(frames)} of {len(names):,} metrics." if len(names) > len(frames) else ""
        if (runs := pl.concat(frames)["run"].n_unique()) > MOST_LINES:
            cut += f" At most {MOST_LINES} of the {runs:,} runs in each; metrics() has them all."
        yield Exhibit.of_figure(charts.curves(frames), f"Neighbouring values are averaged.{cut}")
