"""Costs in requests and memory. tools/bench has the times."""

import gc
import sys
import tracemalloc

import pytest

from tests.support.batches import steps
from tests.support.long_log import write_long_log
from tests.support.places import Place

# This has the most checkpoints and entries to read of any version below 10,000.
COSTLIEST_VERSION = 9_214


@pytest.fixture(scope="module")
def large(s3_server, tmp_path_factory):
    """10,000 commits, made on disk and put straight into the server, which is far quicker."""
    root = tmp_path_factory.mktemp("large")
    write_long_log(root, last_version=9_999, exact_from=COSTLIEST_VERSION - 32)
    # The server walks a whole bucket for each listing, so other tests must not share this one.
    backend = moto_backend()
    backend.create_bucket("large", "us-east-1")
    for path in root.glob("*/*"):
        backend.put_object("large", f"store/{path.relative_to(root)}", path.read_bytes())
    return Place("s3://large/store", s3_server.options)


def moto_backend():
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]


def requests_of(s3, work):
    s3.requests.clear()
    work()
    return len(s3.requests)


@pytest.mark.parametrize("version", [None, COSTLIEST_VERSION])
def test_opening_10000_commits_and_querying_episodes_takes_few_requests(s3, large, version):
    def work():
        assert large.open(version=version).episodes().collect().height == (version or 9_999) - 1

    assert requests_of(s3, work) <= 250


def test_an_idle_refresh_is_one_request(s3, large, s3_place):
    assert requests_of(s3, large.open().refresh) == 1
    with s3_place.open("a").writer() as writer:
        writer.write(steps(3))
    assert requests_of(s3, s3_place.open().ring().refresh) == 1


def test_a_commit_takes_as_many_requests_in_a_large_store_as_in_a_new_one(s3, large, s3_place):
    for place in (s3_place, large):
        with place.open("a").writer() as writer:
            writer.write({"reward": [1.0]})
            assert requests_of(s3, writer.flush) == 4


@pytest.mark.slow
def test_a_writers_memory_does_not_grow_with_its_commits(local_place):
    def held_after(commits):
        for _ in range(commits):
            writer.write(steps(2, ends="terminated"))
            writer.write_episode(steps(1))
            writer.flush()
        gc.collect()
        # Python's cache of attribute lookups holds on to up to 4,096 names.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0]

    with local_place.open("a").writer() as writer:
        tracemalloc.start()
        try:
            growth = -held_after(32) + held_after(160)
        finally:
            tracemalloc.stop()
    assert growth < 160 * 50
