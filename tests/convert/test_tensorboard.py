"""TensorBoard's event files, in and out."""

import math
import struct
import sys
import warnings
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import expstore
from expstore.errors import ExpstoreWarning, MissingExtraError, SourceError, TargetExistsError
from tests.support.records import field, mutated, record, write_records
from tests.support.sources import imported, says, write_lines

START = 1_700_000_000.0
FIRST, SECOND = "events.out.tfevents.1700000000.host", "events.out.tfevents.1700000900.host"


def opening(time=START):
    return field(1, time) + field(3, "brain.Event:2")


def event(step, tag, content):
    value = field(1, tag) + content
    return field(1, START + step + 0.25) + field(2, step) + field(5, field(1, value))


def scalar(step, value=None, tag="loss"):
    return event(step, tag, b"\x15" + struct.pack("<f", step if value is None else value))


def tensor(dtype, shape, content, plugin=None):
    dimensions = b"".join(field(2, field(1, size)) for size in shape)
    metadata = field(9, field(1, field(1, plugin))) if plugin else b""
    return field(8, field(1, dtype) + field(2, dimensions) + content) + metadata


def log(path, *steps, time=START):
    return write_records(path, [opening(time), *map(scalar, steps)])


def rows(store, *columns):
    return store.metrics().select(columns).collect().rows()


VARIED = [
    opening(),
    scalar(1, 0.5, "rollout/ep_rew_mean"),
    event(2, "tf2", tensor(1, [], field(4, struct.pack("<f", 1.5)), "scalars")),
    event(3, "double", tensor(2, [], field(6, struct.pack("<d", 0.1)))),
    event(4, "long", tensor(9, [], field(10, -7))),
    event(5, "half", tensor(19, [], field(13, 0x4100))),
    event(6, "brain", tensor(14, [], field(4, b"\x20\x40"))),
    event(7, "matrix", tensor(3, [2, 2], field(4, struct.pack("<4i", 1, 2, 3, 4)))),
    event(8, "weights", tensor(2, [1, 3], field(4, bytes(24)), "histograms")),
    event(9, "weights", tensor(2, [1, 3], field(4, bytes(24)))),
    event(10, "old", field(5, field(3, 1.0))),
    event(11, "words", tensor(7, [], field(8, "hello"), "text")),
    event(12, "huge", tensor(1, [2**40], field(5, bytes(4)))),
]


def test_numbers_are_kept_and_the_rest_is_left_out_with_a_note(tmp_path):
    store, result = imported(write_records(tmp_path / "ppo" / "renamed.bin", VARIED))
    assert rows(store, "step", "name", "value", "values") == [
        (1, "rollout/ep_rew_mean", 0.5, None),
        (2, "tf2", 1.5, None),
        (3, "double", 0.1, None),
        (4, "long", -7, None),
        (5, "half", 2.5, None),
        (6, "brain", 2.5, None),
        (7, "matrix", None, [1, 2, 3, 4]),
    ]
    time = datetime.fromtimestamp(START + 1.25, UTC)
    assert rows(store, "run", "group", "time")[0] == ("ppo", "train", time)
    assert says(result, "3 values of the kind 'histograms' were left out")
    assert says(result, "'text'")
    assert says(result, "'large tensors'")


def test_events_with_no_numbers_are_an_error_unless_others_have_some(tmp_path):
    write_records(tmp_path / "a" / FIRST, [opening(), event(1, "old", field(5, b""))])
    with pytest.raises(SourceError, match=r"nothing can be taken .* 'histograms'"):
        imported(tmp_path)
    store, result = imported(log(tmp_path / "b" / FIRST))
    assert result.metrics == 0
    log(tmp_path / "b" / FIRST, 1)
    assert [expstore.import_data(tmp_path, store).metrics for _ in range(2)] == [1, 0]


