import threading
import time
from dataclasses import dataclass, field

import fsspec
from fsspec.implementations.memory import MemoryFileSystem


def memory_files():
    """All files in memory. Each is replaced and never changed, so this is a snapshot."""
    return dict(MemoryFileSystem.store)


def restore_memory(files):
    MemoryFileSystem.store.clear()
    MemoryFileSystem.store.update(files)


class Clock:
    """Stands in for `time`. It moves only when someone sleeps, however busy the machine is."""

    now = 0.0
    time = staticmethod(time.time)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@dataclass
class Fault:
    """Fails call number `at`.

    before: without its effect.  after: with it.  outage: as `before`, and so does every later call.
    late: without its effect for now; a write takes effect `delay` calls later, if it still can.

    With `spares_reads`, the calls that only read are not counted on the way to number `at`.
    """

    at: int
    when: str
    delay: int = 0
    spares_reads: bool = False
    calls: int = 0
    landing: object = None
    lock: object = field(default_factory=threading.RLock)
    error = OSError

    @property
    def has_struck(self):
        return self.calls > self.at

    def call(self, effect, *, writes):
        with self.lock:
            if self.spares_reads and not writes and not self.has_struck:
                return effect()
            number, self.calls = self.calls, self.calls + 1
            if number > self.at + self.delay:
                self.land()
            if number < self.at or (number > self.at and self.when != "outage"):
                return effect()
            if self.when == "after":
                _quietly(effect)
            if self.when == "late" and writes:
                self.landing = effect
            raise self.error("injected")

    def land(self):
        effect, self.landing = self.landing, None
        if effect:
            _quietly(effect)


def _quietly(effect):
    """The caller never hears the answer."""
    try:
        effect()
    except (FileExistsError, FileNotFoundError):
        return


class FaultyFileSystem(MemoryFileSystem):
    """`faulty://x` is `memory://x`, seen through the current `fault`."""

    protocol = "faulty"
    fault = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("faulty://"))

    def __getattribute__(self, name):
        fault = FaultyFileSystem.fault
        if fault is None or name not in ("cat_file", "pipe_file", "rm_file", "ls"):
            return super().__getattribute__(name)
        method = getattr(fsspec.filesystem("memory"), name)
        return lambda *args, **kwargs: fault.call(
            lambda: method(*args, **kwargs), writes=name in ("pipe_file", "rm_file")
        )


fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)
