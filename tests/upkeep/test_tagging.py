"""`Store.tag`: labels that are given after the steps were stored."""

import pickle
import subprocess

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import expstore
from expstore.errors import (
    AccessDeniedError,
    ArgumentError,
    DamageError,
    NotFoundError,
    QueryError,
    SchemaError,
)
from expstore.storage.log import checkpoints
from expstore.storage.tables import label_files
from expstore.upkeep import vacuuming
from tests.support.batches import ROOT, python_command, run_python, steps, warns_once
from tests.support.calls import before_the_next_commit
from tests.support.places import Place


def fill(store, *tags):
    """An episode of two steps for each dict of tags. Episode n has the return 4n + 1."""
    with store.writer() as writer:
        for number, given in enumerate(tags):
            writer.write_episode(steps(2, 2 * number, ends="terminated"), tags=given)
    return store


def column(dataset, name):
    return dataset.episodes().collect()[name].to_list()


@pytest.fixture
def four(store):
    return fill(store, *({"policy": name} for name in "aabb"))


@pytest.mark.parametrize(
    "which",
    [
        pl.col("policy") == "b",
        "policy = 'b' AND episode_return > 1",
        [3, 2, 3],
        range(2, 4),
        {2, np.int32(3)},
        np.array([2, 3], np.uint8),
        pl.Series([2, 3]),
        pa.array([2, 3]),
    ],
)
def test_episodes_are_tagged_by_a_condition_or_by_ids_in_one_commit(four, which):
    files = four.files()
    version = four.version
    assert four.tag(which, success=True, score=np.float32(0.5), which="x") == 2
    assert (four.version, four.files()) == (version + 1, files)
    assert four.log(1).select("operation", "episodes", "detail").row(0) == (
        "tag",
        2,
        "success, score, which",
    )
    for dataset in (four, expstore.open(four.uri)):
        assert column(dataset, "success") == [None, None, True, True]
        assert column(dataset, "score") == [None, None, 0.5, 0.5]
        assert dataset.where("success").read()["reward"].tolist() == [4, 5, 6, 7]
    assert "success" not in expstore.open(four.uri, version=version).episodes().collect().columns


def test_the_later_commit_wins_and_earlier_versions_keep_their_values(place, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    store = fill(place.open("a"), {"grade": 0}, {"grade": 0})
    behind = place.open("a")
    history = {store.version: [0, 0]}
    for tagger, id, grade in [(store, 0, 1), (behind, 0, 2), (store, 1, None), (behind, 1, 3)] * 2:
        earlier = list(history.values())[-1]
        assert tagger.tag(id, grade=grade) == 1
        history[tagger.version] = [grade if n == id else earlier[n] for n in range(2)]
    assert len(place.paths("_checkpoints")) > 2
    for version, grades in history.items():
        assert column(place.open(version=version), "grade") == grades


def test_a_dataset_that_was_made_before_stays_as_it_was(four):
    dataset = four.where("policy = 'a'")
    four.tag(0, policy="b")
    assert column(pickle.loads(pickle.dumps(dataset)), "episode") == [0, 1]
    assert column(four.where("policy = 'a'"), "episode") == [1]


COLUMNS = {"episode": [3, 0], "ok": [True, None], "policy": [None, "=1+1"], "n": [7, 8]}


@pytest.mark.parametrize(
    "table",
    [
        COLUMNS,
        pl.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS).cast({"episode": pl.UInt8, "n": pl.Int8, "policy": pl.Categorical}),
        pl.concat([pl.DataFrame(COLUMNS)] * 2).with_columns(empty=None),
        pa.table(COLUMNS),
    ],
)
def test_a_table_gives_each_episode_its_own_values_and_a_null_clears(four, table):
    assert four.tag(table) == 2
    assert four.episodes().collect()[:, 9:].to_dict(as_series=False) == {
        "n": [8, None, None, 7],
        "ok": [None, None, None, True],
        "policy": ["=1+1", "a", "b", None],
    }


def test_a_list_may_have_integers_among_its_floats(four):
    four.tag({"episode": [0, 1, 2], "score": [1, 2.5, None]})
    assert column(four, "score") == [1, 2.5, None, None]


