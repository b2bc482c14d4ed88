"""How `format-2-extras/` was made. It is never made again.

    PYTHONPATH=. python -P tests/frozen/make_format_2_extras.py NEW_FOLDER

It holds a store with labels, revised rows and a card, a store of many row groups with states of its
`batches`, and the file of a ring whose rows come from two streams.
"""

import gzip
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import expstore
from expstore.storage.log import checkpoints
from tests.support.envs import Counting
from tests.support.format_2 import BATCHES, numbered_steps, rewards_by_batch
from tests.support.row_groups import use_tiny_row_groups


def play(env):
    env.reset()
    while not any(env.step(0)[2:4]):
        pass
    env.flush()


def make_labelled_store(folder):
    """Each kind of change comes once before the checkpoint, and once after it."""
    checkpoints.LENGTHS = (12,)
    store = expstore.open(folder, "x")
    with expstore.record(Counting(), store, tags={"operator": "a"}) as env:
        play(env)
        play(env)
        env.tag_episode(operator="b", success=True)
        play(env)
        store.tag({"episode": [0, 1, 2], "grade": [5, 3, 1]})
        store.tag(0, operator=None, grade=4)
        store.describe(description="Zählen", fps=30, names={"obs": ["lane", "episode", "t"]})
        store.snapshot("early")
        while store.version < 11:
            store.snapshot(f"v{store.version}")

        play(env)
        store.tag([2, 3], operator="c")
        # The label outranks this revision's `operator`, although it came first.
        env.tag_episode(operator="d", success=False)
        play(env)
        env.discard_episode()
    store.tag(1, grade=2.5)
    store.describe(fps=None, rig={"arms": 2})


def make_states(folder):
    """For each of `BATCHES`, a state from the middle of an epoch and the batches that follow it."""
    store = expstore.open(folder, "x")
    with store.writer(max_rows=30) as writer:
        writer.write(numbered_steps(np.arange(60)))
    states = {}
    for name, make in BATCHES.items():
        batches = make(store)
        list(islice(batches, 3))
        states[name] = {"state": batches.state_dict(), "remaining": rewards_by_batch(batches)}
    return states


def ring_file():
    """The streams take turns, and the oldest rows have been evicted."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "ring"
        ring = expstore.RingBuffer(20, path=path)
        for number in range(13):
            ring.add(numbered_steps(np.array([number, 100 + number])), stream=["left", "right"])
        ring.flush()
        data = path.read_bytes()
        del ring  # A ring writes its file once more as it goes, so the folder must still be there.
    return data


if __name__ == "__main__":
    frozen = Path(sys.argv[1])
    make_labelled_store(frozen / "labelled")
    (frozen / "ring.gz").write_bytes(gzip.compress(ring_file(), mtime=0))
    use_tiny_row_groups(pytest.MonkeyPatch())
    states = make_states(frozen / "row-groups")
    (frozen / "batches.json").write_text(json.dumps(states, indent=1) + "\n")
