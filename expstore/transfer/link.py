"""What `RingBuffer.load` and `RingBuffer.save_latest` do.

The ring imports this module when either is first called. That is the one import in expstore that
points upwards, and it is what lets those methods take a store's URI.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from expstore.replay.persistence.contents import Contents
from expstore.replay.persistence.ring_file import RingFile
from expstore.replay.persistence.source import Source
from expstore.store import Store, as_dataset, as_store, writable_state
from expstore.transfer import loading
from expstore.transfer.env_actions import warn_of_mixed_actions
from expstore.transfer.saver import Saver
from expstore.writer.options import WriterOptions
from expstore.writer.pipeline.live import LivePipeline
from expstore.writer.pipeline.policies import CommitAsYouGo
from expstore.writer.resumable import ResumableWriter


class StoreLink:
    """One ring's way to and from stores. It holds `lock` through each whole transfer."""

    def __init__(self, contents: Contents, lock: AbstractContextManager[object]) -> None:
        self._contents = contents
        self._lock = lock
        self._saver: Saver | None = None

    def load(self, dataset: Any, fill: Mapping[str, Any] | None) -> int:
        """Add the steps of a dataset, or of the store at a URI, and return how many."""
        opened = as_dataset(dataset)
        with self._lock:
            return loading.load(self._contents, opened, fill)

    def save_latest(
        self, store: Any, file: RingFile | None, source: Source | None, allow_gaps: bool
    ) -> int:
        """Write the unsaved rows to a store, or to the one at a URI, and return how many.

        The ring's `file` records the progress, and its `source` is told not to bring them back.
        """
        opened = as_store(store)
        with self._lock:
            saver = self._saver_for(opened, file)
            try:
                saved = saver.save(allow_gaps)
            finally:
                if source:
                    source.ignore(opened.uri, saver.writer.claimed_ids())
        opened.refresh()
        return saved

    def _saver_for(self, store: Store, file: RingFile | None) -> Saver:
        if not (self._saver and self._saver.serves(store.uri)):
            pipeline = LivePipeline(CommitAsYouGo(writable_state(store)), WriterOptions.checked())
            self._saver = Saver(self._contents, file, store.uri, ResumableWriter(pipeline))
            if self._contents.action_bounds:
                warn_of_mixed_actions(store)
        return self._saver
