"""Overlapping requests, since remote storage is slow to answer but answers many at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from threading import Event
from typing import TypeVar

from expstore.storage.folders.retry import give_up_when

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_THREADS = 16
_AHEAD_BYTES = 96 * 2**20


def fetch_ahead(
    fetch: Callable[[_Item], _Result],
    items: Iterable[_Item],
    *,
    overlap: bool,
    size: Callable[[_Item], int] = lambda item: 0,
) -> Iterator[_Result]:
    """`map(fetch, items)`, working ahead on a bounded number of items and bytes if `overlap`."""
    items = iter(items)
    head = list(islice(items, 2))
    items = chain(head, items)
    if not overlap or len(head) < 2:
        yield from map(fetch, items)
        return
    # Python waits for a pool's threads as it exits, so their retries would hold up a Ctrl-C.
    unwanted = Event()
    pool = ThreadPoolExecutor(_THREADS, "expstore-fetch", give_up_when, (unwanted,))
    running: deque[tuple[Future[_Result], int]] = deque()
    try:
        for item in items:
            try:
                running.append((pool.submit(fetch, item), size(item)))
            except RuntimeError:
                # An interpreter that is exiting starts no more threads, and writers flush then.
                yield from (future.result() for future, _ in running)
                yield from map(fetch, chain([item], items))
                return
            while len(running) >= _THREADS or sum(nbytes for _, nbytes in running) > _AHEAD_BYTES:
                yield running.popleft()[0].result()
        while running:
            yield running.popleft()[0].result()
    finally:
        unwanted.set()
        pool.shutdown(wait=False, cancel_futures=True)
