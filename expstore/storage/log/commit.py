"""Adding an entry to the log, against other writers and unreliable storage."""

import itertools
import time
from collections.abc import Callable
from functools import partial

from expstore.errors import CommitUnknownError, StaleUploadError, StorageError, UnreachableError
from expstore.storage.folders.retry import LONGEST_ROUND_TRIP, jitter, pause_after_loss, retrying
from expstore.storage.log import checkpoints
from expstore.storage.log.log import Log
from expstore.storage.log.state import State
from expstore.storage.paths import entry_path
from expstore.storage.records.entry import Entry
from expstore.storage.records.files import UPLOAD_SECONDS


class Committer:
    """Commits entries for one thread.

    A slot is the file of one version. Writers race to create the next one, and only one can win.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        # These are the entry's id and the slot of a create whose outcome we have not yet read.
        self._unresolved: tuple[str, int] | None = None
        # The last commit's id and slot are kept, in case an error came after it had landed.
        self._landed = "", -1
        # A lost race sets this to the seconds that it took. It fades with each uncontested commit.
        self._round_trip = 0.0
        self._resume_at = 0.0

    def append(self, entry: Entry) -> int:
        """Commit an entry that is valid whatever comes before it, and return its version.

        After an error, call again with the same entry: it lands exactly once. After a
        `StaleUploadError` it never will, and its files must be uploaded again under new names.
        """
        if self._landed[0] == entry.id:
            return self._landed[1]
        deadline = self._begin()
        slot = self._log.newest + 1
        if self._unresolved is not None and self._unresolved[0] == entry.id:
            slot = self._unresolved[1]
        losses = 0
        while not self.try_slot(slot, entry):
            losses += 1
            self._back_off(losses, deadline)
            slot = self._log.head(self._log.newest) + 1
        self._finish(slot, entry, losses)
        return slot

    def transact(self, state: State, prepare: Callable[[State], Entry | None]) -> State:
        """Commit what `prepare` makes of the newest state, asking again after each lost race.

        Returns the state that ends with the commit, or the newest one if `prepare` gave None.
        """
        deadline = self._begin()
        losses = 0
        state = state.latest()
        for look in itertools.count(1):
            state.check_writable()
            entry = prepare(state)
            if entry is None:
                break
            # The create follows a look that found nothing new, with no reading in between.
            # Otherwise appends, which read nothing, would always get there first. One entry at a
            # time is the quickest way to such a look, unless we have fallen far behind.
            seen = state
            state = state.following() if look % 8 else state.latest()
            if state is not seen:
                self._check_deadline(deadline)
            elif self.try_slot(state.version + 1, entry):
                self._finish(state.version + 1, entry, losses)
                return state.followed_by(entry)
            else:
                losses += 1
                self._back_off(losses, deadline)
        return state

    def try_slot(self, slot: int, entry: Entry) -> bool:
        """Try to put the entry in the slot, and say whether it is there.

        Raises `CommitUnknownError` if storage fails for so long that we cannot tell.
        """
        data = entry.encoded()
        if self._unresolved != (entry.id, slot):
            _check_fresh(entry, self._log)
        self._unresolved = entry.id, slot
        try:
            is_ours = retrying(partial(self._create, slot, data, entry.id), self._log.timeout)
        except UnreachableError as error:
            raise CommitUnknownError(
                f"the outcome of commit {slot} is unknown after {self._log.timeout:g} s "
                f"({error}); try again when storage is back"
            ) from error
        if is_ours:
            self._landed = entry.id, slot
        self._unresolved = None
        self._log.saw(slot)
        return is_ours

    def _create(self, slot: int, data: bytes, id: str) -> bool:
        started = time.monotonic()
        if self._log.folder.create(entry_path(slot), data):
            return True
        self._round_trip = min(time.monotonic() - started, LONGEST_ROUND_TRIP)
        # An earlier try of ours may have landed with its answer lost, or landed late.
        owner = self._log.find(slot)
        if owner is None:
            raise UnreachableError(f"{entry_path(slot)} is taken but cannot be read yet")
        return owner.id == id

    def _begin(self) -> float:
        """Get ready to commit, and return the deadline for winning a slot."""
        time.sleep(max(0.0, self._resume_at - time.monotonic()))
        self._log.check_not_replaced()
        self._log.remove_stray_checkpoints()
        return time.monotonic() + self._log.timeout

    def _check_deadline(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise StorageError(
                f"other writers took every turn to commit to {self._log.folder.uri} for "
                f"{self._log.timeout:g} s; try again, and commit less often"
            )

    def _back_off(self, losses: int, deadline: float) -> None:
        self._check_deadline(deadline)
        pause_after_loss(self._round_trip, losses)

    def _finish(self, version: int, entry: Entry, losses: int) -> None:
        self._log.committed(version, entry.id)
        # A winner already knows the head, and would win forever unless it stood back for a while.
        if not losses:
            self._round_trip *= 0.8
        self._resume_at = time.monotonic() + jitter.uniform(4, 12) * self._round_trip
        checkpoints.write_due(self._log, version)


def _check_fresh(entry: Entry, log: Log) -> None:
    """Raise `StaleUploadError` if the entry's files may be gone. Its time bounds their age.

    A vacuum commits before it removes anything. If it does so after this check, it takes the
    slot that we have chosen or finds our entry there, so even a long suspension is safe.
    """
    if not entry.files:
        return
    made_at = entry.made_at.timestamp()
    if made_at <= log.found_replaced_at:
        raise StaleUploadError("the store was replaced while files were uploaded; try again")
    age = time.time() - made_at
    if age > UPLOAD_SECONDS:
        raise StaleUploadError(
            f"files waited {age:.0f} s for their commit, which is too long; try again"
        )
