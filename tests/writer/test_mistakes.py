"""A likely mistake is stored as it was given, and is named once."""

import numpy as np
import pytest

import expstore
from expstore.errors import ArgumentError
from tests.support.batches import assert_holds, steps, warns_once
from tests.support.envs import Counting

ENDS = np.arange(6) % 3 == 2


@pytest.mark.parametrize("name", ["done", "dones", "Done", "terminals", "is_last"])
def test_done_without_a_flag_ends_nothing_and_is_warned_of_once(store, name):
    with warns_once(f"{name!r} .* ends no episode.*'terminated'"), store.writer() as writer:
        writer.write(steps(6) | {name: ENDS})
        writer.write(steps(6, 6) | {name: ENDS})
    assert store.episodes().select("episode_length", "outcome").collect().rows() == [
        (12, "unfinished")
    ]
    assert_holds(store.read(), {name: np.tile(ENDS, 2)})


def test_a_whole_episode_with_done_is_warned_of_too(store):
    with warns_once("'done'"), store.writer() as writer:
        writer.write_episode(steps(3) | {"done": ENDS[:3]})


@pytest.mark.parametrize(("name", "other"), [("done", "truncated"), ("timeouts", "terminated")])
def test_a_column_in_place_of_one_flag_is_warned_of_beside_the_other(store, name, other):
    with warns_once(f"{name!r} .* ends no episode"), store.writer() as writer:
        writer.write(steps(6) | {name: ENDS, other: np.zeros(6, bool)})


@pytest.mark.parametrize(("name", "flag"), [("done", "terminated"), ("timeouts", "truncated")])
def test_a_column_beside_the_flag_that_it_is_like_is_no_mistake(store, name, flag):
    with store.writer() as writer:
        writer.write(steps(6) | {name: ENDS, flag: ENDS})
    assert store.episodes().collect()["outcome"].to_list() == [flag] * 2


def write(store, **options):
    with store.writer(**options) as writer:
        writer.write(steps(3))
    writer.close()


def record(store, **options):
    with expstore.record(Counting(), store, **options) as env:
        env.reset()
        for _ in range(3):
            env.step(0)


def collect(store, **options):
    expstore.collect(Counting, store, steps=3, **options)


@pytest.mark.parametrize("fill", [write, record, collect])
@pytest.mark.parametrize(
    "options", [{"dtypes": {"acton": "int8", "reward": "float64"}}, {"compress": ["obs", "acton"]}]
)
def test_a_misspelt_column_is_warned_of_once(store, fill, options):
    [option] = options
    with warns_once(rf"{option}= had no effect for 'acton' \(did you mean 'action'\?\), since"):
        fill(store, format="jsonl", **options)
    assert_holds(store.read(), {"t": np.arange(3)})
    assert store.schema["action"].dtype == np.int64


def test_parents_late_columns_and_next_obs_are_not_misspelt(store):
    dtypes = {"obs": "float32", "next_obs": "float32", "info/cost": "float32"}
    with store.writer(dtypes=dtypes, compress=["info", "next_obs", "obs/a"]) as writer:
        writer.write({"obs": {"a": [1.0]}})
        writer.flush()
        writer.write({"obs": {"a": [2.0]}, "info": {"cost": [3.0]}})
    assert store.schema["info/cost"].dtype == np.float32


def test_a_dtype_for_next_obs_alone_has_no_effect(store):
    with warns_once(r"'next_obs', since"):
        write(store, dtypes={"next_obs": "float16"})
    assert store.read()["next_obs"].dtype == np.float32


def test_nothing_is_said_of_names_where_no_step_is_stored(store):
    store.writer(dtypes={"obs": "float32"}).close()
    record(store, keep_steps=False, dtypes={"obs": "float32"})
    collect(store, keep_steps=False, dtypes={"obs": "float32"})
    assert "obs" not in store.schema


@pytest.mark.parametrize(
    ("call", "meant"),
    [
        (lambda store: expstore.collect(Counting, store, epsiodes=3), "episodes"),
        (lambda store: expstore.collect(Counting, store, steps=3, max_row=1), "max_rows"),
        (lambda store: expstore.collect(Counting, store, steps=3, format="parqet"), "parquet"),
        (lambda store: expstore.collect(Counting, store, steps=3, engine="locl"), "local"),
        (lambda store: expstore.record(Counting(), store, info=True), "infos"),
        (lambda store: expstore.evaluate(None, Counting, store, name="a", epsiodes=3), "episodes"),
        (lambda store: expstore.audit(store, agianst=store), "against"),
        (lambda store: expstore.audit(store, skip="duplicates"), "duplicate"),
        (lambda store: expstore.aggregate(None, scroe="a", task="b", run="c"), "score"),
        (lambda store: store.read(colums="t"), "columns"),
        (lambda store: store.ring(capactiy=3), "capacity"),
        (lambda store: store.batches(2, capacity=4, epoch=2), "epochs"),
    ],
)
def test_a_misspelt_option_is_named_before_any_work(store, call, meant):
    with pytest.raises(ArgumentError, match=f"did you mean {meant!r}"):
        call(store)
    assert store.version == 0


def test_a_misspelt_column_to_read_is_named(store):
    write(store)
    with pytest.raises(KeyError, match="did you mean 'reward'"):
        store.read("rewards")
