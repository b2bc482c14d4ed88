"""A real Ray that stays on loopback. Left to itself it asks cloud metadata addresses."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path


def confined(command, home):
    """The command and the environment in which to start Ray."""
    (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    isolated = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    is_allowed = (
        shutil.which("unshare")
        and not subprocess.run([*isolated, "true"], capture_output=True).returncode
    )
    return [*isolated, *command] if is_allowed else command, environment


def start():
    """Returns its folder, whose path must be short enough for a socket."""
    import ray

    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")
    ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
        num_cpus=2,
        object_store_memory=2**28,
        log_to_driver=False,
    )
    return folder
