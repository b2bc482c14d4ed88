"""Minari's datasets."""

from expstore.convert.formats.declaration import Exporter, Format, Reader
from expstore.convert.formats.minari.reading import files_of, has_episodes, is_metadata, read
from expstore.convert.formats.minari.writing import WRITTEN_FILES, write

MINARI = Format(
    "minari",
    readers=(
        Reader("folder", read, is_metadata, members=files_of),
        Reader("hdf5", read, has_episodes),
    ),
    exporter=Exporter(write, folder_files=WRITTEN_FILES, holds_card=True),
    # Every dataset is known by a file whose path ends in NAMESPACE/NAME/data/metadata.json.
    further_names=2,
)
