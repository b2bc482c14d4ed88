import os
import re
import subprocess
import sys
import zipfile

import pytest

from tests.support.batches import ROOT, run_python

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", "\n".join(blocks)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"expstore/py.typed", "expstore/replay/kernels/gather.py"} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    code = "import expstore.cli; print(expstore.__file__); expstore.cli.main()"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(
        [sys.executable, "-c", code, "demo"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path / "site"))


def test_a_missing_extra_says_what_to_install():
    code = """
        import sys
        sys.modules.update(gymnasium=None, s3fs=None)
        import expstore
        for call in (lambda: expstore.record, lambda: expstore.open("s3://bucket/store")):
            try:
                call()
            except ImportError as error:
                print(isinstance(error, expstore.ExpstoreError), str(error).split()[-1])
    """
    assert run_python(code).stdout == "True '.[gym]'\nTrue '.[s3]'\n"
