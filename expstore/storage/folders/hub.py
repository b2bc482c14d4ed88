"""Stores on the Hugging Face Hub, whose client remembers listings whatever it is told."""

from expstore.storage.folders.folder import Folder, expected_size

_NO_REPOSITORY = {"HFValidationError", "RepositoryNotFoundError", "RevisionNotFoundError"}


class HubFolder(Folder):
    """A folder in a repository. A file counts as missing only if a fresh listing lacks it."""

    _shows_only_whole_files = True

    def _list(self, path: str, after: str) -> list[str]:
        return self._list_afresh(self._full(path))

    def _read(self, full: str, start: int, end: int) -> bytes:
        try:
            return self._read_if_listed(full, start, end)
        except FileNotFoundError:
            if not self._exists(full):
                raise
        return self._read_if_listed(full, start, end)

    def _exists(self, full: str) -> bool:
        parent, _, name = full.rpartition("/")
        return name in self._list_afresh(parent)

    def _read_if_listed(self, full: str, start: int, end: int) -> bytes:
        size = expected_size(start, end)
        # The default cache would fetch megabytes beyond each range.
        data = self.request("cat_file", full, size=size, start=start, end=end, cache_type="none")
        return bytes(data)

    def _list_afresh(self, full: str) -> list[str]:
        try:
            paths = self.request("ls", full, detail=False, refresh=True)
        except FileNotFoundError as error:
            self.check_missing(error)
            return []
        return [path.rpartition("/")[2] for path in paths]

    def check_missing(self, error: Exception) -> None:
        if type(error.__cause__).__name__ in _NO_REPOSITORY:
            raise error
