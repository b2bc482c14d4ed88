"""A columnar on-disk store for reinforcement-learning experience."""

import importlib
from typing import TYPE_CHECKING, Any

from expstore.errors import ExpstoreError, ExpstoreWarning

if TYPE_CHECKING:
    from expstore.dataset.dataset import Dataset
    from expstore.replay.mixture import Mixture
    from expstore.replay.prioritized import Prioritized
    from expstore.replay.ring import RingBuffer
    from expstore.rollout.collect import collect
    from expstore.rollout.policy import Act
    from expstore.rollout.record import record
    from expstore.store import Store, open
    from expstore.writer.writer import Writer

__version__ = "0.1.0"
__all__ = [
    "Act",
    "Dataset",
    "ExpstoreError",
    "ExpstoreWarning",
    "Mixture",
    "Prioritized",
    "RingBuffer",
    "Store",
    "Writer",
    "collect",
    "open",
    "record",
]

# Loaded on first use, so that a process pays only for the libraries it needs.
_HOMES = {
    "Act": "rollout.policy",
    "Dataset": "dataset.dataset",
    "Mixture": "replay.mixture",
    "Prioritized": "replay.prioritized",
    "RingBuffer": "replay.ring",
    "Store": "store",
    "Writer": "writer.writer",
    "collect": "rollout.collect",
    "open": "store",
    "record": "rollout.record",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'expstore' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"expstore.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "errors"]
