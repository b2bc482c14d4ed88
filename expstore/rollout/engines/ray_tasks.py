"""Running jobs as Ray tasks. Only the caller commits, so a task that dies can be run again."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from expstore.errors import ExpstoreError, WorkerError
from expstore.rollout.engines.engine import Outbox, pickled
from expstore.rollout.jobs.job import Job, Report
from expstore.storage.folders.ray_access import ray
from expstore.support.notices import warn

_DEATHS = ("WorkerCrashed", "NodeDied", "LocalRayletDied", "OutOfMemory", "ObjectLost")
_RETRIES = 3
_REPORT_SECONDS = 0.5


def run_on_ray(
    jobs: Sequence[Job],
    report: Report,
    *,
    on_result: Callable[[Any], object] = lambda result: None,
    remainder: Callable[[Any], Job] = lambda job: job,
) -> None:
    """Run each job as a task, and pass on what it reports.

    `on_result` gets what each job returns. If a worker dies, its job's `remainder` is run anew.
    """
    library = ray()
    mailbox = library.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Mailbox).remote()
    task = library.remote(num_cpus=1, max_retries=0)(_serve)
    running = {task.remote(pickled(job), mailbox): (job, 0) for job in jobs}
    deaths = tuple(getattr(library.exceptions, f"{name}Error") for name in _DEATHS)
    try:
        while running:
            ended, _ = library.wait(list(running), timeout=_REPORT_SECONDS)
            for done in library.get(mailbox.take.remote()):
                report(done)
            for handle in ended:
                job, retries = running.pop(handle)
                try:
                    on_result(library.get(handle))
                except library.exceptions.RayTaskError as error:
                    cause = error.cause
                    if isinstance(cause, ExpstoreError):
                        raise cause from error
                    raise WorkerError(
                        f"a worker failed: {type(cause).__name__}: {cause}"
                    ) from error
                except deaths as error:
                    if retries == _RETRIES:
                        raise WorkerError(f"a worker died {retries + 1} times: {error}") from error
                    warn("a Ray worker died, and its episodes are being run again")
                    job = remainder(job)
                    running[task.remote(pickled(job), mailbox)] = job, retries + 1
    finally:
        for handle in running:
            library.cancel(handle, force=True)
        library.kill(mailbox)


class _Mailbox:
    """A Ray actor in which the tasks' reports wait for the caller."""

    def __init__(self) -> None:
        self._reports: list[Any] = []

    def put(self, report: Any) -> None:
        self._reports.append(report)

    def take(self) -> list[Any]:
        reports, self._reports = self._reports, []
        return reports


def _serve(payload: bytes, mailbox: Any) -> Any:
    # The job is never asked to stop, since Ray does that by force.
    outbox = Outbox(lambda done: ray().get(mailbox.put.remote(done)), _REPORT_SECONDS)
    try:
        return pickle.loads(payload)(outbox.report)
    finally:
        outbox.flush()