@pytest.mark.slow
def test_a_pandas_table_is_taken_with_its_missing_values(four):
    import pandas as pd

    four.tag(pd.DataFrame({"episode": [0, 1], "policy": ["c", None], "score": [np.nan, 2]}))
    assert column(four, "policy") == ["c", None, "b", "b"]
    assert column(four, "score") == [None, 2, None, None]


@pytest.mark.filterwarnings("ignore:the tag 'seed' held")
@pytest.mark.parametrize(
    ("written", "labels", "meant"),
    [
        ([None, None], [(0, 1), (1, 2)], [1, 2]),
        ([1, "2"], [(1, 2)], [1, 2]),
        ([1, 2], [(0, "one"), (0, 0.5), (0, 3)], [3, 2]),
        ([1, 2], [(0, 0.5)], [0.5, 2]),
        ([True, 2**60 + 1], [(0, "x")], ["x", 2**60 + 1]),
        (["a", True], [(0, None)], [None, True]),
        ([1, 2], [(0, None), (1, None)], [None, None]),
    ],
)
def test_the_fingerprint_is_as_if_the_tags_had_been_written(
    store, monkeypatch, written, labels, meant
):
    monkeypatch.setattr(checkpoints, "LENGTHS", (2, 4))
    fill(store, *({"seed": value} for value in written))
    for id, value in labels:
        store.tag(id, seed=value)
    twin = fill(Place.in_memory().open("a"), *({"seed": value} for value in meant))
    assert store.fingerprint() == expstore.open(store.uri).fingerprint() == twin.fingerprint()


def test_a_tag_that_is_cleared_everywhere_can_still_be_queried(four):
    assert four.tag("true", policy=None) == 4
    assert not len(expstore.open(four.uri).where("policy = 'a'"))


def test_mixing_types_warns_until_they_are_alike_again(four):
    four.tag([0, 1], ok=True)
    with warns_once("'ok' held bools and was given text, so all its values now read as text"):
        four.tag(2, ok="yes")
    four.tag(2, ok=False)
    assert column(four, "ok") == [True, True, False, None]
    four.tag("ok IS NOT NULL", ok="all at once")


def test_what_would_change_nothing_is_not_committed(four):
    version = four.version
    assert four.tag("policy = 'z'", ok=True) == four.tag([], ok=True) == 0
    assert four.tag("policy = 'a'", unheard_of=None) == four.tag([0, 1], unheard_of=None) == 2
    assert four.tag(pl.DataFrame({"episode": [], "ok": []})) == 0
    assert expstore.open(four.uri).version == version


@pytest.mark.parametrize(
    ("which", "tags", "error", "message"),
    [
        ([0, 4, -1], {"ok": True}, NotFoundError, "no episode -1, 4, so nothing was tagged"),
        ({"episode": [0, 9], "ok": [1, 2]}, {}, NotFoundError, "no episode 9"),
        ({"episode": [0, -1], "ok": [1, 2]}, {}, NotFoundError, "no episode -1"),
        (0, {"outcome": "done"}, SchemaError, "reserved"),
        (0, {"info/x": 1}, SchemaError, "reserved"),
        (0, {"ok": [1]}, SchemaError, "expected a bool"),
        (0, {}, ArgumentError, "name the tags"),
        (True, {"ok": 1}, ArgumentError, "say which episodes"),
        ([True, False], {"ok": 1}, ArgumentError, "say which episodes"),
        (np.ones(4, bool), {"ok": 1}, ArgumentError, "say which episodes"),
        ([0.0], {"ok": 1}, ArgumentError, "say which episodes"),
        (["0"], {"ok": 1}, ArgumentError, "say which episodes"),
        (b"\0", {"ok": 1}, ArgumentError, "say which episodes"),
        ([[0], [1, 2]], {"ok": 1}, ArgumentError, "say which episodes"),
        ([2**70], {"ok": 1}, ArgumentError, "say which episodes"),
        (None, {"ok": 1}, ArgumentError, "say which episodes"),
        ("polcy = 'a'", {"ok": 1}, QueryError, "polcy"),
        ("episode", {"ok": 1}, QueryError, "must be Boolean"),
        ({"episode": [0], "ok": [1]}, {"more": 1}, ArgumentError, "no others, or.* their ids"),
        ({"id": [0], "ok": [1]}, {}, SchemaError, "needs the column 'episode'.* has 'id', 'ok'"),
        ({"episode": [0]}, {}, SchemaError, "a column for each tag"),
        ({"episode": [0, None], "ok": [1, 2]}, {}, SchemaError, "integer id in every row"),
        ({"episode": [0.0], "ok": [1]}, {}, SchemaError, "integer id in every row"),
        ({"episode": [0, 0], "ok": [1, 2]}, {}, SchemaError, "episode 0 has several rows"),
        ({"episode": [0], "outcome": ["x"]}, {}, SchemaError, "select only 'episode' and the"),
        ({"episode": [0], "a\nb": [1]}, {}, SchemaError, "printable"),
        ({"episode": [0], "ok": [[1]]}, {}, SchemaError, "tag 'ok'.* List"),
        ({"episode": [0], "ok": np.array([2**63], np.uint64)}, {}, SchemaError, "tag 'ok'"),
        ({"episode": [0], "ok": ["x" * 2**21]}, {}, SchemaError, "short strings"),
        ({"episode": [0, 1], "ok": [1, "x"]}, {}, SchemaError, "cannot read the table"),
        ({"episode": [0, 1], "ok": [1, 2, 3]}, {}, SchemaError, "cannot read the table"),
    ],
)
def test_bad_input_is_refused_and_commits_nothing(four, local_place, which, tags, error, message):
    version = four.version
    with pytest.raises(error, match=message):
        four.tag(which, **tags)
    assert local_place.open().version == version
    assert not local_place.paths("labels")


