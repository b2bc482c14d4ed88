"""What a notebook shows for a store or a dataset."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

_LISTED = 40


def as_html(kind: str, info: Mapping[str, Any]) -> str:
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in info["outcomes"].items())
    returns = (
        f"{name} {value:.6g}" for name, value in info["returns"].items() if value is not None
    )
    columns = (f"{name}: {c['dtype']}{c['shape'] or ''}" for name, c in info["columns"].items())
    facts = {
        "steps": f"{info['steps']:,}",
        "episodes": f"{info['episodes']:,}" + (f" ({outcomes})" if outcomes else ""),
        "returns": _listed(returns),
        "columns": _listed(columns),
        **{name: _listed(info[name]) for name in ("envs", "tags", "evaluations", "runs")},
    }
    rows = (
        f'<tr><th>{name}</th><td style="text-align:left">{escape(text)}</td></tr>'
        for name, text in facts.items()
        if text
    )
    title = f"<b>{kind}</b> <code>{escape(info['store'])}</code> at version {info['version']}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{"".join(rows)}</table></div>'


def _listed(items: Iterable[str]) -> str:
    texts = list(items)
    return ", ".join(texts[:_LISTED]) + (", …" if texts[_LISTED:] else "")
