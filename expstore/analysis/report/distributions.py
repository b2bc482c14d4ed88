"""The report's histograms of observations, actions and rewards."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from expstore.analysis import charts
from expstore.analysis.cameras import rows_of
from expstore.analysis.report.exhibits import Exhibit
from expstore.analysis.sample import evenly_spaced, is_large, steps_at
from expstore.dataset.dataset import Dataset, view_of
from expstore.dataset.reading.selection import Selection
from expstore.schema.arrays import Array, is_numeric
from expstore.schema.block import Block
from expstore.schema.card import Card
from expstore.schema.columns import Column
from expstore.support.notices import listed

_MOST_PANELS = 24
_MOST_LARGE_COLUMNS = 8
_STEPS_OF_LARGE_COLUMNS = 64
_STEPS_OF_VARIABLE_COLUMNS = 1000
_MOST_POOLED_ELEMENTS = 2**20
_ROOTS = ("obs", "action", "reward")
_NO_DISTRIBUTION = ("episode", "t", "terminated", "truncated")


def distributions(
    dataset: Dataset, sample: Dataset, scope: str, left_out: list[str]
) -> Iterator[Exhibit]:
    """Small columns come from the `sample`, called `scope`, and large ones from a few steps."""
    selection = view_of(dataset).selection
    card = Card.of(dataset.card)
    columns = [c for c in selection.schema.values() if c.path[0] in _ROOTS and is_numeric(c.dtype)]
    small = [column for column in columns if not is_large(column)]
    block = Block.concat([Block(0), *view_of(sample).selection.blocks(small, verify=True)])
    small = [c for c in small if c.name in block.values and charts.has_points(block[c.name])]
    for roots in (("action", "reward"), ("obs",)):
        group = [column for column in small if column.path[0] in roots]
        if panels := dict(islice(_elements(block, group, card), _MOST_PANELS)):
            count = sum(column.size for column in group)
            cut = f" {len(panels)} of {count:,} elements." if count > len(panels) else ""
            yield Exhibit.of_figure(charts.histograms(panels), f"From {scope}.{cut}")

    drawn = {*(column.name for column in small), *_NO_DISTRIBUTION}
    large = [column for column in columns if is_large(column) and not column.is_variable]
    # Tokens and the like are seldom called observations or actions.
    variable = [column for column in selection.schema.values() if column.is_variable]
    for group, steps in ((large, _STEPS_OF_LARGE_COLUMNS), (variable, _STEPS_OF_VARIABLE_COLUMNS)):
        places = evenly_spaced(selection.rows, steps)
        panels = {}
        for column in group[:_MOST_LARGE_COLUMNS]:
            elements, lengths = _pooled(selection, column, places)
            if charts.has_points(elements):
                panels[column.name] = elements
                drawn.add(column.name)
                if column.is_variable:
                    panels[f"length of {column.name}"] = lengths
        if panels:
            caption = f"All elements together, from {len(places):,} evenly spaced steps."
            yield Exhibit.of_figure(charts.histograms(panels), caption)

    if others := [name for name in selection.schema if name not in drawn]:
        left_out.append(
            f"The distribution of {listed(others)}: only observations, actions and rewards with "
            f"finite numbers in {scope} are drawn. stats() and steps() cover the rest."
        )


def _elements(block: Block, columns: list[Column], card: Card) -> Iterator[tuple[str, Array]]:
    """The title and values of each element that has any to draw."""
    for column in columns:
        elements = block[column.name].reshape(-1, column.size).T
        names = card.element_names(column) or [""] * column.size
        for at, name, values in zip(np.ndindex(column.shape), names, elements, strict=True):
            if charts.has_points(values):
                place = f"{column.name}{list(at) or ''}"
                yield f"{place}: {name}" if name else place, values


def _pooled(selection: Selection, column: Column, places: Array) -> tuple[Array, Array]:
    """Some elements of a large column's rows at these places, and the length of each row."""
    rng = np.random.default_rng(0)
    parts = [np.empty(0)]
    lengths = []
    for block in steps_at(selection, [column], places):
        if column.name in block.values:
            for row in rows_of(column, block[column.name]):
                elements = row.ravel()
                if len(elements) > (most := _MOST_POOLED_ELEMENTS // len(places)):
                    # A regular stride could meet only one channel, or one side of a picture.
                    elements = rng.choice(elements, most)
                parts.append(elements)
                lengths.append(len(row))
    return np.concatenate(parts), np.array(lengths)
