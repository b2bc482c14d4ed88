"""Checks that need Ray. `test_ray.py` runs them."""

import json
import os
import shutil
import signal
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import ray
from polars.testing import assert_frame_equal

import expstore
from expstore.adapters.ray import Sink
from expstore.adapters.rllib import output_writer
from expstore.cli.app import app
from expstore.errors import UsageError, WorkerError
from tests.support.batches import assert_same, steps
from tests.support.filming import COLLECTING, Filming, assert_collected
from tests.support.ray import start
from tests.support.scenes import filmed

TIMES = ["episode", "started_at", "ended_at"]


def policy_that_dies(marker, at):
    """The first process to reach this many steps is killed."""
    calls = [0]

    def policy(obs):
        calls[0] += 1
        if calls[0] == at and not os.path.exists(marker):
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.004)
        return int(obs[2] > 0)

    return policy


def check_collect_records_cameras_and_cells_as_it_does_locally(folder):
    local = expstore.collect(Filming, folder / "a", **COLLECTING)
    remote = expstore.collect(Filming, folder / "b", workers=2, engine="ray", **COLLECTING)
    assert_collected(remote)
    assert_same(remote.read("thought"), local.read("thought"))
    expstore.open(folder / "b").verify()


def check_collect_survives_a_kill_with_the_local_result(folder):
    options = {"episodes": 10, "seed": 3, "max_rows": 20}
    local = expstore.collect("CartPole-v1", folder / "a", policy=lambda o: int(o[2] > 0), **options)
    done = []
    policy = policy_that_dies(folder / "died", 150)
    options |= {"workers": 2, "engine": "ray", "progress": done.append}
    with pytest.warns(expstore.ExpstoreWarning, match="worker died"):
        remote = expstore.collect("CartPole-v1", folder / "b", policy=policy, **options)
    expstore.open(folder / "b").verify()
    assert_same(expstore.open(folder / "b").read(), local.read())
    assert_same(remote.ring(seed=0).sample(9), local.ring(seed=0).sample(9))
    assert sum(done) == 10


def check_collect_resumes_what_either_engine_began(folder):
    collect = partial(expstore.collect, "CartPole-v1", episodes=12, seed=3, tags={"round": 1})
    whole = collect(folder / "a", policy=lambda obs: int(obs[2] > 0))
    broken = whole.read()["obs"][-1]

    def failing(obs):
        if (obs == broken).all():
            # The other worker usually ends meanwhile, and is then committed.
            time.sleep(2)
            raise KeyError("the last step of the last episode")
        return int(obs[2] > 0)

    store = expstore.open(folder / "b", "x")
    collect(store, policy=failing, episodes=2)
    on_ray = partial(collect, store, workers=2, engine="ray", resume=True)
    with pytest.raises(WorkerError, match="the last step"):
        on_ray(policy=failing)
    store.refresh()
    for present in (store.info()["episodes"], 12):
        done = []
        result = on_ray(policy=lambda obs: int(obs[2] > 0), progress=done.append)
        assert (done[0], sum(done)) == (present, 12)
        assert result.fingerprint() == store.fingerprint() == whole.fingerprint()


def check_evaluate_survives_a_kill_with_the_local_result(folder):
    options = {"env": "CartPole-v1", "name": "a", "episodes": 12}
    local = expstore.evaluate(lambda obs: int(obs[2] > 0), store=folder / "a", **options)
    policy = policy_that_dies(folder / "died", 200)
    with pytest.warns(expstore.ExpstoreWarning, match="worker died"):
        remote = expstore.evaluate(policy, store=folder / "b", workers=2, engine="ray", **options)
    assert_frame_equal(remote.drop(TIMES), local.drop(TIMES))
    assert expstore.open(folder / "b").log()["episodes"].sum() == 12


def check_the_command_and_a_failure(folder):
    for engine in ("local", "ray"):
        arguments = ["collect", "CartPole-v1", f"{folder}/{engine}", "--steps=50", "--seed=0"]
        app([*arguments, "--engine", engine], standalone_mode=False)
    assert_same(expstore.open(folder / "ray").read(), expstore.open(folder / "local").read())
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        expstore.collect("CartPole-v1", folder / "c", policy=lambda _: 1 / 0, steps=5, engine="ray")
    with pytest.raises(ValueError, match="cannot reach memory"):
        expstore.collect("CartPole-v1", "memory://a", steps=5, engine="ray")


