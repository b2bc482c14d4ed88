"""Another expstore."""

from expstore.convert.formats.declaration import Exporter, Format, Reader
from expstore.convert.formats.store.reading import files_of, is_first_entry, read
from expstore.convert.formats.store.writing import write

STORE = Format(
    "expstore",
    readers=(Reader("folder", read, is_first_entry, members=files_of),),
    exporter=Exporter(write_in_place=write, takes_codecs=True, writes_readme=True, holds_card=True),
    tracks_own_imports=True,
)
