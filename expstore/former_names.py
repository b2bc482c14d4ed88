"""The names that modules had in earlier releases.

A pickle names the module of each class and function in it. Users keep pickles of rings, datasets
and stores, so such a module must stay importable under its old name after it has moved. So must
the module of a public function or class, which a program may have imported directly.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

PRESENT_NAMES = {
    "expstore.analysis.auditing": "expstore.analysis.audit.auditing",
    "expstore.analysis.reporting": "expstore.analysis.report.reporting",
    "expstore.analysis.statistics": "expstore.analysis.stats.statistics",
    "expstore.analysis.summary": "expstore.analysis.stats.summary",
    "expstore.dataset.batches": "expstore.dataset.rings.batches",
    "expstore.dataset.derived": "expstore.dataset.queries.derived",
    "expstore.dataset.feed": "expstore.dataset.rings.feed",
    "expstore.dataset.projection": "expstore.dataset.reading.projection",
    "expstore.dataset.tables": "expstore.dataset.queries.where",
    "expstore.replay.sampler": "expstore.replay.sampling.uniform",
    "expstore.rollout.recorder": "expstore.rollout.recorders.recorder",
    "expstore.rollout.vector_recorder": "expstore.rollout.recorders.vector_recorder",
    "expstore.storage.buckets": "expstore.storage.folders.buckets",
    "expstore.storage.folder": "expstore.storage.folders.folder",
    "expstore.storage.hub": "expstore.storage.folders.hub",
    "expstore.storage.local": "expstore.storage.folders.local",
    "expstore.storage.locations": "expstore.storage.folders.locations",
    "expstore.storage.s3": "expstore.storage.folders.s3",
    "expstore.storage.web": "expstore.storage.folders.web",
    "expstore.storage.wrappers": "expstore.storage.folders.wrappers",
    "expstore.strict_json": "expstore.support.strict_json",
}


class FormerNames:
    """An import hook that answers an old name with the module itself, loaded only when asked."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in PRESENT_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Returning None leaves it to Python to make an empty module."""

    def exec_module(self, empty: ModuleType) -> None:
        module = importlib.import_module(PRESENT_NAMES[empty.__name__])
        # A thread that was waiting for this import gets the empty module, so that must work too.
        vars(empty)["__getattr__"] = module.__getattribute__
        sys.modules[empty.__name__] = module
