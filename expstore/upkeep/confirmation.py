"""Making sure that files are lost before `repair` gives them up.

A file that cannot be found may be on a disk that is not mounted, or still on its way here. One
bad read may have been the network's fault.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from time import sleep

from expstore.errors import DamageError, StorageError
from expstore.storage.paths import CHECKPOINTS
from expstore.upkeep.file_checks import FileChecks

# A copy that is under way gets this long to show itself.
PAUSE_SECONDS = 1.0
# Accidents take a file or a few. When more are gone, it is likelier that they never arrived.
_MOST_LOST = 10


def reason_to_doubt(files: FileChecks) -> str | None:
    """Why the files that are missing or cut short may not be lost, if there is a reason."""
    needed = Counter(path.rpartition("/")[0] for path in files.checked)
    absent = defaultdict(list)
    for path, damage in files.damage.items():
        if damage.is_absent:
            directory, _, name = path.rpartition("/")
            absent[directory].append(name)
    # A checkpoint can be written again, so nothing is lost with it.
    absent.pop(CHECKPOINTS, None)
    for directory, names in absent.items():
        if sign := _sign_of_a_partial_copy(files, directory, names, needed[directory]):
            return (
                f"{sign}, so the store may be partly copied or a disk not mounted; finish the "
                "copy or mount the disk. If the files are gone for good, repair with "
                "--accept-missing (accept_missing=True)"
            )
    return None


def _sign_of_a_partial_copy(
    files: FileChecks, directory: str, absent: list[str], needed: int
) -> str | None:
    folder = files.state.log.folder
    location = folder.locate(directory)
    if len(absent) > min(max(1, needed // 2), _MOST_LOST):
        return f"{len(absent):,} of the {needed:,} files in {location} are missing or cut short"
    if not folder.can_list:
        return None
    parent, _, last_part = directory.rpartition("/")
    if last_part not in folder.names(parent):
        return f"the whole of {location} is missing"
    # Tools that copy and sync give an unfinished file a longer name, such as `.NAME.x7Yq2z`.
    for other in folder.names(directory):
        for name in absent:
            if name in other and name != other:
                return f"{location} has {other} in place of {name}"
    return None


def confirm_damage(files: FileChecks) -> None:
    """Raise `StorageError` unless each damaged file is damaged in the same way a moment later."""
    if files.damage:
        sleep(PAUSE_SECONDS)
    log = files.state.log
    for path, damage in files.damage.items():
        try:
            damage.read_again()
        except DamageError as error:
            if str(error) == damage.message:
                continue
        raise StorageError(
            f"{log.folder.locate(path)} has changed since it was examined, so nothing was "
            "repaired; if the store is being copied, let that finish, and then run repair again"
        )
    # Where a disk was unmounted every file is missing, and so is the log.
    if log.find(files.state.version) is None:
        raise StorageError(
            f"{log.folder.uri} has gone since it was opened, so nothing was repaired; "
            "check that its disk is mounted"
        )
