"""A private MinIO on loopback."""

import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

KEY, SECRET, BUCKET = "soak-key", "soak-secret", "soak"


@contextmanager
def serving(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the URI of an empty bucket, and the storage options that reach it."""
    # Or clients would ask a cloud metadata address for what they are not told.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    environment |= {f"MINIO_{name}": value for name, value in settings.items()}
    (folder / "data" / BUCKET).mkdir(parents=True)
    command = ["minio", "server", "--quiet", "--address", "{}:{}".format(*address), folder / "data"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            endpoint = "http://{}:{}".format(*address)
            _wait_until_ready(endpoint)
            client = {"endpoint_url": endpoint, "region_name": "us-east-1"}
            yield f"s3://{BUCKET}", {"key": KEY, "secret": SECRET, "client_kwargs": client}
        finally:
            server.kill()


def _wait_until_ready(endpoint: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        try:
            direct.open(f"{endpoint}/minio/health/cluster", timeout=1).close()
            return
        except OSError:
            time.sleep(0.1)
    raise TimeoutError("MinIO did not start")
