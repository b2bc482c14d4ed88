"""How `format-2-dataset-ring/` was made. It is never made again.

    PYTHONPATH=. python -P tests/frozen/make_format_2_dataset_ring.py NEW_FOLDER

It holds the pickle of a ring that follows the store in `format-2/`. A placeholder stands in it for
the folder that has the store.
"""

import gzip
import sys
from pathlib import Path

import expstore
from tests.support.batches import ROOT
from tests.support.format_2 import RING_CAPACITY
from tests.support.released import FOLDER, freeze_pickle

if __name__ == "__main__":
    frozen = Path(sys.argv[1])
    frozen.mkdir()
    source = ROOT / "tests/frozen/format-2"
    ring = expstore.open(source / "store").ring(RING_CAPACITY, seed=0)
    data = freeze_pickle(ring, {FOLDER: str(source)})
    (frozen / "ring.pickle.gz").write_bytes(gzip.compress(data, mtime=0))
