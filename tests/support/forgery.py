"""A small store, and ways to change its files that its checksums do not give away."""

import hashlib
import io
import json

import numpy as np
import pyarrow.parquet as pq

from tests.support.batches import steps

DEFINE, APPEND = "_log/000000000001.json", "_log/000000000002.json"


def make(place, format="parquet"):
    extra = {"pixels": np.zeros((3, 2, 2), np.uint8), "deep": (["a", "b", "c"],)}
    with place.open("a").writer(format=format, tags={"tag": "x"}) as writer:
        writer.write(steps(3, ends="terminated") | extra)
    return place


def edit(place, path, change):
    document = json.loads(place.read(path))
    change(document)
    place.write(path, json.dumps(document).encode())


def forge(place, table, data, **record):
    """Replace a file, with a log that vouches for it."""

    def vouch(entry):
        entry[table][0] |= {
            "bytes": len(data),
            "sha256": hashlib.sha256(data).hexdigest(),
            **record,
        }
        place.write(entry[table][0]["path"], data)

    edit(place, APPEND, vouch)


def parquet(table, **options):
    pq.write_table(table, sink := io.BytesIO(), compression="zstd", **options)
    return sink.getvalue()
