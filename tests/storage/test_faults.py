"""Fail every storage call in turn. Whatever was acknowledged is there exactly once."""

import errno
import itertools
import os
import re
import time
import warnings
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest

import expstore
from expstore.errors import StorageError, UnreachableError
from expstore.storage.folders import retry
from expstore.storage.log import checkpoints, commit
from expstore.upkeep import matching, vacuuming
from tests.support import format_2
from tests.support.batches import assert_holds, assert_same, steps
from tests.support.faults import Clock, Fault, FaultyFileSystem, memory_files, restore_memory
from tests.support.places import Place
from tests.support.tiers import slow

# There is no ("late", 0): that write would land before the next call, as it does with "after".
FAULTS = [("after", 0), *slow(("before", 0), ("outage", 0), ("late", 2), ("late", 10**6))]
every_fault = pytest.mark.parametrize(("when", "delay"), FAULTS)
# What a shard holds makes no difference to how a call is retried or settled, so the costly sweeps
# of video take one fault for each thing that a caller can be left with.
main_faults = pytest.mark.parametrize(
    ("severity", "when", "delay"),
    [
        ("permanent", "before", 0),
        ("permanent", "after", 0),
        ("permanent", "late", 10**6),
        ("passing", "outage", 0),
    ],
    indirect=["severity"],
)


@pytest.fixture(params=["permanent", "passing"])
def severity(request, monkeypatch):
    """An error that may pass is retried, and any other is raised at once."""
    monkeypatch.setattr(Fault, "error", UnreachableError if request.param == "passing" else OSError)
    monkeypatch.setattr(checkpoints, "LENGTHS", (4, 16))
    clock = Clock()
    for module in (commit, matching, retry):
        monkeypatch.setattr(module, "time", clock)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(checkpoint was not written|only after a failure)")
        yield
    FaultyFileSystem.fault = None


def sweep(when, delay, work, prepare=lambda place: None, start=None):
    """Yields each place once `work` has met a fault at the next call, and what `work` returned.

    Each turn begins with what `prepare` makes of an empty place, or of the files at `start`.
    """
    files = memory_files() if start else {}
    # A read has no effect, so it fails in only one way, and "before" covers that.
    spares_reads = when in ("after", "late")
    for at in itertools.count():
        place = start or Place.in_memory()
        restore_memory(files)
        prepare(place)
        fault = FaultyFileSystem.fault = Fault(at, when, delay, spares_reads)
        result = work(Place(place.uri.replace("memory", "faulty")))
        FaultyFileSystem.fault = None
        yield place, result, fault
        if not fault.has_struck:
            assert at > (2 if spares_reads else 10)
            return


def names_without_ids():
    return sorted(re.sub("[0-9a-f]{16,}", "", path) for path in memory_files())


def each_outcome_once(turns):
    """Leaves out the turns that end with the same files as an earlier one, as most reads' do."""
    seen = []
    for place, result, fault in turns:
        outcome = names_without_ids()
        if fault.landing or outcome not in seen:
            seen.append(outcome)
            yield place, result, fault


def assert_whole(place, least, most):
    store = place.open()
    store.verify()
    assert least <= len(store) <= most
    if len(store):
        assert_holds(store.read(list(steps(1))), steps(len(store)))
    return len(store)


def assert_writing_goes_on(place):
    rows = len(place.open())
    with place.open("a").writer() as writer:
        writer.write(steps(2, rows))
    assert_whole(place, rows + 2, rows + 2)