def check_a_dataset_goes_to_ray_and_comes_back_in_one_commit(folder):
    store = expstore.open(folder / "a", "x")
    with store.writer(max_rows=10) as writer:
        pixels = np.arange(43 * 6, dtype=np.uint8).reshape(43, 2, 3)
        batch = {
            "pixels": pixels,
            "word": list("ab" * 22)[:43],
            "truncated": np.arange(43) % 5 == 4,
            # In other people's rows these would end episodes, and tell them apart.
            "done": np.arange(43) % 2 == 0,
            "agent": np.arange(43) % 3,
        }
        writer.write(steps(43) | batch)
    rows = store.to_ray().materialize()
    assert (rows.count(), rows.num_blocks() > 1) == (43, True)
    # Ray's own shuffles and aggregates would start several more processes.
    table = pa.concat_tables(ray.get(rows.to_arrow_refs()))
    parts = np.array_split(np.random.default_rng(0).permutation(43), 3)
    shuffled = ray.data.from_arrow([table.take(part) for part in parts])
    for name, source in (("whole", rows), ("shuffled", shuffled)):
        copy = expstore.open(folder / name, "x")
        source.write_datasink(Sink(copy, tags={"from": "ray"}))
        copy.verify()
        assert (copy.log()["steps"] > 0).sum() == 1
        found, expected = copy.read(), store.read()
        order = np.argsort(found["reward"])
        for column in expected.keys() - {"episode"}:
            assert_same(found[column][order], expected[column], column)

    finished = store.where(pl.col("outcome") != "unfinished")
    derived = finished.with_columns(expstore.return_to_go()).to_ray(["return_to_go", "pixels"])
    with mock.patch("expstore.dataset.ray_source.partial", wraps=partial) as made:
        selected = derived.select_columns(["return_to_go"]).take_all()
    assert max(row["return_to_go"] for row in selected) == sum(range(35, 40))
    assert [column.name for column in made.call_args.args[2].columns] == ["return_to_go"]


def check_to_ray_names_a_column_that_it_leaves_out(folder):
    store = expstore.open(folder, "x")
    with store.writer() as writer:
        writer.write_episode(steps(2))
        writer.write_episode(steps(2) | {"late": [1, 2]})
    with pytest.warns(expstore.ExpstoreWarning, match="left out 'late'"):
        assert "late" not in store.to_ray().take(1)[0]


def check_a_run_works_in_tasks(folder):
    @ray.remote
    def work(store):
        with store.run("shared") as run:
            run.increment("steps", int(run.get_weights("latest")["w"][0]))

    store = expstore.open(folder, "x")
    with store.run("shared") as run:
        run.put_weights("latest", {"w": np.array([7])})
        ray.get([work.remote(store) for _ in range(2)])
        run.flush()
        assert run.counter("steps") == 14


def check_a_local_path_on_several_nodes_gets_a_warning(folder):
    with (
        mock.patch("ray.nodes", return_value=[{"Alive": True}] * 3),
        pytest.warns(
            expstore.ExpstoreWarning, match="local path, and this Ray cluster has 3 nodes"
        ),
    ):
        Sink(folder)


def check_rllib_reads_an_export(folder):
    from ray.rllib.algorithms.bc import BCConfig
    from ray.rllib.offline.offline_prelearner import OfflinePreLearner

    store = expstore.collect("CartPole-v1", folder / "a", episodes=3, seed=0)
    expstore.export_data(store, folder / "out", format="rllib")
    batch = ray.data.read_parquet(str(folder / "out")).take_batch(1000)
    reader = mock.Mock(config=BCConfig())
    episodes = OfflinePreLearner._map_to_episodes(reader, batch)["episodes"]
    expected = store.read()
    assert_same(
        np.stack([episode.get_observations(1) for episode in episodes]), expected["next_obs"]
    )
    assert [episode.is_terminated for episode in episodes] == expected["terminated"].tolist()


def check_agents_that_come_in_different_blocks_keep_their_tag(folder):
    def block(agent):
        return pa.table(
            {"episode": [7, 7], "t": [0, 1], "agent": [agent] * 2, "terminated": [False, True]}
        )

    store = expstore.open(folder, "x")
    ray.data.from_arrow([block("left"), block("right")]).write_datasink(Sink(store))
    episodes = store.episodes().select("agent", "source_episode", "episode_length").collect()
    assert sorted(episodes.rows()) == [("left", 7, 2), ("right", 7, 2)]


