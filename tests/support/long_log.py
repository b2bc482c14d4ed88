"""A store of many commits, whose log is written directly because real commits take minutes."""

import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import expstore
from expstore.storage.folders.locations import folder_at
from expstore.storage.log import checkpoints
from expstore.storage.log.log import Log
from expstore.storage.paths import entry_path
from expstore.storage.records.documents import encode
from expstore.storage.tables import episode_files

# Versions 0 and 1 create the store and define its column.
_FIRST_APPEND = 2


def write_long_log(root, *, last_version, exact_from):
    """Write a store in which each commit adds one episode, with the checkpoints that it would have.

    Only its episodes table can be read, since the shards are listed and not written. Before
    version `exact_from`, the episodes of each checkpoint all arrive with its last commit. That
    folds to the same checkpoint from far fewer files, so only those older versions can tell.
    """
    with expstore.open(root, "a").writer() as writer:
        writer.write({"reward": [1.0], "terminated": [True]})
    first_entry = json.loads((root / entry_path(_FIRST_APPEND)).read_text())
    del first_entry["sha256"]
    first_row = pq.read_table(root / first_entry["episodes"][0]["path"])

    log = Log(folder_at(root), timeout=60)
    unlisted = []
    for version in range(_FIRST_APPEND + 1, last_version + 1):
        episode = version - _FIRST_APPEND
        unlisted.append(episode)
        shard = {"path": f"steps/{episode}.parquet", "episodes": [[episode, episode]]}
        entry = first_entry | {
            "id": uuid.uuid4().hex,
            "steps": [first_entry["steps"][0] | shard],
            "episodes": [],
        }
        ends_a_checkpoint = (version + 1) % checkpoints.LENGTHS[0] == 0
        if ends_a_checkpoint or version >= exact_from:
            uploads = episode_files.encode([_copies_of(first_row, unlisted)])
            entry["episodes"] = [upload.store(log.folder).members() for upload in uploads]
            unlisted = []
        (root / entry_path(version)).write_bytes(encode(entry))
        checkpoints.write_due(log, version)


def _copies_of(row, episodes):
    rows = row.take(np.zeros(len(episodes), int))
    return rows.set_column(0, row.field("episode"), pa.array(episodes))
