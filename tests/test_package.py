import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.batches import ROOT, run_python


def lend_compiled_kernels(site):
    """Spares a copy of the package from compiling them. Numba checks that the sources match."""
    for index in ROOT.glob("expstore/**/__pycache__/*.nbi"):
        cache = site / index.parent.relative_to(ROOT)
        cache.mkdir(exist_ok=True)
        for compiled in index.parent.glob(f"{index.stem}.*"):
            shutil.copy(compiled, cache)


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"expstore/py.typed", "expstore/analysis/report/report.html"} <= set(
            wheel.namelist()
        )
        wheel.extractall(tmp_path / "site")
    lend_compiled_kernels(tmp_path / "site")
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


@pytest.mark.slow
def test_a_missing_extra_says_what_to_install():
    code = """
        import sys
        sys.modules.update(gymnasium=None, s3fs=None)
        import expstore, pydoc
        from expstore import *
        assert "RingBuffer" in pydoc.render_doc(expstore)
        for call in (lambda: record(None, "store"), lambda: expstore.open("s3://bucket/store")):
            try:
                call()
            except ImportError as error:
                print(isinstance(error, expstore.ExpstoreError), str(error).split()[-1])
    """
    assert run_python(code).stdout == "True '.[gym]'\nTrue '.[s3]'\n"


@pytest.mark.slow
def test_a_ring_on_its_own_loads_no_library_for_files():
    code = """
        import sys
        import expstore
        ring = expstore.RingBuffer(9)
        ring.add({"obs": [0.0, 1.0], "task": ["push", "pull"]})
        ring.sample(1)
        print(sorted({"fsspec", "msgspec", "polars", "pyarrow"} & set(sys.modules)))
    """
    assert run_python(code).stdout == "[]\n"
