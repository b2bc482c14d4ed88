"""RLDS datasets, such as those of Open X-Embodiment, as TensorFlow Datasets stores them."""

from expstore.convert.formats.declaration import Format, Reader, pass_over
from expstore.convert.formats.rlds import folders
from expstore.convert.formats.rlds.reading import is_shard, read

RLDS = Format(
    "rlds",
    readers=(
        Reader("folder", pass_over, folders.describes_shards, members=folders.descriptions),
        Reader("folder", folders.refuse, folders.is_features, members=folders.descriptions),
        # Each shard is imported by itself, so a folder that gains shards adds only those.
        Reader("tfrecord", read, is_shard),
    ),
)
