import h5py
import numpy as np
import polars as pl
import pytest

from expstore.convert.arrays import reading
from expstore.convert.containers import chunks


@pytest.fixture(params=[2**15, 3], autouse=True)
def _rows_in_a_chunk(request, monkeypatch):
    for module in (reading, chunks):
        monkeypatch.setattr(module, "CHUNK_ROWS", request.param)


@pytest.fixture
def save(tmp_path):
    def saved(arrays, name="a.npz"):
        path = tmp_path / name
        if name.endswith(".npz"):
            np.savez_compressed(path, **arrays)
        elif name.endswith(".parquet"):
            pl.DataFrame(arrays).write_parquet(path)
        else:
            with h5py.File(path, "w") as file:
                file.update(arrays)
        return path

    return saved
