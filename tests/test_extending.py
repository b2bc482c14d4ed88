"""The extensions in docs/architecture.md, added to a copy of the package just as the page says."""

import os
import re
import shutil

import pytest

from tests.support.batches import ROOT, run_python

pytestmark = pytest.mark.slow


def patched(text, diff):
    """Each line with a plus goes after the line that was last matched, or takes its place."""
    lines = text.splitlines()
    at = 0
    for change in diff.splitlines():
        mark, line = change[0], change[1:]
        if mark == "+":
            lines.insert(at, line)
        else:
            at = lines.index(line, at)
        if mark == "-":
            del lines[at]
        else:
            at += 1
    return "\n".join(lines) + "\n"


def extend(site):
    page = (ROOT / "docs" / "architecture.md").read_text()
    for language, path, code in re.findall(r"```(\w+)\n# (\S+\.py)\n(.*?)```", page, re.DOTALL):
        file = site / path
        file.write_text(patched(file.read_text(), code) if language == "diff" else code)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("extended")
    # The compiled kernels are copied too, which saves compiling them again.
    shutil.copytree(ROOT / "expstore", site / "expstore")
    extend(site)
    return site


def run(code, site, folder):
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONWARNINGS": "error"}
    run_python(code, cwd=folder, env=environment)


def test_a_new_kind_of_column_goes_through_shards_polars_and_rings(site, tmp_path):
    code = """
        import numpy as np, pytest, expstore

        tick = np.timedelta64(1, "us")
        times = np.datetime64("2026-01-01T00:00:00.000001") + np.arange(6).reshape(3, 2) * tick
        batch = {"obs": times, "next_obs": times + tick, "at": times[:, 0], "reward": np.zeros(3)}
        for format in ("parquet", "jsonl"):
            with expstore.open(format, "a").writer(format=format) as writer:
                writer.write(batch)
                with pytest.raises(expstore.errors.SchemaError, match="'at' has a NaT"):
                    writer.write(batch | {"at": np.full(3, "NaT", times.dtype)})
            store = expstore.open(format)
            assert store.steps().collect()["at"].to_list() == times[:, 0].tolist()
            pool = expstore.RingBuffer(3)
            pool.add(batch)
            for rows in (store.read(), store.ring().all(), pool.all()):
                for name, values in batch.items():
                    np.testing.assert_array_equal(rows[name], values, strict=True)
    """
    run(code, site, tmp_path)


def test_a_new_plan_serves_every_sampler(site, tmp_path):
    code = """
        import numpy as np, expstore

        ring = expstore.RingBuffer(20, seed=0)
        ring.add({"obs": np.zeros(20), "next_obs": np.zeros(20), "terminated": np.arange(20) == 19})
        prioritized = expstore.Prioritized(ring)
        mixture = expstore.Mixture([(ring, 1), (prioritized, 1)])
        for sampler in (ring, prioritized, mixture):
            batch = sampler.sample(200, horizon=5)
            assert (batch["steps_left"] == np.minimum(19 - batch["t"], 5)).all()
    """
    run(code, site, tmp_path)


def test_a_new_format_is_recognised_and_can_be_named(site, tmp_path):
    code = """
        import numpy as np, expstore

        fields = [("observations", "f4", 2), ("rewards", "f8"), ("terminals", "?")]
        np.save("steps.npy", np.array([((0, 1), 1, 0), ((2, 3), 2, 1), ((4, 5), 4, 1)], fields))
        for store, format in (("found", None), ("named", "records")):
            assert expstore.import_data("steps.npy", store, format=format).formats == ["records"]
            episodes = expstore.open(store).episodes().collect()
            assert episodes["episode_return"].to_list() == [3, 4]
    """
    run(code, site, tmp_path)
