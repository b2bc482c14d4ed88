"""D4RL's flat arrays of steps, in HDF5 or npz."""

from expstore.convert.formats.d4rl.chains import series_of
from expstore.convert.formats.d4rl.reading import read_hdf5, read_npz
from expstore.convert.formats.d4rl.writing import write_hdf5, write_npz
from expstore.convert.formats.declaration import Exporter, Format, Reader

D4RL = Format(
    "d4rl",
    other_names=("hdf5", "npz"),
    readers=(Reader("hdf5", read_hdf5), Reader("npz", read_npz)),
    exporter=Exporter(write_hdf5, suffixes=(".hdf5", ".h5")),
    series_of=series_of,
)
# An import sees which container it has, but an export must be told which to write.
NPZ = Format("npz", exporter=Exporter(write_npz, suffixes=(".npz",)))
