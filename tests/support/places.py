import uuid
from dataclasses import dataclass, field
from pathlib import Path

import fsspec

import expstore


@dataclass
class Place:
    """A store's location, with access to its files that does not go through expstore."""

    uri: str
    options: dict = field(default_factory=dict)

    @staticmethod
    def in_memory():
        """This removes the one before, since a listing in memory walks every file there is."""
        fsspec.filesystem("memory").store.clear()
        return Place(f"memory://{uuid.uuid4().hex}/run [1] é")

    def open(self, mode="r", **arguments):
        return expstore.open(self.uri, mode, storage_options=self.options, **arguments)

    @property
    def fs(self):
        protocol = self.uri.partition("://")[0] if "://" in self.uri else "file"
        options = {"auto_mkdir": True} if protocol == "file" else self.options
        return fsspec.filesystem(protocol, use_listings_cache=False, **options)

    def paths(self, folder=""):
        root = self.fs._strip_protocol(self.uri)
        return sorted(path.removeprefix(root + "/") for path in self.fs.find(f"{root}/{folder}"))

    def read(self, path):
        return self.fs.cat_file(f"{self.uri}/{path}")

    def write(self, path, data):
        self.fs.pipe_file(f"{self.uri}/{path}", data)

    def remove(self, path):
        self.fs.rm_file(f"{self.uri}/{path}")


def contents(folder):
    """The bytes of each file under a local folder, by its path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
