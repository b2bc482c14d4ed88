"""`expstore info --watch`."""

import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import itemgetter
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from expstore.analysis.activity import RATE_WINDOW, Activity
from expstore.cli.output import complain, counted, printable
from expstore.dataset.dataset import view_of
from expstore.errors import StorageError, StoreNotFoundError
from expstore.store import Store
from expstore.support.strict_json import to_json

Summary = dict[str, Any]

_ADVICE = "writers commit about once a minute; collect's --max-seconds makes it sooner"


def follow(
    open_store: Callable[[], Store], where: str | None, interval: float, as_json: bool
) -> None:
    """Show a store until a signal comes: in place on a terminal, or else a line a change."""
    console = Console()
    can_redraw = console.is_terminal and not console.is_dumb_terminal
    while True:
        store = _once_it_exists(open_store, interval)
        summaries = _summaries(store, where, interval)
        if can_redraw and not as_json:
            _redraw(summaries, console)
        else:
            _print_changes(summaries, to_json if as_json else _as_line)
        complain("note", f"{store.uri} was removed or replaced")


def _redraw(summaries: Iterator[Summary], console: Console) -> None:
    with Live(console=console, auto_refresh=False) as live:
        for summary in summaries:
            live.update(_as_screen(summary), refresh=True)


def _print_changes(summaries: Iterator[Summary], as_text: Callable[[Summary], str]) -> None:
    for _, alike in groupby(summaries, itemgetter("steps", "episodes")):
        print(as_text(next(alike)), flush=True)


def _once_it_exists(open_store: Callable[[], Store], interval: float) -> Store:
    has_complained = False
    while True:
        try:
            return open_store()
        except StoreNotFoundError as error:
            if not has_complained:
                complain("waiting", error)
                has_complained = True
        time.sleep(interval)


def _summaries(store: Store, where: str | None, interval: float) -> Iterator[Summary]:
    """Yield a summary at each look, until the store is removed or replaced to begin again."""
    activity = Activity()
    log = view_of(store).log
    try:
        while True:
            version = store.version
            dataset = store if where is None else store.where(where)
            summary = activity.summary(view_of(dataset))
            while store.version == version:
                yield summary
                time.sleep(interval)
                log.check_not_replaced()
                store.refresh()
    except StorageError:
        if not log.found_replaced_at:
            raise


def _as_screen(summary: Summary) -> Text:
    age = datetime.now(UTC) - summary["committed_at"]
    lines = {
        "store": printable(summary["store"]),
        "version": f"{summary['version']:,}, committed {_duration(age)} ago",
        "steps": f"{summary['steps']:,}",
        "episodes": f"{summary['episodes']:,}",
        "rate": _rate(summary),
        "returns": _returns(summary),
        "note": "" if summary["episodes"] else _ADVICE,
    }
    return Text("\n".join(f"{label:<10}{text}" for label, text in lines.items() if text))


def _as_line(summary: Summary) -> str:
    parts = [
        f"{summary['committed_at'].astimezone():%Y-%m-%d %H:%M:%S}",
        counted(summary["steps"], "step"),
        counted(summary["episodes"], "episode"),
        _rate(summary),
        (returns := _returns(summary)) and f"returns: {returns}",
    ]
    return "  ".join(part for part in parts if part)


def _rate(summary: Summary) -> str:
    rate = summary["steps_per_second"]
    if rate is None or datetime.now(UTC) - summary["committed_at"] > RATE_WINDOW:
        return ""
    return f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s"


def _returns(summary: Summary) -> str:
    returns = summary["recent_returns"]
    if not returns["count"]:
        return ""
    numbers = ", ".join(f"{name} {returns[name]:.6g}" for name in ("mean", "min", "max"))
    return f"{numbers} in the last {counted(returns['count'], 'episode')}"


def _duration(age: timedelta) -> str:
    seconds = max(0, age.total_seconds())
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:,.0f} {unit}"
    return f"{seconds:.0f} s"
