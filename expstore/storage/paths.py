"""Where things are inside a store's folder."""

import re
from collections.abc import Iterable

LOG = "_log"
CHECKPOINTS = "_checkpoints"
LABELS = "labels"
# The files that entries list are in these, each under the key of the same name.
FILE_DIRECTORIES = ("steps", "episodes", "evals", "metrics", LABELS)
_NUMBERED = re.compile(r"([0-9]{12})\.json")


def entry_path(version: int) -> str:
    """The path of the log entry that makes this version."""
    return f"{LOG}/{version:012}.json"


def numbers_in(names: Iterable[str]) -> list[int]:
    """The numbers of the log entries, or of a run's states, that are among these file names."""
    return [int(match[1]) for match in map(_NUMBERED.fullmatch, names) if match]
