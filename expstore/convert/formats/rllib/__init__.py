"""RLlib's offline data."""

from expstore.convert.export.parquet_parts import PART_NAMES
from expstore.convert.formats.declaration import Exporter, Format, Reader
from expstore.convert.formats.rllib.reading import has_records, read_json, read_parquet, series_of
from expstore.convert.formats.rllib.writing import write

RLLIB = Format(
    "rllib",
    readers=(Reader("json", read_json, has_records), Reader("parquet", read_parquet, has_records)),
    exporter=Exporter(write, folder_files=PART_NAMES),
    series_of=series_of,
    # Any file of rows is a table, whoever wrote it.
    counts_as="table",
)
