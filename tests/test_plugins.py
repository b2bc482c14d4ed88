"""The suite's own plugins, on small suites that these tests plant."""

import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.support.batches import ROOT

pytestmark = pytest.mark.slow


def run_pytest(folder, files, *arguments):
    """Runs with the project's own settings and plugins, and with no others."""
    shutil.copy(ROOT / "pyproject.toml", folder)
    for name, code in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(code))
    plugins = ["-p", "xdist", "-p", "hangs", "-p", "packages", "-p", "tiers"]
    environment = os.environ | {
        "PYTHONPATH": str(ROOT / "tests" / "support"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", *plugins, *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=180
    )


def test_a_test_that_hangs_fails_once_and_the_others_still_run(tmp_path):
    planted = """
        import threading
        def test_before(): pass
        def test_hangs(): threading.Event().wait()
        def test_after(): pass
    """
    files = {"tests/test_planted.py": planted, "tests/test_sound.py": "def test_other(): pass"}
    options = ["--numprocesses=1", "--dist=loadfile", "--override-ini=faulthandler_timeout=2"]
    result = run_pytest(tmp_path, files, *options)
    assert "1 failed, 3 passed" in result.stdout
    assert "FAILED tests/test_planted.py::test_hangs" in result.stdout
    assert result.stderr.count('test_planted.py", line 4 in test_hangs') == 1
    assert result.returncode == 1


def test_quick_leaves_out_what_is_slow_or_needs_a_server(tmp_path):
    mixed = """
        import pytest

        @pytest.fixture
        def s3_server(): pytest.fail("a server was started")

        @pytest.fixture
        def prepared(s3_server): pass

        def test_through_a_fixture(prepared): pass

        @pytest.mark.parametrize("where", ["local", "gcs", "azure_place"])
        def test_through_a_parameter(where): assert where == "local"

        @pytest.mark.slow
        def test_marked(): pytest.fail("a slow test ran")
    """
    heavy = """
        import pytest, a_library_that_is_not_installed
        pytestmark = pytest.mark.slow
    """
    files = {"tests/test_mixed.py": mixed, "tests/test_heavy.py": heavy}
    result = run_pytest(tmp_path, files, "--quick")
    assert "1 passed, 4 deselected" in result.stdout
    assert result.returncode == 0


def test_a_package_that_no_quick_test_calls_fails_the_run(tmp_path):
    tests = {
        "called": "def test_it(): import expstore.called as package; package.work()",
        "imported": "def test_it(): import expstore.imported",
        "skipped": "def test_it(): import expstore.skipped as s; s.work(); pytest.skip()",
        "slow": "@pytest.mark.slow\ndef test_it(): import expstore.slow as package; package.work()",
        "forgotten": "",
    }
    files = {"expstore/__init__.py": ""}
    for package, test in tests.items():
        files[f"expstore/{package}/__init__.py"] = "def work(): pass\nwork()"
        files[f"tests/{package}/test_it.py"] = f"import pytest\n{test}"
    result = run_pytest(tmp_path, files, "--quick", "--every-package", "--numprocesses=1")
    assert "2 passed, 1 skipped" in result.stdout
    untested = re.findall(r"no test under tests/(\w+)", result.stdout)
    assert untested == ["forgotten", "imported", "skipped", "slow"]
    assert result.returncode == 1
