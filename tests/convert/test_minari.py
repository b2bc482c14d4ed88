"""Exports and imports, checked against Minari itself."""

import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest

import expstore
from expstore.errors import ArgumentError, SchemaError
from tests.support.batches import assert_same, steps
from tests.support.envs import Sampling
from tests.support.sources import CORE, SPACE, imported, says

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: Sampling(SPACE)])
def test_minari_loads_an_export(store, tmp_path, monkeypatch, env):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    expstore.collect(env, store, episodes=3, seed=0, tags={"policy": "random"})
    expstore.export_data(store, tmp_path / "mine-v0", format="minari")
    loaded, table = minari.load_dataset("mine-v0"), store.episodes().collect()
    assert (loaded.total_steps, loaded.total_episodes) == (len(store), 3)
    made = loaded.recover_environment() if isinstance(env, str) else env()
    assert loaded.observation_space == made.observation_space
    described = loaded.storage.get_episode_metadata(range(3))
    for episode, row, about in zip(loaded, table.to_dicts(), described, strict=True):
        ours = store.episode(row["episode"])
        assert_same(episode.actions, ours["action"])
        assert_same(episode.rewards, ours["reward"])
        theirs = episode.observations
        obs = ours["next_obs"]
        assert_same(
            *((theirs[1:], obs) if isinstance(env, str) else (theirs["pixels"][1:], obs["pixels"]))
        )
        assert (about["seed"], about["policy"]) == (row["reset_seed"], "random")
    assert (
        imported(tmp_path / "mine-v0")[0].envs()[0]["action_space"]
        == store.envs()[0]["action_space"]
    )


def test_minari_loads_minigrids_missions_as_text(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    expstore.collect("minigrid:MiniGrid-Empty-5x5-v0", store, episodes=1, seed=0)
    expstore.export_data(store, tmp_path / "mine-v0", format="minari")
    [episode] = minari.load_dataset("mine-v0")
    assert set(episode.observations["mission"]) == {"get to the green goal square"}


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("jpeg", [False, True])
def test_what_minari_writes_imports(store, tmp_path, monkeypatch, storage, jpeg):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    with warnings.catch_warnings(action="ignore"):
        played = Sampling(SPACE)
        played.action_space = SPACE["pair"]
        collector = minari.DataCollector(played, data_format=storage, jpeg_encoding=jpeg)
        with expstore.record(collector, store) as env:
            for seed in range(2):
                env.reset(seed=seed)
                while not any(env.step(env.action_space.sample())[2:4]):
                    pass
            theirs = collector.create_dataset("theirs-v0")
        # It leaves a temporary folder to the garbage collector, which would warn in a later test.
        collector._tmp_dir.cleanup()
    back, result = imported(tmp_path / "minari")
    expected, found = store.read(CORE), back.read(CORE)
    if jpeg:
        assert says(result, "JPEG")
        expected["obs"]["pixels"] = np.concatenate([e.observations["pixels"][:-1] for e in theirs])
        expected["next_obs"]["pixels"] = found["next_obs"]["pixels"]
    assert_same(found, expected)
    assert back.episodes().collect()["reset_seed"].to_list() == [0, 1]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


@pytest.fixture
def plain(store):
    with store.writer() as writer:
        writer.write(steps(3, ends="terminated"))
    return store


@pytest.mark.parametrize("id", ["medium-v0", "pendulum/medium-v0", "lab/pendulum/medium-v12"])
def test_the_id_is_the_path_in_minaris_root(plain, root, id):
    expstore.export_data(plain, root / id, format="minari")
    assert list(minari.list_local_datasets()) == [id]
    assert (minari.load_dataset(id).id, minari.load_dataset(id).total_steps) == (id, 3)


@pytest.mark.parametrize("id", ["medium", "a b-v0", "p/medium-v0", "data/a-v0", "kept-v0/a-v0"])
def test_a_place_that_minari_would_not_list_is_refused(plain, root, id):
    expstore.export_data(plain, root / "kept-v0", format="minari")
    before = set(root.rglob("*"))
    with pytest.raises(ArgumentError, match="list"):
        expstore.export_data(plain, root / id, format="minari")
    assert (set(root.rglob("*")), list(minari.list_local_datasets())) == (before, ["kept-v0"])


def test_outside_the_root_a_note_says_where_the_folder_belongs(plain, root, tmp_path):
    assert says(expstore.export_data(plain, tmp_path / "a", format="minari"), "do not move")
    assert minari.MinariDataset(tmp_path / "a/data").total_steps == 3
    assert says(expstore.export_data(plain, tmp_path / "a-v0", format="minari"), f"{root}/a-v0")
    root.mkdir()
    (tmp_path / "a-v0").rename(root / "a-v0")
    assert list(minari.list_local_datasets()) == ["a-v0"]


@pytest.mark.parametrize(("size", "version"), [(31, "0.5.3"), (32, "0.5.4")])
def test_images_are_kept_from_a_minari_that_would_decode_them(store, root, size, version):
    space = gym.spaces.Box(0, 255, (size, size), np.uint8)
    expstore.collect(lambda: Sampling(space), store, episodes=1)
    expstore.export_data(store, root / "pixels-v0", format="minari")
    loaded = minari.load_dataset("pixels-v0")
    assert loaded.minari_version == version
    assert_same(loaded[0].observations[:-1], store.read()["obs"])


def test_keys_with_a_slash_become_nested(store, root):
    box = gym.spaces.Box(-1, 1, (2,))
    space = gym.spaces.Dict({"arm/joints": box, "arm/hand/grip": box, "goal": box})
    expstore.collect(lambda: Sampling(space), store, episodes=1)
    assert says(expstore.export_data(store, root / "arm-v0", format="minari"), "became nested")
    loaded = minari.load_dataset("arm-v0")
    assert_same(loaded[0].actions, store.read()["action"])
    assert loaded.observation_space["arm"]["hand"]["grip"] == box


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"logp": [1], "info": {"logp": [2]}}, "would both be Minari's 'infos/logp'"),
        ({"info": {".": [1]}}, "HDF5 cannot name"),
    ],
)
def test_names_that_hdf5_cannot_hold_are_refused(store, root, columns, message):
    with store.writer() as writer:
        writer.write(steps(1) | columns)
    with pytest.raises(SchemaError, match=message):
        expstore.export_data(store, root / "a-v0", format="minari")


