"""Whether the nodes of a Ray cluster can reach a store."""

import warnings
from typing import Any

from expstore.errors import ArgumentError, ExpstoreWarning, require
from expstore.storage.folder import Folder


def ray() -> Any:
    return require("ray", extra="ray")


def check_reachable(folder: Folder) -> None:
    """It starts or joins Ray, as any use of Ray would."""
    if not folder.is_shared:
        raise ArgumentError(f"Ray's workers cannot reach {folder.uri}; use a path or s3://")
    if not ray().is_initialized():
        ray().init()
    nodes = sum(node["Alive"] for node in ray().nodes())
    if nodes > 1 and not folder.is_remote:
        warnings.warn(
            f"{folder.uri} is a local path, and this Ray cluster has {nodes} nodes; unless each "
            "has the same shared disk there, use s3://",
            ExpstoreWarning,
            stacklevel=3,
        )
