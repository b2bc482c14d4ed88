import shutil
import subprocess
import sys

import pytest

from tests.support.batches import ROOT

pytestmark = pytest.mark.slow


def test_a_short_soak():
    command = [sys.executable, "-m", "soaking", "--kills=12", "--writers=8", "--fair-seconds=15"]
    result = subprocess.run(
        command, cwd=ROOT / "tools", capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stderr
    has_minio = shutil.which("minio") is not None
    assert result.stdout.count("none lost, doubled or altered") == (6 if has_minio else 3)
    assert result.stdout.count("no false jump") == (2 if has_minio else 1)
    assert ("minio: skipped" in result.stdout) != has_minio