def test_each_folder_is_a_run_and_a_restart_loses_nothing(tmp_path):
    log(tmp_path / "a" / FIRST, 1, 2, 2, 3)
    log(tmp_path / "a" / SECOND, 2, 3, 4, time=START + 900)
    log(tmp_path / "a" / "eval" / FIRST, 1)
    log(tmp_path / "b" / FIRST, 1, 2)
    store, result = imported(tmp_path)
    steps = store.metrics().group_by("run").agg("step").collect()
    assert dict(steps.rows()) == {"a": [1, 2, 2, 3, 2, 3, 4], "a/eval": [1], "b": [1, 2]}
    assert says(result, "2 values are for steps that had been passed")


def test_a_live_folder_adds_only_the_rest_of_each_file_to_the_same_run(tmp_path):
    first = log(tmp_path / "ppo" / FIRST, 1, 2, 3)
    first.write_bytes(first.read_bytes()[:-5])
    with pytest.raises(SourceError, match="record 4: it is cut short"):
        imported(tmp_path, strict=True)
    with pytest.warns(ExpstoreWarning, match="record 4: skipped, as it is cut short"):
        store, _ = imported(tmp_path)
    log(first, 1, 2, 3)
    assert expstore.import_data(tmp_path, store).metrics == 1
    log(tmp_path / "ppo" / SECOND, 10, time=START + 900)
    assert expstore.import_data(tmp_path, store).metrics == 1
    log(first, 1, 2, 3, 4)
    log(tmp_path / "ppo" / SECOND, 10, 11, time=START + 900)
    assert expstore.import_data(tmp_path, store).metrics == 2
    assert expstore.import_data(tmp_path, store).metrics == 0
    assert rows(store, "run", "step") == [("ppo", step) for step in (1, 2, 3, 10, 4, 11)]


def test_another_folder_of_the_same_name_is_another_run(tmp_path):
    store, _ = imported(log(tmp_path / "a" / "ppo" / FIRST, 1))
    expstore.import_data(log(tmp_path / "b" / "ppo" / FIRST, 2), store)
    assert rows(store, "run", "step") == [("ppo", 1), ("ppo-2", 2)]


def test_the_files_of_one_folder_take_the_name_that_is_given(tmp_path):
    log(tmp_path / FIRST, 1)
    log(tmp_path / SECOND, 2)
    assert rows(imported(tmp_path, name="mine")[0], "run") == [("mine",)] * 2


@pytest.mark.parametrize("has_progress", [False, True])
def test_a_folder_s_curves_and_evaluations_are_one_run(tmp_path, has_progress):
    log(tmp_path / "ppo" / FIRST, 1)
    np.savez(tmp_path / "ppo" / "evaluations.npz", timesteps=[1], results=[[2.0]])
    if has_progress:
        write_lines(tmp_path / "ppo" / "progress.csv", "time/total_timesteps,train/loss", "1,0.5")
    assert rows(imported(tmp_path)[0], "run", "group") == [("ppo", "evaluation"), ("ppo", "train")]


@pytest.mark.parametrize(
    ("offset", "reason", "steps"), [(20, "its checksum", [1, 3]), (0, "length is damaged", [1])]
)
def test_a_damaged_record_is_skipped(tmp_path, offset, reason, steps):
    path = log(tmp_path / FIRST, 1, 2, 3)
    data = bytearray(path.read_bytes())
    data[len(record(opening()) + record(scalar(1))) + offset] ^= 1
    path.write_bytes(data)
    with pytest.warns(ExpstoreWarning, match=f"record 3: .*{reason}"):
        store, _ = imported(path)
    assert rows(store, "step") == [(step,) for step in steps]


def test_a_record_may_not_exceed_the_limit(tmp_path):
    path = write_records(tmp_path / FIRST, [opening(), scalar(1, tag="x" * 2000)])
    with pytest.raises(SourceError, match="max_unpacked"):
        imported(path, max_unpacked=1000)


