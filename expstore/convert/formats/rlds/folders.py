"""A dataset's folder: its shards, and the files that describe them."""

import re
from collections import Counter
from typing import Any

import msgspec

from expstore.convert.containers import text, tfrecord
from expstore.convert.formats.rlds.features import Feature, features_in
from expstore.convert.ingest.destination import Destination
from expstore.convert.options import Notes
from expstore.convert.probe import Probe
from expstore.convert.sources.files import SourceFile, reading

_FEATURES = "features.json"
_INFO = "dataset_info.json"
# Octo and OpenVLA leave statistics there, which have names like those of steps.
_DESCRIPTIONS = re.compile(r"dataset_info\.json|dataset_statistics.*\.json|.+\.labels\.txt")
_SHARD = re.compile(r".+?-(?P<split>.+)\.(?P<container>\w+)-(?P<number>[0-9]{1,9})-of-[0-9]+.*")
_OTHER_CONTAINERS = {"array_record": "ArrayRecord", "riegeli": "Riegeli", "parquet": "Parquet"}


class _Split(msgspec.Struct, rename="camel"):
    name: str = ""
    # These are the episodes in each shard.
    shard_lengths: list[int] = []


class _Info(msgspec.Struct, rename="camel"):
    description: str = ""
    citation: str = ""
    redistribution_info: dict[str, Any] = {}
    splits: list[_Split] = []


def is_features(probe: Probe) -> bool:
    """Whether the file describes the features of episodes."""
    if probe.file.base != _FEATURES:
        return False
    content = probe.file.read()
    return b'"steps"' in content and b"tensorflow_datasets" in content


def describes_shards(probe: Probe) -> bool:
    """As `is_features`, if the source also has a shard that can be read."""
    return is_features(probe) and any(map(tfrecord.first_message, probe.file.siblings()))


def descriptions(features: SourceFile) -> list[SourceFile]:
    """The other files of the folder that have no episodes."""
    return [file for file in features.siblings() if _DESCRIPTIONS.fullmatch(file.base)]


def refuse(features: SourceFile, destination: Destination) -> None:
    """Say why a folder with no TFRecord shard gives nothing."""
    shards = (_SHARD.fullmatch(file.base) for file in features.siblings())
    container = next((shard["container"] for shard in shards if shard), "")
    reason = "its shards are not in the source; import the folder that has them"
    if container in _OTHER_CONTAINERS:
        reason = (
            f"it describes RLDS episodes in {_OTHER_CONTAINERS[container]}, which is not read; "
            "make TFRecord shards of them with tfds convert_format"
        )
    if not destination.has_many_sources:
        raise ValueError(reason)
    destination.notes.skip(features.location, reason)


class Description:
    """What a shard's name, and the files beside it, say about it."""

    def __init__(self, shard: SourceFile) -> None:
        self._shard = shard
        self._name = _SHARD.fullmatch(shard.base)
        self.split = self._name["split"] if self._name else None
        self.features: dict[str, Feature] = {}
        if file := shard.beside(_FEATURES):
            with reading(file.location):
                self.features = features_in(text.document(file))
        self._info = _Info()
        if file := shard.beside(_INFO):
            with reading(file.location):
                self._info = msgspec.convert(text.document(file), _Info, strict=False)

    def card(self) -> dict[str, Any]:
        """The values for the store's card."""
        info = self._info
        values = {
            "description": info.description,
            "license": info.redistribution_info.get("license"),
            "citation": info.citation,
        }
        return {key: value for key, value in values.items() if value}

    def note_what_is_absent(self, records: int, notes: Notes) -> None:
        """Compare what is listed with the source, given how many records this shard has."""
        names = (_SHARD.fullmatch(file.base) for file in self._shard.siblings())
        present = Counter(name["split"] for name in names if name)
        for split in self._info.splits:
            listed = len(split.shard_lengths)
            if present[split.name] < listed:
                notes.add(
                    f"the source lacks shards of the split {split.name!r:.80}: it has "
                    f"{present[split.name]:,}, and {_INFO} lists {listed:,}"
                )
            if self._name and split.name == self.split and int(self._name["number"]) < listed:
                missing = split.shard_lengths[int(self._name["number"])] - records
                notes.add(f"# episode(s) that {_INFO} lists [was|were] not found", max(missing, 0))