def test_minari_knows_an_exports_card_and_normalises_by_it(store, root):
    expstore.collect("CartPole-v1", store, episodes=2, seed=0)
    reference = {"Acrobot-v1": [-500, -80], "CartPole-v1": [20, 500]}
    store.describe(description="Random", authors="Ada", author_email="a@b.c", reference=reference)
    expstore.export_data(store, root / "mine-v0", format="minari")
    loaded = minari.load_dataset("mine-v0")
    assert minari.get_normalized_score(loaded, np.array([20, 260])).tolist() == [0, 0.5]
    about = loaded.storage.metadata
    assert (about["description"], about["author"]) == ("Random", {"Ada"})
    assert about["author_email"] == {"a@b.c"}
    assert imported(root / "mine-v0")[0].card["reference"] == reference


def test_what_minari_says_of_a_dataset_becomes_the_card(root):
    about = {"description": "Pushing", "algorithm_name": "left"}
    with warnings.catch_warnings(action="ignore"):
        collector = minari.DataCollector(gym.make("CartPole-v1"))
        collector.reset(seed=0)
        while not collector.step(0)[2]:
            pass
        scores = {"ref_min_score": 22.5, "ref_max_score": 500.0}
        collector.create_dataset("theirs-v0", author="Ada", **scores, **about)
    collector._tmp_dir.cleanup()
    card = imported(root)[0].card
    known = {"authors": ["Ada"], "reference": {"CartPole-v1": [22.5, 500.0]}}
    assert card == about | known | {"num_episodes_average_score": 100}


def test_only_the_same_dataset_is_said_to_have_changed(root, store):
    def import_anew(id, length):
        source = expstore.open(f"memory://{length}", "x")
        with source.writer() as writer:
            writer.write(steps(length, ends="terminated"))
        expstore.export_data(source, root / id, format="minari", overwrite=True)
        result = expstore.import_data(root / id, store)
        return result.steps, says(result, "had changed")

    assert import_anew("door/human-v2", 2) == (2, False)
    assert import_anew("door/expert-v2", 3) == (3, False)
    assert import_anew("pen/human-v2", 4) == (4, False)
    assert import_anew("door/human-v2", 5) == (5, True)


def test_a_dataset_that_has_grown_and_moved_adds_only_the_rest(root, store):
    with warnings.catch_warnings(action="ignore"):
        collector = minari.DataCollector(gym.make("CartPole-v1"), data_format="arrow")
        for seed in range(2):
            collector.reset(seed=seed)
            while not collector.step(0)[2]:
                pass
            if seed == 0:
                dataset = collector.create_dataset("theirs-v0")
                expstore.import_data(root / "theirs-v0", store)
        collector.add_to_dataset(dataset)
    collector._tmp_dir.cleanup()
    result = expstore.import_data((root / "theirs-v0").rename(root / "moved-v0"), store)
    assert (result.episodes, says(result, "had grown")) == (1, True)
