"""The files of DreamerV3's replay. Each names the next, into which its last episode goes on."""

import re
from functools import lru_cache
from typing import NamedTuple

from expstore.convert.sources.files import SourceFile

# The name has the time, the file's own id, the id of the next, and the number of rows.
_NAME = re.compile(r"(.*/)?[0-9]{8}T[0-9]{6}F[0-9]+-(\w{22})-(\w{22})-([0-9]+)\.npz")


class _Chains(NamedTuple):
    # For each file, this has the name of the first of its chain.
    firsts: dict[str, str]
    # These were saved before they were full, and again later.
    outgrown: set[str]


def series_of(file: SourceFile) -> tuple[str, int] | None:
    """The first file of its chain, if it is in one."""
    first = _NAME.fullmatch(file.name) and _chains(tuple(file.others)).firsts.get(file.name)
    return (first, 0) if first else None


def is_outgrown(file: SourceFile) -> bool:
    """Whether another file of the source begins with the same rows."""
    return bool(_NAME.fullmatch(file.name)) and file.name in _chains(tuple(file.others)).outgrown


@lru_cache(maxsize=1)
def _chains(names: tuple[str, ...]) -> _Chains:
    matches = list(filter(None, map(_NAME.fullmatch, names)))
    by_length = sorted(matches, key=lambda match: (int(match[4]), match[3]))
    fullest = {(match[1], match[2]): match for match in by_length}
    firsts = {}
    firsts_by_id: dict[tuple[str, str], str] = {}
    for match in sorted(fullest.values(), key=lambda match: match[0]):
        name = match[0]
        folder, id, next_id, _ = match.groups()
        firsts[name] = firsts_by_id[folder, next_id] = firsts_by_id.get((folder, id), name)
    return _Chains(firsts, {match[0] for match in matches} - firsts.keys())
