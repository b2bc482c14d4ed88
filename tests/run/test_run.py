"""A run's metrics, counters and signals, across threads, processes and failures."""

import gc
import math
import os
import pickle
import threading
import time

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import DamageError, StorageError, UnreachableError
from expstore.run import publisher
from expstore.storage.folders.folder import Folder
from expstore.storage.runs import run_log
from tests.support.batches import assert_same, eventually, run_python


@pytest.fixture
def no_background(monkeypatch):
    monkeypatch.setattr(publisher, "_PAUSE", 3600)


@pytest.fixture
def eager_background(monkeypatch):
    monkeypatch.setattr(publisher, "_PAUSE", 0.02)


def test_everything_is_shared_and_survives_a_restart(place):
    weights = {
        "w": np.arange(6, dtype="f4").reshape(2, 3).T,
        "step": np.array(3),
        "b": np.ones(1, bool),
    }
    with place.open("a").run("Trial 1/é.") as trainer, place.open().run("Trial 1/é.") as actor:
        assert (actor.wait("start", 0), actor.best_score, actor.counter("steps")) == (
            False,
            None,
            0,
        )
        trainer.increment("steps", 5)
        trainer.set_counter("round", 2)
        assert [trainer.offer_score(s) for s in (math.nan, -1, np.float32(7), 3)] == [
            False,
            True,
            True,
            False,
        ]
        trainer.log({"loss": {"value": 1}, "td": np.eye(2)}, step=np.int64(4))
        assert (trainer.counter("steps"), trainer.best_score) == (5, 7)
        trainer.put_weights("latest", weights)
        trainer.signal("start")
        assert actor.wait("start", 60)
        assert (actor.counter("steps"), actor.counter("round")) == (5, 2)

    store = place.open()
    with pickle.loads(pickle.dumps(store.run("Trial 1/é."))) as later:
        assert (later.counter("steps"), later.best_score, later.wait("start", 0)) == (5, 7, True)
        assert_same(later.get_weights("latest"), weights)
    assert store.metrics().drop("time").collect().rows() == [
        ("Trial 1/é.", "train", "loss/value", 4, 1.0, None),
        ("Trial 1/é.", "train", "td", 4, None, [1, 0, 0, 1]),
    ]
    assert store.sql("SELECT count(*) FROM metrics").item() == 2
    assert store.version == 0
    store.verify()


def test_changes_arrive_with_no_flush(store, eager_background):
    with store.run("r") as one, store.run("r") as other:
        one.increment("n")
        eventually(lambda: other.counter("n") == 1)


def test_drain_gives_each_reader_what_is_new_to_it(store):
    with store.run("r") as one, store.run("r") as other:
        for turn in range(12):
            one.log({"loss": turn, "td": [turn, turn]})
            one.log({"loss": turn + 1})
            one.flush()
            other.log({"return": True, "td": np.zeros(0)}, group="eval")
            drained = other.drain()
            assert drained["train"]["loss"] == turn + 0.5
            assert drained["train"]["td"].tolist() == [turn, turn]
            assert (drained["eval"]["return"], drained["eval"]["td"].size) == (1, 0)
            assert other.drain() == {}
        assert one.drain()["train"]["td"].tolist() == np.repeat(np.arange(12), 2).tolist()
    assert store.metrics().collect().height == 12 * 5