@every_fault
@pytest.mark.usefixtures("severity")
def test_a_write(when, delay):
    def work(place):
        writer = None
        accepted = acknowledged = 0
        with suppress(StorageError):
            writer = place.open("a", timeout=0.5).writer(max_rows=3)
            # The first batch fills a shard, the second adds a column, and the third lacks it.
            for rows, extra in ((4, {}), (2, {"late": [1, 1]}), (2, {})):
                writer.write(steps(rows, accepted) | extra)
                accepted += rows
                writer.flush()
                acknowledged = accepted
        return writer, accepted, acknowledged

    outcomes = []
    for place, (writer, accepted, acknowledged), fault in sweep(when, delay, work):
        place.open("a")
        stored = assert_whole(place, acknowledged, accepted)
        checked_files = memory_files()
        if writer:
            # Storage is back, and the same writer has lost nothing that it had accepted.
            writer.close()
        fault.land()
        if memory_files() != checked_files:
            stored = assert_whole(place, accepted, accepted)
        assert stored == accepted

        outcome = names_without_ids()
        if outcome not in outcomes:
            outcomes.append(outcome)
            assert_writing_goes_on(place)


@every_fault
@pytest.mark.usefixtures("severity")
def test_a_write_that_races_another(when, delay):
    def prepare(place):
        writers.append(Place(place.uri.replace("memory", "faulty")).open("a", timeout=0.5).writer())
        writers[-1].write(steps(3))
        for name in "abcde":
            place.open("a").snapshot(name)

    def flush(place):
        with suppress(StorageError):
            writers[-1].flush()

    writers = []
    for place, _, fault in sweep(when, delay, flush, prepare):
        with place.open("a").writer() as other:
            other.write(steps(2, 3))
        writers[-1].close()
        fault.land()
        assert_whole(place, 5, 5)


def small_shards(place):
    store = place.open("a")
    for start, format in ((0, "jsonl"), (6, "parquet")):
        with store.writer(max_rows=2, format=format) as writer:
            writer.write(steps(6, start))
            writer.write_episode(steps(1, 99), tags={"unwanted": True})
    store.delete(pl.col("unwanted"))
    return store


@every_fault
@pytest.mark.usefixtures("severity")
@pytest.mark.slow
def test_a_compaction(when, delay):
    def work(place):
        with suppress(StorageError):
            place.open("a", timeout=0.5).compact(max_rows=8)

    start = Place.in_memory()
    expected = small_shards(start).ring(seed=0).sample(50)
    for place, _, fault in each_outcome_once(sweep(when, delay, work, start=start)):
        assert_whole(place, 12, 12)
        place.open("a").compact()
        fault.land()
        assert len(place.open().files()) == 1
        assert_same(place.open().ring(seed=0).sample(50), expected)
        assert_writing_goes_on(place)


@every_fault
@pytest.mark.usefixtures("severity")
@pytest.mark.slow
def test_a_vacuum(when, delay, monkeypatch):
    start = Place.in_memory()
    store = small_shards(start)
    store.compact(max_rows=8)
    store.snapshot("kept")
    store.compact()
    start.write(f"steps/{'0' * 32}.parquet", b"never committed")

    def work(place):
        with suppress(StorageError):
            place.open("a", timeout=0.5).vacuum(0)

    monkeypatch.setattr(vacuuming, "ORPHAN_SECONDS", 0)
    for place, _, fault in each_outcome_once(sweep(when, delay, work, start=start)):
        assert_whole(place, 12, 12)
        place.open("a").vacuum(0)
        fault.land()
        kept = place.open(version="kept")
        assert_holds(kept.read(), steps(12))
        assert len(place.paths("steps")) == len({*kept.files(), *place.open().files()})
        assert_writing_goes_on(place)


@every_fault
@pytest.mark.slow
@pytest.mark.parametrize(
    ("severity", "which"), [("permanent", "round = 0"), ("passing", [0, 1])], indirect=["severity"]
)
def test_a_tag(severity, when, delay, which):
    start = Place.in_memory()
    store = start.open("a")
    with store.writer(tags={"round": 0}) as writer:
        writer.write_episode(steps(2))
        writer.write_episode(steps(2, 2))

    def work(place):
        # This commit is the one that writes a checkpoint.
        with suppress(StorageError):
            return place.open("a", timeout=0.5).tag(which, round=1, seen=True)

    def rounds(place):
        return place.open().episodes().collect()["round"].to_list()

    def checked(turns):
        for place, matched, fault in turns:
            assert rounds(place) in ([[1, 1]] if matched else [[0, 0], [1, 1]])
            yield place, matched, fault

    for place, _, fault in each_outcome_once(checked(sweep(when, delay, work, start=start))):
        place.open("a").tag(1, round=2)
        settled = rounds(place)
        fault.land()
        assert rounds(place) == settled in ([0, 2], [1, 2])
        assert place.open().log()["operation"].to_list().count("tag") <= 2
        assert_writing_goes_on(place)


