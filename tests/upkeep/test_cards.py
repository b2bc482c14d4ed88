import pickle

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import AccessDeniedError, ArgumentError, DamageError
from tests.support.batches import run_python, steps, warns_once
from tests.support.forgery import edit


def test_a_card_is_updated_key_by_key_in_one_commit_each(store):
    assert store.card == {}
    store.describe(fps=np.int64(30), names={"action": ("x", "y")}, self=np.float32([0.5]))
    first = {"fps": 30, "names": {"action": ["x", "y"]}, "self": [0.5]}
    pinned = store.where(pl.lit(True))
    store.describe(self=None, never_set=None, names={"obs": ["z"]}, description="é\n")
    second = {"fps": 30, "names": {"obs": ["z"]}, "description": "é\n"}
    assert store.log()["operation"].to_list() == ["create", "describe", "describe"]
    assert store.card == expstore.open(store.uri).card == second
    assert pinned.card == pickle.loads(pickle.dumps(pinned)).card == first
    assert [expstore.open(store.uri, version=v).card for v in (0, 1)] == [{}, first]
    store.card["names"].clear()
    assert store.card == second


def test_a_store_that_is_behind_keeps_the_keys_of_others(store):
    behind = expstore.open(store.uri, "a")
    store.describe(fps=10, license="theirs")
    behind.describe(fps=20)
    assert behind.card == {"fps": 20, "license": "theirs"}


def test_a_card_is_no_env_and_outlasts_upkeep_and_exports(store, tmp_path):
    expstore.collect("CartPole-v1", store, episodes=2, seed=0)
    fingerprint = store.fingerprint()
    for number in range(1, 33):
        store.describe(fps=number)
    store.compact()
    store.vacuum(0)
    store.verify()
    reopened = expstore.open(store.uri)
    assert (reopened.card, len(reopened.envs())) == ({"fps": 32}, 1)
    assert reopened.fingerprint() == fingerprint
    expstore.export_data(store, tmp_path / "copy", format="expstore")
    assert expstore.open(tmp_path / "copy").card == {"fps": 32}


def looped():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (float("nan"), "'odd' has nan"),
        ([b"bytes"], "'odd' has b'bytes'"),
        ({1: "one"}, "keys are text"),
        (np.datetime64(0, "ns"), "JSON cannot hold"),
        ([-(10**5000)], "'odd' has an integer of over 4,300 digits"),
        (looped(), "nested more than 16"),
        (["long"] * 2**18, "at most 1,048,576 bytes"),
    ],
)
def test_what_a_card_cannot_hold_commits_nothing(store, value, message):
    with pytest.raises(ArgumentError, match=message):
        store.describe(fps=30, odd=value)
    assert expstore.open(store.uri).version == 0


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("description", ["two", "lines"]),
        ("license", 2.0),
        ("authors", [{"name": "Ada"}]),
        ("fps", "30"),
        ("fps", 0),
        ("fps", True),
        ("names", ["x", "y"]),
        ("names", {"action": "xy"}),
        ("reference", [0, 500]),
        ("reference", {"CartPole-v1": 500}),
        ("reference", {"CartPole-v1": [5, 5.0]}),
        ("reference", {"CartPole-v1": [0, "500"]}),
        ("reference", {"CartPole-v1": [0, 10**400]}),
    ],
)
def test_a_known_key_of_another_form_commits_nothing(store, key, value):
    with pytest.raises(ArgumentError, match=f"the card's '{key}' must be .*; got "):
        store.describe(mine=1, **{key: value})
    assert expstore.open(store.uri).version == 0


def test_names_are_held_against_the_columns(store):
    expstore.collect("CartPole-v1", store, episodes=1, seed=0)
    with pytest.raises(ArgumentError, match="has 2 for 'obs', whose rows have 4 elements"):
        store.describe(names={"obs": ["x", "v"]})
    assert store.card == {}
    with warns_once("'actoin', which is no column so far .did you mean 'action'"):
        store.describe(names={"actoin": ["push"]})
    assert store.card == {"names": {"actoin": ["push"]}}


def test_a_read_only_store_and_a_damaged_card_raise(store, local_place):
    with pytest.raises(AccessDeniedError):
        local_place.open().describe(fps=30)
    store.describe(fps=30)
    edit(local_place, "_log/000000000001.json", lambda entry: entry["envs"]["card"].update(card=1))
    with pytest.raises(DamageError, match="the card is not"):
        local_place.open()


@pytest.mark.slow
def test_the_first_release_ignores_a_card_and_its_checkpoints_keep_it(release, store, local_place):
    with store.writer() as writer:
        writer.write_episode(steps(3))
    store.describe(fps=30, gone=1)
    store.describe(gone=None)
    code = """
        import sys, expstore
        from expstore.storage import checkpoints  # Only that release has this module.
        store = expstore.open(sys.argv[1], "a")
        for number in range(32):
            store.snapshot(f"v{number}")
        store.vacuum(0)
        store.verify()
        print(store.envs(), len(expstore.audit(store)), "describe" in store.log()["operation"])
    """
    assert run_python(code, store.uri, cwd=release).stdout == "[] 0 True\n"
    reopened = local_place.open()
    assert reopened._state.spans[0].extent.checkpoint
    assert reopened.card == {"fps": 30}
