"""Kernels run wherever expstore is installed, whether or not they can be kept on disk."""

import errno
import importlib.util
import os
import tempfile

import pytest
from numba.core import caching as numba_caching
from numba.core import config

import expstore
from expstore.replay.kernels import compiling

KERNEL = """
from expstore.replay.kernels.compiling import kernel

@kernel
def double(number):
    return 2 * number
"""


def import_kernel(folder):
    """A new kernel each time, as a new process would get."""
    spec = importlib.util.spec_from_file_location(__name__, folder / "package/kernel.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.double


@pytest.fixture
def read_only(tmp_path, monkeypatch):
    """Files stand where Numba would make its folders, since permissions do not stop root."""
    (tmp_path / "package").mkdir()
    (tmp_path / "package/kernel.py").write_text(KERNEL)
    (tmp_path / "package/__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    compiling._warn_once.cache_clear()
    yield tmp_path
    monkeypatch.undo()
    config.reload_config()


def test_a_read_only_install_keeps_its_kernels_in_a_private_temporary_folder(read_only):
    assert import_kernel(read_only)(21) == 42
    (folder,) = (read_only / "temporary").iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    again = import_kernel(read_only)
    assert again(4) == 8
    assert sum(again.stats.cache_hits.values()) == 1
    assert config.CACHE_DIR == ""


@pytest.mark.parametrize("obstacle", ["a file", "a folder open to all", "a link"])
def test_with_no_private_folder_kernels_are_compiled_after_one_warning(read_only, obstacle):
    place = read_only / f"temporary/expstore-kernels-{os.getuid()}"
    if obstacle == "a file":
        place.touch()
    elif obstacle == "a link":
        place.symlink_to(read_only / "package")
    else:
        place.mkdir()
        place.chmod(0o777)
    with pytest.warns(expstore.ExpstoreWarning, match="set NUMBA_CACHE_DIR") as caught:
        kernels = [import_kernel(read_only) for _ in range(2)]
    assert len(caught) == 1
    assert kernels[0](21) == 42
    assert not list(read_only.rglob("*.nb?"))


def test_a_kernel_runs_though_its_cache_is_over_quota(read_only, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(numba_caching.IndexDataCacheFile, "save", refuse)
    with pytest.warns(expstore.ExpstoreWarning, match="quota"):
        assert import_kernel(read_only)(21) == 42