def check_rllib_writes_through_its_configuration(folder):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
    from ray.rllib.evaluation.rollout_worker import RolloutWorker

    output = {"format": "json", "path": str(folder), "max_num_samples_per_file": 40}
    config = (
        PPOConfig()
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .env_runners(num_env_runners=0, rollout_fragment_length=25, num_envs_per_env_runner=2)
        .offline_data(output=output_writer, output_config=output)
    )
    worker = RolloutWorker(
        env_creator=lambda _: gym.make("CartPole-v1"),
        default_policy_class=PPOTorchPolicy,
        config=config,
    )
    batches = [worker.sample().as_multi_agent()["default_policy"] for _ in range(2)]
    worker.stop()
    store = expstore.open(folder)
    assert [Path(path).suffix for path in store.files()] == [".jsonl"] * 3
    assert isinstance(json.loads(Path(store.files()[0]).read_text().split()[0])["obs"], str)
    ours = (
        store.steps(next_obs=True)
        .join(store.episodes(), "episode")
        .sort("source_episode", "t")
        .collect()
    )
    theirs = {
        name: np.concatenate([batch[name] for batch in batches])
        for name in ("eps_id", "t", "new_obs", "terminateds")
    }
    order = np.lexsort((theirs["t"], theirs["eps_id"]))
    for name, column in zip(theirs, ("source_episode", "t", "next_obs", "terminated"), strict=True):
        assert ours[column].to_list() == theirs[name][order].tolist()


def check_pictures_are_decoded_for_ray_and_encoded_by_the_sink(folder):
    frames = filmed(21)
    source = expstore.open(folder / "a", "a")
    with source.writer(codecs={"obs": expstore.Codec("h264", gop=6)}, max_rows=8) as writer:
        writer.write(
            {"obs": frames[:-1], "next_obs": frames[1:], "terminated": np.arange(20) == 19}
        )
    rows = source.to_ray()
    rows.random_shuffle(seed=0).write_datasink(Sink(folder / "b", codecs={"obs": "png"}))
    copy = expstore.open(folder / "b")
    assert copy.schema["obs"].codec.name == "png"
    assert_same(copy.read(["obs", "next_obs"]), source.read(["obs", "next_obs"]))


def check_variable_lengths_and_bytes_go_through_ray(folder):
    dtypes = {"obs": "float32[*,2]", "mask": "bool[*]", "blob": "bytes"}
    lengths = [2, 2, 0, 0, 1, 3, 4]
    arrays = [np.full((length, 2), length, np.float32) for length in lengths]
    source = expstore.open(folder / "a", "a")
    with source.writer(dtypes=dtypes, max_rows=2) as writer:
        batch = {"obs": arrays[:-1], "next_obs": arrays[1:], "terminated": np.arange(6) == 5}
        masks = [np.arange(length) % 2 == 0 for length in lengths[:-1]]
        writer.write(batch | {"mask": masks, "blob": [b"\0" * length for length in lengths[:-1]]})
    rows = source.to_ray()
    taken = sorted(rows.take_all(), key=lambda row: row["t"])
    assert [row["obs"].tolist() for row in taken] == [array.tolist() for array in arrays[:-1]]

    # Ray gives each of these small blocks a fixed shape of its own.
    mapped = rows.map_batches(lambda batch: batch, batch_size=2).materialize()
    expected = source.steps(next_obs=True).drop("episode").collect()
    for name, given in (("b", rows), ("c", mapped), ("d", rows.repartition(6))):
        given.write_datasink(Sink(folder / name, dtypes=dtypes))
        copy = expstore.open(folder / name).steps(next_obs=True).drop("episode").collect()
        assert_frame_equal(copy, expected, check_column_order=False)
    with pytest.warns(expstore.ExpstoreWarning, match="'mask' varies in shape.*dtypes="):
        source.to_ray(["episode", "t", "mask"]).write_datasink(Sink(folder / "e"))


def check_rllibs_new_stack_is_refused(folder):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.offline_data(output=output_writer, output_config={"path": str(folder)})
    for batch_mode in ("truncate_episodes", "complete_episodes"):
        with pytest.raises(UsageError, match="would store nothing on RLlib's new API stack"):
            config.env_runners(batch_mode=batch_mode).build_algo()


if __name__ == "__main__":
    home = Path(sys.argv[1])
    temporary = start()
    failures = {}
    try:
        for name, check in list(globals().items()):
            if name.startswith("check_") and any(word in name for word in sys.argv[2:] or [""]):
                try:
                    check(home / name)
                    failures[name] = ""
                except BaseException:  # noqa: BLE001 (its test reports it)
                    failures[name] = traceback.format_exc()
    finally:
        ray.shutdown()
        shutil.rmtree(temporary)
    (home / "failures.json").write_text(json.dumps(failures))