def test_odd_numbers_are_kept_and_inputs_are_copied(store):
    values = [
        math.nan,
        math.inf,
        -math.inf,
        np.float16(0.5),
        np.uint8(3),
        np.array(2.0),
        np.bool_(1),
    ]
    with store.run("r") as run:
        array = np.ones(2)
        for value in [*values, array]:
            run.log({"x": value})
        array[:] = 5
        run.offer_score(-math.inf)
    frame = store.metrics().collect()
    assert_same(frame["value"][:-1].to_numpy(), np.array(values, float))
    assert frame["values"][-1].to_list() == [1, 1]
    assert store.run("r").best_score == -math.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.log({"ok": 1, "x": "text"}), "'x' must be a number"),
        (lambda run: run.log({"x": None}), "'x' must be a number"),
        (lambda run: run.log({"x": [[1], [2, 3]]}), "regular array"),
        (lambda run: run.log({3: 1}), "named by"),
        (lambda run: run.log(0.5), "dict"),
        (lambda run: run.log({"x": 1}, step=0.5), "step"),
        (lambda run: run.increment("n", 0.5), "integer"),
        (lambda run: run.offer_score([1, 2]), "one number"),
        (lambda run: run.wait("go", -1), "timeout"),
        (lambda run: run.put_weights("w", {"x": np.array(["a"])}), "arrays of numbers"),
        (lambda run: run.put_weights("w", {"x": object()}), "arrays of numbers"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(store, call, message):
    with store.run("r") as run, pytest.raises(expstore.ExpstoreError, match=message):
        call(run)
    assert os.listdir(store.uri) == ["_log"]


def test_a_run_that_is_read_only_or_closed_says_so(store):
    with pytest.raises(PermissionError, match="read-only"):
        expstore.open(store.uri).run("r").increment("n")
    run = store.run("r")
    run.close()
    with pytest.raises(RuntimeError, match="closed"):
        run.increment("n")
    for name in ("", None, "x" * 300):
        with pytest.raises(ValueError, match="name"):
            store.run(name)


def test_setting_a_counter_takes_the_place_of_all_increments_before_it(store, no_background):
    with store.run("r") as one, store.run("r") as other:
        one.increment("n", 100)
        one.flush()
        other.increment("n", 10)
        other.set_counter("n", 5)
        other.increment("n")
        other.flush()
        one.increment("n", 2**62)
        one.flush()
        assert one.counter("n") == 6 + 2**62


@pytest.mark.slow
def test_increments_and_metrics_from_many_processes_add_up(store):
    code = """
        import gc, os, sys, expstore
        # The children need not each import what logging does.
        with expstore.open("memory://imports", "a").run("r") as run:
            run.log({"x": 0})
        gc.freeze()
        run = expstore.open(sys.argv[1], "a").run("r")
        children = []
        while len(children) < 5 and (child := os.fork()):
            children.append(child)
            if len(children) == 2:
                run.increment("n")  # Later children inherit a run that is in use.
        for turn in range(20):
            run.increment("n", 2)
            run.log({"x": turn})
            if turn < 17:
                run.flush()
        if child:
            assert [os.waitpid(child, 0)[1] for child in children] == [0] * 5
    """
    run_python(code, store.uri)
    assert store.run("r").counter("n") == 1 + 6 * 2 * 20
    assert store.metrics().collect()["value"].sort().to_list() == np.repeat(range(20), 6).tolist()
    assert len(os.listdir(f"{store.uri}/runs/r")) < 20


@pytest.mark.slow
def test_a_signal_handler_may_flush_at_any_moment(store):
    code = """
        import signal, sys, expstore
        from expstore.run import publisher
        publisher._PAUSE = 0.01
        run, flushes, count = expstore.open(sys.argv[1], "a").run("r"), [], 0
        def handle(*_):
            flushes.append(run.flush())
            signal.setitimer(signal.ITIMER_REAL, 0.002 * (len(flushes) < 100))
        signal.signal(signal.SIGALRM, handle)
        handle()
        while len(flushes) < 100:
            run.increment("n")
            count += 1
            assert count % 9 or run.counter("n") == count
            count % 200 or run.flush()
        print(count)
    """
    assert int(run_python(code, store.uri).stdout) == store.run("r").counter("n") > 100


def test_a_process_unpickles_a_run_to_one_object(store):
    data = pickle.dumps(store.run("r"))
    with pickle.loads(data) as first:
        assert pickle.loads(data) is first
    with pickle.loads(data) as second:
        second.increment("n")


def test_a_damaged_file_of_metrics_stops_no_training(store, no_background):
    def publish(turns):
        for turn in range(turns):
            run.log({"x": turn})
            run.flush()

    with store.run("r") as run:
        publish(1)
        os.remove(f"{store.uri}/{run._log.state.metrics[0].path}")
        with pytest.warns(expstore.ExpstoreWarning, match="is missing; 'expstore repair'"):
            publish(30)
        assert len(run._log.state.metrics) < 12


@pytest.mark.slow
def test_a_long_history_has_few_files_and_keeps_its_order(memory_place, no_background):
    store = memory_place.open("a")
    for start in range(0, 300, 50):
        with store.run("r") as run:
            for step in range(start, start + 50):
                run.log({"x": step}, step=step)
                run.flush()
                assert step % 25 or len(memory_place.paths("runs")) <= 16
    assert store.metrics().collect()["step"].to_list() == list(range(300))


def test_logging_never_waits_for_storage(store, monkeypatch, eager_background):
    is_stuck = threading.Event()
    is_free = threading.Event()
    create = Folder.create

    def stuck(*arguments):
        is_stuck.set()
        is_free.wait()
        return create(*arguments)

    monkeypatch.setattr(Folder, "create", stuck)
    with store.run("r") as run:
        run.increment("n")
        assert is_stuck.wait(60)
        run.increment("n")
        run.log({"x": 1})
        assert run.counter("n") == 2
        is_free.set()
    assert store.run("r").counter("n") == 2


@pytest.mark.parametrize("after_effect", [False, True])
@pytest.mark.slow
def test_a_failure_at_any_request_lands_each_change_once(
    memory_place, monkeypatch, no_background, after_effect
):
    store = memory_place.open("a")
    left = math.inf

    def failing(method):
        def call(*arguments, **options):
            nonlocal left
            left -= 1
            result = method(*arguments, **options) if left or after_effect else None
            if not left:
                raise StorageError("it broke")
            return result

        return call

    for name in ("names", "read", "write", "create", "remove"):
        monkeypatch.setattr(Folder, name, failing(getattr(Folder, name)))
    for fail_at in range(1, 100):
        with store.run(str(fail_at)) as run:
            for turn in range(4):
                run.increment("n")
                run.log({"x": turn})
                left = fail_at if turn == 3 else math.inf
                try:
                    run.flush()
                except StorageError:
                    assert run.counter("n") == 4
            was_reached = left <= 0
            left = math.inf
        with store.run(str(fail_at)) as run:
            assert (run.counter("n"), run.drain()) == (4, {"train": {"x": 1.5}})
        if not was_reached:
            break
    assert 15 < fail_at < 99


def test_a_publisher_that_slept_does_not_land_on_a_forgotten_number(
    store, monkeypatch, no_background
):
    create = Folder.create
    with store.run("r") as sleeper, store.run("r") as busy:

        def overtaken(*arguments):
            monkeypatch.setattr(Folder, "create", create)
            for _ in range(10):
                busy.increment("n")
                busy.flush()
            assert create(*arguments)
            return True

        monkeypatch.setattr(Folder, "create", overtaken)
        sleeper.increment("n", 100)
        sleeper.flush()
    assert store.run("r").counter("n") == 110


def test_a_failure_in_the_background_is_raised_and_loses_nothing(
    local_place, monkeypatch, eager_background
):
    def refuse(*_):
        raise UnreachableError("gone for now")

    def is_refused():
        try:
            run.counter("n")
        except ConnectionError:
            return True
        return False

    with local_place.open("a", timeout=0.1).run("r") as run, monkeypatch.context() as patch:
        patch.setattr(Folder, "create", refuse)
        run.increment("n")
        eventually(is_refused)
    assert local_place.open().run("r").counter("n") == 1


@pytest.mark.slow
def test_a_run_that_is_dropped_publishes_and_ends_its_thread(store):
    before = set(threading.enumerate())
    store.run("r").increment("n")
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)
    assert store.run("r").counter("n") == 1


