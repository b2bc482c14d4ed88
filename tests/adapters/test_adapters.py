"""These run in another process: PyTorch and JAX start threads that later forks must not inherit."""

import pytest

from tests.support.batches import steps
from tests.support.processes import checking_process
from tests.support.reference import write
from tests.support.replay import traffic

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def check():
    with checking_process("tests.adapters") as check:
        yield check


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loaders_workers_divide_the_work(check, store, method):
    with store.writer(max_rows=30) as writer:
        writer.write(steps(200))
    check("with_torch:load_in_workers", store.uri, method)


def test_a_data_loader_gives_windows_and_goals(check, store):
    with store.writer(max_rows=15) as writer:
        write(writer, traffic(0, 50, with_next_obs=False))
    check("with_torch:load_windows_and_goals", store.uri)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loaders_workers_decode_pictures_and_pad_cells(check, tmp_path, method):
    check("with_torch:load_cells", tmp_path, method)


def test_streamed_batches_say_only_once_what_they_leave_out(check, store):
    with store.writer() as writer:
        writer.write_episode(steps(3))
        writer.write_episode(steps(3) | {"late": [1, 2, 3]})
    check("with_torch:stream_with_a_late_column", store.uri)


def test_stable_baselines_trains_on_what_its_own_buffer_would_hold(check, tmp_path):
    check("with_sb3:train_all", tmp_path / "buffer.pkl")


def test_the_buffer_follows_each_env_of_a_vector_env_also_after_a_released_pickle(check):
    check("with_sb3:end_only_the_episodes_of_envs_that_were_reset")
    check("with_sb3:go_on_in_a_released_pickle")


def test_a_store_has_the_actions_that_the_env_got_and_training_the_scaled(check, tmp_path):
    check("with_sb3:save_and_load_actions", tmp_path)
    check("with_sb3:save_actions_of_released_pickle", tmp_path / "released")


def test_a_store_that_the_first_release_saved_from_the_buffer_loads_as_it_did(check, tmp_path):
    check("with_sb3:go_on_in_a_released_store", tmp_path / "store")


def test_recorded_actions_are_scaled_if_they_are_tagged_and_else_warned_of(check, tmp_path):
    check("with_sb3:load_recorded_actions", tmp_path)


@pytest.mark.parametrize("codec", ["png", "h264"])
def test_the_buffer_trains_on_a_store_with_a_codec_and_saves_to_it(check, tmp_path, codec):
    check("with_sb3:go_on_in_a_store_with_a_codec", tmp_path, codec)


def test_n_steps_without_gamma_warns(check):
    check("with_sb3:leave_out_gamma")


@pytest.mark.parametrize("name", ["sb3-buffer", "sampled-batches", "streamed-batches"])
def test_an_adapter_that_the_first_release_pickled_opens_whole(check, tmp_path, name):
    check("with_torch:open_released_pickle", name, tmp_path)


def test_the_adapters_public_surface_only_grows(check):
    check("with_torch:check_surface")


# This comes last, since a process that has run JAX cannot safely fork.
def test_batches_go_to_torch_and_jax_as_they_are(check):
    check("with_jax:convert_batches")


def test_rollouts_may_come_from_a_scan_of_jax(check, tmp_path):
    check("with_rollouts:write_scans", tmp_path)


def test_batches_may_be_tensors_with_gradients_in_any_container(check, tmp_path):
    check("with_rollouts:write_tensors", tmp_path)
    check("with_rollouts:add_tensors_by_the_step")
    check("with_rollouts:add_text_in_a_tensordict")
    check("with_rollouts:tag_with_scalars", tmp_path / "scalars")
    check("with_rollouts:tag_lanes_with_a_tensordict", tmp_path / "lanes")


def test_what_torchrl_collects_is_told_how_to_become_a_rollout(check, tmp_path):
    check("with_rollouts:write_as_torchrl_collects", tmp_path / "store")