def test_a_deleted_episode_and_a_read_only_store_cannot_be_tagged(four, local_place):
    four.delete("episode = 1")
    with pytest.raises(NotFoundError, match="no episode 1"):
        four.tag(1, ok=True)
    with pytest.raises(AccessDeniedError):
        local_place.open().tag(0, ok=True)


def test_a_live_writer_does_not_undo_a_tag(store):
    with store.writer(tags={"policy": "wrong", "draft": True}) as writer:
        writer.write(steps(2))
        writer.flush()
        store.tag(0, policy="right", draft=None)
        writer.write(steps(2, 2, ends="terminated"))
    for dataset in (store, expstore.open(store.uri)):
        row = dataset.episodes().select("episode_length", "policy", "draft").collect().row(0)
        assert row == (4, "right", None)


def test_a_live_ring_picks_up_the_episodes_that_a_tag_lets_in(store):
    fill(store, *[{"ok": False}] * 3)
    ring = store.where("ok").ring()
    for id, rewards in ((2, [4, 5]), (0, [4, 5, 0, 1]), (2, [4, 5, 0, 1])):
        store.tag(id, ok=True)
        ring.refresh()
        assert ring.all()["reward"].tolist() == rewards


@pytest.mark.parametrize("change", ["delete", "tag"])
def test_an_episode_that_is_retagged_meanwhile_is_spared(four, local_place, monkeypatch, change):
    before_the_next_commit(monkeypatch, lambda: local_place.open("a").tag(0, policy="c"))
    if change == "delete":
        assert four.delete("policy = 'a'") == 1
        assert column(four, "policy") == ["c", "b", "b"]
    else:
        assert four.tag("policy = 'a'", policy="d") == 1
        assert column(four, "policy") == ["c", "d", "b", "b"]


def test_an_episode_that_grows_and_still_matches_costs_no_second_upload(local_place, monkeypatch):
    with local_place.open("a").writer(tags={"policy": "a"}) as writer:
        writer.write(steps(2))
        writer.flush()
        writer.write(steps(2, 2))
        before_the_next_commit(monkeypatch, writer.flush)
        assert local_place.open("a").tag("policy = 'a'", ok=True) == 1
    assert len(local_place.paths("labels")) == 1
    assert local_place.open().episodes().select("episode_length", "ok").collect().row(0) == (
        4,
        True,
    )


def test_labels_outlast_upkeep_and_copies(four, local_place, monkeypatch, tmp_path):
    monkeypatch.setattr(vacuuming, "ORPHAN_SECONDS", 0)
    monkeypatch.setattr(label_files, "_MOST_BYTES", 1)
    four.tag([0, 2, 3], ok=True)
    assert len(local_place.paths("labels")) == 3
    local_place.write(f"labels/{'0' * 32}.parquet", b"never committed")
    four.delete("episode = 2")
    four.compact()
    four.vacuum(0)
    four.verify()
    assert len(local_place.paths("labels")) == 3
    expstore.export_data(four, tmp_path / "copy", format="expstore")
    for dataset in (local_place.open(), expstore.open(tmp_path / "copy")):
        assert column(dataset, "ok") == [True, None, True]
        assert dataset.fingerprint() == four.fingerprint()


