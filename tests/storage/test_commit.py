"""Commits on S3 when answers are lost, late or refused."""

import pytest

from expstore.errors import CommitUnknownError
from tests.support.batches import assert_holds, steps
from tests.support.s3 import refusal


def is_commit(request):
    return request.method == "PUT" and "/_log/" in request.path


@pytest.mark.parametrize("lands", [True, False])
@pytest.mark.parametrize(
    ("status", "code"),
    [(409, "ConditionalRequestConflict"), (500, "Unheard"), (412, "PreconditionFailed")],
)
def test_an_error_from_the_create_commits_exactly_once(s3, s3_place, lands, status, code):
    def fail_once(request, serve):
        if not is_commit(request):
            return serve()
        s3.intercept = None
        if lands:
            serve()
        return refusal(status, code)

    with s3_place.open("a").writer() as writer:
        writer.write(steps(3))
        s3.intercept = fail_once
    assert s3.intercept is None
    assert len(s3_place.paths("_log")) == 3
    assert_holds(s3_place.open().read(), steps(3))


@pytest.mark.parametrize("lands", [True, False])
def test_an_unknown_outcome_is_resolved_by_the_next_flush(s3, s3_place, lands):
    def fail(request, serve):
        if lands or not is_commit(request):
            response = serve()
        return refusal(500, "Unheard") if is_commit(request) else response

    store = s3_place.open("a", timeout=0.3)
    writer = store.writer()
    writer.write(steps(3))
    s3.intercept = fail
    with pytest.raises(CommitUnknownError, match="outcome of commit 2 is unknown"):
        writer.flush()
    s3.intercept = None
    store._state.log.timeout = 60  # From here on, a slow machine is no outage.
    # Another writer of the same store moves the log on, past the slot that is in doubt.
    with store.writer() as other:
        other.write(steps(2, 5))
    writer.write(steps(2, 3))
    writer.close()
    assert_holds(s3_place.open().read(), steps(7))


def test_a_permanent_error_is_not_retried_and_keeps_the_rows(s3, s3_place):
    writer = s3_place.open("a").writer()
    writer.write(steps(3))
    s3.intercept = lambda request, serve: refusal(403, "AccessDenied")
    s3.requests.clear()
    with pytest.raises(PermissionError):
        writer.flush()
    # The second comes from a new client, in case the credentials have been renewed.
    assert len(s3.requests) == 2
    s3.intercept = None
    writer.close()
    assert_holds(s3_place.open().read(), steps(3))
