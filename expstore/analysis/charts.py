"""Figures. Each is drawn from a summary, so its size does not grow with the data."""

import io
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from expstore.analysis.labels import shortened, wrapped
from expstore.errors import require
from expstore.schema.arrays import Array

_INK = "#39414d"
_BLUE = "#2b6cb0"
_PALE_BLUE = "#bcd3ee"
_STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "expstore",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    # Longer numbers would run into each other, so they get a common factor.
    "axes.formatter.limits": (-3, 5),
    "date.converter": "concise",
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
_WIDTH_INCHES = 10.5
_TITLE_POINTS = 10
# The labels of a panel's vertical axis, and the gap to the next panel, take about this much.
_MARGIN_INCHES = 0.75
_ROW_LABEL_INCHES = 2.6
_AXIS_LABEL_INCHES = 0.4
_LEGEND_ROW_INCHES = 0.2
_LEGEND_HANDLE_INCHES = 0.25
_MOST_POINTS = 200
MOST_LINES = 8  # In one panel.
# Larger values are not drawn, since the arithmetic of an axis would overflow.
_HUGE = 1e300


@contextmanager
def _styled() -> Iterator[None]:
    with require("matplotlib", extra="report").rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, with fonts that matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def _grid(panels: int, across: int, height: float) -> tuple[Any, list[Any]]:
    """A figure and its panels, in rows of `across` panels that are `height` inches high."""
    down = max(1, -(-panels // across))
    figures = require("matplotlib.figure", extra="report")
    figure = figures.Figure((_WIDTH_INCHES, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, number + 1) for number in range(panels)]


@cache
def _inches_of_character(character: str) -> float:
    # The browser has fonts for these scripts, which matplotlib lacks.
    if unicodedata.east_asian_width(character) in "WF":
        return 1.25 * _TITLE_POINTS / 72
    font = require("matplotlib.font_manager", extra="report").FontProperties(size=_TITLE_POINTS)
    measure = require("matplotlib.textpath", extra="report").text_to_path
    # Between two bars, a character takes its whole advance, and not only its ink.
    wide, narrow = (
        measure.get_text_width_height_descent(f"|{text}|", font, False)[0]
        for text in (character, "")
    )
    return float(wide - narrow) / 72


def _inches(text: str) -> float:
    """The width of a title. Other text is smaller."""
    return sum(map(_inches_of_character, text))


def _title(text: str, across: int) -> str:
    """A title that stays above its own panel, in a row of `across` panels."""
    return wrapped(text, _WIDTH_INCHES / across - _MARGIN_INCHES, _inches)


def _row_label(value: object) -> str:
    return shortened(value, _ROW_LABEL_INCHES, _inches)


def _space_ticks(axes: Any, across: int) -> None:
    """Keep the numbers under a panel apart. Each can be seven characters long."""
    low, high = axes.get_xlim()
    are_short = high - low >= 1 and max(abs(low), abs(high)) < 1000
    axes.locator_params("x", nbins=(20 if are_short else 12) // across)


def has_points(values: Array) -> bool:
    """Whether a chart of these numbers would show anything."""
    return bool((np.abs(values.astype(np.float64)) < _HUGE).any())


def encoded(figure: Any, format: str) -> bytes:
    """The figure as a file in this format. An SVG has no date, so that it is reproducible."""
    file = io.BytesIO()
    with _styled():
        figure.savefig(file, format=format, metadata={"Date": None} if format == "svg" else None)
    return file.getvalue()


def _finite(name: str) -> pl.Expr:
    values = pl.col(name).cast(pl.Float64)
    return pl.when(values.abs() < _HUGE).then(values)


@_styled()
def histograms(columns: Mapping[str, Array], across: int = 4, height: float = 1.5) -> Any:
    """A panel for each column. A narrow range of whole numbers gets a bar for each."""
    figure, panels = _grid(len(columns), across, height)
    for axes, (name, given) in zip(panels, columns.items(), strict=True):
        values = given.astype(np.float64)
        values = values[np.abs(values) < _HUGE]
        low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
        if high - low <= 60 and abs(low) < 1e9 and (values % 1 == 0).all():
            axes.bar(*np.unique(values, return_counts=True), color=_BLUE)
            axes.locator_params("x", integer=True, min_n_ticks=1)
            if low == high:
                # A lone bar would fill the panel.
                axes.set_xlim(low - 3, high + 3)
        else:
            margin = 1e-6 * max(abs(low), abs(high), 1e-30)
            edges = np.linspace(low - margin, high + margin, 51)
            axes.stairs(np.histogram(values, edges)[0], edges, fill=True, color=_BLUE)
        axes.set(title=_title(name, across), yticks=[])
        _space_ticks(axes, across)
        axes.spines["left"].set_visible(False)
    return figure


@_styled()
def by_tag(episodes: pl.DataFrame, title: str, measures: list[str]) -> Any:
    """Box plots of "return", "length" or both, for each value of the column `tag`."""
    groups = episodes.sort("tag").partition_by("tag")
    figure, panels = _grid(len(measures), 2, 0.9 + 0.3 * len(groups))
    shares = {"whislo": 0.05, "q1": 0.25, "med": 0.5, "q3": 0.75, "whishi": 0.95}
    colours = {
        "patch_artist": True,
        "boxprops": {"facecolor": _PALE_BLUE},
        "medianprops": {"color": _BLUE, "lw": 2},
    }
    for axes, name in zip(panels, measures, strict=True):
        values = _finite(f"episode_{name}")
        summary = {key: values.quantile(q, "linear").fill_null(np.nan) for key, q in shares.items()}
        boxes = [
            group.select(**summary).row(0, named=True)
            | {"label": f"{_row_label(group['tag'][0])} ({len(group):,})"}
            for group in groups
        ]
        axes.bxp(boxes, orientation="horizontal", showfliers=False, widths=0.6, **colours)
        axes.set(title=_title(f"{name} by {title}", across=3))
        _space_ticks(axes, across=3)
        axes.invert_yaxis()
    for axes in panels[1:]:
        axes.set_yticks([])
    return figure


def _binned(frame: pl.DataFrame, x: str, y: str, points: int = _MOST_POINTS) -> pl.DataFrame:
    """A curve of at most so many points. Each has a bin's mean `y`, with `low` and `high`."""
    rows = frame.select(x=x, y=_finite(y)).drop_nulls().sort("x")
    bin_number = pl.int_range(pl.len(), dtype=pl.Int64).alias("bin") * points // pl.len()
    values = pl.col("y")
    return rows.group_by(bin_number, maintain_order=True).agg(
        pl.col("x").last(), values.mean(), low=values.quantile(0.1), high=values.quantile(0.9)
    )


@_styled()
def returns_over_time(episodes: pl.DataFrame) -> Any:
    figure, [axes] = _grid(1, 1, 2.4)
    finished = episodes.drop_nulls("episode_return").with_row_index("_number")
    # Of episodes that run side by side the short ones end first, so their ends would mislead.
    is_timed = not finished["started_at"].has_nulls()
    points = int(np.clip(len(finished) // 10, 20, _MOST_POINTS))
    curve = _binned(finished, "started_at" if is_timed else "_number", "episode_return", points)
    x = curve["x"].to_numpy()
    axes.fill_between(x, curve["low"], curve["high"], color=_BLUE, alpha=0.2, lw=0)
    axes.plot(x, curve["y"], color=_BLUE, marker="." if len(curve) < 30 else None)
    axes.set(
        ylabel="return", xlabel="start of the episode (UTC)" if is_timed else "episode, in order"
    )
    return figure


@_styled()
def intervals(estimates: pl.DataFrame) -> Any:
    """Two metrics with their intervals, from the result of `aggregate(..., by="name")`."""
    metrics = {"iqm": "interquartile mean", "mean": "mean"}
    figure, panels = _grid(2, 2, 0.8 + 0.28 * estimates["name"].n_unique())
    for axes, (metric, title) in zip(panels, metrics.items(), strict=True):
        rows = estimates.filter(metric=metric)
        places = np.arange(len(rows))
        axes.hlines(places, rows["low"], rows["high"], color=_PALE_BLUE, lw=8)
        axes.plot(rows["value"], places, "|", color=_BLUE, ms=12, mew=2)
        axes.set_yticks(places, list(map(_row_label, rows["name"])))
        axes.set(title=title, ylim=(len(rows) - 0.5, -0.5))
        _space_ticks(axes, across=3)
    panels[1].set_yticks([])
    return figure


@_styled()
def curves(metrics: Sequence[pl.DataFrame]) -> Any:
    """A panel for each frame of one metric's rows, with a line for each of its first runs."""
    figure, panels = _grid(len(metrics), 3, 2.0)
    colours: dict[str, str] = {}
    lines = {}
    for axes, rows in zip(panels, metrics, strict=True):
        x = "time" if rows["step"].has_nulls() else "step"
        for run in rows.partition_by("run")[:MOST_LINES]:
            name = run["run"][0]
            curve = _binned(run, x, "value")
            colour = colours.setdefault(name, f"C{len(colours)}")
            marker = "." if len(curve) < 15 else None
            [lines[name]] = axes.plot(curve["x"].to_numpy(), curve["y"], colour, marker=marker)
        axes.set(title=_title(f"{rows['group'][0]}/{rows['name'][0]}", across=3), xlabel=x)
        if x == "step":
            _space_ticks(axes, across=3)
        else:
            dates = require("matplotlib.dates", extra="report")
            axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=5))
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    shown = list(lines)[:MOST_LINES]
    names = [shortened(name, _WIDTH_INCHES / 4 - _MARGIN_INCHES, _inches) for name in shown]
    figure.legend([lines[name] for name in shown], names, loc="outside upper left", ncols=4)
    return figure


@_styled()
def over_steps(t: Array, columns: Mapping[str, Array], names: Mapping[str, list[str]]) -> Any:
    """A panel for each column of an episode, with a line for each of its first elements.

    A column that has `names` for its elements gets a legend of its own, below its panel.
    """
    across = min(len(columns), 3)
    most_names = max(len(names[name][:MOST_LINES]) for name in columns)
    figure, panels = _grid(len(columns), across, 2.3 + _LEGEND_ROW_INCHES * most_names)
    stride = len(t) // 1000 + 1
    most_lines: list[Any] = []
    for axes, (name, given) in zip(panels, columns.items(), strict=True):
        values = given.reshape(len(t), -1)[::stride, :MOST_LINES].astype(np.float64)
        style = "default" if given.dtype.kind == "f" else "steps-post"
        drawable = np.where(np.abs(values) < _HUGE, values, np.nan)
        marker = "." if len(t) < 3 else None
        lines = axes.plot(t[::stride], drawable, lw=1, drawstyle=style, marker=marker)
        if names[name]:
            _name_lines(axes, lines, names[name], across)
        else:
            most_lines = max(most_lines, lines, key=len)
        cut = f" (first {MOST_LINES})" if given[0].size > MOST_LINES else ""
        axes.set(title=_title(name + cut, across), xlabel="t")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        _space_ticks(axes, across)
    # An element has the same colour in every panel, so one legend serves all and hides no line.
    if len(most_lines) > 1:
        labels = [f"element {number}" for number in range(len(most_lines))]
        figure.legend(
            most_lines, labels, loc="outside upper left", ncols=MOST_LINES, handlelength=1
        )
    return figure


def _name_lines(axes: Any, lines: list[Any], names: list[str], across: int) -> None:
    """Put a legend below a panel, and below the label of its axis."""
    room = _WIDTH_INCHES / across - _MARGIN_INCHES - _LEGEND_HANDLE_INCHES
    labels = [shortened(name, room, _inches) for name in names[: len(lines)]]
    transforms = require("matplotlib.transforms", extra="report")
    down = transforms.ScaledTranslation(0, -_AXIS_LABEL_INCHES, axes.figure.dpi_scale_trans)
    place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": axes.transAxes + down}
    axes.legend(lines, labels, handlelength=1, borderaxespad=0, **place)
