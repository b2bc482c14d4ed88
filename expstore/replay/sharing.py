"""Giving worker processes a ring's files, instead of a copy of its rows.

A forked worker inherits them, and `watch_forks` lets each ring prepare for that. Any other worker
gets their descriptors through `multiprocessing`'s pickler.
"""

import concurrent.futures.thread  # noqa: F401 (its fork hook must take its lock after ours)
import os
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, Protocol

from expstore.replay.memory.mapped import OpenFile


class Forkable(Protocol):
    def _before_fork(self) -> None: ...
    def _after_fork(self, *, is_child: bool) -> None: ...


_watched: weakref.WeakSet[Forkable] = weakref.WeakSet()
_forking: list[Forkable] = []
watch_forks = _watched.add


def _before_fork() -> None:
    # A copy of the references is atomic, where iterating would race with threads that make rings.
    for reference in _watched.data.copy():  # type: ignore[attr-defined]
        if (ring := reference()) is not None:
            ring._before_fork()
            _forking.append(ring)


def _after_fork(*, is_child: bool) -> None:
    while _forking:
        _forking.pop()._after_fork(is_child=is_child)


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(is_child=False),
    after_in_child=lambda: _after_fork(is_child=True),
)


def _received(duplicate: Any) -> OpenFile:
    return OpenFile(duplicate.detach())


ForkingPickler.register(OpenFile, lambda file: (_received, (DupFd(file.descriptor),)))
