"""However a transaction fails, it says so, and leaves no upload and no thread."""

import threading
from pathlib import Path

import numpy as np
import pytest

from expstore.errors import StorageError
from expstore.schema.block import Block
from expstore.storage.folders.local import LocalFolder
from expstore.store import writable_state
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.commit_at_end import CommitAtEnd
from expstore.writer.transaction import Transaction


@pytest.mark.parametrize(("cause", "raised"), [(OSError, StorageError), (SystemExit, SystemExit)])
def test_a_failure_in_the_background_aborts_it(store, local_place, monkeypatch, cause, raised):
    write = LocalFolder._write
    paths = []

    def fail_third_write(folder, path, *arguments):
        paths.append(path)
        if len(paths) == 3:
            raise cause
        write(folder, path, *arguments)

    monkeypatch.setattr(LocalFolder, "_write", fail_third_write)
    flags = dict.fromkeys(("terminated", "truncated"), np.zeros(6, bool))
    block = Block(6, {"episode": np.zeros(6, np.int64), "t": np.arange(6), **flags})
    threads = set(threading.enumerate())
    state = writable_state(store)
    with Transaction(CommitAtEnd(state), WriterOptions.checked(max_rows=4)) as transaction:
        transaction.add(block)
        with pytest.raises(raised):
            transaction.commit()
    assert set(threading.enumerate()) <= threads
    assert local_place.open().version == state.version
    assert not list(Path(local_place.uri).rglob("*.parquet"))


def test_it_cannot_commit_once_it_has_refused_a_block(store):
    flags = dict.fromkeys(("terminated", "truncated"), np.zeros(1, bool))
    block = Block(1, {"episode": np.zeros(1, np.int64), "t": np.arange(1), **flags})
    with Transaction(CommitAtEnd(writable_state(store)), WriterOptions.checked()) as transaction:
        transaction._pipeline.background.failure = StorageError("an upload failed")
        with pytest.raises(StorageError):
            transaction.add(block)
        with pytest.raises(StorageError, match="an upload failed"):
            transaction.commit()
