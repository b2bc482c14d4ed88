"""A dry run, and an import that takes nothing."""

import json

import numpy as np
import pytest

import expstore
from expstore.errors import SchemaError, SourceError
from tests.support.batches import steps
from tests.support.commands import run


@pytest.fixture
def source(tmp_path):
    obs = np.arange(26.0)
    np.savez(tmp_path / "a.npz", obs=obs, acts=np.arange(24), rews=np.ones(24), indices=[20])
    return tmp_path / "a.npz"


def test_a_dry_run_shows_what_would_be_stored_and_creates_nothing(source, tmp_path):
    dry = expstore.import_data(source, tmp_path / "store", dry_run=True, tags={"policy": "a"})
    assert not (tmp_path / "store").exists()
    real = expstore.import_data(source, tmp_path / "store", tags={"policy": "a"})
    assert (dry.steps, dry.episodes, dry.notes, dry.layouts) == (24, 2, real.notes, real.layouts)
    store = expstore.open(tmp_path / "store")
    assert dry.first_episode.equals(store.episodes().drop("episode").head(1).collect())
    stored = store.steps(next_obs=True).drop("episode").collect()
    assert dry.first_steps.equals(stored[[*range(5), *range(15, 20)]])
    assert real.first_steps is None


def test_a_dry_run_knows_the_columns_and_the_imports_of_a_read_only_store(source, store, tmp_path):
    expstore.import_data(source, store)
    version = store.version
    again = expstore.import_data(source, expstore.open(store.uri), dry_run=True)
    assert (again.steps, again.first_steps, again.version) == (0, None, version)
    np.savez(tmp_path / "b.npz", **steps(3))
    with pytest.raises(SchemaError, match="column 'obs'"):
        expstore.import_data(tmp_path / "b.npz", store, dry_run=True)
    copy = expstore.import_data(store, tmp_path / "copy", dry_run=True)
    assert (copy.steps, len(copy.first_steps)) == (24, 10)
    assert expstore.open(store.uri).version == version


def test_the_command_prints_the_layout_and_the_first_episode(source, tmp_path):
    printed = run("import", source, tmp_path / "store", "--dry-run").stdout
    assert "layout: episodes end where 'indices' says" in printed
    assert "would import 24 steps, 2 episodes" in printed
    assert "next_obs" in printed
    summary = json.loads(run("import", source, tmp_path / "store", "--dry-run", "--json").stdout)
    assert summary["first_steps"][-1]["next_obs"] == 20
    assert not (tmp_path / "store").exists()


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_a_file_of_which_nothing_is_taken_is_an_error_and_is_not_remembered(store, tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    (folder / "a.csv").write_text("obs,action,reward\n1,2\n3,4,5,6\n")
    with pytest.raises(SourceError, match=r"nothing can be taken from .*a\.csv .*line 2"):
        expstore.import_data(folder, store)
    (folder / "b.csv").write_text("obs,action,reward\n1,2,3\n")
    with pytest.warns(expstore.ExpstoreWarning, match=r"a\.csv: skipped, as nothing can be taken"):
        assert expstore.import_data(folder, store).steps == 1
    assert expstore.import_data(folder, store).steps == 0
    with pytest.raises(SourceError, match="nothing can be taken"):
        expstore.import_data(folder / "a.csv", store)


def test_episodes_that_are_only_an_observation_give_nothing(store, tmp_path):
    np.savez(tmp_path / "a.npz", obs=[1.0], action=[0], reward=[0.0])
    with pytest.raises(SourceError, match="1 episode had only an observation"):
        expstore.import_data(tmp_path / "a.npz", store, align="led", boundaries="files")
    (tmp_path / "empty.csv").write_text("obs,action,reward\n")
    assert expstore.import_data(tmp_path / "empty.csv", store).steps == 0
