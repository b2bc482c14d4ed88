"""A stand-in for the `pyarrow` module, which imports it when one of its names is first used.

Kinds serve rings as well as shards, and a process that only has a ring should not wait for Arrow.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    # Python itself asks modules for names like `__path__`, which is no reason to load Arrow.
    if name.startswith("_"):
        raise AttributeError(name)
    import pyarrow

    # With the name in this module, Python does not call this function for it again.
    globals()[name] = getattr(pyarrow, name)
    return globals()[name]
