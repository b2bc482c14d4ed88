"""One real Ray serves all the checks of `with_ray`, in a process of its own."""

import json
import subprocess
import sys

import pytest

from tests.support.batches import ROOT
from tests.support.ray import confined

pytestmark = pytest.mark.slow
CHECKS = [
    line.removeprefix("def check_").partition("(")[0]
    for line in (ROOT / "tests/adapters/with_ray.py").read_text().splitlines()
    if line.startswith("def check_")
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    command, environment = confined([sys.executable, "-m", "tests.adapters.with_ray", home], home)
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, timeout=1200)
    assert (home / "failures.json").exists(), done.stderr.decode()
    return json.loads((home / "failures.json").read_text())


@pytest.mark.parametrize("check", CHECKS)
def test_on_ray(failures, check):
    assert not failures[f"check_{check}"], failures[f"check_{check}"]
