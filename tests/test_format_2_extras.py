"""Labels, revised rows, a card, rings and the states of `batches` stay readable.

If one of these fails, mend the code and not the frozen files.
"""

import gzip
import json
import shutil

import numpy as np
import pytest

import expstore
from tests.support.batches import ROOT
from tests.support.format_2 import BATCHES, assert_are_steps, rewards_by_batch, steps_with_cells
from tests.support.released import FOLDER, copy_store, thaw_pickle

FROZEN = ROOT / "tests/frozen/format-2-extras"
NAMES = {"obs": ["lane", "episode", "t"]}


def tags_of(store):
    return store.episodes().select("episode", "operator", "success", "grade").collect().rows()


@pytest.mark.parametrize("checkpoint", ["frozen", "none", "new"])
def test_labels_revisions_and_the_card_are_read_whole(tmp_path, checkpoint):
    folder = shutil.copytree(FROZEN / "labelled", tmp_path / "store")
    assert list(folder.glob("_checkpoints/*-000000000011-*.json"))
    if checkpoint == "none":
        shutil.rmtree(folder / "_checkpoints")
    if checkpoint == "new":
        writable = expstore.open(folder, "a")
        writable.compact()
        while writable.version < 31:
            writable.snapshot(f"v{writable.version}")
        assert list(folder.glob("_checkpoints/*-000000000031-*.json"))

    # The first of these versions comes before the frozen checkpoint, and the second is its last.
    for version in ("early", 11):
        early = expstore.open(folder, version=version)
        assert tags_of(early) == [(0, None, None, 4), (1, "b", True, 3), (2, "a", None, 1)]
        assert early.card == {"description": "Zählen", "fps": 30, "names": NAMES}

    store = expstore.open(folder)
    store.verify()
    assert tags_of(store) == [
        (0, None, None, 4),
        (1, "b", True, 2.5),
        (2, "c", None, 1),
        (3, "c", False, None),
    ]
    assert store.card == {"description": "Zählen", "names": NAMES, "rig": {"arms": 2}}
    # A fifth episode was stored, and then discarded.
    assert store.read()["obs"].tolist() == [[0, n, t] for n in range(4) for t in range(3)]


@pytest.mark.slow
def test_a_rings_file_knows_the_stream_of_each_row(tmp_path):
    path = tmp_path / "ring"
    path.write_bytes(gzip.decompress((FROZEN / "ring.gz").read_bytes()))
    ring = expstore.RingBuffer(20, path=path, seed=0)
    assert ring.all()["reward"].tolist() == [n + lane for n in range(3, 13) for lane in (0, 100)]
    sequences = ring.sample_sequences(500, 3, across_episodes=True)["reward"]
    firsts = [*range(3, 11), *range(103, 111)]
    assert np.unique(sequences, axis=0).tolist() == [[n, n + 1, n + 2] for n in firsts]


@pytest.mark.slow
def test_a_datasets_pickled_ring_has_its_pictures_and_goes_on_following_the_store(tmp_path):
    store = expstore.open(copy_store(ROOT / "tests/frozen/format-2", tmp_path), "a")
    packed = (ROOT / "tests/frozen/format-2-dataset-ring/ring.pickle.gz").read_bytes()
    ring = thaw_pickle(gzip.decompress(packed), {FOLDER: str(tmp_path)})
    assert_are_steps(ring.all(), range(20))
    assert ring.refresh() == 0

    with store.writer() as writer:
        writer.write(steps_with_cells(range(20, 25)))
    assert ring.refresh() == 5
    assert_are_steps(ring.all(), range(4, 25))


@pytest.mark.slow
@pytest.mark.parametrize("name", BATCHES)
def test_a_state_resumes_with_the_batches_that_remained(tiny_row_groups, name):
    frozen = json.loads((FROZEN / "batches.json").read_text())[name]
    batches = BATCHES[name](expstore.open(FROZEN / "row-groups"))
    batches.load_state_dict(frozen["state"])
    assert rewards_by_batch(batches) == frozen["remaining"]
