"""The code of the first release, to run beside today's with `run_python(..., cwd=release)`."""

import io
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.support.batches import ROOT


@pytest.fixture(scope="session")
def release(pytestconfig):
    """A folder with the code of the first release. It is kept, with what Numba compiles there."""
    folder = pytestconfig.cache.mkdir("releases") / "29a45cb"
    if not folder.exists():
        _unpack(folder)
    # Without this file, Python would import today's code in its place.
    assert (folder / "expstore/__init__.py").exists(), "run pytest with --cache-clear"
    return folder


def _unpack(folder):
    command = ["git", "archive", "29a45cb", "expstore"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tempfile.TemporaryDirectory(dir=folder.parent) as unpacked:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(Path(unpacked, "code"), filter="data")
        try:
            Path(unpacked, "code").rename(folder)
        except OSError:
            # Another of pytest's processes may have been quicker.
            if not folder.exists():
                raise
