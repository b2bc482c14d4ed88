"""A summary of a dataset, as data and as a notebook shows it. Importing this loads Polars."""

import copy
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from expstore.dataset.queries.tables import episodes_frame
from expstore.dataset.view import View
from expstore.errors import UnsupportedError
from expstore.schema.arrays import VARIABLE
from expstore.schema.card import Card
from expstore.schema.columns import Column
from expstore.schema.episodes import tags_among
from expstore.schema.kinds.table import dtype_name
from expstore.storage.log.state import State
from expstore.storage.runs.run_log import RunLog
from expstore.support.notices import warn

_MOST_LISTED = 40
_MOST_CHARACTERS = 1000


def summary(view: View) -> dict[str, Any]:
    """What `Dataset.info` returns."""
    table = episodes_frame(view.episodes).collect()
    returns = table["episode_return"]
    return {
        "store": view.log.folder.uri,
        "version": view.state.version,
        "steps": view.selection.rows,
        "episodes": len(table),
        "outcomes": dict(sorted(table["outcome"].value_counts().rows())),
        "returns": {"mean": returns.mean(), "min": returns.min(), "max": returns.max()},
        "shards": len(view.selection.shards),
        "bytes": sum(shard.size for shard in view.selection.shards),
        "envs": sorted(table["env_id"].drop_nulls().unique()),
        "tags": tags_among(view.episodes.column_names),
        "evaluations": {name: e.shown.is_complete for name, e in view.state.evaluations.items()},
        "runs": _run_names(view.state),
        "columns": {name: _described(column) for name, column in view.selection.schema.items()},
        "card": copy.deepcopy(view.state.card),
    }


def _described(column: Column) -> dict[str, Any]:
    described = {"dtype": dtype_name(column.dtype), "shape": list(column.shape)}
    return described | {"codec": str(column.codec)} if column.codec else described


def _run_names(state: State) -> list[str]:
    """The log names the imported runs. The others are found only by listing their folder."""
    names = {run for file in state.imported_metrics for run in file.runs}
    try:
        names |= {run.name for run in RunLog.all(state.log.folder, state.log.timeout)}
    except UnsupportedError as error:
        warn(f"any runs are left out, since {error}")
    return sorted(names)


def as_html(kind: str, info: Mapping[str, Any]) -> str:
    """A summary as a table, under the name of its class, `kind`."""
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in info["outcomes"].items())
    returns = (
        f"{name} {value:.6g}" for name, value in info["returns"].items() if value is not None
    )
    columns = (f"{name}: {column_text(column)}" for name, column in info["columns"].items())
    facts = {
        "steps": f"{info['steps']:,}",
        "episodes": f"{info['episodes']:,}" + (f" ({outcomes})" if outcomes else ""),
        "returns": _listed(returns),
        "columns": _listed(columns),
        **{name: _listed(info[name]) for name in ("envs", "tags", "evaluations", "runs")},
    }
    card = [(label, _cut(text)) for label, text in Card.of(info["card"]).in_words()]
    rows = (
        f'<tr><th>{escape(name)}</th><td style="text-align:left">{escape(text)}</td></tr>'
        for name, text in (*facts.items(), *card[:_MOST_LISTED])
        if text
    )
    title = f"<b>{kind}</b> <code>{escape(info['store'])}</code> at version {info['version']}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{"".join(rows)}</table></div>'


def column_text(column: Mapping[str, Any]) -> str:
    """One of a summary's `columns` in a few words."""
    shape = str(column["shape"] or "").replace(str(VARIABLE), "*")
    codec = f" as {column['codec']}" if "codec" in column else ""
    return f"{column['dtype']}{shape}{codec}"


def _cut(text: str) -> str:
    return text[:_MOST_CHARACTERS] + ("…" if text[_MOST_CHARACTERS:] else "")


def _listed(items: Iterable[str]) -> str:
    texts = list(items)
    return ", ".join(texts[:_MOST_LISTED]) + (", …" if texts[_MOST_LISTED:] else "")