def test_importing_again_doubles_no_retagged_episode_and_says_that_it_differs(four, tmp_path):
    expstore.import_data(four, tmp_path / "copy")
    assert "other tags" not in str(expstore.import_data(four, tmp_path / "copy").notes)
    four.tag([0, 1], policy="c")
    again = expstore.import_data(four, tmp_path / "copy")
    assert "2 of those have other tags in the source" in str(again.notes)
    assert column(expstore.open(tmp_path / "copy"), "policy") == list("aabb")


@pytest.mark.slow
def test_taggers_race_with_a_writer_and_with_upkeep_and_lose_nothing(store):
    code = """
        import sys, expstore
        from tests.support.batches import steps
        store = expstore.open(sys.argv[1], "a")
        role = sys.argv[2]
        if role == "writer":
            with store.writer(tags={"first": -1, "second": -1}) as writer:
                for number in range(30):
                    # The second half waits until both taggers have had a turn.
                    while number == 15 and not len(store.where("first > 0 AND second > 0")):
                        store.refresh()
                    writer.write(steps(1, number, ends="truncated" if number % 3 == 2 else None))
                    writer.flush()
        turn = 0
        while len(store) < 30:
            turn += 1
            if role == "upkeep":
                store.compact()
                store.delete("first = -2")
            elif store.tag("true", **{role: turn}):
                print(store.version, turn)
            store.refresh()
    """
    roles = ("first", "second", "upkeep", "writer")
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(python_command(code, store.uri, r), **options) for r in roles]
    printed = [process.communicate(timeout=180)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4
    store.refresh()
    store.verify()
    assert store.read()["reward"].tolist() == list(range(30))
    for role, lines in zip(roles[:2], printed, strict=False):
        for version, turn in (map(int, line.split()) for line in lines.splitlines()[-5:]):
            assert column(expstore.open(store.uri, version=version), role)[0] == turn
        assert column(store, role)[0] == int(lines.split()[-1])


def test_a_damaged_file_of_labels_is_named_and_repair_gives_up_only_that(four, local_place):
    four.tag([0, 1], policy="c")
    [path] = local_place.paths("labels")
    four.tag(1, policy="d")
    local_place.write(path, b"?" + local_place.read(path)[1:])
    store = local_place.open("a")
    with pytest.raises(DamageError, match=path):
        store.episodes()
    with pytest.raises(DamageError, match="it set 'policy' of 2 episodes"):
        store.verify()
    assert store.repair().steps == 0
    store.verify()
    assert column(store, "policy") == ["a", "d", "b", "b"]


def test_repair_takes_lost_labels_from_a_checkpoint_and_later_ones_still_win(
    four, local_place, monkeypatch
):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    four.tag([0, 1], policy="c")
    [path] = local_place.paths("labels")
    assert four.version == 3
    four.tag(1, policy="d")
    local_place.remove(path)
    assert local_place.open("a").repair()
    for path in local_place.paths("_checkpoints"):
        local_place.remove(path)
    assert column(local_place.open(), "policy") == ["c", "d", "b", "b"]


def test_a_damaged_checkpoint_gives_way_to_the_labels_in_the_log(four, local_place, monkeypatch):
    monkeypatch.setattr(checkpoints, "LENGTHS", (4,))
    four.tag(0, policy="c")
    [merged] = local_place.open()._state.spans[0].entry.labels
    local_place.remove(merged.path)
    with pytest.warns(expstore.ExpstoreWarning, match="reading the log instead"):
        assert column(local_place.open(), "policy") == ["c", "a", "b", "b"]


@pytest.mark.slow
def test_the_first_release_refuses_a_store_with_labels_and_no_earlier_one(release, four):
    code = """
        import sys, expstore
        try:
            print(len(expstore.open(sys.argv[1])))
        except expstore.errors.UnsupportedError as error:
            print("upgrade" in str(error))
    """
    assert run_python(code, four.uri, cwd=release).stdout == "8\n"
    four.tag(0, ok=True)
    for number in range(32):
        four.snapshot(f"v{number}")
    assert run_python(code, four.uri, cwd=release).stdout == "True\n"
