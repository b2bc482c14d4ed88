"""Reading TensorBoard's event files as metrics. The files of one folder are one run."""

import math
from datetime import UTC, datetime
from typing import Any

import numpy as np

from expstore.convert.containers import tfrecord
from expstore.convert.ingest.destination import Destination
from expstore.convert.probe import Probe
from expstore.convert.sources.files import SourceFile, natural_order
from expstore.errors import MissingExtraError
from expstore.schema.arrays import Array
from expstore.schema.episode_rows import Row
from expstore.storage.records.documents import checksum
from expstore.storage.tables.metric_files import MOST_NUMBERS

DEFAULT_GROUP = "train"
# For each of TensorFlow's types of numbers: its dtype, and the field that lists such numbers.
_BFLOAT16 = 14
_NUMBER_TYPES = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    4: ("u1", "int_val"),
    5: ("<i2", "int_val"),
    6: ("i1", "int_val"),
    9: ("<i8", "int64_val"),
    10: ("?", "bool_val"),
    _BFLOAT16: ("<u2", "half_val"),
    17: ("<u2", "int_val"),
    19: ("<f2", "half_val"),
    22: ("<u4", "uint32_val"),
    23: ("<u8", "uint64_val"),
}
_OLD_KINDS = {"histo": "histograms", "image": "images", "audio": "audio"}
_LAST_SECOND = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
# Even a file with nothing but its first event is this long, so these bytes stay as it grows.
_OPENING_BYTES = 40
_REPEATED = (
    "# value(s) [is|are] for steps that had been passed, as after a restart; "
    "all are kept, and 'time' tells them apart"
)


def is_events(probe: Probe) -> bool:
    """Whether the file holds events, each of which starts with its time."""
    if not _has_events(probe.file):
        return False
    try:
        tfrecord.require_libraries()
    except MissingExtraError as error:
        if probe.is_alone:
            raise
        # Event files lie beside many other logs, which must import without these libraries.
        raise ValueError(error) from error
    return True


def read(file: SourceFile, destination: Destination) -> None:
    """Add the numbers of an event file to the run of its folder."""
    notes = destination.notes
    # A run is known again by its oldest file. Their names start with the time.
    first = min(filter(_has_events, file.siblings()), key=lambda log: natural_order(log.base))
    key = checksum(first.base.encode(errors="replace") + first.head[:_OPENING_BYTES])[:16]
    run = destination.run_of_folder(file, key, is_first=first is file)
    # Only the first value of a tag need say which of TensorBoard's plugins it is for.
    plugins: dict[bytes, bytes] = {}
    highest = destination.highest_steps[run]
    # Within a file, several values may well be logged at one step. A new file means a restart.
    logged_here: set[bytes] = set()
    for number, event in tfrecord.messages(file, "Event", notes.skip):
        step = event.step
        place = {"run": run, "step": step, "time": _time_of(event)}
        for value in event.summary.value:
            tag = value.tag
            if value.HasField("metadata"):
                plugins[tag] = value.metadata.plugin_data.plugin_name
            try:
                cells = _cells(value, plugins.get(tag, b""))
            except ValueError as error:
                notes.skip(tfrecord.place_of(file, number), str(error))
                continue
            if isinstance(cells, str):
                notes.add(f"# value(s) of the kind {cells!r:.40} [was|were] left out of metrics")
                destination.passed_over = file.location
                continue
            if tag in highest and step < highest[tag] + (tag not in logged_here):
                notes.add(_REPEATED)
            else:
                highest[tag] = step
                logged_here.add(tag)
            destination.add_metric(place | cells)


def _has_events(file: SourceFile) -> bool:
    return tfrecord.first_message(file).startswith(tfrecord.EVENT)


def _time_of(event: Any) -> datetime | None:
    seconds = event.wall_time
    return datetime.fromtimestamp(seconds, UTC) if 0 < seconds < _LAST_SECOND else None


def _cells(value: Any, plugin: bytes) -> Row | str:
    """The cells of a value's row of metrics, or else the kind of value that it is."""
    cells: Row = {"group": DEFAULT_GROUP, "name": _text(value.tag)}
    if value.HasField("metric"):
        return cells | _exported_cells(value)
    if value.HasField("simple_value"):
        return cells | {"value": value.simple_value}
    # Other plugins' tensors are counts in buckets, pictures or placeholders.
    if plugin not in (b"", b"scalars"):
        return _text(plugin)
    if not value.HasField("tensor") or value.tensor.dtype not in _NUMBER_TYPES:
        return next((kind for field, kind in _OLD_KINDS.items() if value.HasField(field)), "other")
    shape = [dimension.size for dimension in value.tensor.tensor_shape.dim]
    if len(shape) > 32 or min(shape, default=0) < 0:
        raise ValueError("a tensor's shape is impossible")
    size = math.prod(shape)
    if size > MOST_NUMBERS:
        return "large tensors"
    numbers = _numbers(value.tensor, size)
    if size == 1 and (plugin or not shape):
        return cells | {"value": numbers.item()}
    return cells | {"values": numbers}


def _exported_cells(value: Any) -> Row:
    metric = value.metric
    cells: Row = {"step": None} if metric.lacks_step else {}
    if metric.HasField("group"):
        cells |= {"group": _text(metric.group), "name": _text(metric.name)}
    if metric.HasField("values"):
        cells["values"] = np.array(metric.values.value, np.float64)
    if metric.HasField("value"):
        cells["value"] = metric.value
    elif value.HasField("simple_value"):
        cells["value"] = value.simple_value
    return cells


def _numbers(tensor: Any, size: int) -> Array:
    """A tensor's elements in float64. Raises `ValueError` unless it has `size` of them."""
    dtype, field = _NUMBER_TYPES[tensor.dtype]
    content = tensor.tensor_content
    if content:
        if len(content) != size * np.dtype(dtype).itemsize:
            raise ValueError(f"a tensor of {size:,} numbers has {len(content):,} bytes")
        numbers = np.frombuffer(content, dtype)
    else:
        numbers = np.array(getattr(tensor, field))
        if len(numbers) != size:
            raise ValueError(f"a tensor of {size:,} numbers lists {len(numbers):,}")
        if field == "half_val":
            numbers = numbers.astype("<u2").view(dtype)
    if tensor.dtype == _BFLOAT16:
        numbers = (numbers.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):  # Some NaNs raise a flag when they are cast.
        return numbers.astype(np.float64)


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
