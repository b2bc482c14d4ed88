"""These run in other processes: PyTorch and JAX start threads that later forks must not inherit."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.batches import steps

pytestmark = pytest.mark.slow
_CALL = "from tests.adapters.{module} import {function}; {function}(*arguments)"


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def check(process, module, function, *arguments):
    code = _CALL.format(module=module, function=function)
    process.submit(exec, code, {"arguments": arguments}).result()


@pytest.fixture(scope="module")
def torch_process():
    """One process serves these tests, since importing PyTorch takes longer than most of them."""
    with new_process() as process:
        yield process


def test_batches_go_to_torch_and_jax_as_they_are(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with new_process() as process:
        check(process, "with_jax", "convert_batches")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loaders_workers_divide_the_work(torch_process, store, method):
    with store.writer(max_rows=30) as writer:
        writer.write(steps(200))
    check(torch_process, "with_torch", "load_in_workers", store.uri, method)


def test_streamed_batches_say_only_once_what_they_leave_out(torch_process, store):
    with store.writer() as writer:
        writer.write_episode(steps(3))
        writer.write_episode(steps(3) | {"late": [1, 2, 3]})
    check(torch_process, "with_torch", "stream_with_a_late_column", store.uri)


def test_stable_baselines_trains_on_what_its_own_buffer_would_hold(torch_process, tmp_path):
    check(torch_process, "with_sb3", "train_all", tmp_path / "buffer.pkl")


def test_a_store_has_the_actions_that_the_env_got_and_training_the_scaled(torch_process, tmp_path):
    check(torch_process, "with_sb3", "save_and_load_actions", tmp_path)
    check(torch_process, "with_sb3", "save_actions_of_released_pickle", tmp_path / "released")


def test_n_steps_without_gamma_warns(torch_process):
    check(torch_process, "with_sb3", "leave_out_gamma")


@pytest.mark.parametrize("name", ["sb3-buffer", "sampled-batches", "streamed-batches"])
def test_an_adapter_that_the_first_release_pickled_opens_whole(torch_process, tmp_path, name):
    check(torch_process, "with_torch", "open_released_pickle", name, tmp_path)


def test_the_adapters_public_surface_only_grows(torch_process):
    check(torch_process, "with_torch", "check_surface")