def test_what_killed_publishers_left_is_removed_once_it_is_old(store, monkeypatch):
    monkeypatch.setattr(run_log, "_SWEEP_EVERY", 1)
    with store.run("r") as run:
        run.put_weights("w", {"x": np.ones(1)})
        folder = f"{store.uri}/runs/r"
        for name in ("0" * 32 + ".parquet", "1" * 32 + ".parquet", "notes.txt"):
            open(f"{folder}/{name}", "w").close()
        for name in set(os.listdir(folder)) - {"1" * 32 + ".parquet"}:
            os.utime(f"{folder}/{name}", (0, time.time() - 7200))
        before = set(os.listdir(folder))
        run.signal("go")
    assert before - set(os.listdir(folder)) == {"0" * 32 + ".parquet"}


@pytest.mark.slow
def test_damage_is_named_and_repaired(store):
    with store.run("r") as run:
        for turn in range(2):
            run.log({"x": turn})
            run.put_weights("w", {"x": np.full(1, turn)})
        state = run._log.state
    for file in (state.metrics[0], state.weights["w"][0]):
        with open(f"{store.uri}/{file.path}", "r+b") as opened:
            opened.write(b"X")
    for call in (store.verify, store.metrics, lambda: store.run("r").get_weights("w")):
        with pytest.raises(DamageError, match="runs/r/"):
            call()
    assert len(store.repair().damaged) == 2
    store.verify()
    with store.run("r") as run:
        assert (run.drain(), run.get_weights("w")["x"][0]) == ({"train": {"x": 1}}, 0)


def test_an_empty_store_has_an_empty_table_of_metrics(store):
    frame = store.metrics().filter(pl.col("name") == "loss").collect()
    assert frame.columns == ["run", "group", "name", "step", "time", "value", "values"]