def write_cells(writer, start, stop):
    writer.write(format_2.steps_with_cells(range(start, stop)))


def assert_cells_are_whole(place, least, most):
    """Returns the digests of the packets, unless there are none."""
    store = place.open()
    store.verify()
    assert least <= len(store) <= most
    if not len(store):
        return None
    format_2.assert_are_steps(store.read(), range(len(store)))
    table = store.steps(next_obs=True).sort("reward").collect()
    for camera in ("obs/wrist", "obs/grey"):
        goes_on = table["t"].shift(-1) > 0
        jumps = table.filter(goes_on & (table[f"next_{camera}"] != table[camera].shift(-1)))
        assert jumps["reward"].to_list() == list(range(5, len(store) - 1, 10))
    return format_2.packet_digests(store)


@main_faults
@pytest.mark.usefixtures("severity")
@pytest.mark.slow
def test_a_write_of_video_and_cells(when, delay):
    def work(place):
        writer = None
        accepted = acknowledged = 0
        with suppress(StorageError):
            writer = place.open("a", timeout=0.5).writer(max_rows=4, **format_2.OPTIONS)
            # The first flush falls inside a clip. The second batch fills a shard, and has a jump.
            for stop in (3, 8):
                write_cells(writer, accepted, stop)
                accepted = stop
                writer.flush()
                acknowledged = accepted
        return writer, accepted, acknowledged

    outcomes = []
    for place, (writer, accepted, acknowledged), fault in sweep(when, delay, work):
        place.open("a")
        outcome = names_without_ids(), acknowledged, accepted
        if outcome not in outcomes:
            outcomes.append(outcome)
            assert_cells_are_whole(place, acknowledged, accepted)
        if writer:
            # Storage is back, and the episode goes on from the last final without a jump.
            writer.flush()
            write_cells(writer, accepted, accepted + 1)
            accepted += 1
            writer.close()
        fault.land()
        assert_cells_are_whole(place, accepted, accepted)


@main_faults
@pytest.mark.usefixtures("severity")
@pytest.mark.slow
def test_a_delete_compaction_and_vacuum_of_video_and_cells(when, delay):
    def tidy(store):
        store.delete(pl.col("unwanted"))
        store.compact()
        store.vacuum(0)

    def work(place):
        with suppress(StorageError):
            tidy(place.open("a", timeout=0.5))

    start = Place.in_memory()
    for first, format in ((0, "jsonl"), (10, "parquet")):
        with start.open("a").writer(format=format, **format_2.OPTIONS) as writer:
            write_cells(writer, first, first + 3)
            writer.flush()
            write_cells(writer, first + 3, first + 10)
            if first:
                writer.write_episode(format_2.steps_with_cells([28, 29]), tags={"unwanted": True})
    packets = format_2.packet_digests(start.open().where(pl.col("unwanted").is_null()))
    first_shards = set(start.paths("steps"))

    for place, _, fault in each_outcome_once(sweep(when, delay, work, start=start)):
        place.open().verify()
        assert len(place.open()) in (20, 22)
        tidy(place.open("a"))
        fault.land()
        assert assert_cells_are_whole(place, 20, 20) == packets
        assert not first_shards & set(place.paths("steps"))


