"""What the engines share: their names, and how a job and its reports travel."""

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import cloudpickle

from expstore.errors import ArgumentError, require
from expstore.rollout.jobs.job import Job
from expstore.support.notices import did_you_mean

Engine = Literal["local", "ray"]


def check_engine(engine: Engine) -> None:
    """Raise unless there is such an engine, and it is installed."""
    if engine not in get_args(Engine):
        hint = did_you_mean(str(engine), get_args(Engine))
        raise ArgumentError(f"unknown engine {engine!r}; use 'local' or 'ray'{hint}")
    if engine == "ray":
        require("ray", extra="ray")


def pickled(job: Job) -> bytes:
    """The job as bytes for a worker. Raises `ArgumentError` if it cannot be pickled."""
    try:
        return bytes(cloudpickle.dumps(job))
    except (pickle.PicklingError, TypeError) as error:
        raise ArgumentError(
            f"the env and the policy must pickle to reach other workers: {error}"
        ) from error


@dataclass
class Outbox:
    """Adds up a job's reports. Every so many `seconds` it sends them, and asks `should_stop`."""

    send: Callable[[Any], object]
    seconds: float
    should_stop: Callable[[], bool] = lambda: False
    _unsent: Any = None
    _due: float = 0.0

    def report(self, done: Any) -> bool:
        """The `Report` to call the job with."""
        if self._unsent is None:
            self._unsent = done
        else:
            self._unsent += done
        if time.monotonic() < self._due:
            return True
        self.flush()
        return not self.should_stop()

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, None
        if unsent:
            self.send(unsent)
        self._due = time.monotonic() + self.seconds
