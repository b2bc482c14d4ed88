"""TensorBoard's event files."""

from expstore.convert.formats.declaration import Exporter, Format, Reader
from expstore.convert.formats.tensorboard.reading import is_events, read
from expstore.convert.formats.tensorboard.writing import WRITTEN_FILES, write

TENSORBOARD = Format(
    "tensorboard",
    readers=(Reader("tfrecord", read, is_events),),
    exporter=Exporter(write_table=write, tables=("metrics",), folder_files=WRITTEN_FILES),
    # Stable-Baselines3 and Ray Tune log the same values to these, without rounding them.
    yields_beside=("progress.csv", "progress.json", "result.json"),
)
