"""Each runs in its own process: PyTorch and JAX start threads that later forks must not inherit."""

import pytest

from tests.support.batches import run_python, steps


def check(module, function, *arguments):
    code = f"""
        import os, sys
        os.environ["JAX_PLATFORMS"] = "cpu"
        from tests.adapters.{module} import {function}
        {function}(*sys.argv[1:])
        print("passed")
    """
    assert run_python(code, *arguments).stdout == "passed\n"


def test_batches_go_to_torch_and_jax_as_they_are():
    check("with_jax", "convert_batches")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loaders_workers_divide_the_work(store, method):
    with store.writer(max_rows=30) as writer:
        writer.write(steps(200))
    check("with_torch", "load_in_workers", store.uri, method)


def test_stable_baselines_trains_on_what_its_own_buffer_would_hold(tmp_path):
    check("with_sb3", "train_all", tmp_path / "buffer.pkl")
