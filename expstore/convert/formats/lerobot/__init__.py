"""LeRobot's datasets. Versions 2 and 3 are read, and version 3 is written."""

from expstore.convert.formats.declaration import Exporter, Format, Reader, pass_over
from expstore.convert.formats.lerobot.metadata import files_of, is_accessory, is_info
from expstore.convert.formats.lerobot.reading import read
from expstore.convert.formats.lerobot.writing import WRITTEN_FILES, write

LEROBOT = Format(
    "lerobot",
    readers=(
        Reader("folder", read, is_info, members=files_of),
        Reader("folder", pass_over, is_accessory),
    ),
    exporter=Exporter(write, folder_files=WRITTEN_FILES, takes_codecs=True, holds_card=True),
    # Every dataset is known by a file whose path ends in meta/info.json.
    names_in_place=3,
    counts_as="table",
)