@pytest.mark.slow
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES, errno.EIO])
def test_a_full_or_forbidden_or_failing_disk_at_every_system_call(tmp_path, monkeypatch, code):
    def failing(function):
        def call(*arguments):
            if next(calls) >= at and is_failing:
                raise OSError(code, os.strerror(code))
            return function(*arguments)

        return call

    for name in ("fsync", "link", "mkdir"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for at in itertools.count():
        place = Place(str(tmp_path / str(at)))
        calls = itertools.count()
        is_failing = True
        writer = failure = None
        accepted = 0
        try:
            writer = place.open("a").writer()
            writer.write(steps(3))
            accepted = 3
            writer.flush()
        except StorageError as error:
            failure = error
        is_failing = False
        place.open("a")
        if writer:
            writer.close()
        assert_whole(place, accepted, accepted)
        assert_writing_goes_on(place)
        assert not [path for path in place.paths() if path.endswith(".tmp")]
        if failure is None:
            break
        assert failure.errno == code
        assert isinstance(failure, PermissionError) == (code == errno.EACCES)
    assert at > 15


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc")
def test_an_entry_is_linked_only_after_all_it_needs_is_synced(tmp_path, monkeypatch):
    """A kill keeps the page cache, so this follows what a power cut would keep."""
    contents = set()
    names = set()
    linked = []
    fsync, link = os.fsync, os.link

    def survives(path):
        return path in contents and all(
            part in names for part in (path, *path.parents) if tmp_path in part.parents
        )

    def noting_fsync(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        fsync(descriptor)
        if path.is_dir():
            names.update(path.iterdir())
        else:
            contents.add(path)

    def noting_link(source, target):
        assert Path(source) in contents
        files = [path for folder in ("steps", "episodes") for path in root.glob(f"{folder}/*")]
        assert all(survives(path) for path in files if path.name in Path(source).read_text())
        link(source, target)
        contents.add(Path(target))
        linked.append(Path(target))

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "link", noting_link)
    root = tmp_path / "new" / "store"
    store = expstore.open(root, "a")
    (root / "steps").mkdir()  # As a writer that was killed before its sync would leave it.
    with store.writer(max_rows=2) as writer:
        writer.write(steps(3))
        writer.flush()
        assert all(map(survives, linked))
    store.compact()
    assert len(linked) == store.version + 1 >= 4
    assert all(map(survives, linked))


@pytest.mark.parametrize("outage", ["shorter than the timeout", "longer"])
def test_s3_goes_away_and_comes_back(s3, s3_place, outage):
    from tests.support.s3 import refusal

    def away(request, serve):
        return serve() if time.monotonic() > back_at else refusal(500, "Unheard")

    writer = s3_place.open("a", timeout=0.2 if outage == "longer" else 60).writer(max_rows=4)
    writer.write(steps(3))
    writer.flush()
    back_at = time.monotonic() + (600 if outage == "longer" else 0.5)
    s3.intercept = away
    writer.write(steps(3, 3))
    if outage == "longer":
        with pytest.raises(ConnectionError):
            writer.flush()
        back_at = 0
        assert_whole(s3_place, 3, 3)
    writer.close()
    assert time.monotonic() > back_at
    assert_whole(s3_place, 6, 6)


def test_s3_refuses_connections_and_comes_back(s3, s3_place):
    writer = s3_place.open("a", timeout=0.2).writer()
    writer.write(steps(3))
    with s3.stopped(), pytest.raises(ConnectionError, match="connect"):
        writer.flush()
    writer.close()
    assert_whole(s3_place, 3, 3)


def test_uploads_that_were_vacuumed_while_they_waited_are_sent_again(local_place, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EIO, "failing")

    writer = local_place.open("a").writer()
    writer.write(steps(3))
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", refuse)
        with pytest.raises(StorageError):
            writer.flush()

    class Tomorrow(datetime):
        @classmethod
        def now(cls, zone):
            return cls.fromtimestamp(time.time(), zone)

    today = time.time
    monkeypatch.setattr(time, "time", lambda: today() + 86_400)
    monkeypatch.setattr("expstore.storage.records.entry.datetime", Tomorrow)
    assert len(local_place.open("a").vacuum(0).files) == 2
    writer.close()
    assert_whole(local_place, 3, 3)
