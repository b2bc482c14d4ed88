"""Which of a store's columns an export has, as which features, and notes on the rest."""

from pathlib import Path

import numpy as np

from expstore.convert.export.steps import ExportSteps
from expstore.convert.formats.lerobot.features import COUNTERS, DONE, TASK, TIMESTAMP, their_name
from expstore.convert.formats.lerobot.outputs import ImageOutput, Output, VideoOutput
from expstore.convert.ingest import recoding
from expstore.errors import SchemaError
from expstore.schema.card import Card
from expstore.schema.codecs.codec import Codec
from expstore.schema.codecs.layout import layout_of
from expstore.schema.columns import EPISODE, Column, Schema, T, has_video
from expstore.schema.declarations import warn_of_idle_codecs, with_codec
from expstore.schema.seams import AFTER_JUMP, SEAMS, WITH_FINAL
from expstore.support.notices import listed

_MOST_AXES = 5
# LeRobot's reader allows a time to be off by so many seconds.
_TOLERANCE = 1e-4
_MADE_BY_LEROBOT = (*COUNTERS, TIMESTAMP, TASK, DONE)


def chosen_outputs(
    steps: ExportSteps, folder: Path, fps: float
) -> tuple[list[Output], dict[str, Column]]:
    """The features that columns become, and the columns that LeRobot's own features stand for."""
    held = [c for c in steps.columns if c.name in steps.selection.schema and c not in (EPISODE, T)]
    columns = steps.without_uneven(steps.without_nulls(held), "LeRobot")
    implied = {column.name: column for column in columns if _is_implied(column, steps, fps)}
    card = Card.of(steps.dataset.card)
    chosen: dict[str, Output] = {}
    for source in columns:
        if source.name in implied or not _fits(source, steps):
            continue
        column = _with_target_codec(source, steps)
        name = their_name(column, is_camera=column.codec is not None)
        if name in _MADE_BY_LEROBOT:
            steps.notes.add(f"LeRobot has its own {name!r}, so ours is 'source_{name}'")
            name = f"source_{name}"
        if name in chosen:
            raise SchemaError(
                f"the columns {chosen[name].column.name!r} and {column.name!r} would both be "
                f"LeRobot's {name!r}; export to Parquet, and import that with --map to rename one"
            )
        if has_video(column):
            chosen[name] = VideoOutput(name, column, source, folder, fps)
        elif column.codec:
            chosen[name] = ImageOutput(name, column, source)
        else:
            chosen[name] = Output(name, column, card.element_names(column))
    warn_of_idle_codecs(steps.codecs, Schema(output.column for output in chosen.values()))
    _note_what_has_no_place(steps)
    return list(chosen.values()), implied


def _is_implied(column: Column, steps: ExportSteps, fps: float) -> bool:
    if column.name == TASK:
        return column.is_string and not column.shape
    if column.name != TIMESTAMP or column.dtype != np.float32 or column.shape:
        return False
    blocks = steps.selection.blocks([EPISODE, T, column], verify=False)
    return all(np.allclose(b[TIMESTAMP], b["t"] / fps, rtol=1e-7, atol=_TOLERANCE) for b in blocks)


def _fits(column: Column, steps: ExportSteps) -> bool:
    if len(column.shape) <= _MOST_AXES and not (column.is_string and column.shape):
        return True
    reason = f"column {column.name!r} is {column}, which LeRobot cannot read"
    if column.path[0] in ("obs", "action"):
        raise SchemaError(f"{reason}; export to Parquet")
    steps.notes.add(f"{reason}, and was left out")
    return False


def _with_target_codec(source: Column, steps: ExportSteps) -> Column:
    """Pictures keep their codec unless another is named. Those with none become PNG files."""
    column = recoding.store_column(source, Schema(), steps.codecs)
    if source.codec:
        recoding.note_recoding(source, column, steps.codecs, steps.notes)
    is_picture = source.dtype == np.uint8 and len(source.shape) == 3
    if is_picture and layout_of(source.shape, (1, 3)) and not column.codec:
        steps.notes.add(
            f"the pictures of {source.name!r} are PNG files, which lose nothing; "
            f"--codec {source.name}=av1 makes a far smaller video of them"
        )
        return with_codec(source, {source.name: Codec("png")})
    return column


def _note_what_has_no_place(steps: ExportSteps) -> None:
    if tags := [tag for tag in steps.tag_names if tag != TASK]:
        steps.notes.add(
            f"LeRobot has no tags ({listed(tags)}); export the episodes table too, or make a tag "
            "a step column with with_columns"
        )
    selection = steps.selection
    if not selection.schema.observations():
        return
    for block in selection.blocks([EPISODE, T, SEAMS], verify=False):
        marks = block[SEAMS.name]
        is_last = block["t"] + 1 == selection.stop[selection.positions(block["episode"])]
        steps.notes.add(
            "# final observation(s) [was|were] left out, since LeRobot has no next_obs",
            np.count_nonzero(marks[is_last] & WITH_FINAL) + np.count_nonzero(marks & AFTER_JUMP),
        )