@pytest.mark.parametrize("length", [0x80, 0x8B1F])
def test_a_length_is_not_taken_for_the_start_of_a_pickle_or_of_gzip(tmp_path, length):
    padded = (opening() + field(10, bytes(size)) for size in range(length - 30, length))
    first = next(message for message in padded if len(message) == length)
    assert imported(write_records(tmp_path / FIRST, [first, scalar(1)]))[1].metrics == 1


def test_events_yield_to_the_log_that_they_repeat(tmp_path):
    write_lines(tmp_path / "a" / "result.json", {"training_iteration": 1, "loss": 1.0})
    log(tmp_path / "a" / FIRST, 1)
    log(tmp_path / "b" / FIRST, 5)
    store, result = imported(tmp_path)
    assert [row for row in rows(store, "run", "name") if row[1] == "loss"] == [
        ("a", "loss"),
        ("b", "loss"),
    ]
    assert says(result, "1 file of tensorboard was left out, as the result.json")
    assert imported(tmp_path, format="tensorboard")[1].metrics == 2


def test_other_logs_import_without_the_libraries_for_events(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.protobuf", None)
    write_lines(tmp_path / "monitor.csv", "r,l,t", "1,2,3")
    with pytest.raises(MissingExtraError, match="'convert' extra"):
        imported(log(tmp_path / FIRST, 1))
    with pytest.warns(ExpstoreWarning, match="'convert' extra"):
        assert imported(tmp_path)[1].episodes == 1


def test_mutated_events_are_read_or_skipped(tmp_path):
    rng = np.random.default_rng(0)
    messages = [mutated(VARIED[1 + n % (len(VARIED) - 1)], rng) for n in range(3000)]
    with pytest.warns(ExpstoreWarning):
        _, result = imported(write_records(tmp_path / FIRST, [opening(), *messages]))
    assert min(result.metrics, result.skipped) > 100


def test_mutated_files_are_read_or_refused(tmp_path):
    rng = np.random.default_rng(0)
    whole = b"".join(map(record, VARIED[:4]))
    expected = {(1, 0.5), (2, 1.5), (3, 0.1)}
    for _ in range(40):
        (tmp_path / FIRST).write_bytes(mutated(whole, rng))
        try:
            with warnings.catch_warnings(action="ignore", category=ExpstoreWarning):
                store, result = imported(tmp_path / FIRST)
        except SourceError:
            continue
        found = set(rows(store, "step", "value"))
        assert found == expected or (found < expected and result.skipped)


@pytest.fixture
def trained(tmp_path):
    store = expstore.open(tmp_path / "store", "x")
    with store.run("ppo/seed 1") as run:
        for step in range(3):
            run.log({"loss": step / 3, "weights": np.arange(step * 5.0)}, step=step * 100)
        run.log({"return": 2.5, "odd": [math.nan, 1e200, -1e200]}, step=-1, group="eval")
        run.log({"large": 1e300, "nan": math.nan, "flat": [1.0, 1.0]})
    with store.run("dqn") as run:
        run.log({"loss": 4.0}, step=2**40)
    return store


def test_an_export_comes_back_exactly(trained, tmp_path):
    exported = expstore.export_data(trained, tmp_path / "logs", format="tensorboard")
    assert (exported.table, exported.rows) == ("metrics", 12)
    assert says(exported, "3 values without a step")
    copy, _ = imported(tmp_path / "logs")
    frames = (store.metrics().sort("run", maintain_order=True) for store in (copy, trained))
    assert_frame_equal(*frames, check_exact=True)


def test_only_an_earlier_export_is_overwritten(trained, tmp_path):
    for _ in range(2):
        expstore.export_data(trained, tmp_path / "logs", format="tensorboard", overwrite=True)
    log(tmp_path / "logs" / "dqn" / FIRST, 1)
    with pytest.raises(TargetExistsError, match="not an earlier export"):
        expstore.export_data(trained, tmp_path / "logs", format="tensorboard", overwrite=True)


def test_every_run_gets_a_folder_of_its_own_inside_the_target(tmp_path):
    runs = ["a", "A", "a/b", "a/", "../a", "a/../../b", str(tmp_path / "absolute"), ".", ".hidden"]
    runs += ["..\\b", "c:d", "a\0b", "a\nb", "é" * 300, "a/events.out.tfevents.0.expstore", "a."]
    table = pl.DataFrame({"run": runs, "name": "loss", "step": 1, "value": range(len(runs))})
    table.write_parquet(tmp_path / "runs.parquet")
    store, _ = imported(tmp_path / "runs.parquet")
    exported = expstore.export_data(store, tmp_path / "out" / "logs", format="tensorboard")
    assert len(exported.notes) == len(runs) - 2
    assert {path.name for path in tmp_path.iterdir()} == {"runs.parquet", "out"}
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["logs"]
    back = dict(rows(imported(tmp_path / "out" / "logs")[0], "run", "value"))
    assert sorted(back.values()) == list(range(len(runs)))
    assert (back["a"], back["a/b"]) == (0, 2)


def accumulated(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


@pytest.mark.slow
def test_tensorboard_reads_an_export(trained, tmp_path):
    expstore.export_data(trained, tmp_path / "logs", format="tensorboard")
    events = accumulated(tmp_path / "logs" / "ppo" / "seed 1")
    assert set(events.Tags()["scalars"]) == {"loss", "eval/return", "large", "nan"}
    losses = trained.metrics().filter(run="ppo/seed 1", name="loss").collect()
    assert [(each.step, each.value, each.wall_time) for each in events.Scalars("loss")] == [
        (step, np.float32(value), time.timestamp())
        for step, value, time in losses.select("step", "value", "time").rows()
    ]
    histogram = events.Histograms("weights")[-1].histogram_value
    assert (histogram.min, histogram.max, histogram.sum, sum(histogram.bucket)) == (0, 9, 45, 10)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch.utils.tensorboard", "tensorboardX"])
def test_a_real_writer_s_files_read_as_in_tensorboard(tmp_path, library):
    with pytest.importorskip(library).SummaryWriter(str(tmp_path / "run")) as writer:
        for step in range(5):
            writer.add_scalar("train/loss", 1 / (step + 1), step)
            writer.add_scalars("pair", {"a": step}, step)
            writer.add_histogram("weights", np.arange(9.0), step)
            writer.add_text("remark", "fine", step)
            if library != "tensorboardX":
                writer.add_scalar("new", step / 7, step, new_style=True, double_precision=True)
    store, result = imported(tmp_path)
    metrics = store.metrics().collect()
    expected = [(e.step, e.value) for e in accumulated(tmp_path / "run").Scalars("train/loss")]
    assert metrics.filter(run="run", name="train/loss").select("step", "value").rows() == expected
    assert metrics.filter(name="pair")["value"].to_list() == [0, 1, 2, 3, 4]
    if library != "tensorboardX":
        assert metrics.filter(name="new")["value"].to_list() == [step / 7 for step in range(5)]
    assert says(result, "5 values of the kind 'histograms'")


@pytest.mark.slow
def test_a_folder_of_stable_baselines3_has_each_value_once(tmp_path):
    from stable_baselines3.common.logger import configure

    logger = configure(str(tmp_path / "ppo"), ["csv", "tensorboard"])
    for step in (100, 200):
        logger.record("rollout/ep_rew_mean", step / 8)
        logger.record("time/total_timesteps", step, exclude="tensorboard")
        logger.dump(step)
    logger.close()
    for format in (None, "tensorboard"):
        store, _ = imported(tmp_path, format=format)
        returns = store.metrics().filter(name="rollout/ep_rew_mean").collect()
        assert returns.select("run", "step", "value").rows() == [
            ("ppo", 100, 12.5),
            ("ppo", 200, 25),
        ]
