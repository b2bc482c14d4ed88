"""Where things are inside a store's folder."""

LOG = "_log"
CHECKPOINTS = "_checkpoints"
# The files that entries list are in these, each under the key of the same name.
FILE_DIRECTORIES = ("steps", "episodes", "evals", "metrics")


def entry_path(version: int) -> str:
    """The path of the log entry that makes this version."""
    return f"{LOG}/{version:012}.json"
