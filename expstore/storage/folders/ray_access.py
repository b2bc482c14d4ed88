"""Whether the nodes of a Ray cluster can reach a store."""

from typing import Any

from expstore.errors import ArgumentError, require
from expstore.storage.folders.folder import Folder
from expstore.support.notices import warn


def ray() -> Any:
    """The `ray` module. Raises `MissingExtraError` if it is not installed."""
    return require("ray", extra="ray")


def check_reachable(folder: Folder, *, to_write: bool) -> None:
    """Raise unless every node can use the store. It starts or joins Ray, as any use of Ray does."""
    if not folder.is_shared:
        raise ArgumentError(f"Ray's workers cannot reach {folder.uri}; use a path or s3://")
    if not ray().is_initialized():
        ray().init()
    nodes = sum(node["Alive"] for node in ray().nodes())
    if nodes > 1 and to_write and folder.is_single_writer:
        raise ArgumentError(
            f"{folder.uri} was opened with single_writer=True, so only one machine may write to "
            f"it, and this Ray cluster has {nodes} nodes; use a store that takes many writers"
        )
    if nodes > 1 and not folder.is_remote:
        warn(
            f"{folder.uri} is a local path, and this Ray cluster has {nodes} nodes; unless each "
            "has the same shared disk there, use s3://"
        )
