"""Steps in a pickle: dicts of arrays, lists of steps or of episodes, and replay buffers."""

from __future__ import annotations

import re

from expstore.convert.formats.declaration import Format, Reader
from expstore.convert.formats.pickled.reading import holds_steps, read
from expstore.convert.probe import Probe
from expstore.convert.sources.files import ZIP, SourceFile


def _is_pool(probe: Probe) -> bool:
    """Checkpoints are pickles too, but only softlearning's pools are gzipped."""
    file = probe.file
    if not file.is_packed or file.head.startswith(ZIP):
        return False
    is_held = file.size <= file.limit.most
    return is_held and b"observations" in file.read() and _is_for_us(probe)


def _is_for_us(probe: Probe) -> bool:
    # Reading a file that is alone says best what is wrong with it.
    return probe.is_alone or holds_steps(probe.file, probe.rename)


def _series_of(file: SourceFile) -> tuple[str, int] | None:
    """Each of a trial's checkpoints has the steps since the one before."""
    trial = re.sub(r"(^|/)checkpoint[_-][0-9]+$", "", file.folder)
    return (trial, 0) if trial != file.folder or re.search("[0-9]", file.base) else None


SOFTLEARNING = Format(
    "softlearning", readers=(Reader("pickle", read, _is_pool),), series_of=_series_of
)
PICKLE = Format("pickle", readers=(Reader("pickle", read, _is_for_us),), counts_as="softlearning")
